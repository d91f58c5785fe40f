//! Roles for machines and for service accounts.

use std::collections::BTreeMap;

use anyhow::Result;
use kbuild_cache::bucket::aws::Partition;
use serde_json::{Value, json};

use super::{json, owned};
use crate::cloud::aws::roles::{self, Profile, Role, ServiceAccount};
use crate::cloud::{Cloud, Tags, names, tags};
use crate::cluster::Cluster;
use crate::issuer;
use crate::render::hcl::Expr;
use crate::render::terraform::{Address, Stack, data, resource};

const PROFILE: &str = "aws_iam_instance_profile";
const PROVIDER: &str = "aws_iam_openid_connect_provider";

pub(super) fn profile_name(profile: &Profile) -> Expr {
    match profile {
        Profile::Made(name) => Address::of_resource(PROFILE, name).attribute("name"),
        Profile::Existing(name) => name.into(),
    }
}

pub(super) fn add(stack: &mut Stack, cluster: &Cluster, cloud: &Cloud) -> Result<()> {
    let service = match Partition::of(&cloud.region).name {
        "aws-cn" => "ec2.amazonaws.com.cn",
        _ => "ec2.amazonaws.com",
    };
    let trust = roles::document(&[json!({
        "Effect": "Allow",
        "Principal": { "Service": service },
        "Action": "sts:AssumeRole",
    })]);
    let (mut arns, mut needed) = (BTreeMap::new(), BTreeMap::new());
    for (profile, role) in roles::of_machines(cluster, cloud)? {
        match profile {
            Profile::Existing(name) => {
                needed.insert(name, json(roles::document(&role.statements)));
            }
            Profile::Made(name) => {
                let (tags, trust) = (tags::owned(cloud, &name), trust.clone().into());
                let (made, policies) = add_role(stack, cloud, &name, &role, trust, tags);
                stack.add(
                    owned(cloud, PROFILE, &name)
                        .set("name", &name)
                        .set("role", made.attribute("name"))
                        .set("depends_on", Expr::list(&policies)),
                );
                arns.insert(name, made.attribute("arn"));
            }
        }
    }
    stack.output("machine_roles", arns);
    if !needed.is_empty() {
        stack.output("instance_profile_policies", needed);
    }
    if let Some(issuer) = issuer::public(cluster) {
        service_accounts(stack, cloud, issuer);
    }
    Ok(())
}

/// Gives the role, and its policies.
fn add_role(
    stack: &mut Stack,
    cloud: &Cloud,
    name: &str,
    role: &Role,
    trust: Expr,
    tags: Tags,
) -> (Address, Vec<Address>) {
    let boundary = cloud.settings.text("permissions_boundary");
    let made = stack.add(
        resource("aws_iam_role", name)
            .set("name", name)
            .maybe("permissions_boundary", boundary)
            .set("assume_role_policy", json(trust))
            .set("tags", tags),
    );
    let inline: [(String, &[Value]); 2] = [
        (name.to_owned(), &role.statements),
        (format!("additional.{name}"), &role.additional),
    ];
    let inline = inline.into_iter().filter(|(_, all)| !all.is_empty());
    let inline = inline.map(|(name, statements)| {
        resource("aws_iam_role_policy", &name)
            .set("name", &name)
            .set("policy", json(roles::document(statements)))
    });
    let attached = role.policy_arns.iter().map(|arn| {
        let label = names::hashed(&format!("{name}-{arn}"), name.len() + 7);
        resource("aws_iam_role_policy_attachment", &label).set("policy_arn", arn)
    });
    let policies = inline.chain(attached);
    let policies = policies.map(|it| stack.add(it.set("role", made.attribute("name"))));
    let policies = policies.collect();
    (made, policies)
}

fn service_accounts(stack: &mut Stack, cloud: &Cloud, issuer: &str) {
    let mut audiences = vec!["amazonaws.com"];
    for audience in cloud.settings.texts("oidc_audiences") {
        if !audiences.contains(&audience) {
            audiences.push(audience);
        }
    }
    let accounts = roles::of_service_accounts(cloud);
    let provider = match roles::has_oidc_provider(cloud) {
        true => owned(cloud, PROVIDER, &cloud.name).set("client_id_list", audiences),
        false if accounts.is_empty() => return,
        false => data(PROVIDER, &cloud.name),
    };
    let provider = stack.add(provider.set("url", issuer)).attribute("arn");
    let mut arns = BTreeMap::new();
    for account in &accounts {
        let (name, namespace) = (&account.role_name, &account.namespace);
        let mut tags = tags::owned(cloud, name);
        let whose = [
            ("name", account.name.clone()),
            ("namespace", namespace.replace('*', "wildcard")),
        ];
        tags.extend(whose.map(|(key, it)| (format!("service-account.kops.k8s.io/{key}"), it)));
        let trust = trust_in(account, issuer, &provider);
        let (made, _) = add_role(stack, cloud, name, &account.role, trust, tags);
        let key = format!("{namespace}/{}", account.name);
        arns.insert(key, made.attribute("arn"));
    }
    stack.output("service_account_roles", arns);
}

fn trust_in(account: &ServiceAccount, issuer: &str, provider: &Expr) -> Expr {
    let ServiceAccount {
        namespace, name, ..
    } = account;
    let test = match namespace.contains('*') {
        true => "StringLike",
        false => "StringEquals",
    };
    let key = format!("{}:sub", issuer.trim_start_matches("https://"));
    let subject = format!("system:serviceaccount:{namespace}:{name}");
    let statement = Expr::map([
        ("Effect", "Allow".into()),
        ("Principal", Expr::map([("Federated", provider)])),
        ("Action", "sts:AssumeRoleWithWebIdentity".into()),
        ("Condition", json!({ test: { key: subject } }).into()),
    ]);
    Expr::map([
        ("Version", "2012-10-17".into()),
        ("Statement", Expr::list([statement])),
    ])
}
