//! `kbuild diff`

use std::io::Read;
use std::path::Path;

use anyhow::{Context as _, Result, bail};
use kbuild_agent::config::MAX_TARBALL_BYTES;
use kbuild_images::listing::{self, Listing};
use kbuild_store::{Digest, Graph};
use serde_json::json;

use super::build::{describe, wrong_call};
use super::project::Project;
use super::{Context, Exit, images, output};
use crate::artifact::{Artifact, Catalogue, Source, Subject, Values};
use crate::cache::Want;
use crate::cluster::Cluster;
use crate::diff::{self, Content};
use crate::secrets::Secrets;
use crate::{git, lock, node};

const SHORTEST_ID: usize = 4;

/// Show what differs between two artifacts
#[derive(clap::Args)]
pub struct Args {
    /// An artifact's name, NAME@GIT-REF, an ID or the start of one, or a config tarball's file
    a: String,
    /// What to compare it with, in any of those forms [default: NAME in the working tree, if A is NAME@GIT-REF]
    b: Option<String>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let a = args.a.as_str();
    let Some(b) = args.b.as_deref().or_else(|| Some(a.split_once('@')?.0)) else {
        let message = format!("name what to compare {a} with, or add a commit, as in NAME@HEAD");
        bail!(Exit::WrongCall(message));
    };
    let mut finder = Finder {
        context,
        graph: context.graph()?,
        project: None,
    };
    let ((old_id, old), (new_id, new)) = (finder.find(a)?, finder.find(b)?);
    let difference = diff::between((a, &old), (b, &new)).map_err(called_wrongly::<diff::Unlike>)?;
    if context.globals.json {
        let mut result = serde_json::to_value(&difference)?;
        result["a"] = json!({ "name": a, "id": old_id });
        result["b"] = json!({ "name": b, "id": new_id });
        result["kind"] = json!(old.kind());
        result["same"] = json!(old_id == new_id);
        return output::json(&result);
    }
    let text = difference.to_string();
    if old_id == new_id {
        output::note(&format!("{a} and {b} are the same"));
    } else if text.is_empty() {
        output::note(&format!(
            "{a} and {b} hold the same, but are packed differently"
        ));
    }
    // A file's text must not steer the terminal.
    let is_unprintable = |c: char| c.is_control() && !matches!(c, '\n' | '\t' | '\r');
    output::bytes(text.replace(is_unprintable, "\u{fffd}").as_bytes())
}

fn called_wrongly<E: std::error::Error + Send + Sync + 'static>(
    error: anyhow::Error,
) -> anyhow::Error {
    match error.is::<E>() {
        true => Exit::WrongCall(error.to_string()).into(),
        false => error,
    }
}

struct Finder<'a> {
    context: &'a Context,
    graph: Graph,
    /// Read on first use: IDs and files need no spec.
    project: Option<Project>,
}

impl Finder<'_> {
    fn find(&mut self, operand: &str) -> Result<(Digest, Content)> {
        let path = Path::new(operand);
        if path.exists() && !path.is_dir() {
            return read_file(path);
        }
        if operand.len() >= SHORTEST_ID && operand.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return self.by_id(&operand.to_lowercase());
        }
        let project = match self.project.take() {
            Some(project) => project,
            None => Project::load(self.context)?,
        };
        let found = match operand.split_once('@') {
            Some((name, reference)) => self.in_commit(&project, name, reference),
            None => self.in_working_tree(&project, operand),
        };
        self.project = Some(project);
        found
    }

    fn by_id(&self, prefix: &str) -> Result<(Digest, Content)> {
        let store = self.graph.store();
        let (images, objects) = (listing::image_ids(store, prefix)?, store.objects(prefix)?);
        let problem = match (&images[..], &objects[..]) {
            (&[id], []) => return self.image(id),
            ([], &[blob]) if blob.size <= MAX_TARBALL_BYTES => {
                return recognise(prefix, store.read(blob)?);
            }
            ([], [] | [_]) => "no artifact in the store has an ID that starts so; build it first",
            _ => "several IDs in the store start so; give more digits",
        };
        bail!(Exit::WrongCall(format!("{prefix}: {problem}")))
    }

    fn image(&self, id: Digest) -> Result<(Digest, Content)> {
        Ok((id, Content::Image(Listing::read(self.graph.store(), id)?)))
    }

    fn in_working_tree(&self, project: &Project, name: &str) -> Result<(Digest, Content)> {
        let cluster = &project.cluster;
        let catalogue = Catalogue::of(cluster)?;
        let artifact = catalogue.find(name).map_err(wrong_call)?;
        if let Source::Image(name) = artifact.source {
            return self.graph.repairing(|| {
                let built =
                    images::build(self.context, project, &self.graph, &[name], Want::Objects)?;
                self.image(built.first().context("no image was built")?.id)
            });
        }
        if let Source::Document(image, document) = artifact.source {
            let bytes = describe(self.context, project, &self.graph, image, document)?;
            return recognise(name, bytes);
        }
        let secrets = Secrets::read(project.access().dir, &cluster.name)?;
        small(cluster, &catalogue, artifact, &secrets)
    }

    fn in_commit(
        &self,
        project: &Project,
        name: &str,
        reference: &str,
    ) -> Result<(Digest, Content)> {
        let found = git::project_at(&project.spec_path, reference);
        let Some(then) = found.map_err(called_wrongly::<git::NoSuchCommit>)? else {
            bail!(Exit::WrongCall(format!(
                "{reference} does not have this spec"
            )));
        };
        let cluster = &then.cluster;
        let catalogue = Catalogue::of(cluster)?;
        let artifact = catalogue.find(name);
        let artifact =
            artifact.map_err(|error| Exit::WrongCall(format!("in {reference}, {error}")))?;
        let Some(image) = artifact.image() else {
            return small(cluster, &catalogue, artifact, &then.secrets);
        };
        let (graph, dir) = (&self.graph, &project.dir);
        let lock = then.lock.unwrap_or_default();
        if let Some(reason) = lock::mismatch(cluster, &crate::image::needs(cluster)?, &lock)? {
            bail!(
                "kbuild.lock in {reference} does not fit its spec ({reason}); name another commit, or the image's ID"
            );
        }
        let image = cluster
            .images
            .get(image)
            .context("there is no such image")?;
        let builder = images::Builder {
            context: self.context,
            dir,
            cluster,
            supply: &self.context.supply(project, graph)?,
            lock: &lock,
        };
        let built = graph.repairing(|| {
            let Source::Document(_, document) = artifact.source else {
                return self.image(builder.build(image, Want::Objects)?.1.value.id);
            };
            let (key, built) = builder.build(image, Want::Id)?;
            let subject = Subject {
                cluster,
                image,
                lock: &lock,
                key,
                disk: &built.value,
            };
            recognise(name, document.bytes(graph, &subject)?)
        });
        built.with_context(|| format!("cannot build {name} as it is in {reference}"))
    }
}

/// Unlike `build`, this issues nothing, so it needs no key.
fn small(
    cluster: &Cluster,
    catalogue: &Catalogue,
    artifact: &Artifact,
    secrets: &Secrets,
) -> Result<(Digest, Content)> {
    let name = &artifact.name;
    let bytes = match &artifact.source {
        Source::Config(pool, host) => {
            let below = node::pool_layer(cluster, pool, secrets)?;
            match host {
                Some(host) => node::host_layer(cluster, pool, host, &below, secrets)?.tarball,
                None => below.tarball,
            }
        }
        Source::Puppet(pool, puppet) => {
            let tarball = &puppet.pack(cluster, pool)?.tarball;
            let members = crate::puppet::archive::unpack(tarball)?;
            return Ok((Digest::of(tarball), Content::Puppet(members)));
        }
        Source::Certificate(secret) => {
            let unissued = || format!("{name} is not issued yet; `kbuild build cert/` does that");
            secrets
                .get(secret)
                .with_context(unissued)?
                .bundle()
                .into_bytes()
        }
        Source::Issuer(document) => (document.bytes(cluster, secrets)?)
            .with_context(|| format!("{name} has no key yet; `kbuild build cert/` makes it"))?,
        _ => catalogue.user_data(artifact, Values::Named(secrets))?,
    };
    recognise(name, bytes)
}

fn read_file(path: &Path) -> Result<(Digest, Content)> {
    let (file, name) = (fs_err::File::open(path)?, path.display().to_string());
    let mut bytes = Vec::new();
    if file.metadata()?.len() > MAX_TARBALL_BYTES
        || file.take(MAX_TARBALL_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_TARBALL_BYTES
    {
        let message = format!("{name} is too large for a config; give an image by its name or ID");
        bail!(Exit::WrongCall(message));
    }
    recognise(&name, bytes)
}

fn recognise(name: &str, bytes: Vec<u8>) -> Result<(Digest, Content)> {
    let id = Digest::of(&bytes);
    match Content::recognise(bytes).with_context(|| format!("{name} is not a usable config"))? {
        Some(content) => Ok((id, content)),
        None => bail!(Exit::WrongCall(format!(
            "{name} is neither a config tarball nor text"
        ))),
    }
}
