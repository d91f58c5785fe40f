//! `[providers]`, and where each image goes.

use kbuild_publish::Api;

use super::*;

const HEAD: &str = r#"
cluster.name = "demo"
images.a.recipes = ["aws", "azure", "gce", "hetzner", "openstack"]
images.b = {}
"#;

fn sites(lines: &str) -> Vec<String> {
    let cluster = valid(&format!("{HEAD}{lines}"));
    let sites = cluster.sites.iter().map(|(target, site)| {
        let images = String::from_iter(site.images.iter().map(|name| name.as_str()));
        format!("{target} {images} ({})", site.scope())
    });
    sites.collect()
}

#[test]
fn an_image_goes_to_its_pools_regions_and_to_every_listed_one() {
    let pool = "pools.p = { role = 'plain', image = 'a', aws.region = 'US-East-1' }\n";
    assert_eq!(sites(pool), ["aws/us-east-1 a (demo)"]);
    let listed = "providers.aws = { regions = ['eu-west-1'], owner = 'team' }";
    assert_eq!(
        sites(&format!("{pool}{listed}")),
        ["aws/eu-west-1 a (team)", "aws/us-east-1 a (team)"]
    );
    let implied = format!("pools.p = {{ role = 'plain', image = 'a', aws = {{}} }}\n{listed}");
    assert_eq!(sites(&implied), ["aws/eu-west-1 a (team)"]);
}

#[test]
fn a_place_where_no_image_goes_is_still_there_to_prune() {
    assert_eq!(sites(""), [""; 0]);
    let tables = "providers.gce = { project = 'p', bucket = 'b' }\nproviders.aws.regions = ['x-1']";
    assert_eq!(sites(tables), ["aws/x-1  (demo)", "gce  (demo p)"]);
    let stock = "pools.p = { role = 'plain', hetzner.image = 'debian-13' }";
    assert_eq!(sites(stock), [""; 0]);
}

#[test]
fn every_platform_takes_all_of_its_keys() {
    let spec = r#"
cluster.name = "demo"
images.a.publish = ["aws", "azure", "cloudstack", "gce", "hetzner", "http", "nutanix", "oci", "openstack", "vsphere"]
[providers]
aws = { regions = ["a-1", "b-1"], kms_key = ["arn:aws:kms:b-1:1:key/b", "arn:aws:kms:a-1:1:key/a"], tags = { "Cost Centre" = "" } }
azure = { locations = ["westeurope"], subscription = "s", resource_group = "r", gallery = "g" }
cloudstack = { zones = ["Zone 1"], endpoint = "https://cs.example.com/client/api", project = "p", hypervisor = "KVM" }
gce = { project = "p", bucket = "b", storage_location = "eu" }
http = { url = "https://images.example.com/a", upload = "s3://images/a", format = "raw" }
nutanix = { endpoint = "pc.example.com:9440", ca_file = "ca.pem", clusters = ["one"] }
oci = { repository = "oci://registry.example.com/a/b", container_disk = true }
openstack = { cloud = "c", format = "raw", properties = { hw_disk_bus = "scsi" } }
vsphere = { endpoint = "vc.example.com", datacenter = "DC 1", folder = "t", datastore = "d" }
"#;
    let cluster = valid(spec);
    let scopes = (cluster.sites.iter()).map(|(target, site)| format!("{target}: {}", site.scope()));
    // Records hold these, so they may never change.
    let expected = [
        "aws/a-1: demo",
        "aws/b-1: demo",
        "azure/westeurope: demo s r",
        "cloudstack/Zone 1: demo https://cs.example.com/client/api p",
        "gce: demo p",
        "hetzner: demo",
        "http: demo https://images.example.com/a raw",
        "nutanix: demo pc.example.com:9440",
        "oci: demo registry.example.com/a/b qcow2 container-disk",
        "openstack: demo c",
        "vsphere: demo vc.example.com DC 1 t",
    ];
    assert_eq!(Vec::from_iter(scopes), expected);
    let Some(Api::Aws(first)) = &cluster.sites.values().next().unwrap().api else {
        panic!()
    };
    assert_eq!(first.kms_key.as_deref(), Some("arn:aws:kms:a-1:1:key/a"));
}

#[test]
fn a_mistake_about_a_platform_is_named_once() {
    let pool = |keys: &str| format!("pools.p = {{ role = 'plain', {keys} }}");
    for (lines, expected) in [
        (pool("image = 'a', aws = {}"), "`region` is missing"),
        (pool("image = 'a', gce = {}"), "[providers.gce]"),
        (pool("image = 'a', hetzner.image = 'x'"), "either one of"),
        (pool("hetzner = {}, openstack = {}"), "on hetzner already"),
        (pool("hetzner.image = ' x'"), "a name or ID"),
        (pool("hetzner.imag = 'x'"), "image"),
        ("images.c.publish = ['aws']".into(), "regions = "),
        ("images.c.publish = ['asw']".into(), "aws"),
        ("providers.gce.project = 'p'".into(), "bucket"),
        (
            "providers.oci.repository = 'r.example.com/a:1'".into(),
            "no scheme, user or tag",
        ),
        (
            "providers.http = { url = 'https://a.example.com', format = 'oci' }".into(),
            "qcow2",
        ),
        (
            "providers.aws = { regions = ['a-1'], kms_key = 'alias/x' }".into(),
            "no key is given for a-1",
        ),
    ] {
        let said = only_error(format!("{HEAD}{lines}")).render(false);
        assert!(said.contains(expected), "{lines}\n{said}");
    }
}

#[test]
fn a_pool_whose_image_lacks_its_platforms_recipe_is_warned_of() {
    let checked = check(format!(
        "{HEAD}pools.p = {{ role = 'plain', image = 'b', hetzner = {{}} }}"
    ));
    let said = checked.diagnostics[0].render(false);
    assert!(
        checked.value.is_some() && said.contains("add \"hetzner\" to `recipes`"),
        "{said}"
    );
}
