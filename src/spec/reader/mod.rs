//! Reads a TOML document into checked values, and collects every mistake on the way.
//!
//! [`read`] hands the top-level [`Table`] to a closure, which asks for one key per line:
//!
//! ```text
//! Ssh { user: table.or("user", Account::root()), port: table.optional("port") }
//! ```
//!
//! A key that was never asked for is reported as unknown, so ask for every key before returning
//! early. A read that gives `None` for a key that is there has already said why.

mod diagnostic;
mod field;
mod findings;
mod table;
mod text;

use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use toml::de::DeTable;

pub use diagnostic::{Diagnostic, Severity};
pub(crate) use field::from_text;
pub use field::{At, Field, FromField};
pub use findings::Findings;
pub use table::Table;
pub use text::SIZE_LIMIT;

use crate::cluster::{Invalid, Origin};
use text::{DUPLICATE_KEY, Text};

/// What came of reading a document.
#[derive(Debug)]
pub struct Checked<T> {
    /// There exactly when no diagnostic is an error.
    pub value: Option<T>,
    /// In the order of the text.
    pub diagnostics: Vec<Diagnostic>,
}

/// Reads `bytes`, which diagnostics will call `file`.
pub fn read<T>(file: &str, bytes: &[u8], top: impl FnOnce(&mut Table) -> Option<T>) -> Checked<T> {
    let (text, undecodable) = Text::decode(bytes);
    let document = Document {
        file: file.into(),
        text,
        findings: RefCell::default(),
        spoilt: RefCell::default(),
    };
    let value = match undecodable {
        Some((offset, invalid)) => document.place(offset..offset).error(invalid),
        None => document.parse(top),
    };
    let Document {
        text,
        findings,
        spoilt,
        ..
    } = document;
    let (mut findings, spoilt) = (findings.into_inner(), spoilt.into_inner());
    let is_spoilt = |key: &String| {
        spoilt.contains(key)
            || key
                .match_indices('.')
                .any(|(end, _)| spoilt.contains(&key[..end]))
    };
    findings.retain(|finding| !finding.for_want_of.iter().any(is_spoilt));
    let is_valid = findings
        .iter()
        .all(|finding| finding.severity == Severity::Warning);
    Checked {
        value: value.filter(|_| is_valid),
        diagnostics: diagnostic::locate(file, &text, findings),
    }
}

struct Document {
    file: Arc<str>,
    text: Text,
    findings: RefCell<Vec<Finding>>,
    /// Keys that were meant, but are misspelt or are not tables. Each has an error to its name.
    spoilt: RefCell<HashSet<String>>,
}

struct Finding {
    severity: Severity,
    key: String,
    span: Range<usize>,
    invalid: Invalid,
    /// The keys whose absence this follows from.
    for_want_of: Vec<String>,
}

impl Document {
    fn place(&self, span: Range<usize>) -> Place<'_> {
        Place {
            document: self,
            key: String::new(),
            span,
            is_default: false,
        }
    }

    fn parse<T>(&self, top: impl FnOnce(&mut Table) -> Option<T>) -> Option<T> {
        let (root, errors) = DeTable::parse_recoverable(self.text.as_str());
        let mut lines_told = HashSet::new();
        for error in &errors {
            let span = error.span().unwrap_or_default();
            // The parser's later complaints about a line follow from its first.
            if lines_told.insert(self.text.line_of(span.start)) || error.message() == DUPLICATE_KEY
            {
                self.place(span.clone())
                    .report(self.text.explain(error.message(), span));
            }
        }
        // Past any other slip in the syntax, what the parser recovered is guesswork.
        let is_whole = errors.iter().all(|error| error.message() == DUPLICATE_KEY);
        is_whole.then(|| Table::read(self.place(0..0), Some(root.get_ref()), top))?
    }
}

/// A spot in a document, at which mistakes can be reported.
#[derive(Clone)]
pub struct Place<'d> {
    document: &'d Document,
    key: String,
    span: Range<usize>,
    is_default: bool,
}

impl Place<'_> {
    /// The dotted key, quoted as TOML needs it.
    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn line(&self) -> usize {
        self.document.text.line_of(self.span.start)
    }

    /// Whether the key is not written, so that this is where it would go.
    pub fn is_default(&self) -> bool {
        self.is_default
    }

    /// Whether its document has had no error so far.
    pub fn is_all_valid(&self) -> bool {
        let findings = self.document.findings.borrow();
        findings.iter().all(|it| it.severity == Severity::Warning)
    }

    pub fn offset(&self) -> usize {
        self.span.start
    }

    pub fn origin(&self) -> Origin {
        Origin {
            key: self.key.clone(),
            line: self.line(),
            file: self.document.file.clone(),
            span: self.span.clone(),
        }
    }

    pub fn refuse(&self, cause: impl Into<String>, remedy: impl Into<String>) {
        self.report(Invalid::new(cause, remedy));
    }

    pub fn warn(&self, cause: impl Into<String>, remedy: impl Into<String>) {
        self.record(Severity::Warning, Invalid::new(cause, remedy), Vec::new());
    }

    /// Reports an error that follows from `key` being absent, unless it is only misspelt.
    pub fn refuse_for_want_of(&self, key: &str, invalid: Invalid) {
        self.refuse_for_want_of_any(vec![key.to_owned()], invalid);
    }

    pub fn refuse_for_want_of_any(&self, keys: Vec<String>, invalid: Invalid) {
        self.record(Severity::Error, invalid, keys);
    }

    /// The value, or else `None` with the error reported here.
    pub fn check<T>(&self, result: Result<T, Invalid>) -> Option<T> {
        result.map_err(|invalid| self.report(invalid)).ok()
    }

    /// Reports an error, in place of a value.
    pub fn error<T>(&self, invalid: Invalid) -> Option<T> {
        self.check(Err(invalid))
    }

    fn report(&self, invalid: Invalid) {
        self.record(Severity::Error, invalid, Vec::new());
    }

    fn record(&self, severity: Severity, invalid: Invalid, for_want_of: Vec<String>) {
        let (key, span) = (self.key.clone(), self.span.clone());
        let finding = Finding {
            severity,
            key,
            span,
            invalid,
            for_want_of,
        };
        self.document.findings.borrow_mut().push(finding);
    }

    fn spoil(&self, key: String) {
        self.document.spoilt.borrow_mut().insert(key);
    }

    /// The dotted key of `name` inside this table.
    fn key_of(&self, name: &str) -> String {
        // No valid key is longer, and a huge one would be copied for everything below it.
        let name = &name[..name.floor_char_boundary(1024)];
        let dot = if self.key.is_empty() { "" } else { "." };
        let is_bare = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        if !name.is_empty() && name.chars().all(is_bare) {
            format!("{}{dot}{name}", self.key)
        } else {
            format!("{}{dot}{name:?}", self.key)
        }
    }
}

/// For a message that points at a second place: "`network.pods` (line 12)".
impl std::fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "`{}` (line {})", self.key, self.line())
    }
}
