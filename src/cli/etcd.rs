//! `kbuild etcd`

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;
use time::OffsetDateTime;

use super::project::Project;
use super::{Context, Exit, output};
use crate::cluster::{Invalid, Pool};
use crate::converge::{EtcdSource, Fleet};
use crate::etcd::snapshot::{self, Sealed};
use crate::kubernetes::{etcd_members, seats};
use crate::pki::encryption;
use crate::secrets::Editor;
use crate::words::printable;

/// Save a snapshot of the cluster's data, or restore one
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Save a checked snapshot of etcd, in a file that only you can read
    Snapshot {
        /// The file to write [default: CLUSTER-TIME.db]
        #[arg(value_name = "FILE")]
        path: Option<PathBuf>,
        /// Take it from this member [default: a healthy one]
        #[arg(long, value_name = "HOST")]
        from: Option<String>,
    },
    /// Take the whole cluster back to a snapshot; each host keeps the data that it had
    Restore {
        /// A snapshot, such as `kbuild etcd snapshot` saves
        #[arg(value_name = "FILE")]
        path: PathBuf,
        /// Restore even if these secrets cannot decrypt it, or this checkout is behind the hosts
        #[arg(long)]
        force: bool,
    },
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let fleet = Fleet::new(&project.cluster, &project.places, None, context.progress())?;
    match &args.command {
        Command::Snapshot { path, from } => {
            let path = path.clone().unwrap_or_else(|| usual_name(&project));
            save(context, &project, &fleet, &path, from.as_deref())
        }
        Command::Restore { path, force } => restore(context, &project, &fleet, path, *force),
    }
}

fn usual_name(project: &Project) -> PathBuf {
    let (name, now) = (&project.cluster.name, OffsetDateTime::now_utc());
    let (hour, minute, second) = now.to_hms();
    format!("{name}-{}T{hour:02}{minute:02}{second:02}Z.db", now.date()).into()
}

fn member_names(project: &Project) -> Vec<String> {
    let members = etcd_members(&project.cluster).into_iter();
    members.map(|(name, _)| name).collect()
}

fn save(
    context: &Context,
    project: &Project,
    fleet: &Fleet,
    path: &Path,
    from: Option<&str>,
) -> Result<()> {
    let mut sources = fleet.listed_sources();
    let has_seats = |pool: &Pool| !seats::of(&project.cluster, pool).is_empty();
    let (_, seated) = super::groups::logins(context, project, has_seats);
    sources.extend(seated.into_iter().map(|login| EtcdSource {
        name: login.name,
        route: login.route,
    }));
    ensure!(
        !sources.is_empty(),
        "no machine that runs etcd is known; `kbuild hosts` lists them all"
    );
    let names = Vec::from_iter(sources.iter().map(|it| it.name.as_str()));
    if let Some(name) = from.filter(|name| !names.contains(name)) {
        let unknown = Invalid::unknown(name, "a host that runs etcd", &names);
        bail!(Exit::WrongCall(unknown.to_string()));
    }
    sources.retain(|it| from.is_none_or(|name| it.name.as_str() == name));
    // A rename would put the snapshot in the place of a device or a link.
    if path == "-" || path.symlink_metadata().is_ok_and(|it| !it.is_file()) {
        let path = path.display();
        let why = format!("{path} is no plain file; name the file that is to hold the snapshot");
        bail!(Exit::WrongCall(why));
    }
    let taken = fleet.snapshot(path, sources)?;
    output::note("It holds the cluster's data: keep it private, and out of version control.");
    let (path, host, revision) = (path.display(), &taken.host, taken.revision);
    if context.globals.json {
        let path = path.to_string();
        return output::json(
            &json!({"path": path, "host": host, "revision": revision, "size": taken.size}),
        );
    }
    output::line(&format!("Saved revision {revision} from {host} in {path}."))
}

fn restore(
    context: &Context,
    project: &Project,
    fleet: &Fleet,
    path: &Path,
    force: bool,
) -> Result<()> {
    let file = open_checked(context, project, path, force)
        .with_context(|| format!("cannot restore {}", path.display()))?;
    let question = format!(
        "This stops the API of {}, and replaces etcd's data on {} with {}. Every change since that \
         snapshot is undone.",
        project.cluster.name,
        member_names(project).join(", "),
        path.display()
    );
    if !context.globals.yes && !output::can_ask() {
        let why = format!("{question} There is no terminal to ask on, so pass --yes");
        bail!(Exit::WrongCall(why));
    }
    let intent = fleet.intend()?;
    let comparison = fleet.compare_for_restore(force)?;
    if !context.globals.yes {
        output::ask(&format!("{question} Go on?"))?;
    }
    let restored = fleet.while_holding(intent, comparison, |comparison| {
        fleet.restore(&comparison, &file, &output::note)
    })?;
    if context.globals.json {
        return output::json(&restored);
    }
    for (host, kept) in &restored.kept {
        if let Some(kept) = kept {
            output::line(&format!(
                "{host} keeps its old data in {}.",
                printable(kept)
            ))?;
        }
    }
    output::line(match restored.is_serving {
        true => "Restored. The API serves again; `kbuild reapply` brings Nodes' labels up to date.",
        false => {
            "Restored. Some hosts are not set up yet: `kbuild reapply` starts them on this data."
        }
    })
}

fn open_checked(context: &Context, project: &Project, path: &Path, force: bool) -> Result<File> {
    ensure!(path.metadata()?.is_file(), "it is no plain file");
    let file = File::open(path)?;
    if snapshot::check(&file, None)? == Sealed::Nothing {
        return Ok(file);
    }
    let folder = project.places.secrets.display();
    let why = match encryption_keys(context, project) {
        Ok(keys) if keys.is_empty() => format!("{folder} has no key to decrypt its Secrets"),
        Ok(keys) => {
            for key in &keys {
                if snapshot::check(&file, Some(key))? == Sealed::ToThisKey {
                    return Ok(file);
                }
            }
            format!("the key in {folder} does not decrypt its Secrets")
        }
        Err(error) => format!("the key for its Secrets cannot be opened: {error:#}"),
    };
    ensure!(
        force,
        "{why}. Get the secrets of the cluster that it was taken from, out of version control; with \
         --force it is restored anyway, and the API cannot read those Secrets"
    );
    output::warning(&why);
    Ok(file)
}

fn encryption_keys(context: &Context, project: &Project) -> Result<Vec<[u8; 32]>> {
    let (secrets, mut keys) = (super::plan::secrets(project)?, Vec::new());
    if secrets.get(&encryption::name(1)?).is_none() {
        return Ok(keys);
    }
    let editor = Editor::open(project.places.access(&project.cluster), context.progress())?;
    for number in encryption::all(&secrets)? {
        let text = editor.reveal(&encryption::name(number)?)?;
        let key = BASE64_STANDARD.decode(text.expose().trim_ascii()).ok();
        keys.extend(key.and_then(|key| <[u8; 32]>::try_from(key).ok()));
    }
    Ok(keys)
}
