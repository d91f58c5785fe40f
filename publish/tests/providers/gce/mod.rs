//! Publishing to GCE, against a mock.

mod mock;

use std::cell::RefCell;
use std::io::Read;

use anyhow::Result;
use kbuild_formats::Format;
use kbuild_publish::gce::{Settings, open};
use kbuild_publish::{Provider, Source, Upload};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::fixture::{Sample, session};
use crate::servers::api::StandIn;
use crate::suite::Platform;
use crate::troubles::{self, Cloud, assert_publishes, assert_says};
use mock::{BUCKET, Gce, PROJECT};

fn settings(url: &str) -> Settings {
    Settings {
        project: PROJECT.into(),
        bucket: format!("gs://{BUCKET}/"),
        storage_location: Some("eu".into()),
        endpoint: Some(url.into()),
    }
}

fn name(id: &str) -> &str {
    id.strip_prefix("projects/acme/global/images/").unwrap()
}

thread_local!(static FILES: RefCell<Vec<NamedTempFile>> = const { RefCell::new(Vec::new()) });

impl Cloud for Gce {
    fn open(url: &str, owner: &str, variables: &[(&str, &str)]) -> Result<Box<dyn Provider>> {
        open(
            &settings(url),
            session(owner, &[variables, &[("NO_GCE_CHECK", "true")]].concat()),
        )
    }

    fn sign_in(url: &str, owner: &str, secret: &str) -> Box<dyn Provider> {
        let credentials = json!({
            "type": "authorized_user",
            "client_id": "app",
            "client_secret": "hush",
            "refresh_token": secret,
            "token_uri": format!("{url}/token"),
        });
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, credentials.to_string()).unwrap();
        let path = file.path().to_str().unwrap().to_owned();
        // It is read at each sign-in, so it stays until the test's thread ends.
        FILES.with_borrow_mut(|files| files.push(file));
        Self::open(url, owner, &[("GOOGLE_APPLICATION_CREDENTIALS", &path)]).unwrap()
    }

    fn assert_holds(&self, id: &str, sample: &Sample) {
        let (image, archive) = &self.images[name(id)];
        assert_eq!(image["status"], "READY");
        assert!(
            image["guestOsFeatures"]
                .as_array()
                .unwrap()
                .contains(&json!({ "type": "UEFI_COMPATIBLE" }))
        );
        let mut archive = tar::Archive::new(flate2::read::MultiGzDecoder::new(&archive[..]));
        let mut disk = vec![0; sample.bytes.len()];
        archive
            .entries()
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .read_exact(&mut disk)
            .unwrap();
        assert!(disk == sample.bytes);
    }

    fn start_machine(&mut self, id: &str) {
        let link = format!("https://www.googleapis.com/compute/v1/{id}");
        self.disks
            .extend(["a", "b", "c"].map(|name| json!({ "name": name })));
        self.disks.push(
            json!({ "name": "root", "sourceImage": link, "users": ["zones/b/instances/w-1"] }),
        );
    }
}

troubles::common_tests!(Gce);

#[test]
fn bad_credentials_are_named() {
    troubles::names_bad_credentials::<Gce>(
        &["gcloud auth application-default login"],
        &["invalid_grant"],
    );
}

#[test]
fn a_failed_import_is_removed() {
    troubles::fails_and_recovers::<Gce>(|it| &mut it.fails_tasks, &["INVALID_IMAGE_TAR"]);
}

#[test]
fn a_left_archive_is_pruned() {
    troubles::prunes_leftovers::<Gce>(2);
}

#[test]
fn a_left_archive_is_not_sent_again() {
    let (cloud, sample) = (StandIn::<Gce>::start(), Sample::new(1));
    let client = cloud.client("demo");
    cloud.refuse_writes_from(Some(2));
    assert_says(
        client.publish(&sample.upload("demo")),
        &["docs/providers/gce.md"],
    );
    cloud.refuse_writes_from(None);
    assert_publishes(&cloud, &*client, &sample);
    let size = sample.file(Format::Gce).unwrap().metadata().unwrap().len();
    assert_eq!(cloud.state().api.received as u64, size);
}

#[test]
fn an_upload_goes_on_from_what_the_server_kept() {
    let cloud = StandIn::<Gce>::start();
    cloud.state().api.keeps_little = true;
    cloud.state().api.forgets = 2;
    cloud.state().front.loses_replies = true;
    assert_publishes(&cloud, &*cloud.client("demo"), &Sample::new(1));
}

#[test]
fn damaged_bytes_make_no_object() {
    let cloud = StandIn::<Gce>::start();
    cloud.state().api.flips_a_bit = true;
    assert_says(
        cloud.client("demo").publish(&Sample::new(1).upload("demo")),
        &["CRC32C", "run again"],
    );
    assert!(cloud.state().api.objects.is_empty());
}

#[test]
fn an_image_has_its_architecture_and_certificate() {
    let (cloud, sample) = (StandIn::<Gce>::start(), Sample::new(1));
    let owner = "o".repeat(63);
    let upload = Upload {
        arch: "arm64",
        certificate: Some(b"DER"),
        ..sample.upload(&owner)
    };
    let id = cloud.client(&owner).publish(&upload).unwrap();
    let image = cloud.state().api.images[name(&id)].0.clone();
    assert_eq!(image["architecture"], "ARM64");
    assert_eq!(image["storageLocations"], json!(["eu"]));
    assert_eq!(
        image["shieldedInstanceInitialState"]["dbs"],
        json!([{ "fileType": "X509", "content": "REVS" }])
    );
}

#[test]
fn what_people_copied_or_changed_is_left_alone() {
    let (cloud, sample) = (StandIn::<Gce>::start(), Sample::new(1));
    let client = cloud.client("demo");
    let id = client.publish(&sample.upload("demo")).unwrap();
    let mut copy = cloud.state().api.images[name(&id)].clone();
    copy.0["name"] = "kbuild-copy".into();
    cloud.state().api.images.insert("kbuild-copy".into(), copy);
    assert_publishes(&cloud, &*client, &sample);

    let set = |key: &str, value: Value| {
        cloud.state().api.images.get_mut(name(&id)).unwrap().0[key] = value
    };
    set("deprecated", json!({ "state": "OBSOLETE" }));
    assert_says(client.find(sample.hash), &["OBSOLETE", "ACTIVE"]);
    set("description", "mine".into());
    assert_says(client.publish(&sample.upload("demo")), &["leaves it alone"]);
    assert_eq!(client.list().unwrap(), []);
}

#[test]
fn disks_and_templates_are_users_and_a_gap_is_an_error() {
    let cloud = StandIn::<Gce>::start();
    let client = cloud.client("demo");
    let id = client.publish(&Sample::new(1).upload("demo")).unwrap();
    cloud.start_machine(&id);
    let disks =
        json!([{ "initializeParams": { "sourceImage": format!("global/images/{}", name(&id)) } }]);
    cloud
        .state()
        .api
        .disks
        .push(json!({ "name": "spare", "sourceImage": id }));
    cloud
        .state()
        .api
        .templates
        .push(json!({ "name": "workers", "properties": { "disks": disks } }));
    cloud.state().api.images.get_mut(name(&id)).unwrap().0["family"] = "nodes".into();
    for family in ["nodes", "other-nodes"] {
        let disk = json!({ "initializeParams": { "sourceImage": format!("global/images/family/{family}") } });
        let template = json!({ "name": format!("x-{family}"), "properties": { "disks": [disk] } });
        cloud.state().api.templates.push(template);
    }
    let images = client.list().unwrap();
    assert_eq!(
        client.users(&images).unwrap()[&id],
        [
            "instance w-1",
            "disk spare",
            "instance template workers",
            "instance template x-nodes"
        ]
    );
    cloud.state().api.has_zone_down = true;
    assert_says(client.users(&images), &["zones/a"]);
}

#[test]
fn a_setting_cannot_change_the_url() {
    let cloud = StandIn::<Gce>::start();
    let settings = Settings {
        project: "acme/../other".into(),
        ..settings(&cloud.url())
    };
    assert_says(open(&settings, session("demo", &[])), &["`project`"]);
}
