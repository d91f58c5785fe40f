//! `sbom/NAME` and `provenance/NAME`.

use std::collections::{BTreeMap, BTreeSet};

use kbuild_store::download::Sha256;
use serde_json::Value;

use super::EXAMPLE;
use super::containers::write_layout;
use super::sandbox::{Root, plain};
use crate::repository::Repository;
use crate::servers::http::{Listener, reply};
use crate::support::{Project, shell};

const NAMES: [&str; 3] = ["sbom/node", "sbom/node/cyclonedx", "provenance/node"];

fn show(project: &Project, name: &str) -> Value {
    project.kbuild(&["show", name, "--locked"]).ok().json()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().unwrap().iter()
}

/// Each package's name, version and hash, in order.
fn locked(project: &Project) -> Vec<[String; 3]> {
    let lock = kbuild::lock::read(&project.dir).unwrap().unwrap();
    let packages = lock.packages("node").unwrap().iter();
    Vec::from_iter(packages.map(|it| [it.name.clone(), it.version.clone(), it.sha256.to_string()]))
}

fn assert_sboms_list_the_lock(project: &Project) {
    let debs = |name: &str, list: &str, [purl, version, hash]: [&str; 3]| {
        let document = show(project, name);
        let at = |item: &Value, place: &str| {
            text(item.pointer(place).unwrap_or(&Value::Null)).to_owned()
        };
        let debs = items(&document[list]).filter(|it| at(it, purl).starts_with("pkg:deb/"));
        Vec::from_iter(debs.map(|it| ["/name", version, hash].map(|place| at(it, place))))
    };
    let in_spdx = [
        "/externalRefs/0/referenceLocator",
        "/versionInfo",
        "/checksums/0/checksumValue",
    ];
    let in_cyclonedx = ["/purl", "/version", "/hashes/0/content"];
    let locked = locked(project);
    assert!(locked.len() > 100);
    assert_eq!(debs(NAMES[0], "packages", in_spdx), locked);
    assert_eq!(debs(NAMES[1], "components", in_cyclonedx), locked);
}

/// The provenance's inputs: each one's hash, by name.
fn inputs(project: &Project) -> BTreeMap<String, String> {
    let provenance = show(project, NAMES[2]);
    let all = items(&provenance["predicate"]["buildDefinition"]["resolvedDependencies"]);
    let pair = |input: &Value| {
        let hash = input["digest"]
            .as_object()
            .unwrap()
            .values()
            .next()
            .unwrap();
        (text(&input["name"]).to_owned(), text(hash).to_owned())
    };
    all.map(pair).collect()
}

#[test]
#[ignore = "needs tests/run"]
fn the_sboms_list_exactly_the_locked_packages_and_provenance_names_every_input() {
    let project = EXAMPLE.warm_checkout();
    assert_sboms_list_the_lock(&project);
    let spdx = show(&project, NAMES[0]);
    let libc = items(&spdx["packages"])
        .find(|it| it["name"] == "libc6")
        .unwrap();
    let purl = text(&libc["externalRefs"][0]["referenceLocator"]);
    assert!(
        purl.ends_with("?arch=amd64&distro=debian-13&upstream=glibc"),
        "{purl}"
    );

    let subject = &show(&project, NAMES[2])["subject"][0];
    assert_eq!(subject["digest"]["kbuildImageId"], EXAMPLE.id());
    let inputs = inputs(&project);
    let hashes = BTreeSet::from_iter(inputs.values().map(String::as_str));
    let lock = kbuild::lock::read(&project.dir).unwrap().unwrap();
    for input in lock.inputs().unwrap().keys() {
        assert!(hashes.contains(input.split(':').nth(1).unwrap()), "{input}");
    }
    assert_eq!(
        inputs["file/etc/issue"],
        Sha256::of(b"Built by kbuild\n").to_string()
    );
    assert!(inputs.contains_key("recipe/base") && inputs.contains_key("recipe/kubernetes"));
}

#[test]
#[ignore = "needs tests/run"]
fn documents_are_made_once_need_no_disk_and_follow_the_lock() {
    let build = |project: &Project| {
        let built = project.kbuild(&["build", "sbom/", "provenance/", "--json", "--offline"]);
        let built = built.ok().json();
        let row = |it: &Value| {
            (
                text(&it["name"]).to_owned(),
                (it["id"].clone(), it["cached"] == true),
            )
        };
        BTreeMap::from_iter(items(&built["artifacts"]).map(row))
    };
    let project = EXAMPLE.warm_checkout();
    // As with an image whose record alone has come from a cache.
    shell(
        &project,
        "find ../store/objects -type f -size +2M -delete; rm ../store/files/*.raw",
    )
    .ok();
    let (first, second) = (build(&project), build(&project));
    assert_eq!(first.len(), NAMES.len());
    for name in NAMES {
        assert!(!first[name].1);
        assert_eq!(second[name], (first[name].0.clone(), true));
    }
    assert_eq!(build(&EXAMPLE.warm_checkout()), first);

    // Where a package lies in the archive changes no byte of the image.
    shell(
        &project,
        "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a",
    )
    .ok();
    let lock = project.read("kbuild.lock");
    project.write(
        "kbuild.lock",
        lock.replace("/b/bash/bash_", "/b/moved/bash_"),
    );
    assert_ne!(build(&project)[NAMES[0]].0, first[NAMES[0]].0);
    let difference = project
        .kbuild(&["diff", "sbom/node@HEAD", "--offline"])
        .ok()
        .text();
    let is_new = |line: &str| line.starts_with('+') && line.contains("/b/moved/bash_");
    assert!(difference.lines().any(is_new), "{difference}");
}

mod full {
    use super::*;

    /// Each takes a file's name, and fails unless the document is valid.
    const VALIDATORS: [&str; 3] = [
        "pyspdxtools --infile",
        r#"attestation-python -c '
import sys
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
error = JsonStrictValidator(SchemaVersion.V1_6).validate_str(open(sys.argv[1]).read())
assert error is None, error'"#,
        r#"attestation-python -c '
import json, sys
from google.protobuf.json_format import ParseDict
from in_toto_attestation.predicates.provenance.v1.provenance_pb2 import Provenance
from in_toto_attestation.v1 import resource_descriptor, statement, statement_pb2
given = json.load(open(sys.argv[1]))
statement.Statement.copy_from_pb(ParseDict(given, statement_pb2.Statement())).validate()
for one in ParseDict(given["predicate"], Provenance()).build_definition.resolved_dependencies:
    resource_descriptor.ResourceDescriptor.copy_from_pb(one).validate()'"#,
    ];

    #[test]
    #[ignore = "needs tests/run"]
    fn an_image_with_every_kind_of_input_has_documents_that_their_validators_accept() {
        let repository = Repository::new();
        repository.add("own+plus", "2~a", &[]);
        repository.publish();
        let (project, tool) = (EXAMPLE.warm_checkout(), Sha256::of(b"tool"));
        let server = Listener::answering(|_| reply(200, &[], "tool"));
        let url = format!("{}/a%20tool", server.url());
        let digest = write_layout(&project, "layout", "hello");
        shell(&project, "tar -C layout -cf app.tar .").ok();
        let keys = format!(
            "[images.node]\ncommands = ['echo unseen >/opt/said']\n\
             files.'/opt/a tool' = {{ url = '{url}', sha256 = '{tool}' }}\n\
             containers = [{{ name = 'example.com/team/app:1', archive = 'app.tar' }}]"
        );
        project.edit("[images.node]", &keys);
        repository.declare_in(&project);
        project.edit("packages = [", "packages = ['own+plus', ");
        project.kbuild(&["lock"]).ok();
        assert_sboms_list_the_lock(&project);

        let inputs = inputs(&project);
        let archive = std::fs::read(project.path("app.tar")).unwrap();
        for (name, hash) in [
            ("download/opt/a tool", tool),
            ("container/example.com/team/app:1", digest),
            (
                "container-archive/example.com/team/app:1",
                Sha256::of(&archive),
            ),
            ("command/1", Sha256::of(b"echo unseen >/opt/said")),
        ] {
            assert_eq!(inputs[name], hash.to_string(), "{name}");
        }
        assert!(inputs.contains_key("repository-key/own"));

        let purls = [
            "pkg:deb/own/own%2Bplus@2~a?".to_owned(),
            format!("pkg:generic/a%20tool?checksum=sha256:{tool}&download_url=http:"),
            format!("pkg:oci/app@sha256:{digest}?repository_url=example.com%2Fteam%2Fapp&tag=1"),
            "pkg:golang/k8s.io/kubernetes@v1.34.".to_owned(),
        ];
        let needed = ["\"downloadLocation\"", "\"name\"", "\"digest\""];
        for ((name, validator), needed) in NAMES.into_iter().zip(VALIDATORS).zip(needed) {
            let document = project.kbuild(&["show", name]).ok().text();
            purls
                .iter()
                .for_each(|purl| assert!(document.contains(purl), "no {purl} in {name}"));
            assert!(!document.contains("unseen"));
            project.write("whole.json", &document);
            project.write("broken.json", document.replace(needed, "\"other\""));
            shell(&project, &format!("{validator} whole.json")).ok();
            shell(&project, &format!("{validator} broken.json")).exits(1);
        }
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn syft_finds_the_locked_packages_in_the_image_and_in_both_sboms() {
        let project = plain("");
        let root = Root::build(&project);
        shell(
            &project,
            &format!("fsck.erofs --extract=root {}", root.place),
        )
        .ok();
        project.write("spdx.json", show(&project, NAMES[0]).to_string());
        project.write("cyclonedx.json", show(&project, NAMES[1]).to_string());
        let expected = locked(&project).into_iter();
        let expected =
            BTreeSet::from_iter(expected.map(|[name, version, _]| format!("{name} {version}")));
        for source in [
            "dir:root --override-default-catalogers dpkg-db-cataloger",
            "file:spdx.json",
            "file:cyclonedx.json",
        ] {
            let command = match source.strip_prefix("file:") {
                Some(sbom) => format!("syft convert {sbom} -o syft-json"),
                None => format!("syft scan {source} -o syft-json"),
            };
            let found = shell(&project, &command).ok().json();
            let debs = items(&found["artifacts"]).filter(|it| it["type"] == "deb");
            let debs = debs.map(|it| format!("{} {}", text(&it["name"]), text(&it["version"])));
            assert_eq!(BTreeSet::from_iter(debs), expected, "{source}");
            if source.starts_with("dir:") {
                assert_eq!(found["distro"]["id"], "debian");
            }
        }
    }
}
