//! The command line as a whole: its help and manuals, its output, and `doctor`.

mod calls;
mod colour;
mod completions;
mod doctor;
mod help;
mod man;
mod pipes;
mod reference;

use std::fs;
use std::path::{Path, PathBuf};

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

/// A spec with which most commands have something to print, and need no network.
const SPEC: &str = r#"[cluster]
name = "demo"
kubernetes = "1.34"
endpoint = "https://127.0.0.1:1"
[dns]
zone = "example.com"
[pools.control]
role = "control-plane"
hosts = { cp-1 = "127.0.0.1" }
files."/etc/motd" = { text = "hello\n" }
"#;

/// Those below `folder` of the checkout that end in `extension`.
fn files_below(folder: impl AsRef<Path>, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(CHECKOUT).join(folder)).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| match path.is_dir() {
        true => files_below(&path, extension),
        false => vec![path],
    });
    Vec::from_iter(files.filter(|path| path.extension().is_some_and(|it| it == extension)))
}
