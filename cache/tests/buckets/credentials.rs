//! Whose credentials reach a cloud's store. Token services are stand-ins that check what they are sent.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use kbuild_cache::bucket::{Bucket, Location};
use serde_json::{Value, json};

use crate::servers::http::{Listener, Request, reply};
use crate::servers::{BUCKET, Kind, SECRET, Server, USER, azure_signature};
use crate::user::User;

const LATER: &str = "2999-01-01T00:00:00Z";

/// A store that is empty, refuses writes, and remembers who asked.
struct Witness {
    url: String,
    endpoint: String,
    last: Arc<Mutex<Option<Request>>>,
    _listener: Listener,
}

impl Witness {
    fn start(scheme: &str) -> Self {
        let last = Arc::<Mutex<Option<Request>>>::default();
        let seen = last.clone();
        let listener = Listener::answering(move |request| {
            *seen.lock().unwrap() = Some(request.clone());
            let echo = format!("<Error><Code>Denied</Code><Token>{request:?}</Token></Error>");
            reply(if request.method == "GET" { 404 } else { 403 }, &[], echo)
        });
        Self {
            url: format!("{scheme}://b?endpoint={}", listener.url()),
            endpoint: listener.url(),
            last,
            _listener: listener,
        }
    }

    fn request(&self, bucket: &dyn Bucket) -> Request {
        assert_eq!(bucket.get("a", 1).unwrap(), None);
        self.last.lock().unwrap().take().unwrap()
    }

    /// The authorization that a read carries.
    fn sees(&self, user: &User) -> String {
        let request = self.request(&*user.open(&self.url));
        request.header("authorization").unwrap_or("").into()
    }
}

fn ok_if(is_right: bool, body: impl ToString) -> Vec<u8> {
    match is_right {
        true => reply(200, &[], body.to_string()),
        false => reply(400, &[], r#"{"error": "invalid_grant"}"#),
    }
}

fn has(request: &Request, pairs: &[(&str, &str)]) -> bool {
    let sent = request.parameters();
    (pairs.iter()).all(|(name, value)| sent.get(*name).is_some_and(|it| it == value))
}

fn aws_keys(id: &str, expires: &str) -> Value {
    json!({
        "Version": 1, "AccessKeyId": id, "SecretAccessKey": "hush",
        "SessionToken": "hush-session", "Token": "hush-session", "Expiration": expires,
    })
}

#[test]
fn a_url_holds_settings_and_no_secret() {
    for (url, cause) in [
        ("s3://id:hush@b", "credentials"),
        ("s3://b?endpoint=https://id:hush@example.org", "credentials"),
        ("az://b?sig=hush", "no setting"),
        ("s3://b:9000/a", "?endpoint="),
        ("gs://b/a b", "only letters"),
        ("oci://example.org", "repository"),
    ] {
        let error = format!("{:#}", Location::parse(url, Path::new("/")).unwrap_err());
        assert!(error.contains(cause) && !error.contains("hush"), "{error}");
    }
}

#[test]
fn each_source_of_aws_keys_comes_before_the_last() {
    let (store, mut user) = (Witness::start("s3"), User::new());
    let signs_as = |user: &User, id: &str, region: &str| {
        let seen = store.sees(user);
        let wanted = [format!("Credential={id}/"), format!("/{region}/s3/")];
        assert!(wanted.iter().all(|part| seen.contains(part)), "{seen}");
    };
    assert_eq!(store.sees(&user), "");
    user.is_told(&store.url, &["403", "Denied", "no credentials were found"]);

    let service = Listener::answering(|request| match request.path().as_str() {
        "/latest/api/token" => ok_if(request.method == "PUT", "pass"),
        "/latest/meta-data/iam/security-credentials/" => ok_if(true, "node"),
        "/latest/meta-data/iam/security-credentials/node" => ok_if(
            request.header("x-aws-ec2-metadata-token") == Some("pass"),
            aws_keys("INSTANCE", LATER),
        ),
        "/pod" => ok_if(
            request.header("authorization") == Some("hush-jwt"),
            aws_keys("POD", LATER),
        ),
        _ => ok_if(
            has(
                request,
                &[
                    ("Action", "AssumeRoleWithWebIdentity"),
                    ("RoleArn", "arn:ci"),
                    ("WebIdentityToken", "hush-jwt"),
                ],
            ),
            format!(
                "<Credentials><AccessKeyId>WEB</AccessKeyId><SecretAccessKey>hush</SecretAccessKey>\
                 <SessionToken>hush</SessionToken><Expiration>{LATER}</Expiration></Credentials>"
            ),
        ),
    });
    user.set("AWS_EC2_METADATA_SERVICE_ENDPOINT", &service.url());
    signs_as(&user, "INSTANCE", "us-east-1");
    user.set("AWS_EC2_METADATA_DISABLED", "true");
    assert_eq!(store.sees(&user), "");

    let token = user.write("token", "hush-jwt");
    user.set(
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        &format!("{}/pod", service.url()),
    );
    user.is_told(&store.url, &["the container's role", "400"]);
    user.set("AWS_CONTAINER_AUTHORIZATION_TOKEN", "hush-jwt");
    signs_as(&user, "POD", "us-east-1");
    user.set("AWS_CONTAINER_AUTHORIZATION_TOKEN", "hush-stale");
    user.set("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", &token);
    signs_as(&user, "POD", "us-east-1");

    user.write(
        ".aws/config",
        "[default]\nregion = eu-west-1\n# region = no\n\
         [profile made]\ns3 =\n  region = no\ncredential_process = maker 'a b'\n\
         [profile sso] ; signed in\nregion=ap-south-1\nsso_session = work\n",
    );
    user.write(
        ".aws/credentials",
        "[default]\naws_access_key_id=FILE\nAWS_SECRET_ACCESS_KEY=hush\n",
    );
    signs_as(&user, "FILE", "eu-west-1");

    user.set("AWS_PROFILE", "maed");
    user.is_told(&store.url, &["AWS_PROFILE", "maed"]);
    user.set("AWS_PROFILE", "made");
    user.install("maker", "echo hush; echo sign in first >&2; exit 1");
    user.is_told(&store.url, &["profile made", "sign in first"]);
    user.install(
        "maker",
        &format!("[ \"$1\" = 'a b' ] && echo '{}'", aws_keys("MADE", LATER)),
    );
    signs_as(&user, "MADE", "us-east-1");
    user.set("AWS_PROFILE", "sso");
    user.install(
        "aws",
        &format!("[ \"$5\" = sso ] && echo '{}'", aws_keys("SSO", LATER)),
    );
    signs_as(&user, "SSO", "ap-south-1");

    user.set("AWS_REGION", "eu-north-1");
    user.set("AWS_ENDPOINT_URL_STS", &service.url());
    user.set("AWS_WEB_IDENTITY_TOKEN_FILE", &token);
    user.set("AWS_ROLE_ARN", "arn:other");
    user.is_told(
        &store.url,
        &["AWS_WEB_IDENTITY_TOKEN_FILE", "invalid_grant"],
    );
    user.set("AWS_ROLE_ARN", "arn:ci");
    signs_as(&user, "WEB", "eu-north-1");

    user.set("AWS_ACCESS_KEY_ID", "SET");
    user.is_told(&store.url, &["set both"]);
    user.set("AWS_SECRET_ACCESS_KEY", "hush");
    user.set("AWS_SESSION_TOKEN", "hush-session");
    signs_as(&user, "SET", "eu-north-1");
    user.is_told(&store.url, &["credentials from AWS_ACCESS_KEY_ID"]);
}

#[test]
fn a_profile_says_where_its_web_identity_is_exchanged() {
    let (store, user) = (Witness::start("s3"), User::new());
    let keys = format!(
        "<AccessKeyId>WEB</AccessKeyId><SecretAccessKey>hush</SecretAccessKey>\
         <SessionToken>hush</SessionToken><Expiration>{LATER}</Expiration>"
    );
    let service = Listener::answering(move |_| reply(200, &[], &keys));
    let config = format!(
        "[default]\nrole_arn = arn:ci\nweb_identity_token_file = {}\nservices = own\n\
         [services own]\nsts =\n  endpoint_url = {}\n",
        user.write("token", "hush-jwt"),
        service.url()
    );
    user.write(".aws/config", config);
    assert!(store.sees(&user).contains("Credential=WEB/"));
}

#[test]
fn credentials_are_renewed_when_they_end_or_are_refused_and_a_helper_cannot_hang() {
    let (store, mut user) = (Witness::start("s3"), User::new());
    user.patience = Duration::from_millis(400);
    let config = format!(
        "[default]\ncredential_process=maker\nendpoint_url={}",
        store.endpoint
    );
    user.write(".aws/config", config);
    user.set("AWS_EC2_METADATA_DISABLED", "true");
    let bucket = user.open("s3://b");
    let offer = |id, expires| {
        user.install("maker", &format!("echo '{}'", aws_keys(id, expires)));
        std::thread::sleep(user.patience);
    };
    let is = |id| (store.request(&*bucket).header("authorization").unwrap()).contains(id);
    offer("ENDED", "2001-01-01T00:00:00Z");
    assert!(is("ENDED"));
    offer("LASTING", LATER);
    assert!(is("LASTING"));
    offer("ROTATED", LATER);
    assert!(is("LASTING"));
    bucket.put("a", vec![]).unwrap_err();
    assert!(is("ROTATED"));

    user.write(
        ".aws/config",
        "[default]\ncredential_process=exec /bin/sleep 600",
    );
    user.is_told(&store.url, &["did not finish"]);
}

#[test]
#[ignore = "needs openssl"]
fn each_kind_of_google_credentials_gives_a_token() {
    let (store, mut user) = (Witness::start("gs"), User::new());
    assert_eq!(store.sees(&user), "");

    let service = Listener::answering(|request| {
        let token = |name| json!({ "access_token": name, "expires_in": 3600 });
        let bears = |token| request.header("authorization") == Some(token);
        match request.path().as_str() {
            "/oauth" => ok_if(
                has(
                    request,
                    &[
                        ("grant_type", "refresh_token"),
                        ("refresh_token", "hush-refresh"),
                    ],
                ),
                token("person"),
            ),
            "/job" => ok_if(bears("Bearer hush-job"), json!({ "value": "hush-jwt" })),
            "/sts" => ok_if(
                has(
                    request,
                    &[("subject_token", "hush-jwt"), ("audience", "pool")],
                ),
                token("federated"),
            ),
            "/as" => ok_if(
                bears("Bearer federated"),
                json!({ "accessToken": "builder", "expireTime": LATER }),
            ),
            _ => ok_if(
                request.header("metadata-flavor") == Some("Google"),
                token("machine"),
            ),
        }
    });
    let at = |path| format!("{}/{path}", service.url());
    user.set("GCE_METADATA_HOST", &service.address.to_string());
    assert_eq!(store.sees(&user), "Bearer machine");

    let usual = ".config/gcloud/application_default_credentials.json";
    let mut person = json!({
        "type": "authorized_user", "token_uri": at("oauth"),
        "client_id": "id", "client_secret": "hush", "refresh_token": "hush-refresh",
    });
    user.write(usual, &person);
    assert_eq!(store.sees(&user), "Bearer person");
    person["refresh_token"] = "hush-revoked".into();
    user.write(usual, &person);
    user.is_told(&store.url, &[usual, "invalid_grant"]);

    let mut job = json!({
        "type": "external_account", "token_url": at("sts"), "audience": "pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "credential_source": { "file": user.write("jwt", "hush-jwt\n") },
    });
    user.set("GOOGLE_APPLICATION_CREDENTIALS", &user.write("named", &job));
    assert_eq!(store.sees(&user), "Bearer federated");
    job["service_account_impersonation_url"] = at("as").into();
    job["credential_source"] = json!({
        "url": at("job"), "headers": { "Authorization": "Bearer hush-job" },
        "format": { "type": "json", "subject_token_field_name": "value" },
    });
    user.write("named", &job);
    assert_eq!(store.sees(&user), "Bearer builder");

    user.write("named", json!({ "type": "impersonated_service_account" }));
    user.install("gcloud", "[ \"$3\" = print-access-token ] && echo printed");
    assert_eq!(store.sees(&user), "Bearer printed");

    let mut account = json!({
        "type": "service_account", "client_email": "ci@example.org",
        "private_key_id": "1", "private_key": "hush",
    });
    user.write("named", &account);
    user.is_told(&store.url, &["named", "malformed"]);
    let key = user.run(&["openssl", "genpkey", "-algorithm", "RSA"]);
    account["private_key"] = String::from_utf8(key).unwrap().into();
    user.write("named", &account);
    let claims = URL_SAFE_NO_PAD.decode(store.sees(&user).split('.').nth(1).unwrap());
    let claims: Value = serde_json::from_slice(&claims.unwrap()).unwrap();
    assert_eq!(claims["iss"], "ci@example.org");

    user.set("GOOGLE_OAUTH_ACCESS_TOKEN", "given");
    assert_eq!(store.sees(&user), "Bearer given");
}

#[test]
fn each_source_of_azure_credentials_comes_before_the_last() {
    let (store, mut user) = (Witness::start("az"), User::new());
    user.is_told(&store.url, &["?account="]);
    user.set("AZURE_STORAGE_ACCOUNT", "acme");
    assert_eq!(store.sees(&user), "");

    let service = Listener::answering(|request| {
        let token =
            |name| json!({ "access_token": name, "expires_in": 3600, "expires_on": "32472144000" });
        match request.path().as_str() {
            "/identity" => ok_if(request.header("metadata") == Some("true"), token("machine")),
            "/tenant/oauth2/v2.0/token" if has(request, &[("client_assertion", "hush-jwt")]) => {
                ok_if(has(request, &[("client_id", "app")]), token("federated"))
            }
            _ => ok_if(
                has(request, &[("client_secret", "hush")]),
                token("principal"),
            ),
        }
    });
    user.set("IDENTITY_ENDPOINT", &format!("{}/identity", service.url()));
    user.write(".azure/config", "");
    user.install("az", "exit 1");
    assert_eq!(store.sees(&user), "Bearer machine");
    user.install("az", r#"echo '{"accessToken": "person"}'"#);
    assert_eq!(store.sees(&user), "Bearer person");

    user.set("AZURE_AUTHORITY_HOST", &format!("{}/", service.url()));
    user.set("AZURE_CLIENT_SECRET", "hush");
    user.is_told(&store.url, &["needs AZURE_CLIENT_ID"]);
    user.set("AZURE_CLIENT_ID", "app");
    user.set("AZURE_TENANT_ID", "tenant");
    assert_eq!(store.sees(&user), "Bearer principal");
    user.set("AZURE_FEDERATED_TOKEN_FILE", &user.write("jwt", "hush-jwt"));
    assert_eq!(store.sees(&user), "Bearer federated");

    user.set("AZURE_STORAGE_SAS_TOKEN", "?sv=1&sig=hush");
    assert!(has(
        &store.request(&*user.open(&store.url)),
        &[("sig", "hush")]
    ));
    user.is_told(&store.url, &["AZURE_STORAGE_SAS_TOKEN"]);
    user.set("AZURE_STORAGE_KEY", "hush!");
    user.is_told(&store.url, &["AZURE_STORAGE_KEY is malformed"]);
    user.set("AZURE_STORAGE_KEY", "hush");
    assert!(store.sees(&user).starts_with("SharedKey acme:"));
}

mod full {
    use super::*;

    fn can_use(bucket: &dyn Bucket) {
        bucket.put_if("a/b", vec![1], None).unwrap().unwrap();
        assert_eq!(bucket.get("a/b", 1).unwrap().unwrap().bytes, [1]);
        assert_eq!(bucket.list("a").unwrap().len(), 1);
        bucket.delete("a/b").unwrap();
        assert_eq!(bucket.list("a").unwrap().len(), 0);
    }

    #[test]
    #[ignore = "needs MinIO"]
    fn minio_takes_a_profile_and_refuses_a_wrong_key() {
        let (server, user) = (Server::start(Kind::S3), User::new());
        let url = format!("s3://{BUCKET}?endpoint={}", server.endpoint);
        let keys =
            |secret| format!("[default]\naws_access_key_id={USER}\naws_secret_access_key={secret}");
        user.write(".aws/credentials", keys("hush"));
        user.is_told(&url, &["SignatureDoesNotMatch", "profile default"]);
        user.write(".aws/credentials", keys(SECRET));
        can_use(&*user.open(&url));
    }

    #[test]
    #[ignore = "needs Azurite"]
    fn azurite_takes_a_shared_access_signature() {
        let (server, mut user) = (Server::start(Kind::Azure), User::new());
        let (rights, version) = ("rwdlac", "2019-12-12");
        let signature = azure_signature(&format!(
            "{USER}\n{rights}\nb\nsco\n\n{LATER}\n\n\n{version}\n"
        ));
        let signature = signature.replace('+', "%2B");
        let token = format!("sv={version}&ss=b&srt=sco&sp={rights}&se={LATER}&sig={signature}");
        user.set("AZURE_STORAGE_SAS_TOKEN", &token);
        let url = format!(
            "az://{BUCKET}?account={USER}&endpoint={}/{USER}",
            server.endpoint
        );
        can_use(&*user.open(&url));
    }
}
