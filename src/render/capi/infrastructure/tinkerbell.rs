//! Tinkerbell's machine spec, and the workflow that installs a machine.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::provider::capi::tinkerbell::IMAGE_MARK;
use crate::render::capi::Scope;
use crate::render::yaml;

/// Tinkerbell reads a workflow as a Go template first.
pub const FIRST_DISK: &str = "{{ index .Hardware.Disks 0 }}";
/// HookOS as EKS Anywhere builds it has these actions inside, and one that reboots.
const EMBEDDED: &str = "127.0.0.1/embedded";

pub(super) fn machine<'a>(scope: &Scope, image: impl Fn() -> Result<&'a str>) -> Result<Value> {
    let machine = &scope.managed.machine;
    let mut spec = machine.fields();
    if let Some(labels) = machine.get("hardware_labels") {
        spec["hardwareAffinity"]["required"] = json!([{"labelSelector": {"matchLabels": labels}}]);
    }
    let url = || {
        let url = image()?;
        let is_plain = |c: char| c.is_ascii_graphic() && !"{}\"'\\".contains(c);
        ensure!(
            url.chars().all(is_plain),
            "pool {}'s image is no URL that a workflow can hold; percent-encode its spaces, quotes \
             and braces",
            scope.pool.name
        );
        Ok(url)
    };
    spec["templateOverride"] = json!(match machine.text("workflow") {
        Some(text) if text.contains(IMAGE_MARK) => text.replace(IMAGE_MARK, url()?),
        Some(text) => text.to_owned(),
        None => Install {
            image: url()?,
            actions: machine.text("actions").unwrap_or_default(),
            disk: machine.text("disk"),
            // A kbuild image knows where its metadata is, and its root cannot be written.
            cloud_init: Some(scope.site.texts("metadata_urls"))
                .zip(machine.number("root_partition"))
                .filter(|_| scope.pool.image.is_none()),
        }
        .workflow(),
    });
    Ok(spec)
}

/// All that the default workflow depends on.
pub struct Install<'a> {
    pub image: &'a str,
    pub actions: &'a str,
    pub disk: Option<&'a str>,
    /// The metadata service's URLs, and the partition to write them to.
    pub cloud_init: Option<(Vec<&'a str>, i64)>,
}

impl Install<'_> {
    pub fn workflow(&self) -> String {
        let path = self.image.split('?').next().unwrap_or_default();
        let endings = [".gz", ".xz", ".bz2", ".bzip2", ".zs", ".zst"];
        let packing = endings.into_iter().find(|it| path.ends_with(*it));
        // The action goes by the end of the whole URL. A fragment is not sent to the server.
        let url = match packing.filter(|it| !self.image.ends_with(*it)) {
            Some(ending) => format!("{}#{ending}", self.image),
            None => self.image.to_owned(),
        };
        let mut actions = vec![json!({
            "name": "write-image",
            "image": format!("{}/image2disk", self.actions),
            "timeout": 1200,
            "environment": {
                "IMG_URL": url,
                "DEST_DISK": self.disk.unwrap_or(FIRST_DISK),
                "COMPRESSED": packing.is_some().to_string(),
            },
        })];
        actions.extend(
            self.cloud_init
                .iter()
                .flat_map(|(urls, at)| self.point_cloud_init(urls, *at)),
        );
        actions.push(self.reboot());
        yaml::document(&json!({
            "version": "0.1",
            "name": "install",
            "global_timeout": 1800,
            "tasks": [{
                "name": "install",
                "worker": "{{.device_1}}",
                "volumes": ["/dev:/dev", "/dev/console:/dev/console", "/lib/firmware:/lib/firmware:ro"],
                "actions": actions,
            }],
        }))
    }

    fn point_cloud_init(&self, urls: &[&str], partition: i64) -> [Value; 2] {
        let disk = (self.disk).map_or("( index .Hardware.Disks 0 )".into(), |it| format!("`{it}`"));
        let source = yaml::document(&json!({
            "datasource": {"Ec2": {"metadata_urls": urls, "strict_id": false}},
            "manage_etc_hosts": "localhost",
        }));
        let files = [
            (
                "name-metadata",
                "/etc/cloud/cloud.cfg.d/10_tinkerbell.cfg",
                &*source,
            ),
            (
                "choose-datasource",
                "/etc/cloud/ds-identify.cfg",
                "datasource: Ec2\n",
            ),
        ];
        files.map(|(name, path, content)| {
            json!({
                "name": name,
                "image": format!("{}/writefile", self.actions),
                "timeout": 90,
                "environment": {
                    "DEST_DISK": format!("{{{{ formatPartition {disk} {partition} }}}}"),
                    "FS_TYPE": "ext4",
                    "DEST_PATH": path,
                    "CONTENTS": content,
                    "UID": "0",
                    "GID": "0",
                    "MODE": "0600",
                    "DIRMODE": "0755",
                },
            })
        })
    }

    /// The action must report success before the machine goes down.
    fn reboot(&self) -> Value {
        let mut action = json!({"name": "reboot", "timeout": 90, "pid": "host"});
        if self.actions == EMBEDDED {
            action["image"] = json!(format!("{EMBEDDED}/reboot"));
            action["volumes"] = json!(["/worker:/worker"]);
        } else {
            action["image"] = json!("ghcr.io/jacobweinstock/waitdaemon");
            action["command"] = json!(["reboot"]);
            action["environment"] = json!({"IMAGE": "alpine", "WAIT_SECONDS": "10"});
            action["volumes"] = json!(["/var/run/docker.sock:/var/run/docker.sock"]);
        }
        action
    }
}
