//! Container images in the node's image.

use std::fs;
use std::sync::Arc;

use kbuild_images::Arch;
use kbuild_images::containers::{Archive, Contents, Reference};
use kbuild_store::download::Sha256;
use kbuild_store::{Graph, Silent, Store};
use serde_json::{Value, json};

use super::first_image;
use super::sandbox::{Root, plain};
use crate::servers::http::{Listener, reply};
use crate::servers::{Kind, Server};
use crate::support::{Project, shell};

/// Writes the OCI layout `folder`, whose image `app` says `text` on three platforms. Gives its digest.
pub fn write_layout(project: &Project, folder: &str, text: &str) -> Sha256 {
    let put = |kind: &str, bytes: &[u8]| {
        let hash = Sha256::of(bytes);
        project.write(&format!("{folder}/blobs/sha256/{hash}"), bytes);
        let kind = format!("application/vnd.oci.image.{kind}");
        json!({ "mediaType": kind, "digest": format!("sha256:{hash}"), "size": bytes.len() })
    };
    let put_json = |kind: &str, mut value: Value| {
        value["schemaVersion"] = 2.into();
        value["mediaType"] = format!("application/vnd.oci.image.{kind}").into();
        put(kind, value.to_string().as_bytes())
    };
    let manifests = ["386", "arm64", "amd64"].map(|arch| {
        project.write("says", format!("{text} {arch}\n"));
        let layer = shell(project, "tar --mtime=@0 -c says").ok().stdout;
        let layer = put("layer.v1.tar", &layer);
        let rootfs = json!({ "type": "layers", "diff_ids": [layer["digest"]] });
        let config = json!({ "os": "linux", "architecture": arch, "rootfs": rootfs });
        let config = put("config.v1+json", config.to_string().as_bytes());
        let mut entry = put_json(
            "manifest.v1+json",
            json!({ "config": config, "layers": [layer] }),
        );
        entry["platform"] = json!({ "os": "linux", "architecture": arch });
        entry
    });
    let mut root = put_json("index.v1+json", json!({ "manifests": manifests }));
    root["annotations"] = json!({ "org.opencontainers.image.ref.name": "app" });
    let index = json!({ "schemaVersion": 2, "manifests": [root] });
    project.write(&format!("{folder}/index.json"), index.to_string());
    let version = r#"{"imageLayoutVersion":"1.0.0"}"#;
    project.write(&format!("{folder}/oci-layout"), version);
    root["digest"].as_str().unwrap()[7..].parse().unwrap()
}

#[test]
fn names_are_completed_as_docker_completes_them() {
    let digest = format!("@sha256:{}", Sha256::of(b""));
    for (given, whole) in [
        ("nginx", "docker.io/library/nginx:latest"),
        ("index.docker.io/nginx:1", "docker.io/library/nginx:1"),
        ("team/app:1", "docker.io/team/app:1"),
        ("localhost/app", "localhost/app:latest"),
        ("host:5000/a/b", "host:5000/a/b:latest"),
        (&format!("a.io/b{digest}"), &format!("a.io/b{digest}")),
        (&format!("a.io/b:1{digest}"), &format!("a.io/b:1{digest}")),
    ] {
        assert_eq!(given.parse::<Reference>().unwrap().to_string(), whole);
    }
    for bad in [
        "",
        "App",
        "a:",
        "a b",
        "a.io/../b",
        "oci://a.io/b",
        "a@sha256:12",
        "u:p@a.io/b",
    ] {
        assert!(bad.parse::<Reference>().is_err(), "{bad}");
    }
}

#[test]
#[ignore = "needs tests/run"]
fn archives_are_read_as_tools_write_them_or_refused_with_the_cause() {
    let project = Project::empty();
    let digest = write_layout(&project, "layout", "hello");
    let script = "tar -C layout -czf all.tgz .
        for name in one two; do skopeo --insecure-policy --override-arch amd64 copy -q \
          oci:layout:app docker-archive:$name.tar:example.com/$name:1; done
        zstd -q one.tar && head -c 2000 two.tar >cut.tar && tar -cf none.tar says
        mkdir both && tar -C both -xf two.tar
        jq '. + [.[0] | .Config = \"other\" | .RepoTags = [\"other:1\"]]' both/manifest.json >list
        mv list both/manifest.json && tar -C both -cf both.tar .
        grep -rlZ 'hello amd64' layout | xargs -0 sed -i s/hello/jello/ && tar -C layout -cf damaged.tar .";
    shell(&project, script).ok();
    let graph = Graph::new(
        Store::open(&project.outside("store")).unwrap(),
        Arc::new(Silent),
    );
    let read = |file: &str, name: &str, arch| -> anyhow::Result<Contents> {
        let file = fs::File::open(project.path(file))?;
        Archive::read(graph.store(), file)?.image(&name.parse()?, arch)
    };
    let [amd64, arm64] = Arch::ALL.map(|arch| read("all.tgz", "any", arch).unwrap());
    assert_eq!((amd64.root.sha256, arm64.root.sha256), (digest, digest));
    assert_ne!(amd64.blobs, arm64.blobs);
    for (file, name) in [("one.tar.zst", "any"), ("both.tar", "example.com/two:1")] {
        assert_eq!(
            read(file, name, Arch::Amd64).unwrap().blobs[1],
            amd64.blobs[1]
        );
    }
    for (file, arch, cause) in [
        ("one.tar", Arch::Arm64, "not for linux/arm64"),
        ("both.tar", Arch::Amd64, "other:1"),
        ("cut.tar", Arch::Amd64, "ends in the middle"),
        ("none.tar", Arch::Amd64, "no container image"),
        ("layout/index.json", Arch::Amd64, "not a whole tar file"),
        ("damaged.tar", Arch::Amd64, "has it damaged"),
    ] {
        let error = format!("{:#}", read(file, "any", arch).unwrap_err());
        assert!(error.contains(cause), "{file}: {error}");
    }
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn images_from_a_registry_and_archives_are_pinned_bundled_and_there_for_containerd() {
        let mut registry = Server::start(Kind::Oci);
        let app = format!("{}/team/app", registry.address());
        let project = plain(&format!(
            "packages = ['containerd']\ncontainers = ['{app}:2']"
        ));
        let push = |text| {
            let digest = write_layout(&project, text, text);
            let options = "-q --all --preserve-digests --dest-tls-verify=false";
            let copy =
                format!("skopeo --insecure-policy copy {options} oci:{text}:app docker://{app}:1");
            shell(&project, &copy).ok();
            digest.to_string()
        };
        let first = push("first");
        (project.kbuild(&["lock"]).exits(1)).says(&[&format!("{app}:2"), "has no 2"]);

        write_layout(&project, "saved", "saved");
        write_layout(&project, "served", "served");
        let script = "skopeo --insecure-policy copy -q oci:saved:app docker-archive:saved.tar
            tar -C served -czf ../served.tgz .";
        shell(&project, script).ok();
        let served = fs::read(project.outside("served.tgz")).unwrap();
        let hash = Sha256::of(&served);
        let web = Listener::answering(move |_| reply(200, &[], &served));
        let more = format!(
            "app:1', {{ name = 'saved:3', archive = 'saved.tar' }}, \
             {{ name = 'example.com/served', url = '{}/served.tgz', sha256 = '{hash}' }}",
            web.url()
        );
        project.edit("app:2'", &more);
        (project.kbuild(&["lock", "--offline"]).exits(1)).says(&["--offline forbids"]);
        project.kbuild(&["lock"]).ok();
        let second = push("second");
        project.kbuild(&["lock"]).ok();
        assert!(project.read("kbuild.lock").contains(&first));
        let mut mirrored = project.command(crate::support::KBUILD);
        mirrored.env(
            "KBUILD_REGISTRY_MIRRORS",
            format!("{0}={0}/none", registry.address()),
        );
        let update = ["lock", "--update", &format!("{app}:1")];
        (crate::support::run(mirrored.args(update)).exits(1)).says(&["has no 1"]);
        let told = project.kbuild(&update).ok().text();
        assert!(
            told.contains(&first[..12]) && told.contains(&second[..12]),
            "{told}"
        );

        // An index, a manifest, a config and a layer each, and no index in Docker's archive.
        assert_eq!(
            project.kbuild(&["fetch", "--json"]).ok().json()["files"],
            11
        );
        (project.kbuild(&["cache", "export", "--inputs-only", "../inputs.tar"])).ok();
        registry.stop();
        drop(web);
        fs::remove_dir_all(project.outside("store")).unwrap();
        project.kbuild(&["cache", "import", "../inputs.tar"]).ok();
        let image = first_image(project.kbuild(&["images", "--json", "--offline", "--locked"]));
        let root = Root::of(&project, image);

        let drop_in =
            root.text("/usr/lib/systemd/system/containerd.service.d/20-kbuild-containers.conf");
        let load = drop_in
            .lines()
            .find_map(|line| line.strip_prefix("ExecStartPost=-"));
        let load = format!("tree{}", load.unwrap().replace(" /", " tree/"));
        let script = format!(
            r#"fsck.erofs --extract=tree {}
            printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]' >config
            export CONTAINERD_ADDRESS=$PWD/socket CONTAINERD_SNAPSHOTTER=native
            timeout 120 containerd -c config --root $PWD/data --state $PWD/state -a $PWD/socket >log 2>&1 &
            trap "kill $!; wait" EXIT
            for _ in $(seq 300); do [ -S socket ] || sleep 0.1; done
            {load} >&2
            ctr -n k8s.io images tag docker.io/library/saved:3 example.com/earlier:1 >&2
            {load} >&2
            ctr -n k8s.io images list -q 'labels."io.cri-containerd.pinned"==pinned'
            cat data/*.native/snapshots/*/says"#,
            root.place
        );
        let text = shell(&project, &script).ok().text();
        let (tagged, by_digest) = (format!("{app}:1"), format!("{app}@sha256:{second}"));
        let names = [
            &tagged,
            &by_digest,
            "docker.io/library/saved:3",
            "example.com/served:latest",
        ];
        for line in names
            .into_iter()
            .chain(["second amd64", "saved amd64", "served amd64"])
        {
            assert!(text.lines().any(|it| it == line), "no {line} in {text}");
        }
        assert!(!text.contains("earlier"), "{text}");

        project.edit("packages = ['containerd']\n", "");
        (project.kbuild(&["images", "--ids-only"]).exits(1)).says(&["needs containerd"]);
    }
}
