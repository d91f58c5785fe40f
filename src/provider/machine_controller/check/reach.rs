//! Who writes a pool's user data decides which of its settings can reach its machines.

use super::Check;
use crate::cluster::{Cluster, one_of};
use crate::provider::machine_controller::{kubelet_annotations, operating_system};
use crate::recipe::KUBEADM;

/// The keys that only operating-system-manager reads.
const STOCK_KEYS: [&str; 7] = [
    "os",
    "os_options",
    "os_profile",
    "authorized_keys",
    "ssh_ca",
    "cloud_config",
    "static_network",
];

impl Check<'_> {
    pub(super) fn reach(&mut self, cluster: &Cluster) {
        let image = self
            .pool
            .image
            .as_ref()
            .and_then(|it| cluster.images.get(it));
        let Some(image) = image else {
            self.stock_config();
            return self.stock_kubelet();
        };
        if image.has_recipe(KUBEADM) {
            let cause = format!(
                "image {} has the `kubeadm` recipe, which is for Cluster API",
                image.name
            );
            self.error(
                &["image"],
                cause,
                "build the pool's image with the `kubernetes` recipe alone",
            );
        }
        for key in STOCK_KEYS {
            if !self.managed.settings.has(key) {
                continue;
            }
            let cause = format!(
                "`{key}` has no effect on pool {}, whose user data kbuild writes",
                self.pool.name
            );
            let remedy = "give it only to pools on a stock image";
            match key {
                "static_network" => self.error(&["machines", key], cause, remedy),
                _ => self.warning(&["machines", key], cause, remedy),
            }
        }
    }

    fn stock_config(&mut self) {
        let (pool, managed) = (self.pool, self.managed);
        let config = &pool.config;
        let tables = [
            ("files", config.files.is_empty()),
            ("units", config.units.is_empty()),
            ("sysctls", config.sysctls.is_empty()),
            ("modules", config.modules.is_empty()),
            ("users", config.users.is_empty()),
            ("checks", config.checks.is_empty()),
            ("kube_proxy", config.kube_proxy.is_empty()),
        ];
        for (table, _) in tables.into_iter().filter(|(_, is_empty)| !is_empty) {
            let remedy = "give the pool one of the spec's images, or put this in an \
                          OperatingSystemProfile and name that in `machines.os_profile`";
            self.unreached(&[table], remedy);
        }
        let os = operating_system(pool, managed);
        if managed.settings.has("static_network") && os != "flatcar" {
            let cause = format!("operating-system-manager sets up no static network on {os}");
            self.warning(
                &["machines", "static_network"],
                cause,
                "use `os = \"flatcar\"`",
            );
        }
    }

    fn stock_kubelet(&mut self) {
        let (pool, managed) = (self.pool, self.managed);
        let known: Vec<_> = kubelet_annotations().collect();
        for (flag, setting) in &pool.config.kubelet {
            let key = ["kubelet", flag.as_str()];
            let Some((_, annotation)) = known.iter().find(|it| it.0 == flag.as_str()) else {
                let flags: Vec<_> = known.iter().map(|it| it.0).collect();
                let remedy = format!(
                    "give the pool one of the spec's images, or keep to {}",
                    one_of(&flags)
                );
                self.unreached(&key, &remedy);
                continue;
            };
            let is_number = ["-files", "-threshold", "-pods"]
                .iter()
                .any(|end| flag.ends_with(end));
            if is_number && setting.value.to_string().parse::<u32>().is_err() {
                self.error(
                    &key,
                    format!("`{flag}` is not a whole number"),
                    "write one, such as 80",
                );
            }
            for table in ["annotations", "machine_annotations"] {
                if managed
                    .settings
                    .pairs(table)
                    .iter()
                    .any(|it| it.0 == annotation)
                {
                    let cause = format!("`kubelet.{flag}` sets this annotation too");
                    self.error(&["machines", table, annotation], cause, "leave it out here");
                }
            }
        }
    }

    /// What a wider layer says may be meant for other pools. What the pool itself says is a mistake.
    fn unreached(&mut self, key: &[&str], remedy: &str) {
        let (setting, name) = (key.join("."), &self.pool.name);
        let cause =
            format!("`{setting}` cannot reach pool {name}, since a stock image has no agent");
        let own = format!("pool {name}");
        let layers = self.pool.layers.iter().filter(|said| said.layer == own);
        let is_own = (layers.flat_map(|said| &said.assignments))
            .any(|it| it.value.is_some() && it.setting.starts_with(&setting));
        if is_own {
            self.error(key, cause, remedy);
        } else {
            self.warning(key, cause, remedy);
        }
    }
}
