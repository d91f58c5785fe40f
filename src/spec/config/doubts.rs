//! A `source` is copied byte for byte. These are the bytes that nobody can have meant.

use crate::cluster::Invalid;
use crate::document;
use crate::spec::reader::Field;

/// Larger files are seldom edited by hand.
const MOST_BYTES: usize = 1 << 20;
const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1";
const KEEP_LF: &str =
    "save it with LF, and keep git from changing that with `eol=lf` in .gitattributes";

/// `None` if it is refused. `given` names the file.
pub fn check(given: &Field, bytes: &[u8], is_unit: bool, is_template: bool) -> Option<()> {
    let name = given.as_written();
    if is_unit && bytes.contains(&0) {
        let cause = format!("{name} is UTF-16 or binary, which systemd cannot read");
        return given.place.error(Invalid::new(cause, "save it as UTF-8"));
    }
    if bytes.len() > MOST_BYTES {
        return Some(());
    }
    let text = String::from_utf8_lossy(bytes);
    let warn = |what: &str, remedy: &str| given.place.warn(format!("{name} {what}"), remedy);
    let first_line = text.split('\n').next().unwrap_or_default();
    if let Some(line) = document::conflict(&text).filter(|_| text.contains("\n>>>>>>>")) {
        warn(
            &format!("has a merge conflict at line {line}"),
            "resolve it",
        );
    } else if text.starts_with(LFS_POINTER) {
        warn("only points to a file in Git LFS", "run `git lfs pull`");
    } else if is_unit && text.contains('\r') && !text.contains('\n') {
        warn(
            "ends its lines in CR alone, so its `[Install]` is not seen",
            "save it with LF",
        );
    } else if is_unit && text.is_empty() {
        warn(
            "is empty, which masks the unit",
            "restore it, or write `mask = true`",
        );
    } else if is_template {
        // Its byte order mark and CRs are taken out.
    } else if text.starts_with("\u{feff}#!") {
        warn(
            "has a byte order mark before `#!`, so it cannot be run",
            "save it without one",
        );
    } else if first_line.starts_with("#!") && first_line.ends_with('\r') {
        warn(
            "is a script with CRLF line ends, so it cannot be run",
            KEEP_LF,
        );
    }
    Some(())
}
