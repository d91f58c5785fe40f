//! The `ssh` command line for a host. The user's own config applies to all that is not set here.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::known_hosts::KnownHosts;
use super::shell_word;
use crate::cluster::{Cluster, Host};

const OPTIONS: [&str; 17] = [
    "BatchMode=yes",
    "ConnectTimeout=20",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=6",
    "LogLevel=ERROR",
    // Only our pins vouch for a host. A shared connection would have skipped them.
    "StrictHostKeyChecking=accept-new",
    "GlobalKnownHostsFile=/dev/null",
    "NoHostAuthenticationForLocalhost=no",
    "VerifyHostKeyDNS=no",
    "UpdateHostKeys=no",
    "HashKnownHosts=no",
    "CheckHostIP=no",
    "ControlPath=none",
    // What suits a person's session would get in the way of ours.
    "RemoteCommand=none",
    "PermitLocalCommand=no",
    "ClearAllForwardings=yes",
    "AddKeysToAgent=no",
];

pub struct Ssh<'a> {
    cluster: &'a Cluster,
    /// As an option's value.
    identity: Option<String>,
}

impl<'a> Ssh<'a> {
    pub fn new(cluster: &'a Cluster, dir: &Path) -> Result<Self> {
        let locate = |written: &Path| {
            let path = match written.strip_prefix("~") {
                Ok(rest) => (std::env::home_dir().context("there is no home folder")?).join(rest),
                Err(_) => dir.join(written),
            };
            fs_err::metadata(&path)?;
            option_path(&path)
        };
        let identity = cluster.ssh.identity.as_deref().map(locate).transpose();
        Ok(Self {
            cluster,
            identity: identity.context("cannot use [ssh] identity")?,
        })
    }

    /// Lacks only the remote command.
    pub fn command(&self, host: &Host, known_hosts: &KnownHosts) -> Result<Command> {
        // ProxyJump would pass on neither the pins nor the identity, so each hop is a ProxyCommand.
        let mut arguments: Vec<String> = Vec::new();
        for hop in self.route(host) {
            let word = |text: &String| shell_word(text).replace('%', "%%");
            let words = arguments.iter().map(word).collect::<Vec<_>>().join(" ");
            let proxy = format!("-oProxyCommand=ssh -W '[%h]:%p' {words}");
            arguments = self.options(&hop, known_hosts)?;
            arguments.extend((!words.is_empty()).then_some(proxy));
            arguments.extend(["--".into(), hop.address]);
        }
        let mut command = Command::new("ssh");
        if self.cluster.ssh.bastion.is_some() {
            command.env("SHELL", "/bin/sh");
        }
        // A bastion may want another of the user's keys; the host wants this one.
        command.args(self.identity.is_some().then_some("-oIdentitiesOnly=yes"));
        command.args(arguments);
        Ok(command)
    }

    /// The names under which the keys on the way to `host` are pinned.
    pub fn aliases(&self, host: &Host) -> Vec<String> {
        self.route(host).map(|hop| hop.alias).collect()
    }

    /// The bastions, and then the host.
    fn route(&self, host: &Host) -> impl Iterator<Item = Hop<'a>> {
        let Cluster { name, ssh, .. } = self.cluster;
        let bastions = ssh.bastion.iter().flat_map(|hops| hops.split(','));
        bastions.map(|text| Hop::bastion(text, name)).chain([Hop {
            // By name, so that a host keeps its pin when its address changes.
            alias: format!("{}.{name}", host.name),
            user: Some(&ssh.user),
            address: host.address.to_string(),
            port: host.port,
        }])
    }

    fn options(&self, hop: &Hop, known_hosts: &KnownHosts) -> Result<Vec<String>> {
        let [new, pinned] = known_hosts.files(&hop.alias).map(|path| option_path(&path));
        let mut options = OPTIONS.map(String::from).to_vec();
        options.push(format!("UserKnownHostsFile={} {}", new?, pinned?));
        options.push(format!("HostKeyAlias={}", hop.alias));
        options.extend(hop.user.map(|user| format!("User={user}")));
        options.extend(hop.port.map(|port| format!("Port={port}")));
        options.extend((self.identity.iter()).map(|path| format!("IdentityFile={path}")));
        let options = options.iter().map(|option| format!("-o{option}"));
        // No terminal, and no agent or X11 forwarding.
        Ok(options.chain(["-Tax".into()]).collect())
    }
}

/// One login on the way to a host. Where a part is absent, the user's ssh config decides.
struct Hop<'a> {
    alias: String,
    user: Option<&'a str>,
    address: String,
    port: Option<u16>,
}

impl<'a> Hop<'a> {
    /// `text` is a checked `[user@]host[:port]`.
    fn bastion(text: &'a str, cluster: &str) -> Self {
        let (user, rest) = text.split_once('@').unzip();
        let rest = rest.unwrap_or(text);
        let with_port = rest.rsplit_once(':');
        let with_port = with_port.and_then(|(address, port)| Some((address, port.parse().ok()?)));
        let (address, port) = with_port.unzip();
        let address = address.unwrap_or(rest).trim_matches(['[', ']']);
        let alias = format!("{address}-{}.bastion.{cluster}", port.unwrap_or(22));
        Self {
            alias: alias.to_lowercase(),
            user,
            address: address.into(),
            port,
        }
    }
}

/// `path` as the value of an option in which ssh splits words and expands `%`.
fn option_path(path: &Path) -> Result<String> {
    let text = path.to_str().unwrap_or_default();
    ensure!(
        !text.is_empty() && !text.contains("${") && !text.contains(char::is_control),
        "ssh cannot be given the path {path:?}; use one in UTF-8, with no `${{` or control character"
    );
    let escaped = text.replace('\\', r"\\").replace('"', "\\\"");
    Ok(format!("\"{}\"", escaped.replace('%', "%%")))
}
