//! Publishing to Nutanix, against a mock.

mod mock;

use anyhow::Result;
use kbuild_formats::Format;
use kbuild_publish::nutanix::{Settings, open};
use kbuild_publish::{Provider, Upload};
use serde_json::json;

use crate::fixture::{Sample, session};
use crate::servers::api::StandIn;
use crate::suite::Platform;
use crate::troubles::{self, Cloud, assert_publishes, assert_says};
use mock::Prism;

impl Cloud for Prism {
    fn open(url: &str, owner: &str, variables: &[(&str, &str)]) -> Result<Box<dyn Provider>> {
        let settings = Settings {
            endpoint: Some(url.into()),
            ..Settings::default()
        };
        open(&settings, session(owner, variables))
    }

    fn sign_in(url: &str, owner: &str, secret: &str) -> Box<dyn Provider> {
        Self::open(
            url,
            owner,
            &[("NUTANIX_USER", "admin"), ("NUTANIX_PASSWORD", secret)],
        )
        .unwrap()
    }

    fn assert_holds(&self, id: &str, sample: &Sample) {
        let image = &self.images[id];
        assert_eq!(image.state, "COMPLETE");
        assert_eq!(image.spec["resources"]["image_type"], "DISK_IMAGE");
        assert!(image.bytes == sample.bytes_as(Format::Qcow2));
    }

    fn start_machine(&mut self, id: &str) {
        for (name, source) in [("a", "other"), ("b", "other"), ("w-1", id), ("c", "other")] {
            let disks = [json!({"data_source_reference": {"kind": "image", "uuid": source}})];
            self.vms
                .push(json!({"metadata": {"uuid": name}, "spec": {"name": name, "resources": {"disk_list": disks}}}));
        }
    }
}

troubles::common_tests!(Prism, without tokens);

#[test]
fn names_bad_credentials() {
    troubles::names_bad_credentials::<Prism>(
        &["no credentials", "NUTANIX_API_KEY"],
        &["401", "NUTANIX_PASSWORD"],
    );
}

#[test]
fn a_failed_task_is_named_and_its_image_removed() {
    troubles::fails_and_recovers::<Prism>(|it| &mut it.fails_tasks, &["The catalog is down"]);
}

#[test]
fn prunes_an_empty_image() {
    troubles::prunes_leftovers::<Prism>(2);
}

#[test]
fn a_damaged_upload_leaves_nothing() {
    let prism = StandIn::<Prism>::start();
    prism.state().api.corrupts = true;
    assert_says(
        prism.client("demo").publish(&Sample::new(1).upload("demo")),
        &["checksum"],
    );
    assert!(prism.state().api.images.is_empty());
}

#[test]
fn a_vm_is_seen_though_the_pages_shift() {
    let prism = StandIn::<Prism>::start();
    let client = prism.client("demo");
    let id = assert_publishes(&prism, &*client, &Sample::new(1));
    prism.start_machine(&id);
    let users = || client.users(&client.list().unwrap()).unwrap();
    prism.state().api.moving_vm = Some(2);
    assert_eq!(users()[&id], ["VM w-1"]);
    prism.state().api.vms.swap(0, 2);
    prism.state().api.vanishing_vm = Some(0);
    assert_eq!(users()[&id], ["VM w-1"]);
}

#[test]
fn a_renamed_image_is_not_ours() {
    let prism = StandIn::<Prism>::start();
    let client = prism.client("demo");
    let id = assert_publishes(&prism, &*client, &Sample::new(1));
    prism.state().api.images.get_mut(&id).unwrap().spec["name"] = "golden".into();
    assert_eq!(client.list().unwrap(), []);
}

#[test]
fn takes_a_key_and_places_the_image_on_named_clusters() {
    let (prism, sample) = (StandIn::<Prism>::start(), Sample::new(1));
    let client = |cluster: &str| {
        let settings = Settings {
            clusters: vec![cluster.into()],
            ..Settings::default()
        };
        let variables = [
            ("NUTANIX_ENDPOINT", &*prism.url()),
            ("NUTANIX_API_KEY", "hush-key\n"),
        ];
        open(&settings, session("demo", &variables)).unwrap()
    };
    assert_says(
        client("central").publish(&sample.upload("demo")),
        &["`clusters`", "east", "west"],
    );
    let arm = Upload {
        arch: "arm64",
        ..sample.upload("demo")
    };
    assert_says(client("west").publish(&arm), &["no arm64"]);
    assert_eq!(prism.writes(), 0);

    let id = assert_publishes(&prism, &*client("west"), &sample);
    assert_eq!(
        prism.state().api.images[&id].spec["resources"]["initial_placement_ref_list"],
        json!([{"kind": "cluster", "uuid": "id-west"}])
    );
}
