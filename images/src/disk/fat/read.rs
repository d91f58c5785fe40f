//! Reads back a volume that [`super::volume`] made. It is no reader of FAT at large.

use anyhow::{Result, ensure};
use kbuild_store::{Pieces, Store};

use super::{CLUSTER, DATA_AT, DIRECTORY, Entry, LONG_NAME, ROOT_CLUSTER};
use crate::disk::{bytes_of, slice};

const SERIAL_AT: u64 = 67;
/// kbuild makes five.
const MAX_DIRECTORIES: usize = 64;

pub fn serial(store: &Store, volume: &Pieces) -> Result<u32> {
    let bytes = bytes_of(store, &slice(volume, SERIAL_AT..SERIAL_AT + 4))?;
    Ok(u32::from_le_bytes(bytes[..].try_into()?))
}

pub fn root(store: &Store, volume: &Pieces) -> Result<Vec<Entry>> {
    directory(store, volume, ROOT_CLUSTER, &mut Vec::new())
}

fn directory(store: &Store, volume: &Pieces, own: u32, seen: &mut Vec<u32>) -> Result<Vec<Entry>> {
    let at = |cluster: u32, size: u64| {
        let start = DATA_AT + u64::from(cluster.saturating_sub(ROOT_CLUSTER)) * CLUSTER;
        slice(volume, start..start + size)
    };
    let (mut entries, mut units) = (Vec::new(), Vec::new());
    for record in bytes_of(store, &at(own, CLUSTER))?.as_chunks::<32>().0 {
        let half = |at: usize| u16::from_le_bytes([record[at], record[at + 1]]);
        let whole = |high, low| u32::from(half(high)) << 16 | u32::from(half(low));
        if record[11] == LONG_NAME {
            let places = [1..11, 14..26, 28..32].into_iter();
            units.splice(..0, places.flat_map(|part| part.step_by(2)).map(half));
            continue;
        }
        // The label, `.`, `..` and free records have no long name.
        let name = Vec::from_iter(units.drain(..).take_while(|&unit| unit != 0));
        let (name, cluster) = (String::from_utf16(&name)?, whole(20, 26));
        if name.is_empty() {
            continue;
        }
        entries.push(if record[11] == DIRECTORY {
            ensure!(
                cluster > own && !seen.contains(&cluster) && seen.len() < MAX_DIRECTORIES,
                "the ESP's directory {name} is damaged"
            );
            seen.push(cluster);
            Entry::Directory(name, directory(store, volume, cluster, seen)?)
        } else {
            Entry::File(name, at(cluster, whole(30, 28).into()))
        });
    }
    Ok(entries)
}
