//! Each InstanceGroup as a pool.

use super::{Config, carry, check_version};
use crate::cloud::aws::forms;
use crate::cluster::{Invalid, Platform, Taint};
use crate::import::{Draft, Node, Severity, Stop};
use crate::provider::Kind;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    ControlPlane,
    ApiServer,
    Node,
    Bastion,
}

impl Role {
    pub fn named(text: &str) -> Option<Self> {
        match &*text.to_lowercase().replace('-', "") {
            "master" | "controlplane" => Some(Self::ControlPlane),
            "apiserver" => Some(Self::ApiServer),
            "node" => Some(Self::Node),
            "bastion" => Some(Self::Bastion),
            _ => None,
        }
    }

    pub fn of(node: &Node) -> Result<Self, Stop> {
        let remedy = "write Master, APIServer, Node or Bastion";
        Self::named(&node.required_text()?).ok_or_else(|| node.fail("this is no role", remedy))
    }

    pub fn of_pool(self) -> &'static str {
        match self {
            Self::ControlPlane | Self::ApiServer => "control-plane",
            Self::Node => "worker",
            Self::Bastion => "bastion",
        }
    }
}

pub struct Group {
    pub name: String,
    pub spec: Node,
    pub role: Role,
    /// Places in [`Config::subnets`].
    pub subnets: Vec<usize>,
    pub pool: Draft,
    /// `[pools.NAME.PLATFORM]`.
    pub machine: Draft,
}

impl Group {
    pub fn is_node(&self) -> bool {
        self.role != Role::Bastion
    }
}

pub fn read(config: &Config, documents: &[&Node]) -> Result<Vec<Group>, Stop> {
    let mut groups = Vec::new();
    for document in documents {
        check_version(document)?;
        let spec = document.get("spec");
        if (spec.get("manager").text()).is_some_and(|it| it.eq_ignore_ascii_case("Karpenter")) {
            document.lose(
                "Karpenter starts its machines; to keep them, make it a group like the others",
            );
            continue;
        }
        let name = document.at("metadata.name").required_text()?;
        let role = Role::of(&spec.get("role"))?;
        let pool = config.root.pool(&name, role.of_pool(), document);
        let group = Group {
            subnets: subnets(config, &spec)?,
            machine: pool.table(config.platform().name()),
            name,
            spec,
            role,
            pool,
        };
        count(&group);
        place(config, &group);
        machine(config, &group);
        if group.is_node() {
            marks(config, &group);
        } else {
            // kOps writes these for every group, and a bastion is no Node.
            group.spec.get("nodeLabels").skip();
        }
        updates(config, &group);
        groups.push(group);
    }
    if !groups.iter().any(|it| it.role == Role::ControlPlane) {
        let remedy = "give the InstanceGroups too, as `kops get all NAME -o yaml` prints them";
        return Err(config
            .spec
            .fail("no InstanceGroup has the role Master", remedy));
    }
    Ok(groups)
}

fn subnets(config: &Config, spec: &Node) -> Result<Vec<usize>, Stop> {
    let find = |item: &Node| {
        let name = item.required_text()?;
        let place = config.subnets.iter().position(|it| it.name == name);
        place.ok_or_else(|| {
            let known = Vec::from_iter(config.subnets.iter().map(|it| &*it.name));
            let invalid = Invalid::unknown(&name, "a subnet of this cluster", &known);
            item.fail(invalid.cause, invalid.remedy)
        })
    };
    let listed = spec.get("subnets").list();
    if !listed.is_empty() {
        return listed.iter().map(find).collect();
    }
    let of_kinds = |kinds: &[&str]| {
        let places = 0..config.subnets.len();
        Vec::from_iter(places.filter(|it| kinds.contains(&config.subnets[*it].kind)))
    };
    let usual = Some(of_kinds(&["public", "private"])).filter(|it| !it.is_empty());
    Ok(usual.unwrap_or_else(|| of_kinds(&["dual-stack"])))
}

fn count(group: &Group) {
    let (least, most) = (group.spec.get("minSize"), group.spec.get("maxSize"));
    let usual = match group.role {
        Role::Node | Role::ApiServer => 2,
        Role::ControlPlane | Role::Bastion => 1,
    };
    let (min, max) = (least.number(), most.number());
    let from = most.or(least);
    if min.zip(max).is_some_and(|(min, max)| min > max) {
        return from.refuse("this is below `minSize`", "raise it");
    }
    if group.role != Role::ControlPlane {
        return group.pool.count(min.unwrap_or(usual), min, max, &from);
    }
    if [min, max].iter().flatten().any(|it| *it != 1) {
        let cause = "the group holds one member of etcd, so the pool has one machine";
        from.note(
            Severity::Loss,
            cause,
            "for more API servers, add a pool with `api_only`",
        );
    }
    group.pool.count(1, None, None, &from);
}

fn place(config: &Config, group: &Group) {
    let (spec, machine) = (&group.spec, &group.machine);
    machine.keep(spec);
    let subnets = group.subnets.iter().map(|it| &config.subnets[*it]);
    let names = Vec::from_iter(subnets.map(|it| it.table.name()));
    machine.set("subnets", names, &spec.get("subnets"));
    // Elsewhere the subnets alone say where machines start.
    let zones = spec.get("zones");
    machine.table("zones").trace(&zones);
    for zone in zones
        .texts()
        .into_iter()
        .filter(|_| config.platform().has_regional_subnets())
    {
        machine.push("zones", &*zone, &zones);
        config.cloud().push("zones", zone, &zones);
    }
    let address = spec.get("associatePublicIp");
    if !address.default_is("true") {
        machine.flag("public_ip", &address);
    }
}

fn machine(config: &Config, group: &Group) {
    let (spec, machine, platform) = (&group.spec, &group.machine, config.platform());
    let usual = match (platform, group.role) {
        (Platform::Aws, Role::Bastion) => Some("t3.micro"),
        (Platform::Aws, _) => Some("t3.medium"),
        (Platform::Gce, Role::Bastion) => Some("e2-micro"),
        (Platform::Gce, _) => Some("e2-medium"),
        _ => None,
    };
    let types = spec.get("machineType");
    let text = types.text();
    let mut listed = text.iter().flat_map(|it| it.split(',')).map(str::trim);
    let size = listed.next().or(usual);
    machine.set("instance_type", size, &types);
    if listed.next().is_some() {
        types.note(
            Severity::Loss,
            "only the first type is carried over",
            "mix types in the pool's table",
        );
    }
    image(config, group, size.unwrap_or_default());
    if group.role == Role::ApiServer {
        machine.set("api_only", true, spec);
        machine.set("disk_gib", 128, spec);
    }
    if platform == Platform::Gce {
        machine.set("disk_type", "pd-standard", spec);
        let model = spec.get("gcpProvisioningModel");
        machine.set(
            "spot",
            model.text().filter(|it| it == "SPOT").map(|_| true),
            &model,
        );
        for item in spec.get("guestAccelerators").list() {
            let (kind, count) = (item.get("acceleratorType"), item.get("acceleratorCount"));
            let value = serde_json::json!({ "type": kind.text(), "count": count.number() });
            machine.push("accelerators", value, &item);
        }
    }
    carry(
        machine,
        config.keys.group,
        spec,
        "disk_gib=rootVolumeSize disk_type=rootVolumeType",
    );
    tags(machine, &spec.get("cloudLabels"));
    spec.get("autoscale").default_is("true");
    for field in ["autoscale", "autoscalePriority"] {
        spec.get(field)
            .lose("say so in the flags of the autoscaler that you install");
    }
}

/// One by one, so that a tag which the cloud refuses takes no other with it.
pub fn tags(table: &Draft, labels: &Node) {
    for (key, value) in labels.map() {
        table
            .table("tags")
            .offer(&key, value.text().unwrap_or_default(), &value);
    }
}

/// kOps has more names for the owners of AMIs than a spec has.
fn with_known_owner(image: String) -> String {
    let (owner, name) = image.split_once('/').unwrap_or_default();
    let owner = match owner {
        "amazon" | "amazon.com" => "137112412989",
        "debian10" | "debian11" => "debian",
        "redhat" | "redhat.com" => "309956199498",
        _ => return image,
    };
    format!("{owner}/{name}")
}

fn image(config: &Config, group: &Group, size: &str) {
    let (field, bootstrap) = (group.spec.get("image"), group.pool.table("bootstrap"));
    bootstrap.keep(&field);
    let given = field.text();
    let lower = given.as_deref().unwrap_or_default().to_lowercase();
    let given = given.map(|it| match config.platform() {
        Platform::Aws => with_known_owner(it),
        _ => it,
    });
    let family = size.split(['.', '-']).next().unwrap_or_default();
    let is_arm = match config.platform() {
        Platform::Aws => forms::is_arm(size),
        Platform::Gce => ["t2a", "c4a", "n4a"].contains(&family),
        Platform::Hetzner => family.starts_with("cax"),
        _ => lower.contains("arm64") || lower.contains("aarch64"),
    };
    bootstrap.set("arch", is_arm.then_some("arm64"), &field);
    if [
        "amzn", "al2023", "rhel", "rocky", "centos", "cos-", "flatcar",
    ]
    .iter()
    .any(|it| lower.contains(it))
        && group.is_node()
    {
        field.remark(
            "this image has no apt, from which nodes take containerd and the CNI plugins",
            "use Debian or Ubuntu, or install those in `user_data`",
        );
    }
    let stand_in = || {
        let arch = if is_arm { "arm64" } else { "amd64" };
        field.note(
            Severity::Loss,
            "kOps takes the image from its channel, so the spec has a stand-in",
            "write the one that its machines run",
        );
        match config.platform() {
            Platform::Aws => format!(
                "ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/{arch}/hvm/ebs-gp3/ami-id"
            ),
            Platform::Gce => {
                format!("projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-{arch}")
            }
            _ => "ubuntu-24.04".to_owned(),
        }
    };
    group
        .machine
        .set("image", given.unwrap_or_else(stand_in), &field);
}

/// Labels and taints. Those that a group has for its role follow from the spec, but for these.
fn marks(config: &Config, group: &Group) {
    let (spec, pool) = (&group.spec, &group.pool);
    let version = config.spec.get("kubernetesVersion");
    let minor = version
        .peek()
        .and_then(|it| it.split('.').nth(1)?.parse::<u32>().ok());
    let is_old = minor.is_some_and(|it| it < 24);
    let (word, old_word) = match group.role {
        Role::ControlPlane if is_old => ("master", "master"),
        Role::ControlPlane => ("control-plane", "master"),
        Role::ApiServer => ("api-server", "api-server"),
        _ => ("", "node"),
    };
    if is_old {
        pool.label("kubernetes.io/role", old_word, &version);
    }
    if word == "master" {
        pool.label("node-role.kubernetes.io/master", "", &version);
    }
    if !word.is_empty() {
        pool.push(
            "taints",
            format!("node-role.kubernetes.io/{word}:NoSchedule"),
            spec,
        );
    }
    if has_gpu(config, group) {
        pool.label("kops.k8s.io/gpu", "1", spec);
        pool.push("taints", "nvidia.com/gpu:NoSchedule", spec);
    }
    let mut kubelets = vec![config.spec.get("kubelet")];
    kubelets.extend((group.role == Role::ControlPlane).then(|| config.spec.get("masterKubelet")));
    kubelets.push(spec.get("kubelet"));
    for holder in kubelets.iter().chain([spec]) {
        pool.labels(&holder.get("nodeLabels"));
        for item in holder.get("taints").list() {
            match item.text().map(|it| it.parse::<Taint>()) {
                Some(Ok(taint)) => pool.push("taints", taint.to_string(), &item),
                Some(Err(Invalid { cause, remedy })) => item.refuse(cause, remedy),
                None => {}
            }
        }
    }
}

/// Whether kOps sets up NVIDIA's driver there. It asks AWS, whose `g` and `p` families have one.
fn has_gpu(config: &Config, group: &Group) -> bool {
    let is_on = |spec: &Node| spec.at("containerd.nvidiaGPU.enabled").peek() == Some("true");
    let size = group.spec.get("machineType");
    match config.platform() {
        Platform::Aws => {
            (is_on(&config.spec) || is_on(&group.spec))
                && size.peek().is_some_and(|it| it.starts_with(['g', 'p']))
        }
        Platform::Openstack => is_on(&group.spec),
        _ => false,
    }
}

fn updates(config: &Config, group: &Group) {
    for holder in [&config.spec, &group.spec] {
        let update = holder.get("rollingUpdate");
        update.get("drainAndTerminate").default_is("true");
        update.get("maxUnavailable").default_is("0");
        if group.role.of_pool() == "control-plane" {
            update.advise("the control plane's machines are replaced one at a time");
            continue;
        }
        for (key, field) in [
            ("max_unavailable", "maxUnavailable"),
            ("max_surge", "maxSurge"),
        ] {
            let field = update.get(field);
            group
                .pool
                .offer(key, field.value(&Kind::COUNT_OR_PERCENT), &field);
        }
    }
}
