//! A file tree as plain data. Nothing here touches the host's file system.
//!
//! Paths are absolute and normal (`/usr/bin/ls`; the root is `/`), and every entry's parent is a
//! directory of the tree. Links are followed inside the tree, so no path can lead out of it.

use std::collections::BTreeMap;
use std::ops::Bound;

use anyhow::{Context, Result, bail, ensure};

use crate::content::Content;

/// The kernel's own limits.
const MAX_LINKS: usize = 40;
const MAX_NAME: usize = 255;
pub(crate) const MAX_PATH: usize = 4095;
/// One deep path stands for all its directories, so these count what is made, not what is asked for.
const MAX_ENTRIES: usize = 2_000_000;
const MAX_PATH_BYTES: usize = 256 << 20;

#[derive(Clone, Debug)]
pub struct Node {
    pub kind: Kind,
    /// Permission bits, with setuid, setgid and sticky.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    /// Extended attributes by their full names, such as `security.capability`.
    pub xattrs: BTreeMap<String, Vec<u8>>,
}

/// A hard link in a package becomes a second file with the same content, which is stored once.
#[derive(Clone, Debug)]
pub enum Kind {
    Directory,
    File(Content),
    Symlink(String),
}

impl Node {
    /// A node that root owns.
    pub fn new(kind: Kind, mode: u16) -> Self {
        Self {
            kind,
            mode,
            uid: 0,
            gid: 0,
            xattrs: BTreeMap::new(),
        }
    }

    pub fn directory() -> Self {
        Self::new(Kind::Directory, 0o755)
    }

    pub fn file(content: impl Into<Content>, mode: u16) -> Self {
        Self::new(Kind::File(content.into()), mode)
    }

    pub fn symlink(target: impl Into<String>) -> Self {
        Self::new(Kind::Symlink(target.into()), 0o777)
    }

    pub fn is_directory(&self) -> bool {
        matches!(self.kind, Kind::Directory)
    }

    pub fn content(&self) -> Option<&Content> {
        match &self.kind {
            Kind::File(content) => Some(content),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Tree {
    nodes: BTreeMap<String, Node>,
    /// Of all the paths that it has ever held.
    path_bytes: usize,
}

impl Default for Tree {
    fn default() -> Self {
        Self {
            nodes: BTreeMap::from([("/".to_owned(), Node::directory())]),
            path_bytes: 0,
        }
    }
}

/// A path's directory and last name.
pub fn split(path: &str) -> (&str, &str) {
    match path.rsplit_once('/') {
        Some(("", name)) => ("/", name),
        Some(parts) => parts,
        None => ("/", path),
    }
}

pub fn join(directory: &str, name: &str) -> String {
    format!("{}/{name}", directory.trim_end_matches('/'))
}

impl Tree {
    /// Every entry in byte order of its path, which puts a directory before what it holds.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Node)> {
        self.nodes.iter().map(|(path, node)| (path.as_str(), node))
    }

    /// For changes of owner or mode: a node's kind must stay.
    pub fn nodes_mut(&mut self) -> impl Iterator<Item = &mut Node> {
        self.nodes.values_mut()
    }

    /// Everything below `directory`, at any depth, under its real path.
    pub fn below(&self, directory: &str) -> impl Iterator<Item = (&str, &Node)> + use<'_> {
        let real = self.resolve(directory);
        let prefix = join(real.as_deref().unwrap_or(directory), "");
        self.nodes
            .range((Bound::Excluded(prefix.clone()), Bound::Unbounded))
            .take_while(move |(path, _)| path.starts_with(&prefix))
            .map(|(path, node)| (path.as_str(), node))
    }

    /// What `directory` itself holds, under its real path.
    pub fn children(&self, directory: &str) -> impl Iterator<Item = (&str, &Node)> + use<'_> {
        let real = self.resolve(directory).unwrap_or_default();
        self.below(directory)
            .filter(move |(path, _)| split(path).0 == real)
    }

    /// The entry at `path`. A link at the end is not followed.
    pub fn get(&self, path: &str) -> Option<&Node> {
        self.nodes.get(&self.locate(path).ok()?)
    }

    pub fn get_mut(&mut self, path: &str) -> Option<&mut Node> {
        self.nodes.get_mut(&self.locate(path).ok()?)
    }

    /// The entry that `path` leads to, through every link.
    pub fn follow(&self, path: &str) -> Option<&Node> {
        self.nodes.get(&self.resolve(path).ok()?)
    }

    /// The content of the file that `path` leads to.
    pub fn content(&self, path: &str) -> Result<&Content> {
        self.follow(path)
            .and_then(Node::content)
            .with_context(|| format!("the image has no file {path}"))
    }

    /// Where the entry `path` lies or would lie, once links among its directories are followed.
    pub fn locate(&self, path: &str) -> Result<String> {
        match split(path) {
            (_, "" | "." | "..") => self.resolve(path),
            (directory, name) => Ok(join(&self.resolve(directory)?, name)),
        }
    }

    /// Where `path` leads once every link is followed. That place need not exist.
    pub fn resolve(&self, path: &str) -> Result<String> {
        if self.nodes.get(path).is_some_and(Node::is_directory) {
            return Ok(path.to_owned());
        }
        let mut reached = String::new();
        let mut ahead: Vec<&str> = path.rsplit('/').collect();
        let mut links = 0;
        while let Some(name) = ahead.pop() {
            let parent = reached.len();
            match name {
                "" | "." => continue,
                ".." => {
                    reached.truncate(reached.rfind('/').unwrap_or(0));
                    continue;
                }
                _ => reached.extend(["/", name]),
            }
            if let Some(Kind::Symlink(target)) = self.nodes.get(&reached).map(|node| &node.kind) {
                links += 1;
                ensure!(links <= MAX_LINKS, "{path} leads into a loop of links");
                reached.truncate(if target.starts_with('/') { 0 } else { parent });
                ahead.extend(target.rsplit('/'));
            }
        }
        Ok(if reached.is_empty() {
            "/".into()
        } else {
            reached
        })
    }

    /// Puts `node` at `path`, making missing directories, and returns where it went.
    ///
    /// A directory put on a directory keeps its contents, and put on a link to a directory goes
    /// where the link leads, as with dpkg. Anything else replaces what was there, unless that is
    /// a directory with entries.
    pub fn insert(&mut self, path: &str, node: Node) -> Result<String> {
        let mut real = self.locate(path)?;
        if node.is_directory() && self.follow(&real).is_some_and(Node::is_directory) {
            real = self.resolve(&real)?;
        }
        ensure!(
            real.len() <= MAX_PATH && real.split('/').all(|name| name.len() <= MAX_NAME),
            "{path} is too long: a name may have {MAX_NAME} bytes and a path {MAX_PATH}"
        );
        ensure!(!real.contains('\0'), "{path:?} holds a NUL character");
        if !node.is_directory() && self.nodes.get(&real).is_some_and(Node::is_directory) {
            ensure!(
                real != "/" && self.below(&real).next().is_none(),
                "{path} is a directory that holds other files"
            );
        }
        self.make_directories(split(&real).0)
            .with_context(|| format!("cannot make {path}"))?;
        self.put(&real, node);
        ensure!(
            self.nodes.len() <= MAX_ENTRIES && self.path_bytes <= MAX_PATH_BYTES,
            "the files are over the limit of {MAX_ENTRIES}, or of 256 MiB for all their paths"
        );
        Ok(real)
    }

    /// Removes the entry at `path` and all below it. Returns whether there was one.
    pub fn remove(&mut self, path: &str) -> bool {
        let Some(real) = self.locate(path).ok().filter(|real| real != "/") else {
            return false;
        };
        let Some(removed) = self.nodes.remove(&real) else {
            return false;
        };
        if removed.is_directory() {
            let inside: Vec<String> = self.below(&real).map(|(path, _)| path.into()).collect();
            for path in inside {
                self.nodes.remove(&path);
            }
        }
        true
    }

    fn put(&mut self, real: &str, node: Node) {
        if self.nodes.insert(real.to_owned(), node).is_none() {
            self.path_bytes += real.len();
        }
    }

    fn make_directories(&mut self, real: &str) -> Result<()> {
        match self.nodes.get(real) {
            Some(node) if node.is_directory() => {}
            Some(_) => bail!("{real} is a file, not a directory"),
            None => {
                self.make_directories(split(real).0)?;
                self.put(real, Node::directory());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file() -> Node {
        Node::file(String::from("x"), 0o644)
    }

    fn merged_usr() -> Tree {
        let mut tree = Tree::default();
        tree.insert("/usr/bin/sh", file()).unwrap();
        tree.insert("/bin", Node::symlink("usr/bin")).unwrap();
        tree
    }

    #[test]
    fn a_directory_does_not_replace_a_link_to_one() {
        let mut tree = merged_usr();
        tree.insert("/bin", Node::directory()).unwrap();
        assert_eq!(
            tree.insert("/bin/gadget", file()).unwrap(),
            "/usr/bin/gadget"
        );
        assert!(matches!(tree.get("/bin").unwrap().kind, Kind::Symlink(_)));
        assert!(tree.content("/bin/sh").is_ok());
    }

    #[test]
    fn links_cannot_lead_out_or_loop() {
        let mut tree = merged_usr();
        tree.insert("/up", Node::symlink("../../../etc")).unwrap();
        assert_eq!(tree.insert("/up/passwd", file()).unwrap(), "/etc/passwd");
        tree.insert("/loop", Node::symlink("/loop")).unwrap();
        assert!(tree.insert("/loop/x", file()).is_err());
    }

    #[test]
    fn files_and_directories_do_not_swallow_each_other() {
        let mut tree = merged_usr();
        assert!(tree.insert("/usr/bin/sh/inner", file()).is_err());
        assert!(tree.insert("/usr", file()).is_err());
        assert!(tree.insert("/", file()).is_err());
    }

    #[test]
    fn listing_and_removal_stop_at_the_directory() {
        let mut tree = Tree::default();
        for path in ["/a/b/c", "/a/d", "/a-b", "/a0"] {
            tree.insert(path, file()).unwrap();
        }
        let children: Vec<_> = tree.children("/a").map(|(path, _)| path).collect();
        assert_eq!(children, ["/a/b", "/a/d"]);
        assert_eq!(tree.below("/").count(), 6);
        assert!(tree.remove("/a"));
        let left: Vec<_> = tree.iter().map(|(path, _)| path).collect();
        assert_eq!(left, ["/", "/a-b", "/a0"]);
    }
}
