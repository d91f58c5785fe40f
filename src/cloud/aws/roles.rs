//! IAM roles, and the least that each must be allowed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kbuild_cache::bucket::aws::Partition;
use serde_json::{Value, json};

use super::{forms, groups, queue_name};
use crate::cloud::{Cloud, Group, GroupKind, names, tags};
use crate::cluster::{Cluster, Pool};
use crate::provider::Settings;
use crate::pull::policy;

#[derive(Default)]
pub struct Role {
    /// What kbuild grants.
    pub statements: Vec<Value>,
    /// The spec's `policy`.
    pub additional: Vec<Value>,
    pub policy_arns: BTreeSet<String>,
}

impl Role {
    fn add_keys(&mut self, cloud: &Cloud, keys: &Settings) {
        for right in keys.texts("rights") {
            self.grant(of_right(cloud, right));
        }
        let own = keys
            .text("policy")
            .and_then(|it| forms::statements(it).ok());
        for mut statement in own.into_iter().flatten() {
            // IAM refuses a policy with one `Sid` twice, as two pools' may have.
            let is_namesake = |it: &Value| it["Sid"] == statement["Sid"] && *it != statement;
            if self.additional.iter().any(is_namesake)
                && let Some(fields) = statement.as_object_mut()
            {
                fields.remove("Sid");
            }
            if !self.additional.contains(&statement) {
                self.additional.push(statement);
            }
        }
        let arns = keys.texts("policy_arns").into_iter();
        self.policy_arns.extend(arns.map(str::to_owned));
    }

    /// A policy of the user's may read every parameter, as the usual one for Session Manager does.
    fn keep_from(&mut self, pool_keys: Vec<String>) {
        let has_others = !self.additional.is_empty() || !self.policy_arns.is_empty();
        if has_others && !pool_keys.is_empty() {
            let actions = ["ssm:GetParameter*"];
            self.grant([json!({ "Effect": "Deny", "Action": actions, "Resource": pool_keys })]);
        }
    }

    /// Joins statements that differ only in their resources, since a role has little room.
    fn grant(&mut self, statements: impl IntoIterator<Item = Value>) {
        for mut new in statements {
            if let Some(fields) = new.as_object_mut() {
                fields.remove("Sid");
            }
            let is_like = |it: &&mut Value| {
                (["Effect", "Action", "Condition"].iter()).all(|key| it[key] == new[key])
            };
            let like = self.statements.iter_mut().find(is_like);
            let Some(known) = like.and_then(|it| it["Resource"].as_array_mut()) else {
                self.statements.push(new);
                continue;
            };
            for resource in new["Resource"].as_array().into_iter().flatten() {
                if !known.contains(resource) {
                    known.push(resource.clone());
                }
            }
        }
    }
}

pub fn document(statements: &[Value]) -> Value {
    json!({ "Version": "2012-10-17", "Statement": statements })
}

/// The instance profile of a group's machines.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Profile {
    /// Its role has the same name.
    Made(String),
    Existing(String),
}

impl Profile {
    pub fn of(cloud: &Cloud, group: &Group) -> Self {
        let given = group.settings.text("instance_profile");
        match given.and_then(|it| forms::profile_name(it).ok()) {
            Some(name) => Self::Existing(name.to_owned()),
            None => Self::Made(names::iam(cloud, group)),
        }
    }
}

pub fn of_machines(cluster: &Cluster, cloud: &Cloud) -> Result<BTreeMap<Profile, Role>> {
    let mut roles = BTreeMap::<_, Role>::new();
    for (pool, group) in groups(cluster, cloud) {
        let role = roles.entry(Profile::of(cloud, group)).or_default();
        role.grant(of_store(cluster, pool)?);
        role.grant([allow("ssm", "GetParameter", &[&key_arn(cloud, &pool.name)])]);
        role.grant(of_volumes(cloud, group));
        role.add_keys(cloud, &group.settings);
        if group.kind == GroupKind::ControlPlane {
            role.grant(unclaimed_rights(cloud).flat_map(|right| of_right(cloud, right)));
        }
    }
    for (profile, role) in &mut roles {
        let is_own = |group: &&Group| Profile::of(cloud, group) == *profile;
        let (own, others): (Vec<_>, Vec<_>) = cloud.groups.values().partition(is_own);
        // The control plane's own key opens the CAs'.
        if own.iter().all(|it| it.kind != GroupKind::ControlPlane) {
            role.keep_from(others.iter().map(|it| key_arn(cloud, &it.pool)).collect());
        }
    }
    Ok(roles)
}

fn key_arn(cloud: &Cloud, pool: &str) -> String {
    let name = names::pool_key_parameter(cloud, pool);
    arn(cloud, "ssm", &format!("parameter{name}"))
}

/// What the cluster needs, and the spec gives to nobody.
fn unclaimed_rights(cloud: &Cloud) -> impl Iterator<Item = &'static str> {
    let mut holders = cloud.settings.tables("service_accounts");
    holders.extend(cloud.groups.values().map(|group| group.settings.clone()));
    let has_queue = cloud.settings.is_on("interruption_queue");
    let needed = [
        cloud.controller.then_some("cloud-controller"),
        has_queue.then_some("interruption-handler"),
    ];
    (needed.into_iter().flatten())
        .filter(move |right| !holders.iter().any(|it| it.texts("rights").contains(right)))
}

pub struct ServiceAccount {
    /// May hold `*`.
    pub namespace: String,
    pub name: String,
    pub role_name: String,
    pub role: Role,
}

pub fn of_service_accounts(cloud: &Cloud) -> Vec<ServiceAccount> {
    let account = |keys: &Settings| {
        let (namespace, name) = (keys.text("namespace")?, keys.text("name")?);
        let spelt = namespace.replace('*', "wildcard");
        let mut role = Role::default();
        role.add_keys(cloud, keys);
        role.keep_from(vec![key_arn(cloud, "*")]);
        Some(ServiceAccount {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            role_name: names::fitted(&format!("{name}.{spelt}.sa.{}", cloud.name), 64),
            role,
        })
    };
    let all = cloud.settings.tables("service_accounts");
    all.iter().filter_map(account).collect()
}

pub fn has_oidc_provider(cloud: &Cloud) -> bool {
    let chosen = cloud.settings.get("oidc_provider");
    (chosen.and_then(Value::as_bool)).unwrap_or(!of_service_accounts(cloud).is_empty())
}

fn arn(cloud: &Cloud, service: &str, resource: &str) -> String {
    let region = &cloud.region;
    let partition = Partition::of(region).name;
    format!("arn:{partition}:{service}:{region}:*:{resource}")
}

/// `actions` has spaces between them.
fn allow(service: &str, actions: &str, resources: &[&str]) -> Value {
    let actions = actions.split_whitespace();
    let actions = Vec::from_iter(actions.map(|action| format!("{service}:{action}")));
    json!({ "Effect": "Allow", "Action": actions, "Resource": resources })
}

fn when(mut statement: Value, key: &str, value: impl Into<Value>) -> Value {
    statement["Condition"]["StringEquals"][key] = value.into();
    statement
}

fn on_owned(cloud: &Cloud, statement: Value) -> Value {
    let key = format!("aws:ResourceTag/{}", tags::cluster_key(cloud));
    when(statement, &key, "owned")
}

fn making_owned(cloud: &Cloud, statement: Value) -> Value {
    let key = format!("aws:RequestTag/{}", tags::cluster_key(cloud));
    when(statement, &key, "owned")
}

/// Nothing, for a store that is not on S3.
fn of_store(cluster: &Cluster, pool: &Pool) -> Result<Vec<Value>> {
    if !(cluster.pull.as_ref()).is_some_and(|it| it.url.starts_with("s3://")) {
        return Ok(Vec::new());
    }
    let policy = policy::of_pool(cluster, pool, None)?;
    Ok(policy["Statement"].as_array().cloned().unwrap_or_default())
}

fn of_volumes(cloud: &Cloud, group: &Group) -> Vec<Value> {
    let volumes = Vec::from_iter(group.seats.iter().flat_map(|seat| &seat.volumes));
    if volumes.is_empty() {
        return Vec::new();
    }
    let attach = |to| {
        on_owned(
            cloud,
            allow("ec2", "AttachVolume", &[&arn(cloud, "ec2", to)]),
        )
    };
    let mut all = vec![
        allow("ec2", "DescribeVolumes", &["*"]),
        attach("instance/*"),
        when(
            attach("volume/*"),
            "aws:ResourceTag/k8s.io/role/control-plane",
            "1",
        ),
    ];
    for volume in volumes.iter().filter(|it| it.encrypted) {
        let actions = "CreateGrant Decrypt DescribeKey GenerateDataKeyWithoutPlaintext ReEncrypt*";
        let service = format!("ec2.{}.amazonaws.com", cloud.region);
        // A policy knows a key by neither its alias nor its bare ID, and the account's default may
        // be any key.
        let key = volume.key.as_deref().filter(|it| it.contains(":key/"));
        let key = key.unwrap_or("*");
        all.push(when(
            allow("kms", actions, &[key]),
            "kms:ViaService",
            service,
        ));
    }
    all
}

fn of_right(cloud: &Cloud, right: &str) -> Vec<Value> {
    let any = |service, actions| allow(service, actions, &["*"]);
    match right {
        "cloud-controller" => of_cloud_controller(cloud),
        "autoscaler" => vec![
            any(
                "autoscaling",
                "DescribeAutoScalingGroups DescribeAutoScalingInstances \
                 DescribeLaunchConfigurations DescribeScalingActivities DescribeTags",
            ),
            any(
                "ec2",
                "DescribeImages DescribeInstanceTypes DescribeLaunchTemplateVersions \
                 GetInstanceTypesFromInstanceRequirements",
            ),
            when(
                on_owned(
                    cloud,
                    any(
                        "autoscaling",
                        "SetDesiredCapacity TerminateInstanceInAutoScalingGroup",
                    ),
                ),
                "aws:ResourceTag/k8s.io/role/node",
                "1",
            ),
        ],
        "interruption-handler" => vec![
            any("autoscaling", "DescribeAutoScalingInstances DescribeTags"),
            any("ec2", "DescribeInstances"),
            on_owned(cloud, any("autoscaling", "CompleteLifecycleAction")),
            allow(
                "sqs",
                "DeleteMessage ReceiveMessage",
                &[&arn(cloud, "sqs", &queue_name(cloud))],
            ),
        ],
        _ => vec![any(
            "ecr",
            "BatchCheckLayerAvailability BatchGetImage GetAuthorizationToken GetDownloadUrlForLayer",
        )],
    }
}

fn of_cloud_controller(cloud: &Cloud) -> Vec<Value> {
    const BALANCING: &str = "elasticloadbalancing";
    let any = |service, actions| allow(service, actions, &["*"]);
    let (network, group) = (
        arn(cloud, "ec2", "vpc/*"),
        arn(cloud, "ec2", "security-group/*"),
    );
    // Making a balancer takes the first two of its caller.
    let looking = "DescribeAccountAttributes DescribeInternetGateways DescribeAvailabilityZones \
        DescribeInstances DescribeInstanceTopology DescribeRegions \
        DescribeRouteTables DescribeSecurityGroups DescribeSubnets DescribeVpcs";
    let guarding = "AuthorizeSecurityGroupIngress DeleteSecurityGroup RevokeSecurityGroupIngress";
    let making = "CreateLoadBalancer CreateTargetGroup";
    let changing = "AddTags ApplySecurityGroupsToLoadBalancer AttachLoadBalancerToSubnets \
        ConfigureHealthCheck CreateListener CreateLoadBalancerListeners CreateLoadBalancerPolicy \
        DeleteListener DeleteLoadBalancer DeleteLoadBalancerListeners DeleteTargetGroup \
        DeregisterInstancesFromLoadBalancer DeregisterTargets DetachLoadBalancerFromSubnets \
        ModifyListener ModifyLoadBalancerAttributes ModifyTargetGroup ModifyTargetGroupAttributes \
        RegisterInstancesWithLoadBalancer RegisterTargets SetLoadBalancerPoliciesForBackendServer \
        SetLoadBalancerPoliciesOfListener SetSecurityGroups";
    vec![
        any("ec2", looking),
        any(BALANCING, "Describe*"),
        on_owned(cloud, any("ec2", guarding)),
        allow("ec2", "CreateSecurityGroup", &[&network]),
        making_owned(cloud, allow("ec2", "CreateSecurityGroup", &[&group])),
        when(
            allow("ec2", "CreateTags", &[&group]),
            "ec2:CreateAction",
            "CreateSecurityGroup",
        ),
        making_owned(cloud, any(BALANCING, making)),
        // Tagging at any other time would let it claim what is not the cluster's.
        when(
            any(BALANCING, "AddTags"),
            "elasticloadbalancing:CreateAction",
            Vec::from_iter(making.split(' ').chain(["CreateListener"])),
        ),
        on_owned(cloud, any(BALANCING, changing)),
        when(
            any("iam", "CreateServiceLinkedRole"),
            "iam:AWSServiceName",
            "elasticloadbalancing.amazonaws.com",
        ),
    ]
}
