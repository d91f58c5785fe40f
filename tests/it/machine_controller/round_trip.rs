//! Rendering, importing and rendering again.

use kbuild::import::Severity;
use kbuild::provider::machine_controller::{ROUTE, image_field};
use kbuild::provider::{Kind, Provider};
use kbuild::render::yaml;
use serde_json::{Value, json};

use super::{bodies, cluster, run_import, stock_image};
use crate::generated::{Generator, SSH_KEY, Untried, mend, toml};

const SPECS_PER_PLATFORM: u64 = 40;

fn pool(generator: &mut Generator, provider: &Provider) -> Value {
    let platform = provider.platform.name();
    let min = generator.random.u32(0..3);
    let max = min + generator.random.u32(0..3);
    let start = generator.random.u32(min..=max);
    let mut pool = json!({
        "role": "worker",
        "count": { "min": min, "max": max.max(1), "start": start },
        "machines": generator.table(ROUTE.pool),
        platform: generator.table(provider.machine),
    });
    let more = [
        ("labels", generator.value(&Kind::LABELS).unwrap()),
        (
            "taints",
            json!(["a=b:NoSchedule", "example.com/c:NoExecute"]),
        ),
        (
            "kubelet",
            json!({ "max-pods": 64, "eviction-hard": ["memory.available<1Gi", "nodefs.available<5%"] }),
        ),
    ];
    for (key, value) in more.into_iter().filter(|_| generator.random.bool()) {
        pool[key] = value;
    }
    let takes_image = image_field(provider.platform).is_some();
    if takes_image && generator.random.bool() || !stock_image(platform).is_empty() {
        pool[platform]["image"] = generator.value(&Kind::Text).unwrap();
    }
    if generator.random.bool() {
        pool["machines"]["kubernetes"] = json!("1.33.4-eks.1");
        pool["machines"]["name"] = json!(format!("old.{}", generator.random.u32(..)));
    }
    pool
}

#[test]
fn objects_are_the_same_after_an_import() {
    let mut of_pools = Untried::of(ROUTE.pool);
    for (number, provider) in (0..).zip(ROUTE.providers) {
        let mut of_platform = Untried::of(provider.machine);
        for seed in (0..SPECS_PER_PLATFORM).map(|n| number * 1000 + n) {
            let mut generator = Generator::new(seed);
            let mut spec = json!({
                "cluster": { "name": "demo", "kubernetes": "1.34.2" },
                "machines": { "controller": "machine-controller", "namespace": "fleet" },
                "ssh": { "authorized_keys": Vec::from_iter(generator.random.bool().then_some(SSH_KEY)) },
            });
            for name in &["a", "b"][..generator.random.usize(1..=2)] {
                spec["pools"][name] = pool(&mut generator, provider);
            }
            let Some(first) = mend(&mut spec) else {
                continue;
            };
            for pool in spec["pools"].as_object().unwrap().values() {
                of_pools.tried(&pool["machines"]);
                of_platform.tried(&pool[provider.platform.name()]);
            }

            let before = bodies(&first);
            let (outcome, notes) = run_import(&[&yaml::documents(&before)]);
            let is_whole = outcome
                .notes
                .iter()
                .all(|it| it.severity == Severity::Remark);
            assert!(is_whole, "seed {seed}\n{}\n{notes}", toml(&spec));
            let text = outcome.spec.unwrap();
            assert_eq!(
                bodies(&cluster(&text)),
                before,
                "seed {seed}\n{}\n{text}",
                toml(&spec)
            );
        }
        assert_eq!(of_platform.names(), [""; 0], "{}", provider.platform);
    }
    assert_eq!(of_pools.names(), [""; 0]);
}
