//! Secret values on a node: kept beside the configs, spliced into files, and masked in reports.

use std::collections::BTreeMap;
use std::sync::Arc;

use kbuild_store::Digest;

use crate::config::{SecretRef, Splice};

const MAX_PROBLEM_CHARS: usize = 4000;

pub type Secrets = BTreeMap<SecretRef, Vec<u8>>;

/// The node lacks these values, and nothing was done.
#[derive(Debug)]
pub struct SecretsNeeded(pub Vec<SecretRef>);

impl std::error::Error for SecretsNeeded {}

impl std::fmt::Display for SecretsNeeded {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let names: Vec<_> = self.0.iter().map(|secret| secret.name.as_str()).collect();
        let names = names.join(", ");
        write!(
            f,
            "this host lacks the secrets {names}; `kbuild reapply` brings them"
        )
    }
}

/// The name of the object that holds the value.
pub fn object(secret: &SecretRef) -> Digest {
    Digest::of(format!("secret {:?} {:?}", secret.name, secret.version).as_bytes())
}

/// `None` if a value is lacking.
pub fn splice(literal: &Arc<[u8]>, splices: &[Splice], values: &Secrets) -> Option<Arc<[u8]>> {
    if splices.is_empty() {
        return Some(literal.clone());
    }
    let (mut bytes, mut from) = (Vec::new(), 0);
    for Splice { at, secret } in splices {
        let to = usize::try_from(*at).ok()?;
        bytes.extend(literal.get(from..to)?);
        bytes.extend(values.get(secret)?);
        from = to;
    }
    bytes.extend(literal.get(from..)?);
    Some(bytes.into())
}

/// Makes what a program printed fit to pass on. Logs split values, so each line of one is masked.
pub fn mask(text: &str, values: &[Vec<u8>]) -> String {
    let values: Vec<_> = values.iter().map(|v| String::from_utf8_lossy(v)).collect();
    let mut pieces: Vec<_> = values
        .iter()
        .flat_map(|v| v.lines())
        .map(str::trim)
        .collect();
    // A lone bracket from a value of several lines gives nothing away.
    pieces.retain(|piece| piece.contains(char::is_alphanumeric) || piece.len() > 3);
    pieces.sort_by_key(|piece| std::cmp::Reverse(piece.len()));
    let masked = (pieces.iter()).fold(text.to_owned(), |text, piece| text.replace(piece, "***"));
    masked.chars().take(MAX_PROBLEM_CHARS).collect()
}
