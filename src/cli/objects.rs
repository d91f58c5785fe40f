//! The objects for a spec's controller, with the IDs of the images as they are now.

use anyhow::{Context as _, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use time::OffsetDateTime;

use super::images::known;
use super::project::Project;
use super::{Context, Exit, output};
use crate::artifact::Catalogue;
use crate::cluster::Machines;
use crate::publish::ids;
use crate::publish::record::Record;
use crate::render::objects::{Inputs, Object};

pub fn machines(project: &Project) -> Result<&Machines> {
    let missing = || {
        Exit::WrongCall(format!(
            "{} names no controller of machines; add `controller = \"capi\"` or \
             `\"machine-controller\"` under `[machines]`",
            project.spec_path.display()
        ))
    };
    Ok(project.cluster.machines.as_ref().ok_or_else(missing)?)
}

/// Fails rather than give a platform a hash for an ID.
pub fn render(context: &Context, project: &Project) -> Result<Vec<Object>> {
    render_with(context, project, true)
}

/// For a plan: an image that is not published yet has a stand-in for its ID.
pub fn preview(context: &Context, project: &Project) -> Result<Vec<Object>> {
    render_with(context, project, false)
}

fn render_with(context: &Context, project: &Project, needs_ids: bool) -> Result<Vec<Object>> {
    machines(project)?;
    let cluster = &project.cluster;
    let mut inputs = Inputs::of_spec(cluster).context("the spec has no Kubernetes version")?;
    add_own_images(context, project, &mut inputs, needs_ids)?;
    if let Some(pool) = cluster.pools.values().find(|it| inputs.guesses_version(it)) {
        output::warning(&format!(
            "`cluster.kubernetes` has no patch number, so pools on stock images get {}; \
             give the version that those images hold",
            inputs.version(pool)?
        ));
    }
    inputs.objects()
}

fn add_own_images<'a>(
    context: &Context,
    project: &'a Project,
    inputs: &mut Inputs<'a>,
    needs_ids: bool,
) -> Result<()> {
    let cluster = &project.cluster;
    let own = cluster.managed_pools();
    let own = own.filter_map(|(pool, managed)| Some((pool, managed, pool.image.as_deref()?)));
    let own = Vec::from_iter(own);
    if own.is_empty() {
        return Ok(());
    }
    let (graph, record) = (context.graph()?, Record::read(&project.dir)?);
    let names = Vec::from_iter(own.iter().map(|(.., image)| *image));
    let images = known::find(context, project, &graph, &record, &names)?;
    let editions = known::editions(cluster, &images);
    let lock = crate::lock::read(&project.dir)?.context("there is no kbuild.lock")?;
    for (pool, managed, image) in own {
        let (id, name) = match ids::published(cluster, &record, &editions, pool) {
            Ok((id, name)) => (id.to_owned(), name),
            Err(error) if needs_ids => return Err(error),
            Err(error) => {
                output::warning(&error.to_string());
                let id = crate::machines::stand_in::id(image, editions[image].hash);
                (id.clone(), id)
            }
        };
        inputs.images.insert(&pool.name, Some(id));
        inputs.image_names.insert(&pool.name, name);
        let locked = lock.kubernetes_version(&cluster.images[image]);
        let locked = locked.with_context(|| format!("kbuild puts no Kubernetes in image {image}; rename your own recipe `kubeadm`, and have it need the built-in one"))?;
        match &managed.kubernetes {
            None => _ = inputs.versions.insert(&pool.name, locked.to_owned()),
            Some(given) if given == locked => {}
            Some(given) => bail!(
                "pool {0} asks for Kubernetes {given}, but its image holds {locked}; \
                 remove `pools.{0}.machines.kubernetes`",
                pool.name
            ),
        }
    }
    Ok(())
}

/// The object as the server needs it. For a Secret that takes the age key, and issues what is missing.
pub fn reveal(context: &Context, project: &Project, object: &Object) -> Result<Value> {
    let mut body = object.body.clone();
    if object.hidden.is_empty() {
        return Ok(body);
    }
    let (catalogue, now) = (Catalogue::of(&project.cluster)?, OffsetDateTime::now_utc());
    let hidden = Vec::from_iter(object.hidden.values());
    let values = catalogue.reveal_hidden(&hidden, project.access(), now, context.progress())?;
    for (key, value) in object.hidden.keys().zip(values) {
        body["data"][key] = BASE64_STANDARD.encode(value.expose()).into();
    }
    Ok(body)
}
