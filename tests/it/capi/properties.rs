//! What holds for any spec, tried on seeded ones.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use kbuild::provider::capi::ROUTE;
use kbuild::provider::{Key, Provider};
use kbuild::render::objects::{Object, Part};
use serde_json::{Value, json};

use super::import::assert_stable;
use super::{least, objects, parse, with};
use crate::generated::{self, Generator, Untried, mend};

/// Valid specs for each provider in turn, which between them have every key.
pub static SPECS: LazyLock<Vec<Vec<Value>>> = LazyLock::new(|| {
    let (mut shared, mut own) = (Untried::of(ROUTE.cluster), Untried::of(ROUTE.pool));
    let mut seeds = 0..5000;
    let mut specs_of = |provider: &Provider| {
        let platform = provider.platform.name();
        let (mut site, mut machine) =
            (Untried::of(provider.cluster), Untried::of(provider.machine));
        let is_last = provider.platform == ROUTE.providers[ROUTE.providers.len() - 1].platform;
        let (mut specs, mut least_left) = (Vec::new(), usize::MAX);
        loop {
            let spec = seeds.find_map(|seed| spec(provider, seed));
            let spec = spec.expect("a key is in no valid spec");
            shared.tried(&spec["machines"]);
            own.tried(&spec["pools"]["web"]["machines"]);
            site.tried(&spec["machines"][platform]);
            machine.tried(&spec["pools"]["web"][platform]);
            let left = [&site, &machine, &shared, &own].map(|it| it.names().len());
            let due: usize = left[..if is_last { 4 } else { 2 }].iter().sum();
            // One that tries nothing new would only cost time.
            if specs.len() < 3 || left.iter().sum::<usize>() < least_left {
                specs.push(spec);
            }
            least_left = left.iter().sum();
            if due == 0 && specs.len() >= 3 {
                return specs;
            }
        }
    };
    ROUTE.providers.iter().map(&mut specs_of).collect()
});

fn spec(provider: &Provider, seed: u64) -> Option<Value> {
    let (platform, mut generator) = (provider.platform.name(), Generator::new(seed));
    let mut machines = generator.table(ROUTE.cluster);
    machines[platform] = generator.table(provider.cluster);
    let mut pools = json!({
        "main": {"machines": generator.table(ROUTE.pool)},
        "web": {"machines": generator.table(ROUTE.pool), platform: generator.table(provider.machine)},
    });
    if generator.random.bool() {
        let settings = json!({"machines": generator.table(ROUTE.pool), "role": "etcd"});
        pools["store"] = with(least(platform)["pools"]["main"].take(), &settings);
    }
    let mut spec = with(
        least(platform),
        &json!({"machines": machines, "pools": pools}),
    );
    mend(&mut spec).map(|_| spec)
}

/// By pool and kind.
fn templates(objects: &[Object]) -> BTreeMap<(String, String), Value> {
    let all = objects.iter().filter(|it| it.part == Part::Template);
    let key = |it: &Object| (it.pool.as_ref().unwrap().to_string(), it.kind().to_owned());
    all.map(|it| (key(it), it.body.clone())).collect()
}

#[test]
fn a_templates_name_changes_exactly_when_a_field_does() {
    let mut generator = Generator::new(7);
    for (provider, specs) in ROUTE.providers.iter().zip(&*SPECS) {
        let platform = provider.platform.name();
        let plain = least(platform);
        let bases = Vec::from_iter(
            specs
                .iter()
                .chain([&plain])
                .map(|it| (it, templates(&objects(it)))),
        );
        let mut bases = bases.iter().cycle();
        // Says whether another value of `key` changed a template.
        let mut vary = |table: &str, key: &Key| {
            let (spec, before) = bases.next().unwrap();
            let mut changed = Value::clone(spec);
            changed["pools"]["web"][table][key.name] = generator.value(&key.kind).unwrap();
            let after = parse(&changed)
                .value
                .map(|it| templates(&generated::objects(&it)));
            for (place, new) in after.iter().flatten() {
                let is_same = new["spec"] == before[place]["spec"];
                assert_eq!(
                    new["metadata"] == before[place]["metadata"],
                    is_same,
                    "{}",
                    key.name
                );
                assert!(
                    is_same || place.0 == "web",
                    "{} reached {place:?}",
                    key.name
                );
            }
            after.is_some_and(|after| after != *before)
        };
        for key in provider.machine {
            assert!(
                (0..50).any(|_| vary(platform, key)),
                "no template shows {}",
                key.name
            );
        }
        assert!(
            ROUTE
                .pool
                .iter()
                .filter(|key| vary("machines", key))
                .count()
                > 2
        );

        for (spec, before) in bases.take(3) {
            assert_eq!(templates(&objects(spec)), *before, "a revert");
            let counts = json!({"main": {"count": 5}, "web": {"count": {"min": 0, "max": 7}}});
            let resized = with(Value::clone(spec), &json!({"pools": counts}));
            assert_eq!(templates(&objects(&resized)), *before, "other counts");
        }
    }
}

#[test]
fn spec_to_objects_to_spec_to_objects_is_stable() {
    for spec in SPECS.iter().flatten() {
        assert_stable(spec);
    }
}

mod full {
    use super::{ROUTE, assert_stable, spec};

    #[test]
    #[ignore = "needs tests/run"]
    fn many_more_specs_are_stable() {
        for provider in ROUTE.providers {
            let specs = (5000..).filter_map(|seed| spec(provider, seed));
            specs.take(60).for_each(|spec| drop(assert_stable(&spec)));
        }
    }
}
