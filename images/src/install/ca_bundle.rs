//! The system's trusted certificates, as `update-ca-certificates` gathers them.

use anyhow::Result;

use super::read_text;
use crate::content::ContentReader;
use crate::tree::{Node, Tree, split};

const SHIPPED: &str = "/usr/share/ca-certificates";
const LOCAL: &str = "/usr/local/share/ca-certificates";

/// Runs after all edits, so that it takes in the certificates that a spec adds.
pub fn build(tree: &mut Tree, reader: &ContentReader) -> Result<()> {
    let certificates: Vec<String> = (tree.below(SHIPPED).chain(tree.below(LOCAL)))
        .filter(|(path, _)| path.ends_with(".crt") && tree.content(path).is_ok())
        .map(|(path, _)| path.to_owned())
        .collect();
    if certificates.is_empty() {
        return Ok(());
    }
    let (mut bundle, mut selection) = (String::new(), String::new());
    let mut made = Vec::new();
    for path in &certificates {
        bundle.extend([read_text(tree, reader, path)?.trim_end_matches('\n'), "\n"]);
        if let Some(name) = path.strip_prefix(&format!("{SHIPPED}/")) {
            selection.extend([name, "\n"]);
        }
        let stem = split(path).1.trim_end_matches(".crt");
        let stem = stem.replace([' ', ','], "_").replace(['(', ')'], "=");
        made.push((format!("/etc/ssl/certs/{stem}.pem"), Node::symlink(path)));
    }
    made.push((
        "/etc/ssl/certs/ca-certificates.crt".into(),
        Node::file(bundle, 0o644),
    ));
    made.push((
        "/etc/ca-certificates.conf".into(),
        Node::file(selection, 0o644),
    ));
    for (path, node) in made {
        if tree.get(&path).is_none() {
            tree.insert(&path, node)?;
        }
    }
    Ok(())
}
