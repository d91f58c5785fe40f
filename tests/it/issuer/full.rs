//! The issuer with real servers. PyJWT judges tokens by what MinIO serves at their issuer's URL.

use std::fs;
use std::os::unix::fs::symlink;

use kbuild_agent::kubernetes::SEED_DIR;
use serde_json::json;

use super::publishing::{IN_FOLDER, open_up};
use super::{CONFIGURATION, INTERNAL, flags, project, show};
use crate::node_services::server::{Process, Server};
use crate::reapply::sshd::{self, PORT, Sshd};
use crate::servers::{self, Access, Kind};
use crate::support::{KBUILD, Project, Ran, eventually, run};

const MINIO: &str = "127.0.0.1:9000";

/// It knows nothing but the token and the audience.
const VERIFY: &str = r#"
import json, subprocess, sys, jwt
token = sys.argv[1]
def fetch(url):
    return json.loads(subprocess.check_output(["curl", "-fsS", "--cacert", "../ca.crt", url]))
issuer = jwt.decode(token, options={"verify_signature": False})["iss"]
found = fetch(issuer + "/.well-known/openid-configuration")
keys = jwt.PyJWKSet.from_dict(fetch(found["jwks_uri"]))
key = keys[sys.argv[2] or jwt.get_unverified_header(token)["kid"]].key
algorithms = found["id_token_signing_alg_values_supported"]
print(jwt.decode(token, key, algorithms, audience="sts", issuer=found["issuer"])["sub"])
"#;

/// With `kid` in place of the one that the token names, unless it is empty.
fn verify(project: &Project, token: &str, kid: &str) -> Ran {
    run((project.command("/usr/bin/python3")).args(["-c", VERIFY, token, kid]))
}

/// Runs the API server anew, with the flags and the key of `project`.
fn restart(server: &mut Server, project: &Project) {
    fs::write(server.path("sa.pub"), show(project, "cert/sa")).unwrap();
    let reveal = "sed -n '/^-----BEGIN AGE/,/^-----END AGE/p' kbuild.secrets/cert/sa.toml | \
                  age -d -i ../key.txt";
    let key = run(project.command("sh").args(["-c", reveal])).ok().stdout;
    fs::write(server.path("sa.key"), key).unwrap();
    server.stop_api();
    server.start_api_signing(&flags(project).join(" ").replace(SEED_DIR, "."));
}

fn token(server: &Server, more: &str) -> String {
    let made = run(&mut server.kubectl(&format!("create token app {more}")));
    made.ok().text().trim().to_owned()
}

/// As the API server judges a request's token, or one that a service was given for `audiences`.
fn is_taken(server: &Server, token: &str, audiences: &[&str]) -> bool {
    let review = json!({ "spec": { "token": token, "audiences": audiences } });
    let path = "/apis/authentication.k8s.io/v1/tokenreviews";
    let (status, answer) = server.request("POST", path, &review);
    assert_eq!(status, 201, "{answer}");
    answer["status"]["authenticated"] == true
}

#[test]
#[ignore = "needs tests/run"]
fn tokens_verify_against_the_published_keys_and_outlive_a_change_of_issuer() {
    let (ours, mut server) = (project(""), Server::without_api());
    let (home, address) = (ours.outside("minio"), MINIO.parse().unwrap());
    ours.write("../ca.crt", server.read("ca.crt"));
    ours.write(
        "../minio/.minio/certs/public.crt",
        server.read("apiserver.crt"),
    );
    ours.write(
        "../minio/.minio/certs/private.key",
        server.read("apiserver.key"),
    );
    let _minio = Process::start(&mut servers::minio(&home, address));
    let endpoint = format!("https://{MINIO}");
    eventually("MinIO", || {
        let health = format!("{endpoint}/minio/health/cluster");
        run(ours
            .command("curl")
            .args(["-f", "--cacert", "../ca.crt", &health]))
        .code
            == Some(0)
    });
    let publish = || {
        let mut kbuild = ours.command(KBUILD);
        kbuild.envs(Access::new(Kind::S3, address).environment);
        run(kbuild.env("AWS_CA_BUNDLE", "../ca.crt").arg("reapply")).ok();
        open_up(&ours, &endpoint);
    };

    restart(&mut server, &ours);
    eventually("the namespace", || {
        run(&mut server.kubectl("create serviceaccount app")).code == Some(0)
    });
    let internal = token(&server, "");

    let store = format!("discovery_store = 's3://kbuild/one?endpoint={endpoint}'");
    ours.edit("accounts]", &format!("accounts]\n{store}"));
    publish();
    restart(&mut server, &ours);
    assert!(is_taken(&server, &internal, &[]));
    assert!(is_taken(&server, &token(&server, ""), &[INTERNAL]));
    let (first, outward) = (token(&server, ""), token(&server, "--audience=sts"));
    let subject = "system:serviceaccount:default:app\n";
    assert_eq!(verify(&ours, &outward, "").ok().text(), subject);
    assert!(!is_taken(&server, &outward, &[]));
    let published = ours.kbuild(&["show", "issuer/jwks"]).ok().json();
    assert_eq!(server.get("/openid/v1/jwks").unwrap(), published);
    let own = server.get(&format!("/{CONFIGURATION}")).unwrap();
    assert_eq!(
        own["jwks_uri"],
        format!("{endpoint}/kbuild/one/openid/v1/jwks")
    );

    ours.edit("kbuild/one", "kbuild/two");
    let accepted = format!("accounts]\naccepted_issuers = ['{endpoint}/kbuild/one']");
    ours.edit("accounts]", &accepted);
    publish();
    restart(&mut server, &ours);
    assert!(is_taken(&server, &internal, &[]) && is_taken(&server, &first, &[]));
    let outward = token(&server, "--audience=sts");
    assert_eq!(verify(&ours, &outward, "").ok().text(), subject);

    restart(&mut server, &Project::new(&ours.read("kbuild.toml")));
    let foreign = token(&server, "--audience=sts");
    verify(&ours, &foreign, "")
        .exits(1)
        .says(&["no key for kid"]);
    let kid = published["keys"][0]["kid"].as_str().unwrap();
    (verify(&ours, &foreign, kid).exits(1)).says(&["InvalidSignatureError"]);
}

#[test]
#[ignore = "needs tests/run"]
fn azure_and_gcs_take_the_documents() {
    for kind in [Kind::Azure, Kind::Gcs] {
        let store = servers::Server::start(kind);
        let url = &store.url;
        let project = project(&format!("issuer = 'https://a'\ndiscovery_store = '{url}'"));
        for args in [&["reapply"][..], &["plan", "--exit-code"]] {
            run(project.command(KBUILD).envs(&store.environment).args(args)).ok();
        }
        let held = store.bucket().get(CONFIGURATION, 1 << 20).unwrap().unwrap();
        assert_eq!(
            held.bytes,
            show(&project, "issuer/openid-configuration").as_bytes()
        );
        if kind == Kind::Azure {
            let media_type = store.bucket().media_type(CONFIGURATION).unwrap();
            assert_eq!(media_type.unwrap(), "application/json");
        }
    }
}

#[test]
#[ignore = "needs tests/run"]
fn no_api_server_gets_an_issuer_that_is_not_published() {
    let project = project(&format!(
        "{IN_FOLDER}\n[ssh]\nidentity = 'id'\nport = {PORT}"
    ));
    let host = Sshd::start(&sshd::keygen(&project.path("id")));
    let hosts = format!("image = 'node'\nhosts.a = '{}'", host.address);
    project.edit("image = 'node'", &hosts);
    // It reads as empty, and takes no write.
    symlink("absent/www", project.path("www")).unwrap();
    (project.kbuild(&["reapply"]).exits(1)).says(&["cannot publish", "no host was changed"]);
    assert!(!host.path("/var/lib/kbuild").exists());
}
