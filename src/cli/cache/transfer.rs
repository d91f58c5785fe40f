//! `kbuild cache push` and `kbuild cache pull`.

use anyhow::{Context as _, Result, bail};
use indicatif::HumanBytes;
use kbuild_cache::shared::{self, Pushed, Shared, Signed};
use kbuild_store::Digest;
use serde_json::json;

use crate::cache::{self, Supply, Want, pins};
use crate::cli::context::SIGNING_KEY_VARIABLE;
use crate::cli::project::Project;
use crate::cli::{Context, Exit, fetch, images, output};
use crate::cluster::Image;
use crate::lock::{Input, Lock};
use crate::words::count;

/// Send the cache the images and locked inputs that it lacks, building them if need be
#[derive(clap::Args)]
pub struct Push {
    /// Send no image, and so need no signing key
    #[arg(long)]
    inputs_only: bool,
}

/// Bring what the cache has of the images and locked inputs into the store, and build nothing
#[derive(clap::Args)]
pub struct Pull {
    /// Bring no image
    #[arg(long)]
    inputs_only: bool,
}

pub fn push(context: &Context, args: &Push) -> Result<()> {
    let project = Project::load(context)?;
    super::required_location(context, &project)?;
    let graph = context.graph()?;
    let supply = context.supply(&project, &graph)?;
    if !args.inputs_only && !project.cluster.images.is_empty() {
        check_signer(context, &project)?;
    }
    let lock = crate::cli::lock::settle(context, &project, &supply)?;
    let job = Job {
        context,
        project: &project,
        supply: &supply,
        lock: &lock,
    };
    let pushed = super::on_cache(context, &project, &graph, "push to", |shared| {
        job.send(shared, !args.inputs_only, true)
    })?;
    if context.globals.json {
        return output::json(&pushed);
    }
    output::line(&match pushed {
        Pushed {
            objects: 0,
            results: 0,
            ..
        } => "The cache has everything already".to_owned(),
        _ => format!(
            "Pushed {} and {} ({})",
            count(pushed.results, "image"),
            count(pushed.objects, "object"),
            HumanBytes(pushed.sent_bytes)
        ),
    })
}

fn check_signer(context: &Context, project: &Project) -> Result<()> {
    let Some(own) = context.trust()?.own().map(String::from) else {
        bail!(Exit::WrongCall(format!(
            "nobody takes an image that is not signed; name a key from `kbuild cache keygen` in \
             {SIGNING_KEY_VARIABLE}, or push with --inputs-only"
        )));
    };
    let mut trusted = project.cluster.cache.trusted_keys.iter();
    if !trusted.any(|key| key.as_str() == own) {
        output::warning(&format!(
            "others will not take what this key signs; add \"{own}\" to cache.trusted_keys"
        ));
    }
    Ok(())
}

/// Filling a cache, or a bundle, for one spec.
pub(super) struct Job<'a> {
    pub context: &'a Context,
    pub project: &'a Project,
    pub supply: &'a Supply<'a>,
    pub lock: &'a Lock,
}

impl Job<'_> {
    pub fn send(&self, shared: &Shared, with_images: bool, is_pinned: bool) -> Result<Pushed> {
        let (graph, cluster) = (self.supply.graph(), &self.project.cluster);
        let mut push = shared.push()?;
        let (mut results, mut keys) = (Vec::new(), Vec::new());
        for image in cluster.images.values().filter(|_| with_images) {
            let sent = graph.repairing(|| self.send_image(&mut push, image));
            let (key, signed) = sent.with_context(|| format!("image/{}", image.name))?;
            keys.push((image.name.as_str(), key));
            results.push((key, signed));
        }
        graph.repairing(|| self.send_inputs(&mut push))?;
        push.finish(results, || match is_pinned {
            true => pins::note_images(shared.bucket(), pins::SPEC, cluster, self.lock, &keys),
            false => Ok(()),
        })
    }

    fn send_image(&self, push: &mut shared::Push, image: &Image) -> Result<(Digest, Signed)> {
        let (graph, lock) = (self.supply.graph(), self.lock);
        let builder = images::Builder {
            context: self.context,
            dir: &self.project.dir,
            cluster: &self.project.cluster,
            supply: self.supply,
            lock,
        };
        let request = crate::image::request(image, lock)?;
        let record_for = |want| {
            let (key, built) = builder.build(image, want)?;
            let record = graph.record(key).context("its record left the store")?;
            anyhow::Ok((key, built.value.root_hash, record))
        };
        let (mut key, mut root_hash, mut record) = record_for(Want::Id)?;
        let catalog = push.catalog()?;
        if !record.objects.iter().all(|blob| catalog.has(*blob)) {
            (key, root_hash, record) = record_for(Want::Objects)?;
        }
        let objects = Vec::from_iter(record.objects.iter().copied());
        push.add_objects(&format!("Pushing image/{}", image.name), &objects)?;
        let inputs = lock.inputs_of(&image.name, crate::lock::Product::of(image))?;
        let inputs = inputs.iter().map(Input::to_string).collect();
        let parts = cache::parts(&request)?;
        let signed = Signed::new(graph.store(), record, vec![root_hash], inputs, parts)?;
        Ok((key, signed))
    }

    fn send_inputs(&self, push: &mut shared::Push) -> Result<()> {
        let graph = self.supply.graph();
        let mut lacking = self.lock.inputs()?;
        let catalog = push.catalog()?;
        let mut is_all_here = true;
        for (name, input) in lacking.clone() {
            let here = input.lookup(graph)?;
            // What this store has checked overrules what the cache claims.
            match catalog
                .input(&name)
                .any(|b| here.is_none_or(|own| own == b))
            {
                true => drop(lacking.remove(&name)),
                false => is_all_here &= here.is_some(),
            }
        }
        if !is_all_here {
            fetch::all(self.context, self.project, self.supply, self.lock)?;
        }
        let found = lacking.into_iter().map(|(name, input)| {
            let blob = input.lookup(graph)?.context("an input left the store")?;
            Ok((name, blob))
        });
        push.add_inputs(found.collect::<Result<_>>()?)
    }
}

pub fn pull(context: &Context, args: &Pull) -> Result<()> {
    let project = Project::load(context)?;
    super::required_location(context, &project)?;
    let graph = context.graph()?;
    let supply = context.supply(&project, &graph)?;
    let lock = crate::cli::lock::settle(context, &project, &supply)?;
    let (mut images, mut keys) = (Vec::new(), Vec::new());
    for image in project
        .cluster
        .images
        .values()
        .filter(|_| !args.inputs_only)
    {
        let request = crate::image::request(image, &lock)?;
        let key = request.key()?;
        supply.image(&request, key, Want::Objects)?;
        let is_here = (graph.record(key))
            .is_some_and(|record| record.blobs().all(|blob| graph.store().contains(blob)));
        images.push((&image.name, is_here));
        keys.push((image.name.as_str(), key));
    }
    let inputs = Vec::from_iter(lock.inputs()?.into_values());
    supply.inputs(&inputs)?;
    let mut present = 0;
    for input in &inputs {
        present += usize::from(input.lookup(&graph)?.is_some());
    }
    images::pin(&project, &graph, &lock, &keys);

    if context.globals.json {
        let images = images
            .iter()
            .map(|(name, is)| json!({ "name": name, "present": is }));
        let inputs = json!({ "locked": inputs.len(), "present": present });
        return output::json(&json!({ "images": Vec::from_iter(images), "inputs": inputs }));
    }
    for (name, is_here) in images {
        let state = if is_here { "in the store" } else { "missed" };
        output::line(&format!("image/{name}  {state}"))?;
    }
    output::line(&format!(
        "The store has {present} of {}",
        count(inputs.len(), "input")
    ))
}
