//! `kbuild import`

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use serde_json::json;

use super::{Context, Exit, output};
use crate::import::{self, Note, Outcome, SIZE_LIMIT, Severity, Source};
use crate::machines::client::{Choice, Client};
use crate::machines::server::Server;
use crate::words::count;

/// Make a spec from another tool's files, or a running cluster
///
/// It reads the files of kOps, Tarmak, EKS Anywhere, KubeOne, Cluster API and machine-controller,
/// prints the spec, and names each field that it does not carry over.
#[derive(clap::Args)]
pub struct Args {
    /// YAML or JSON files that describe one cluster; `-` is standard input
    #[arg(value_name = "FILE", required_unless_present = "live")]
    files: Vec<PathBuf>,
    /// Which of several clusters to import, or the name for one that has none
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// Fail, and print no spec, if any field is not carried over
    #[arg(long)]
    strict: bool,
    /// Write the spec into this folder; for Tarmak's hub, the whole environment. No file is replaced
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Read the objects of a running cluster, in place of files
    #[arg(long, conflicts_with = "files")]
    live: bool,
    /// With --live: the only namespace to look in [default: all]
    #[arg(short, long, value_name = "NAME", conflicts_with = "files")]
    namespace: Option<String>,
    /// With --live: the kubeconfig [default: those in KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE", conflicts_with = "files")]
    kubeconfig: Option<PathBuf>,
    /// With --live: the kubeconfig's context [default: the current one]
    #[arg(long, value_name = "NAME", conflicts_with = "files")]
    context: Option<String>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let sources = match args.live {
        true => list(context, args)?,
        false => args
            .files
            .iter()
            .map(|path| read(path))
            .collect::<Result<_, _>>()?,
    };
    let wanted = args.cluster.as_deref();
    let (outcome, files) = match args.out {
        Some(_) => import::files(&sources, wanted),
        None => (import::run(&sources, wanted), BTreeMap::new()),
    };
    let Outcome {
        spec,
        cluster,
        notes,
    } = outcome;
    notes.iter().for_each(print);
    let losses = notes
        .iter()
        .filter(|it| it.severity == Severity::Loss)
        .count();
    let exit = match &spec {
        None => Some(Exit::InvalidSpec),
        Some(_) if args.strict && losses > 0 => {
            let fields = count(losses, "field");
            output::error(&format!(
                "{fields} cannot be carried over, which `--strict` forbids"
            ));
            Some(Exit::Failed)
        }
        Some(_) => None,
    };
    let spec = spec.filter(|_| exit.is_none());
    let out = args.out.as_ref().filter(|_| exit.is_none());
    let written = out.map(|dir| write(dir, &files)).transpose()?;
    let printed = if context.globals.json {
        let name = cluster.map(|cluster| cluster.name);
        let mut answer = json!({ "cluster": name, "spec": spec, "notes": notes });
        if let Some(written) = written {
            answer["files"] = written.into();
        }
        output::json(&answer)
    } else if let Some(written) = written {
        written.iter().try_for_each(|path| output::line(path))
    } else {
        output::bytes(spec.unwrap_or_default().as_bytes())
    };
    // A failure to print must not hide this one.
    exit.map_or(printed, |exit| Err(exit.into()))
}

/// Gives the files' paths.
fn write(dir: &Path, files: &BTreeMap<String, String>) -> Result<Vec<String>> {
    let paths = Vec::from_iter(files.keys().map(|name| dir.join(name)));
    if let Some(path) = paths.iter().find(|it| it.symlink_metadata().is_ok()) {
        let message = format!("{} exists; give --out another folder", path.display());
        return Err(Exit::WrongCall(message).into());
    }
    for (path, text) in paths.iter().zip(files.values()) {
        let folder = path.parent().unwrap_or(dir);
        std::fs::create_dir_all(folder)
            .with_context(|| format!("cannot make {}", folder.display()))?;
        kbuild_store::atomic::create(path, text.as_bytes(), 0o644)?;
    }
    Ok(paths.iter().map(|it| it.display().to_string()).collect())
}

fn list(context: &Context, args: &Args) -> Result<Vec<Source>> {
    if context.globals.offline {
        let message = "--live asks a server, which --offline forbids; leave one out";
        return Err(Exit::WrongCall(message.into()).into());
    }
    let choice = Choice {
        kubeconfig: args.kubeconfig.clone(),
        context: args.context.clone(),
    };
    let server = Server::from(Client::open(&choice)?);
    import::live::sources(&server, args.namespace.as_deref(), args.context.as_deref())
}

fn read(path: &Path) -> Result<Source, Exit> {
    let (mut bytes, enough_to_refuse) = (Vec::new(), SIZE_LIMIT as u64 + 1);
    let (name, reader): (_, io::Result<Box<dyn Read>>) = match path == Path::new("-") {
        true => ("standard input".into(), Ok(Box::new(io::stdin()))),
        false => (
            path.to_string_lossy(),
            File::open(path).map(|file| Box::new(file) as _),
        ),
    };
    match reader.and_then(|it| it.take(enough_to_refuse).read_to_end(&mut bytes)) {
        Ok(_) => Ok(Source::new(name, bytes)),
        Err(error) => Err(Exit::WrongCall(format!(
            "cannot read {name}: {error}; name each YAML or JSON file"
        ))),
    }
}

fn print(note: &Note) {
    match note.severity {
        Severity::Error => output::error(&note.to_string()),
        Severity::Loss => output::warning(&note.to_string()),
        Severity::Remark => output::note(&format!("note: {note}")),
    }
}
