//! Against moto.

use std::collections::BTreeMap;

use kbuild_cache::bucket::credentials::element;

use super::{EXAMPLE, PUBLIC, SHARED};
use crate::cloud::rendered;
use crate::publish::moto;
use crate::servers::Program;
use crate::support::{KBUILD, Project, edited, run};
use crate::tofu::{Tofu, aimed_at};

const REGION: &str = "eu-west-1";

fn ec2(moto: &Program, query: &str, answer: &str) -> String {
    let reply = moto::ec2(moto, REGION, query);
    element(&reply, answer).unwrap().to_owned()
}

/// Stock images with the pools' names, as [`rendered`] asks for them.
fn register(moto: &Program, pools: &str) {
    for name in pools.split(' ') {
        ec2(moto, &format!("RegisterImage&Name={name}"), "imageId");
    }
}

#[test]
#[ignore = "needs tests/run"]
fn the_example_goes_from_nothing_to_machines_and_only_a_new_image_changes_them() {
    let (moto, project) = (moto::start(), Project::new(EXAMPLE));
    let manifests = [
        include_str!("../../../examples/aws/autoscaler.yaml"),
        include_str!("../../../examples/aws/cloud-controller.yaml"),
    ];
    project.write("autoscaler.yaml", manifests[0]);
    project.write("cloud-controller.yaml", manifests[1]);
    let kbuild =
        |line: &str| run(aimed_at(&mut project.command(KBUILD), &moto).args(line.split(' ')));
    let tofu = |stack: &str| Tofu::against(project.path(&format!("terraform/{stack}")), &moto);
    let render = || {
        kbuild("render terraform --out terraform").ok();
        project.read("terraform/cluster/main.tf")
    };

    kbuild("render terraform --stack state --out terraform").ok();
    // The zone that a user has already.
    let zone = "resource \"aws_route53_zone\" \"ours\" {\n  name = \"example.com\"\n}\n";
    project.write("terraform/state/zone.tf", zone);
    tofu("state").init().apply();
    kbuild("images --publish").ok();
    kbuild("reapply --yes").ok();
    let first = render();
    let cluster = tofu("cluster");
    cluster.init().apply().plan_is_empty();

    // moto's machines never boot, and `wait` is not taken in by that.
    kbuild("wait --timeout 1s").exits(1).says(&["workers"]);
    let hosts = kbuild("hosts").ok().text();
    let is_instance = |line: &&str| line.split(' ').any(|word| word.starts_with("i-"));
    assert_eq!(hosts.lines().filter(is_instance).count(), 6, "{hosts}");

    let key = kbuild("secret pool-key control").ok().text();
    assert!(key.trim().len() > 30);
    for secret in [key.trim(), "AGE-SECRET-KEY", "PRIVATE KEY"] {
        assert!(!first.contains(secret));
    }
    assert_eq!(first.matches("base64encode(\"#cloud-config").count(), 3);

    project.edit("hello", "goodbye");
    project.edit("count = 3", "count = 3\nsysctls.\"vm.swappiness\" = 1");
    kbuild("reapply --yes").ok();
    assert_eq!(render(), first);

    let next = "[images.next]\nrecipes = [\"kubernetes\", \"aws\"]\nkernel_args = [\"quiet\"]\n";
    project.write("kbuild.toml", project.read("kbuild.toml") + next);
    project.edit(
        "\"worker\"\nimage = \"node\"",
        "\"worker\"\nimage = \"next\"",
    );
    kbuild("images --publish").ok();
    render();
    let (changes, text) = cluster.plan();
    let template = "aws_launch_template.workers-prod-example-com";
    let expected = BTreeMap::from([(template.to_owned(), "update".to_owned())]);
    assert_eq!(changes, expected, "{text}");
}

#[test]
#[ignore = "needs tests/run"]
fn a_public_cluster_with_spot_machines_and_service_accounts_applies() {
    let (moto, project) = (moto::start(), Project::empty());
    register(&moto, "control mixed spot warm");
    project.write("main.tf", rendered(PUBLIC));
    let tofu = Tofu::against(&project.dir, &moto);
    tofu.validate().run(&["plan"]).ok();
    // The provider waits for a subnet's IPv6 range through a filter that moto lacks.
    let lines = PUBLIC.lines().filter(|line| !line.contains("ipv6"));
    project.write("main.tf", rendered(&Vec::from_iter(lines).join("\n")));
    tofu.apply().plan_is_empty();
    let role = &tofu.outputs()["service_account_roles"]["team-*/reader"];
    let name = "role/reader.team-wildcard.sa.open.internal";
    assert!(role.as_str().unwrap().ends_with(name));
    let state = project.read("terraform.tfstate");
    assert!(state.contains(r#""\"${x}\" %{if}""#) && state.contains(":::b/${aws:username}"));
}

#[test]
#[ignore = "needs tests/run"]
fn a_shared_network_is_checked_and_then_used() {
    let (moto, project) = (moto::start(), Project::empty());
    register(&moto, "etcd control workers bastion vault");
    let vpc = ec2(&moto, "CreateVpc&CidrBlock=10.7.0.0/16", "vpcId");
    let subnet =
        format!("CreateSubnet&VpcId={vpc}&CidrBlock=10.7.0.0/22&AvailabilityZone={REGION}a");
    let subnet = ec2(&moto, &subnet, "subnetId");
    let gateway = ec2(&moto, "CreateInternetGateway", "internetGatewayId");
    let attach = format!("AttachInternetGateway&VpcId={vpc}&InternetGatewayId={gateway}");
    moto::ec2(&moto, REGION, &attach);
    let spec = edited(
        &edited(SHARED, "vpc-theirs", &vpc),
        "subnet-theirs",
        &subnet,
    );
    let tofu = Tofu::against(&project.dir, &moto);

    project.write("main.tf", rendered(&spec.replace("10.7.", "10.6.")));
    let refused = tofu.init().run(&["plan"]).exits(1);
    refused.says(&["does not have the range 10.6.0.0/16", "DNS host names"]);
    let naming = format!("ModifyVpcAttribute&VpcId={vpc}&EnableDnsHostnames.Value=true");
    moto::ec2(&moto, REGION, &naming);
    project.write("main.tf", rendered(&edited(&spec, "0.0/22", "0.0/23")));
    tofu.run(&["plan"]).exits(1).says(&["is not 10.7.0.0/23"]);

    let public = "internal_api = true }\ncni = 'other'";
    let spec = edited(&spec, "scheme = \"internal\" }", public);
    project.write("main.tf", rendered(&spec));
    tofu.apply().plan_is_empty();
    assert_eq!(tofu.outputs()["subnet_ids"]["theirs"], subnet);

    // The bastions' target group is made anew, while its listener and scaling group name the old one.
    project.write("main.tf", rendered(&format!("{spec}[ssh]\nport = 2222\n")));
    tofu.apply();
}
