//! The Terraform for a cluster on AWS.

use std::collections::BTreeSet;

use super::{PUBLIC, SHARED};
use crate::cloud::{AWS, block, rendered};
use crate::support::{Project, assert_holds, edited, run};
use crate::tofu::Tofu;

#[track_caller]
fn resource(text: &str, kind: &str, name: &str) -> String {
    block(text, &format!("resource \"aws_{kind}\" \"{name}\""))
}

/// Each rule that lets something into a security group, as its label has it: `WHAT_FROM`.
fn ingress(text: &str, group: &str) -> BTreeSet<String> {
    let head = format!("resource \"aws_vpc_security_group_ingress_rule\" \"{group}_");
    let rest = |line: &str| Some(line.strip_prefix(&head)?.strip_suffix("\" {")?.to_owned());
    text.lines().filter_map(rest).collect()
}

fn set<const N: usize>(all: [&str; N]) -> BTreeSet<String> {
    all.map(String::from).into()
}

#[test]
fn a_seats_template_names_its_interface_and_nothing_that_aws_refuses_beside_one() {
    let text = rendered(PUBLIC);
    let name = "control-masters-open-internal";
    let template = resource(&text, "launch_template", name);
    #[rustfmt::skip]
    assert_holds(&template, &[
        "network_interfaces { device_index = 0 delete_on_termination = false \
         network_interface_id = aws_network_interface.control-seat-open-internal.id }",
        "http_tokens = \"required\" http_put_response_hop_limit = 1",
    ]);
    let group = resource(&text, "autoscaling_group", name);
    assert_holds(&group, &["availability_zones = [\"eu-west-1a\"]"]);
    assert!(!group.contains("vpc_zone_identifier") && !text.contains("desired_capacity"));
    let address = resource(&text, "eip", "control-seat-open-internal");
    assert_holds(&address, &["network_interface = aws_network_interface."]);
}

#[test]
fn each_role_is_reached_only_by_those_that_need_it() {
    let text = rendered(SHARED);
    let of = |group| ingress(&text.replace("-guest-internal", ""), group);
    #[rustfmt::skip]
    assert_eq!(of("masters"), set([
        "all_masters", "tcp-1to2378_nodes", "tcp-2385to65535_nodes", "udp-1to65535_nodes",
        "tcp-22to22_bastion", "tcp-443to443_bastion", "tcp-443to443_api-elb",
    ]));
    #[rustfmt::skip]
    assert_eq!(of("etcd"), set(["tcp-2379to2384_etcd", "tcp-2379to2384_masters", "tcp-22to22_bastion"]));
    #[rustfmt::skip]
    assert_eq!(of("bastion"), set(["tcp-22to22_203-0-113-0-24", "tcp-22to22_bastion"]));
    assert!(of("vault-plain").contains("tcp-8200to8200_10-7-0-0-16"));
    assert!(of("api-elb").contains("tcp-443to443_nodes"));

    let text = rendered(PUBLIC);
    assert!(ingress(&text, "masters-open-internal").contains("4_nodes-open-internal"));
    assert!(ingress(&text, "nodes-open-internal").contains("udp-28000to32767_198-51-100-0-24"));
    let text = rendered(&edited(PUBLIC, "\"calico\"", "\"cilium\""));
    let rules = ingress(&text, "masters-open-internal");
    assert!(rules.contains("icmp_nodes-open-internal") && !rules.contains("4_nodes-open-internal"));
    let text = rendered(&format!("{AWS}api_access = ['pl-1']"));
    assert_holds(
        &block(&text, "\"masters-demo-internal_tcp-443to443_pl-1\""),
        &["prefix_list_id = \"pl-1\""],
    );
}

#[test]
fn a_role_has_its_own_pools_rights_alone() {
    let text = rendered(&format!("{AWS}controller = true"));
    let nodes = resource(&text, "iam_role_policy", "nodes-demo-internal");
    let key = "parameter/kbuild/demo.internal/pools/workers/key";
    assert_holds(&nodes, &[key, "fleet/clusters/demo/pools/workers/pointer"]);
    for foreign in ["control", "ec2:", "\"*\"", "/seats/"] {
        assert!(!nodes.contains(foreign), "{foreign} in {nodes}");
    }
    let masters = resource(&text, "iam_role_policy", "masters-demo-internal");
    let needed = ["ec2:AttachVolume", "/seats/", "CreateLoadBalancer"];
    assert_holds(&masters, &needed);
    assert!(!masters.contains("workers") && !masters.contains("SetDesiredCapacity"));

    // The control plane gives up what a service account takes.
    let masters =
        |spec: &str| resource(&rendered(spec), "iam_role_policy", "masters-open-internal");
    assert!(masters(PUBLIC).contains("sqs:ReceiveMessage"));
    assert!(!masters(&edited(PUBLIC, "\"ecr\"", "\"interruption-handler\"")).contains("sqs:"));
}

#[test]
fn what_exists_is_used_and_not_made() {
    let keys = "def1\", security_group = 'sg-1', extra_security_groups = ['sg-2'], \
                instance_profile = 'arn:aws:iam::1:instance-profile/path/ours' }";
    let own = "medium\", key_pair = 'mine', permissions_boundary = 'arn:aws:iam::1:policy/b' }";
    let spec = edited(&edited(AWS, "def1\" }", keys), "medium\" }", own);
    let text = rendered(&spec);
    #[rustfmt::skip]
    assert_holds(&resource(&text, "launch_template", "workers-demo-internal"), &[
        "iam_instance_profile { name = \"ours\" }", "security_groups = [\"sg-1\", \"sg-2\"]", "key_name = \"mine\"",
    ]);
    assert!(!text.contains("\"nodes.demo.internal\"") && !text.contains("egress_rule\" \"sg-1"));
    assert_holds(
        &block(&text, "output \"instance_profile_policies\""),
        &["\"ours\" = jsonencode", "pools/workers/key"],
    );
    let role = resource(&text, "iam_role", "masters-demo-internal");
    assert_holds(
        &role,
        &["permissions_boundary = \"arn:aws:iam::1:policy/b\""],
    );
}

#[test]
fn each_way_out_makes_its_own_route() {
    for (egress, target, gateways) in [
        ("nat-1", "nat_gateway_id = \"nat-1\"", 0),
        ("tgw-1", "transit_gateway_id = \"tgw-1\"", 0),
        ("i-1", "network_interface_id = data.aws_instance.", 0),
        ("eipalloc-1", "nat_gateway_id = aws_nat_gateway.", 1),
    ] {
        let keys = format!("/19\", egress = '{egress}', routes = {{ '10.1.0.0/16' = 'pcx-1' }} }}");
        let text = rendered(&edited(SHARED, "/19\" }", &keys));
        let route = |to| {
            resource(
                &text,
                "route",
                &format!("private-eu-west-1a-guest-internal-{to}"),
            )
        };
        assert_holds(&route("0-0-0-0-0"), &[target]);
        assert_holds(
            &route("10-1-0-0-16"),
            &["peering_connection_id = \"pcx-1\""],
        );
        assert_eq!(text.matches("\"aws_nat_gateway\"").count(), gateways);
        assert!(!text.contains("\"aws_eip\""));
    }
    let text = rendered(&edited(SHARED, "/19\" }", "/19\", egress = 'External' }"));
    assert!(!text.contains("private-eu-west-1a"));
}

#[test]
fn a_certificate_has_a_port_of_its_own() {
    let keys = "{ certificate = 'arn:aws:acm:r:1:c', access_log = { bucket = 'logs' } }";
    let text = rendered(&format!("{AWS}load_balancer = {keys}"));
    let listener = |name| resource(&text, "lb_listener", &format!("api-demo-internal-{name}"));
    assert_holds(&listener("tcp"), &["protocol = \"TCP\" port = 443"]);
    assert_holds(&listener("tls"), &["port = 8443 certificate_arn = \"arn:"]);
    let balancer = resource(&text, "lb", "api-demo-internal");
    assert_holds(&balancer, &["bucket = \"logs\"", "utility-eu-west-1c"]);
}

#[test]
fn the_longest_cluster_name_makes_names_that_fit() {
    let name = format!("[cloud]\nname = '{0}.{0}'", "n".repeat(52));
    let shared = edited(SHARED, "dns_name = \"door.guest.internal\"", "");
    let text = [PUBLIC, &shared].map(|spec| rendered(&edited(spec, "[cloud]", &name)));
    let text = text.concat();
    #[rustfmt::skip]
    let limits = [
        ("iam_role", 64), ("iam_role_policy", 128), ("launch_template", 128), ("lb", 32), ("elb", 32),
        ("lb_target_group", 32), ("sqs_queue", 80), ("cloudwatch_event_rule", 64),
    ];
    for (kind, limit) in limits {
        let head = format!("resource \"aws_{kind}\" ");
        assert!(text.contains(&head), "{kind}");
        for (start, _) in text.match_indices(&head) {
            let block = block(&text[start..], &head);
            let name = block.split(" name = \"").nth(1).unwrap();
            assert!(name.find('"').unwrap() <= limit, "{block}");
        }
    }
}

#[test]
#[ignore = "needs tests/run"]
fn the_files_are_formatted_and_the_key_pair_has_opensshs_fingerprint() {
    let (project, text) = (Project::empty(), rendered(PUBLIC));
    project.write("public/main.tf", &text);
    project.write("shared/main.tf", rendered(SHARED));
    Tofu::new(&project.dir).formatted();
    let key = PUBLIC.split('"').find(|it| it.starts_with("ssh-ed25519"));
    project.write("key.pub", key.unwrap());
    let shown = run((project.command("ssh-keygen")).args(["-l", "-E", "md5", "-f", "key.pub"]));
    let shown = shown.ok().text();
    let fingerprint = shown.split(' ').find_map(|it| it.strip_prefix("MD5:"));
    assert!(text.contains(&format!(
        "\"kubernetes.open.internal-{}\"",
        fingerprint.unwrap()
    )));
}

#[test]
fn nodes_reach_a_public_balancer_through_their_gateways() {
    let rules = |text: &str| ingress(text, "api-elb-demo-internal");
    assert_eq!(
        rules(&rendered(&format!("{AWS}load_balancer = {{}}"))),
        set([])
    );
    let text = rendered(&format!("{AWS}load_balancer = {{ internal_api = true }}"));
    let expected = ["a", "b", "c"].map(|it| format!("tcp-443to443_eu-west-1{it}"));
    assert_eq!(rules(&text), BTreeSet::from(expected));
    #[rustfmt::skip]
    assert_holds(&text, &[
        "[local.nat_addresses[\"eu-west-1b\"], \"/32\"]", "= aws_eip.eu-west-1b-demo-internal.public_ip",
    ]);
}

#[test]
fn no_security_group_is_named_like_an_id() {
    let text = rendered(&edited(SHARED, "pools.vault", "pools.sg-tools"));
    let group = resource(&text, "security_group", "plain-sg-tools-guest-internal");
    assert_holds(&group, &["name = \"plain.sg-tools.guest.internal\""]);
}

#[test]
fn a_seats_interface_keeps_the_addresses_that_a_pod_network_gave_it() {
    let is_kept = |keys: &str| {
        let text = rendered(&format!("{AWS}{keys}"));
        resource(&text, "network_interface", "control-1-seat-demo-internal")
            .contains("ignore_changes = [private_ips")
    };
    assert!(is_kept("cni = 'other'") && !is_kept(""));
}

#[test]
fn a_template_is_marked_and_a_shared_network_must_see_a_private_zone() {
    let text = rendered(SHARED);
    let template = resource(&text, "launch_template", "workers-guest-internal");
    assert_holds(&template, &["description = \"Made by kbuild\""]);
    assert!(text.contains("self.enable_dns_hostnames"));
}

#[test]
fn pools_that_share_a_role_may_name_their_statements_alike() {
    let pool = |name: &str| {
        format!(
            "[pools.{name}]\nrole = 'worker'\ncount = 1\nbootstrap = {{}}\n\
             aws.image = 'ami-0123456789abcdef1'\n\
             aws.policy = '{}'\n",
            serde_json::json!({ "Sid": "One", "Effect": "Allow", "Action": name, "Resource": "*" })
        )
    };
    let text = rendered(&format!("{AWS}{}{}", pool("red"), pool("blue")));
    let policy = resource(&text, "iam_role_policy", "additional-nodes-demo-internal");
    assert_holds(&policy, &["\"red\"", "\"blue\""]);
    assert_eq!(policy.matches("\"One\"").count(), 1, "{policy}");
}
