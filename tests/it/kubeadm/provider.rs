//! Stands in for kubeadm's bootstrap provider. Like it, this pastes fields into YAML unquoted.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

/// What `render capi --reveal --json` printed.
pub struct Objects(pub Value);

impl Objects {
    pub fn of_kind(&self, kind: &str) -> impl Iterator<Item = &Value> {
        items(&self.0["items"]).filter(move |it| it["kind"] == kind)
    }

    pub fn control_plane(&self) -> &Value {
        &self.of_kind("KubeadmControlPlane").next().unwrap()["spec"]
    }

    pub fn worker(&self) -> &Value {
        &self.of_kind("KubeadmConfigTemplate").next().unwrap()["spec"]["template"]["spec"]
    }

    /// `kubeadm` is the command, and `config` what it finds at /run/kubeadm/kubeadm.yaml.
    pub fn user_data(&self, spec: &Value, kubeadm: &str, config: &[Value]) -> String {
        let mut out = "## template: jinja\n#cloud-config\n\nwrite_files:".to_owned();
        for file in items(&spec["files"]) {
            out += &format!("\n-   path: {}", text(&file["path"]));
            for (key, quote) in [("encoding", "\""), ("owner", ""), ("permissions", "'")] {
                if let Some(value) = file[key].as_str() {
                    out += &format!("\n    {key}: {quote}{value}{quote}");
                }
            }
            out += &block(&self.content(file));
        }
        out += "\n-   path: /run/kubeadm/kubeadm.yaml";
        out += &block(&String::from_iter(
            config.iter().map(|it| format!("---\n{it:#}\n")),
        ));
        out += "\nruncmd:";
        let commands = |key| String::from_iter(items(&spec[key]).map(|it| format!("\n  - {it}")));
        out += &commands("preKubeadmCommands");
        out += &format!("\n  - {kubeadm} && touch /run/bootstrap-success");
        out += &commands("postKubeadmCommands");
        if spec["ntp"].is_object() {
            out += &format!(
                "\nntp:\n  enabled: true\n  servers: {}",
                spec["ntp"]["servers"]
            );
        }
        if let Some(user) = items(&spec["users"]).next() {
            let (name, sudo) = (text(&user["name"]), text(&user["sudo"]));
            out += &format!("\nusers:\n  - name: {name}\n    sudo: {sudo}");
        }
        out + "\n"
    }

    fn content(&self, file: &Value) -> String {
        let Some(source) = file.pointer("/contentFrom/secret") else {
            return text(&file["content"]).to_owned();
        };
        let mut secrets = self.of_kind("Secret");
        let secret = secrets.find(|it| it["metadata"]["name"] == source["name"]);
        let value = secret.unwrap()["data"][text(&source["key"])].as_str();
        String::from_utf8(BASE64_STANDARD.decode(value.unwrap()).unwrap()).unwrap()
    }
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn block(content: &str) -> String {
    format!(
        "\n    content: |\n      {}",
        content.replace('\n', "\n      ")
    )
}
