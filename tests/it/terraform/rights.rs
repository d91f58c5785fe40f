//! What IAM and a new account's quotas make of a cluster.

use super::PUBLIC;
use crate::cloud::refused::assert_refused;
use crate::cloud::{AWS, block, check, rendered};
use crate::support::{assert_holds, edited};

const SESSION_MANAGER: &str =
    "policy_arns = ['arn:aws:iam::aws:policy/AmazonSSMManagedInstanceCore']";

fn policy(spec: &str, role: &str) -> String {
    let head = format!("resource \"aws_iam_role_policy\" \"{role}");
    block(&rendered(spec), &head)
}

/// Those with this action.
fn statements<'a>(policy: &'a str, action: &str) -> Vec<&'a str> {
    let action = format!("\"{action}\"");
    Vec::from_iter(policy.split("\"Action\"").filter(|it| {
        let (actions, _) = it.split_once(']').unwrap_or_default();
        actions.contains(&action)
    }))
}

fn for_workers(keys: &str) -> String {
    edited(AWS, "def1\" }", &format!("def1\", {keys} }}"))
}

fn warnings(spec: &str) -> String {
    let checked = check(spec);
    assert!(checked.value.is_some(), "{:#?}", checked.diagnostics);
    checked.diagnostics.iter().map(|it| &*it.cause).collect()
}

#[test]
fn no_added_policy_opens_another_pools_key() {
    let spec = for_workers(SESSION_MANAGER);
    assert_holds(&warnings(&spec), &["pool keys of the account's other"]);
    let nodes = policy(&spec, "nodes");
    let denied = statements(&nodes, "ssm:GetParameter*").concat();
    assert_holds(&denied, &["\"Deny\"", "pools/control/key"]);
    assert!(!denied.contains("pools/workers/key"));
    let pod = policy(PUBLIC, "reader-team");
    let denied = statements(&pod, "ssm:GetParameter*").concat();
    assert_holds(&denied, &["\"Deny\"", "open.internal/pools/*/key"]);
}

#[test]
fn a_seat_may_attach_a_volume_that_has_the_accounts_own_key() {
    let masters = policy(AWS, "masters");
    let granted = statements(&masters, "kms:CreateGrant").concat();
    assert_holds(&granted, &["kms:ViaService", "ec2.eu-west-1.amazonaws.com"]);
}

#[test]
fn the_cloud_controller_makes_balancers_and_listens_only_on_the_clusters() {
    let masters = policy(&format!("{AWS}controller = true"), "masters");
    #[rustfmt::skip]
    assert_holds(&masters, &[
        "ec2:DescribeAccountAttributes", "ec2:DescribeInternetGateways",
        "elasticloadbalancing:SetSecurityGroups",
    ]);
    let [only] = statements(&masters, "elasticloadbalancing:CreateListener")[..] else {
        panic!("{masters}");
    };
    assert_holds(only, &["aws:ResourceTag/kubernetes.io/cluster/"]);
}

#[test]
fn arns_name_the_regions_partition() {
    for (region, partition) in [("eusc-de-east-1", "aws-eusc"), ("cn-north-1", "aws-cn")] {
        let spec = AWS.replace("eu-west-1", region);
        assert_refused(&spec, "s3://fleet", "with no region");
        let spec = edited(&spec, "s3://fleet", &format!("s3://fleet?region={region}"));
        let masters = policy(&spec, "masters");
        let own = masters.matches(&format!("\"arn:{partition}:")).count();
        assert!(
            own > 0 && own == masters.matches("\"arn:").count(),
            "{masters}"
        );
    }
}

#[test]
fn what_passes_a_usual_quota_is_warned_of() {
    let list =
        |count, one: &dyn Fn(usize) -> String| Vec::from_iter((0..count).map(one)).join(", ");
    // The workers' group has two rules of its own and one for ssh, and each range takes two.
    let open = |ipv4, ipv6| {
        let ipv4 = list(ipv4, &|n| format!("'192.0.2.{n}/32'"));
        let ipv6 = list(ipv6, &|n| format!("'2001:db8:{n}::/48'"));
        warnings(&format!(
            "{AWS}ssh_access = ['192.0.2.0/24']\nnode_port_access = [{ipv4}, {ipv6}]"
        ))
    };
    assert_eq!(open(28, 29), "");
    assert_holds(&open(29, 1), &["nodes.demo.internal gets 61 rules"]);
    assert_holds(&open(1, 30), &["nodes.demo.internal gets 62 rules"]);

    let groups = |count| {
        let all = list(count, &|n| format!("'sg-{n}'"));
        warnings(&for_workers(&format!("extra_security_groups = [{all}]")))
    };
    assert_eq!(groups(4), "");
    assert_holds(&groups(5), &["6 security groups"]);

    // kbuild gives six.
    let tags = |count| {
        let all = list(count, &|n| format!("k{n} = 'v'"));
        warnings(&for_workers(&format!("tags = {{ {all} }}")))
    };
    assert_eq!(tags(42), "");
    assert_holds(&tags(43), &["49 of AWS's 50 tags"]);
}
