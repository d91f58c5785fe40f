//! What the controller's webhook checks for each platform, as far as that needs no cloud.
//!
//! What older controllers filled in by themselves is only warned of.

use super::Check;
use crate::cluster::{Platform, one_of};
use crate::provider::machine_controller::{image_field, is_off, operating_system};

const RETIRED: [&str; 2] = ["centos", "sles"];

impl Check<'_> {
    pub(super) fn cloud(&mut self) {
        self.image();
        self.ip_family();
        match self.managed.platform {
            Platform::Aws => self.aws(),
            Platform::Azure => self.azure(),
            Platform::Equinixmetal | Platform::Packet => self.either("metro", "facilities"),
            Platform::Hetzner => self.hetzner(),
            Platform::Nutanix => self.nutanix(),
            Platform::Openstack => self.openstack(),
            Platform::Vsphere => self.vsphere(),
            _ => {}
        }
    }

    fn has(&self, key: &str) -> bool {
        let value = self.managed.machine.get(key);
        value.is_some_and(|it| it.as_array().is_none_or(|items| !items.is_empty()))
    }

    fn refuse(&mut self, key: &str, cause: impl Into<String>, remedy: impl Into<String>) {
        self.error(&[self.managed.platform.name(), key], cause, remedy);
    }

    fn either(&mut self, one: &str, other: &str) {
        if !self.has(one) && !self.has(other) {
            self.refuse(
                one,
                format!("`{one}` and `{other}` are both missing"),
                "give one of them",
            );
        }
    }

    fn not_both(&mut self, one: &str, other: &str) {
        if self.has(one) && self.has(other) {
            let cause = format!("`{one}` and `{other}` exclude each other");
            self.refuse(other, cause, "leave one of them out");
        }
    }

    fn expect(&mut self, keys: &[&str]) {
        let missing: Vec<_> = keys.iter().copied().filter(|key| !self.has(key)).collect();
        if !missing.is_empty() {
            let cause = format!(
                "today's machine-controller refuses a pool with no {}",
                one_of(&missing)
            );
            self.warning(
                &[self.managed.platform.name()],
                cause,
                "add what is missing",
            );
        }
    }

    fn image(&mut self) {
        let (pool, managed) = (self.pool, self.managed);
        let platform = managed.platform;
        let os = operating_system(pool, managed);
        if RETIRED.contains(&os) {
            let cause = format!("today's machine-controller no longer takes {os}");
            self.warning(
                &["machines", "os"],
                cause,
                "move to another system before you upgrade it",
            );
        }
        let stock = pool.placement.as_ref().and_then(|it| it.stock.as_deref());
        let Some(stock) = stock else {
            if pool.image.is_none() {
                self.default_image();
            }
            return;
        };
        if platform == Platform::Gce && stock.contains("global/images/") {
            let cause = "machine-controller puts `global/images/` before every image on GCE";
            let remedy = "copy the image to the machines' project, and give its bare name or \"family/NAME\"";
            self.refuse("image", cause, remedy);
        }
    }

    /// With no image named, the controller has one for only some systems.
    fn default_image(&mut self) {
        let platform = self.managed.platform;
        let systems: &[&str] = match platform {
            Platform::Azure if !self.has("image_reference") => {
                &["ubuntu", "flatcar", "rhel", "rockylinux"]
            }
            Platform::Aws | Platform::Azure => return,
            Platform::Digitalocean | Platform::Hetzner => &["ubuntu", "rockylinux"],
            Platform::Equinixmetal | Platform::Packet => &["ubuntu", "flatcar", "rockylinux"],
            Platform::Gce => &["ubuntu", "flatcar"],
            _ => {
                let cause = format!("a pool on {platform} needs an image");
                let remedy = "give the pool one of the spec's images, or name a stock `image` here";
                return self.refuse("image", cause, remedy);
            }
        };
        let os = operating_system(self.pool, self.managed);
        if !systems.contains(&os) && !RETIRED.contains(&os) {
            let cause = format!("machine-controller has no image of {os} on {platform}");
            let or = image_field(platform).map_or("", |_| ", or name an `image`");
            self.error(
                &["machines", "os"],
                cause,
                format!("use {}{or}", one_of(systems)),
            );
        }
    }

    fn ip_family(&mut self) {
        let platform = self.managed.platform;
        let needs_ipv4 = matches!(
            platform,
            Platform::Azure | Platform::Digitalocean | Platform::Gce
        );
        if needs_ipv4 && self.managed.settings.text("ip_family") == Some("IPv6") {
            let cause =
                format!("machine-controller starts no machine with IPv6 alone on {platform}");
            self.error(&["machines", "ip_family"], cause, "use \"IPv6+IPv4\"");
        }
    }

    fn aws(&mut self) {
        let keys = [
            "region",
            "zone",
            "vpc",
            "security_groups",
            "instance_profile",
        ];
        // A kbuild image's region may come from `[providers.aws]`.
        self.expect(&keys[usize::from(self.pool.image.is_some())..]);
    }

    fn azure(&mut self) {
        let (machine, settings) = (&self.managed.machine, &self.managed.settings);
        if self.pool.image.is_none() {
            self.expect(&["location"]);
        }
        let is_in_set = self.has("availability_set") || machine.is_on("assign_availability_set");
        if is_in_set && machine.text("data_disk_type") == Some("UltraSSD_LRS") {
            let cause = "an UltraSSD_LRS disk cannot be in an availability set";
            self.refuse("data_disk_type", cause, "use `zones`, or another type");
        }
        let is_dual = settings
            .text("ip_family")
            .is_some_and(|it| it.contains('+'));
        if is_dual && machine.text("public_ip_sku") == Some("Basic") {
            let cause = "a Basic public address has only one IP family";
            self.refuse("public_ip_sku", cause, "use \"Standard\"");
        }
        for key in ["secure_boot", "vtpm"] {
            if self.has(key) && machine.text("security_type") != Some("TrustedLaunch") {
                let cause = format!("`{key}` is a setting of trusted launch");
                self.refuse(key, cause, "add `security_type = \"TrustedLaunch\"`");
            }
        }
    }

    fn hetzner(&mut self) {
        let machine = &self.managed.machine;
        self.not_both("location", "datacenter");
        if self.has("datacenter") && !self.has("location") {
            let cause = "Hetzner has dropped datacenters, and machine-controller rewrites this key";
            self.warning(
                &["hetzner", "datacenter"],
                cause,
                "give `location`, such as \"fsn1\"",
            );
        }
        if is_off(machine, "public_ip") && is_off(machine, "public_ipv6") && !self.has("networks") {
            let cause = "these machines would have no address";
            self.refuse("public_ip", cause, "give `networks`, or a public address");
        }
    }

    fn nutanix(&mut self) {
        if self.pool.image.is_some() {
            self.warning(
                &["image"],
                "machine-controller cannot ask Nutanix for UEFI, which kbuild's images need",
                "name a stock image in `nutanix.image`, or have Cluster API run the machines",
            );
        }
    }

    fn openstack(&mut self) {
        if self
            .managed
            .machine
            .pairs("tags")
            .iter()
            .any(|it| it.0 == "machine-uid")
        {
            let cause = "machine-controller keeps the tag `machine-uid` for itself";
            self.refuse("tags", cause, "choose another name");
        }
    }

    fn vsphere(&mut self) {
        let machine = &self.managed.machine;
        self.either("datastore", "datastore_cluster");
        self.not_both("datastore", "datastore_cluster");
        self.not_both("networks", "network");
        for key in ["anti_affinity", "vm_group"] {
            if self.has(key) && !is_off(machine, key) && !self.has("cluster") {
                self.refuse(
                    key,
                    format!("`{key}` is a rule of a vSphere cluster"),
                    "add `cluster`",
                );
            }
        }
        if (machine.tables("tags").iter()).any(|tag| !tag.has("id") && !tag.has("name")) {
            self.refuse(
                "tags",
                "a tag has neither `id` nor `name`",
                "give one of them",
            );
        }
    }
}
