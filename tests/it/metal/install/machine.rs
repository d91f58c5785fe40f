//! A machine in a folder, whose disks are files, and a server with a tiny image for it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use kbuild::metal::installer::stream_of;
use kbuild_agent::install::{self, Contents, Order, Report, Seed, SeedFile, Ticket};
use kbuild_images::disk::{self, DiskRequest};
use kbuild_images::{Arch, image};
use kbuild_store::{Digest, Pieces, Store};

use crate::servers::http::{Listener, reply};
use crate::support::{AGENT, Project, Ran, run, shell};

pub const MIB: u64 = 1 << 20;
pub const MAC: &str = "52:54:00:00:00:21";
pub const SECRET: &str = "a-private-host-key";
pub const TOKEN: &str = "this-boots-token";
const SLOT: u64 = 4 * MIB;
pub const IMAGE_SIZE: u64 = 800 * MIB;
/// No whole number of MiB, as real disks are not.
pub const DISK_SIZE: u64 = 900 * MIB + 3 * 512;
pub const ROOT_AT: u64 = 513 * MIB;

pub struct Machine(pub Project);

impl Machine {
    pub fn new(slot_size: Option<u64>) -> Self {
        let machine = Self(Project::empty());
        let root = &machine.0;
        root.write("sys/class/net/eth0/address", format!("{MAC}\n"));
        for folder in ["dev", "sys/firmware/efi/efivars"] {
            fs::create_dir_all(root.path(folder)).unwrap();
        }
        for (name, text) in image::partition_definitions(slot_size.unwrap_or(SLOT)) {
            root.write(&format!("usr/lib/repart.d/{name}.conf"), text);
        }
        machine
    }

    /// An empty one, with more files in its folder of sysfs.
    pub fn add_disk(&self, name: &str, size: u64, more: &[(&str, &str)]) -> PathBuf {
        let sectors = (size / 512).to_string();
        let usual = [
            ("size", sectors.as_str()),
            ("queue/logical_block_size", "512"),
            ("device/vendor", "ACME"),
        ];
        for (file, text) in usual.iter().chain(more) {
            let path = format!("sys/block/{name}/{file}");
            self.0.write(&path, format!("{text}\n"));
        }
        self.0.write(&format!("dev/{name}"), "");
        let path = self.0.path(&format!("dev/{name}"));
        open(&path).set_len(size).unwrap();
        path
    }

    /// In a mount namespace of its own, so that a kill leaves nothing mounted.
    pub fn agent(&self, ticket: &Ticket) -> Command {
        let json = serde_json::to_vec(ticket).unwrap();
        self.0.write("ticket.json", json);
        let mut command = self.0.command("unshare");
        command.args([
            "--mount",
            AGENT,
            "install",
            "ticket.json",
            "--json",
            "--root",
        ]);
        command.arg(&self.0.dir);
        command
    }

    pub fn install(&self, ticket: &Ticket) -> Ran {
        run(&mut self.agent(ticket))
    }

    #[track_caller]
    pub fn ends(&self, ticket: &Ticket, kind: &str) {
        assert_eq!(self.install(ticket).ok().json()["kind"], kind);
    }

    /// Asserts that no disk is written to.
    #[track_caller]
    pub fn refuses(&self, ticket: &Ticket, words: &[&str]) {
        let before = self.disks();
        let refused = self.install(ticket).exits(1).says(words);
        assert_eq!(refused.json()["kind"], "refused");
        assert_eq!(self.disks(), before);
    }

    /// The hash of each MiB that is not all zero, disk by disk.
    pub fn disks(&self) -> Vec<Vec<(u64, Digest)>> {
        let files = fs::read_dir(self.0.path("dev")).unwrap();
        let mut paths = Vec::from_iter(files.map(|it| it.unwrap().path()));
        paths.sort();
        paths.iter().map(|path| data_of(path)).collect()
    }

    /// What `script` prints, with the disk's /var as the current folder.
    pub fn in_var(&self, disk: &str, script: &str) -> String {
        let mount = format!(
            "start=$(sfdisk --json dev/{disk} | jq '.partitiontable.partitions[5].start')
             mkdir -p mnt; mount -o ro,loop,offset=$((start * 512)) dev/{disk} mnt; cd mnt; {script}"
        );
        self.0.write("script", mount);
        shell(&self.0, "unshare --mount bash -e script").ok().text()
    }
}

fn data_of(path: &Path) -> Vec<(u64, Digest)> {
    let (file, mut at, mut found) = (open(path), 0, Vec::new());
    while let Ok(data) = rustix::fs::seek(&file, rustix::fs::SeekFrom::Data(at)) {
        let (index, mut chunk) = (data / MIB, vec![0; MIB as usize]);
        file.read_at(&mut chunk, index * MIB).unwrap();
        if chunk != vec![0; MIB as usize] {
            found.push((index, Digest::of(&chunk)));
        }
        at = (index + 1) * MIB;
    }
    found
}

pub fn open(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

pub fn read(path: &Path, at: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    open(path).read_exact_at(&mut bytes, at).unwrap();
    bytes
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    Damage,
    BreakOff,
    /// Sends half of the image, and then waits for the machine to hang up.
    Stall,
    NoSecrets,
}

#[derive(Default)]
pub struct Seen {
    pub fault: Fault,
    pub has_stalled: bool,
    pub sealed: Vec<Vec<u8>>,
    pub reports: Vec<Report>,
}

pub struct Server {
    listener: Listener,
    pub contents: Contents,
    pub seen: Arc<Mutex<Seen>>,
}

impl Server {
    /// Each `seed` gives another image.
    pub fn new(seed: u8) -> Self {
        let (contents, stream) = tiny_image(seed);
        let (seen, id) = (Arc::<Mutex<Seen>>::default(), contents.id);
        let shared = seen.clone();
        let listener = Listener::start(move |request, socket| {
            let mut seen = shared.lock().unwrap();
            let name = request.target.strip_prefix(&format!("/{TOKEN}/")).unwrap();
            let mut answer = match name {
                install::REPORT => {
                    seen.reports.push(Report::parse(&request.body).unwrap());
                    reply(200, &[], "")
                }
                install::SECRETS if seen.fault == Fault::NoSecrets => reply(403, &[], "given out"),
                install::SECRETS => {
                    let sealed = secrets().seal(&request.body).unwrap();
                    seen.sealed.push(sealed.clone());
                    reply(200, &[], sealed)
                }
                _ => {
                    assert_eq!(name, format!("{}/{id}", install::IMAGE));
                    reply(200, &[], &stream)
                }
            };
            let fault = Some(seen.fault).filter(|_| request.method == "GET");
            drop(seen);
            let half = answer.len() / 2;
            match fault {
                Some(Fault::Damage) => answer[half] ^= 1,
                Some(Fault::BreakOff | Fault::Stall) => answer.truncate(half),
                _ => {}
            }
            let _ = socket.write_all(&answer);
            if fault == Some(Fault::Stall) {
                shared.lock().unwrap().has_stalled = true;
                let _ = socket.peek(&mut [0]);
            }
        });
        Self {
            listener,
            contents,
            seen,
        }
    }

    pub fn set(&self, fault: Fault) {
        self.seen.lock().unwrap().fault = fault;
    }

    /// For the host w-1.
    pub fn ticket(&self, disk: Option<&str>, order: Option<Order>) -> Ticket {
        Ticket {
            version: install::VERSION,
            cluster: "demo".into(),
            image: self.contents.clone(),
            machines: vec![install::Machine {
                host: "w-1".into(),
                macs: vec![MAC.into()],
                disk: disk.map(String::from),
                order,
                order_id: None,
                seed: None,
            }],
            server: Some(install::Server {
                url: format!("{}/{TOKEN}", self.listener.url()),
                mac: MAC.into(),
                address: "192.0.2.21/24".parse().unwrap(),
                gateway: None,
            }),
        }
    }
}

fn secrets() -> Seed {
    let files = vec![SeedFile {
        path: "lib/key".into(),
        mode: 0o600,
        text: SECRET.into(),
    }];
    Seed { files }
}

/// Its root has a hole in its second MiB.
fn tiny_image(seed: u8) -> (Contents, Vec<u8>) {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    let mut file = Pieces::default();
    file.push_object(store.put(&[seed; 9000]).unwrap());
    let mut root = file.clone();
    root.pad_to(2 * MIB);
    root.append(&file);
    let request = DiskRequest {
        name: "tiny",
        arch: match cfg!(target_arch = "aarch64") {
            true => Arch::Arm64,
            false => Arch::Amd64,
        },
        boot_loader: b"a loader",
        uki: &file,
        root: &root,
        verity: &file,
        root_hash: *Digest::of(&[seed]).as_bytes(),
        slot_size: SLOT,
        disk_size: Some(IMAGE_SIZE),
    };
    let disk = disk::assemble(&store, &request).unwrap();
    let id = disk.open(&store).unwrap().content_id().unwrap();
    let (contents, stream) = stream_of(&store, id, &disk).unwrap();
    let mut bytes = vec![0; stream.size() as usize];
    stream.open(&store).unwrap().read_at(0, &mut bytes).unwrap();
    (contents, bytes)
}
