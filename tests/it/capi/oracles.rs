//! The objects before those who will read them: an API server, kubeadm, cloud-init and OpenSSL.

use std::collections::BTreeSet;
use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use kbuild::import::{self, Source};
use kbuild::render::capi::kube_vip;
use kbuild::render::objects::Object;
use serde_json::{Value, json};

use super::{FILES, PLATFORMS, body, everything, item, least, objects, properties, with, yaml};
use crate::api_server::{ApiServer, corpus};
use crate::generated::{self, SSH_KEY};
use crate::support::{Project, run};

/// What each EKS Anywhere case of the corpus renders, but for those with a fault of their own.
fn corpus_objects() -> Vec<Object> {
    let cases = fs::read_dir(corpus().unwrap().join("eksa"))
        .unwrap()
        .flatten();
    let configs = cases.filter_map(|case| fs::read(case.path().join("cluster.yaml")).ok());
    let clusters =
        configs.filter_map(|it| import::run(&[Source::new("cluster.yaml", it)], None).cluster);
    let clusters = Vec::from_iter(clusters);
    assert!(clusters.len() >= 10, "only {} cases", clusters.len());
    clusters.iter().flat_map(generated::objects).collect()
}

#[test]
#[ignore = "needs tests/run"]
fn every_providers_objects_pass_strict_validation() {
    let Some(api) = ApiServer::start() else {
        return;
    };
    let written = PLATFORMS.into_iter().map(everything);
    let seeded = (properties::SPECS.iter()).map(|specs| specs[0].clone());
    let all = written.chain(seeded).flat_map(|spec| objects(&spec));
    let mut all = Vec::from_iter(all.chain(corpus_objects()).map(|object| object.body));
    // What the resource sets will apply.
    let maps = all.iter().filter(|it| it["kind"] == "ConfigMap");
    let entries = maps.flat_map(|it| it["data"].as_object().unwrap());
    all.extend(Vec::from_iter(
        entries
            .filter(|(key, _)| *key != "manifest.yaml")
            .map(|(_, it)| yaml(it)),
    ));
    let config = &all
        .iter()
        .find(|it| it["kind"] == "KubeadmControlPlane")
        .unwrap()["spec"];
    let pod = item(
        &config["kubeadmConfigSpec"]["files"],
        "path",
        kube_vip::MANIFEST,
    );
    all.push(yaml(&pod["content"]));
    all.extend(crate::machine_controller::every_platform());
    // Many differ only in whose they are.
    let mut seen = BTreeSet::new();
    all.retain(|it| {
        seen.insert(
            with(
                it.clone(),
                &json!({"metadata": {"labels": null, "namespace": null}}),
            )
            .to_string(),
        )
    });

    let refusals = Vec::from_iter(all.iter().filter_map(|it| api.validate(it).err()));
    assert_eq!(refusals, [""; 0]);

    // The one field that upstream lacks shows that the server is strict.
    let with_etcd = objects(&everything("docker"));
    let cluster = super::named(&with_etcd, "Cluster", "shop");
    let (mut extended, extension) = (cluster.body.clone(), &cluster.extensions[0]);
    extended["spec"][extension.field] = extension.value.clone();
    assert!(
        api.validate(&extended)
            .unwrap_err()
            .contains(extension.field)
    );
}

#[test]
#[ignore = "needs tests/run"]
fn kubeadm_takes_the_configurations() {
    let project = Project::empty();
    for platform in PLATFORMS {
        // Jinja would fill in the name.
        let patch = json!({"machines": {"node_name": "one"}, "pools": {"store": null}});
        let all = objects(&with(everything(platform), &patch));
        let main = &body(&all, "KubeadmControlPlane", "main")["spec"]["kubeadmConfigSpec"];
        let web = &body(&all, "KubeadmConfigTemplate", "web")["spec"]["template"]["spec"];
        // What the bootstrap provider adds.
        let discovery =
            json!({"discovery": {"file": {"kubeConfigPath": "https://192.0.2.10/found"}}});
        let address = json!({"localAPIEndpoint": {"advertiseAddress": "192.0.2.20"}});
        let parts = [
            (
                "Cluster",
                &main["clusterConfiguration"],
                json!({"kubernetesVersion": "v1.34.3"}),
            ),
            ("Init", &main["initConfiguration"], address),
            ("Join", &web["joinConfiguration"], discovery),
        ];
        let documents = parts.map(|(kind, part, added)| {
            let kind = format!("{kind}Configuration");
            let head = json!({"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": kind});
            with(with(head, part), &added)
        });
        project.write("kubeadm.yaml", kbuild::render::yaml::documents(&documents));
        run(project
            .command("kubeadm")
            .args(["config", "validate", "--config=kubeadm.yaml"]))
        .ok();
    }
}

#[test]
#[ignore = "needs tests/run"]
fn users_text_comes_out_of_cloud_inits_jinja_as_it_went_in() {
    let text = "a{{ 7*7 }}{%raw%}{{{# b: 'c' #d {% \"e\" \\";
    let key = format!("{SSH_KEY} {text} PROVIDER_ID");
    let patch =
        json!({"ssh": {"authorized_keys": [key]}, "pools": {"web": {"kubelet": {"x": text}}}});
    let all = objects(&with(least("vsphere"), &patch));
    let config = &body(&all, "KubeadmConfigTemplate", "web")["spec"]["template"]["spec"];
    let flags = &config["joinConfiguration"]["nodeRegistration"]["kubeletExtraArgs"];

    // The bootstrap provider pastes a key as it is, and quotes kubeadm's config.
    let pasted = config["users"][0]["sshAuthorizedKeys"][0].as_str().unwrap();
    assert!(!pasted.contains("PROVIDER_ID"));
    let flag = &item(flags, "name", "x")["value"];
    let project = Project::empty();
    project.write(
        "data",
        format!("## template: jinja\n#cloud-config\nkey: {pasted}\nflag: {flag}\n"),
    );
    project.write("instance.json", "{\"v1\": {}}");
    let render = ["devel", "render", "--instance-data=instance.json", "data"];
    let rendered = run(project.command("cloud-init").args(render)).ok().text();
    assert_eq!(yaml(&json!(rendered)), json!({"key": key, "flag": text}));
}

#[test]
#[ignore = "needs tests/run"]
fn the_authenticators_certificate_is_lasting_and_good_for_localhost() {
    let project = Project::new(&generated::toml(&everything("docker")));
    FILES
        .iter()
        .for_each(|(name, text)| project.write(name, text));
    let plain = project.kbuild(&["render", "capi"]).ok().text();
    assert!(plain.contains("aws-auth") && !plain.contains("hunter2"));

    let reveal = || {
        let all = project
            .kbuild(&["render", "capi", "--reveal", "--json"])
            .ok()
            .json();
        let is_it = |it: &&Value| it["metadata"]["name"] == "shop-aws-iam-authenticator-ca";
        all["items"].as_array().unwrap().iter().find(is_it).unwrap()["data"].clone()
    };
    let data = reveal();
    assert_eq!(data, reveal());
    for name in ["cert.pem", "key.pem"] {
        project.write(
            name,
            BASE64_STANDARD
                .decode(data[name].as_str().unwrap())
                .unwrap(),
        );
    }
    let openssl = |args: &str| {
        run(project.command("openssl").args(args.split(' ')))
            .ok()
            .text()
    };
    openssl("verify -CAfile cert.pem -verify_hostname localhost -purpose sslserver cert.pem");
    openssl("x509 -in cert.pem -checkend 300000000");
    assert_eq!(
        openssl("x509 -in cert.pem -pubkey -noout"),
        openssl("pkey -in key.pem -pubout")
    );
}
