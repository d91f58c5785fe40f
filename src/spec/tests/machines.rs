//! Pools whose machines a controller runs.

use serde_json::json;

use super::{check, only_error, valid};
use crate::cluster::Count;

const STOCK: &str = r#"
cluster = { name = "shop", kubernetes = "1.34.1" }

[machines]
controller = "machine-controller"

[machines.hetzner]
location = "fsn1"
instance_type = "cx22"

[pools.big]
role = "worker"
count = { min = 1, max = 5, start = 3 }
hetzner = { instance_type = "cx52" }

[pools.small]
role = "worker"
count = 2
hetzner = {}
"#;

#[test]
fn a_pool_takes_its_platforms_defaults_and_needs_no_store_or_control_plane() {
    let cluster = valid(STOCK);
    let [(pool, big), (_, small)] = Vec::from_iter(cluster.managed_pools())[..] else {
        panic!("{cluster:?}");
    };
    assert!(pool.pulling.is_none() && !pool.runs_kubernetes());
    assert_eq!((big.count, big.start), (Count { min: 1, max: 5 }, 3));
    assert!(big.is_autoscaled() && !small.is_autoscaled());
    assert_eq!(big.machine.fields()["serverType"], json!("cx52"));
    assert_eq!(small.machine.fields()["serverType"], json!("cx22"));
    assert_eq!(small.machine.text("location"), Some("fsn1"));
    assert!(crate::pki::wanted(&cluster).unwrap().is_empty());
}

#[test]
fn the_manuals_example_is_valid() {
    let manual = include_str!("../../../docs/spec.md");
    let example = manual.split("```toml\n[machines]").nth(1).unwrap();
    let example = example.split("```").next().unwrap();
    let cluster = &STOCK[..STOCK.find("[machines]").unwrap()];
    let cluster = valid(&format!("{cluster}[machines]{example}"));
    assert_eq!(cluster.managed_pools().count(), 1);
}

const SLIPS: &str = r#"
"machine-controller" | "machinecontroller" | did you mean "machine-controller"
controller = "machine-controller" |  | `controller` is missing
instance_type = "cx22" | instance_typ = "cx22" | did you mean `instance_type`
"cx52" | 52 | expected text
start = 3 | start = 6 | use 1 to 5
count = 2 | count = 2\nhosts = {} | either `hosts` or `count`
count = 2 | count = 2\nnames = ["a"] | does nothing here
count = 2 | count = 2\nmachines.kubernetes = "1.33" | whole Kubernetes version
count = 2 | count = 2\nmachines.name = "A_b" | name of a Kubernetes object
small]\nrole = "worker" | small]\nrole = "control-plane" | runs only workers
hetzner = {} | docker = { a = 1 } | no provider for docker
hetzner = {} | digitalocean = { region = "a", instance_type = "b", image = "c" } | image of yours
, kubernetes = "1.34.1" |  | needs `cluster.kubernetes`
"#;

#[test]
fn each_slip_gives_one_error() {
    for slip in SLIPS.trim().lines().map(|line| line.replace("\\n", "\n")) {
        let [old, new, said] = Vec::from_iter(slip.split(" | "))[..] else {
            panic!("{slip}");
        };
        assert!(STOCK.contains(old), "{slip}");
        let error = only_error(STOCK.replacen(old, new, 1));
        let told = format!("{}; {}", error.cause, error.remedy);
        assert!(told.contains(said), "{slip}: {told}");
    }
}

#[test]
fn a_controllers_key_without_a_controller_says_what_is_missing() {
    let error = only_error("cluster.name = 'a'\n[pools.a]\nrole = 'plain'\nhetzner.location = 'b'");
    assert!(error.remedy.contains("under `[machines]`"), "{error:?}");
}

#[test]
fn a_credential_is_refused_and_not_shown() {
    let spec = STOCK.replace("hetzner = {}", "hetzner = { token = 'hunter2' }");
    let diagnostics = check(spec).diagnostics;
    assert_eq!(diagnostics.len(), 1);
    assert!(!diagnostics[0].render(false).contains("hunter2"));
}
