//! Collecting and checking the local store.

use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use kbuild_cache::shared::Verified;
use kbuild_images::image::{IMAGE, Image, file_name};
use kbuild_store::{Error, Graph, Keep, Store, Unit};
use rayon::prelude::*;

use crate::export::Exported;
use crate::lock::Input;

/// What the store must keep for these pins.
pub fn kept_for(store: &Store, pinned: &BTreeSet<String>) -> Result<Keep> {
    let mut keep = Keep::default();
    for input in pinned.iter().filter_map(|name| name.parse().ok()) {
        match input {
            Input::Download(checksum) => keep.steps.insert(checksum.key()?),
            Input::Agent(blob) => keep.objects.insert(blob.digest),
        };
    }
    for (key, image) in store.outputs::<Image>(IMAGE)? {
        if pinned.contains(&key.to_string()) || pinned.contains(&image.root_hash) {
            keep.steps.insert(key);
            keep.files.extend(store.file_names(&image.id.to_string())?);
        }
    }
    let exports = Exported::all(store)?.filter(|(_, it)| keep.files.contains(&it.name));
    keep.steps.extend(exports.map(|(key, _)| key));
    Ok(keep)
}

/// Reads every object and disk, and removes those that are damaged.
pub fn verify(graph: &Graph) -> Result<Verified> {
    let store = graph.store();
    let objects = store.objects("")?;
    let mut verified = Verified {
        checked: objects.len(),
        checked_bytes: objects.iter().map(|blob| blob.size).sum(),
        ..Verified::default()
    };
    let task = (graph.progress()).task("Reading objects", verified.checked_bytes, Unit::Bytes);
    let damaged = objects.par_iter().filter_map(|blob| {
        let opened = store.open_object(*blob);
        task.advance(blob.size);
        match opened {
            Err(Error::Damaged(digest)) => Some(Ok(format!("objects/{digest}"))),
            other => other.err().map(Err),
        }
    });
    verified.damaged = damaged.collect::<Result<_, _>>()?;
    for (_, image) in store.outputs::<Image>(IMAGE)? {
        let name = file_name(image.id);
        let Some(path) = store.find_file(&name, image.disk.size()) else {
            continue;
        };
        verified.checked += 1;
        if !holds_disk(store, &fs_err::File::open(&path)?.into_file(), &image)? {
            fs_err::remove_file(path)?;
            verified.damaged.push(format!("files/{name}"));
        }
    }
    for (_, exported) in Exported::all(store)? {
        let Some(path) = exported.find(store) else {
            continue;
        };
        verified.checked += 1;
        if !exported.is_sound(&path)? {
            fs_err::remove_file(path)?;
            verified.damaged.push(format!("files/{}", exported.name));
        }
    }
    Ok(verified)
}

/// A disk whose objects are gone cannot be checked, and does not count as sound.
fn holds_disk(store: &Store, file: &std::fs::File, image: &Image) -> Result<bool> {
    let reader = match image.disk.open(store) {
        Err(Error::Damaged(_)) => return Ok(false),
        opened => opened?,
    };
    let (mut wanted, mut found) = (vec![0; 1 << 20], vec![0; 1 << 20]);
    for piece in image.disk.pieces() {
        let end = piece.at + piece.length;
        for at in (piece.at..end).step_by(wanted.len()) {
            let length = wanted.len().min((end - at) as usize);
            reader.read_at(at, &mut wanted[..length])?;
            file.read_exact_at(&mut found[..length], at)?;
            if wanted[..length] != found[..length] {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
