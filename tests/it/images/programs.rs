//! What the `kubernetes` recipe adds beside Debian's packages.

use kbuild::image::{PAUSE_ARCHIVE, PAUSE_IMAGE};

use super::{EXAMPLE, split_disk};
use crate::support::{Project, shell};

#[test]
#[ignore = "needs tests/run"]
fn the_programs_run_in_the_image_and_containerd_imports_its_pause_image() {
    let project = Project::empty();
    split_disk(&project, EXAMPLE.disk());
    shell(&project, "fsck.erofs --extract=tree root").ok();
    let versions = "for name in kubelet kube-{proxy,apiserver,controller-manager,scheduler}; do
        chroot tree $name --version; done; chroot tree kubectl version --client";
    let text = shell(&project, versions).ok().text();
    assert_eq!(text.matches(" v1.34.").count(), 6, "{text}");
    let text = shell(&project, "chroot tree coredns -version").ok().text();
    assert!(text.starts_with("CoreDNS-1."), "{text}");
    // What the agent runs in a cloud.
    let tools = "for name in blkid findmnt mountpoint mount ip{,6}tables{,-restore} timeout; do
        chroot tree $name --version; done; chroot tree mkfs.ext4 -V; chroot tree e2fsck -V
        test -x tree/usr/sbin/resize2fs";
    shell(&project, tools).ok();

    let script = format!(
        r#"printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]' >config
        export CONTAINERD_ADDRESS=$PWD/socket CONTAINERD_NAMESPACE=k8s.io CONTAINERD_SNAPSHOTTER=native
        timeout 120 containerd -c config --root $PWD/data --state $PWD/state -a $PWD/socket >log 2>&1 &
        trap "kill $!; wait" EXIT
        for _ in $(seq 300); do [ -S socket ] || sleep 0.1; done
        ctr images import tree{PAUSE_ARCHIVE} >&2
        ctr images check
        cmp data/*.native/snapshots/*/catatonit tree/usr/bin/catatonit"#
    );
    let text = shell(&project, &script).ok().text();
    let row = text.lines().find(|line| line.starts_with(PAUSE_IMAGE));
    assert!(
        row.is_some_and(|row| row.contains(" complete ") && row.contains("true")),
        "{text}"
    );
}
