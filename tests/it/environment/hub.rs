//! A hub and its clusters: what they take from it, and what is refused.

use kbuild::cluster::Cluster;
use kbuild::spec::{self, Folder};
use serde_json::json;

use super::{FILE, edit, errors, example, kbuild};
use crate::support::Project;

const GREEN: &str = "green/kbuild.toml";

fn cluster(project: &Project, folder: &str) -> Cluster {
    let text = project.read(&format!("{folder}/kbuild.toml"));
    let folder = Folder::new(&project.path(folder)).unwrap();
    let checked = spec::parse("kbuild.toml", text.as_bytes(), &folder);
    checked
        .value
        .unwrap_or_else(|| panic!("{:#?}", checked.diagnostics))
}

#[test]
fn a_cluster_has_its_hubs_subnets_whatever_zones_it_keeps_to() {
    let project = example();
    edit(&project, FILE, "nodes = \"10.0.0.0/16\"", "");
    edit(
        &project,
        "hub/kbuild.toml",
        "[pools.bastion]",
        "[network]\nnodes = \"10.7.0.0/16\"\n[pools.bastion]",
    );
    let [hub, blue, green] =
        ["hub", "blue", "green"].map(|it| cluster(&project, it).cloud.unwrap());
    assert_eq!((&blue.subnets, &blue.network), (&hub.subnets, &hub.network));
    let ranges = green
        .subnets
        .values()
        .map(|it| format!("{} {}", it.name, it.cidr.unwrap()));
    let expected = ["eu-west-1b 10.7.64.0/19", "utility-eu-west-1b 10.7.4.0/22"];
    assert_eq!(Vec::from_iter(ranges), expected);
    assert_eq!((hub.seats().count(), blue.seats().count()), (0, 3));
}

#[test]
fn a_cluster_that_leaves_its_hub_or_clashes_with_a_sibling_is_refused() {
    let blue = cluster(&example(), "blue").cloud.unwrap();
    let mut seats = blue.seats().map(|it| it.1);
    let taken = seats.find(|it| it.zone == "eu-west-1b").unwrap().address;
    let fixed = format!("count = 1\naws.fixed_addresses = [\"{taken}\"]");
    let zones = "zones = [\"eu-west-1b\"]";
    #[rustfmt::skip]
    let cases = [
        ("eu-west-1b", "eu-west-1d", ":12 cloud.zones: \"eu-west-1d\" is not one of the hub's zones"),
        ("count = 1", "count = 1\naws.zones = [\"eu-west-1d\"]", "pools.control.aws.zones: \"eu-west-1d\" is not"),
        (zones, "region = \"us-east-1\"", "cloud.region: this cluster is in its hub's network, which has eu-west-1"),
        (zones, "topology = \"public\"", "cloud.topology: this cluster is in its hub's network"),
        (zones, "subnets.a = { zone = \"eu-west-1a\" }", "cloud.subnets: this cluster is in its hub's network"),
        ("[network]", "[network]\nnodes = \"10.1.0.0/16\"", "network.nodes: this cluster is in its hub's"),
        ("100.97.0.0/16", "100.96.128.0/17", "network.pods: 100.96.128.0/17 overlaps 100.96.0.0/16, which the cluster in ../blue"),
        ("[network]", "[network]\nservices = \"100.96.0.0/20\"", "network.services: 100.96.0.0/20 overlaps"),
        ("[network]", "[dns]\nzone = \"corp\"\nprivate = true\n[network]", "dns.zone: the hub's network does not see"),
        ("count = 1", &fixed, &format!("fixed_addresses: the cluster in ../blue has {taken}")),
        ("\"green\"", "\"hub\"", "cluster.name: the cluster in ../hub has this name too"),
        (zones, "name = \"blue.internal\"", "cloud.name: the cluster in ../blue has this name in the cloud too"),
    ];
    for (old, new, expected) in cases {
        let project = example();
        edit(&project, GREEN, old, new);
        let said = errors(&project, "green");
        assert!(
            said.starts_with(GREEN) && said.contains(expected),
            "{new}: {said}"
        );
    }
}

#[test]
fn without_a_hub_only_clusters_in_one_network_can_clash() {
    let project = example();
    edit(&project, FILE, "hub = \"hub\"", "");
    edit(&project, GREEN, "100.97.", "100.96.");
    kbuild(&project, "green", &["validate"]).ok();
    edit(&project, FILE, "[cloud]", "[cloud]\nnetwork = \"vpc-0123\"");
    let said = errors(&project, "green");
    assert!(
        said.contains("network.pods: ") && said.contains("a subnet in 10.0.32.0/19"),
        "{said}"
    );

    edit(&project, FILE, "network = \"vpc-0123\"", "");
    edit(
        &project,
        GREEN,
        "zones = [\"eu-west-1b\"]",
        "region = \"us-east-1\"\nzones = [\"us-east-1a\"]",
    );
    assert!(errors(&project, "green").contains("though from another region"));
}

#[test]
fn a_hub_has_a_remote_state_and_no_kubernetes() {
    let project = example();
    edit(&project, FILE, "state = \"s3://example-prod-state\"", "");
    assert!(errors(&project, "hub").contains("Terraform's state, which has no bucket"));
    assert!(errors(&project, "blue").contains("environment.hub: hub/kbuild.toml is not valid"));

    let project = example();
    edit(
        &project,
        "hub/kbuild.toml",
        "[pools.tools]",
        "[pools.control]",
    );
    assert!(errors(&project, "hub").contains("pools.control.role: a hub runs no Kubernetes"));
}

#[test]
fn a_bucket_is_made_by_the_first_that_names_it() {
    let project = example();
    let state = |folder| {
        kbuild(
            &project,
            folder,
            &["render", "terraform", "--stack", "state", "--json"],
        )
    };
    assert_eq!(
        state("hub").ok().json()["order"],
        json!(["state", "network", "tools"])
    );
    state("blue").exits(2);
    kbuild(&project, "hub", &["render", "terraform"])
        .exits(2)
        .says(&["--stack", "network"]);

    for file in ["blue/kbuild.toml", GREEN] {
        edit(
            &project,
            file,
            "[network]",
            "[pull]\nurl = \"s3://apart\"\n[network]",
        );
    }
    let text = state("blue").ok().json()["stacks"][0]["text"].to_string();
    assert!(
        text.contains("apart") && !text.contains("example-prod-pull"),
        "{text}"
    );
    state("green").exits(2);

    // Without blue's spec, green would seem to be the first.
    edit(
        &project,
        "blue/kbuild.toml",
        "count = 3",
        "count = \"three\"",
    );
    state("green")
        .exits(1)
        .says(&["depends on the spec in ../blue"]);
    kbuild(&project, "green", &["validate"])
        .ok()
        .says(&["blue/kbuild.toml is not valid"]);
}
