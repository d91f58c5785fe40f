//! An installer: an image's own kernel, with an initrd of the image's programs, drivers and firmware.

use std::collections::BTreeSet;
use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kbuild_store::{Blob, Graph, Output, Step, Store, Unit, map_in_order};
use serde::{Deserialize, Serialize};

use super::modules::{self, Kernel};
use super::{initrd, uki};
use crate::content::ContentReader;
use crate::erofs::read::{Holds, walk};
use crate::image::{self, Image, Request};
use crate::secure_boot::{Signer, pe};
use crate::tree::{Kind, Node, Tree};

const PARTS: Step = Step {
    kind: "installer",
    version: 1,
};
/// Kubernetes' programs are larger, and no initrd gets one unasked.
const LARGEST_TOOL: u64 = 16 << 20;

/// The program that does the installing. One that lacks the text `sign` cannot.
#[derive(Serialize)]
pub struct Worker<'a> {
    pub path: &'a str,
    pub sign: &'a str,
    /// The error to give then.
    pub otherwise: &'a str,
}

#[derive(Serialize, Deserialize)]
struct Parts {
    stub: Blob,
    os_release: Blob,
    uname: String,
    initrd: Blob,
    linux: Blob,
}

impl Output for Parts {
    fn objects(&self) -> Vec<Blob> {
        vec![self.stub, self.os_release, self.initrd, self.linux]
    }
}

/// What every machine's program shares.
pub struct Template {
    stub: Vec<u8>,
    os_release: Arc<[u8]>,
    uname: String,
    cmdline: String,
    initrd: Arc<[u8]>,
    linux: Arc<[u8]>,
}

impl Template {
    /// `request` is the image's, with the installer's initrd and kernel arguments. The store must
    /// hold the image's objects.
    pub fn of(graph: &Graph, image: &Image, request: &Request, worker: &Worker) -> Result<Self> {
        let (store, version) = (graph.store(), env!("CARGO_PKG_VERSION"));
        let wanted = (&request.initrd, request.slot_size, request.arch, worker);
        let inputs = (version, image::IMAGE.version, &image.root_hash, wanted);
        let work = || parts(graph, image, request, worker);
        let parts = graph.run(PARTS, &inputs, work)?.value;
        Ok(Self {
            stub: store.read(parts.stub)?,
            os_release: store.read(parts.os_release)?.into(),
            uname: parts.uname,
            cmdline: request.kernel_args.join(" "),
            initrd: store.read(parts.initrd)?.into(),
            linux: store.read(parts.linux)?.into(),
        })
    }

    /// With one more file, at the top of its initrd.
    pub fn program(&self, name: &str, file: &[u8], signer: Option<&dyn Signer>) -> Result<Program> {
        // Linux takes another archive at any multiple of four bytes.
        let mut more = vec![0; self.initrd.len().next_multiple_of(4) - self.initrd.len()];
        more.extend(initrd::of_one_file(name, file)?);
        let sections: [(&str, Vec<Arc<[u8]>>); 5] = [
            (".osrel", vec![self.os_release.clone()]),
            (".cmdline", vec![self.cmdline.as_bytes().into()]),
            (".uname", vec![self.uname.as_bytes().into()]),
            (".initrd", vec![self.initrd.clone(), more.into()]),
            (".linux", vec![self.linux.clone()]),
        ];
        let sizes = (sections.each_ref()).map(|(name, parts)| (*name, size_of_all(parts)));
        let (head, alignment) = uki::extend_stub(&self.stub, &sizes)?;
        let mut program = Program::from(head);
        for (_, parts) in sections {
            program.align(alignment);
            program.0.extend(parts);
        }
        program.align(alignment);
        if let Some(signer) = signer {
            let signed = pe::Signed::of(program.0.concat(), signer)?;
            let rest = program.0[0].get(signed.headers.len()..);
            let rest = rest.context("the EFI stub is cut short")?;
            program.0[0] = [&signed.headers[..], rest].concat().into();
            program.0.push(signed.table.into());
        }
        Ok(program)
    }
}

/// An EFI program. It may hold a secret, so it stays out of the store.
#[derive(Clone)]
pub struct Program(Vec<Arc<[u8]>>);

impl From<Vec<u8>> for Program {
    fn from(bytes: Vec<u8>) -> Self {
        Self(vec![bytes.into()])
    }
}

impl Program {
    pub fn size(&self) -> u64 {
        size_of_all(&self.0)
    }

    /// End to end, they are the program.
    pub fn parts(&self) -> &[Arc<[u8]>] {
        &self.0
    }

    /// Returns how much it filled, which is less than all only at the end.
    pub fn read_at(&self, at: u64, buffer: &mut [u8]) -> usize {
        let (mut skip, mut filled) = (usize::try_from(at).unwrap_or(usize::MAX), 0);
        for part in &self.0 {
            let rest = part.get(skip..).unwrap_or_default();
            skip = skip.saturating_sub(part.len());
            let length = rest.len().min(buffer.len() - filled);
            buffer[filled..][..length].copy_from_slice(&rest[..length]);
            filled += length;
        }
        filled
    }

    fn align(&mut self, unit: u64) {
        let missing = self.size().next_multiple_of(unit) - self.size();
        self.0.push(vec![0; missing as usize].into());
    }
}

fn size_of_all(parts: &[Arc<[u8]>]) -> u64 {
    parts.iter().map(|part| part.len() as u64).sum()
}

fn parts(graph: &Graph, image: &Image, request: &Request, worker: &Worker) -> Result<Parts> {
    let label = format!("Making the installer of image/{}", request.name);
    let _task = graph.progress().task(&label, 0, Unit::Items);
    let store = graph.store();
    let mut tree = tree_of(store, image, &request.initrd.paths)?;
    let reader = ContentReader::new(store);
    let program = reader.read(tree.content(worker.path)?)?;
    let is_able = memchr::memmem::find(&program, worker.sign.as_bytes()).is_some();
    ensure!(is_able, "{}", worker.otherwise);

    let kernel = modules::index(graph, &mut tree)?;
    let mut wanted = image::initrd_request(graph, request, &tree)?;
    (wanted.paths).extend(firmware(graph, &tree, &kernel, &wanted.modules)?);
    let keep = |path: &str| anyhow::Ok(store.put(&reader.read(tree.content(path)?)?)?);
    Ok(Parts {
        stub: keep(&image::stub_path(request.arch))?,
        os_release: keep("/usr/lib/os-release")?,
        initrd: initrd::build(graph, &tree, &kernel, request.arch, &wanted)?,
        linux: store.put(&reader.read(&kernel.image)?)?,
        uname: kernel.version,
    })
}

/// As much of the root as an initrd with `paths` can need. An image from a cache has no packages.
fn tree_of(store: &Store, image: &Image, paths: &[String]) -> Result<Tree> {
    let is_needed = |path: &str, size: u64| {
        let is_under = |folder: &str| path.starts_with(folder);
        (is_under("/usr/lib/") && !is_under("/usr/lib/python"))
            || is_under("/boot/")
            || (size <= LARGEST_TOOL
                && ["/etc/", "/usr/bin/", "/usr/sbin/"]
                    .into_iter()
                    .any(is_under))
            || (paths.iter()).any(|asked| is_under(asked.split('*').next().unwrap_or(asked)))
    };
    let mut tree = Tree::default();
    walk(&image.root.open(store)?, |entry| {
        let kind = match entry.holds {
            Holds::Directory => Kind::Directory,
            Holds::Link(target) => Kind::Symlink(target),
            Holds::File(mut data) if is_needed(&entry.path, data.size) => {
                let mut bytes = vec![0; usize::try_from(data.size)?];
                data.read_exact(&mut bytes)?;
                Kind::File(bytes.into())
            }
            Holds::File(_) => return Ok(()),
        };
        tree.insert(&entry.path, Node::new(kind, entry.mode))?;
        Ok(())
    })?;
    Ok(tree)
}

/// The files of the root that the `wanted` modules name.
fn firmware(graph: &Graph, root: &Tree, kernel: &Kernel, wanted: &[String]) -> Result<Vec<String>> {
    const FOLDER: &str = "/usr/lib/firmware";
    if root.below(FOLDER).next().is_none() {
        return Ok(Vec::new());
    }
    let reader = ContentReader::new(graph.store());
    let modules = kernel.index_subset(graph, wanted, &mut Tree::default())?;
    let named = map_in_order(&modules, |path| {
        modules::firmware_of(path, &reader.read(root.content(path)?)?)
    })?;
    let named = BTreeSet::from_iter(named.into_iter().flatten());
    let spellings = |name: String| ["", ".xz", ".zst"].map(|end| format!("{FOLDER}/{name}{end}"));
    let paths = named.into_iter().flat_map(spellings);
    Ok(paths.filter(|path| root.content(path).is_ok()).collect())
}
