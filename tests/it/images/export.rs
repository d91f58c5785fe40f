//! `kbuild images --format`. The `formats` crate's own tests try each writer on odd disks.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use serde_json::Value;

use super::{EXAMPLE, first_image, split_disk};
use crate::support::{Project, shell};

fn export(project: &Project, format: &str) -> (Value, PathBuf) {
    let image = first_image(project.kbuild(&["images", "--json", "--format", format]));
    let path = PathBuf::from(image["path"].as_str().unwrap());
    assert_eq!(image["id"], EXAMPLE.id());
    assert_eq!(image["size"], path.metadata().unwrap().len());
    (image, path)
}

fn judge(project: &Project, file: &std::path::Path, script: &str) {
    let (raw, file) = (EXAMPLE.disk().display(), file.display());
    shell(project, &format!("raw={raw} file={file}\n{script}")).ok();
}

#[test]
fn a_wrong_call_names_the_formats() {
    let project = Project::empty();
    (project.kbuild(&["images", "--format", "vdi"]).exits(2)).says(&["qcow2", "ova", "oci"]);
    let both = ["images", "--format", "vhd", "--ids-only"];
    project.kbuild(&both).exits(2).says(&["--ids-only"]);
}

#[test]
#[ignore = "needs tests/run"]
fn a_format_is_made_once_and_stays_while_its_image_is_pinned() {
    let project = EXAMPLE.warm_checkout();
    let (first, path) = export(&project, "qcow2");
    assert_eq!(first["cached"], false);
    judge(
        &project,
        &path,
        "qemu-img check $file && qemu-img compare $raw $file",
    );
    let inode = path.metadata().unwrap().ino();

    project.kbuild(&["cache", "gc", "--max-age", "0s"]).ok();
    let (again, same) = export(&project, "qcow2");
    assert_eq!((&again["cached"], &same), (&true.into(), &path));
    assert_eq!(path.metadata().unwrap().ino(), inode);
    assert_eq!(export(&project, "raw").1.extension().unwrap(), "raw");

    // As when a machine has run from it.
    judge(&project, &path, "qemu-io -t unsafe -c 'write 0 512' $file");
    assert_eq!(export(&project, "qcow2").0["cached"], false);
    judge(&project, &path, "qemu-img compare $raw $file");

    let forget = ["cache", "gc", "--max-age", "0s", "--forget", "demo"];
    project.kbuild(&forget).ok();
    assert!(!path.exists());
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn every_disk_format_holds_the_raw_disk_and_comes_out_alike_twice() {
        let vmdk = "qemu-img check $file && qemu-img compare -F vmdk $raw $file";
        let ova =
            format!("tar -xf $file && sha256sum --check *.mf && file=$(echo *.vmdk) && {vmdk}");
        let projects = [EXAMPLE.warm_checkout(), EXAMPLE.warm_checkout()];
        for (format, script) in [
            (
                "qcow2",
                "qemu-img check $file && qemu-img compare -F qcow2 $raw $file",
            ),
            ("vhd", "qemu-img compare -F vpc $raw $file"),
            ("vmdk", vmdk),
            ("ova", &ova),
            ("gce", "tar -xzf $file && qemu-img compare $raw disk.raw"),
            ("oci", "skopeo inspect oci-archive:$file"),
        ] {
            let [one, other] = projects.each_ref().map(|it| export(it, format).1);
            judge(&projects[0], &one, script);
            judge(
                &projects[0],
                &one,
                &format!("cmp $file {}", other.display()),
            );
            [one, other].iter().try_for_each(fs::remove_file).unwrap();
        }
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn verify_finds_a_file_that_has_decayed() {
        let project = EXAMPLE.warm_checkout();
        let path = export(&project, "vhd").1;
        project.kbuild(&["cache", "verify"]).ok();
        let file = fs::File::options().write(true).open(&path).unwrap();
        let before = file.metadata().unwrap();
        file.write_all_at(b"!", before.len() - (9 << 20)).unwrap();
        file.set_modified(before.modified().unwrap()).unwrap();
        let verified = project.kbuild(&["cache", "verify", "--json"]);
        assert!(verified.text().contains(".vhd"), "{}", verified.text());
        assert!(!path.exists());
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn the_container_image_has_the_roots_files_and_prepares_a_node() {
        let project = EXAMPLE.warm_checkout();
        let call = ["images", "--format", "oci"];
        project.kbuild(&call).ok().says(&["lacks crictl, kubeadm,"]);
        let path = export(&project, "oci").1;
        split_disk(&project, EXAMPLE.disk());
        let unpack = r#"
            fsck.erofs --extract=wanted --preserve root
            skopeo --insecure-policy copy oci-archive:$file oci:layout:node
            umoci unpack --image layout:node bundle
            mkdir found && tar -xpf layout/$(tar -xOf $file manifest.json | jq -r '.[0].Layers[0]') \
              --numeric-owner -C found
            list() { (cd $1 && find . -printf '%p %y %m %U %G %l\n' | sort); }
            diff <(list wanted) <(list found)
            diff --recursive --no-dereference wanted found
            cmp {wanted,bundle/rootfs}/usr/bin/kubelet
            jq -e '.process.args == ["/usr/local/bin/entrypoint", "/sbin/init"]' bundle/config.json"#;
        judge(&project, &path, unpack);

        project.write("engine", include_str!("container-engine"));
        let inside = r#"cat /kind/version /run/systemd/system.conf.d/* /etc/resolv.conf
            findmnt -no PROPAGATION / && findmnt -no OPTIONS /sys && wc -c /etc/machine-id
            systemctl is-enabled containerd systemd-networkd
            bash -c "echo asked >/dev/udp/192.0.2.1/53""#;
        project.write("bundle/rootfs/inside", inside);
        let run = "unshare --net --mount --pid --fork bash engine bundle/rootfs sh /inside";
        let told = shell(&project, run).ok().text();
        for part in [
            "v1.",
            "DefaultEnvironment=\"HTTP_PROXY=http://a%%20b@proxy.test\"",
            "nameserver 192.0.2.1\n",
            "shared\nro,",
            "33 /etc/machine-id",
            "enabled\nmasked\n",
            "the name server was asked",
        ] {
            assert!(told.contains(part), "{part}\n{told}");
        }
    }
}
