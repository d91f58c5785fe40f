//! conda-forge, through this machine's conda client, whose settings say where the channel is.
//!
//! The client installs nothing, so no package's script runs. It keeps its cache in the store's
//! scratch space, and so needs no home directory.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use kbuild_images::Arch;
use kbuild_store::download::{Address, Downloader, Sha256, Unavailable, Wanted};
use kbuild_store::{Graph, Unit};
use serde::Deserialize;
use serde_json::Value;

use super::{LockedFile, Product, Unserved};
use crate::tool;

const CLIENTS: [&str; 3] = ["micromamba", "mamba", "conda"];
const NO_CLIENT: &str = "there is no conda client on PATH; install micromamba, mamba or conda";
/// The images' glibc, which stands in for this machine's when the client solves.
const GLIBC: &str = "2.41";

pub struct Conda<'a> {
    graph: &'a Graph,
    scratch: Option<tempfile::TempDir>,
}

/// A package, as the client's plan describes it.
#[derive(Deserialize)]
struct Record {
    name: String,
    version: String,
    #[serde(rename = "fn")]
    file_name: String,
    size: u64,
    sha256: Sha256,
    url: String,
}

impl<'a> Conda<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        Self {
            graph,
            scratch: None,
        }
    }

    /// The newest version that starts `like` this, and its packages.
    pub fn pin(
        &mut self,
        product: Product,
        like: Option<&str>,
        arch: Arch,
    ) -> Result<(String, Vec<LockedFile>)> {
        let like = like.map_or_else(String::new, |version| format!("={version}"));
        let specs = product
            .parts()
            .iter()
            .map(|(name, _)| format!("{name}{like}"));
        let records = self.create(arch, "--dry-run", &specs.collect::<Vec<_>>())?;
        let mut version = None;
        let mut files = Vec::new();
        for (name, programs) in product.parts() {
            let Some(record) = records.iter().find(|record| record.name == *name) else {
                bail!(Unserved(format!(
                    "the conda client gave no SHA-256 of {name}"
                )));
            };
            let first = *version.get_or_insert(&record.version);
            ensure!(
                *first == record.version,
                Unserved(format!("its {name} is {}, and not {first}", record.version))
            );
            files.push(LockedFile {
                path: format!("{}/{}", platform(arch), record.file_name),
                size: record.size,
                sha256: record.sha256,
                programs: programs.iter().map(ToString::to_string).collect(),
            });
        }
        Ok((version.cloned().unwrap_or_default(), files))
    }

    /// Puts `files` into the store.
    pub fn fetch(
        &mut self,
        downloader: &Downloader,
        arch: Arch,
        files: &[&LockedFile],
    ) -> Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let download = |address: &dyn Fn(&str) -> Option<Address>| {
            let wanted = files.iter().map(|file| Wanted {
                name: file.name().to_owned(),
                checksum: file.checksum(),
                addresses: address(file.name()).into_iter().collect(),
            });
            downloader.fetch_all("conda package", &wanted.collect::<Vec<_>>())
        };
        let specs = files.iter().map(|file| exact_spec(file.name()));
        let specs = specs.collect::<Result<Vec<_>>>()?;
        let records = self.create(arch, "--dry-run", &specs)?;
        let direct = download(&|name| {
            let record = records.iter().find(|record| record.file_name == name)?;
            record.url.parse().ok()
        });
        match direct {
            // Slower, as it unpacks too, but the client may know a proxy or a password.
            Err(error) if error.is::<Unavailable>() => {
                self.graph.progress().detail(&error.to_string());
                self.create(arch, "--download-only", &specs)?;
                let cache = self.scratch()?.join("packages");
                download(&|name| find(&cache, name)?.to_str()?.parse().ok()).map(drop)
            }
            direct => direct.map(drop),
        }
    }

    fn scratch(&mut self) -> Result<PathBuf> {
        let scratch = match self.scratch.take() {
            Some(scratch) => scratch,
            None => self.graph.store().scratch_dir()?,
        };
        Ok(self.scratch.insert(scratch).path().to_owned())
    }

    fn create(&mut self, arch: Arch, mode: &str, specs: &[String]) -> Result<Vec<Record>> {
        let scratch = self.scratch()?;
        let progress = self.graph.progress();
        let _task = progress.task("Asking conda-forge", 0, Unit::Items);
        for client in CLIENTS {
            let output = Command::new(client)
                .args(["create", mode, "--json", "--yes", "--no-deps"])
                .args([
                    "--override-channels",
                    "--channel",
                    "conda-forge",
                    "--prefix",
                ])
                .arg(scratch.join("environment"))
                .args(specs)
                .env("CONDA_SUBDIR", platform(arch))
                .env("CONDA_OVERRIDE_GLIBC", GLIBC)
                .env("CONDA_PKGS_DIRS", scratch.join("packages"))
                .env("CONDA_REGISTER_ENVS", "false")
                .env("XDG_CACHE_HOME", &scratch)
                .stdin(Stdio::null())
                .output();
            let output = match output {
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::NotFound | ErrorKind::PermissionDenied
                    ) =>
                {
                    continue;
                }
                output => {
                    output.map_err(|error| Unserved(format!("cannot run {client}: {error}")))?
                }
            };
            let plan: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
            if !output.status.success() || plan["success"] == false {
                let cause = complaint(&plan, &String::from_utf8_lossy(&output.stderr));
                let (specs, platform) = (specs.join(" "), platform(arch));
                bail!(Unserved(format!(
                    "{client} cannot find {specs} for {platform}: {cause}"
                )));
            }
            let listed = ["FETCH", "LINK"].map(|action| plan["actions"][action].as_array());
            let records = listed.into_iter().flatten().flatten();
            return Ok(records
                .filter_map(|r| Record::deserialize(r).ok())
                .collect());
        }
        bail!(Unserved(NO_CLIENT.to_owned()))
    }
}

/// The one that would be asked.
pub fn client() -> Result<PathBuf> {
    let path = tool::user_path();
    let found = CLIENTS.into_iter().find_map(|it| tool::find(it, &path));
    found.context(NO_CLIENT)
}

fn platform(arch: Arch) -> &'static str {
    match arch {
        Arch::Amd64 => "linux-64",
        Arch::Arm64 => "linux-aarch64",
    }
}

/// `NAME=VERSION=BUILD`, from a package's file name.
fn exact_spec(file_name: &str) -> Result<String> {
    let stem = file_name
        .trim_end_matches(".conda")
        .trim_end_matches(".tar.bz2");
    match stem.rsplitn(3, '-').collect::<Vec<_>>()[..] {
        [build, version, name] if name.starts_with(char::is_alphabetic) => {
            Ok(format!("{name}={version}={build}"))
        }
        _ => bail!(
            "{file_name:?} in kbuild.lock is no conda package; restore the lock from version control"
        ),
    }
}

/// Why the client failed, in its own words, less any URL: those may hold a token.
fn complaint(plan: &Value, stderr: &str) -> String {
    let problems = plan["solver_problems"].as_array().into_iter().flatten();
    let logged = plan["log_history"].as_array().into_iter().flatten();
    let said = problems
        .chain([&plan["message"]])
        .chain(logged.rev().map(|line| &line["message"]));
    let mut said = said.filter_map(Value::as_str).chain(stderr.lines().rev());
    let words = said
        .next()
        .unwrap_or("it gave no reason")
        .split_whitespace();
    let words = words.map(|word| if word.contains("://") { "URL" } else { word });
    words.take(60).collect::<Vec<_>>().join(" ")
}

/// The file `name` below `dir`. Clients lay out their caches in different ways.
fn find(dir: &Path, name: &str) -> Option<PathBuf> {
    let here = Some(dir.join(name)).filter(|path| path.is_file());
    here.or_else(|| {
        let entries = std::fs::read_dir(dir).ok()?.flatten();
        let mut folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.find_map(|folder| find(&folder.path(), name))
    })
}
