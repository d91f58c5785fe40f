//! The keys of pull mode, which [`crate::pki`] issues along with the certificates.
//!
//! ```text
//! name             value                      public half
//! pull/root        an Ed25519 key             its public key
//! pull/deploy      an Ed25519 key             the root key's voucher for it
//! pull/pool/POOL   the pool key               the key that checks its nodes' status
//! join-token/POOL  a bootstrap token's secret
//! ```
//!
//! Reading a public half takes no age key, and gives `None` for what is not issued yet.

use anyhow::{Context, Result, ensure};
use kbuild_agent::pull::{PoolKey, Voucher};
use kbuild_cache::keys::{PublicKey, SigningKey};

use crate::cluster::Pool;
use crate::secrets::{Editor, Name, NewSecret, Secret, Secrets, random};

pub fn root_name() -> Name {
    Name::of_parts(&["pull", "root"])
}

pub fn deploy_name() -> Name {
    Name::of_parts(&["pull", "deploy"])
}

pub fn pool_key_name(pool: &str) -> Name {
    Name::of_parts(&["pull", "pool", pool])
}

pub fn join_token(pool: &Pool) -> Name {
    Name::of_parts(&["join-token", &pool.name])
}

pub fn root(secrets: &Secrets) -> Result<Option<PublicKey>> {
    public(secrets, &root_name(), str::parse)
}

pub fn voucher(secrets: &Secrets) -> Result<Option<Voucher>> {
    public(secrets, &deploy_name(), |text| {
        Ok(serde_json::from_str(text)?)
    })
}

pub fn status_key(secrets: &Secrets, pool: &str) -> Result<Option<PublicKey>> {
    public(secrets, &pool_key_name(pool), str::parse)
}

pub fn deploy_key(editor: &Editor) -> Result<SigningKey> {
    value(editor, &deploy_name(), SigningKey::from_pem)
}

pub fn pool_key(editor: &Editor, pool: &str) -> Result<PoolKey> {
    value(editor, &pool_key_name(pool), PoolKey::parse)
}

fn public<T>(
    secrets: &Secrets,
    name: &Name,
    parse: impl FnOnce(&str) -> Result<T>,
) -> Result<Option<T>> {
    let entry = secrets.get(name).filter(|entry| !entry.is_placeholder());
    let parsed = entry.map(|entry| parse(entry.current().public.trim()));
    parsed.transpose().with_context(|| damaged(secrets, name))
}

fn value<T>(editor: &Editor, name: &Name, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    parse(&String::from_utf8_lossy(editor.reveal(name)?.expose()))
        .with_context(|| damaged(editor.secrets(), name))
}

fn damaged(secrets: &Secrets, name: &Name) -> String {
    let path = secrets.path(name);
    let path = path.display();
    format!("{path} is damaged; restore it from version control or a backup")
}

pub(crate) fn new_root() -> Result<NewSecret> {
    let key = SigningKey::generate()?;
    Ok(new(&root_name(), key.public(), key.to_pem()?))
}

/// Its voucher's generation is `now`, in milliseconds, so it revokes keys whose files are gone.
pub(crate) fn new_deploy_key(
    secrets: &Secrets,
    root_value: &Secret,
    cluster: &str,
    now: u64,
) -> Result<NewSecret> {
    let root_key = SigningKey::from_pem(&String::from_utf8_lossy(root_value.expose()))?;
    ensure!(
        root(secrets)? == Some(root_key.public()),
        damaged(secrets, &root_name())
    );
    let key = SigningKey::generate()?;
    let voucher = Voucher::issue(&root_key, cluster, key.public(), now);
    let voucher = serde_json::to_string(&voucher)?;
    Ok(new(&deploy_name(), voucher, key.to_pem()?))
}

pub(crate) fn new_pool_key(name: &Name) -> Result<NewSecret> {
    let key = PoolKey::generate()?;
    Ok(new(name, key.status_key()?.public(), key.to_text()))
}

/// Kubernetes wants exactly 16 of these characters.
pub(crate) fn new_join_token(name: &Name) -> Result<NewSecret> {
    const LETTERS: &[u8; 36] = b"0123456789abcdefghijklmnopqrstuvwxyz";
    let number = u128::from_le_bytes(random()?);
    let digits = std::iter::successors(Some(number), |rest| Some(rest / 36)).take(16);
    Ok(NewSecret {
        name: name.clone(),
        public: String::new(),
        value: Secret::new(Vec::from_iter(
            digits.map(|rest| LETTERS[(rest % 36) as usize]),
        )),
    })
}

fn new(name: &Name, public: impl std::fmt::Display, value: String) -> NewSecret {
    NewSecret {
        name: name.clone(),
        public: format!("{public}\n"),
        value: Secret::new(value),
    }
}
