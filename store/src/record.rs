//! What is kept of a step that has run, here and in a shared cache.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Blob, Digest};

/// What `steps/KEY` holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub kind: String,
    /// The output, as JSON.
    pub value: Blob,
    pub objects: BTreeSet<Blob>,
    /// Over [`Self::statement`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signature: Option<String>,
}

impl Record {
    /// The claim that the step `key` has this result.
    pub fn statement(&self, key: Digest) -> Vec<u8> {
        let claim = (key, &self.kind, self.value, &self.objects);
        serde_json::to_vec(&claim).expect("a record is plain data")
    }

    /// The value and all its objects.
    pub fn blobs(&self) -> impl Iterator<Item = Blob> + '_ {
        std::iter::once(self.value).chain(self.objects.iter().copied())
    }
}

/// Signs the steps that a run carries out. Such a run goes by no record that it cannot vouch for,
/// so whoever could write to its store beforehand cannot get a result signed.
pub trait Notary: Send + Sync {
    fn sign(&self, statement: &[u8]) -> String;
    fn accepts(&self, statement: &[u8], signature: &str) -> bool;
}
