//! Gathers a first spec's values from flags or questions, and writes it.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use kbuild_store::atomic;
use serde_json::json;

use super::project::{folder_of, named_path};
use super::{Context, Exit, output};
use crate::cluster::{
    Account, Arch, Cidr, Endpoint, Invalid, KubernetesVersion, Name, SshKey, holds_private_key,
};
use crate::spec::{self, FILE_NAME, Severity, Starter, StarterHost};

/// Write a first spec, from flags or by asking
///
/// On a terminal, with none of these options and without --yes, it asks. Otherwise what is left out
/// takes its default. It never overwrites a spec.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: Option<Flags>,
}

#[derive(clap::Args, Default)]
struct Flags {
    /// The cluster's name [default: the folder's]
    #[arg(long, value_parser = Name::for_cluster)]
    name: Option<Name>,
    /// The Kubernetes version [default: 1.34]
    #[arg(long, value_name = "VERSION")]
    kubernetes: Option<KubernetesVersion>,
    /// Describe plain machines only
    #[arg(long, conflicts_with_all = ["kubernetes", "control_plane", "worker", "endpoint"])]
    no_kubernetes: bool,
    /// Control-plane hosts
    #[arg(long, value_name = "NAME=ADDRESS", num_args = 1.., value_delimiter = ',')]
    control_plane: Vec<StarterHost>,
    /// Worker hosts
    #[arg(long, value_name = "NAME=ADDRESS", num_args = 1.., value_delimiter = ',')]
    worker: Vec<StarterHost>,
    /// Hosts that take config but run no Kubernetes
    #[arg(long, value_name = "NAME=ADDRESS", num_args = 1.., value_delimiter = ',')]
    plain: Vec<StarterHost>,
    /// Where the API is reached [default: the only control-plane host]
    #[arg(long, value_name = "URL")]
    endpoint: Option<Endpoint>,
    /// The range that the hosts are in
    #[arg(long, value_name = "CIDR")]
    nodes: Option<Cidr>,
    /// The image's architecture: amd64 or arm64 [default: amd64]
    #[arg(long, value_parser = spec::arch)]
    arch: Option<Arch>,
    /// The user to log in as [default: root]
    #[arg(long, value_name = "USER")]
    ssh_user: Option<Account>,
    /// A file of public keys that may log in [default: yours, from ~/.ssh]
    #[arg(long, value_name = "FILE")]
    ssh_key: Vec<PathBuf>,
    /// Leave your ssh key out
    #[arg(long, conflicts_with = "ssh_key")]
    no_ssh_key: bool,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let named = named_path(context);
    let path = named.clone().unwrap_or(FILE_NAME.into());
    if path.symlink_metadata().is_ok() {
        let remedy = "edit it, or name another file with -f";
        bail!(Exit::WrongCall(format!(
            "{} already exists; {remedy}",
            path.display()
        )));
    }
    let has_terminal = io::stdin().is_terminal() && io::stderr().is_terminal();
    let name = name_after(folder_of(&path))?;
    let starter = match &args.flags {
        Some(flags) => starter(flags, name)?,
        None if has_terminal && !context.globals.yes => starter(&interview(&name)?, name)?,
        None => starter(&Flags::default(), name)?,
    };
    let text = checked_text(&starter)?;
    fs_err::create_dir_all(folder_of(&path))?;
    atomic::create(&path, text.as_bytes(), 0o644)?;

    if starter.ssh_keys.is_empty() {
        output::warning("no ssh key may log in to the image yet; add one to `ssh.authorized_keys`");
    }
    let option = named.map(|path| format!(" -f {}", shell_word(&path.to_string_lossy())));
    let next = format!("kbuild images{}", option.unwrap_or_default());
    if context.globals.json {
        return output::json(
            &json!({ "path": path.to_string_lossy(), "cluster": starter.name, "next": next }),
        );
    }
    output::line(&format!(
        "Wrote {} for cluster {}. Look it over, then build its image:\n\n    {next}",
        path.display(),
        starter.name
    ))
}

fn name_after(dir: &Path) -> Result<Name> {
    let dir = dir.canonicalize().or_else(|_| std::path::absolute(dir))?;
    let folder = dir.file_name().unwrap_or_default().to_string_lossy();
    Ok(Name::like(&folder, Name::CLUSTER_LIMIT).map_or_else(|| "cluster".parse(), Ok)?)
}

fn starter(flags: &Flags, usual_name: Name) -> Result<Starter> {
    if flags.control_plane.len() > 1 && flags.endpoint.is_none() {
        let message =
            "several control-plane hosts need one address; add --endpoint https://ADDRESS:6443";
        bail!(Exit::WrongCall(message.to_owned()));
    }
    if flags.control_plane.is_empty() && !flags.worker.is_empty() && flags.endpoint.is_none() {
        let message = "workers need a control plane; add --control-plane NAME=ADDRESS";
        bail!(Exit::WrongCall(message.to_owned()));
    }
    let mut ssh_keys = Vec::new();
    for path in &flags.ssh_key {
        let keys = read_keys(path);
        ssh_keys.extend(keys.map_err(|why| Exit::WrongCall(format!("{}: {why}", path.display())))?);
    }
    if ssh_keys.is_empty()
        && !flags.no_ssh_key
        && let Some((path, keys)) = own_key()
    {
        output::note(&format!("Authorizing your ssh key {}", path.display()));
        ssh_keys = keys;
    }
    Ok(Starter {
        name: flags.name.clone().unwrap_or(usual_name),
        kubernetes: (!flags.no_kubernetes).then(|| flags.kubernetes.unwrap_or(Starter::KUBERNETES)),
        endpoint: flags.endpoint.clone(),
        nodes: flags.nodes,
        control_plane: flags.control_plane.clone(),
        workers: flags.worker.clone(),
        plain: flags.plain.clone(),
        arch: flags.arch.unwrap_or(Arch::Amd64),
        ssh_user: flags.ssh_user.clone().unwrap_or_else(Account::root),
        ssh_keys,
    })
}

/// The spec, if the values make a valid one together.
fn checked_text(starter: &Starter) -> Result<String, Exit> {
    let (text, checked) = starter.render();
    for found in &checked.diagnostics {
        let print = if found.severity == Severity::Error {
            output::error
        } else {
            output::warning
        };
        print(&format!("{}; {}", found.cause, found.remedy));
    }
    let refusal = "these values make no valid spec, so none was written";
    checked
        .value
        .map(|_| text)
        .ok_or_else(|| Exit::WrongCall(refusal.to_owned()))
}

fn read_keys(path: &Path) -> Result<Vec<SshKey>, Invalid> {
    let refuse =
        |cause: String| Invalid::new(cause, "name a public key's .pub file, saved as UTF-8");
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(1 << 20).read_to_string(&mut text));
    read.map_err(|error| refuse(error.to_string()))?;
    if holds_private_key(&text) {
        return Err(refuse("this is a private key".to_owned()));
    }
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let keys = lines
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .map(str::parse);
    let keys: Vec<_> = keys.collect::<Result<_, _>>()?;
    if keys.is_empty() {
        return Err(refuse("the file holds no key".to_owned()));
    }
    Ok(keys)
}

/// The best of the keys that ssh tries unasked.
fn own_key() -> Option<(PathBuf, Vec<SshKey>)> {
    let dir = std::env::home_dir()?.join(".ssh");
    let kinds = ["ed25519", "ed25519_sk", "ecdsa", "ecdsa_sk", "rsa"];
    let mut paths = kinds
        .into_iter()
        .map(|kind| dir.join(format!("id_{kind}.pub")));
    paths.find_map(|path| read_keys(&path).ok().map(|keys| (path, keys)))
}

fn shell_word(text: &str) -> String {
    if text
        .chars()
        .all(|c| c.is_alphanumeric() || "/._-".contains(c))
    {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn interview(usual_name: &Name) -> Result<Flags> {
    let mut flags = Flags {
        name: Some(ask("Cluster name", usual_name, Name::for_cluster)?),
        ..Flags::default()
    };
    let usual_version = Starter::KUBERNETES.to_string();
    flags.kubernetes = ask(
        "Kubernetes version, or none",
        &usual_version,
        unless_none(str::parse),
    )?;
    flags.no_kubernetes = flags.kubernetes.is_none();
    if flags.no_kubernetes {
        flags.plain = ask_hosts("Hosts")?;
    } else {
        flags.control_plane = ask_hosts("Control-plane hosts")?;
    }
    if flags.control_plane.len() > 1 {
        flags.endpoint = Some(ask(
            "Their shared address, as https://ADDRESS:PORT",
            "",
            str::parse,
        )?);
    }
    if !flags.control_plane.is_empty() {
        flags.worker = ask_hosts("Worker hosts")?;
    }
    let offered = own_key().map_or("none".into(), |(path, _)| {
        path.to_string_lossy().into_owned()
    });
    let key_file = |answer: &str| {
        let in_home = answer.strip_prefix("~/").zip(std::env::home_dir());
        let path = in_home.map_or(answer.into(), |(rest, home)| home.join(rest));
        read_keys(&path).map(|_| path)
    };
    flags.ssh_key.extend(ask(
        "Public ssh key that may log in, or none",
        &offered,
        unless_none(key_file),
    )?);
    flags.no_ssh_key = flags.ssh_key.is_empty();
    Ok(flags)
}

fn unless_none<T>(
    parse: impl Fn(&str) -> Result<T, Invalid>,
) -> impl Fn(&str) -> Result<Option<T>, Invalid> {
    move |answer| {
        (!answer.eq_ignore_ascii_case("none"))
            .then(|| parse(answer))
            .transpose()
    }
}

fn ask_hosts(which: &str) -> Result<Vec<StarterHost>> {
    let parse = |answer: &str| {
        answer
            .split([' ', ','])
            .filter(|word| !word.is_empty())
            .map(str::parse)
            .collect()
    };
    let hosts = ask(
        &format!("{which}, as NAME=ADDRESS …"),
        "none",
        unless_none(parse),
    )?;
    Ok(hosts.unwrap_or_default())
}

/// Asks until `parse` accepts the answer. An empty one stands for `default`.
fn ask<T>(question: &str, default: &str, parse: impl Fn(&str) -> Result<T, Invalid>) -> Result<T> {
    let hint = if default.is_empty() {
        String::new()
    } else {
        format!(" [{default}]")
    };
    loop {
        write!(io::stderr(), "{question}{hint}: ")?;
        let mut line = String::new();
        if io::stdin().read_line(&mut line)? == 0 {
            output::note("");
            bail!("there was no answer, so nothing was written; --yes takes the defaults");
        }
        let answer = Some(line.trim()).filter(|answer| !answer.is_empty());
        match parse(answer.unwrap_or(default)) {
            Ok(value) => return Ok(value),
            Err(invalid) => output::error(&invalid.to_string()),
        }
    }
}
