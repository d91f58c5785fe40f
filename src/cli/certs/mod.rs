//! `kbuild certs`

mod list;
mod rotate;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::json;
use time::OffsetDateTime;

use super::plan::secrets;
use super::project::Project;
use super::{Context, Exit, output};
use crate::cluster::Invalid;
use crate::pki::{self, Kind, Wanted, adopt};
use crate::secrets::Name;
use crate::words::count;

/// List, renew, rotate and adopt certificates and keys
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Say when each certificate expires and what is due; needs no key and contacts no host
    List,
    /// Issue certificates anew, with new keys, for `reapply` to deliver
    Renew {
        /// The certificates, such as apiserver or kubelet-client/w-1 [default: all but the CAs]
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
    Rotate(rotate::Args),
    /// Take the CAs and the service account key of a cluster that kubeadm made
    Adopt {
        /// A copy of its /etc/kubernetes/pki
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = match args.action {
        Action::Rotate(_) => super::reapply::pinned(context)?,
        _ => Project::load(context)?,
    };
    let wanted = pki::wanted(&project.cluster)?;
    match &args.action {
        Action::List => list::run(context, &project, &wanted),
        Action::Renew { names } => renew(context, &project, &wanted, names),
        Action::Rotate(args) => rotate::run(context, &project, &wanted, args),
        Action::Adopt { folder } => adopt(context, &project, &wanted, folder),
    }
}

/// As the command line has it.
fn short(name: &Name) -> &str {
    name.as_str().strip_prefix("cert/").unwrap_or(name.as_str())
}

/// Those of `among` that a word names, or that lie below it. No words name all.
fn choose<'a>(words: &[String], among: &[&'a Name], what: &str) -> Result<BTreeSet<&'a Name>> {
    let fits = |word: &str, name: &Name| {
        [name.as_str(), short(name)].iter().any(|name| {
            let rest = name.strip_prefix(word.trim_end_matches('/'));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        })
    };
    let is_unknown = |word: &&String| !among.iter().any(|name| fits(word, name));
    if let Some(word) = words.iter().find(is_unknown) {
        let known = Vec::from_iter(among.iter().map(|name| short(name)));
        return Err(Exit::WrongCall(Invalid::unknown(word, what, &known).to_string()).into());
    }
    ensure!(
        !among.is_empty(),
        "this spec has no certificates or keys of that kind"
    );
    let is_named = |name: &&Name| words.is_empty() || words.iter().any(|word| fits(word, name));
    Ok(among.iter().copied().filter(is_named).collect())
}

/// A lost folder must not get a new CA on the way.
pub(super) fn check_issued(project: &Project) -> Result<()> {
    ensure!(
        secrets(project)?.cluster().is_some(),
        "{} holds no secrets; restore it from version control, or for a new cluster run \
         `kbuild reapply`",
        project.access().dir.display()
    );
    Ok(())
}

fn renew(context: &Context, project: &Project, wanted: &[Wanted], words: &[String]) -> Result<()> {
    let leaves = wanted.iter();
    let leaves = leaves.filter(|one| matches!(one.kind, Kind::Leaf { .. }));
    let leaves = Vec::from_iter(leaves.map(|one| &one.name));
    let what = "a certificate to renew (`kbuild certs rotate` replaces CAs and keys)";
    let asked = choose(words, &leaves, what)?;
    check_issued(project)?;
    let now = OffsetDateTime::now_utc();
    pki::renew(wanted, &asked, project.access(), now, context.progress())?;
    if context.globals.json {
        return output::json(&json!({ "renewed": asked }));
    }
    output::line(&format!("renewed {}", count(asked.len(), "certificate")))?;
    output::note("Commit kbuild.secrets, and run `kbuild reapply` to deliver them.");
    Ok(())
}

fn adopt(context: &Context, project: &Project, wanted: &[Wanted], folder: &Path) -> Result<()> {
    let found = adopt::read(folder, wanted, OffsetDateTime::now_utc())
        .map_err(|error| Exit::WrongCall(format!("{error:#}")))?;
    ensure!(
        !found.is_empty(),
        "kbuild runs no Kubernetes for this spec, so it keeps no CA"
    );
    let names = Vec::from_iter(found.iter().map(|one| one.name.clone()));
    adopt::keep(found, project.access(), context.progress())?;
    let secrets = secrets(project)?;
    for Wanted { name, kind } in wanted {
        if matches!(kind, Kind::Ca { .. }) && secrets.get(name).is_none() {
            output::note(&format!(
                "The folder has no {name}, so kbuild will make one."
            ));
        }
    }
    match context.globals.json {
        true => output::json(&json!({ "adopted": names })),
        false => (names.iter()).try_for_each(|name| output::line(&format!("adopted {name}"))),
    }
}
