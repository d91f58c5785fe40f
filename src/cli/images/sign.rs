//! `kbuild images --sign`

use std::sync::{Arc, OnceLock};

use anyhow::{Context as _, Result, anyhow, bail};
use aws_lc_rs::signature::RsaKeyPair;
use kbuild_images::secure_boot;
use kbuild_store::Graph;

use super::build::disk_file;
use super::{BuiltImage, build};
use crate::cache::Want;
use crate::cli::context::key_from;
use crate::cli::project::Project;
use crate::cli::{Context, Exit};
use crate::secure_boot::{Certificate, Key, parse_key};

pub const KEY_VARIABLE: &str = "KBUILD_SECURE_BOOT_KEY_FILE";

/// Read on first use and never again, since it may come from a pipe.
static PAIR: OnceLock<Result<Option<RsaKeyPair>, String>> = OnceLock::new();

/// Signs the images that have `secure_boot`.
pub struct Signing<'a> {
    context: &'a Context,
    project: &'a Project,
    graph: &'a Graph,
}

impl<'a> Signing<'a> {
    pub fn new(context: &'a Context, project: &'a Project, graph: &'a Graph) -> Self {
        Self {
            context,
            project,
            graph,
        }
    }

    /// For `--sign`, before any work: some of `names` have a certificate, and the key fits each.
    pub fn require(&self, names: &[&str]) -> Result<()> {
        if names.iter().all(|name| self.certificate(name).is_none()) {
            let name = names.first().unwrap_or(&"NAME");
            bail!(Exit::WrongCall(format!(
                "there is nothing to sign; add `secure_boot.certificate = \"db.crt\"` under [images.{name}]"
            )));
        }
        names.iter().try_for_each(|name| self.key(name).map(drop))
    }

    /// As [`build`], but those with `secure_boot` come signed.
    pub fn build(&self, names: &[&str], want: Want) -> Result<Vec<BuiltImage>> {
        let (context, project, graph) = (self.context, self.project, self.graph);
        let one = |name: &str| {
            let Some(key) = self.key(name)? else {
                return build(context, project, graph, &[name], want);
            };
            let mut built = build(context, project, graph, &[name], Want::Objects)?;
            for image in &mut built {
                let signed = secure_boot::sign(graph, &image.disk, &key);
                let signed = signed.with_context(|| format!("cannot sign image/{name}"))?;
                image.unsigned_id = Some(image.id);
                (image.id, image.cached) = (signed.value.id, signed.cached);
                image.disk = signed.value;
                if want == Want::File {
                    image.path = Some(disk_file(graph, name, &image.disk)?);
                }
            }
            Ok(built)
        };
        let mut all = Vec::new();
        let known = project.cluster.images.keys().map(|name| name.as_str());
        for name in known.filter(|name| names.contains(name)) {
            all.extend(graph.repairing(|| one(name))?);
        }
        Ok(all)
    }

    /// The certificate of the image `name`, as firmware takes it.
    pub fn der(&self, name: &str) -> Option<Arc<[u8]>> {
        self.certificate(name).map(|it| it.der().clone())
    }

    fn certificate(&self, name: &str) -> Option<&'a Certificate> {
        self.project.cluster.images.get(name)?.secure_boot.as_ref()
    }

    pub fn key(&self, name: &str) -> Result<Option<Key<'static>>> {
        let Some(certificate) = self.certificate(name) else {
            return Ok(None);
        };
        let what = format!("the key of images.{name}.secure_boot.certificate");
        let read = || key_from(KEY_VARIABLE, &what, parse_key).map_err(|it| format!("{it:#}"));
        let pair = PAIR.get_or_init(read).as_ref();
        let Some(pair) = pair.map_err(|message| anyhow!("{message}"))? else {
            bail!("image/{name} is to be signed; set {KEY_VARIABLE} to the file with {what}");
        };
        let key = Key::new(pair, certificate);
        key.map(Some)
            .with_context(|| format!("{KEY_VARIABLE} must name {what}"))
    }
}
