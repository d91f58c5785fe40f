//! Signing in to a real registry, and ways in which other registries differ from it.

use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use kbuild_cache::bucket::Pusher;
use serde_json::json;

use crate::servers::http::{Listener, Request, reply};
use crate::servers::{Kind, Server};
use crate::user::User;

/// Lets anyone pull, and `ci` push.
fn token_service(issuer: User) -> Listener {
    let certificate = issuer.run(&["openssl", "x509", "-in", "cert", "-outform", "DER"]);
    let head = json!({ "typ": "JWT", "alg": "RS256", "x5c": [STANDARD.encode(certificate)] });
    let issuer = Mutex::new(issuer);
    Listener::answering(move |request| {
        let asked = request.parameters();
        let password = format!("Basic {}", STANDARD.encode("ci:hush:1"));
        let may_push = match (request.header("authorization"), asked.get("refresh_token")) {
            (None, None) => false,
            (Some(given), _) if given == password => true,
            (_, Some(given)) if given == "hush-refresh" => true,
            _ => return reply(401, &[], r#"{"errors": [{"code": "UNAUTHORIZED"}]}"#),
        };
        let access = asked["scope"].split(' ').map(|scope| {
            let parts = Vec::from_iter(scope.split(':'));
            let actions = parts[2].split(',').filter(|it| may_push || *it == "pull");
            json!({ "type": parts[0], "name": parts[1], "actions": Vec::from_iter(actions) })
        });
        let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
        let claims = json!({
            "iss": "tests", "aud": asked["service"], "nbf": now - 60, "exp": now + 600,
            "access": Vec::from_iter(access),
        });
        let signed = [&head, &claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
        let (signed, issuer) = (signed.join("."), issuer.lock().unwrap());
        issuer.write("signed", &signed);
        let signature = issuer.run(&["openssl", "dgst", "-sha256", "-sign", "key", "signed"]);
        let token = format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature));
        reply(200, &[], json!({ "token": token }).to_string())
    })
}

#[test]
#[ignore = "needs docker-registry"]
fn tokens_are_got_with_what_docker_login_left() {
    let issuer = User::new();
    let make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=tests -keyout key -out cert";
    issuer.run(&Vec::from_iter(make.split(' ')));
    let (certificate, service) = (issuer.path("cert"), token_service(issuer));
    let settings = [
        ("REGISTRY_AUTH_TOKEN_REALM", &*service.url()),
        ("REGISTRY_AUTH_TOKEN_SERVICE", "registry"),
        ("REGISTRY_AUTH_TOKEN_ISSUER", "tests"),
        ("REGISTRY_AUTH_TOKEN_ROOTCERTBUNDLE", &certificate),
    ];
    let server = Server::start_with(Kind::Oci, &settings);
    let (mut user, url, host) = (User::new(), &server.url, server.address().to_string());
    let login = format!("docker login {host}");
    let can_push = |user: &User| {
        let bucket = user.open(url);
        bucket.put("a/b", vec![1; 10_000]).unwrap();
        bucket.put("a/c", vec![]).unwrap();
        bucket.delete("a/c").unwrap();
        assert_eq!(bucket.list("a").unwrap().len(), 1);
    };
    let config = |pair| json!({ "auths": { format!("https://{host}/v1/"): { "auth": STANDARD.encode(pair) } } });
    user.is_told(url, &["no credentials", &login]);
    user.write(".docker/config.json", config("ci:hush:2"));
    user.is_told(url, &["UNAUTHORIZED", &login]);
    user.write(".docker/config.json", "{\n\"auths\": hush");
    user.is_told(url, &["config.json", "line 2"]);
    user.write(".docker/config.json", config("ci:hush:1"));
    can_push(&user);

    user.write(
        ".docker/config.json",
        json!({ "credsStore": "none", "credHelpers": { &host: "vault" } }),
    );
    user.is_told(url, &["docker-credential-vault"]);
    let secret = json!({ "Username": "<token>", "Secret": "hush-refresh" });
    let script = format!("read -r host; [ \"$1 $host\" = 'get {host}' ] && echo '{secret}'");
    user.install("docker-credential-vault", &script);
    can_push(&user);

    user.install(
        "docker-credential-vault",
        "echo credentials not found in native keychain; exit 1",
    );
    assert!(user.open(url).get("a/b", 10_000).unwrap().is_some());
    user.is_told(url, &["no credentials"]);
    user.set("DOCKER_AUTH_CONFIG", &config("ci:hush:1").to_string());
    can_push(&user);
}

/// It wants a password, gives one tag to a page, ignores ranges, keeps blobs on another server,
/// and does not delete.
#[test]
#[ignore = "needs docker-registry"]
fn a_registry_may_differ_in_all_that_the_standard_leaves_open() {
    let server = Server::start(Kind::Oci);
    let real = server.address();
    let elsewhere = Listener::answering(move |request| {
        let mut request = request.clone();
        request.headers.retain(|(name, _)| name != "range");
        match request.header("authorization") {
            None => request.forward(real).unwrap(),
            Some(_) => reply(400, &[], ""),
        }
    });
    let other = elsewhere.address;
    let front = Listener::answering(move |request| {
        let password = format!("Basic {}", STANDARD.encode("ci:hush"));
        let (path, mut request) = (request.path(), request.clone());
        match request.method.as_str() {
            _ if request.header("authorization") != Some(&password) => reply(
                401,
                &[("www-authenticate", "Basic realm=\"here\"".into())],
                "",
            ),
            "DELETE" => reply(405, &[], ""),
            "GET" if path.contains("/blobs/") => {
                reply(307, &[("location", format!("http://{other}{path}"))], "")
            }
            "GET" if path.ends_with("/tags/list") => one_tag(&request, real),
            _ => {
                request.headers.retain(|(name, _)| name != "host");
                request.headers.push(("host".into(), other.to_string()));
                request.forward(real).unwrap()
            }
        }
    });
    let (user, host) = (User::new(), front.address.to_string());
    let url = format!("oci://{host}/cache");
    let config =
        |password| json!({ "auths": { &host: { "username": "ci", "password": password } } });
    user.write(".docker/config.json", config("hush-wrong"));
    user.is_told(&url, &["refused the credentials"]);
    user.write(".docker/config.json", config("hush"));

    let (bucket, bytes) = (
        user.open(&url),
        Vec::from_iter((0..20_000).map(|n| (n / 100) as u8)),
    );
    for key in ["a/1", "a/2", "a/3"] {
        bucket.put(key, bytes.clone()).unwrap();
    }
    assert_eq!(bucket.list("a").unwrap().len(), 3);
    assert_eq!(
        bucket.get_range("a/2", 995..1005).unwrap().unwrap(),
        bytes[995..1005]
    );
    let error = format!("{:#}", bucket.delete("a/1").unwrap_err());
    assert!(error.contains("does not delete"), "{error}");
}

fn one_tag(request: &Request, real: std::net::SocketAddr) -> Vec<u8> {
    let answer = String::from_utf8(request.forward(real).unwrap()).unwrap();
    let last = request.parameters().remove("last").unwrap_or_default();
    let tags = answer
        .split('"')
        .filter(|it| it.starts_with("kbuild-") && **it > *last);
    match tags.min() {
        None => reply(200, &[], r#"{"tags": null}"#),
        Some(tag) => {
            let link = format!("<{}?n=1&last={tag}>; rel=\"next\"", request.path());
            reply(200, &[("link", link)], json!({ "tags": [tag] }).to_string())
        }
    }
}

/// As Google's and IBM's do. Its token service gives what is asked for, unless `may_write` is false.
#[test]
#[ignore = "needs docker-registry"]
fn a_registry_may_forbid_a_write_and_ask_for_no_better_token() {
    let server = Server::start(Kind::Oci);
    let real = server.address();
    let start = |may_write: bool| {
        Listener::answering(move |request| {
            let is_read = matches!(&*request.method, "GET" | "HEAD");
            match request.header("authorization") {
                _ if request.path() == "/token" => {
                    let writes = may_write && request.parameters()["scope"].contains("push");
                    let token = if writes { "writer" } else { "reader" };
                    reply(200, &[], json!({ "token": token }).to_string())
                }
                None => {
                    let host = request.header("host").unwrap();
                    let challenge = format!("Bearer realm=\"http://{host}/token\"");
                    reply(401, &[("www-authenticate", challenge)], "")
                }
                Some("Bearer reader") if !is_read => {
                    reply(403, &[], r#"{"errors": [{"code": "DENIED"}]}"#)
                }
                Some(_) => request.forward(real).unwrap(),
            }
        })
    };
    let (user, open, closed) = (User::new(), start(true), start(false));
    let url = format!("oci://{}/cache", open.address);
    let bucket = user.open(&url);
    assert_eq!(bucket.get("a", 1).unwrap(), None);
    bucket.put("a", vec![1]).unwrap();
    user.open(&url).put("b", vec![2]).unwrap();
    let url = format!("oci://{}/cache", closed.address);
    user.is_told(&url, &["403", "DENIED"]);
}

#[test]
fn a_full_page_of_tags_need_not_link_to_the_next() {
    let all = Vec::from_iter((0..2000).map(|n| format!("t{n:04}")));
    let held = all.clone();
    let registry = Listener::answering(move |request| {
        let mut asked = request.parameters();
        let last = asked.remove("last").unwrap_or_default();
        let rest = held.iter().filter(|it| **it > last);
        let page = Vec::from_iter(rest.take(asked["n"].parse().unwrap()));
        reply(200, &[], json!({ "tags": page }).to_string())
    });
    let repository = format!("{}/images", registry.address);
    let pusher = Pusher::new(&repository, None, &User::new().options()).unwrap();
    assert_eq!(pusher.tags().unwrap(), all);
}
