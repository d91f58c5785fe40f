//! `kbuild doctor`. Each check asks the code that the real command runs, so the two cannot disagree.

mod building;
mod finding;
mod keys;
mod running;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result, bail};
use kbuild_store::{Graph, Silent, Store};
use serde_json::json;

use super::project::Project;
use super::{Context, Exit, output};
use crate::cluster::Arch;
use crate::trial::is_native;
use crate::words::{count, printable};
use finding::{Finding, Status};

/// Say what this machine lacks, for which commands, and the remedy
///
/// With a spec at hand it checks what that spec needs, and otherwise all that kbuild can use. It
/// contacts no network and changes nothing. It fails only if something that is needed is missing.
#[derive(clap::Args)]
pub struct Args {}

struct Examination<'a> {
    context: &'a Context,
    /// Without a spec, a stand-in with one image for this machine.
    project: Project,
    has_spec: bool,
    /// For checks that run a step, so that the real store stays as it is.
    scratch: Option<Graph>,
}

pub fn run(context: &Context, _: &Args) -> Result<()> {
    let project = Project::load_if_any(context)?;
    let spec = (project.as_ref()).map(|it| it.spec_path.display().to_string());
    let folder = tempfile::tempdir();
    let store = (folder.as_ref().ok()).and_then(|it| Store::open(it.path()).ok());
    let examination = Examination {
        context,
        has_spec: project.is_some(),
        project: project.map_or_else(|| stand_in(context), Ok)?,
        scratch: store.map(|store| Graph::new(store, Arc::new(Silent))),
    };
    let mut findings = examination.building();
    findings.extend(examination.keys());
    findings.extend(examination.reaching());
    findings.extend(examination.trying());

    let missing = findings.iter().filter(|it| it.status == Status::Missing);
    let missing = missing.count();
    match context.globals.json {
        true => output::json(&json!({ "ok": missing == 0, "spec": spec, "checks": findings }))?,
        false => print(&findings, missing, spec.as_deref())?,
    }
    if missing > 0 {
        bail!(Exit::Failed);
    }
    Ok(())
}

fn stand_in(context: &Context) -> Result<Project> {
    let spec = format!("cluster.name = 'any'\nimages.any.arch = '{}'", own_arch());
    let no_files = |_: &Path| unreachable!("this spec names no file");
    let cluster = crate::spec::parse("any", spec.as_bytes(), &no_files).value;
    Ok(Project {
        dir: PathBuf::new(),
        spec_path: PathBuf::new(),
        cluster: cluster.context("the stand-in for a spec is invalid")?,
        places: context.places(Path::new("")),
    })
}

fn own_arch() -> Arch {
    let native = Arch::ALL.into_iter().find(|arch| is_native(*arch));
    native.unwrap_or(Arch::Amd64)
}

fn print(findings: &[Finding], missing: usize, spec: Option<&str>) -> Result<()> {
    let mut rows = Vec::new();
    for finding in findings {
        let mut labels = [finding.status.name(), &finding.name];
        let need =
            (finding.status != Status::Ok).then(|| format!("needed for {}", finding.needed_for));
        for line in finding.detail.lines().chain(need.as_deref()) {
            let [status, name] = std::mem::take(&mut labels).map(String::from);
            rows.push([status, name, printable(line)]);
        }
    }
    output::table(&rows)?;
    output::line("")?;
    let packages = BTreeSet::from_iter(findings.iter().flat_map(|it| it.packages.iter().copied()));
    if !packages.is_empty() {
        let packages = Vec::from_iter(packages).join(" ");
        output::line(&format!("On Debian: apt install {packages}"))?;
    }
    let has_warnings = findings.iter().any(|it| it.status == Status::Warning);
    let user = spec.unwrap_or("kbuild");
    output::line(&match missing {
        0 if has_warnings => format!("Nothing is missing that {user} cannot do without."),
        0 => format!("This machine has all that {user} needs."),
        _ => format!(
            "This machine lacks {} that {user} needs.",
            count(missing, "thing")
        ),
    })?;
    if spec.is_none() {
        output::line("There is no spec here; beside one, this says what that spec needs.")?;
    }
    Ok(())
}
