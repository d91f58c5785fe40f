//! Runs an image's own programs on a copy of its tree, with no network and none of the host's files.
//!
//! ```text
//! kbuild                   sends the tree and the scripts down a pipe, and packs what comes back
//! └ kbuild --sandbox       makes the user and process namespaces, and waits
//!   └ kbuild --sandbox     process 1: holds the tree in a tmpfs, and traces the scripts
//! ```
//!
//! Only the caller's own user is mapped, as root, so that no privilege or range of IDs is needed.
//! Other owners are pretended (see [`owners`]), also for a real root: all callers get the same tree.

mod confine;
mod files;
mod helper;
mod kept;
mod kernel;
mod owners;
mod protocol;
mod trace;

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kbuild_store::{Blob, Digest, Graph, Output, Store};
use serde::{Deserialize, Serialize};

pub use helper::serve_if_asked;
pub use protocol::Script;

use crate::Arch;
use crate::content::{Content, ContentReader, Pack, PackWriter, Packed};
use crate::install::pattern;
use crate::tree::{Kind, Node, Tree};
use kept::Fate;
use protocol::{CAPABILITY, Entry, Order, Reply, Shape};

/// How much of the scripts' output a failure shows.
const LAST_LINES: usize = 20;
const MAX_BYTES: u64 = 64 << 30;

/// What scripts did to a tree.
#[derive(Serialize, Deserialize)]
pub struct Changes {
    pack: Arc<Pack>,
    removed: Vec<String>,
    /// Each directory before what it holds.
    written: Vec<(Entry, Option<Packed>)>,
    private_keys: Vec<String>,
}

impl Output for Changes {
    fn objects(&self) -> Vec<Blob> {
        self.pack.objects()
    }
}

impl Changes {
    pub fn apply(self, graph: &Graph, tree: &mut Tree) -> Result<()> {
        for path in &self.removed {
            tree.remove(path);
        }
        for (entry, file) in self.written {
            let kind = match (entry.shape, file) {
                (_, Some(file)) => Kind::File(Content::Packed(self.pack.clone(), file)),
                (Shape::Link(target), _) => Kind::Symlink(target),
                _ => Kind::Directory,
            };
            let mut node = Node::new(kind, entry.mode);
            (node.uid, node.gid) = entry.owner;
            // The sandbox holds no other attribute, so it has changed no other.
            node.xattrs = (tree.get(&entry.path).map(|old| old.xattrs.clone())).unwrap_or_default();
            node.xattrs.remove(CAPABILITY);
            (node.xattrs).extend(entry.capability.map(|value| (CAPABILITY.to_owned(), value)));
            tree.insert(&entry.path, node)?;
        }
        for path in &self.private_keys {
            graph.progress().warn(&format!(
                "the private key {path} is left out of the image, which every node and the cache \
                 would share; make it on the node, or give it as a `secret` in a pool's files"
            ));
        }
        Ok(())
    }
}

/// The sandbox has no emulator.
pub fn check_arch(image: Arch) -> Result<()> {
    let host = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    ensure!(
        host == image.name(),
        "`run_scripts` and `commands` run the image's own programs, which are for {image}, and this \
         machine is {host}; build it on an {image} machine, and share it with `kbuild cache push`"
    );
    Ok(())
}

/// Changes whenever anything that a script could see of `tree` does.
pub fn digest_of(tree: &Tree) -> Result<Digest> {
    let mut hasher = blake3::Hasher::new();
    for (path, node) in tree.iter() {
        let content = node.content().map(Content::digest);
        hasher.update(&serde_json::to_vec(&(Entry::of(path, node), content))?);
    }
    Ok(hasher.finalize().into())
}

/// Runs `scripts` in order. What they do to paths that match `ignored` is not kept.
pub fn run(graph: &Graph, tree: &Tree, scripts: &[Script], ignored: &[&str]) -> Result<Changes> {
    let mut child = helper::command(helper::OWN_PROGRAM, helper::OUTER)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot start the sandbox")?;
    let (Some(orders), Some(replies), Some(output)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        bail!("the sandbox has no pipes");
    };
    let (sent, received, lines) = std::thread::scope(|scope| {
        let sender = scope.spawn(|| send(graph.store(), tree, scripts, orders));
        let listener = scope.spawn(|| last_lines(graph, output));
        let received = receive(graph.store(), replies, ignored);
        if received.is_err() {
            // It may have ended already.
            let _ = child.kill();
        }
        (joined(sender), received, joined(listener))
    });
    let status = child.wait()?;
    // A closed pipe follows from the sandbox's own failure, which says more.
    let is_closed = |error: &anyhow::Error| {
        (error.downcast_ref::<io::Error>()).is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe)
    };
    sent.or_else(|error| {
        if is_closed(&error) {
            Ok(())
        } else {
            Err(error)
        }
    })?;
    match received? {
        Ok(changes) => Ok(changes),
        Err(Some(cause)) => bail!("{cause}{lines}"),
        Err(None) => {
            bail!("the sandbox ended early ({status}); it may have run out of memory{lines}")
        }
    }
}

fn joined<T>(thread: std::thread::ScopedJoinHandle<T>) -> T {
    (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn send(store: &Store, tree: &Tree, scripts: &[Script], pipe: impl Write) -> Result<()> {
    let (reader, mut pipe) = (ContentReader::new(store), BufWriter::new(pipe));
    for (path, node) in tree.iter() {
        protocol::write(&mut pipe, &Order::Put(Entry::of(path, node)))?;
        if let Some(content) = node.content() {
            reader.copy(content, &mut pipe)?;
        }
    }
    protocol::write(&mut pipe, &Order::Run(scripts.to_vec()))?;
    Ok(pipe.flush()?)
}

/// The changes, or else the cause of the sandbox's failure, if it gave one.
fn receive(
    store: &Store,
    pipe: impl Read,
    ignored: &[&str],
) -> Result<Result<Changes, Option<String>>> {
    let (mut pipe, mut pack) = (BufReader::new(pipe), PackWriter::new(store)?);
    let (mut removed, mut written, mut private_keys) = (Vec::new(), Vec::new(), Vec::new());
    let fate_of = |path: &str| match ignored.iter().any(|it| pattern::matches(it, path)) {
        true => Fate::Dropped,
        false => kept::fate(path),
    };
    let mut total = 0_u64;
    loop {
        let entry = match protocol::read(&mut pipe)? {
            None => return Ok(Err(None)),
            Some(Reply::Failed(cause)) => return Ok(Err(Some(cause))),
            Some(Reply::Done) => break,
            Some(Reply::Removed(path)) => {
                removed.extend((fate_of(&path) != Fate::Dropped).then_some(path));
                continue;
            }
            Some(Reply::Written(entry)) => entry,
        };
        let fate = fate_of(&entry.path);
        let Shape::File(size) = entry.shape else {
            written.extend((fate != Fate::Dropped).then_some((entry, None)));
            continue;
        };
        total = total.saturating_add(size);
        ensure!(total <= MAX_BYTES, "the scripts wrote more than 64 GiB");
        let (mut bytes, mut start) = ((&mut pipe).take(size), Vec::new());
        (&mut bytes).take(kept::KEY_START).read_to_end(&mut start)?;
        match fate {
            Fate::Dropped | Fate::Cache => {}
            Fate::Reset(text) => {
                let file = pack.add(text.len() as u64, &mut text.as_bytes())?;
                written.push((entry, Some(file)));
            }
            Fate::Kept if kept::is_private_key(&start) => private_keys.push(entry.path),
            Fate::Kept => {
                let file = pack.add(size, &mut Read::chain(&start[..], &mut bytes))?;
                written.push((entry, Some(file)));
            }
        }
        io::copy(&mut bytes, &mut io::sink())?;
    }
    Ok(Ok(Changes {
        pack: Arc::new(pack.finish()?),
        removed,
        written,
        private_keys,
    }))
}

/// Passes on all of the scripts' output as detail, and gives its end, set off for a message.
fn last_lines(graph: &Graph, pipe: impl Read) -> String {
    let (mut pipe, mut last) = (BufReader::new(pipe), VecDeque::new());
    let mut line = Vec::new();
    while let Ok(1..) = (&mut pipe).take(4096).read_until(b'\n', &mut line) {
        let text = String::from_utf8_lossy(line.trim_ascii_end()).replace(char::is_control, " ");
        graph.progress().detail(&text);
        if last.len() == LAST_LINES {
            last.pop_front();
        }
        last.push_back(format!("\n  | {text}"));
        line.clear();
    }
    last.into_iter().collect()
}
