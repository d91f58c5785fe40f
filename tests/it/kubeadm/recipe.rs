//! The `kubeadm` and `tinkerbell` recipes.

use std::path::Path;

use kbuild::image::PAUSE_IMAGE;

use super::{SPEC, with_root};
use crate::images::EXAMPLE;
use crate::support::{KBUILD, file_url, run, shell};

/// Small stand-ins, laid out like the release sites.
const SITES: &str = r"
    mkdir -p site/release/v1.34.90/bin/linux/amd64 late/v1.34.0
    echo v1.34.90 >site/release/stable-1.34.txt
    for file in site/release/v1.34.90/bin/linux/amd64/{kubeadm,kubectl,kubelet}; do
      echo ${file##*/} >$file && sha256sum <$file >$file.sha256
    done
    cd late/v1.34.0 && file=crictl-v1.34.0-linux-amd64.tar.gz
    echo crictl >crictl && tar czf $file crictl && sha256sum <$file >$file.sha256";

#[test]
#[ignore = "needs tests/run"]
fn kubeadm_is_locked_beside_kubernetes_and_crictl_where_it_can_be_had() {
    let project = EXAMPLE.warm_checkout();
    shell(&project, SITES).ok();
    let kbuild = |line: &str| {
        let site = file_url(&project.path("site"));
        let sites = ["KBUILD_KUBERNETES_MIRROR", "KBUILD_CRICTL_MIRROR"].map(|it| (it, &site));
        run(project.command(KBUILD).envs(sites).args(line.split(' '))).ok()
    };
    let lock = || project.read("kbuild.lock").parse::<toml::Table>().unwrap();
    let (spec, before) = (project.read("kbuild.toml"), project.read("kbuild.lock"));
    project.edit(r#""conda-forge", "release""#, r#""release", "conda-forge""#);
    project.edit(
        "[images.node]",
        "[images.capi]\nrecipes = ['kubeadm']\n[images.node]",
    );

    kbuild("lock").says(&["images go without crictl", "--update crictl"]);
    assert_eq!(lock()["version"].as_integer(), Some(3));
    shell(&project, "mv late/* site").ok();
    kbuild("lock --locked");
    assert!(
        kbuild("lock --update crictl")
            .text()
            .contains("crictl: added amd64 1.34.0")
    );

    let built = kbuild("images --json").json();
    assert_eq!(built["images"][1]["id"], EXAMPLE.id());
    let script = r#"
        (cd root/usr/bin && cat kube* crictl)
        chroot root systemctl is-enabled kubelet containerd
        chroot root realpath /usr/libexec/kubernetes
        containerd --config root/etc/containerd/config.toml config dump |
          grep -oE '(bin_dir|sandbox_image) = .*|SystemdCgroup = true|config_path = "/etc/containerd.*'"#;
    let disk = Path::new(built["images"][0]["path"].as_str().unwrap());
    assert_eq!(
        with_root(&project, disk, script).ok().text(),
        format!(
            "kubeadm\nkubectl\nkubelet\ncrictl\nenabled\nenabled\n/opt/libexec/kubernetes
sandbox_image = \"{PAUSE_IMAGE}\"\nbin_dir = \"/opt/cni/bin\"\nSystemdCgroup = true
config_path = \"/etc/containerd/certs.d\"\n"
        )
    );

    project.write("kbuild.toml", spec);
    kbuild("lock");
    assert_eq!(project.read("kbuild.lock"), before);
}

#[test]
fn a_tinkerbell_image_holds_its_metadata_services_address() {
    let spec = format!(
        "{SPEC}machines.tinkerbell.metadata_urls = ['http://192.0.2.2:7172']
        providers.http = {{ url = 'https://images.test', format = 'raw' }}
        images.node.recipes = ['kubeadm', 'tinkerbell']
        images.other = {{}}
        [pools.workers]\nrole = 'worker'\ncount = 1\nimage = 'node'\ntinkerbell = {{}}"
    );
    let images = super::parse(&spec).images;
    let (path, file) = images["node"].files.first_key_value().unwrap();
    assert!(path.is_within("/etc/cloud/cloud.cfg.d") && images["other"].files.is_empty());
    let config: serde_json::Value = serde_json::from_slice(&file.content).unwrap();
    assert_eq!(
        config["datasource"]["Ec2"]["metadata_urls"][0],
        "http://192.0.2.2:7172"
    );
}
