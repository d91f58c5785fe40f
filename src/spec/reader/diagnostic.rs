//! A mistake as the user sees it: where, why and what to do.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};
use serde::Serialize;

use super::Finding;
use super::text::Text;
use crate::cluster::holds_private_key;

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

/// The line, or of a long one the part around the mistake.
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
        Diagnostic {
            severity: finding.severity,
            file: file.to_owned(),
            line: text.line_of(start),
            column,
            key: finding.key,
            cause: finding.invalid.cause,
            remedy: finding.invalid.remedy,
            excerpt: Excerpt::of(text, line, start..finding.span.end).filter(|_| may_quote),
        }
    };
    findings.into_iter().map(locate).collect()
}

impl Excerpt {
    fn of(text: &Text, line: Range<usize>, span: Range<usize>) -> Option<Self> {
        const REACH: usize = 100;
        let boundary = |offset| text.as_str().floor_char_boundary(offset);
        let start = boundary(span.start.saturating_sub(REACH)).max(line.start);
        let end = boundary(span.start + REACH).min(line.end);
        let marked = span.start - start..boundary(span.end).clamp(span.start, end) - start;
        let text = text.at(start..end);
        let may_hold_password = text.contains("://") && (text.contains('@') || end < line.end);
        (!span.is_empty() || span.start > 0)
            .then(|| Self {
                text: text.to_owned(),
                marked,
            })
            .filter(|_| !may_hold_password)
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
        let snippet = self.excerpt.as_ref().map(|excerpt| {
            let mark = AnnotationKind::Primary.span(excerpt.marked.clone());
            Snippet::source(&excerpt.text)
                .line_start(self.line)
                .annotation(mark)
        });
        let group = Group::with_title(level.primary_title(title))
            .element(
                Origin::path(&self.file)
                    .line(self.line)
                    .char_column(self.column),
            )
            .elements(snippet)
            .element(Level::HELP.message(&self.remedy));
        let renderer = if in_colour {
            Renderer::styled()
        } else {
            Renderer::plain()
        };
        renderer.render(&[group])
    }
}
