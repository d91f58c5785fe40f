//! The kernel of a tree, and the indexes of its modules that `depmod` would write.
//!
//! Modules are decoded once, in a step keyed by their contents. It keeps the index files and a
//! table of the modules, from which an initrd's subset is chosen and indexed.

mod files;
mod module;
mod table;
mod trie;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use kbuild_store::{Blob, Graph, Output, Step, Store, Unit, map_in_order};
use serde::{Deserialize, Serialize};

use crate::content::{Content, ContentReader, PACK_VERSION, Pack, PackWriter, Packed};
use crate::tree::{Node, Tree, join, split};
use module::Module;
pub(super) use module::firmware_of;
use table::Table;

const INDEX: Step = Step {
    kind: "module-index",
    version: 1,
};
const SUBSET: Step = Step {
    kind: "module-subset",
    version: 1,
};

const MODULES: &str = "/usr/lib/modules";
/// What the kernel's own build says about its modules.
const ORDER: &str = "modules.order";
const BUILTIN: &str = "modules.builtin";
const BUILTIN_INFO: &str = "modules.builtin.modinfo";

#[derive(Clone, Debug)]
pub struct Kernel {
    pub version: String,
    pub image: Content,
    /// The [`Table`] of all modules, as JSON.
    table: Blob,
}

/// Finds the tree's one kernel, and adds the files that `depmod` would.
pub fn index(graph: &Graph, tree: &mut Tree) -> Result<Kernel> {
    let (version, image) = find_kernel(tree)?;
    let directory = tree.resolve(&join(MODULES, &version))?;
    let sources: Vec<(&str, &Content)> = (tree.below(&directory))
        .filter_map(|(path, _)| {
            let relative = path.strip_prefix(&directory)?.strip_prefix('/')?;
            let is_source =
                module::is_module(relative) || [ORDER, BUILTIN, BUILTIN_INFO].contains(&relative);
            Some((relative, is_source.then(|| tree.content(path).ok())??))
        })
        .collect();
    let digests: Vec<_> = sources.iter().map(|(path, c)| (path, c.digest())).collect();
    let work = || {
        let table = read_table(graph, &sources)
            .with_context(|| format!("cannot index the modules in {directory}"))?;
        Ok(Indexed {
            table: graph.store().put(&serde_json::to_vec(&table)?)?,
            files: IndexFiles::of(graph.store(), &table)?,
        })
    };
    let indexed = graph.run(INDEX, &(PACK_VERSION, digests), work)?.value;
    indexed.files.add_to(tree, &directory)?;
    Ok(Kernel {
        version,
        image,
        table: indexed.table,
    })
}

impl Kernel {
    /// Adds to `target` the indexes of the `wanted` modules and of all that they need. Returns the
    /// paths of those modules, which the caller has to copy.
    pub(super) fn index_subset(
        &self,
        graph: &Graph,
        wanted: &[String],
        target: &mut Tree,
    ) -> Result<Vec<String>> {
        let work = || {
            let table: Table = serde_json::from_slice(&graph.store().read(self.table)?)?;
            let table = table.subset(wanted);
            Ok(Subset {
                files: IndexFiles::of(graph.store(), &table)?,
                paths: table.modules.into_iter().map(|m| m.path).collect(),
            })
        };
        let inputs = (PACK_VERSION, INDEX.version, self.table, wanted);
        let subset = graph.run(SUBSET, &inputs, work)?.value;
        let directory = join(MODULES, &self.version);
        subset.files.add_to(target, &directory)?;
        Ok(subset.paths.iter().map(|p| join(&directory, p)).collect())
    }

    /// Where the kernel's build describes its built-in modules, if it does.
    pub(super) fn builtin_lists(&self) -> [String; 2] {
        [BUILTIN, BUILTIN_INFO].map(|name| format!("{MODULES}/{}/{name}", self.version))
    }
}

fn find_kernel(tree: &Tree) -> Result<(String, Content)> {
    let versions: Vec<&str> = (tree.children("/boot"))
        .filter(|(_, node)| node.content().is_some())
        .filter_map(|(path, _)| split(path).1.strip_prefix("vmlinuz-"))
        .collect();
    let version = match versions[..] {
        [version] => version,
        [] => bail!(
            "the image has no kernel (/boot/vmlinuz-VERSION); add a linux-image package to it"
        ),
        _ => bail!(
            "the image has several kernels ({}); keep only one linux-image package in it",
            versions.join(", ")
        ),
    };
    let directory = join(MODULES, version);
    if !tree.follow(&directory).is_some_and(Node::is_directory) {
        bail!("the image has kernel {version} but no {directory}; add the package of its modules");
    }
    let image = tree.content(&format!("/boot/vmlinuz-{version}"))?;
    Ok((version.to_owned(), image.clone()))
}

fn read_table(graph: &Graph, sources: &[(&str, &Content)]) -> Result<Table> {
    let reader = ContentReader::new(graph.store());
    let text = |name: &str| match sources.iter().find(|(path, _)| *path == name) {
        Some((_, content)) => reader.text(name, content),
        None => Ok(String::new()),
    };
    let mut files = sources.to_vec();
    files.retain(|(path, _)| module::is_module(path));
    files.sort_by_key(|(_, content)| std::cmp::Reverse(content.size()));
    let total = files.len() as u64;
    let task = (graph.progress()).task("Indexing kernel modules", total, Unit::Items);
    let modules = map_in_order(&files, |(path, content)| {
        let module = (reader.read(content)).and_then(|file| Module::read(path, &file));
        task.advance(1);
        module.with_context(|| format!("{path} is not a readable kernel module"))
    })?;
    Ok(Table::link(
        modules,
        &text(ORDER)?,
        &text(BUILTIN)?,
        &text(BUILTIN_INFO)?,
    ))
}

#[derive(Serialize, Deserialize)]
struct IndexFiles {
    pack: Pack,
    files: Vec<(String, Packed)>,
}

impl IndexFiles {
    fn of(store: &Store, table: &Table) -> Result<Self> {
        let mut writer = PackWriter::new(store)?;
        let mut files = Vec::new();
        for (name, bytes) in files::render(table)? {
            let packed = writer.add(bytes.len() as u64, &mut bytes.as_slice())?;
            files.push((name.to_owned(), packed));
        }
        let pack = writer.finish()?;
        Ok(Self { pack, files })
    }

    fn add_to(self, tree: &mut Tree, directory: &str) -> Result<()> {
        let pack = Arc::new(self.pack);
        for (name, file) in self.files {
            let content = Content::Packed(pack.clone(), file);
            tree.insert(&join(directory, &name), Node::file(content, 0o644))?;
        }
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct Indexed {
    table: Blob,
    files: IndexFiles,
}

impl Output for Indexed {
    fn objects(&self) -> Vec<Blob> {
        [self.files.pack.objects(), vec![self.table]].concat()
    }
}

#[derive(Serialize, Deserialize)]
struct Subset {
    paths: Vec<String>,
    files: IndexFiles,
}

impl Output for Subset {
    fn objects(&self) -> Vec<Blob> {
        self.files.pack.objects()
    }
}
