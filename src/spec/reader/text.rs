//! A document's text: from bytes as people save them, to lines.

use std::ops::Range;

use crate::cluster::Invalid;

/// The most bytes that a document may have.
pub const SIZE_LIMIT: usize = 8 << 20;

/// What the TOML parser says of a key that is given twice.
pub const DUPLICATE_KEY: &str = "duplicate key";

/// Has no byte order mark, and LF where the file had CRLF.
pub struct Text {
    text: String,
    line_starts: Vec<usize>,
}

impl Text {
    /// Also says at what offset and why the bytes cannot be read as they are, if so.
    pub fn decode(bytes: &[u8]) -> (Self, Option<(usize, Invalid)>) {
        let refuse = |readable: &str, cause: &str, remedy: &str| {
            let text = Self::new(readable);
            let end = text.text.len();
            (text, Some((end, Invalid::new(cause, remedy))))
        };
        if bytes.len() > SIZE_LIMIT {
            let cause = format!("the file is larger than {} MiB", SIZE_LIMIT >> 20);
            return refuse(
                "",
                &cause,
                "move long texts to files of their own, with `source`",
            );
        }
        if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, _, 0, ..] | [_, 0, _, 0, ..] = bytes {
            return refuse("", "the file is saved as UTF-16", "save it as UTF-8");
        }
        let chunk = bytes.utf8_chunks().next();
        let text = chunk.as_ref().map_or("", |chunk| chunk.valid());
        if text.len() < bytes.len() {
            let cause = "the file is not UTF-8 from here on; it may be Latin-1 or Windows-1252";
            return refuse(text, cause, "save it as UTF-8");
        }
        if text.contains('\r') && !text.contains('\n') {
            return refuse(
                "",
                "the file's lines end in CR alone",
                "save it with LF or CRLF",
            );
        }
        (Self::new(text), None)
    }

    fn new(text: &str) -> Self {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let later_lines = text.match_indices('\n').map(|(end, _)| end + 1);
        let line_starts = std::iter::once(0).chain(later_lines).collect();
        Self { text, line_starts }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn at(&self, span: Range<usize>) -> &str {
        self.text.get(span).unwrap_or_default()
    }

    /// Counts from 1.
    pub fn line_of(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|start| *start <= offset)
    }

    /// The line that holds `offset`, without its end.
    pub fn line_around(&self, offset: usize) -> Range<usize> {
        let line = self.line_of(offset);
        let end = self
            .line_starts
            .get(line)
            .map_or(self.text.len(), |next| next - 1);
        self.line_starts[line - 1]..end
    }

    /// Puts a complaint of the TOML parser in plain words.
    pub fn explain(&self, message: &str, span: Range<usize>) -> Invalid {
        let line = self.at(self.line_around(span.start));
        // One long line may have thousands of mistakes.
        let line = &line[..line.floor_char_boundary(4096)];
        let first_word = line.split_whitespace().next().unwrap_or_default();
        let remedy = if message == DUPLICATE_KEY {
            let cause = format!("`{}` is given twice", self.at(span));
            return Invalid::new(cause, "remove or rename one of the two");
        } else if message.contains("recurs") {
            return Invalid::new("this is nested too deeply", "keep to fewer than 80 levels");
        } else if line.contains(['“', '”', '‘', '’']) {
            "replace the curly quotes with straight ones"
        } else if line.contains(['\u{a0}', '\u{200b}', '\u{feff}']) {
            "retype the line: it holds a no-break space or an invisible character"
        } else if ["<<<<<<<", "=======", ">>>>>>>"].contains(&first_word) {
            "resolve the merge conflict"
        } else if first_word.starts_with("```") {
            "remove this line: it is a Markdown code fence"
        } else if first_word.ends_with(':') {
            "write `key = value`: this file is TOML, not YAML"
        } else if message.contains("escape") {
            "double the backslash, or put the text in single quotes"
        } else {
            "write `key = \"text\"` or `[table]`, quote keys that hold `.` or `/`, and close each quote and bracket"
        };
        Invalid::new(format!("not valid TOML: {message}"), remedy)
    }
}
