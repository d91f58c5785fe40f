//! Replacing instances, from the command line.

use std::collections::BTreeSet;
use std::fs;

use kbuild::pki::{Claims, Signer, Usage};
use serde_json::json;
use time::OffsetDateTime;

use super::fixture::{BAD, Cloud, NEW, OLD, REGION, make_group, project, steps, texts};
use super::{GROUP, WEB, web};
use crate::node_services::server::Server;
use crate::reapply::sshd::{PORT, Sshd, keygen};
use crate::support::{KBUILD, run};
use crate::tofu::{Tofu, aimed_at};

const SERVERS: &str = "images.kube = { base = 'debian:trixie', recipes = ['kubernetes', 'aws'] }\n\
    cloud.load_balancer.scheme = 'internal'\n\
    cluster.kubernetes = '1.34'\ncluster.endpoint = 'https://localhost:6443'\n\
    [pools.control]\nrole = 'control-plane'\nimage = 'kube'\ncount = 1\naws = {}\n";

#[test]
#[ignore = "needs tests/run"]
fn a_successor_that_never_serves_stops_this_run_and_the_next() {
    let mut cloud = web("start_timeout = '2s'\nmax_surge = 2", 3);
    let old = cloud.running(OLD);
    cloud.new_template(GROUP, BAD, "");
    for _ in 0..2 {
        let ran = cloud.live(&["reapply"]).exits(1);
        ran.says(&["start_timeout", "it writes no status", "Still to do"]);
        assert_eq!(
            (cloud.running(OLD), cloud.running(BAD).len()),
            (old.clone(), 1)
        );
    }
    // Going back spares the two that were never touched.
    cloud.project.edit("'2s'", "'2m'");
    cloud.new_template(GROUP, OLD, "");
    assert_eq!(cloud.to_replace().len(), 2);
    cloud.live(&["reapply"]).ok();
    let now = cloud.running("*");
    assert_eq!((now.len(), now.intersection(&old).count()), (3, 2));
    assert_eq!(cloud.running(OLD), now);
}

#[test]
#[ignore = "needs tests/run"]
fn a_killed_run_is_taken_up_and_a_saved_plan_is_held_to() {
    let mut cloud = web("max_surge = '50%'", 4);
    let tags = "&LaunchTemplateData.TagSpecification.1.ResourceType=instance\
        &LaunchTemplateData.TagSpecification.1.Tag.1.Key=a&LaunchTemplateData.TagSpecification.1.Tag.1.Value=b";
    cloud.new_template(GROUP, OLD, tags);
    cloud
        .kbuild(&["plan", "--exit-code", "--out", "../idle"])
        .ok();

    cloud.new_template(GROUP, OLD, "&LaunchTemplateData.UserData=c2VjcmV0");
    let causes = cloud.to_replace().into_values().next().unwrap();
    assert_eq!(causes, json!(["launch template version 1 → 3: userData"]));
    // moto starts no instance from a later version that has user data.
    cloud.new_template(GROUP, OLD, "&LaunchTemplateData.EbsOptimized=true");
    (cloud.kbuild(&["reapply", "../idle"]).exits(1)).says(&["whether or why it is replaced"]);
    (cloud.kbuild(&["wait", "--timeout", "1s"]).exits(1)).says(&["it is out of date"]);
    let process =
        format!("Processes&AutoScalingGroupName={GROUP}&ScalingProcesses.member.1=Launch");
    cloud.scaling(&format!("Suspend{process}"));
    (cloud.kbuild(&["reapply"]).exits(1)).says(&["would start no others"]);
    cloud.scaling(&format!("Resume{process}"));

    let old = cloud.running("*");
    cloud.interrupt(&["reapply"], "waiting for its successor");
    assert_eq!(cloud.running("*").len(), 5);
    cloud
        .kbuild(&["plan", "--exit-code", "--out", "../rest"])
        .exits(3);
    let ran = cloud.live(&["reapply", "../rest"]).ok();
    assert_eq!(ran.stderr.matches(": detaching").count(), 3);
    assert!(
        cloud.crowds.len() == 4 && cloud.crowds.iter().all(|it| *it <= 6),
        "{:?}",
        cloud.crowds
    );
    let now = cloud.running("*");
    assert!(now.len() == 4 && now.is_disjoint(&old));
    cloud.kbuild(&["plan", "--exit-code"]).ok();
}

#[test]
#[ignore = "needs tests/run"]
fn an_instance_detached_by_hand_runs_until_it_is_deleted() {
    let mut cloud = web("max_surge = 0", 2);
    let id = cloud.running("*").pop_first().unwrap();
    (cloud.kbuild(&["machines", "detach", &id]).exits(2)).says(&["--yes"]);
    assert_eq!(cloud.running("*").len(), 2);
    for _ in 0..2 {
        cloud.kbuild(&["machines", "detach", &id, "--yes"]).ok();
        assert_eq!(cloud.running("*").len(), 3);
    }
    cloud.tick();
    assert!(cloud.kbuild(&["hosts"]).ok().text().contains("kept"));
    cloud.new_template(GROUP, NEW, "");
    let ran = cloud.live(&["reapply"]).ok();
    assert!(!ran.stderr.contains("detaching") && cloud.crowds == [3, 3]);
    assert_eq!(cloud.running(OLD), BTreeSet::from([id.clone()]));

    let stranger = cloud.ec2(&format!("RunInstances&ImageId={BAD}&MinCount=1&MaxCount=1"));
    for name in [&texts(&stranger, "instanceId")[0], "nobody"] {
        (cloud
            .kbuild(&["machines", "delete", name, "--yes"])
            .exits(2))
        .says(&["kbuild hosts"]);
    }
    for is_gone in [false, true] {
        let ran = cloud.kbuild(&["machines", "delete", &id, "--yes", "--json"]);
        assert_eq!(ran.ok().json()["gone"], is_gone);
    }
    assert_eq!((cloud.running(OLD).len(), cloud.running("*").len()), (0, 3));
}

#[test]
#[ignore = "needs tests/run"]
fn seats_go_one_at_a_time_while_etcd_can_spare_them() {
    let etcd =
        "[pools.etcd]\nrole = 'etcd'\nimage = 'kube'\ncount = 3\nmax_unavailable = 3\naws = {}";
    let mut cloud = Cloud::new(&format!("{SERVERS}{etcd}"));
    let groups = [1, 2, 3].map(|n| format!("etcd-{n}.etcd.demo.internal"));
    groups.iter().for_each(|it| cloud.make_group(it, 1));
    cloud.ill.insert("etcd-3".into());
    cloud.tick();
    let old = cloud.running("*");
    (cloud
        .kbuild(&["machines", "delete", "etcd-1", "--yes"])
        .exits(1))
    .says(&["no quorum to spare"]);
    (cloud
        .kbuild(&["machines", "detach", "etcd-1", "--yes"])
        .exits(1))
    .says(&["address and volumes"]);
    assert_eq!(cloud.running("*"), old);

    cloud.ill.clear();
    cloud.tick();
    // The statuses still call the first healthy, but AWS knows better.
    cloud
        .kbuild(&["machines", "delete", "etcd-1", "--yes"])
        .ok();
    (cloud
        .kbuild(&["machines", "delete", "etcd-2", "--yes"])
        .exits(1))
    .says(&["no quorum to spare"]);
    cloud.tick();

    groups.iter().for_each(|it| cloud.new_template(it, NEW, ""));
    let ran = cloud.live(&["reapply", "--pool", "etcd"]).ok();
    let told = ran.stderr.lines().filter(|it| it.starts_with("etcd ["));
    let told = Vec::from_iter(told.map(|it| it.rsplit(": ").next().unwrap()));
    let one = [
        "checking etcd's quorum",
        "terminating",
        "waiting for its successor",
        "done",
    ];
    assert_eq!(told, one.repeat(3));
    assert_eq!(
        (cloud.running(NEW).len(), &cloud.crowds[..]),
        (3, &[3, 3, 3][..])
    );

    // Where no member runs, the first successor cannot be healthy before the second starts.
    for group in &groups {
        cloud.new_template(group, BAD, "");
    }
    for id in cloud.running("*") {
        cloud.ec2(&format!("TerminateInstances&InstanceId.1={id}"));
    }
    cloud.tick();
    groups.iter().for_each(|it| cloud.new_template(it, OLD, ""));
    cloud.live(&["reapply", "--pool", "etcd"]).ok();
    assert_eq!(cloud.running(OLD).len(), 3);
}

/// A real API server at the spec's endpoint, which trusts the cluster's administrators.
fn serve_api(cloud: &mut Cloud, mut server: Server) {
    let now = OffsetDateTime::now_utc();
    let claims = Claims {
        common_name: "api".into(),
        organization: None,
        usage: Usage::Server,
        names: BTreeSet::from(["localhost".parse().unwrap()]),
    };
    let own = cloud.with_secrets(|editor| {
        let signer = Signer::open(editor, &"cert/ca".parse().unwrap(), now).unwrap();
        (signer.issue(&"cert/api".parse().unwrap(), &claims, now)).unwrap()
    });
    let cas = cloud.kbuild(&["show", "cert/ca"]).ok().text() + &server.read("ca.crt");
    fs::write(server.path("own.crt"), own.public).unwrap();
    fs::write(server.path("own.key"), own.value.expose()).unwrap();
    fs::write(server.path("cas.crt"), cas).unwrap();
    server.start_api_with(
        "--tls-sni-cert-key=own.crt,own.key:localhost --client-ca-file=cas.crt \
         --disable-admission-plugins=ServiceAccount",
    );
    let bind =
        "create clusterrolebinding a --clusterrole=cluster-admin --group=kubeadm:cluster-admins";
    run(&mut server.kubectl(bind)).ok();
    cloud.api = Some(server);
}

#[test]
#[ignore = "needs tests/run"]
fn nodes_are_drained_and_deleted_and_the_control_plane_goes_first() {
    const POD: &str = "/api/v1/namespaces/default/pods";
    let server = Server::without_api();
    let workers =
        "[pools.a]\nrole = 'worker'\nimage = 'kube'\ncount = 1\ndrain_timeout = '2s'\naws = {}";
    let mut cloud = Cloud::new(&format!("{SERVERS}{workers}"));
    serve_api(&mut cloud, server);
    let groups = ["a.demo.internal", "control.masters.demo.internal"];
    cloud.make_group(groups[0], 1);
    let worker = cloud.running("*").pop_first().unwrap();
    cloud.make_group(groups[1], 1);
    cloud.tick();
    let control = cloud
        .running("*")
        .into_iter()
        .find(|it| *it != worker)
        .unwrap();
    let api = cloud.api.as_ref().unwrap();
    let pod = json!({
        "metadata": { "name": "p", "labels": { "app": "p" } },
        "spec": {
            "nodeName": worker, "terminationGracePeriodSeconds": 0,
            "containers": [{ "name": "c", "image": "c" }],
        },
    });
    assert_eq!(api.request("POST", POD, &pod).0, 201);
    let running = json!({ "status": { "phase": "Running" } });
    assert_eq!(
        api.send(
            "PATCH",
            &format!("{POD}/p/status"),
            "merge-patch+json",
            &running
        )
        .0,
        200
    );
    run(&mut api.kubectl("create pdb p --selector=app=p --min-available=1")).ok();

    groups.iter().for_each(|it| cloud.new_template(it, NEW, ""));
    let ran = cloud
        .live(&["reapply"])
        .exits(1)
        .says(&["pod default/p cannot be evicted"]);
    let quorum = "checking etcd's quorum";
    let expected = [
        quorum,
        "cordoning",
        "draining",
        quorum,
        "terminating",
        "waiting for its successor",
        "done",
    ];
    assert_eq!(steps(&ran.stderr, &control), expected);
    assert!(ran.stderr.find(": done") < ran.stderr.find(": detaching"));
    assert_eq!(cloud.running(OLD), BTreeSet::from([worker.clone()]));
    (cloud
        .kbuild(&["machines", "delete", &worker, "--yes"])
        .exits(1))
    .says(&["--no-drain"]);
    let api = cloud.api.as_ref().unwrap();
    let node = api.get(&format!("/api/v1/nodes/{worker}")).unwrap();
    assert!(node["spec"]["unschedulable"].is_null());

    run(&mut api.kubectl("delete pdb p")).ok();
    cloud.live(&["reapply"]).ok();
    assert!(
        cloud
            .api
            .as_ref()
            .unwrap()
            .get(&format!("{POD}/p"))
            .is_none()
    );

    // As when the group scales in, or a spot instance is taken back.
    let lost = cloud
        .kbuild(&["hosts", "--pool", "a", "--json"])
        .ok()
        .json();
    let lost = lost["hosts"][0]["name"].as_str().unwrap();
    cloud.ec2(&format!("TerminateInstances&InstanceId.1={lost}"));
    cloud.tick();
    let plan = cloud.kbuild(&["plan", "--exit-code"]).exits(3).text();
    assert!(plan.contains(&format!("delete the Node {lost}")), "{plan}");
    cloud.live(&["reapply"]).ok();
    let nodes = cloud.api.as_ref().unwrap().get("/api/v1/nodes").unwrap();
    let names = nodes["items"].as_array().unwrap().iter();
    let names = names.map(|it| it["metadata"]["name"].as_str().unwrap().to_owned());
    assert_eq!(BTreeSet::from_iter(names), cloud.running(NEW));
}

/// Puts an instance with the server's address in `group`, and gives its ID.
fn attach(cloud: &mut Cloud, group: &str, sshd: &Sshd) -> String {
    cloud.make_group(group, 0);
    let made = cloud.ec2(&format!(
        "RunInstances&ImageId={OLD}&InstanceType=t3.small&MinCount=1&MaxCount=1\
         &Placement.AvailabilityZone={REGION}a&PrivateIpAddress={}",
        sshd.address
    ));
    let id = texts(&made, "instanceId").remove(0);
    cloud.scaling(&format!(
        "AttachInstances&AutoScalingGroupName={group}&InstanceIds.member.1={id}"
    ));
    let key = sshd.read("/etc/ssh/host_key.pub");
    let key = Vec::from_iter(key.split(' ').take(2)).join(" ");
    cloud.host_keys.insert(id.clone(), key);
    id
}

#[test]
#[ignore = "needs tests/run"]
fn ssh_goes_through_the_bastion_and_believes_only_the_signed_host_key() {
    let jump = "[pools.jump]\nrole = 'bastion'\nimage = 'node'\ncount = 1\naws = {}\n";
    let project = project(&format!(
        "ssh = {{ port = {PORT}, identity = 'id' }}\n{jump}{WEB}"
    ));
    let key = keygen(&project.path("id"));
    let (bastion, host) = (Sshd::start(&key), Sshd::start(&key));
    host.sh("echo inner >/run/who");
    let mut cloud = Cloud::of(project);
    (cloud.kbuild(&["ssh", "web", "--", "true"]).exits(1)).says(&["no running machine"]);
    let id = attach(&mut cloud, GROUP, &host);
    let jump = attach(&mut cloud, "jump.demo.internal", &bastion);
    cloud.ec2(&format!("AllocateAddress&Address={}", bastion.address));
    cloud.ec2(&format!(
        "AssociateAddress&InstanceId={jump}&PublicIp={}",
        bastion.address
    ));
    cloud.tick();
    let listed = cloud
        .kbuild(&["hosts", "--pool", "web", "--json"])
        .ok()
        .json();
    assert_eq!(listed["hosts"][0]["address"], host.address.to_string());
    assert_eq!(listed["hosts"][0]["bastion"], bastion.address.to_string());

    for name in ["web", &id, &id[..15]] {
        let ran = cloud.kbuild(&["ssh", name, "--", "cat", "/run/who"]);
        assert_eq!(ran.ok().text(), "inner\n");
    }
    assert_eq!(bastion.logins(), 3);
    cloud
        .kbuild(&["ssh", "i-", "--", "true"])
        .exits(2)
        .says(&["several"]);
    cloud
        .project
        .write("../config", cloud.kbuild(&["ssh-config"]).ok().stdout);
    let args = ["-F", "../config", &format!("{id}.demo"), "cat /run/who"];
    assert_eq!(
        run(cloud.project.command("ssh").args(args)).ok().text(),
        "inner\n"
    );
    assert!(!cloud.project.path("kbuild.known_hosts").exists());

    host.change_host_key();
    (cloud.kbuild(&["ssh", "web", "--", "true"]).exits(255))
        .says(&["Host key verification failed"]);
}

#[test]
#[ignore = "needs tests/run"]
fn a_member_is_reached_through_its_hubs_bastion() {
    let (moto, project) = (crate::publish::moto::start(), crate::environment::example());
    let name = |folder: &str, pool: &str| {
        let dir = kbuild::spec::Folder::new(&project.path(folder)).unwrap();
        let text = project.read(&format!("{folder}/kbuild.toml"));
        let cluster = kbuild::spec::parse("spec", text.as_bytes(), &dir).value;
        format!("{pool}.{}", cluster.unwrap().cloud.unwrap().name)
    };
    make_group(&moto, &name("hub", "bastion"), 1, "");
    make_group(&moto, &name("blue", "workers"), 2, "");
    let hosts = |folder| {
        let args = ["-f", folder, "hosts", "--json"];
        run(aimed_at(&mut project.command(KBUILD), &moto).args(args))
            .ok()
            .json()["hosts"]
            .take()
    };
    let (hub, blue) = (hosts("hub"), hosts("blue"));
    assert!(hub[0]["address"].is_string() && hub[0]["bastion"].is_null());
    assert_eq!(blue[1]["bastion"], hub[0]["address"]);
}

#[test]
#[ignore = "needs tests/run"]
fn what_terraform_made_is_out_of_date_once_it_has_a_new_image() {
    let project = project(&format!(
        "sources.agent = 'agent'\n\
         [pools.web]\nrole = 'plain'\nbootstrap = {{}}\ncount = 2\naws.image = '{OLD}'\n"
    ));
    project.edit("images.node", "# images.node");
    fs::copy("/usr/bin/true", project.path("agent")).unwrap();
    let mut cloud = Cloud::of(project);
    let [first, second] = ["first", "second"].map(|name| {
        let made = cloud.ec2(&format!("RegisterImage&Name={name}"));
        texts(&made, "imageId").remove(0)
    });
    let apply = |cloud: &Cloud| {
        let stack = cloud.kbuild(&["render", "terraform"]).ok().stdout;
        cloud.project.write("infra/main.tf", stack);
        Tofu::against(cloud.project.path("infra"), &cloud.moto)
            .init()
            .apply();
    };
    cloud.project.edit(OLD, &first);
    apply(&cloud);
    cloud.live(&["wait", "--timeout", "1m"]).ok();

    cloud.project.edit(&first, &second);
    cloud.kbuild(&["plan"]).ok().says(&["render terraform"]);
    assert!(cloud.to_replace().is_empty());
    apply(&cloud);
    let causes = Vec::from_iter(cloud.to_replace().into_values());
    assert_eq!(
        causes,
        vec![json!([format!("image {first} → {second}")]); 2]
    );
}

#[test]
#[ignore = "needs tests/run"]
fn a_pool_that_takes_images_in_place_is_not_replaced_for_one() {
    let cloud = web("update = 'in-place'", 1);
    cloud.new_template(GROUP, NEW, "");
    assert!(cloud.to_replace().is_empty());
    cloud.project.edit("'in-place'", "'replace'");
    assert_eq!(cloud.to_replace().len(), 1);
}
