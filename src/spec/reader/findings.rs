//! Mistakes that show only once several documents have been read, such as a spec and its recipes.

use std::cell::RefCell;
use std::collections::{BTreeMap, btree_map::Entry};
use std::sync::Arc;

use super::text::Text;
use super::{Checked, Diagnostic, Finding, Severity, diagnostic};
use crate::cluster::{Invalid, Origin};

#[derive(Default)]
pub struct Findings {
    /// By file and offset. Only the first at a key is kept, since every pool or host may repeat it.
    found: RefCell<BTreeMap<Arc<str>, BTreeMap<usize, Finding>>>,
    /// The other documents' bytes, and what reading each of them found.
    documents: RefCell<BTreeMap<String, Document>>,
}

type Document = (Arc<[u8]>, Vec<Diagnostic>);

impl Findings {
    pub fn refuse(&self, origin: &Origin, invalid: Invalid) {
        self.record(Severity::Error, origin, invalid);
    }

    pub fn warn(&self, origin: &Origin, invalid: Invalid) {
        self.record(Severity::Warning, origin, invalid);
    }

    fn record(&self, severity: Severity, origin: &Origin, invalid: Invalid) {
        let finding = Finding {
            severity,
            key: origin.key.clone(),
            span: origin.span.clone(),
            invalid,
            for_want_of: Vec::new(),
        };
        let mut found = self.found.borrow_mut();
        let in_file = found.entry(origin.file.clone()).or_default();
        match in_file.entry(origin.span.start) {
            Entry::Occupied(first) if first.get().severity == Severity::Error => {}
            entry => _ = entry.insert_entry(finding),
        }
    }

    pub fn add_document(&self, file: String, bytes: Arc<[u8]>, diagnostics: Vec<Diagnostic>) {
        self.documents
            .borrow_mut()
            .insert(file, (bytes, diagnostics));
    }

    /// Joins these to what came of the main document, whose mistakes come first.
    pub fn add_to<T>(self, file: &str, bytes: &[u8], checked: Checked<T>) -> Checked<T> {
        let mut found = self.found.into_inner();
        let mut join = |file: &str, bytes: &[u8], mut all: Vec<Diagnostic>| {
            if let Some(late) = found.remove(file) {
                let late = late.into_values().collect();
                all.extend(diagnostic::locate(file, &Text::decode(bytes).0, late));
                all.sort_by_key(|one| (one.line, one.column));
            }
            all
        };
        let mut diagnostics = join(file, bytes, checked.diagnostics);
        for (file, (bytes, early)) in self.documents.into_inner() {
            diagnostics.extend(join(&file, &bytes, early));
        }
        let is_valid = diagnostics
            .iter()
            .all(|one| one.severity == Severity::Warning);
        Checked {
            value: checked.value.filter(|_| is_valid),
            diagnostics,
        }
    }
}
