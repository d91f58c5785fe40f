//! Numbers, lists and others' text, as messages show them.

/// "1 pool", "2 pools".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// "a, b and 3 more".
pub fn some_of<'a>(names: impl ExactSizeIterator<Item = &'a str>, shown: usize) -> String {
    let more = names.len().saturating_sub(shown);
    let names = Vec::from_iter(names.take(shown)).join(", ");
    match more {
        0 => names,
        _ => format!("{names} and {more} more"),
    }
}

/// What a host says must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\t', " ")
}

/// The same for a failure that quotes a log: its later lines are indented, so none passes for kbuild's.
pub fn quoted_lines(text: &str) -> String {
    Vec::from_iter(text.trim_end().lines().map(printable)).join("\n    | ")
}
