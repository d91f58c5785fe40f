//! The whole way from a request to a disk, as one step of the build graph.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kbuild_store::download::Sha256;
use kbuild_store::{Blob, Built, Digest, Graph, Output, Pieces, Step, Unit};
use serde::{Deserialize, Serialize};

use crate::boot::initrd::{self, InitrdRequest};
use crate::boot::modules::{self, Kernel};
use crate::boot::uki::{self, UkiParts};
use crate::containers::{self, Preloaded};
use crate::content::{ContentReader, PACK_VERSION};
use crate::disk::{self, DiskRequest, Layout};
use crate::install::{self, Entry, Installed, Programs, Setup, Source};
use crate::inventory::Inventory;
use crate::listing::{self, Listing};
use crate::tree::{Node, Tree};
use crate::{Arch, erofs, sandbox};

/// Raise the version with any change to this crate that changes a disk's bytes.
pub const IMAGE: Step = Step {
    kind: "image",
    version: 4,
};
const EFI_PROGRAMS: &str = "/usr/lib/systemd/boot/efi";

/// All that an image's bytes depend on.
#[derive(Clone, Debug, Serialize)]
pub struct Request {
    /// For messages only: images that differ just in name are one image.
    #[serde(skip)]
    pub name: String,
    pub arch: Arch,
    /// Each package's SHA-256, by name.
    pub packages: BTreeMap<String, String>,
    pub programs: Vec<Programs>,
    pub setup: Setup,
    pub containers: Vec<Preloaded>,
    pub initrd: Initrd,
    pub kernel_args: Vec<String>,
    pub slot_size: u64,
    pub disk_size: Option<u64>,
}

impl Request {
    /// The key of the step that builds it.
    pub fn key(&self) -> Result<Digest> {
        IMAGE.key(&self.inputs())
    }

    /// With the object of each file that is named by URL.
    fn with_files(&self, files: &BTreeMap<Sha256, Blob>) -> Self {
        let mut request = self.clone();
        let Self { setup, initrd, .. } = &mut request;
        let edits = setup.edits.iter_mut().chain(setup.stand_ins.values_mut());
        let entries = edits.flat_map(|edits| edits.entries.values_mut());
        for entry in entries.chain(initrd.entries.values_mut()) {
            if let Source::Download(file) = &entry.source
                && let Some(blob) = files.get(&file.sha256)
            {
                entry.source = Source::Object(*blob);
            }
        }
        request
    }

    fn inputs(&self) -> impl Serialize {
        (
            env!("CARGO_PKG_VERSION"),
            PACK_VERSION,
            erofs::VERSION,
            self,
        )
    }
}

/// What the initrd takes from the root, and what it has of its own.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Initrd {
    pub paths: Vec<String>,
    /// File names in the architecture's library directory.
    pub libraries: Vec<String>,
    pub modules: Vec<String>,
    pub entries: BTreeMap<String, Entry>,
}

impl Initrd {
    pub fn extend(&mut self, more: &Self) {
        self.paths.extend_from_slice(&more.paths);
        self.libraries.extend_from_slice(&more.libraries);
        self.modules.extend_from_slice(&more.modules);
        self.entries.extend(more.entries.clone());
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Image {
    /// Changes exactly when the disk's bytes do.
    pub id: Digest,
    pub disk: Pieces,
    /// The EROFS file system alone.
    pub root: Pieces,
    /// The root's dm-verity hash, in hex.
    pub root_hash: String,
    listing: Blob,
    /// Packages whose scripts do more than kbuild and the recipes know of.
    pub uncovered: Vec<String>,
    #[serde(default)]
    pub inventory: Inventory,
}

impl Output for Image {
    fn objects(&self) -> Vec<Blob> {
        [self.disk.objects(), vec![self.listing]].concat()
    }
}

/// What the store calls the disk of the image `id`.
pub fn file_name(id: Digest) -> String {
    format!("{id}.raw")
}

/// The objects that a request names by their SHA-256.
pub struct Downloads<'a> {
    /// By package name.
    pub debs: Vec<(&'a str, Blob)>,
    /// In the order of the request's.
    pub programs: Vec<Blob>,
    /// Files named by URL, and the parts of container images.
    pub files: BTreeMap<Sha256, Blob>,
}

/// Builds the image, or finds it in the store. `fetch` is called only in the first case: it brings
/// the request's objects into the store. With `wants_file`, a new image's [`file_name`] is made too,
/// which costs less then than afterwards.
pub fn build<'a>(
    graph: &Graph,
    request: &Request,
    wants_file: bool,
    fetch: impl FnOnce() -> Result<Downloads<'a>>,
) -> Result<Built<Image>> {
    let built = graph.run(IMAGE, &request.inputs(), || {
        Layout::new(&request.name, request.slot_size, request.disk_size)?;
        if !(request.setup.run_scripts.is_empty() && request.setup.commands.is_empty()) {
            sandbox::check_arch(request.arch)?;
        }
        let downloads = fetch()?;
        let request = &request.with_files(&downloads.files);
        let programs: Vec<_> = request.programs.iter().zip(downloads.programs).collect();
        let (programs, packages) = rayon::join(
            || install::unpack_programs(graph, &programs),
            || install::unpack_all(graph, &downloads.debs, &request.setup.drop),
        );
        let mut packages = packages?;
        let versions = packages
            .iter()
            .map(|p| (p.name.clone(), p.version()))
            .collect();
        packages.extend(programs?);
        let label = format!("Assembling image/{}", request.name);
        let _task = graph.progress().task(&label, 0, Unit::Items);
        let mut installed = install::install(graph, &packages, &downloads.debs, &request.setup)?;
        let (tree, files) = (&mut installed.tree, &downloads.files);
        containers::preload(graph, tree, request.arch, &request.containers, files)?;
        drop(packages);
        let image = assemble(graph, request, installed, versions, wants_file)?;
        // Before the record, since a run that finds that and the disk looks no further.
        listing::register(graph.store(), image.id, image.listing)?;
        Ok(image)
    })?;
    listing::register(graph.store(), built.value.id, built.value.listing)?;
    Ok(built)
}

fn assemble(
    graph: &Graph,
    request: &Request,
    installed: Installed,
    packages: BTreeMap<String, String>,
    wants_file: bool,
) -> Result<Image> {
    let Installed {
        mut tree,
        uncovered,
    } = installed;
    let store = graph.store();
    let kernel = modules::index(graph, &mut tree)?;
    let (root, initrd) = rayon::join(
        || erofs::write(graph, &tree),
        || build_initrd(graph, request, &tree, &kernel),
    );
    let (root, initrd) = (root?, initrd.context("cannot make the initrd")?);

    let reader = ContentReader::new(store);
    let read = |path: &str| reader.read(tree.content(path)?);
    let efi_name = request.arch.efi_name();
    let root_hash = hex::encode(root.root_hash);
    let parts = UkiParts {
        os_release: &read("/usr/lib/os-release")?,
        cmdline: &format!("roothash={root_hash} {}", request.kernel_args.join(" ")),
        uname: &kernel.version,
        initrd,
        linux: store.put(&reader.read(&kernel.image)?)?,
    };
    let stub = read(&stub_path(request.arch))?;
    let disk = disk::assemble(
        store,
        &DiskRequest {
            name: &request.name,
            arch: request.arch,
            boot_loader: &read(&format!("{EFI_PROGRAMS}/systemd-boot{efi_name}.efi"))?,
            uki: &uki::assemble(store, &stub, parts)?,
            root: &root.data,
            verity: &root.verity,
            root_hash: root.root_hash,
            slot_size: request.slot_size,
            disk_size: request.disk_size,
        },
    )?;
    let (id, listing) = rayon::join(
        || match wants_file {
            true => disk.make_file(store, file_name),
            false => disk.open(store)?.content_id(),
        },
        || {
            let listing = Listing {
                packages,
                settings: settings(request, initrd),
                files: Listing::files_of(&tree),
            };
            listing.put(store)
        },
    );
    Ok(Image {
        listing: listing?,
        id: id?,
        disk,
        root: root.data,
        root_hash,
        uncovered,
        inventory: Inventory::of(&tree, &reader)?,
    })
}

fn settings(request: &Request, initrd: Blob) -> BTreeMap<String, String> {
    let mebibytes = |bytes: u64| format!("{}MiB", bytes >> 20);
    let own = [
        ("arch", request.arch.to_string()),
        ("initrd", initrd.digest.short()),
        ("kernel_args", request.kernel_args.join(" ")),
        ("slot_size", mebibytes(request.slot_size)),
    ];
    let programs = request.programs.iter();
    (own.into_iter())
        .chain(request.disk_size.map(|size| ("disk_size", mebibytes(size))))
        .chain(programs.map(|programs| (&*programs.product, programs.version.clone())))
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}

fn build_initrd(graph: &Graph, request: &Request, root: &Tree, kernel: &Kernel) -> Result<Blob> {
    let wanted = initrd_request(graph, request, root)?;
    initrd::build(graph, root, kernel, request.arch, &wanted)
}

pub(crate) fn stub_path(arch: Arch) -> String {
    format!("{EFI_PROGRAMS}/linux{}.efi.stub", arch.efi_name())
}

pub(crate) fn initrd_request(
    graph: &Graph,
    request: &Request,
    root: &Tree,
) -> Result<InitrdRequest> {
    let Initrd {
        paths,
        libraries,
        modules,
        entries,
    } = &request.initrd;
    let mut extra = Tree::default();
    for (path, entry) in entries {
        extra.insert(path, entry.node(path, root, graph)?)?;
    }
    for (name, text) in partition_definitions(request.slot_size) {
        extra.insert(
            &format!("/usr/lib/repart.d/{name}.conf"),
            Node::file(text, 0o644),
        )?;
    }
    let triplet = request.arch.triplet();
    let libraries = libraries
        .iter()
        .map(|name| format!("/usr/lib/{triplet}/{name}"));
    Ok(InitrdRequest {
        paths: paths.iter().cloned().chain(libraries).collect(),

        modules: modules.clone(),
        extra,
    })
}

/// The finished disk, for systemd-repart: it finds the first slot, and adds the rest.
pub fn partition_definitions(slot_size: u64) -> Vec<(&'static str, String)> {
    let verity_size = disk::verity_size(slot_size);
    let slot = |kind: &str, size: u64| {
        format!(
            "[Partition]\nType={kind}\nLabel=_empty\nSizeMinBytes={size}\nSizeMaxBytes={size}\n"
        )
    };
    let var = "[Partition]\nType=var\nLabel=kbuild-var\nFormat=ext4\nSizeMinBytes=128M\n";
    vec![
        ("10-root-a", slot("root", slot_size)),
        ("11-verity-a", slot("root-verity", verity_size)),
        ("20-root-b", slot("root", slot_size)),
        ("21-verity-b", slot("root-verity", verity_size)),
        ("30-var", var.to_owned()),
    ]
}
