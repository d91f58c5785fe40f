//! The keys of the Cluster API route. Each provider's are in a file of its own.

mod check;
pub mod cloudstack;
pub mod docker;
mod forms;
mod names;
pub mod nutanix;
pub mod tinkerbell;
pub mod vsphere;

pub use forms::{from_base64, is_uuid, seconds};
pub use names::{group_name, is_synced_label, usual_name};

use super::Kind::{Any, Choice, Flag, Lines, List, Map, Number, Table, Text};
use super::{Key, Kind, Route, Settings, key};
use forms::{ADDRESS, FLAG_NAME, HTTPS_URL, MODE, OWNER, PATH, SCRIPT, TIME, WORD};

pub static ROUTE: Route = Route {
    namespace: "default",
    cluster: CLUSTER,
    pool: POOL,
    providers: &[
        cloudstack::PROVIDER,
        docker::PROVIDER,
        nutanix::PROVIDER,
        tinkerbell::PROVIDER,
        vsphere::PROVIDER,
    ],
    check: check::objections,
};

/// Paths start at kubeadm's `clusterConfiguration`.
#[rustfmt::skip]
pub const CLUSTER: &[Key] = &[
    key("infrastructure_name", "", Kind::OBJECT_NAME),
    key("image_repository", "imageRepository", WORD),
    key("dns_image", "dns", Table(&image(forms::VERSION_TAG))),
    key("etcd_image", "etcd.local", Table(&image(forms::IMAGE_TAG))),
    key("apiserver_volumes", "apiServer.extraVolumes", List(&Table(VOLUME))),
    key("controller_manager_volumes", "controllerManager.extraVolumes", List(&Table(VOLUME))),
    key("scheduler_volumes", "scheduler.extraVolumes", List(&Table(VOLUME))),
    key("schedule_on_control_plane", "", Flag),
    // They last 365 days, so with more each new machine would be due at once.
    key("renew_certificates_days", "", Number(7, 364)),
    key("audit_policy", "", SCRIPT),
    key("kube_vip", "", Any(&[Flag, Table(KUBE_VIP)])),
    key("mirror_ca", "", SCRIPT),
    key("mirror_insecure", "", Flag),
    key("aws_iam", "", Table(AWS_IAM)),
    key("etcd_endpoints", "", List(&HTTPS_URL)),
    key("etcdadm", "", Table(ETCDADM)),
];

/// Paths start at a kubeadm config's spec.
#[rustfmt::skip]
pub const POOL: &[Key] = &[
    key("strategy", "", Choice(&["RollingUpdate", "OnDelete"])),
    key("max_surge", "", Kind::COUNT_OR_PERCENT),
    key("max_unavailable", "", Kind::COUNT_OR_PERCENT),
    key("delete_order", "", Choice(&["Random", "Newest", "Oldest"])),
    key("min_ready", "", TIME),
    key("drain_timeout", "", TIME),
    key("volume_detach_timeout", "", TIME),
    key("node_deletion_timeout", "", TIME),
    key("failure_domain", "", Text),
    key("health_check", "", Any(&[Flag, Table(HEALTH_CHECK)])),
    key("annotations", "", Kind::ANNOTATIONS),
    key("selector", "", Kind::LABELS),
    key("machine_labels", "", Kind::LABELS),
    key("machine_annotations", "", Kind::ANNOTATIONS),
    key("users", "", List(&Table(USER))),
    key("ntp_servers", "", List(&ADDRESS)),
    key("kubelet_config", "", SCRIPT),
    key("node_name", "", Text),
    key("kubelet_jinja", "", Map(&FLAG_NAME, &Text)),
    key("cri_socket", "", Text),
    key("ignore_preflight_errors", "", List(&WORD)),
    key("bootstrap_files", "files", List(&Table(FILE))),
    key("pre_commands", "preKubeadmCommands", List(&SCRIPT)),
    key("post_commands", "postKubeadmCommands", List(&SCRIPT)),
];

const fn image(tag: Kind) -> [Key; 2] {
    [
        key("repository", "imageRepository", WORD),
        key("tag", "imageTag", tag),
    ]
}

#[rustfmt::skip]
pub const VOLUME: &[Key] = &[
    key("name", "name", forms::NAME).required("\"policy\""),
    key("host_path", "hostPath", PATH).required("\"/etc/kubernetes/policy\""),
    key("mount_path", "mountPath", PATH).required("\"/etc/kubernetes/policy\""),
    key("read_only", "readOnly", Flag),
    key("type", "pathType", Choice(&["Directory", "DirectoryOrCreate", "File", "FileOrCreate", "Socket", "CharDevice", "BlockDevice"])),
];

pub const KUBE_VIP: &[Key] = &[
    key("image", "", WORD).or("\"ghcr.io/kube-vip/kube-vip:v0.6.4\""),
    key("interface", "", WORD),
    key("services", "", Flag),
];

#[rustfmt::skip]
pub const AWS_IAM: &[Key] = &[
    key("region", "", WORD).required("\"eu-west-1\""),
    key("partition", "", WORD).or("\"aws\""),
    key("backends", "", List(&WORD)).or("[\"EKSConfigMap\"]"),
    key("cluster_id", "", Text),
    key("image", "", WORD).or("\"public.ecr.aws/eks-distro/kubernetes-sigs/aws-iam-authenticator:v0.7.13-eks-1-35-9\""),
    key("roles", "mapRoles", List(&Table(&mapping("rolearn")))),
    key("users", "mapUsers", List(&Table(&mapping("userarn")))),
];

const fn mapping(arn: &'static str) -> [Key; 3] {
    [
        key("arn", arn, Text).required("\"arn:aws:iam::111122223333:role/admin\""),
        key("username", "username", Text).required("\"admin\""),
        key("groups", "groups", Kind::TEXTS),
    ]
}

/// Paths start at `etcdadmConfigSpec`.
pub const ETCDADM: &[Key] = &[
    key("version", "cloudInitConfig.version", WORD),
    key("release_url", "cloudInitConfig.etcdReleaseURL", forms::URL),
    key("install_dir", "cloudInitConfig.installDir", PATH),
    key("install_commands", "etcdadmInstallCommands", List(&SCRIPT)),
];

pub const HEALTH_CHECK: &[Key] = &[
    key("name", "", Kind::OBJECT_NAME),
    key("startup_timeout", "", forms::STARTUP_TIME),
    key("unhealthy_timeout", "", TIME).or("\"5m\""),
    key("max_unhealthy", "", Kind::COUNT_OR_PERCENT),
];

pub const USER: &[Key] = &[
    key("name", "name", WORD).required("\"admin\""),
    key("authorized_keys", "sshAuthorizedKeys", Kind::TEXTS),
    key("sudo", "", Any(&[Flag, Text])),
];

#[rustfmt::skip]
pub const FILE: &[Key] = &[
    key("path", "path", PATH).required("\"/etc/motd\""),
    key("content", "content", Lines),
    key("secret", "contentFrom.secret.name", Kind::OBJECT_NAME),
    key("secret_key", "contentFrom.secret.key", WORD),
    key("encoding", "encoding", Choice(&["base64", "gzip", "gzip+base64"])),
    key("owner", "owner", OWNER),
    key("mode", "permissions", MODE),
    key("append", "append", Flag),
];

/// A feature that is on unless its key is `false`, with its table's defaults where it has no table.
pub fn feature(settings: &Settings, name: &str, keys: &'static [Key]) -> Option<Settings> {
    let is_off = settings.get(name).is_some_and(|value| *value == false);
    let usual = || Settings::new(keys, serde_json::Map::new());
    (!is_off).then(|| settings.table(name).unwrap_or_else(usual))
}
