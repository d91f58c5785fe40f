//! The clouds other than AWS.

use super::{assert_within, imported, rendered, spec_and_losses};
use crate::support::assert_holds;

#[test]
fn each_cloud_gets_its_places_and_its_volume() {
    let cases = [
        (
            "gce\n  project: shop",
            ["gs://state", "region: europe-west1", "europe-west1-b"],
            "pull.url = 'gs://state/kbuild/shop.example.org'
            network.nodes = '10.0.16.0/20'
            cloud = { region = 'europe-west1', gce.project = 'shop' }",
            "a-etcd-main-shop-example-org",
        ),
        (
            "azure\n  cloudConfig: {azure: {resourceGroupName: ours}}",
            [
                "azureblob://state",
                "region: westeurope, cidr: 10.1.0.0/16",
                "westeurope-2",
            ],
            "network.nodes = '10.1.0.0/16'\ncloud.azure.resource_group = 'ours'",
            "kubernetes.io_cluster_shop.example.org",
        ),
        (
            "digitalocean",
            ["do://state", "region: ams3", ""],
            "pull.url = 's3://state/kbuild/shop.example.org'\ncloud.subnets.main.zone = 'ams3'",
            "kops-a-etcd-main-shop-example-org",
        ),
        (
            "hetzner",
            ["s3://state", "zone: fsn1", ""],
            "cloud.subnets.main.zone = 'fsn1'",
            "hcloud_volume",
        ),
        (
            "openstack\n  cloudConfig: {openstack: {blockStorage: {override-volume-az: disks}}}",
            ["s3://state", "zone: nova", ""],
            "cloud.openstack.volume_zone = 'disks'",
            "\"disks\"",
        ),
        (
            "scaleway",
            ["scw://state", "zone: fr-par-1", ""],
            "cloud.platform = 'scaleway'",
            "\"fr-par-1\"",
        ),
    ];
    for (provider, [store, place, zone], expected, in_terraform) in cases {
        let input = format!(
            "apiVersion: kops.k8s.io/v1alpha2
kind: Cluster
metadata: {{name: shop.example.org}}
spec:
  cloudProvider: {provider}
  configBase: {store}/shop.example.org
  kubernetesVersion: 1.34.1
  authorization: {{rbac: {{}}}}
  subnets: [{{name: main, type: Public, {place}}}]
  etcdClusters: [{{name: main, etcdMembers: [{{name: a, instanceGroup: control}}]}}]
---
apiVersion: kops.k8s.io/v1alpha2
kind: InstanceGroup
metadata: {{name: control}}
spec: {{role: Master, image: debian-13, subnets: [main], zones: [{zone}]}}
"
        );
        let (spec, losses) = spec_and_losses(&input);
        assert_eq!(losses, "");
        assert_within(&toml::from_str(expected).unwrap(), &spec, provider);
        assert_holds(
            &rendered(&imported(input).cluster.unwrap()),
            &[in_terraform],
        );
    }
}
