//! The platforms' recipes. Their disks are read with the platforms' own tools, and none is booted here.

use std::os::unix::fs::symlink;

use super::arm64_agent;
use crate::support::{Project, run, shell};

#[test]
fn an_own_recipe_that_cannot_be_read_is_not_passed_over_for_the_built_in_one() {
    let project = Project::new("cluster.name = 'a'\nimages.node.recipes = ['aws']\n");
    project.kbuild(&["validate"]).ok();
    project.write("recipes/other.toml", "");
    symlink("gone", project.path("recipes/aws.toml")).unwrap();
    (project.kbuild(&["validate"]).exits(2)).says(&["recipes/aws.toml", "cannot be read"]);
}

struct Platform {
    name: &'static str,
    /// Drivers without which the root is not found.
    disk: &'static str,
    /// Drivers of network adapters, consoles and the media that user data comes on.
    others: &'static str,
    /// What a machine there shows of itself, as files below the root of a stand-in for it.
    signs: &'static str,
    data_source: &'static str,
}

const PLATFORMS: [Platform; 10] = [
    Platform {
        name: "aws",
        disk: "nvme xen-blkfront",
        others: "ena xen-netfront",
        signs: "echo ec2e1916-9099-7caf-fd21-012345abcdef >$dmi/product_uuid",
        data_source: "Ec2",
    },
    Platform {
        name: "azure",
        disk: "hv_storvsc pci-hyperv nvme sd_mod",
        others: "hv_netvsc hv_utils mlx5_core sr_mod udf",
        signs: "echo 7783-7084-3265-9085-8269-3286-77 >$dmi/chassis_asset_tag",
        data_source: "Azure",
    },
    Platform {
        name: "cloudstack",
        disk: "virtio_pci virtio_blk virtio_scsi xen-blkfront mptspi",
        others: "virtio_net e1000 isofs",
        signs: "echo CloudStack KVM Hypervisor >$dmi/product_name",
        data_source: "CloudStack",
    },
    Platform {
        name: "gce",
        disk: "virtio_pci virtio_scsi nvme",
        others: "virtio_net gve",
        signs: "echo Google Compute Engine >$dmi/product_name",
        data_source: "GCE",
    },
    Platform {
        name: "hetzner",
        disk: "virtio_pci virtio_scsi sd_mod",
        others: "virtio_net virtio_console",
        signs: "echo Hetzner >$dmi/sys_vendor",
        data_source: "Hetzner",
    },
    Platform {
        name: "metal",
        disk: "ahci nvme megaraid_sas mpt3sas smartpqi usb-storage xhci-pci",
        others: "bnxt_en e1000e i40e igb ixgbe mlx5_core tg3 ipmi_si usbhid",
        signs: "echo LABEL=config-2 >labels",
        data_source: "ConfigDrive",
    },
    Platform {
        name: "nutanix",
        disk: "virtio_pci virtio_scsi sd_mod",
        others: "virtio_net sr_mod isofs",
        signs: "echo LABEL=config-2 >labels",
        data_source: "ConfigDrive",
    },
    Platform {
        name: "openstack",
        disk: "virtio_pci virtio_blk virtio_scsi",
        others: "virtio_net sr_mod isofs vfat",
        signs: "echo OpenStack Nova >$dmi/product_name",
        data_source: "OpenStack",
    },
    Platform {
        name: "tinkerbell",
        disk: "ahci nvme megaraid_sas",
        others: "bnxt_en i40e mlx5_core",
        signs: "echo none >hypervisor",
        data_source: "Ec2",
    },
    Platform {
        name: "vsphere",
        disk: "ahci nvme mptsas",
        others: "vmxnet3 e1000e",
        signs: "echo vmware >hypervisor",
        data_source: "VMware",
    },
];

/// Leaves the disk's root mounted at `root`, and its `cmdline`, `initrd` and the `early` files of that.
const OPEN: &str = r#"
    start() { sfdisk --json "$DISK" | jq ".partitiontable.partitions[$1].start * 512"; }
    rm -rf open && mkdir -p open/{root,early} && cd open
    mount -t erofs -o "loop,ro,offset=$(start 1)" "$DISK" root
    mcopy -i "$DISK@@$(start 0)" '::EFI/Linux/*.efi' uki
    "$PROCESSOR-linux-gnu-objcopy" --dump-section .cmdline=cmdline --dump-section .initrd=initrd uki uki.copy
    { [ "$(head -c6 initrd | tr -d '\0')" != 070701 ] || { mkdir microcode && cpio -id --quiet -D microcode; }
      zstd -dc | cpio -id --quiet -D early; } <initrd
    has_drivers() {
      for name in "${@:2}"; do
        modprobe --config /dev/null --dirname "$PWD/$1" --set-version "$(ls root/usr/lib/modules)" \
          --show-depends "$name" >/dev/null || echo "$1 lacks $name"
      done
    }"#;

/// cloud-init's own choice among the image's data sources. It reads only files and the two stubs.
const IDENTIFY: &str = r#"
    mkdir -p machine/{bin,etc,proc,run/systemd,sys/class/dmi/id} && cd machine
    ln -s ../../root/etc/cloud etc && cp ../cmdline proc && : >labels && echo kvm >hypervisor
    dmi=sys/class/dmi/id && eval "$SIGNS"
    printf '#!/bin/sh\necho DEVNAME=/dev/sr0; cat labels\n' >bin/blkid
    printf '#!/bin/sh\n[ "$1" = "info-get guestinfo.userdata" ] && echo data\n' >bin/vmware-rpctool
    chmod +x bin/*
    PATH=$PWD/bin:$PATH PATH_ROOT=$PWD SYSTEMD_VIRTUALIZATION=vm:$(<hypervisor) \
      sh ../root/usr/lib/cloud-init/ds-identify
    grep datasource_list run/cloud-init/cloud.cfg"#;

/// Intel's own tool finds every update where Linux will look for it.
const MICROCODE: &str = r#"
    revisions() { root/usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 --library-path root/usr/lib/x86_64-linux-gnu \
      root/usr/sbin/iucode_tool --list "$@" | grep -o 'sig 0x.*' | sort; }
    [ "$(revisions -tb microcode/kernel/x86/microcode/GenuineIntel.bin | tee found | wc -l)" -gt 100 ]
    revisions -tb root/usr/lib/firmware/intel-ucode/* | diff found -
    cat root/usr/lib/firmware/amd-ucode/*.bin | cmp - microcode/kernel/x86/microcode/AuthenticAMD.bin
    ls root/usr/lib/firmware/{bnx2x,intel/ice/ddp,qed,rtl_nic} >/dev/null"#;

fn check_every_platform(arch: &str, processor: &str, serial_console: fn(&str) -> &'static str) {
    assert_eq!(PLATFORMS.map(|one| one.name), kbuild::recipe::PLATFORMS);
    let mut spec = "cluster.name = 'a'\n".to_owned();
    for Platform { name, .. } in PLATFORMS {
        spec += &format!("images.{name} = {{ arch = '{arch}', recipes = ['{name}'] }}\n");
    }
    let project = Project::new(&spec);
    if arch == "arm64" {
        project.write("kbuild.toml", spec + "sources.agent.arm64 = 'agent'\n");
        std::fs::copy(arm64_agent(), project.path("agent")).unwrap();
    }
    let built = project.kbuild(&["images", "--json"]).ok();
    let mut faults = Vec::from_iter(built.stderr.lines().map(String::from));
    faults.retain(|line| line.contains("warning"));

    for (platform, image) in PLATFORMS
        .iter()
        .zip(built.json()["images"].as_array().unwrap())
    {
        let Platform {
            name, disk, others, ..
        } = *platform;
        let microcode = match (name, arch) {
            ("metal" | "tinkerbell", "amd64") => MICROCODE,
            _ => "test ! -e microcode",
        };
        let script = format!(
            "{OPEN}\n{microcode}\nhas_drivers early erofs ext4 {disk}\nhas_drivers root {others}\n\
             grep -o 'console=[^ ]*' cmdline | tail -1\n{IDENTIFY}"
        );
        let mut command = project.command("unshare");
        command.args(["--mount", "bash", "-euo", "pipefail", "-c", &script]);
        command.env("DISK", image["path"].as_str().unwrap());
        command.envs([("PROCESSOR", processor), ("SIGNS", platform.signs)]);
        let ran = run(&mut command);
        let console = match name {
            "hetzner" => "tty0",
            _ => serial_console(name),
        };
        let source = platform.data_source;
        if ran.text() != format!("console={console}\ndatasource_list: [ {source}, None ]\n") {
            faults.push(format!("{name}: {}{}", ran.text(), ran.stderr));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn each_amd64_image_has_its_platforms_drivers_console_and_data_source() {
        check_every_platform("amd64", "x86_64", |_| "ttyS0,115200");
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn each_arm64_image_has_its_platforms_drivers_console_and_data_source() {
        check_every_platform("arm64", "aarch64", |name| match name {
            "aws" => "ttyS0,115200",
            _ => "ttyAMA0,115200",
        });
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn firmware_is_locked_only_while_a_recipe_asks_for_its_component() {
        let project = Project::new(
            "cluster.name = 'a'\nimages.a = {}\n\
             images.b = { recipes = ['own'], packages = ['firmware-bnx2'] }\n",
        );
        project.write(
            "recipes/own.toml",
            "image.components = ['non-free-firmware']",
        );
        project.kbuild(&["lock"]).ok();
        let found = shell(&project, "grep -c '^components' kbuild.lock");
        assert_eq!(found.ok().text(), "1\n");
        project.kbuild(&["lock", "--locked", "--offline"]).ok();
        project.edit("recipes = ['own'], ", "");
        (project.kbuild(&["lock"]).exits(1)).says(&["image b", "firmware-bnx2"]);
    }
}
