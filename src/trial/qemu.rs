//! Virtual machines: a copy of the disk, booted by UEFI, with a tap on the trial's bridge.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow};

use super::machines::{Disk, copy_disk, is_native};
use super::{Boot, Machine, Trial, empty, layout, process};
use crate::cluster::Arch;
use crate::tool::Uninstalled;

/// Added to the disk as a hole, for /var to grow into.
const ROOM: u64 = 16 << 30;
const SEEDED: &str = "-device virtio-blk-pci,drive=disk,bootindex=0 \
                      -blockdev driver=vvfat,node-name=seed,dir=seed,label=CIDATA,read-only=on \
                      -device virtio-blk-pci,drive=seed";

struct Platform {
    program: (&'static str, &'static str),
    machine: &'static str,
    /// The cheapest to emulate that runs the images.
    cpu: &'static str,
    firmware_package: &'static str,
    /// Where distributions keep the firmware and its empty variables, below /usr/share.
    firmware: &'static [[&'static str; 2]],
}

fn platform(arch: Arch) -> Platform {
    match arch {
        Arch::Amd64 => Platform {
            program: ("qemu-system-x86_64", "qemu-system-x86"),
            machine: "q35",
            cpu: "Nehalem",
            firmware_package: "ovmf",
            firmware: &[
                ["OVMF/OVMF_CODE_4M.fd", "OVMF/OVMF_VARS_4M.fd"],
                ["OVMF/OVMF_CODE.fd", "OVMF/OVMF_VARS.fd"],
                ["edk2/ovmf/OVMF_CODE.fd", "edk2/ovmf/OVMF_VARS.fd"],
                ["edk2/x64/OVMF_CODE.4m.fd", "edk2/x64/OVMF_VARS.4m.fd"],
                ["qemu/ovmf-x86_64-code.bin", "qemu/ovmf-x86_64-vars.bin"],
                ["qemu/edk2-x86_64-code.fd", "qemu/edk2-i386-vars.fd"],
            ],
        },
        Arch::Arm64 => Platform {
            program: ("qemu-system-aarch64", "qemu-system-arm"),
            machine: "virt,gic-version=max",
            cpu: "cortex-a72",
            firmware_package: "qemu-efi-aarch64",
            firmware: &[
                ["AAVMF/AAVMF_CODE.fd", "AAVMF/AAVMF_VARS.fd"],
                ["edk2/aarch64/QEMU_CODE.fd", "edk2/aarch64/QEMU_VARS.fd"],
                ["qemu/edk2-aarch64-code.fd", "qemu/edk2-arm-vars.fd"],
            ],
        },
    }
}

pub fn firmware(arch: Arch) -> Result<[std::path::PathBuf; 2]> {
    let platform = platform(arch);
    let pairs = platform.firmware.iter();
    let mut pairs = pairs.map(|pair| pair.map(|file| Path::new("/usr/share").join(file)));
    let package = platform.firmware_package;
    (pairs.find(|pair| pair.iter().all(|file| file.is_file()))).with_context(|| Uninstalled {
        message: format!("found no UEFI firmware for {arch}; install the package {package}"),
        packages: vec![package],
    })
}

/// Some virtual machines offer /dev/kvm on a processor that cannot back it, and guests crash there.
pub fn has_kvm(arch: Arch) -> bool {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut flags = cpu.split_whitespace();
    is_native(arch)
        && (arch != Arch::Amd64 || flags.any(|flag| ["vmx", "svm"].contains(&flag)))
        && (File::options().read(true).write(true).open("/dev/kvm")).is_ok()
}

pub(super) fn check(arch: Arch) -> Result<()> {
    check_emulator(arch)?;
    check_tap()?;
    firmware(arch).map(drop)
}

pub fn check_emulator(arch: Arch) -> Result<()> {
    process::require(&[platform(arch).program])
}

pub fn check_tap() -> Result<()> {
    let tun = fs_err::File::options()
        .read(true)
        .write(true)
        .open("/dev/net/tun");
    tun.map_err(|error| {
        anyhow!("a virtual machine needs a tap device: {error}; run this with sudo")
    })?;
    Ok(())
}

/// Gives the host kept in `dir` its disk and firmware, unless it has them.
pub(super) fn prepare(dir: &Path, disk: &Disk, is_empty: bool) -> Result<()> {
    let [code, variables] = firmware(disk.arch)?;
    if is_empty && !dir.join("disk.raw").exists() {
        let size = fs_err::metadata(&disk.path)?.len() + ROOM;
        copy_disk(Path::new("/dev/null"), &dir.join("disk.raw"), size)?;
    }
    for (from, to, room) in [
        (&code, "code.fd", 0),
        (&variables, "variables.fd", 0),
        (&disk.path, "disk.raw", ROOM),
    ] {
        if !dir.join(to).exists() {
            copy_disk(from, &dir.join(to), room)?;
        }
    }
    Ok(())
}

/// Plugs the host in, and gives the command to run in its folder.
pub(super) fn command(
    trial: &Trial,
    name: &str,
    machine: &Machine,
    boot: &Boot,
) -> Result<Command> {
    let ip = |line: String| process::run(trial.on_network("ip")?.args(line.split(' ')));
    let (bridge, own) = (&machine.bridge, [layout::mac(name)]);
    let macs = machine.empty.as_ref().map_or(&own[..], |it| &it.macs);
    let mut cards = String::new();
    for (index, mac) in macs.iter().enumerate() {
        let port = layout::nth_port(name, index);
        ip(format!("tuntap add {port} mode tap"))?;
        ip(format!("link set {port} master {bridge} up"))?;
        // The switch's port carries the subnet both untagged, for the firmware, and tagged.
        if let Some(id) = machine.empty.as_ref().and_then(|it| it.vlan) {
            ip(format!(
                "link add link {port} name {port}v master {bridge} up type vlan id {id}"
            ))
            .context("a VLAN needs this machine's kernel module 8021q")?;
        }
        cards += &format!(
            " -netdev tap,id=net{index},ifname={port},script=no,downscript=no \
             -device virtio-net-pci,netdev=net{index},mac={mac},romfile="
        );
        if machine.empty.is_some() {
            cards += &format!(",bootindex={}", boot.network_rank() + index);
        }
    }
    if boot.network.is_some() {
        // The firmware would remember the way that it took last, and try that first.
        let [_, variables] = firmware(machine.arch)?;
        copy_disk(&variables, &trial.host_dir(name).join("variables.fd"), 0)?;
    }
    let drives = match machine.empty {
        Some(_) => empty::arguments(trial, machine, boot)?,
        None => SEEDED.split(' ').map(String::from).collect(),
    };
    let platform = platform(machine.arch);
    let (accelerator, cpu) = match has_kvm(machine.arch) {
        true => ("kvm", "host"),
        false => ("tcg", platform.cpu),
    };
    // The serial number keeps cloud-init from looking for any cloud.
    let arguments = format!(
        "-machine {} -accel {accelerator} -cpu {cpu} -smp 2 -m 2048 -nodefaults -display none \
         -serial stdio -device virtio-rng-pci -smbios type=1,serial=ds=nocloud \
         -drive if=pflash,format=raw,readonly=on,file=code.fd \
         -drive if=pflash,format=raw,file=variables.fd \
         -drive if=none,id=disk,format=raw,cache=unsafe,discard=unmap,file=disk.raw",
        platform.machine
    );
    let mut command = trial.on_network(platform.program.0)?;
    command.args(arguments.split(' ')).args(drives);
    command.args(cards.split_whitespace());
    Ok(command)
}
