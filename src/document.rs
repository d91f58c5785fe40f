//! What the readers of people's files share: bounds on a file and on its TOML, and names for the
//! slips that parsers describe badly.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use toml_parser::Source;
use toml_parser::lexer::TokenKind;

const DEEPEST: usize = 80;
const MOST_TOKENS: usize = 2_000_000;
/// The parser takes a KiB for each table.
const MOST_OPENINGS: usize = 300_000;

/// A file that the user has named, which may be a pipe. `most` is a whole number of MiB.
pub fn read(path: &Path, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(most + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > most {
        let cause = format!("it is larger than {} MiB", most >> 20);
        return Err(io::Error::other(cause));
    }
    Ok(bytes)
}

/// A file that kbuild looks for by itself, so that nobody would feed a pipe in its place.
pub fn read_regular(path: &Path, most: u64) -> io::Result<Vec<u8>> {
    match path.metadata()?.is_file() {
        true => read(path, most),
        false => Err(io::Error::other("it is not a regular file")),
    }
}

/// Without the marks that editors and git may add.
pub fn text(bytes: Vec<u8>) -> io::Result<String> {
    let text = String::from_utf8(bytes).ok();
    let text = text.filter(|it| !it.contains('\0'));
    let text = text.ok_or_else(|| io::Error::other("it is not UTF-8 text; save it as that"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// The line, from 1, on which git has marked a merge conflict.
pub fn conflict(text: &str) -> Option<usize> {
    let index = text.lines().position(|it| it.starts_with("<<<<<<<"))?;
    Some(index + 1)
}

pub struct Excess {
    pub offset: usize,
    pub cause: String,
    pub remedy: &'static str,
}

/// Where TOML passes the bounds within which its parser takes well under 1 GiB.
pub fn toml_excess(text: &str) -> Option<Excess> {
    // The parser bounds brackets and a key's dots each alone, and not their product.
    let (mut depth, mut open) = (0, Vec::new());
    let (mut tokens, mut openings) = (0, 0);
    for token in Source::new(text).lex() {
        match token.kind() {
            TokenKind::Whitespace => continue,
            TokenKind::Dot => (depth, openings) = (depth + 1, openings + 1),
            TokenKind::LeftCurlyBracket | TokenKind::LeftSquareBracket => {
                (depth, openings) = (depth + 1, openings + 1);
                open.push(depth);
            }
            TokenKind::RightCurlyBracket | TokenKind::RightSquareBracket => _ = open.pop(),
            TokenKind::Comma | TokenKind::Newline => depth = open.last().copied().unwrap_or(0),
            _ => {}
        }
        tokens += 1;
        let too_many = |most: usize, what: &str| {
            let remedy = "move hosts to an `inventory`, and bulky values to files";
            (format!("the file has more than {most} {what}"), remedy)
        };
        let (cause, remedy) = if depth > DEEPEST {
            let cause = format!("this is nested too deeply: more than {DEEPEST} levels");
            (cause, "close each bracket, or flatten it")
        } else if openings > MOST_OPENINGS {
            too_many(MOST_OPENINGS, "brackets and dots outside quotes")
        } else if tokens > MOST_TOKENS {
            too_many(MOST_TOKENS, "words, signs and lines")
        } else {
            continue;
        };
        let offset = token.span().start();
        return Some(Excess {
            offset,
            cause,
            remedy,
        });
    }
    None
}

/// What to do about YAML or JSON that its parser has refused with `message`, if the cause is a usual one.
pub fn remedy(text: &str, message: &str) -> Option<&'static str> {
    let said = message.lines().next().unwrap_or_default();
    let starts = |start: &str| text.lines().any(|line| line.starts_with(start));
    Some(
        if said.contains("recursion limit") || said.contains("Depth {") {
            "it is nested too deeply, so flatten it"
        } else if said.contains("budget breached") || said.contains("limit exceeded") {
            "it has too many values, counting what its aliases stand for, so make it smaller"
        } else if conflict(text).is_some() {
            "resolve the merge conflict"
        } else if starts("```") {
            "remove the Markdown code fence"
        } else if said.contains("tabs disallowed") {
            "indent with spaces, not tabs"
        } else if starts("//") {
            "remove the `//` comment, which neither JSON nor YAML takes"
        } else if text.contains(['“', '”', '\u{a0}', '\u{200b}']) {
            "look for curly quotes, a no-break space or an invisible character"
        } else {
            return None;
        },
    )
}
