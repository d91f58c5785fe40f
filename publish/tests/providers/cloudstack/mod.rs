//! Publishing to CloudStack, against a mock.

mod mock;

use anyhow::Result;
use kbuild_formats::Format;
use kbuild_publish::Provider;
use kbuild_publish::cloudstack::{Settings, open};

use crate::fixture::{Sample, session};
use crate::servers::api::StandIn;
use crate::suite::Platform;
use crate::troubles::{self, Cloud, assert_publishes, assert_says};
use mock::{CloudStack, User};

const KEYS: [(&str, &str); 2] = [
    ("CLOUDSTACK_API_KEY", "key"),
    ("CLOUDSTACK_SECRET_KEY", "hush"),
];

fn settings(url: &str) -> Settings {
    Settings {
        endpoint: Some(url.into()),
        zone: "west".into(),
        ..Settings::default()
    }
}

impl Cloud for CloudStack {
    fn open(url: &str, owner: &str, variables: &[(&str, &str)]) -> Result<Box<dyn Provider>> {
        open(&settings(url), session(owner, variables))
    }

    fn sign_in(url: &str, owner: &str, secret: &str) -> Box<dyn Provider> {
        Self::open(url, owner, &[KEYS[0], (KEYS[1].0, secret)]).unwrap()
    }

    fn assert_holds(&self, id: &str, sample: &Sample) {
        let template = &self.templates[id];
        assert_eq!(template.status, "Download Complete");
        assert_eq!(template.given["details[0].UEFI"], "LEGACY");
        assert_eq!(template.given["ispublic"], "false");
        assert_eq!(template.tags["kbuild-hash"], sample.hash.to_string());
        let format = if template.given["format"] == "OVA" {
            Format::Ova
        } else {
            Format::Qcow2
        };
        assert!(template.bytes == sample.bytes_as(format));
    }

    fn start_machine(&mut self, id: &str) {
        let users = [
            ("virtualmachine", "w-1", false),
            ("virtualmachine", "w-2", true),
            ("autoscalevmprofile", "pool", true),
        ];
        self.users
            .extend(users.map(|(kind, name, is_in_project)| User {
                kind,
                name,
                template: id.into(),
                is_in_project,
            }));
    }
}

troubles::common_tests!(CloudStack, without tokens);

#[test]
fn names_bad_credentials() {
    troubles::names_bad_credentials::<CloudStack>(
        &["no credentials", "CLOUDSTACK_API_KEY"],
        &["401", "check the keys"],
    );
}

#[test]
fn a_failed_install_is_named_and_its_template_removed() {
    troubles::fails_and_recovers::<CloudStack>(|it| &mut it.fails_tasks, &["Failed post download"]);
}

#[test]
fn a_damaged_upload_leaves_nothing() {
    let cloud = StandIn::<CloudStack>::start();
    cloud.state().api.corrupts = true;
    assert_says(
        cloud.client("demo").publish(&Sample::new(1).upload("demo")),
        &["checksum"],
    );
    assert!(cloud.state().api.templates.is_empty());
}

#[test]
fn says_why_an_awaited_upload_cannot_be_pruned() {
    let cloud = StandIn::<CloudStack>::start();
    let client = cloud.client("demo");
    let id = assert_publishes(&cloud, &*client, &Sample::new(1));
    cloud.state().api.templates.get_mut(&id).unwrap().status = "NotUploaded";
    let left = client.list().unwrap();
    assert!(!left[0].is_ready);
    assert_says(client.delete(&left[0]), &["upload.operation.timeout"]);
    cloud.state().api.templates.get_mut(&id).unwrap().status = "UploadAbandoned";
    client.delete(&left[0]).unwrap();
    assert_eq!(client.list().unwrap(), []);
}

#[test]
fn a_renamed_template_is_not_ours() {
    let cloud = StandIn::<CloudStack>::start();
    let client = cloud.client("demo");
    let id = assert_publishes(&cloud, &*client, &Sample::new(1));
    (cloud.state().api.templates.get_mut(&id).unwrap().given)
        .insert("name".into(), "golden".into());
    assert_eq!(client.list().unwrap(), []);
}

#[test]
fn sees_users_in_projects_and_never_forces() {
    let cloud = StandIn::<CloudStack>::start();
    let client = cloud.client("demo");
    let id = assert_publishes(&cloud, &*client, &Sample::new(1));
    cloud.start_machine(&id);
    let listed = client.list().unwrap();
    assert_eq!(
        client.users(&listed).unwrap()[&id],
        ["VM w-1", "VM w-2", "autoscale profile id-pool"]
    );
    assert_says(client.delete(&listed[0]), &["are using it"]);
}

#[test]
fn each_zone_project_and_hypervisor_has_its_own() {
    let (cloud, sample) = (StandIn::<CloudStack>::start(), Sample::new(1));
    let changes: [fn(&mut Settings); 4] = [
        |_| {},
        |it| it.zone = "id-east".into(),
        |it| it.project = Some("Web Shop".into()),
        |it| it.hypervisor = Some("vmware".into()),
    ];
    for change in changes {
        let mut settings = settings(&cloud.url());
        change(&mut settings);
        let id = assert_publishes(
            &cloud,
            &*open(&settings, session("demo", &KEYS)).unwrap(),
            &sample,
        );
        assert_eq!(
            cloud.state().api.templates[&id].given["ostypeid"],
            "id-Debian GNU/Linux 12 (64-bit)"
        );
    }
    assert_eq!(cloud.state().api.templates.len(), 4);
    let lost = Settings {
        zone: "south".into(),
        ..settings(&cloud.url())
    };
    assert_says(
        open(&lost, session("demo", &KEYS)).unwrap().list(),
        &["`zone`", "north", "west"],
    );
}

#[test]
fn a_profile_s_keys_go_to_its_own_server_only() {
    let [cloud, other] = [(); 2].map(|()| StandIn::<CloudStack>::start());
    let home = tempfile::tempdir().unwrap();
    let config = format!(
        "\u{feff}profile = lab\r\n\r\n[lab]\r\nurl = {}/client/api\r\npassword =\r\napikey = key\r\nsecretkey = hush\r\n",
        cloud.url()
    );
    std::fs::create_dir(home.path().join(".cmk")).unwrap();
    std::fs::write(home.path().join(".cmk/config"), config).unwrap();
    let list = |endpoint| {
        let session = session("demo", &[("HOME", home.path().to_str().unwrap())]);
        open(
            &Settings {
                endpoint,
                ..settings("")
            },
            session,
        )?
        .list()
    };
    assert_eq!(list(None).unwrap(), []);
    assert_says(list(Some(other.url())), &["not `endpoint`", "`profile`"]);
}
