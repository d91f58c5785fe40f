//! OIDC, and AWS IAM authentication.

use super::Config;
use crate::import::{Draft, Node, Stop};
use crate::provider::capi::AWS_IAM;

const OIDC_KEYS: [(&str, &str); 6] = [
    ("issuer", "issuerUrl"),
    ("client_id", "clientId"),
    ("username_claim", "usernameClaim"),
    ("username_prefix", "usernamePrefix"),
    ("groups_claim", "groupsClaim"),
    ("groups_prefix", "groupsPrefix"),
];

pub fn providers(config: &Config, control_plane: &Draft) -> Result<(), Stop> {
    let mut seen = Vec::new();
    for reference in config.spec.get("identityProviderRefs").list() {
        let kind = reference.get("kind").required_text()?;
        match &*kind {
            _ if seen.contains(&kind) => {
                reference.lose("a cluster takes one provider of each kind")
            }
            "OIDCConfig" => oidc(
                config,
                &config.referred(&reference, &kind)?.get("spec"),
                control_plane,
            ),
            "AWSIamConfig" => aws_iam(config, &config.referred(&reference, &kind)?.get("spec")),
            _ => reference.lose("use an OIDCConfig or an AWSIamConfig"),
        }
        seen.push(kind);
    }
    Ok(())
}

fn oidc(config: &Config, given: &Node, control_plane: &Draft) {
    let oidc = config.out.at("kubernetes.oidc");
    oidc.keep(given);
    for (key, field) in OIDC_KEYS {
        oidc.text(key, &given.get(field));
    }
    let claims = given.get("requiredClaims");
    let claim = |item: &Node| {
        let value = item.get("value").text().unwrap_or_default();
        Some(format!("{}={value}", item.get("claim").text()?))
    };
    if let Some(first) = claims.list().first().and_then(claim) {
        control_plane.component_flag("apiserver", "oidc-required-claim", first, &claims);
    }
    claims.advise("EKS Anywhere requires only the first claim, and so does the spec");
}

fn aws_iam(config: &Config, given: &Node) {
    let iam = config.machines().table("aws_iam");
    iam.keep(given);
    iam.lift(given, AWS_IAM);
    for (key, field) in [
        ("region", "awsRegion"),
        ("partition", "partition"),
        ("backends", "backendMode"),
    ] {
        iam.take(key, &given.get(field), AWS_IAM);
    }
    given.remark(
        "the authenticator's cluster ID is not in the config, and present kubeconfigs hold it",
        "copy it from the ConfigMap aws-iam-authenticator to `machines.aws_iam.cluster_id`",
    );
}
