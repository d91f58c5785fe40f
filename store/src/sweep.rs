//! Removes what has gone unused for longest.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::{Blob, Digest, Error, Output, Record, Step, Store};

#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub max_age: Option<Duration>,
    pub max_size: Option<u64>,
}

/// Something that stays or goes as a whole. Candidates may share blobs.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub last_used: SystemTime,
    pub blobs: Vec<Blob>,
    pub is_pinned: bool,
}

impl Limits {
    /// For each candidate, whether it stays: all that are pinned, then the latest that fit.
    pub fn choose(&self, candidates: &[Candidate], now: SystemTime) -> Vec<bool> {
        let mut order: Vec<_> = candidates.iter().enumerate().collect();
        order.sort_by_key(|(_, candidate)| Reverse((candidate.is_pinned, candidate.last_used)));
        let mut stays = vec![false; candidates.len()];
        let (mut kept, mut size) = (HashSet::<&Blob>::new(), 0u64);
        for (position, candidate) in order {
            let added: HashSet<&Blob> = (candidate.blobs.iter())
                .filter(|blob| !kept.contains(blob))
                .collect();
            let grown = (added.iter()).fold(size, |sum, blob| sum.saturating_add(blob.size));
            let age = now.duration_since(candidate.last_used).unwrap_or_default();
            let fits = self.max_age.is_none_or(|max| age < max)
                && self.max_size.is_none_or(|max| grown <= max);
            if candidate.is_pinned || fits {
                stays[position] = true;
                kept.extend(added);
                size = grown;
            }
        }
        stays
    }
}

/// What stays whatever the limits.
#[derive(Clone, Debug, Default)]
pub struct Keep {
    /// With their objects.
    pub steps: BTreeSet<Digest>,
    pub objects: BTreeSet<Digest>,
    /// Whole files, by name.
    pub files: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Swept {
    pub removed: u64,
    pub freed_bytes: u64,
    pub kept_bytes: u64,
}

impl Store {
    /// Every output of `step` that can be read, with its key.
    pub fn outputs<T: Output>(
        &self,
        step: Step,
    ) -> Result<impl Iterator<Item = (Digest, T)>, Error> {
        let read = move |(key, record): (Digest, Record)| {
            let json = (record.kind == step.kind).then(|| self.read(record.value))?;
            Some((key, serde_json::from_slice(&json.ok()?).ok()?))
        };
        Ok(self.records()?.into_iter().filter_map(read))
    }

    /// Every record that can be read, with its step's key.
    pub fn records(&self) -> Result<Vec<(Digest, Record)>, Error> {
        let keys = self.names_in("steps", "")?.into_iter();
        Ok((keys.filter_map(|name| name.parse().ok()))
            .filter_map(|key| Some((key, self.record(key)?)))
            .collect())
    }

    /// Call [`Self::alone`] first: another run may be about to use what this removes.
    pub fn sweep(&self, keep: &Keep, limits: Limits, is_dry_run: bool) -> Result<Swept, Error> {
        let objects: HashSet<Blob> = self.objects("")?.into_iter().collect();
        let (paths, candidates): (Vec<_>, Vec<_>) =
            self.candidates(keep, &objects)?.into_iter().unzip();
        let stays = limits.choose(&candidates, SystemTime::now());
        let kept: HashSet<Blob> = (candidates.iter().zip(&stays))
            .filter(|(_, stays)| **stays)
            .flat_map(|(candidate, _)| candidate.blobs.iter().copied())
            .collect();

        // Records go before their objects, so that a sweep cut short leaves none dangling.
        let entries =
            (paths.into_iter().zip(stays)).filter_map(|(path, stays)| path.filter(|_| !stays));
        let unused = (objects.difference(&kept)).map(|blob| self.object_path(blob.digest));
        let mut swept = Swept {
            kept_bytes: kept.iter().map(|blob| blob.size).sum(),
            ..Swept::default()
        };
        for path in entries.chain(unused) {
            swept.freed_bytes += space_of(&fs::metadata(&path).map_err(Error::at(&path))?);
            swept.removed += 1;
            if !is_dry_run {
                fs::remove_file(&path).map_err(Error::at(&path))?;
            }
        }
        Ok(swept)
    }

    /// Each with the file that goes with it, apart from objects.
    fn candidates(
        &self,
        keep: &Keep,
        objects: &HashSet<Blob>,
    ) -> Result<Vec<(Option<PathBuf>, Candidate)>, Error> {
        let modified = |path: &PathBuf| {
            (fs::metadata(path).and_then(|meta| meta.modified())).map_err(Error::at(path))
        };
        let mut found = Vec::new();
        let mut recorded = HashSet::new();
        for (key, record) in self.records()? {
            let path = self.step_path(key);
            recorded.extend(record.blobs());
            let candidate = Candidate {
                last_used: modified(&path)?,
                blobs: record.blobs().filter(|b| objects.contains(b)).collect(),
                is_pinned: keep.steps.contains(&key),
            };
            found.push((Some(path), candidate));
        }
        for blob in objects {
            let is_pinned = keep.objects.contains(&blob.digest);
            if is_pinned || !recorded.contains(blob) {
                let candidate = Candidate {
                    last_used: modified(&self.object_path(blob.digest))?,
                    blobs: vec![*blob],
                    is_pinned,
                };
                found.push((None, candidate));
            }
        }
        for name in self.file_names("")? {
            let path = self.file_path(&name);
            let meta = fs::metadata(&path).map_err(Error::at(&path))?;
            let stand_in = Blob {
                digest: Digest::of(format!("files/{name}").as_bytes()),
                size: space_of(&meta),
            };
            let candidate = Candidate {
                // The modification time is the file's seal.
                last_used: meta.accessed().map_err(Error::at(&path))?,
                blobs: vec![stand_in],
                is_pinned: keep.files.contains(&name),
            };
            found.push((Some(path), candidate));
        }
        Ok(found)
    }
}

/// Disks are sparse.
fn space_of(meta: &fs::Metadata) -> u64 {
    meta.len().min(meta.blocks() * 512)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);

    fn candidate(days_ago: u32, contents: &[&str], is_pinned: bool) -> Candidate {
        Candidate {
            last_used: SystemTime::now() - DAY * days_ago,
            blobs: contents.iter().map(|c| Blob::of(c.as_bytes())).collect(),
            is_pinned,
        }
    }

    #[test]
    fn pins_stay_then_the_latest_and_shared_bytes_count_once() {
        let candidates = [
            candidate(90, &["pinned"], true),
            candidate(3, &["older"], false),
            candidate(1, &["pinned", "new"], false),
            candidate(40, &["pinned"], false),
        ];
        let choose =
            |max_age, max_size| Limits { max_age, max_size }.choose(&candidates, SystemTime::now());
        assert_eq!(choose(Some(DAY * 30), None), [true, true, true, false]);
        assert_eq!(choose(None, Some(9)), [true, false, true, true]);
        assert_eq!(choose(None, Some(0)), [true, false, false, false]);
    }

    #[test]
    fn a_sweep_leaves_what_is_kept_and_a_dry_run_everything() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let [shared, own, loose, agent] =
            ["shared", "own", "loose", "agent"].map(|text| store.put(text.as_bytes()).unwrap());
        let keys = [b"kept", b"gone"].map(|name| Digest::of(name));
        for (key, value) in keys.into_iter().zip([shared, own]) {
            let record = Record {
                kind: "test".into(),
                value,
                objects: [shared].into(),
                signature: None,
            };
            store.put_record(key, &record).unwrap();
        }
        for name in ["kept", "gone"] {
            store.make_file(name, |_, _| Ok(())).unwrap();
        }
        let keep = Keep {
            steps: [keys[0]].into(),
            objects: [agent.digest].into(),
            files: ["kept".to_owned()].into(),
        };
        let limits = Limits {
            max_age: Some(Duration::ZERO),
            max_size: None,
        };

        let foreseen = store.sweep(&keep, limits, true).unwrap();
        assert!(store.contains(loose));
        assert_eq!(store.sweep(&keep, limits, false).unwrap(), foreseen);
        assert_eq!(foreseen.removed, 4);
        let present = [shared, own, loose, agent].map(|blob| store.contains(blob));
        assert_eq!(present, [true, false, false, true]);
        assert_eq!(keys.map(|key| store.record(key).is_some()), [true, false]);
        assert_eq!(store.file_names("").unwrap(), ["kept"]);
    }
}
