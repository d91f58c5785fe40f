//! Publishing to Azure, against a mock.

mod identity;
mod mock;

use anyhow::Result;
use kbuild_publish::azure::{Settings, open};
use kbuild_publish::{Provider, Upload};
use serde_json::{Value, json};

use crate::fixture::{Sample, session};
use crate::servers::api::StandIn;
use crate::suite::Platform;
use crate::troubles::{self, Cloud, assert_publishes, assert_says};
use mock::{Azure, COMPUTE};

fn settings(url: &str) -> Settings {
    Settings {
        subscription: Some("sub".into()),
        resource_group: "Images".into(),
        location: "West Europe".into(),
        gallery: None,
        endpoint: Some(url.into()),
    }
}

fn variables<'a>(url: &'a str, secret: &'a str) -> [(&'a str, &'a str); 4] {
    [
        ("AZURE_AUTHORITY_HOST", url),
        ("AZURE_TENANT_ID", "tenant"),
        ("AZURE_CLIENT_ID", "app"),
        ("AZURE_CLIENT_SECRET", secret),
    ]
}

fn client_with(cloud: &StandIn<Azure>, change: impl Fn(&mut Settings)) -> Box<dyn Provider> {
    let mut settings = settings(&cloud.url());
    change(&mut settings);
    open(&settings, session("demo", &variables(&cloud.url(), "hush"))).unwrap()
}

fn profile(id: &str) -> Value {
    json!({ "storageProfile": { "imageReference": { "id": id.to_uppercase() } } })
}

impl Cloud for Azure {
    fn open(url: &str, owner: &str, variables: &[(&str, &str)]) -> Result<Box<dyn Provider>> {
        open(&settings(url), session(owner, variables))
    }

    fn sign_in(url: &str, owner: &str, secret: &str) -> Box<dyn Provider> {
        Self::open(url, owner, &variables(url, secret)).unwrap()
    }

    fn assert_holds(&self, id: &str, sample: &Sample) {
        let image = &self.resources[&id.to_lowercase()];
        assert_eq!(image.body["properties"]["provisioningState"], "Succeeded");
        assert_eq!(self.generation(id), "V2");
        let mut disk = vec![0; sample.bytes.len() + 512];
        for (at, bytes) in &image.pages {
            disk[*at..][..bytes.len()].copy_from_slice(bytes);
        }
        assert!(disk.starts_with(&sample.bytes));
    }

    fn start_machine(&mut self, id: &str) {
        for (name, image) in [("a", ""), ("b", ""), ("w-1", id)] {
            self.add(
                &format!("{COMPUTE}/virtualMachines/{name}"),
                json!({ "properties": profile(image) }),
            );
        }
    }
}

troubles::common_tests!(Azure);

#[test]
fn bad_credentials_are_named() {
    troubles::names_bad_credentials::<Azure>(
        &["az login"],
        &["AZURE_CLIENT_SECRET", "invalid_client"],
    );
}

#[test]
fn a_failed_image_is_removed() {
    troubles::fails_and_recovers::<Azure>(|it| &mut it.fails_tasks, &["InternalOperationError"]);
}

#[test]
fn a_left_disk_is_pruned() {
    troubles::prunes_leftovers::<Azure>(2);
}

#[test]
fn zeros_are_not_sent_and_each_location_has_its_image() {
    let (cloud, sample) = (StandIn::<Azure>::start(), Sample::new(1));
    let west = assert_publishes(&cloud, &*cloud.client("demo"), &sample);
    assert!(cloud.state().api.received < 2 << 20);
    let east = client_with(&cloud, |it| it.location = "eastus".into());
    assert_ne!(assert_publishes(&cloud, &*east, &sample), west);
}

#[test]
fn arm64_and_signed_images_go_to_a_gallery() {
    let (cloud, sample) = (StandIn::<Azure>::start(), Sample::new(1));
    let client = cloud.client("demo");
    for (arch, certificate, named) in [
        ("arm64", None, "Arm64"),
        ("amd64", Some(&b"DER"[..]), "x64"),
    ] {
        let id = client
            .publish(&Upload {
                arch,
                certificate,
                ..sample.upload("demo")
            })
            .unwrap();
        assert_eq!(assert_publishes(&cloud, &*client, &sample), id);
        let properties =
            |id: &str| cloud.state().api.resources[&id.to_lowercase()].body["properties"].clone();
        assert_eq!(
            properties(id.strip_suffix("/versions/1.0.0").unwrap())["architecture"],
            named
        );
        let keys = &properties(&id)["securityProfile"]["uefiSettings"]["additionalSignatures"];
        assert_eq!(
            keys["db"][0]["value"][0].as_str(),
            certificate.map(|_| "REVS")
        );
        client.delete(&client.list().unwrap()[0]).unwrap();
        assert_eq!(
            cloud.state().api.resources.len(),
            1,
            "only the gallery stays"
        );
    }
}

#[test]
fn a_named_gallery_recovers_and_scale_sets_are_users() {
    let (cloud, sample) = (StandIn::<Azure>::start(), Sample::new(1));
    let client = client_with(&cloud, |it| it.gallery = Some("Shared".into()));
    cloud.state().front.fails_tasks = true;
    assert_says(
        client.publish(&sample.upload("demo")),
        &["InternalOperationError"],
    );
    assert_eq!(client.find(sample.hash).unwrap(), None);
    cloud.state().front.fails_tasks = false;
    let id = assert_publishes(&cloud, &*client, &sample);
    assert!(id.starts_with(&format!("{COMPUTE}/galleries/Shared/")));

    let set = format!("{COMPUTE}/virtualMachineScaleSets/pool");
    let latest = profile(id.strip_suffix("/versions/1.0.0").unwrap());
    cloud.state().api.add(
        &set,
        json!({ "properties": { "virtualMachineProfile": latest } }),
    );
    cloud.state().api.add(
        &format!("{set}/virtualMachines/0"),
        json!({ "properties": profile(&id) }),
    );
    let definition = id.rsplit('/').nth(2).unwrap();
    for (name, key, gallery) in [
        ("a", "sharedGalleryImageId", "SharedGalleries/sub-SHARED"),
        ("b", "communityGalleryImageId", "CommunityGalleries/acme-1"),
    ] {
        let reference = json!({ (key): format!("/{gallery}/Images/{definition}/Versions/latest") });
        let machine =
            json!({ "properties": { "storageProfile": { "imageReference": reference } } });
        (cloud.state().api).add(&format!("{COMPUTE}/virtualMachines/{name}"), machine);
    }
    let users = client.users(&client.list().unwrap()).unwrap();
    assert_eq!(
        users[&id],
        [
            "virtual machine IMAGES/a",
            "virtual machine IMAGES/b",
            "scale set IMAGES/pool",
            "scale set instance IMAGES/0"
        ]
    );
}

#[test]
fn an_image_without_the_tags_is_left_alone() {
    let (cloud, sample) = (StandIn::<Azure>::start(), Sample::new(1));
    let client = cloud.client("demo");
    let id = client.publish(&sample.upload("demo")).unwrap();
    cloud
        .state()
        .api
        .add(&id, json!({ "location": "westeurope" }));
    assert_says(client.publish(&sample.upload("demo")), &["leaves it alone"]);
    assert_eq!(client.list().unwrap(), []);
}

#[test]
fn the_token_follows_no_link_to_another_server() {
    let [cloud, other] = [(); 2].map(|()| StandIn::<Azure>::start());
    cloud.start_machine("");
    cloud.state().api.links_to = Some(other.url());
    assert_says(cloud.client("demo").users(&[]), &["sends no credentials"]);
}

#[test]
fn the_subscription_is_the_one_that_az_has_chosen() {
    let (cloud, home) = (StandIn::<Azure>::start(), tempfile::tempdir().unwrap());
    let (url, folder) = (
        cloud.url(),
        [("AZURE_CONFIG_DIR", home.path().to_str().unwrap())],
    );
    let settings = Settings {
        subscription: None,
        ..settings(&url)
    };
    let open = || {
        open(
            &settings,
            session("demo", &[&variables(&url, "hush")[..], &folder].concat()),
        )
    };
    assert_says(open(), &["AZURE_SUBSCRIPTION_ID"]);
    let profile =
        json!({ "subscriptions": [{ "id": "other" }, { "id": "sub", "isDefault": true }] });
    std::fs::write(
        home.path().join("azureProfile.json"),
        format!("\u{feff}{profile}"),
    )
    .unwrap();
    assert_eq!(open().unwrap().list().unwrap(), []);
}
