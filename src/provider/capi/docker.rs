//! Docker. Paths start at the spec of a DockerCluster, or of a machine.

use kbuild_formats::Format;
use kbuild_publish::Api;

use super::check::{Findings, published_to};
use super::forms::{PATH, WORD};
use crate::cluster::Platform;
use crate::provider::Kind::{Flag, List, Table};
use crate::provider::{Key, Provider, key};

#[rustfmt::skip]
pub const PROVIDER: Provider = Provider {
    platform: Platform::Docker,
    cluster: &[key("load_balancer_image", "loadBalancer", Table(&super::image(super::forms::IMAGE_TAG)))],
    machine: &[
        key("mounts", "extraMounts", List(&Table(MOUNT))),
        key("preload_images", "preLoadImages", List(&WORD)),
    ],
};

const MOUNT: &[Key] = &[
    key("host_path", "hostPath", PATH).required("\"/srv/data\""),
    key("container_path", "containerPath", PATH).required("\"/data\""),
    key("read_only", "readOnly", Flag),
];

pub(super) fn check(found: &mut Findings) {
    let cluster = found.cluster;
    let is_needed = (cluster.managed_pools()).any(|(pool, _)| pool.image.is_some());
    let registry = published_to(cluster, Platform::Oci).filter(|_| is_needed);
    if matches!(registry, Some(Api::Oci(oci)) if oci.format != Format::Oci) {
        let at = ["providers", "oci", "format"];
        let cause = "Docker's machines are containers, and cannot start from a disk";
        found.error(&at, cause, "set `format = \"oci\"`");
    }
}
