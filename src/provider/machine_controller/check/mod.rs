//! The rules that span keys: what the controller would refuse, and what could never reach a machine.

mod clouds;
mod reach;

use serde_json::{Value, json};

use super::values::REFERENCE;
use super::{GROUP_LABEL, MAX_SIZE, MIN_SIZE, PROFILE, ROUTE, group_name, usual_pace};
use crate::cluster::{Cluster, LabelValue, Managed, Pool};
use crate::provider::{Kind, Objection};

pub fn objections(cluster: &Cluster) -> Vec<Objection> {
    let mut found = Vec::new();
    for (pool, managed) in cluster.managed_pools() {
        let mut check = Check {
            pool,
            managed,
            found: &mut found,
        };
        check.group();
        check.annotations();
        check.references();
        check.reach(cluster);
        check.cloud();
    }
    found
}

struct Check<'a> {
    pool: &'a Pool,
    managed: &'a Managed,
    found: &'a mut Vec<Objection>,
}

impl Check<'_> {
    /// `key` starts in the pool's table.
    fn error(&mut self, key: &[&str], cause: impl Into<String>, remedy: impl Into<String>) {
        let key = [&["pools", self.pool.name.as_str()], key].concat();
        self.found.push(Objection::error(&key, cause, remedy));
    }

    fn warning(&mut self, key: &[&str], cause: impl Into<String>, remedy: impl Into<String>) {
        let key = [&["pools", self.pool.name.as_str()], key].concat();
        self.found.push(Objection::warning(&key, cause, remedy));
    }

    fn group(&mut self) {
        let (pool, managed) = (self.pool, self.managed);
        let settings = &managed.settings;
        let selector = settings.pairs("selector");
        if selector.is_empty() {
            let name = group_name(pool, managed);
            if name.parse::<LabelValue>().is_err() {
                let cause = format!("this name is too long for the label `{GROUP_LABEL}`");
                self.error(
                    &["machines", "name"],
                    cause,
                    "shorten it, or give a `selector`",
                );
            }
            if pool
                .labels
                .get(GROUP_LABEL)
                .is_some_and(|value| value.as_str() != name)
            {
                let cause =
                    format!("`{GROUP_LABEL}` is the label by which the group finds its machines");
                self.error(
                    &["labels", GROUP_LABEL],
                    cause,
                    "leave it out, or give `machines.selector`",
                );
            }
        }
        for (label, value) in settings.pairs("machine_labels") {
            if selector.iter().any(|it| it.0 == label && it.1 != value) {
                let cause = format!("`selector` gives the label `{label}` another value");
                self.error(
                    &["machines", "machine_labels", label],
                    cause,
                    "leave it out here",
                );
            }
        }

        let usual = usual_pace(settings.has("static_network"));
        let is_zero = |key, usual: i64| {
            (settings.get(key)).map_or(usual == 0, |it| *it == json!(0) || *it == json!("0%"))
        };
        if is_zero("max_surge", usual.0) && is_zero("max_unavailable", usual.1) {
            let cause =
                "`max_surge` and `max_unavailable` are both 0, so no machine could be replaced";
            self.error(&["machines", "max_surge"], cause, "raise one of them");
        }
        if settings
            .get("static_network")
            .is_some_and(|it| it.get("address").is_some())
            && managed.count.max > 1
        {
            let cause = "every machine of this pool would get the same address";
            self.warning(
                &["machines", "static_network"],
                cause,
                "give each machine a pool with `count = 1`",
            );
        }
    }

    fn annotations(&mut self) {
        let managed = self.managed;
        let annotations = managed.settings.pairs("annotations");
        let given = |name| annotations.iter().find(|it| it.0 == name).map(|it| it.1);
        // Equal bounds leave the size to the spec. Others would have two owners fight over it.
        let (min, max) = (given(MIN_SIZE), given(MAX_SIZE));
        if min != max || (min.is_some() && managed.is_autoscaled()) {
            let cause = "an autoscaler's bounds come from the pool's `count`";
            self.error(
                &["machines", "annotations"],
                cause,
                "take these annotations out, and write `count = { min = 1, max = 5 }`",
            );
        }
        if given(PROFILE).is_some() {
            let cause = "this annotation has a key of its own";
            self.error(
                &["machines", "annotations", PROFILE],
                cause,
                "write `os_profile`",
            );
        }
    }

    fn references(&mut self) {
        let managed = self.managed;
        let Kind::Table(sources) = REFERENCE else {
            return;
        };
        let is_unclear = |value: &Value| {
            let table = value.as_object();
            table.is_some_and(|it| {
                sources
                    .iter()
                    .filter(|key| it.contains_key(key.name))
                    .count()
                    != 1
            })
        };
        let keys = ROUTE
            .provider(managed.platform)
            .map_or(&[][..], |it| it.machine);
        for key in keys {
            let values = match (key.kind, managed.machine.get(key.name)) {
                (Kind::Any(_), Some(value)) => std::slice::from_ref(value),
                (Kind::List(Kind::Any(_)), Some(Value::Array(items))) => items,
                _ => continue,
            };
            if values.iter().any(is_unclear) {
                let cause = "a reference names one source";
                self.error(
                    &[managed.platform.name(), key.name],
                    cause,
                    "give `secret` or `config_map`",
                );
            }
        }
    }
}
