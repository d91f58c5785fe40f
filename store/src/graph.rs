//! The build graph: steps that are not run again while their inputs' contents stay the same.
//!
//! The graph is the call graph. A step's inputs name other steps' *outputs* by digest, so a step
//! whose inputs came out unchanged is skipped even if what lies behind them was rebuilt. Steps may
//! be asked for from any thread, and from inside other steps.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Blob, Digest, Error, Progress, Store};

/// A kind of work. Raise `version` whenever equal inputs would give a different output.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub kind: &'static str,
    pub version: u32,
}

/// A step's result: a value that may refer to objects.
pub trait Output: Serialize + DeserializeOwned {
    /// The objects without which the value is of no use.
    fn objects(&self) -> Vec<Blob>;
}

impl Output for Blob {
    fn objects(&self) -> Vec<Blob> {
        vec![*self]
    }
}

#[derive(Clone, Debug)]
pub struct Built<T> {
    pub value: T,
    /// The digest of the value, for use as another step's input.
    pub digest: Digest,
    pub cached: bool,
}

/// What `steps/KEY` holds.
#[derive(Serialize, Deserialize)]
struct Record {
    kind: String,
    /// The output, as JSON.
    value: Blob,
    objects: BTreeSet<Blob>,
}

pub struct Graph {
    store: Store,
    progress: Arc<dyn Progress>,
}

impl Graph {
    pub fn new(store: Store, progress: Arc<dyn Progress>) -> Self {
        Self { store, progress }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn progress(&self) -> &dyn Progress {
        &*self.progress
    }

    /// The step's recorded output, or else what `work` makes.
    ///
    /// `inputs` must cover all that `work` depends on, and serialize the same way every time:
    /// no hash maps.
    pub fn run<T: Output>(
        &self,
        step: Step,
        inputs: &impl Serialize,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<Built<T>> {
        let key = key_of(step, inputs)?;
        if let Some(built) = self.recall(key)? {
            return Ok(built);
        }
        self.progress
            .detail(&format!("running {} {}", step.kind, key.short()));
        let value = work()?;
        let record = Record {
            kind: step.kind.to_owned(),
            value: self.store.put(&serde_json::to_vec(&value)?)?,
            objects: value.objects().into_iter().collect(),
        };
        self.store
            .write(&self.store.step_path(key), &serde_json::to_vec(&record)?)?;
        Ok(Built {
            value,
            digest: record.value.digest,
            cached: false,
        })
    }

    /// The step's recorded output, if there is one and all its objects are present.
    pub fn lookup<T: Output>(
        &self,
        step: Step,
        inputs: &impl Serialize,
    ) -> Result<Option<Built<T>>> {
        self.recall(key_of(step, inputs)?)
    }

    /// Runs `job`, and again for as long as each failure is a newly found damaged object.
    pub fn repairing<T>(&self, mut job: impl FnMut() -> Result<T>) -> Result<T> {
        let mut seen = BTreeSet::new();
        loop {
            match job() {
                Err(error) => match error.chain().find_map(|cause| cause.downcast_ref()) {
                    Some(Error::Damaged(digest)) if seen.insert(*digest) => self.report(*digest),
                    _ => return Err(error),
                },
                done => return done,
            }
        }
    }

    fn recall<T: Output>(&self, key: Digest) -> Result<Option<Built<T>>> {
        let path = self.store.step_path(key);
        let Ok(bytes) = fs::read(&path) else {
            return Ok(None);
        };
        // Forgetting a broken record keeps it from being reported twice.
        let forget = |digest| {
            self.report(digest);
            let _ = fs::remove_file(&path);
            Ok(None)
        };
        let Ok(record) = serde_json::from_slice::<Record>(&bytes) else {
            return forget(key);
        };
        if let Some(lost) = record.objects.iter().find(|b| !self.store.contains(**b)) {
            let is_cut = self.store.object_path(lost.digest).exists();
            return if is_cut {
                forget(lost.digest)
            } else {
                Ok(None)
            };
        }
        match self.store.read(record.value) {
            Ok(json) => Ok(serde_json::from_slice(&json).ok().map(|value| Built {
                value,
                digest: record.value.digest,
                cached: true,
            })),
            Err(Error::Damaged(digest)) => forget(digest),
            Err(error) => Err(error.into()),
        }
    }

    fn report(&self, digest: Digest) {
        self.progress.warn(&format!(
            "store entry {} is damaged; making it again",
            digest.short()
        ));
    }
}

fn key_of(step: Step, inputs: &impl Serialize) -> Result<Digest> {
    let json = serde_json::to_vec(&(step.kind, step.version, inputs))?;
    Ok(Digest::of(&json))
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::{Silent, Task, Unit};

    const UPPER: Step = Step {
        kind: "upper",
        version: 1,
    };

    #[derive(Default)]
    struct Warnings(Mutex<Vec<String>>);

    impl Progress for Warnings {
        fn task(&self, _: &str, _: u64, _: Unit) -> Box<dyn Task> {
            Box::new(Silent)
        }
        fn warn(&self, message: &str) {
            self.0.lock().unwrap().push(message.to_owned());
        }
        fn detail(&self, _: &str) {}
    }

    fn graph() -> (tempfile::TempDir, Graph, Arc<Warnings>) {
        let dir = tempfile::tempdir().unwrap();
        let warnings = Arc::new(Warnings::default());
        let graph = Graph::new(Store::open(dir.path()).unwrap(), warnings.clone());
        (dir, graph, warnings)
    }

    fn upper(graph: &Graph, step: Step, text: &str) -> Built<Blob> {
        let work = || Ok(graph.store().put(text.to_uppercase().as_bytes())?);
        graph.run(step, &text, work).unwrap()
    }

    #[test]
    fn a_step_runs_once_per_input_and_version() {
        let (_dir, graph, _) = graph();
        assert!(!upper(&graph, UPPER, "a").cached);
        assert!(upper(&graph, UPPER, "a").cached);
        assert!(
            !upper(
                &graph,
                Step {
                    version: 2,
                    ..UPPER
                },
                "a"
            )
            .cached
        );

        let same_output = upper(&graph, UPPER, "A");
        assert!(!same_output.cached);
        assert_eq!(same_output.digest, upper(&graph, UPPER, "a").digest);
    }

    #[test]
    fn any_entry_cut_to_nothing_is_reported_and_replaced() {
        for victim in 0..3 {
            let (_dir, graph, warnings) = graph();
            let built = upper(&graph, UPPER, "text");
            let store = graph.store();
            let entries = [
                store.step_path(key_of(UPPER, &"text").unwrap()),
                store.object_path(built.digest),
                store.object_path(built.value.digest),
            ];
            store.write(&entries[victim], b"").unwrap();

            let again = upper(&graph, UPPER, "text");
            assert!(!again.cached);
            assert_eq!(store.read(again.value).unwrap(), b"TEXT");
            assert_eq!(warnings.0.lock().unwrap().len(), 1);
        }
    }

    #[test]
    fn damage_found_on_reading_is_repaired() {
        let (_dir, graph, warnings) = graph();
        let store = graph.store();
        let blob = upper(&graph, UPPER, "text").value;
        store
            .write(&store.object_path(blob.digest), b"TEXt")
            .unwrap();

        let read = graph.repairing(|| Ok(store.read(upper(&graph, UPPER, "text").value)?));
        assert_eq!(read.unwrap(), b"TEXT");
        assert_eq!(warnings.0.lock().unwrap().len(), 1);

        let never_made = graph.repairing(|| Ok(store.read(Blob::of(b"absent"))?));
        assert!(never_made.is_err());
    }
}
