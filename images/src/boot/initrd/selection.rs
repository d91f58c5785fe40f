//! Copies paths from the root tree so that they lead to the same files as they did there.

use anyhow::Result;

use crate::boot::glob;
use crate::tree::{Kind, Node, Tree, join, split};

pub struct Selection<'a> {
    pub root: &'a Tree,
    pub tree: Tree,
}

impl<'a> Selection<'a> {
    pub fn new(root: &'a Tree) -> Self {
        let tree = Tree::default();
        Self { root, tree }
    }

    /// Adds what `pattern` matches, and all below it. Returns whether there was anything.
    pub fn add(&mut self, pattern: &str) -> Result<bool> {
        let (directory, name) = split(pattern);
        if !name.contains('*') {
            return self.add_recursively(pattern);
        }
        let mut found = false;
        for (path, _) in self.root.children(directory) {
            if glob::matches(name, split(path).1) {
                found |= self.add_recursively(&join(directory, split(path).1))?;
            }
        }
        Ok(found)
    }

    fn add_recursively(&mut self, path: &str) -> Result<bool> {
        if self.root.get(path).is_some_and(Node::is_directory) {
            for (inner, _) in self.root.below(path) {
                self.add_entry(inner)?;
            }
        }
        self.add_entry(path)
    }

    /// Adds the entry at `path`, each directory and link on the way, and where it leads if it is a
    /// link. Returns whether there is one. A link may lead nowhere, as those to `/dev/null` do.
    pub fn add_entry(&mut self, path: &str) -> Result<bool> {
        if self.root.get(path).is_none() {
            return Ok(false);
        }
        // Refuses loops, so that the walk ends.
        self.root.resolve(path)?;
        let mut reached = String::from("/");
        let mut ahead: Vec<&str> = path.rsplit('/').collect();
        while let Some(name) = ahead.pop() {
            let next = match name {
                "" | "." => continue,
                ".." => split(&reached).0.to_owned(),
                _ => join(&reached, name),
            };
            let Some(node) = self.root.get(&next) else {
                break;
            };
            if self.tree.get(&next).is_none() {
                self.tree.insert(&next, node.clone())?;
            }
            match &node.kind {
                Kind::Symlink(target) => {
                    if target.starts_with('/') {
                        reached.truncate(1);
                    }
                    ahead.extend(target.rsplit('/'));
                }
                _ => reached = next,
            }
        }
        Ok(true)
    }
}
