//! What an import has to say about a place in its input.

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;

use serde::Serialize;

use crate::cluster::Invalid;
use crate::credentials;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// No spec can be made.
    Error,
    /// The spec lacks something that the input has.
    Loss,
    Remark,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Note {
    pub severity: Severity,
    pub file: String,
    /// Counts from 1. It is 0 for a whole file, and for what a server sent.
    pub line: usize,
    /// `KIND/NAME`, as far as the document has them.
    pub object: String,
    pub path: String,
    pub cause: String,
    pub remedy: String,
}

impl Note {
    pub fn new(severity: Severity, file: &str, line: usize, invalid: Invalid) -> Self {
        Self {
            severity,
            file: file.to_owned(),
            line,
            object: String::new(),
            path: String::new(),
            cause: credentials::without_logins(&invalid.cause),
            remedy: credentials::without_logins(&invalid.remedy),
        }
    }
}

/// One line, whatever the input's names hold.
impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match self.line {
            0 => self.file.clone(),
            line => format!("{}:{line}", self.file),
        };
        let field = format!("{} {}", self.object, self.path);
        let what = format!("{}; {}", self.cause, self.remedy);
        let mut parts = vec![&*place, field.trim(), &*what];
        parts.retain(|part| !part.is_empty());
        f.write_str(&parts.join(": ").replace(char::is_control, "\u{fffd}"))
    }
}

const MOST_NOTES: usize = 50_000;

#[derive(Clone, Default)]
pub struct Notes(Rc<RefCell<Vec<Note>>>);

impl Notes {
    pub fn add(&self, note: Note) {
        let mut notes = self.0.borrow_mut();
        if notes.len() < MOST_NOTES {
            notes.push(note);
        } else if notes.len() == MOST_NOTES {
            let cause =
                format!("more than {MOST_NOTES} fields are wrong or cannot be carried over");
            let invalid = Invalid::new(cause, "give only one cluster's objects");
            notes.push(Note::new(Severity::Error, &note.file, 0, invalid));
        }
    }

    pub fn has_error(&self) -> bool {
        (self.0.borrow().iter()).any(|note| note.severity == Severity::Error)
    }

    /// Each once. Where there are errors, only those: the rest is about a spec that was not made.
    pub fn finish(&self, files: &[&str]) -> Vec<Note> {
        let has_error = self.has_error();
        let mut notes = self.0.take();
        notes.retain(|note| !has_error || note.severity == Severity::Error);
        notes.sort();
        notes.dedup();
        notes.sort_by_cached_key(|note| (files.iter().position(|it| *it == note.file), note.line));
        notes
    }
}
