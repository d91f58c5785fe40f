//! Files as people save them, read into trees whose every field knows whether it was used.

mod marks;
mod node;
mod read;
mod unread;
mod yaml;

use std::collections::HashMap;

pub use node::{Node, Stop};
pub use unread::report_unread;

use super::note::{Note, Notes, Severity};
use crate::cluster::{Invalid, SshKey, holds_private_key};

/// The most bytes that a file may have.
pub const SIZE_LIMIT: usize = 32 << 20;

/// The kind of the object that a `.pub` file is read as. Its lines are in `keys`.
pub const PUBLIC_KEYS: &str = "PublicKeys";

/// The label that ties one of kOps' objects to its cluster, as a namespace does elsewhere.
pub const KOPS_CLUSTER: &str = "kops.k8s.io/cluster";

/// A YAML or JSON file, or one of ssh public keys.
pub struct Source {
    pub name: String,
    pub bytes: Vec<u8>,
    /// A server's listing: it has no lines to speak of, and nobody chose what is in it.
    pub is_live: bool,
    /// The kubeconfig's context that led to that server, which the spec then names too.
    pub context: Option<String>,
}

impl Source {
    pub fn new(name: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        Self {
            name: name.into(),
            bytes: bytes.into(),
            is_live: false,
            context: None,
        }
    }
}

/// A mistake in a file's text.
struct Flaw {
    line: usize,
    invalid: Invalid,
}

impl Flaw {
    fn new(line: usize, cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        let invalid = Invalid::new(cause, remedy);
        Self { line, invalid }
    }
}

/// The objects in a file, with lists opened.
pub fn documents(source: &Source, notes: &Notes) -> Vec<Node> {
    let say = |severity, Flaw { line, invalid }| {
        notes.add(Note::new(severity, &source.name, line, invalid));
    };
    let text = decode(&source.bytes).and_then(with_keys_as_object);
    if let Some((severity, flaw)) = text.as_deref().ok().and_then(without_objects) {
        say(severity, flaw);
        return Vec::new();
    }
    let parsed = match text.and_then(|text| yaml::parse(&text, 0)) {
        Ok(parsed) => parsed,
        Err(flaw) => {
            say(Severity::Error, flaw);
            return Vec::new();
        }
    };
    for flaw in parsed.overridden {
        say(Severity::Loss, flaw);
    }
    let mut objects = Vec::new();
    for item in parsed.documents {
        open(Node::root(item, source, notes), &mut objects);
    }
    objects
}

/// What to say of a file that people give beside the objects, and that holds none.
fn without_objects(text: &str) -> Option<(Severity, Flaw)> {
    let Some(first) = text.trim_start().lines().next() else {
        let remedy = "if it should hold something, export it again";
        return Some((Severity::Remark, Flaw::new(0, "the file is empty", remedy)));
    };
    let has = |name: &str| {
        let mut titles = first.split([',', ';', '\t']);
        titles.any(|it| it.trim_matches([' ', '"']).eq_ignore_ascii_case(name))
    };
    ["hostname", "mac", "ip_address"]
        .into_iter()
        .all(has)
        .then(|| {
            let cause = "EKS Anywhere's list of hardware is not carried over";
            let remedy = "leave its Hardware objects in the cluster; to have kbuild install the \
                      machines instead, name this file as a pool's `inventory`";
            (Severity::Loss, Flaw::new(1, cause, remedy))
        })
}

fn with_keys_as_object(text: String) -> Result<String, Flaw> {
    let lines = text.lines().map(str::trim);
    let mut lines = lines
        .filter(|it| !it.is_empty() && !it.starts_with('#'))
        .peekable();
    match lines.peek() {
        Some(first) if first.starts_with("-----") && holds_private_key(first) => Err(Flaw::new(
            1,
            "this is a private key",
            "give its `.pub` file",
        )),
        Some(first) if first.parse::<SshKey>().is_ok() => Ok(
            serde_json::json!({ "kind": PUBLIC_KEYS, "keys": Vec::from_iter(lines) }).to_string(),
        ),
        _ => Ok(text),
    }
}

fn open(document: Node, objects: &mut Vec<Node>) {
    let list = match document.kind().ends_with("List") {
        true => document.get("items"),
        false => document.clone(),
    };
    if list.is_list() || !list.exists() {
        for item in list.items() {
            open(item.into_root(), objects);
        }
    } else if document.is_map() && !document.is_empty() {
        objects.push(document);
    } else if !document.is_empty() {
        let remedy = "give YAML or JSON objects, each with `apiVersion` and `kind`";
        document.refuse("this is plain text, not an object", remedy);
    }
}

/// Of objects with one name, the last counts, as it would if they were applied in order.
pub fn without_repeats(documents: Vec<Node>) -> Vec<Node> {
    let mut kept: Vec<Node> = Vec::new();
    let mut places = HashMap::new();
    for document in documents {
        let owner = document.at("metadata.labels").get(KOPS_CLUSTER);
        let identity = [
            owner.peek().unwrap_or_default(),
            document.group(),
            document.kind(),
            document.namespace(),
            document.name(),
        ];
        let place = *places
            .entry(identity.map(str::to_owned))
            .or_insert(kept.len());
        match kept.get_mut(place).filter(|_| !document.name().is_empty()) {
            Some(earlier) => {
                if !earlier.same_as(&document) && earlier.kind() != "Secret" {
                    let cause = "a later object has the same name, and is taken instead";
                    earlier.note(Severity::Loss, cause, "remove one of the two");
                }
                *earlier = document;
            }
            None => kept.push(document),
        }
    }
    kept
}

fn decode(bytes: &[u8]) -> Result<String, Flaw> {
    if bytes.len() > SIZE_LIMIT {
        let cause = format!("the file is larger than {} MiB", SIZE_LIMIT >> 20);
        return Err(Flaw::new(0, cause, "give only one cluster's objects"));
    }
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let units: Vec<_> = pairs.iter().copied().map(unit).collect();
        let text = String::from_utf16(&units).ok().filter(|_| odd.is_empty());
        text.ok_or_else(|| Flaw::new(0, "the file is not valid UTF-16", "save it as UTF-8"))
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [_, 0, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, ..] => utf16(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).map_err(|error| {
            let valid = &bytes[..error.utf8_error().valid_up_to()];
            let cause = "the file is not UTF-8 from here on; it may be Latin-1, or compressed";
            Flaw::new(
                valid.split(|b| *b == b'\n').count(),
                cause,
                "save it as UTF-8 text",
            )
        })?,
    };
    // Files that were joined have a byte order mark at each joint.
    let text = text
        .trim_start_matches('\u{feff}')
        .replace("\n\u{feff}", "\n");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
