//! `[pull]`, and pools with a `count`.

use super::*;
use crate::cluster::{Count, Span};

const POOL: &str = r#"
[pools.auto]
role = "worker"
image = "node"
count = { min = 1, max = 5 }
"#;

fn pulling() -> String {
    with(&format!("[pull]\nurl = \"s3://fleet/kbuild\"\n{POOL}"))
}

#[test]
fn a_pool_with_a_count_pulls_from_the_cache_unless_told_otherwise() {
    let cached = edited("[cache]", "[cache]\nurl = \"gs://builds\"\n#");
    assert_eq!(valid(&cached).pull, None);
    let cluster = valid(&(cached + POOL));
    let pull = cluster.pull.as_ref().unwrap();
    assert_eq!(
        (&*pull.url, pull.interval),
        ("gs://builds", Span::minutes(1))
    );
    let own = cluster.pools["auto"].pulling.as_ref().unwrap();
    assert_eq!(own.count, Count { min: 1, max: 5 });
    assert_eq!(own.addresses, [cluster.network.nodes.unwrap()]);
    assert_eq!(&*own.names[0], "*");
    assert_eq!(cluster.pulling_pools().count(), 1);
    assert_eq!(&*valid(&pulling()).pull.unwrap().url, "s3://fleet/kbuild");
}

/// Each row is `old | new | words of the message`.
const SLIPS: &str = r#"
s3://fleet/kbuild | oci://registry/kbuild | no conditional writes
s3://fleet/kbuild | s3://me:hunter2@fleet | holds credentials
s3://fleet/kbuild | shared | relative path
url = "s3://fleet/kbuild" | # | needs a store
url = "s3://fleet/kbuild" | ulr = "s3://x" | did you mean `url`?
"s3://fleet/kbuild" | "/mnt"\nendpoint = "http://a" | no endpoint
[pull] | [pull]\nendpoint = "https://me:hunter2@a" | no user or password
[pull] | [pull]\nregion = "eu west" | not a region
max = 5 | max = 0 | more than `max`
max = 5 | max = -1 | 0 to 100000
max = 5 | max = 254 | too small for 257 nodes
, max = 5 |  | `max` is missing
{ min = 1, max = 5 } | "3" | { min = 1, max = 5 }
5 } | 5 }\nhosts = {} | either `hosts` or `count`
5 } | 5 }\nnames = ["Auto-*"] | not a pattern
5 } | 5 }\nnames = [] | empty
5 } | 5 }\naddresses = ["192.0.0.0/16"] | not inside the node range
count = { min = 1, max = 5 } | names = ["a*"] | for a pool that pulls
auto]\nrole = "worker" | auto]\nrole = "control-plane" | cannot join by themselves
nodes = "192.0.2.0/24" | # | which addresses
"#;

#[test]
fn each_slip_gives_one_error() {
    for row in SLIPS.trim().lines() {
        let row = row.replace("\\n", "\n");
        let [old, new, words] = Vec::from_iter(row.split(" | "))[..] else {
            panic!("{row}");
        };
        assert!(pulling().contains(old), "{row}");
        let error = only_error(pulling().replacen(old, new, 1));
        let message = format!("{}; {}", error.cause, error.remedy);
        assert!(message.contains(words), "{row}\n{message}");
        assert!(!message.contains("hunter2"));
    }
}

#[test]
fn a_trusted_key_that_is_none_gets_a_warning() {
    let trusting = |key: &str| edited("[cache]", &format!("[cache]\ntrusted_keys = [{key:?}]\n#"));
    let key = kbuild_cache::keys::SigningKey::from_seed(&[1; 32]).unwrap();
    let key = key.public().to_string();
    valid(&trusting(&key));
    let checked = check(trusting(&key[..key.len() - 2]));
    assert!(checked.value.is_some());
    assert!(checked.diagnostics[0].remedy.contains("cache keygen"));
}
