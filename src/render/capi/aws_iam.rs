//! Signing in with AWS IAM: the API server's webhook, the authenticator behind it, and `aws-auth`.

use anyhow::Result;
use serde_json::{Value, json};

use super::bootstrap::Bootstrap;
use super::config::inline;
use super::resource_set::{self, Right, system_config, system_service};
use super::{Scope, tidy};
use crate::pki::AWS_IAM_CERTIFICATE;
use crate::render::objects::{Hidden, Object};
use crate::render::yaml;

pub const NAME: &str = "aws-iam-authenticator";
/// Ends the name of its ClusterResourceSet.
pub const SET: &str = "aws-iam";
pub const ON_HOST: &str = "/var/lib/kubeadm/aws-iam-authenticator/";
const STATE: &str = "/var/aws-iam-authenticator/";

pub const FLAG: (&str, &str) = (
    "authentication-token-webhook-config-file",
    "/etc/kubernetes/aws-iam-authenticator/kubeconfig.yaml",
);

const RIGHTS: &[Right] = &[
    (GROUP, &["iamidentitymappings"], &["get", "list", "watch"]),
    (GROUP, &["iamidentitymappings/status"], &["patch", "update"]),
    ("", &["events"], &["create", "patch", "update"]),
];
const OWN_RIGHTS: &[Right] = &[("", &["configmaps"], &["get", "list", "watch"])];
const GROUP: &str = "iamauthenticator.k8s.aws";

pub fn secret_name(cluster: &str) -> String {
    format!("{cluster}-{NAME}-ca")
}

pub(super) fn secret(main: &Scope) -> Result<Option<Object>> {
    if !main.shared.has("aws_iam") {
        return Ok(None);
    }
    let body = json!({"apiVersion": "v1", "kind": "Secret"});
    let mut secret = main.object(&secret_name(main.cluster_name()), body);
    secret.hidden.extend([
        (
            "cert.pem".into(),
            Hidden::Certificate(AWS_IAM_CERTIFICATE.parse()?),
        ),
        (
            "key.pem".into(),
            Hidden::PrivateKey(AWS_IAM_CERTIFICATE.parse()?),
        ),
    ]);
    Ok(Some(secret))
}

pub fn volumes() -> [Value; 2] {
    let config = FLAG.1.trim_end_matches("kubeconfig.yaml");
    [("authconfig", "", config), ("awsiamcert", "pki/", STATE)].map(|(name, below, path)| {
        let host = format!("{ON_HOST}{below}");
        json!({"name": name, "hostPath": host, "mountPath": path, "readOnly": false})
    })
}

pub(super) fn add_files(main: &Scope, start: &mut Bootstrap) {
    if !main.shared.has("aws_iam") {
        return;
    }
    let webhook = yaml::document(&json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": NAME, "cluster": {
            "server": "https://localhost:21362/authenticate",
            "certificate-authority": format!("{STATE}cert.pem"),
        }}],
        "users": [{"name": "apiserver"}],
        "contexts": [{"name": "webhook", "context": {"cluster": NAME, "user": "apiserver"}}],
        "current-context": "webhook",
    }));
    let path = format!("{ON_HOST}kubeconfig.yaml");
    start.files.push(inline(&path, 0o640, webhook.as_bytes()));
    for key in ["cert.pem", "key.pem"] {
        let mut file = inline(&format!("{ON_HOST}pki/{key}"), 0o640, &[]);
        file["contentFrom"]["secret"] =
            json!({"name": secret_name(main.cluster_name()), "key": key});
        start.files.push(file);
    }
}

pub(super) fn authenticator(main: &Scope) -> Vec<Object> {
    let Some(iam) = main.shared.table("aws_iam") else {
        return Vec::new();
    };
    let mappings = tidy(iam.fields());
    let mappings = mappings.as_object().into_iter().flatten();
    let mappings = mappings.map(|(key, entries)| (key, yaml::document(entries)));
    // In a pod's arguments, `$$` is a plain `$`.
    let id = iam.text("cluster_id").unwrap_or(main.cluster_name());
    let container = json!({
        "image": iam.get("image"),
        "args": [
            "server",
            format!("--cluster-id={}", id.replace('$', "$$")),
            format!("--backend-mode={}", iam.texts("backends").join(",")),
            format!("--partition={}", iam.text("partition").unwrap_or_default()),
            format!("--state-dir={STATE}"),
            "--kubeconfig-pregenerated=true",
        ],
        "env": [{"name": "AWS_REGION", "value": iam.get("region")}],
        // The key is root's.
        "securityContext": {"runAsUser": 0},
        "volumeMounts": [{"name": "state", "mountPath": STATE, "readOnly": true}],
    });
    let state = json!([{"name": "state", "hostPath": {"path": format!("{ON_HOST}pki")}}]);
    let mut objects = vec![system_config("aws-auth", mappings.collect())];
    objects.extend(system_service(NAME, (RIGHTS, OWN_RIGHTS), container, state));
    resource_set::of(main, SET, &objects, None).into()
}
