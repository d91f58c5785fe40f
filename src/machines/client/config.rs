//! Reads and merges kubeconfigs by kubectl's rules.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::Value;

use super::plugin::Plugin;
use crate::cluster::Invalid;
use crate::document;

const SIZE_LIMIT: u64 = 16 << 20;
pub const TEXT_FOR_NAME: &str =
    "a kubeconfig's text was given in place of its file's name; write it to a file";

/// One context, with the file that each part came from.
pub struct Chosen {
    pub name: String,
    pub file: PathBuf,
    pub cluster: Found<Cluster>,
    pub user: Found<User>,
}

#[derive(Default)]
pub struct Found<T> {
    pub file: PathBuf,
    pub value: T,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Cluster {
    pub server: Option<String>,
    pub certificate_authority: Option<String>,
    pub certificate_authority_data: Option<String>,
    pub insecure_skip_tls_verify: Option<bool>,
    pub tls_server_name: Option<String>,
    pub proxy_url: Option<String>,
    pub extensions: Option<Vec<Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct User {
    pub client_certificate: Option<String>,
    pub client_certificate_data: Option<String>,
    pub client_key: Option<String>,
    pub client_key_data: Option<String>,
    pub token: Option<String>,
    #[serde(rename = "tokenFile")]
    pub token_file: Option<String>,
    pub username: Option<String>,
    pub password: Option<String>,
    pub exec: Option<Plugin>,
    pub auth_provider: Option<Value>,
    #[serde(rename = "as")]
    pub as_user: Option<String>,
    pub as_uid: Option<String>,
    pub as_groups: Option<Vec<String>>,
    pub as_user_extra: Option<BTreeMap<String, Vec<String>>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Context {
    cluster: Option<String>,
    user: Option<String>,
}

#[derive(Deserialize)]
struct Named<T> {
    name: String,
    #[serde(alias = "cluster", alias = "user", alias = "context")]
    value: Option<T>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Document {
    current_context: Option<String>,
    clusters: Option<Vec<Named<Cluster>>>,
    users: Option<Vec<Named<User>>>,
    contexts: Option<Vec<Named<Context>>>,
}

/// kubectl takes an empty text for none.
pub fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

/// The first cluster and user of a `document` that is in no file.
pub fn only(document: &Value) -> Result<Chosen> {
    let file = PathBuf::from("kbuild's own kubeconfig");
    Ok(Chosen {
        name: document["current-context"]
            .as_str()
            .unwrap_or_default()
            .into(),
        cluster: Found {
            file: file.clone(),
            value: Cluster::deserialize(&document["clusters"][0]["cluster"])?,
        },
        user: Found {
            file: file.clone(),
            value: User::deserialize(&document["users"][0]["user"])?,
        },
        file,
    })
}

/// Of several `files`, those that are missing are passed over, and the first to say a thing wins.
pub fn choose(files: &[PathBuf], context: Option<&str>) -> Result<Chosen> {
    let (mut clusters, mut users, mut contexts) = Default::default();
    let (mut current, mut has_read) = (None, false);
    for file in files {
        let Some(document) = parse(file)? else {
            continue;
        };
        has_read = true;
        current = current.or(given(&document.current_context).map(str::to_owned));
        merge(&mut clusters, document.clusters, file);
        merge(&mut users, document.users, file);
        merge(&mut contexts, document.contexts, file);
    }
    let places = Vec::from_iter(files.iter().map(|file| file.display().to_string())).join(" or ");
    ensure!(
        has_read,
        "there is no kubeconfig at {places}; name one with --kubeconfig or KUBECONFIG"
    );
    let name = context.map(str::to_owned).or(current);
    let name =
        name.with_context(|| format!("{places} has no current context; name one with --context"))?;
    let Some(Found { file, value }) = contexts.remove(&name) else {
        let known = Vec::from_iter(contexts.keys().map(String::as_str));
        let what = format!("a context in {places}");
        bail!("{}", Invalid::unknown(&name, &what, &known));
    };
    let lacks = |part: &str, wanted: &str| {
        anyhow!("context {name} names the {part} {wanted:?}, which {places} lacks; add it")
    };
    let cluster = given(&value.cluster).unwrap_or_default();
    let cluster = (clusters.remove(cluster)).ok_or_else(|| lacks("cluster", cluster))?;
    let user = match given(&value.user) {
        Some(user) => users.remove(user).ok_or_else(|| lacks("user", user))?,
        None => Found::default(),
    };
    Ok(Chosen {
        name,
        file,
        cluster,
        user,
    })
}

fn merge<T: Default>(
    all: &mut BTreeMap<String, Found<T>>,
    more: Option<Vec<Named<T>>>,
    file: &Path,
) {
    for Named { name, value } in more.into_iter().flatten() {
        let (file, value) = (file.to_owned(), value.unwrap_or_default());
        all.entry(name).or_insert(Found { file, value });
    }
}

fn parse(file: &Path) -> Result<Option<Document>> {
    let name = file.display().to_string();
    ensure!(!name.contains('\n'), TEXT_FOR_NAME);
    let bytes = match document::read(file, SIZE_LIMIT) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.with_context(|| format!("cannot read the kubeconfig {name}"))?,
    };
    let text = str::from_utf8(&bytes);
    let text = text.map_err(|_| anyhow!("{name} is not UTF-8 text; save it as that"))?;
    let documents = serde_saphyr::from_multiple::<Document>(text.trim_start_matches('\u{feff}'));
    // The parser's own message quotes the file.
    let documents = documents.map_err(|error| {
        let line = error.location().map_or(1, |it| it.line());
        let remedy = document::remedy(text, &error.to_string()).unwrap_or("check that line");
        anyhow!("{name}:{line}: this is not YAML in the form of a kubeconfig; {remedy}")
    })?;
    Ok(Some(documents.into_iter().next().unwrap_or_default()))
}

impl<T> Found<T> {
    /// A relative path starts from the kubeconfig that holds it.
    pub fn path(&self, written: &str) -> PathBuf {
        self.file.parent().unwrap_or(Path::new("")).join(written)
    }

    /// What `KEY-data` holds, or else the file that `KEY` names.
    pub fn bytes(
        &self,
        key: &str,
        data: &Option<String>,
        path: &Option<String>,
    ) -> Result<Option<Vec<u8>>> {
        let file = self.file.display();
        if let Some(data) = given(data) {
            let decoded = BASE64_STANDARD.decode(String::from_iter(data.split_whitespace()));
            let decoded = decoded.map_err(|_| anyhow!("{file}: `{key}-data` is not base64"));
            return decoded.map(Some);
        }
        // The path is not shown, since a key is sometimes written in its place.
        let bytes = given(path)
            .map(|path| document::read(&self.path(path), SIZE_LIMIT))
            .transpose();
        bytes.with_context(|| format!("{file}: cannot read the file that `{key}` names"))
    }
}
