//! How the cache's own documents are written: JSON with a version, in a zstd frame with a checksum.

use std::io::{Read, Write};

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
/// Of a document, packed or not.
pub const LIMIT: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{0} is damaged")]
pub struct Damaged(pub String);

#[derive(Serialize, Deserialize)]
struct Document<T> {
    format: u32,
    body: T,
}

pub fn encode(body: &impl Serialize) -> Result<Vec<u8>> {
    let format = FORMAT;
    let mut encoder = zstd::Encoder::new(Vec::new(), 3)?;
    encoder.include_checksum(true)?;
    let json = serde_json::to_vec(&Document { format, body })?;
    ensure!(
        (json.len() as u64) < LIMIT,
        "an index or result would be over the limit of 256 MiB; run `kbuild cache gc`"
    );
    encoder.write_all(&json)?;
    Ok(encoder.finish()?)
}

/// Fails with [`Damaged`], unless a newer kbuild wrote it.
pub fn decode<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T> {
    let damaged = || Damaged(key.to_owned());
    let mut json = Vec::new();
    let unpacked = zstd::Decoder::new(bytes)?
        .take(LIMIT)
        .read_to_end(&mut json);
    if unpacked.map_err(|_| damaged())? as u64 == LIMIT {
        let what = format!("{key}, which unpacks to over the limit of 256 MiB,");
        return Err(Damaged(what).into());
    }
    if let Ok(Document {
        format: FORMAT,
        body,
    }) = serde_json::from_slice(&json)
    {
        return Ok(body);
    }
    let Document::<serde::de::IgnoredAny> { format, .. } =
        serde_json::from_slice(&json).map_err(|_| damaged())?;
    ensure!(
        format <= FORMAT,
        "{key} has format {format}, which this kbuild does not know; upgrade kbuild"
    );
    Err(damaged().into())
}

/// `None` in place of damage.
pub fn unless_damaged<T>(read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if error.is::<Damaged>() => Ok(None),
        read => read.map(Some),
    }
}
