//! The service account issuer: its table, its flags and its documents.

mod full;
mod publishing;
mod record;

use std::fs;
use std::io::Read;

use serde_json::json;

use crate::api_server::corpus;
use crate::support::{Project, commit};

const INTERNAL: &str = "https://kubernetes.default.svc.cluster.local";
const KEYS: &str = "openid/v1/jwks";
const CONFIGURATION: &str = ".well-known/openid-configuration";

/// It has no host yet, and ends in the issuer's table.
const SPEC: &str = "cluster = { name = 'demo', kubernetes = '1.34' }\n\
    images.node.recipes = ['kubernetes']\n\
    [pools.control]\nrole = 'control-plane'\nimage = 'node'\n\
    [kubernetes.service_accounts]\n";

fn project(table: &str) -> Project {
    Project::new(&format!("{SPEC}{table}\n"))
}

fn show(project: &Project, name: &str) -> String {
    project.kbuild(&["show", name]).ok().text()
}

/// The API server's flags that bear on tokens, in their order.
fn flags(project: &Project) -> Vec<String> {
    let tarball = project.kbuild(&["show", "config/control"]).ok().stdout;
    let (mut archive, mut unit) = (tar::Archive::new(&tarball[..]), String::new());
    let mut entries = archive.entries().unwrap().flatten();
    let found = entries.find(|it| it.path().unwrap().ends_with("kube-apiserver.service"));
    found.unwrap().read_to_string(&mut unit).unwrap();
    let all = unit.lines().filter_map(|line| line.split('"').nth(1));
    all.filter(|flag| flag.starts_with("--service-account") || flag.starts_with("--api-aud"))
        .map(String::from)
        .collect()
}

/// Makes `cert/sa` these generations, of which the last is current.
pub fn trust(project: &Project, public: &[&str]) {
    let path = "kbuild.secrets/cert/sa.toml";
    let old = project.read(path);
    let sealed_to = old.lines().find(|it| it.starts_with("sealed_to")).unwrap();
    let mut text = format!("format = 1\n{sealed_to}\ncurrent = '{}'\n", public.len());
    for (version, pem) in (1..).zip(public) {
        text += &format!("[[generations]]\nversion = '{version}'\npublic = '''{pem}'''\n");
        text += "sealed = ''\n";
    }
    project.write(path, text);
}

#[test]
fn the_documents_equal_those_of_kops() {
    let Some(corpus) = corpus() else { return };
    let read = |name: &str| fs::read_to_string(corpus.join("kops").join(name)).unwrap();
    let project = project("issuer = 'https://discovery.example.com/minimal.example.com'");
    project.kbuild(&["build", "issuer/"]).ok();
    fs::remove_file(project.outside("key.txt")).unwrap();
    let certificates = read("service-account-certs.pem");
    let certificates = Vec::from_iter(certificates.split_inclusive("-----END CERTIFICATE-----\n"));
    trust(&project, &certificates);
    let [keys, configuration] =
        ["issuer/jwks", "issuer/openid-configuration"].map(|name| show(&project, name));
    for case in ["irsa", "public-jwks-apiserver"] {
        assert_eq!(keys, read(&format!("{case}/keys.json")));
        assert_eq!(configuration, read(&format!("{case}/discovery.json")));
    }
    for damaged in ["", &certificates[0].replace("MIIB", "AAAA")] {
        trust(&project, &[damaged]);
        (project.kbuild(&["show", "issuer/jwks"]).exits(1)).says(&["sa.toml", "restore it"]);
    }
}

#[test]
fn the_issuer_is_the_stores_address_unless_it_is_given() {
    for (store, issuer) in [
        "s3://b/x/y/?region=eu-west-1 https://b.s3.eu-west-1.amazonaws.com/x/y",
        "s3://b.c?region=cn-north-1 https://s3.cn-north-1.amazonaws.com.cn/b.c",
        "s3://b/x?endpoint=https://minio.example:9000/ https://minio.example:9000/b/x",
        "gs://b/x https://storage.googleapis.com/b/x",
        "az://b/x?account=ours https://ours.blob.core.windows.net/b/x",
    ]
    .map(|pair| pair.split_once(' ').unwrap())
    {
        let project = project(&format!("discovery_store = '{store}'"));
        let shown = project.kbuild(&["show", "issuer/openid-configuration"]);
        assert_eq!(shown.ok().json()["issuer"], issuer);
        assert!(!project.path("kbuild.secrets").exists());
    }
    let project = project("discovery_store = 'gs://b'\nissuer = 'https://id.example/'");
    let shown = project.kbuild(&["show", "issuer/openid-configuration"]);
    let shown = shown.ok().json();
    assert_eq!(shown["issuer"], "https://id.example/");
    assert_eq!(shown["jwks_uri"], "https://id.example/openid/v1/jwks");
}

#[test]
fn a_table_that_cannot_work_is_refused() {
    let own = "issuer = 'https://a'\n";
    let flag = |name| format!("{own}[roles.control-plane.apiserver]\n{name} = '/x'");
    let beside = |a, b| format!("{own}discovery_store = '{a}'\n[pull]\nurl = '{b}'");
    for (table, cause) in [
        ("discovery_store = 's3://b'", "no ?region=NAME"),
        ("discovery_store = 'az://b'", "no ?account=NAME"),
        ("discovery_store = 'www'", "a folder has no address"),
        ("discovery_store = 'gs://b?endpoint=http://a'", "not HTTPS"),
        ("discovery_store = 'oci://a/b'", "a registry"),
        ("discovery_store = 's3://*?region=a'", "a bucket's name"),
        ("issuer = 'http://a'", "not an issuer's URL"),
        ("issuer = 'https://a?b'", "not an issuer's URL"),
        ("accepted_issuers = ['a,b']", "not an issuer"),
        (&flag("service-account-issuer"), "would override"),
        (&flag("service-account-signing-key-file"), "would override"),
        (&beside("gs://b/oidc", "gs://b/own"), "that of `[pull]`"),
        (&beside("/srv", "/srv/own"), "that of `[pull]`"),
    ] {
        let refused = project(table).kbuild(&["validate"]).exits(2);
        refused.says(&[cause, "kbuild.toml:", "1 error"]);
    }
    (project(&beside("s3://b/oidc", "s3://b/own")).kbuild(&["validate"])).ok();
    let project = project(own);
    project.edit("image = 'node'", "");
    (project.kbuild(&["validate"]).exits(2)).says(&["runs no API server"]);
}

#[test]
fn the_api_server_keeps_every_issuer_and_audience() {
    let of_issuers = |table| {
        let mut flags = flags(&project(table));
        flags.retain(|flag| !flag.contains("key-file"));
        flags
    };
    let issuer = |name: &str| format!("--service-account-issuer={name}");
    assert_eq!(of_issuers("accepted_issuers = []"), [issuer(INTERNAL)]);
    assert_eq!(
        of_issuers("issuer = 'https://new'\naccepted_issuers = ['old', 'https://new']"),
        [
            format!("--api-audiences=https://new,{INTERNAL},old"),
            issuer("https://new"),
            issuer(INTERNAL),
            issuer("old"),
            format!("--service-account-jwks-uri=https://new/{KEYS}"),
        ]
    );
}

#[test]
fn a_change_that_would_void_tokens_is_refused() {
    let project = project("");
    project.edit("image = 'node'", "image = 'node'\nhosts.a = '192.0.2.1'");
    let step = |old: &str, new: &str| {
        commit(&project, ".");
        project.edit(old, new);
        let plan = project.kbuild(&["plan", "--against", "HEAD", "--json"]);
        plan.ok().json()
    };
    let refusal = |plan: serde_json::Value| plan["hosts"][0]["stale"].as_str().map(String::from);
    let first = "issuer = 'https://one'\ndiscovery_store = 'www'";
    let plan = step("accounts]", &format!("accounts]\n{first}"));
    assert_eq!(
        plan["others"][1],
        json!({
            "name": "issuer/openid-configuration",
            "causes": ["publish to www: issuer (none) → https://one"],
        })
    );
    assert_eq!(refusal(plan), None);
    let plan = step("//one'", "//two'\naccepted_issuers = ['https://one']");
    assert_eq!(plan["others"].as_array().unwrap().len(), 1);
    assert_eq!(refusal(plan), None);
    assert_eq!(refusal(step("accepted_issuers", "#")), None);
    let why = refusal(step("//two", "//three")).unwrap();
    assert!(why.contains("https://two") && why.contains("accepted_issuers"));
    let whole = project.read("kbuild.toml");
    let table = &whole[whole.find("[kubernetes.").unwrap()..];
    assert!(refusal(step(table, "")).unwrap().contains("https://three"));
}
