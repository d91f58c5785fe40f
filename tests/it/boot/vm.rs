//! A disk booted under QEMU with UEFI. Its network leads nowhere; ssh is forwarded from loopback.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::support::{Project, Ran, run};

/// Far above a boot under emulation on a busy machine; it only keeps a hang from lasting.
const PATIENCE: Duration = Duration::from_secs(600);

pub fn free_port() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().port()
}

pub struct Vm {
    qemu: Child,
    port: u16,
    identity: PathBuf,
    serial: PathBuf,
}

impl Vm {
    /// Boots a copy of `disk` with `user_data` on a NoCloud volume.
    pub fn boot(project: &Project, disk: &Path, user_data: &[u8], port: u16) -> Self {
        let tool = |line: &str| {
            let words: Vec<_> = line.split(' ').collect();
            run(project.command(words[0]).args(&words[1..])).ok()
        };
        project.write("user-data", user_data);
        project.write("meta-data", "instance-id: test\n");
        tool("mkfs.fat -C -n CIDATA seed.img 1024");
        tool("mcopy -i seed.img user-data meta-data ::");
        tool(&format!("cp --sparse=always {} disk.img", disk.display()));
        tool("cp /usr/share/OVMF/OVMF_VARS_4M.fd vars.fd");

        let arguments = format!(
            "-machine q35 -accel tcg -cpu Nehalem -smp 2 -m 1536 -nodefaults -display none \
             -serial file:serial.log -device virtio-rng-pci -smbios type=1,serial=ds=nocloud \
             -drive if=pflash,format=raw,readonly=on,file=/usr/share/OVMF/OVMF_CODE_4M.fd \
             -drive if=pflash,format=raw,file=vars.fd \
             -drive if=none,id=disk,format=raw,cache=unsafe,file=disk.img \
             -device virtio-blk-pci,drive=disk,bootindex=0 \
             -drive if=virtio,format=raw,readonly=on,file=seed.img \
             -nic user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"
        );
        let mut qemu = project.command("qemu-system-x86_64");
        Self {
            qemu: qemu.args(arguments.split(' ')).spawn().unwrap(),
            port,
            identity: project.path("id"),
            serial: project.path("serial.log"),
        }
    }

    pub fn ssh(&self, script: &str) -> Ran {
        let options = "-F none -o BatchMode=yes -o ConnectTimeout=20 -o LogLevel=ERROR \
                       -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
        run(Command::new("ssh")
            .stdin(Stdio::null())
            .args(options.split(' '))
            .arg("-i")
            .arg(&self.identity)
            .args(["-p", &self.port.to_string(), "root@127.0.0.1", script]))
    }

    /// Runs `script` until it succeeds.
    pub fn wait_for(&mut self, script: &str) {
        let start = Instant::now();
        while self.ssh(script).code != Some(0) {
            assert!(self.qemu.try_wait().unwrap().is_none(), "QEMU ended");
            assert!(start.elapsed() < PATIENCE, "`{script}` never succeeded");
            std::thread::sleep(Duration::from_secs(2));
        }
    }

    pub fn reboot(&mut self) {
        self.ssh("touch /run/before-reboot").ok();
        self.ssh("systemctl reboot");
        self.wait_for("test ! -e /run/before-reboot");
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
        if std::thread::panicking() {
            let console = fs::read(&self.serial).unwrap_or_default();
            let end = &console[console.len().saturating_sub(20_000)..];
            eprintln!("the console ends with:\n{}", String::from_utf8_lossy(end));
        }
    }
}
