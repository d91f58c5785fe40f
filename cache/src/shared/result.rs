//! Steps' results, and whose signature makes one count.

use anyhow::{Context, Result};
use kbuild_store::{Blob, Digest, Notary, Record, Store};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::SystemTime;

use super::{Damaged, Shared, stored};
use crate::keys::{PublicKey, Signature, SigningKey};

const PURPOSE: &str = "step";

/// The keys whose results this run takes, and the one that it signs with.
#[derive(Default)]
pub struct Trust {
    keys: std::sync::RwLock<Vec<PublicKey>>,
    own: Option<SigningKey>,
}

impl Trust {
    pub fn new(own: Option<SigningKey>) -> Self {
        let keys = Vec::from_iter(own.as_ref().map(SigningKey::public)).into();
        Self { keys, own }
    }

    pub fn own(&self) -> Option<PublicKey> {
        self.own.as_ref().map(SigningKey::public)
    }

    pub fn extend(&self, keys: impl Iterator<Item = PublicKey>) {
        self.keys.write().expect("nothing panics here").extend(keys);
    }
}

impl Notary for Trust {
    fn sign(&self, statement: &[u8]) -> String {
        let signature = self.own.as_ref().map(|key| key.sign(PURPOSE, statement));
        signature.map(String::from).unwrap_or_default()
    }

    fn accepts(&self, statement: &[u8], signature: &str) -> bool {
        let keys = self.keys.read().expect("nothing panics here");
        (signature.parse::<Signature>()).is_ok_and(|found| found.is_by(&keys, PURPOSE, statement))
    }
}

/// What `results/KEY` holds. The signatures cover the key, the record and so the value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signed {
    pub(super) record: Record,
    pub(super) signatures: Vec<String>,
    value: String,
    /// What pins may call it, besides its key.
    pub(super) names: Vec<String>,
    /// The inputs that stay as long as it does.
    pub(super) inputs: Vec<String>,
    /// A hash of each part of what it was made from, to explain a miss by.
    pub parts: BTreeMap<String, String>,
}

impl Signed {
    pub fn new(
        store: &Store,
        mut record: Record,
        names: Vec<String>,
        inputs: Vec<String>,
        parts: BTreeMap<String, String>,
    ) -> Result<Self> {
        Ok(Self {
            signatures: vec![record.signature.take().context("it is not signed")?],
            value: String::from_utf8(store.read(record.value)?)?,
            record,
            names,
            inputs,
            parts,
        })
    }

    /// Who it claims to be from.
    pub fn signers(&self) -> Vec<PublicKey> {
        let signatures = self.signatures.iter();
        (signatures.filter_map(|text| Some(text.parse::<Signature>().ok()?.signer()))).collect()
    }

    /// Its record, if a trusted key has signed it as the result of the step `key`.
    pub fn vouched(&self, key: Digest, trust: &Trust) -> Option<Record> {
        let statement = self.record.statement(key);
        let mut signatures = self.signatures.iter();
        let signature = signatures.find(|text| trust.accepts(&statement, text))?;
        Some(Record {
            signature: Some(signature.clone()),
            ..self.record.clone()
        })
    }

    /// Puts the value and a [`Self::vouched`] record in the store, without the objects.
    pub fn install(&self, store: &Store, key: Digest, record: &Record) -> Result<()> {
        store.put(self.value.as_bytes())?;
        Ok(store.put_record(key, record)?)
    }
}

impl Shared<'_> {
    /// With the time of its last push. Fails with [`Damaged`] if it cannot be read.
    pub fn result(&self, key: Digest) -> Result<Option<(Signed, SystemTime)>> {
        let key = format!("results/{key}");
        let Some(found) = self.bucket.get(&key, stored::LIMIT)? else {
            return Ok(None);
        };
        let signed: Signed = stored::decode(&key, &found.bytes)?;
        if Blob::of(signed.value.as_bytes()) != signed.record.value {
            return Err(Damaged(key).into());
        }
        Ok(Some((signed, found.modified)))
    }

    pub fn result_keys(&self) -> Result<Vec<Digest>> {
        let listed = self.listed("results")?.into_iter();
        Ok(listed.map(|(key, _)| key).collect())
    }
}
