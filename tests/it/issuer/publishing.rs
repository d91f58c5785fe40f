//! What `plan` and `reapply` do with the discovery store.

use std::fs;
use std::os::unix::fs::symlink;

use super::{CONFIGURATION, KEYS, project, show, trust};
use crate::servers::{self, Kind, Server};
use crate::support::{KBUILD, Project, run};

pub const IN_FOLDER: &str = "issuer = 'https://id.example'\ndiscovery_store = 'www'";

#[test]
fn the_keys_of_another_cluster_are_not_overwritten() {
    let (ours, theirs) = (project(IN_FOLDER), project(IN_FOLDER));
    theirs.kbuild(&["reapply"]).ok();
    symlink(theirs.path("www"), ours.path("www")).unwrap();
    let published = || theirs.read(&format!("www/{KEYS}"));
    let before = published();
    assert!((ours.kbuild(&["plan"]).ok().text()).contains("refused without --force"));
    (ours.kbuild(&["reapply"]).exits(1)).says(&["keys that this checkout lacks"]);
    assert!(published() == before && !ours.path("kbuild.secrets").exists());
    ours.kbuild(&["reapply", "--force"]).ok();
    assert_eq!(published(), show(&ours, "issuer/jwks"));

    // A second generation is listed for as long as it is trusted.
    let [own, other] = [&ours, &theirs].map(|it| show(it, "cert/sa"));
    ours.kbuild(&["plan", "--out", "../plan"]).ok();
    trust(&ours, &[&other, &own]);
    (ours.kbuild(&["reapply", "../plan"]).exits(1)).says(&["issuer/jwks"]);
    assert!((ours.kbuild(&["reapply"]).ok().text()).contains("add key"));
    assert_eq!(published().matches("\"kid\"").count(), 2);
    trust(&ours, &[&other]);
    assert!((ours.kbuild(&["reapply"]).ok().text()).contains("remove key"));
    assert_eq!(published(), before);
}

#[test]
fn a_store_that_cannot_be_read_stops_all_but_force_and_other_pools() {
    let project = project(&format!("{IN_FOLDER}\n[pools.web]\nrole = 'plain'"));
    project.write("www", "not a folder");
    for command in ["plan", "reapply"] {
        (project.kbuild(&[command]).exits(1)).says(&["cannot compare the issuer's documents"]);
        project.kbuild(&[command, "--pool", "web"]).ok();
    }
    let forced = project.kbuild(&["reapply", "--force"]).ok();
    assert!(
        !forced
            .says(&["are not published"])
            .text()
            .contains("publish")
    );
}

#[test]
fn a_refused_run_does_not_report_documents_as_published() {
    let fleet = tempfile::tempdir().unwrap();
    let project = project(&format!(
        "{IN_FOLDER}\n[pull]\nurl = {:?}\n\
         [pools.web]\nrole = 'plain'\ncount = 1\nfiles.'/etc/a' = {{ secret = 'unset' }}",
        fleet.path()
    ));
    let refused = project.kbuild(&["reapply"]).exits(1).says(&["secret set"]);
    assert!(!refused.text().contains("publish to") && !project.path("www").exists());
}

#[test]
fn a_trial_has_a_store_of_its_own() {
    let (project, trial) = (project(IN_FOLDER), tempfile::tempdir().unwrap());
    fs::write(trial.path().join("id"), "").unwrap();
    let mut command = project.command(KBUILD);
    run(command.env("KBUILD_TRIAL", trial.path()).arg("reapply")).ok();
    assert!(trial.path().join("discovery-store").join(KEYS).exists());
    assert!(!project.path("www").exists());
}

/// Gives the bucket the policy that kbuild prints. `alias` holds the login.
pub fn open_up(project: &Project, alias: &str) {
    let policy = project.kbuild(&["render", "policy", "--discovery"]).ok();
    fs::write(project.outside("policy.json"), policy.stdout).unwrap();
    let alias = alias.replace("://", &format!("://{}:{}@", servers::USER, servers::SECRET));
    let mut mc = project.command("mc");
    mc.env("MC_HOST_it", alias);
    mc.env("SSL_CERT_FILE", project.outside("ca.crt"));
    run(mc.args(["anonymous", "set-json", "../policy.json", "it/kbuild"])).ok();
}

#[test]
#[ignore = "needs tests/run"]
fn minio_is_written_once_and_shows_everybody_the_documents_alone() {
    let server = Server::start(Kind::S3);
    let (proxy, url) = (server.proxy(), &server.url);
    let project = project(&format!(
        "issuer = 'https://id.example'\ndiscovery_store = '{url}'\n[pull]\nurl = '{url}'"
    ));
    let kbuild = |args: &[&str]| run(project.command(KBUILD).envs(&proxy.environment).args(args));
    let writes = || {
        let mut all = proxy.take_traffic().requests;
        all.retain(|it| !it.starts_with("GET ") && !it.starts_with("HEAD "));
        all.retain(|it| !it.ends_with("/claim"));
        Vec::from_iter(all.iter().map(|it| it.replace("PUT /kbuild/shared/", "")))
    };
    let plan = kbuild(&["plan", "--exit-code"]).exits(3).text();
    assert!(plan.contains(&format!("issuer/jwks:\n  publish to {url}: add cert/sa")));
    assert!(writes().is_empty());
    kbuild(&["reapply"]).ok();
    let private = [
        "clusters/demo/completed-spec.json",
        "clusters/demo/kbuild-version.txt",
    ];
    assert_eq!(writes(), [[KEYS, CONFIGURATION], private].concat());

    fs::remove_file(project.outside("key.txt")).unwrap();
    kbuild(&["plan", "--exit-code"]).ok();
    kbuild(&["reapply"]).ok();
    let requests = proxy.take_traffic().requests;
    let is_read = |it: &String| it.starts_with("GET ") || it.starts_with("HEAD ");
    assert!(requests.iter().all(is_read), "{requests:?}");

    let keys = show(&project, "issuer/jwks");
    server.bucket().put(KEYS, keys.clone().into()).unwrap();
    assert!((kbuild(&["reapply"]).ok().text()).contains("→ application/json"));
    assert_eq!(writes(), [KEYS]);

    let fetch = |path: &str| {
        let request = servers::get(server.address(), &format!("/kbuild{path}"));
        String::from_utf8(request.forward(server.address()).unwrap()).unwrap()
    };
    assert!(fetch(&format!("/shared/{KEYS}")).starts_with("HTTP/1.1 403"));
    open_up(&project, &server.endpoint);
    let configuration = show(&project, "issuer/openid-configuration");
    for (path, text) in [(KEYS, keys), (CONFIGURATION, configuration)] {
        let reply = fetch(&format!("/shared/{path}"));
        let is_json = reply.contains("Content-Type: application/json\r\n");
        assert!(is_json && reply.ends_with(&text), "{reply}");
    }
    for path in private
        .map(|key| format!("/shared/{key}"))
        .iter()
        .chain([&"/".into()])
    {
        assert!(fetch(path).starts_with("HTTP/1.1 403"), "{path}");
    }
}
