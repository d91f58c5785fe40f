//! The build graph: steps that are not run again while their inputs' contents stay the same.
//!
//! The graph is the call graph. A step's inputs name other steps' *outputs* by digest, so a step
//! whose inputs came out unchanged is skipped even if what lies behind them was rebuilt. Steps may
//! be asked for from any thread, and from inside other steps.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Blob, Digest, Error, Notary, Progress, Record, Store};

/// A kind of work. Raise `version` whenever equal inputs would give a different output.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub kind: &'static str,
    pub version: u32,
}

impl Step {
    /// `inputs` must serialize the same way every time: no hash maps.
    pub fn key(self, inputs: &impl Serialize) -> Result<Digest> {
        let json = serde_json::to_vec(&(self.kind, self.version, inputs))?;
        Ok(Digest::of(&json))
    }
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

pub struct Graph {
    store: Store,
    progress: Arc<dyn Progress>,
    notary: Option<Arc<dyn Notary>>,
}

impl Graph {
    pub fn new(store: Store, progress: Arc<dyn Progress>) -> Self {
        Self {
            store,
            progress,
            notary: None,
        }
    }

    pub fn signed_by(self, notary: Arc<dyn Notary>) -> Self {
        let notary = Some(notary);
        Self { notary, ..self }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn progress(&self) -> &dyn Progress {
        &*self.progress
    }

    /// The step's recorded output, or else what `work` makes.
    ///
    /// `inputs` must cover all that `work` depends on.
    pub fn run<T: Output>(
        &self,
        step: Step,
        inputs: &impl Serialize,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<Built<T>> {
        let key = step.key(inputs)?;
        if let Some(built) = self.recall(key)? {
            return Ok(built);
        }
        self.progress
            .detail(&format!("running {} {}", step.kind, key.short()));
        let value = work()?;
        let mut record = Record {
            kind: step.kind.to_owned(),
            value: self.store.put(&serde_json::to_vec(&value)?)?,
            objects: value.objects().into_iter().collect(),
            signature: None,
        };
        record.signature = (self.notary.as_ref()).map(|notary| notary.sign(&record.statement(key)));
        self.store.put_record(key, &record)?;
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
        self.recall(step.key(inputs)?)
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

    /// The record of the step `key`, if this run may go by it. Its objects may be absent.
    pub fn record(&self, key: Digest) -> Option<Record> {
        let path = self.store.step_path(key);
        let Ok(record) = serde_json::from_slice::<Record>(&self.store.read_used(&path)?) else {
            self.forget(key, key);
            return None;
        };
        let is_accepted = self.notary.as_ref().is_none_or(|notary| {
            (record.signature.as_ref())
                .is_some_and(|text| notary.accepts(&record.statement(key), text))
        });
        is_accepted.then_some(record)
    }

    /// The recorded output of the step `key`, for a caller that will read none of its objects.
    pub fn peek<T: Output>(&self, key: Digest) -> Result<Option<Built<T>>> {
        (self.record(key)).map_or(Ok(None), |record| self.output(key, &record))
    }

    fn recall<T: Output>(&self, key: Digest) -> Result<Option<Built<T>>> {
        let Some(record) = self.record(key) else {
            return Ok(None);
        };
        let Some(lost) = record.objects.iter().find(|b| !self.store.contains(**b)) else {
            return self.output(key, &record);
        };
        if self.store.object_path(lost.digest).exists() {
            self.forget(key, lost.digest);
        }
        Ok(None)
    }

    fn output<T: Output>(&self, key: Digest, record: &Record) -> Result<Option<Built<T>>> {
        match self.store.read(record.value) {
            Ok(json) => Ok(serde_json::from_slice(&json).ok().map(|value| Built {
                value,
                digest: record.value.digest,
                cached: true,
            })),
            Err(Error::Damaged(digest)) => {
                self.forget(key, digest);
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Removing the record keeps the damage from being reported twice.
    fn forget(&self, key: Digest, damaged: Digest) {
        self.report(damaged);
        self.store.remove_record(key);
    }

    fn report(&self, digest: Digest) {
        self.progress.warn(&format!(
            "store entry {} is damaged; making it again",
            digest.short()
        ));
    }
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
                store.step_path(UPPER.key(&"text").unwrap()),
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
    fn a_run_that_signs_goes_by_no_unsigned_record() {
        struct Echo;
        impl Notary for Echo {
            fn sign(&self, statement: &[u8]) -> String {
                Digest::of(statement).to_string()
            }
            fn accepts(&self, statement: &[u8], signature: &str) -> bool {
                self.sign(statement) == signature
            }
        }
        let (_dir, graph, _) = graph();
        upper(&graph, UPPER, "a");
        let graph = graph.signed_by(Arc::new(Echo));
        assert!(!upper(&graph, UPPER, "a").cached);
        assert!(upper(&graph, UPPER, "a").cached);

        let signed = graph.record(UPPER.key(&"a").unwrap()).unwrap();
        let other = UPPER.key(&"b").unwrap();
        graph.store().put_record(other, &signed).unwrap();
        assert_eq!(upper(&graph, UPPER, "b").value, Blob::of(b"B"));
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
