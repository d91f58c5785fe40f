//! The values in the Secrets that go to a controller of machines.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kbuild_store::Progress;
use time::OffsetDateTime;

use super::{Catalogue, Values, pull_files};
use crate::cluster::{Body, Format};
use crate::render::objects::Hidden;
use crate::secrets::{Access, Editor, Secret};

impl Catalogue<'_> {
    /// One value for each of `hidden`.
    pub fn reveal_hidden(
        &self,
        hidden: &[&Hidden],
        access: Access,
        now: OffsetDateTime,
        progress: &dyn Progress,
    ) -> Result<Vec<Secret>> {
        if hidden.iter().any(|it| is_issued(it)) {
            let all = BTreeSet::from_iter(self.certificates.iter().map(|it| &it.name));
            self.issued(&all, access, now, progress)?;
        }
        let editor = Editor::open(access, progress)?;
        hidden
            .iter()
            .map(|it| self.value(it, &editor, progress))
            .collect()
    }

    fn value(&self, hidden: &Hidden, editor: &Editor, progress: &dyn Progress) -> Result<Secret> {
        let cluster = self.cluster;
        let files = |pool| pull_files::of(cluster, &cluster.pools[pool], Values::Revealed(editor));
        Ok(match hidden {
            Hidden::CloudInit(pool) => {
                let pool = &cluster.pools[pool];
                Secret::new(self.revealed(pool, Format::CloudInit, editor, progress)?)
            }
            Hidden::PullFile(pool, path) => {
                let file = files(pool)?.into_iter().find(|file| file.path == *path);
                Secret::new(
                    file.with_context(|| format!("pool {pool} has no {path}"))?
                        .text,
                )
            }
            Hidden::File(body) => spliced(body, editor)?,
            Hidden::Base64(inner) => {
                Secret::new(in_base64(self.value(inner, editor, progress)?.expose()))
            }
            Hidden::Certificate(name) => Secret::new(editor.secrets().require(name)?.bundle()),
            Hidden::PrivateKey(name) => editor.reveal(name)?,
        })
    }
}

fn is_issued(hidden: &Hidden) -> bool {
    match hidden {
        Hidden::File(_) => false,
        Hidden::Base64(inner) => is_issued(inner),
        _ => true,
    }
}

/// In lines, because Cluster API's Docker provider reads no long one.
pub fn in_base64(bytes: &[u8]) -> String {
    let lines = bytes.chunks(57).map(|part| BASE64_STANDARD.encode(part));
    lines.map(|line| line + "\n").collect()
}

fn spliced(body: &Body, editor: &Editor) -> Result<Secret> {
    let (mut bytes, mut done) = (Vec::new(), 0);
    for (offset, name) in &body.secrets {
        let short = name.for_user().unwrap_or(name.as_str());
        ensure!(
            editor.secrets().get(name).is_some(),
            "the secret {short} is not set; run `kbuild secret set {short}`"
        );
        bytes.extend(&body.bytes[done..*offset]);
        bytes.extend(editor.reveal(name)?.expose());
        done = *offset;
    }
    bytes.extend(&body.bytes[done..]);
    Ok(Secret::new(bytes))
}
