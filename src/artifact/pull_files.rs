//! What user data gives a node that pulls: where the store is, whom to trust, and its pool's key or
//! the way to it.
//!
//! The artifact names each secret and its version in place of the value, so its ID needs no key
//! and still changes exactly when the real bytes do.

use anyhow::{Context, Result, bail};
use kbuild_agent::cloud::{KeySource, SecretStore};
use kbuild_agent::pull::{POOL_KEY_PATH, SETTINGS_PATH, STORE_ENVIRONMENT_PATH, Settings};

use super::user_data::File;
use crate::cluster::{Cluster, Pool};
use crate::pull::key_way::KeyWay;
use crate::pull::{keys, settings};
use crate::secrets::{Editor, Name, Secrets};

/// A trial's store takes any. With none, a node would look for a cloud's metadata service.
const TRIAL_CREDENTIALS: &str = "AWS_ACCESS_KEY_ID=trial\nAWS_SECRET_ACCESS_KEY=trial\n";

const UNISSUED: &str =
    "the keys of pull mode are not issued yet; `kbuild build cloud-init/` does that";

/// What is allowed for the text of a key, and for the store's credentials, before they are there.
const KEY_BYTES: usize = 96;
const CREDENTIALS_BYTES: usize = 512;

#[derive(Clone, Copy)]
pub enum Values<'a> {
    Named(&'a Secrets),
    Revealed(&'a Editor<'a>),
}

pub(super) fn of(cluster: &Cluster, pool: &Pool, values: Values) -> Result<Vec<File>> {
    let Some(pull) = cluster.pull.as_ref().filter(|_| pool.pulling.is_some()) else {
        return Ok(Vec::new());
    };
    let secrets = match values {
        Values::Named(secrets) => secrets,
        Values::Revealed(editor) => editor.secrets(),
    };
    let root = keys::root(secrets)?.context(UNISSUED)?;
    let source = |store| {
        let public = keys::status_key(secrets, &pool.name)?.context(UNISSUED)?;
        anyhow::Ok(KeySource { public, store })
    };
    let settings = Settings {
        pool_key: key_store(cluster, pool).map(source).transpose()?,
        ..settings(pull, root)
    };
    let text = |name: &Name| match (values, secrets.get(name)) {
        (Values::Named(_), entry) => {
            let version = entry.map_or("not set", |entry| entry.current().version.as_str());
            Ok(format!("(secret {name}, version {version})\n"))
        }
        (Values::Revealed(editor), _) => match name.for_user() {
            Some(short) => credentials(editor, name, short),
            None => Ok(keys::pool_key(editor, &pool.name)?.to_text()),
        },
    };
    let file = |(path, mode)| {
        let text = match (path, credentials_of(cluster, pool)) {
            (POOL_KEY_PATH, _) => text(&keys::pool_key_name(&pool.name))?,
            (STORE_ENVIRONMENT_PATH, Some(name)) => text(&name)?,
            (STORE_ENVIRONMENT_PATH, None) => TRIAL_CREDENTIALS.into(),
            _ => settings.to_text()?,
        };
        Ok(File { path, mode, text })
    };
    paths(cluster, pool).into_iter().map(file).collect()
}

/// Files as large as those of [`of`] are expected to be.
pub(super) fn stand_ins(cluster: &Cluster, pool: &Pool) -> Vec<File> {
    let Some(pull) = cluster.pull.as_ref().filter(|_| pool.pulling.is_some()) else {
        return Vec::new();
    };
    let source = key_store(cluster, pool)
        .map(|store| serde_json::json!(store).to_string() + &"x".repeat(KEY_BYTES));
    let settings = serde_json::json!(pull).to_string() + &source.unwrap_or_default();
    let file = |(path, mode)| {
        let text = match path {
            POOL_KEY_PATH => "x".repeat(KEY_BYTES),
            STORE_ENVIRONMENT_PATH => "x".repeat(CREDENTIALS_BYTES),
            // It has the same keys as the settings, but for the root key and the version.
            _ => settings.clone() + &"x".repeat(2 * KEY_BYTES),
        };
        File { path, mode, text }
    };
    paths(cluster, pool).into_iter().map(file).collect()
}

/// The files of a pool that pulls, with their modes.
pub fn paths(cluster: &Cluster, pool: &Pool) -> Vec<(&'static str, u32)> {
    let is_trial = (cluster.pull.as_ref()).is_some_and(|pull| pull.trial_folder.is_some());
    let (way, mut all) = (KeyWay::of(cluster, pool), Vec::new());
    if matches!(way, KeyWay::UserData) {
        all.push((POOL_KEY_PATH, 0o600));
    }
    if !matches!(way, KeyWay::Stored(_)) && (is_trial || credentials_of(cluster, pool).is_some()) {
        all.push((STORE_ENVIRONMENT_PATH, 0o600));
    }
    // Last, because the agent starts when this one appears.
    all.push((SETTINGS_PATH, 0o644));
    all
}

pub(super) fn writes(cluster: &Cluster, pool: &Pool, path: &str) -> bool {
    pool.pulling.is_some() && paths(cluster, pool).iter().any(|(its, _)| *its == path)
}

/// Whether the pool's user data does.
pub fn holds_secret(cluster: &Cluster, pool: &Pool) -> bool {
    writes(cluster, pool, POOL_KEY_PATH) || writes(cluster, pool, STORE_ENVIRONMENT_PATH)
}

/// What a cloud's secret store keeps in place of those files.
pub fn stored_secret(pool: &Pool, editor: &Editor) -> Result<String> {
    let mut text = keys::pool_key(editor, &pool.name)?.to_text();
    if let Some(short) = (pool.pulling.as_ref()).and_then(|it| it.store_credentials.as_ref()) {
        text += &credentials(editor, &Name::of_user(short), short)?;
    }
    Ok(text)
}

/// There where user data leaves the key out.
fn key_store(cluster: &Cluster, pool: &Pool) -> Option<Option<SecretStore>> {
    match KeyWay::of(cluster, pool) {
        KeyWay::UserData => None,
        KeyWay::Stored(store) => Some(Some(store)),
        KeyWay::Brought => Some(None),
    }
}

pub(super) fn credentials_of(cluster: &Cluster, pool: &Pool) -> Option<Name> {
    let name = pool.pulling.as_ref()?.store_credentials.as_ref()?;
    (cluster.pull.as_ref()?.trial_folder.is_none()).then(|| Name::of_user(name))
}

/// From the usual forms of an `.env` file to the bare lines that the agent reads.
/// No message repeats the value.
fn credentials(editor: &Editor, name: &Name, short: &str) -> Result<String> {
    let remedy = format!("give `kbuild secret set {short}` lines such as AWS_ACCESS_KEY_ID=…");
    if editor.secrets().get(name).is_none() {
        bail!("the secret {short} is not set; {remedy}");
    }
    let value = editor.reveal(name)?;
    let Ok(text) = str::from_utf8(value.expose()) else {
        bail!("the secret {short} is not text; {remedy}");
    };
    let mut lines = String::new();
    let all = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    for (line, number) in all.zip(1..) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let is_name = |key: &str| {
            !key.is_empty() && key.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
        };
        let pair = line.strip_prefix("export ").unwrap_or(line).split_once('=');
        let Some((key, value)) = pair.filter(|(key, _)| is_name(key.trim())) else {
            bail!("line {number} of the secret {short} is not KEY=VALUE; {remedy}");
        };
        let value = value.trim();
        let unquoted = |mark| value.strip_prefix(mark)?.strip_suffix(mark);
        let value = unquoted('"').or(unquoted('\'')).unwrap_or(value);
        lines.extend([key.trim(), "=", value, "\n"]);
    }
    Ok(lines)
}
