//! Credentials from a program that a kubeconfig names.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Plugin {
    pub command: String,
    api_version: String,
    args: Option<Vec<String>>,
    env: Option<Vec<Variable>>,
    install_hint: Option<String>,
    interactive_mode: Option<String>,
    provide_cluster_info: Option<bool>,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
    value: String,
}

pub struct Issued {
    pub token: Option<String>,
    /// A certificate and its key, as PEM.
    pub identity: Option<Vec<u8>>,
    pub expires: Option<OffsetDateTime>,
}

impl Plugin {
    /// `cluster` is what the plugin is told of the server, if it asks.
    pub fn run(&self, program: PathBuf, cluster: Value) -> Result<Issued> {
        let name = format!("the kubeconfig's credential plugin {}", self.command);
        let mode = self.interactive_mode.as_deref();
        let is_interactive = mode != Some("Never") && io::stdin().is_terminal();
        ensure!(
            is_interactive || mode != Some("Always"),
            "{name} needs a terminal"
        );
        let mut request = json!({
            "apiVersion": self.api_version,
            "kind": "ExecCredential",
            "spec": { "interactive": is_interactive },
        });
        if self.provide_cluster_info == Some(true) {
            request["spec"]["cluster"] = cluster;
        }
        let mut command = Command::new(program);
        command
            .args(self.args.iter().flatten())
            .envs(self.env.iter().flatten().map(|it| (&it.name, &it.value)))
            .env("KUBERNETES_EXEC_INFO", request.to_string())
            .stderr(Stdio::inherit());
        if is_interactive {
            command.stdin(Stdio::inherit());
        }
        let remedy = self.install_hint.as_deref().unwrap_or("install it");
        let output = command.output();
        let output = output.map_err(|error| anyhow!("cannot run {name}: {error}; {remedy}"))?;
        ensure!(output.status.success(), "{name} failed ({})", output.status);

        let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        let text = |key: &str| answer["status"][key].as_str().filter(|it| !it.is_empty());
        let pair = text("clientCertificateData").zip(text("clientKeyData"));
        let issued = Issued {
            token: text("token").map(str::to_owned),
            identity: pair.map(|(certificate, key)| format!("{certificate}\n{key}").into()),
            expires: text("expirationTimestamp")
                .and_then(|at| OffsetDateTime::parse(at, &Rfc3339).ok()),
        };
        let is_usable = issued.token.is_some() || issued.identity.is_some();
        (is_usable.then_some(issued)).with_context(|| {
            format!("{name} printed no ExecCredential with a token or certificate")
        })
    }
}
