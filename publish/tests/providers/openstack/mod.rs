//! Publishing to OpenStack, against a mock.

mod mock;

use anyhow::Result;
use kbuild_formats::Format;
use kbuild_publish::openstack::{Settings, open};
use kbuild_publish::{Provider, Source, Upload};
use serde_json::{Value, json};

use crate::fixture::{Sample, session};
use crate::servers::api::StandIn;
use crate::suite::Platform;
use crate::troubles::{self, Cloud, assert_publishes, assert_says};
use mock::OpenStack;

fn settings(url: &str) -> Settings {
    Settings {
        cloud: None,
        region: None,
        endpoint: Some(format!("{url}/identity")),
        format: None,
        properties: Default::default(),
    }
}

fn client_with(
    cloud: &StandIn<OpenStack>,
    change: impl Fn(&mut Settings),
) -> Result<Box<dyn Provider>> {
    let mut settings = settings(&cloud.url());
    change(&mut settings);
    let variables = [
        ("OS_APPLICATION_CREDENTIAL_ID", "app"),
        ("OS_APPLICATION_CREDENTIAL_SECRET", "hush"),
        ("OS_PROJECT_NAME", "acme"),
    ];
    open(&settings, session("demo", &variables))
}

fn set(cloud: &StandIn<OpenStack>, id: &str, key: &str, value: impl Into<Value>) {
    cloud.state().api.images.get_mut(id).unwrap().0[key] = value.into();
}

impl Cloud for OpenStack {
    fn open(url: &str, owner: &str, variables: &[(&str, &str)]) -> Result<Box<dyn Provider>> {
        open(&settings(url), session(owner, variables))
    }

    fn sign_in(url: &str, owner: &str, secret: &str) -> Box<dyn Provider> {
        Self::open(
            url,
            owner,
            &[
                ("OS_USERNAME", "ann"),
                ("OS_PASSWORD", secret),
                ("OS_PROJECT_NAME", "acme"),
            ],
        )
        .unwrap()
    }

    fn assert_holds(&self, id: &str, sample: &Sample) {
        let (image, bytes) = &self.images[id];
        assert_eq!(
            [&image["status"], &image["hw_firmware_type"]],
            ["active", "uefi"]
        );
        let format = if image["disk_format"] == "raw" {
            Format::Raw
        } else {
            Format::Qcow2
        };
        assert!(*bytes == std::fs::read(sample.file(format).unwrap()).unwrap());
    }

    fn start_machine(&mut self, id: &str) {
        self.servers
            .extend(["a", "b"].map(|id| json!({ "id": id, "image": "" })));
        self.servers
            .push(json!({ "id": "c", "name": "w-1", "image": { "id": id } }));
    }
}

troubles::common_tests!(OpenStack);

#[test]
fn bad_credentials_are_named() {
    troubles::names_bad_credentials::<OpenStack>(
        &["OS_USERNAME", "openrc"],
        &["401", "OS_* variables"],
    );
}

#[test]
fn a_refused_upload_is_removed() {
    troubles::fails_and_recovers::<OpenStack>(|it| &mut it.fails_tasks, &["The store refused"]);
}

#[test]
fn an_empty_record_is_pruned() {
    troubles::prunes_leftovers::<OpenStack>(1);
}

#[test]
fn damaged_and_abandoned_uploads_are_replaced() {
    let (cloud, sample) = (StandIn::<OpenStack>::start(), Sample::new(1));
    let client = cloud.client("demo");
    cloud.state().api.flips_a_bit = true;
    assert_says(client.publish(&sample.upload("demo")), &["hash", "differs"]);
    assert!(cloud.state().api.images.is_empty());
    cloud.state().api.flips_a_bit = false;
    let id = assert_publishes(&cloud, &*client, &sample);
    set(&cloud, &id, "status", "saving");
    set(&cloud, &id, "updated_at", "2020-01-01T00:00:00Z");
    assert_ne!(assert_publishes(&cloud, &*client, &sample), id);
}

#[test]
fn a_hidden_image_is_ours_but_not_a_snapshot_or_another_projects() {
    let (cloud, sample) = (StandIn::<OpenStack>::start(), Sample::new(1));
    let client = cloud.client("demo");
    let id = client.publish(&sample.upload("demo")).unwrap();
    for (copy, key) in [("0", "name"), ("00", "owner")] {
        let image = cloud.state().api.images[&id].clone();
        cloud.state().api.images.insert(copy.into(), image);
        set(&cloud, copy, "id", copy);
        set(&cloud, copy, key, "other");
    }
    set(&cloud, &id, "os_hidden", true);
    assert_eq!(assert_publishes(&cloud, &*client, &sample), id);
}

#[test]
fn settings_reach_the_image() {
    let (cloud, sample) = (StandIn::<OpenStack>::start(), Sample::new(1));
    cloud.state().api.has_two_regions = true;
    assert_says(cloud.client("demo").list(), &["one, two", "region"]);
    assert_says(
        client_with(&cloud, |it| it.format = Some("vhd".into())),
        &["qcow2 or raw"],
    );
    assert_says(
        client_with(&cloud, |it| {
            it.properties = [("name".into(), "x".into())].into()
        }),
        &["itself"],
    );
    let client = client_with(&cloud, |it| {
        (it.region, it.format) = (Some("one".into()), Some("raw".into()));
        it.properties.insert("hw_disk_bus".into(), "scsi".into());
    });
    let id = client
        .unwrap()
        .publish(&Upload {
            arch: "arm64",
            ..sample.upload("demo")
        })
        .unwrap();
    cloud.assert_holds(&id, &sample);
    let image = cloud.state().api.images[&id].0.clone();
    assert_eq!(
        ["disk_format", "architecture", "hw_disk_bus"].map(|it| &image[it]),
        ["raw", "aarch64", "scsi"]
    );
}

#[test]
fn servers_and_volumes_are_users_and_a_gap_is_an_error() {
    let cloud = StandIn::<OpenStack>::start();
    cloud.state().api.cinder_type = Some("volume");
    let client = cloud.client("demo");
    let id = client.publish(&Sample::new(1).upload("demo")).unwrap();
    cloud.start_machine(&id);
    cloud
        .state()
        .api
        .volumes
        .push(json!({ "id": "v1", "volume_image_metadata": { "image_id": id } }));
    let images = client.list().unwrap();
    assert_eq!(
        client.users(&images).unwrap()[&id],
        ["server w-1", "volume v1"]
    );
    cloud.state().api.has_cell_down = true;
    assert_says(client.users(&images), &["Nova cannot say"]);
}

#[test]
fn sharing_counts_as_use() {
    let cloud = StandIn::<OpenStack>::start();
    let client = cloud.client("demo");
    let id = client.publish(&Sample::new(1).upload("demo")).unwrap();
    let is_used_as = |visibility: &str| {
        set(&cloud, &id, "visibility", visibility);
        (client.users(&client.list().unwrap()).unwrap()).contains_key(&id)
    };
    let all = ["private", "shared", "community", "public"];
    assert_eq!(all.map(is_used_as), [false, false, true, true]);
    cloud.state().api.members = vec![json!({ "member_id": "p2", "status": "pending" })];
    assert_eq!(all.map(is_used_as), [false, true, true, true]);
}

#[test]
fn clouds_yaml_is_read_as_people_save_it() {
    let (cloud, home) = (StandIn::<OpenStack>::start(), tempfile::tempdir().unwrap());
    let [clouds, secure] =
        ["clouds", "secure"].map(|it| home.path().join(it).display().to_string());
    let list = |name: &str, text: &str| {
        std::fs::write(&clouds, text).unwrap();
        let variables = [
            ("OS_CLOUD", name),
            ("OS_CLIENT_CONFIG_FILE", &clouds),
            ("OS_CLIENT_SECURE_FILE", &secure),
        ];
        open(
            &Settings {
                endpoint: None,
                ..settings("")
            },
            session("demo", &variables),
        )?
        .list()
    };
    std::fs::write(
        &secure,
        "clouds:\n  site:\n    auth:\n      password: 0123\n",
    )
    .unwrap();
    let text = format!(
        "\u{feff}---\r\nclouds:\r\n  other:\r\n    auth:\r\n      methods: [a]\r\n  site:\r\n    identity_api_version: 3\r\n    \
         auth:\r\n      auth_url: {}/identity/v3/\r\n      username: ann\r\n      project_name: acme\r\n---\r\n",
        cloud.url()
    );
    assert_eq!(list("site", &text).unwrap(), []);
    assert_says(list("typo", &text), &["no cloud \"typo\"", "site"]);
    assert_says(
        list("site", "clouds:\n  site:\n    auth: [hush\n"),
        &["clouds:", "not YAML"],
    );
}
