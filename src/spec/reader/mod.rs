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

mod defaults;
mod diagnostic;
mod field;
mod findings;
mod table;
mod text;

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use toml::de::DeTable;

pub use defaults::{Defaults, Merge};
pub use diagnostic::{Diagnostic, Severity};
pub(crate) use field::from_text;
pub use field::{At, Field, FromField};
pub use findings::Findings;
pub use table::Table;
pub use text::{SIZE_LIMIT, Text};

use crate::cluster::{Invalid, Origin};
use crate::document;
use text::DUPLICATE_KEY;

const MOST_ERRORS: usize = 10_000;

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
    read_over(file, bytes, None, top)
}

/// Like [`read`], with a second file merged in. Its diagnostics come after the first's.
pub fn read_over<T>(
    file: &str,
    bytes: &[u8],
    defaults: Option<(&Defaults, &Merge)>,
    top: impl FnOnce(&mut Table) -> Option<T>,
) -> Checked<T> {
    let second = defaults.map(|(it, _)| (&*it.file, &*it.bytes, &*it.folder));
    let (mut parts, mut flaws, mut start) = (Vec::new(), Vec::new(), 0);
    for (file, bytes, folder) in [(file, bytes, Path::new(""))].into_iter().chain(second) {
        let (text, undecodable) = Text::decode(bytes);
        flaws.extend(undecodable.map(|(offset, invalid)| (start + offset, invalid)));
        let next = start + text.as_str().len() + 1;
        parts.push(Part {
            file: file.into(),
            folder: folder.into(),
            text,
            start,
        });
        start = next;
    }
    let document = Document {
        parts,
        findings: RefCell::default(),
        errors: Cell::new(0),
        spoilt: RefCell::default(),
    };
    let value = match flaws.into_iter().next() {
        Some((offset, invalid)) => document.place(offset..offset).error(invalid),
        None => document.parse(defaults.map(|(_, merge)| merge), top),
    };
    let Document {
        parts,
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
    let mut diagnostics = Vec::new();
    for part in parts.iter().rev() {
        let own = findings.extract_if(.., |it| it.span.start >= part.start);
        let own = own.map(|it| Finding {
            span: part.within(&it.span),
            ..it
        });
        let located = diagnostic::locate(&part.file, &part.text, own.collect());
        diagnostics.splice(..0, located);
    }
    Checked {
        value: value.filter(|_| is_valid),
        diagnostics,
    }
}

/// One of a document's files.
struct Part {
    file: Arc<str>,
    /// From the first file's folder.
    folder: Box<Path>,
    text: Text,
    /// The document's offset at which it begins.
    start: usize,
}

impl Part {
    fn within(&self, span: &Range<usize>) -> Range<usize> {
        span.start - self.start..span.end - self.start
    }
}

struct Document {
    /// The file itself, and then any defaults.
    parts: Vec<Part>,
    findings: RefCell<Vec<Finding>>,
    /// Counts those too that were not kept.
    errors: Cell<usize>,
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
            key: Rc::default(),
            span,
            is_default: false,
        }
    }

    /// Whether further errors are no longer kept.
    fn is_full(&self) -> bool {
        self.errors.get() > MOST_ERRORS
    }

    fn parse<T>(
        &self,
        merge: Option<&Merge>,
        top: impl FnOnce(&mut Table) -> Option<T>,
    ) -> Option<T> {
        let mut root = self.tree(&self.parts[0])?;
        if let Some((part, merge)) = self.parts.get(1).zip(merge) {
            merge(&mut root, defaults::moved(self.tree(part)?, part.start));
        }
        Table::read(self.place(0..0), Some(&root), top)
    }

    fn tree<'d>(&self, part: &'d Part) -> Option<DeTable<'d>> {
        let Part { text, start, .. } = part;
        if let Some(excess) = document::toml_excess(text.as_str()) {
            let (at, invalid) = (
                start + excess.offset,
                Invalid::new(excess.cause, excess.remedy),
            );
            return self.place(at..at).error(invalid);
        }
        let (root, errors) = DeTable::parse_recoverable(text.as_str());
        let mut lines_told = HashSet::new();
        for error in errors.iter().take_while(|_| !self.is_full()) {
            let span = error.span().unwrap_or_default();
            // The parser's later complaints about a line follow from its first.
            if lines_told.insert(text.line_of(span.start)) || error.message() == DUPLICATE_KEY {
                self.place(start + span.start..start + span.end)
                    .report(text.explain(error.message(), span));
            }
        }
        // Past any other slip in the syntax, what the parser recovered is guesswork.
        let is_whole = errors.iter().all(|error| error.message() == DUPLICATE_KEY);
        is_whole.then(|| root.into_inner())
    }
}

/// A spot in a document, at which mistakes can be reported.
#[derive(Clone)]
pub struct Place<'d> {
    document: &'d Document,
    /// Shared by a list's items.
    key: Rc<str>,
    span: Range<usize>,
    is_default: bool,
}

impl<'d> Place<'d> {
    fn part(&self) -> &'d Part {
        let parts = &self.document.parts;
        &parts[parts.partition_point(|part| part.start <= self.span.start) - 1]
    }

    fn as_written(&self) -> &'d str {
        self.part().text.at(self.part().within(&self.span))
    }

    /// What a relative path that is written here starts from, seen from the spec's folder.
    pub fn folder(&self) -> &'d Path {
        &self.part().folder
    }

    /// Whether it lies in the file of defaults.
    pub fn is_inherited(&self) -> bool {
        self.part().start > 0
    }

    /// The dotted key, quoted as TOML needs it.
    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn line(&self) -> usize {
        let part = self.part();
        part.text.line_of(self.span.start - part.start)
    }

    /// Whether the key is not written, so that this is where it would go.
    pub fn is_default(&self) -> bool {
        self.is_default
    }

    /// Whether its document has had no error so far.
    pub fn is_all_valid(&self) -> bool {
        self.document.errors.get() == 0
    }

    pub fn offset(&self) -> usize {
        self.span.start
    }

    pub fn origin(&self) -> Origin {
        Origin {
            key: self.key.to_string(),
            line: self.line(),
            file: self.part().file.clone(),
            span: self.part().within(&self.span),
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
        let Document {
            errors, findings, ..
        } = self.document;
        if self.document.is_full() {
            return;
        }
        errors.set(errors.get() + usize::from(severity == Severity::Error));
        let (key, span) = (self.key.to_string(), self.span.clone());
        let mut finding = Finding {
            severity,
            key,
            span,
            invalid,
            for_want_of,
        };
        if self.document.is_full() {
            let cause = format!("there are more than {MOST_ERRORS} mistakes");
            finding.invalid = Invalid::new(cause, "mend the others to see the rest");
            (finding.key, finding.span) = (String::new(), 0..0);
            finding.for_want_of.clear();
        }
        findings.borrow_mut().push(finding);
    }

    fn spoil(&self, key: String) {
        self.document.spoilt.borrow_mut().insert(key);
    }

    /// The dotted key of `name` inside this table.
    fn key_of(&self, name: &str) -> String {
        // No valid key is longer, and a huge one would be copied for everything below it.
        let name = &name[..name.floor_char_boundary(1024)];
        let above = &self.key[..self.key.floor_char_boundary(300)];
        let dot = match above {
            "" => "",
            _ if above.len() < self.key.len() => "….",
            _ => ".",
        };
        let is_bare = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        if !name.is_empty() && name.chars().all(is_bare) {
            format!("{above}{dot}{name}")
        } else {
            format!("{above}{dot}{name:?}")
        }
    }
}

/// For a message that points at a second place: "`network.pods` (line 12)".
impl std::fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (key, line) = (&self.key, self.line());
        match self.document.parts.len() {
            1 => write!(f, "`{key}` (line {line})"),
            _ => write!(f, "`{key}` ({}, line {line})", self.part().file),
        }
    }
}
