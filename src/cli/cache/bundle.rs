//! `kbuild cache export` and `kbuild cache import`.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use indicatif::HumanBytes;
use kbuild_cache::bucket::{Bucket, Location};
use kbuild_cache::bundle::{self, Bundle};
use kbuild_cache::shared::{Damaged, Shared};
use kbuild_store::{Digest, atomic};
use serde_json::json;

use super::transfer::Job;
use crate::cache::{self, Supply, Want};
use crate::cli::project::Project;
use crate::cli::{Context, output};
use crate::lock::{self, Input};
use crate::words::count;

/// It holds the lock, named by its digest so that damage shows.
const LOCK_FOLDER: &str = "lock";
const LOCK_LIMIT: u64 = 64 << 20;

/// Write a bundle of the lock and all its inputs, and of the images if there is a signing key
#[derive(clap::Args)]
pub struct Export {
    /// The bundle to write
    #[arg(value_name = "FILE")]
    path: PathBuf,
    /// Leave out the images, which the inputs are enough to build
    #[arg(long)]
    inputs_only: bool,
}

/// Bring a bundle into the store, and its lock beside a spec that has none
#[derive(clap::Args)]
pub struct Import {
    /// A bundle from `kbuild cache export`
    #[arg(value_name = "FILE")]
    path: PathBuf,
}

pub fn export(context: &Context, args: &Export) -> Result<()> {
    let project = Project::load(context)?;
    let graph = context.graph()?;
    let supply = context.supply(&project, &graph)?;
    let lock = crate::cli::lock::settle(context, &project, &supply)?;
    let job = Job {
        context,
        project: &project,
        supply: &supply,
        lock: &lock,
    };
    let with_images = !args.inputs_only && context.trust()?.own().is_some();
    let write = || {
        let scratch = graph.store().scratch_dir()?;
        let folder = cache::open(&Location::Folder(scratch.path().to_owned()))?;
        let pushed = job.send(&Shared::new(folder.clone(), &graph), with_images, false)?;
        let text = fs_err::read(project.dir.join(lock::FILE_NAME))?;
        folder.put(&format!("{LOCK_FOLDER}/{}", Digest::of(&text)), text)?;
        let folders = [LOCK_FOLDER, "results", "index", "packs"];
        anyhow::Ok((
            pushed.results,
            bundle::write(&*folder, &folders, &args.path)?,
        ))
    };
    let path = args.path.display();
    let (images, size) = write().with_context(|| format!("cannot export to {path}"))?;
    let inputs = lock.inputs()?.len();
    if context.globals.json {
        let file = &args.path;
        return output::json(
            &json!({ "file": file, "size": size, "images": images, "inputs": inputs }),
        );
    }
    output::line(&format!(
        "Wrote {path} ({}) with the lock, {} and {}",
        HumanBytes(size),
        count(inputs, "input"),
        count(images, "image")
    ))
}

pub fn import(context: &Context, args: &Import) -> Result<()> {
    let project = Project::load_if_any(context)?;
    let read = import_from(context, project.as_ref(), &args.path);
    let (images, inputs) =
        read.with_context(|| format!("cannot import {}", args.path.display()))?;
    if context.globals.json {
        return output::json(&json!({ "images": images, "inputs": inputs }));
    }
    let (inputs, images) = (count(inputs, "input"), count(images, "image"));
    output::line(&format!("Imported {inputs} and {images}"))
}

fn import_from(
    context: &Context,
    project: Option<&Project>,
    path: &Path,
) -> Result<(usize, usize)> {
    let damaged = "it is damaged; copy it again";
    let bundle: Arc<dyn Bucket> = Arc::new(Bundle::open(path)?);
    let listed = bundle.list(LOCK_FOLDER)?.pop().context(damaged)?;
    let text = bundle.get(&listed.key, LOCK_LIMIT)?.context(damaged)?.bytes;
    ensure!(
        listed.key.ends_with(&Digest::of(&text).to_string()),
        damaged
    );

    let graph = context.graph()?;
    let trust = project.map_or_else(|| context.trust(), |p| context.trust_for(p))?;
    let shared = Shared::new(bundle.clone(), &graph);
    let supply = Supply::of_bundle(&graph, trust, bundle);
    let catalog = shared.catalog()?;
    let inputs: Vec<Input> = catalog.input_names().flat_map(str::parse).collect();
    ensure!(catalog.is_whole(), damaged);
    supply.inputs(&inputs)?;
    for input in &inputs {
        input.lookup(&graph)?.context(damaged)?;
    }
    let mut images = 0;
    for key in shared.result_keys()? {
        if let Err(error) = shared.result(key) {
            return Err(if error.is::<Damaged>() {
                error.context(damaged)
            } else {
                error
            });
        }
        if supply.step(&format!("image {}", key.short()), key, Want::Objects)? {
            let record = graph.record(key).context(damaged)?;
            ensure!(record.blobs().all(|b| graph.store().contains(b)), damaged);
            images += 1;
        }
    }
    if let Some(project) = project {
        place_lock(context, &project.dir.join(lock::FILE_NAME), &text)?;
    }
    Ok((images, inputs.len()))
}

fn place_lock(context: &Context, path: &Path, text: &[u8]) -> Result<()> {
    match fs_err::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && !context.globals.locked => {
            atomic::create(path, text, 0o644)?;
            output::note(&format!("Wrote {}", path.display()));
        }
        // Line ends may differ between checkouts.
        Ok(own) if own.iter().filter(|byte| **byte != b'\r').eq(text) => {}
        _ => output::warning(&format!(
            "{} is not the lock that the bundle was made from, so a build may lack inputs; \
             to take the bundle's, delete it and import again",
            path.display()
        )),
    }
    Ok(())
}
