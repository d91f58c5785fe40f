//! `kbuild secret`

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex};
use serde_json::json;

use super::project::Project;
use super::{Context, Exit, output};
use crate::cluster::{Cluster, Invalid, SecretName, Updates};
use crate::pull::key_way::KeyWay;
use crate::pull::keys;
use crate::secrets::{Editor, Name, NewSecret, Secret, Secrets};

const MOST_BYTES: u64 = 1 << 20;

/// Keep secret values, encrypted, for config to refer to
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Set a value from standard input, a file or a hidden prompt
    Set {
        /// The name by which the spec refers to it
        name: String,
        /// Take this file, byte for byte
        #[arg(long, value_name = "FILE")]
        from_file: Option<PathBuf>,
        /// Taken only to be refused without being printed.
        #[arg(hide = true)]
        stray: Vec<OsString>,
    },
    /// Name the secrets that are set or that the spec refers to; needs no key
    List,
    /// Delete a secret that the spec no longer refers to
    Remove {
        /// As `kbuild secret list` names it
        name: SecretName,
    },
    /// Encrypt every secret to the spec's secrets.recipients, after adding or removing a person
    Reencrypt,
    /// Print a pool's key, for machines that wait for it at /etc/kbuild/pool.key
    PoolKey {
        /// A pool that pulls
        pool: String,
    },
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    match &args.action {
        Action::Set {
            name,
            from_file,
            stray,
        } => {
            if !stray.is_empty() || name.contains('=') {
                return Err(wrong_call(
                    "a secret's value is never an argument, which other users can see; \
                     pipe it in, or use --from-file",
                ));
            }
            let name = name.parse().map_err(wrong_call::<Invalid>)?;
            let project = Project::load(context)?;
            set(
                context,
                &project,
                &name,
                value(&name, from_file.as_deref())?,
            )
        }
        Action::List => list(context, &Project::load(context)?),
        Action::Remove { name } => remove(context, &Project::load(context)?, name),
        Action::Reencrypt => reencrypt(context, &Project::load(context)?),
        Action::PoolKey { pool } => pool_key(context, &Project::load(context)?, pool),
    }
}

fn reencrypt(context: &Context, project: &Project) -> Result<()> {
    super::certs::check_issued(project)?;
    let access = project.access();
    let editor = Editor::open(access, context.progress())?;
    let changed = !editor.secrets().is_sealed_to(access.recipients)?;
    editor.finish()?;
    if context.globals.json {
        return output::json(&json!({ "changed": changed }));
    }
    output::line(match changed {
        true => "re-encrypted the secrets; commit all of kbuild.secrets, new files too",
        false => "the secrets are already encrypted to their recipients",
    })
}

fn pool_key(context: &Context, project: &Project, pool: &str) -> Result<()> {
    let known = Vec::from_iter((project.cluster.pulling_pools()).map(|(it, _)| it.name.as_str()));
    if !known.contains(&pool) {
        return Err(wrong_call(Invalid::unknown(
            pool,
            "a pool that pulls",
            &known,
        )));
    }
    let editor = Editor::open(project.access(), context.progress())?;
    ensure!(
        keys::status_key(editor.secrets(), pool)?.is_some(),
        "pool {pool} has no key yet; `kbuild reapply` issues it"
    );
    let key = keys::pool_key(&editor, pool)?.to_text();
    match context.globals.json {
        true => output::json(&json!({ "pool": pool, "key": key.trim() })),
        false => output::bytes(key.as_bytes()),
    }
}

fn wrong_call<T: ToString>(message: T) -> anyhow::Error {
    Exit::WrongCall(message.to_string()).into()
}

fn set(context: &Context, project: &Project, short: &SecretName, value: Secret) -> Result<()> {
    let name = Name::of_user(short);
    let mut editor = Editor::open(project.access(), context.progress())?;
    // Encrypting takes no key, so one who cannot read the old value may still replace it.
    let old = editor.secrets().get(&name).map(|_| editor.reveal(&name));
    let changed = !matches!(&old, Some(Ok(old)) if old.expose() == value.expose());
    if let Some(Err(error)) = old {
        output::warning(&format!("the old value is replaced unseen: {error:#}"));
    }
    if changed {
        let (name, public) = (name.clone(), String::new());
        editor.put(NewSecret {
            name,
            public,
            value,
        })?;
    }
    let secrets = editor.finish()?;
    if context.globals.json {
        let version = &secrets.require(&name)?.current().version;
        return output::json(&json!({ "name": short, "version": version, "changed": changed }));
    }
    let mut pulling = project.cluster.pulling_pools();
    let is_in_user_data = pulling.any(|(pool, own)| {
        own.store_credentials.as_ref() == Some(short)
            && !matches!(KeyWay::of(&project.cluster, pool), KeyWay::Stored(_))
    });
    output::line(
        &match (changed, uses(&project.cluster).contains_key(short.as_str())) {
            (false, _) => format!("{short} already has that value"),
            _ if is_in_user_data => format!("set {short}; machines get it in new user data"),
            (true, true) if uses(&project.cluster)[short.as_str()].contains("dns.key") => {
                format!("set {short}, which signs updates of DNS")
            }
            (true, true) => {
                format!("set {short}; `kbuild reapply` sends it to the hosts that use it")
            }
            (true, false) => format!("set {short}, which no file refers to yet"),
        },
    )
}

fn list(context: &Context, project: &Project) -> Result<()> {
    let access = project.access();
    let secrets = Secrets::read(access.dir, access.cluster)?;
    let mut uses = uses(&project.cluster);
    let mut versions = BTreeMap::new();
    for (name, version) in secrets.of_users() {
        uses.entry(name).or_default();
        versions.insert(name, version.as_str());
    }
    if context.globals.json {
        let rows = uses.iter().map(
            |(name, keys)| json!({ "name": name, "version": versions.get(name), "used_by": keys }),
        );
        return output::json(&json!({ "secrets": Vec::from_iter(rows) }));
    }
    let rows = uses.into_iter().map(|(name, keys)| {
        let version = versions.get(name).map_or("not set".to_owned(), |version| {
            version.chars().take(12).collect()
        });
        [name.to_owned(), version, Vec::from_iter(keys).join(", ")]
    });
    let header = ["SECRET", "VERSION", "USED BY"].map(String::from);
    output::table(&Vec::from_iter([header].into_iter().chain(rows)))
}

fn remove(context: &Context, project: &Project, short: &SecretName) -> Result<()> {
    let access = project.access();
    let secrets = Secrets::read(access.dir, access.cluster)?;
    let known = Vec::from_iter(secrets.of_users().map(|(name, _)| name));
    if !known.contains(&short.as_str()) {
        return Err(wrong_call(Invalid::unknown(
            short,
            "a secret that is set",
            &known,
        )));
    }
    let uses = uses(&project.cluster);
    if let Some(key) = uses.get(short.as_str()).and_then(BTreeSet::first) {
        bail!("{key} refers to the secret {short}; take that out of the spec first");
    }
    Editor::open(access, context.progress())?.remove(&Name::of_user(short))?;
    if context.globals.json {
        return output::json(&json!({ "name": short, "removed": true }));
    }
    output::line(&format!("removed {short}"))
}

/// The spec keys that refer to each secret.
fn uses(cluster: &Cluster) -> BTreeMap<&str, BTreeSet<String>> {
    let of_hosts = cluster
        .hosts()
        .filter_map(|(_, host)| host.config.as_deref());
    let configs = cluster
        .pools
        .values()
        .map(|pool| &pool.config)
        .chain(of_hosts);
    let mut uses = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, entry) in configs.flat_map(|config| config.secrets()) {
        if let Some(name) = name.for_user() {
            uses.entry(name)
                .or_default()
                .insert(entry.origin.key.to_string());
        }
    }
    for (pool, pulling) in cluster.pulling_pools() {
        if let Some(name) = &pulling.store_credentials {
            let key = format!("pools.{}.store_credentials", pool.name);
            uses.entry(name.as_str()).or_default().insert(key);
        }
    }
    for name in (cluster.listed()).filter_map(|(_, host, _)| host.metal.bmc_credentials.as_ref()) {
        let used_by = uses.entry(name.as_str()).or_default();
        used_by.insert("metal.bmc_credentials".into());
    }
    if let Some(Updates::Rfc2136 { key, .. }) = &cluster.dns.settings.updates {
        let used_by = uses.entry(key.as_str()).or_default();
        used_by.insert("dns.key".into());
    }
    uses
}

fn value(name: &SecretName, file: Option<&Path>) -> Result<Secret> {
    let read = |source: &mut dyn Read| {
        let mut bytes = Vec::new();
        source
            .take(MOST_BYTES + 1)
            .read_to_end(&mut bytes)
            .map(|_| bytes)
    };
    let bytes = match file {
        Some(path) => {
            (fs_err::File::open(path).and_then(|mut file| read(&mut file))).map_err(wrong_call)?
        }
        None if io::stdin().is_terminal() => without_line_end(prompt(name)?),
        None => without_line_end(read(&mut io::stdin())?),
    };
    if bytes.is_empty() {
        return Err(wrong_call(
            "the value is empty; pipe one in, or use --from-file",
        ));
    }
    if bytes.len() as u64 > MOST_BYTES {
        return Err(wrong_call(
            "the value is larger than 1 MiB; keep only the key secret",
        ));
    }
    Ok(Secret::new(bytes))
}

/// `echo` ends a token with a line end that is no part of it. A PEM file's last one is.
fn without_line_end(mut bytes: Vec<u8>) -> Vec<u8> {
    let line = str::from_utf8(&bytes)
        .ok()
        .and_then(|text| text.strip_suffix('\n'));
    if let Some(line) = line.filter(|line| !line.contains('\n')) {
        bytes.truncate(line.strip_suffix('\r').unwrap_or(line).len());
    }
    bytes
}

fn prompt(name: &SecretName) -> Result<Vec<u8>> {
    const CTRL_C: u8 = 3;
    const LONGEST_LINE: usize = 4096;
    let input = io::stdin();
    let usual = termios::tcgetattr(&input)?;
    let mut hidden = usual.clone();
    // Ctrl-C ends the line and not the process, which would leave the terminal without echo.
    hidden.local_modes -= LocalModes::ECHO | LocalModes::ISIG;
    hidden.special_codes[SpecialCodeIndex::VEOL] = CTRL_C;
    termios::tcsetattr(&input, OptionalActions::Now, &hidden)?;
    let _ = write!(io::stderr(), "Value of {name} (not shown): ");
    let mut line = vec![0; LONGEST_LINE];
    let length = rustix::io::read(&input, &mut line[..]);
    let has_more = rustix::io::ioctl_fionread(&input).is_ok_and(|waiting| waiting > 0);
    // Flushing keeps the rest of a paste from the shell.
    termios::tcsetattr(&input, OptionalActions::Flush, &usual)?;
    output::note("");
    line.truncate(length?);
    ensure!(line.last() != Some(&CTRL_C), "interrupted; nothing was set");
    if has_more || line.len() == LONGEST_LINE {
        return Err(wrong_call(
            "the prompt takes one short line; use --from-file",
        ));
    }
    Ok(line)
}
