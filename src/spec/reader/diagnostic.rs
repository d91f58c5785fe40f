//! A mistake as the user sees it: where, why and what to do.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Element, Group, Level, Origin, Renderer, Snippet};
use serde::Serialize;

use super::Finding;
use super::text::Text;
use crate::cluster::{Platform, holds_private_key};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Clone, Debug, Serialize)]
pub struct Diagnostic {
    pub severity: Severity,
    pub file: String,
    /// Counts from 1.
    pub line: usize,
    /// Counts characters from 1.
    pub column: usize,
    /// Empty where the mistake is in no one key.
    pub key: String,
    pub cause: String,
    pub remedy: String,
    #[serde(skip)]
    excerpt: Option<Excerpt>,
}

/// The line, or the start of a long one.
#[derive(Clone, Debug)]
struct Excerpt {
    text: String,
    marked: Range<usize>,
}

/// Turns offsets into lines and columns, in one pass however many findings share a line.
pub(super) fn locate(file: &str, text: &Text, mut findings: Vec<Finding>) -> Vec<Diagnostic> {
    findings.sort_by_key(|finding| finding.span.start);
    // A pasted key spans lines that nothing marks as secret, so no line of such a file is shown.
    let may_quote = !holds_private_key(text.as_str());
    let (mut counted_to, mut column) = (0, 1);
    let locate = |finding: Finding| {
        let start = text.as_str().floor_char_boundary(finding.span.start);
        let line = text.line_around(start);
        if counted_to < line.start {
            (counted_to, column) = (line.start, 1);
        }
        column += text.at(counted_to..start).chars().count();
        counted_to = start;
        let excerpt = Excerpt::of(text, line, start..finding.span.end)
            .filter(|it| may_quote && !may_hold_credentials(&finding.key, &it.text));
        Diagnostic {
            severity: finding.severity,
            file: file.to_owned(),
            line: text.line_of(start),
            column,
            key: finding.key,
            cause: finding.invalid.cause,
            remedy: finding.invalid.remedy,
            excerpt,
        }
    };
    findings.into_iter().map(locate).collect()
}

/// As `USER:PASSWORD@HOST`, in a URL's query, or among an account's settings.
fn may_hold_credentials(key: &str, line: &str) -> bool {
    let is_login = |word: &str| word.split_once('@').is_some_and(|it| it.0.contains(':'));
    let has_query = |word: &str| word.contains("://") && word.contains('?');
    let names = [
        "_id",
        "key",
        "password",
        "secret",
        "service_account",
        "token",
        "username",
    ];
    let is_account = match Vec::from_iter(key.split('.').take(3))[..] {
        // Its other columns may hold anything.
        [crate::spec::metal::inventory::KEY, ..] => return true,
        ["providers" | "machines", ..] | ["pools", _, "machines"] => true,
        ["pools", _, table] => table.parse::<Platform>().is_ok(),
        _ => false,
    };
    (line.split([' ', '"', '\''])).any(|word| is_login(word) || has_query(word))
        || is_account && names.iter().any(|it| line.to_lowercase().contains(it))
}

impl Excerpt {
    fn of(text: &Text, line: Range<usize>, span: Range<usize>) -> Option<Self> {
        const WIDEST: usize = 400;
        let boundary = |offset| text.as_str().floor_char_boundary(offset);
        let end = boundary(line.start + WIDEST).min(line.end);
        let shown = text.at(line.start..end);
        let may_hold_password = shown.contains("://") && (shown.contains('@') || end < line.end);
        if span.end == 0 || span.start > end || may_hold_password {
            return None;
        }
        let marked =
            span.start - line.start..boundary(span.end).clamp(span.start, end) - line.start;
        Some(Self {
            text: shown.to_owned(),
            marked,
        })
    }
}

impl Diagnostic {
    pub fn render(&self, in_colour: bool) -> String {
        let level = match self.severity {
            Severity::Error => Level::ERROR,
            Severity::Warning => Level::WARNING,
        };
        let title = match self.key.as_str() {
            "" => self.cause.clone(),
            key => format!("{key}: {}", self.cause),
        };
        let place: Element = match &self.excerpt {
            Some(Excerpt { text, marked }) => Snippet::source(text)
                .path(&self.file)
                .line_start(self.line)
                .annotation(AnnotationKind::Primary.span(marked.clone()))
                .into(),
            None => Origin::path(&self.file)
                .line(self.line)
                .char_column(self.column)
                .into(),
        };
        let group = Group::with_title(level.primary_title(title))
            .element(place)
            .element(Level::HELP.message(&self.remedy));
        let renderer = if in_colour {
            Renderer::styled()
        } else {
            Renderer::plain()
        };
        renderer.render(&[group])
    }
}
