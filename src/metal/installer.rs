//! An image's installer: an EFI program for one machine on the network, or a medium for many.

use std::io::Write;

use anyhow::Result;
use kbuild_agent::install::{self, CHUNK, Contents, Machine, Seed, Server, Ticket};
pub use kbuild_images::boot::installer::Program;
use kbuild_images::boot::installer::{Template, Worker};
use kbuild_images::disk::{self, iso};
use kbuild_images::image::{Image, Request};
use kbuild_images::install::{Entry, Source};
use kbuild_images::secure_boot::Signer;
use kbuild_store::{Digest, Graph, Pieces, Store, map_in_order};

use super::record::Order;
use crate::cluster::{Arch, Cluster, Host};
use crate::image::AGENT_PATH;

const INIT: &str = include_str!("installer-init.sh");
/// Disks' drivers are those of the image's own initrd, so it installs only where it can boot.
const MODULES: &str = "kernel/drivers/net/ethernet/ kernel/drivers/net/mdio/ kernel/drivers/net/phy/ \
    kernel/drivers/net/usb/ hv_netvsc virtio_net vmxnet3 xen-netfront \
    ehci-pci ehci-platform ohci-pci uhci-hcd xhci-pci xhci-plat-hcd sr_mod uas usb-storage";
/// Disks are all found before their driver has loaded, and the kernel's log is the console.
const KERNEL_ARGS: [&str; 3] = ["quiet", "scsi_mod.scan=sync", "printk.devkmsg=on"];

pub type SharedSigner = Box<dyn Signer + Send + Sync>;

pub struct Installer {
    arch: Arch,
    template: Template,
    contents: Contents,
    stream: Pieces,
    signer: Option<SharedSigner>,
}

impl Installer {
    /// `request` is what `image` was built from. The store must hold its objects.
    pub fn new(
        graph: &Graph,
        image: &Image,
        mut request: Request,
        signer: Option<SharedSigner>,
    ) -> Result<Self> {
        let initrd = &mut request.initrd;
        (initrd.paths).extend([AGENT_PATH, "/usr/sbin/ip"].map(String::from));
        (initrd.modules).extend(MODULES.split(' ').map(String::from));
        // Those by URL have not been fetched for an image from a cache.
        (initrd.entries).retain(|_, it| !matches!(it.source, Source::Download(_)));
        let init = Entry::new(Source::Bytes(INIT.as_bytes().into()), 0o755);
        initrd.entries.insert("/init".into(), init);
        request.kernel_args.extend(KERNEL_ARGS.map(String::from));
        let worker = Worker {
            path: AGENT_PATH,
            sign: install::SIGN,
            otherwise: "the agent that kbuild.lock pins is too old to install machines; \
                        run `kbuild lock --update agent`",
        };
        let template = Template::of(graph, image, &request, &worker)?;
        let (contents, stream) = stream_of(graph.store(), image.id, &image.disk)?;
        Ok(Self {
            arch: request.arch,
            template,
            contents,
            stream,
            signer,
        })
    }

    /// The image's.
    pub fn id(&self) -> Digest {
        self.contents.id
    }

    pub fn arch(&self) -> Arch {
        self.arch
    }

    pub fn stream_size(&self) -> u64 {
        self.stream.size()
    }

    pub fn write_stream(&self, store: &Store, to: &mut dyn Write) -> Result<()> {
        let (stream, mut chunk) = (self.stream.open(store)?, vec![0; CHUNK as usize]);
        for at in (0..stream.size()).step_by(chunk.len()) {
            stream.read_at(at, &mut chunk)?;
            to.write_all(&chunk)?;
        }
        Ok(())
    }

    /// It holds the server's token.
    pub fn program(&self, cluster: &Cluster, machine: Machine, server: Server) -> Result<Program> {
        self.holding(cluster, vec![machine], Some(server))
    }

    /// An ISO file for these machines. Their seeds go in the store, so they must hold no secret.
    pub fn medium(
        &self,
        store: &Store,
        cluster: &Cluster,
        machines: Vec<Machine>,
    ) -> Result<Pieces> {
        let mut program = Pieces::default();
        for part in self.holding(cluster, machines, None)?.parts() {
            program.push_object(store.put(part)?);
        }
        let medium = iso::Medium {
            arch: self.arch,
            label: install::MEDIUM_LABEL,
            set: &self.id().to_string().to_uppercase(),
            program: &program,
            payload: &self.stream,
        };
        iso::assemble(store, &medium)
    }

    fn holding(
        &self,
        cluster: &Cluster,
        machines: Vec<Machine>,
        server: Option<Server>,
    ) -> Result<Program> {
        let ticket = Ticket {
            version: install::VERSION,
            cluster: cluster.name.to_string(),
            image: self.contents.clone(),
            machines,
            server,
        };
        let json = serde_json::to_string(&ticket)? + "\n";
        let signer = self.signer.as_deref().map(|it| it as &dyn Signer);
        (self.template).program("ticket.json", json.as_bytes(), signer)
    }
}

pub fn machine(host: &Host, order: Option<Order>, seed: Option<Seed>) -> Machine {
    Machine {
        host: host.name.to_string(),
        macs: host.metal.macs.iter().map(ToString::to_string).collect(),
        disk: host.metal.disk.as_deref().map(String::from),
        order,
        order_id: None,
        seed,
    }
}

/// What a ticket says of the disk of image `id`, and the bytes that travel.
pub fn stream_of(store: &Store, id: Digest, disk: &Pieces) -> Result<(Contents, Pieces)> {
    let pieces = disk.pieces().iter();
    let touched = pieces.flat_map(|it| it.at / CHUNK..(it.at + it.length).div_ceil(CHUNK));
    let mut indexes = Vec::from_iter(touched);
    indexes.dedup();
    let reader = disk.open(store)?;
    let mut chunks = map_in_order(&indexes, |&index| {
        let mut chunk = vec![0; CHUNK as usize];
        reader.read_at(index * CHUNK, &mut chunk)?;
        anyhow::Ok((index, Digest::of(&chunk)))
    })?;
    let zeros = Digest::of(&vec![0; CHUNK as usize]);
    chunks.retain(|(_, digest)| *digest != zeros);

    let mut stream = Pieces::default();
    for run in chunks.chunk_by(|a, b| a.0 + 1 == b.0) {
        let start = run[0].0 * CHUNK;
        stream.append(&disk::slice(disk, start..start + run.len() as u64 * CHUNK));
    }
    let size = disk.size();
    Ok((Contents { id, size, chunks }, stream))
}
