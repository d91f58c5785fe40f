//! `[pools.NAME.PLATFORM]`. Paths start at `cloudProviderSpec`.
//!
//! Each MachineDeployment carries its own credentials and addresses, so every key is a pool's.

use super::values::{ADDRESS, CREDENTIAL, DURATION, FLAG, PRICE, TEXT, TEXTS, or_reference};
use crate::cluster::Platform;
use crate::provider::{Key, Kind, Provider, key};

pub const PROVIDERS: &[Provider] = &[
    provider(Platform::Aws, AWS),
    provider(Platform::Azure, AZURE),
    provider(Platform::Digitalocean, DIGITALOCEAN),
    provider(Platform::Equinixmetal, &metal("token")),
    provider(Platform::Gce, GCE),
    provider(Platform::Hetzner, HETZNER),
    provider(Platform::Nutanix, NUTANIX),
    provider(Platform::Openstack, OPENSTACK),
    provider(Platform::Packet, &metal("apiKey")),
    provider(Platform::Vsphere, VSPHERE),
];

const fn provider(platform: Platform, machine: &'static [Key]) -> Provider {
    Provider {
        platform,
        cluster: &[],
        machine,
    }
}

const AWS_DISK: Kind = or_reference!(Kind::Choice(&[
    "standard", "gp2", "gp3", "io1", "sc1", "st1"
]));
const INTERRUPTION: Kind = or_reference!(Kind::Choice(&["stop", "hibernate", "terminate"]));

#[rustfmt::skip]
const AWS: &[Key] = &[
    key("region", "region", TEXT),
    key("zone", "availabilityZone", TEXT),
    key("instance_type", "instanceType", TEXT).required("\"t3.medium\""),
    key("disk_gib", "diskSize", Kind::POSITIVE).required("50"),
    key("disk_type", "diskType", AWS_DISK),
    key("disk_iops", "diskIops", Kind::POSITIVE),
    key("disk_encrypted", "ebsVolumeEncrypted", FLAG),
    key("vpc", "vpcId", TEXT),
    key("subnet", "subnetId", TEXT),
    key("security_groups", "securityGroupIDs", TEXTS),
    key("public_ip", "assignPublicIP", Kind::Flag),
    key("instance_profile", "instanceProfile", TEXT),
    key("spot", "isSpotInstance", Kind::Flag),
    key("spot_max_price", "spotInstanceConfig.maxPrice", PRICE),
    key("spot_persistent", "spotInstanceConfig.persistentRequest", FLAG),
    key("spot_interruption", "spotInstanceConfig.interruptionBehavior", INTERRUPTION),
    key("tags", "tags", Kind::TEXT_MAP),
    key("cluster_tag", "", Kind::Flag).or("true"),
    key("access_key_id", "accessKeyId", CREDENTIAL),
    key("secret_access_key", "secretAccessKey", CREDENTIAL),
    key("assume_role", "assumeRoleARN", TEXT),
    key("assume_role_external_id", "assumeRoleExternalID", CREDENTIAL),
];

const AZURE_DISKS: [&str; 4] = [
    "Standard_LRS",
    "StandardSSD_LRS",
    "Premium_LRS",
    "UltraSSD_LRS",
];
const AZURE_BOOT_DISK: Kind = Kind::Choice(&[AZURE_DISKS[0], AZURE_DISKS[1], AZURE_DISKS[2]]);

const MARKETPLACE_IMAGE: Kind = Kind::Table(&[
    key("publisher", "publisher", Kind::Text),
    key("offer", "offer", Kind::Text),
    key("sku", "sku", Kind::Text),
    key("version", "version", Kind::Text),
]);

const PURCHASE_PLAN: Kind = Kind::Table(&[
    key("name", "name", Kind::Text),
    key("publisher", "publisher", Kind::Text),
    key("product", "product", Kind::Text),
]);

#[rustfmt::skip]
const AZURE: &[Key] = &[
    key("location", "location", TEXT),
    key("zones", "zones", Kind::TEXTS),
    key("resource_group", "resourceGroup", TEXT).required("\"my-cluster\""),
    key("instance_type", "vmSize", TEXT).required("\"Standard_D2s_v5\""),
    key("image_reference", "imageReference", MARKETPLACE_IMAGE),
    key("image_plan", "imagePlan", PURCHASE_PLAN),
    key("disk_gib", "osDiskSize", Kind::POSITIVE),
    key("disk_type", "osDiskSKU", AZURE_BOOT_DISK),
    key("data_disk_gib", "dataDiskSize", Kind::POSITIVE),
    key("data_disk_type", "dataDiskSKU", Kind::Choice(&AZURE_DISKS)),
    key("network", "vnetName", TEXT).required("\"my-vnet\""),
    key("network_resource_group", "vnetResourceGroup", TEXT),
    key("subnet", "subnetName", TEXT).required("\"nodes\""),
    key("route_table", "routeTableName", TEXT),
    key("security_group", "securityGroupName", TEXT),
    key("public_ip", "assignPublicIP", FLAG),
    key("public_ip_sku", "publicIPSKU", Kind::Choice(&["Basic", "Standard"])),
    key("load_balancer_sku", "loadBalancerSku", TEXT),
    key("accelerated_networking", "enableAcceleratedNetworking", Kind::Flag),
    key("availability_set", "availabilitySet", TEXT),
    key("assign_availability_set", "assignAvailabilitySet", Kind::Flag),
    key("boot_diagnostics", "enableBootDiagnostics", Kind::Flag),
    key("security_type", "securityProfile.securityType", Kind::Choice(&["TrustedLaunch", "Standard"])),
    key("secure_boot", "securityProfile.secureBootEnabled", Kind::Flag),
    key("vtpm", "securityProfile.vTpmEnabled", Kind::Flag),
    key("tags", "tags", Kind::TEXT_MAP),
    key("subscription", "subscriptionID", TEXT),
    key("tenant", "tenantID", TEXT),
    key("client_id", "clientID", CREDENTIAL),
    key("client_secret", "clientSecret", CREDENTIAL),
];

const DIGITALOCEAN: &[Key] = &[
    key("region", "region", TEXT).required("\"fra1\""),
    key("instance_type", "size", TEXT).required("\"s-2vcpu-4gb\""),
    key("backups", "backups", FLAG),
    key("ipv6", "ipv6", FLAG),
    key("private_networking", "private_networking", FLAG),
    key("monitoring", "monitoring", FLAG),
    key("tags", "tags", TEXTS),
    key("token", "token", CREDENTIAL),
];

/// Packet is Equinix Metal's old name, and differs in the token's field.
const fn metal(token: &'static str) -> [Key; 7] {
    [
        key("project", "projectID", TEXT),
        key("metro", "metro", TEXT),
        key("facilities", "facilities", TEXTS),
        key("instance_type", "instanceType", TEXT).required("\"c3.small.x86\""),
        key("billing_cycle", "billingCycle", TEXT),
        key("tags", "tags", TEXTS),
        key("token", token, CREDENTIAL),
    ]
}

#[rustfmt::skip]
const GCE: &[Key] = &[
    key("project", "projectID", TEXT),
    key("zone", "zone", TEXT).required("\"europe-west3-a\""),
    key("instance_type", "machineType", TEXT).required("\"e2-standard-2\""),
    key("min_cpu_platform", "minCPUPlatform", TEXT),
    key("disk_gib", "diskSize", Kind::POSITIVE),
    key("disk_type", "diskType", or_reference!(Kind::Choice(&["pd-standard", "pd-ssd"]))),
    key("network", "network", TEXT),
    key("subnet", "subnetwork", TEXT),
    key("public_ip", "assignPublicIPAddress", FLAG),
    key("preemptible", "preemptible", FLAG),
    key("provisioning_model", "provisioningModel", or_reference!(Kind::Choice(&["STANDARD", "SPOT"]))),
    key("automatic_restart", "automaticRestart", FLAG),
    key("multizone", "multizone", FLAG),
    key("regional", "regional", FLAG),
    key("nested_virtualization", "enableNestedVirtualization", FLAG),
    key("guest_os_features", "guestOSFeatures", Kind::TEXTS),
    key("disable_machine_service_account", "disableMachineServiceAccount", FLAG),
    key("labels", "labels", Kind::TEXT_MAP),
    key("tags", "tags", Kind::TEXTS),
    key("service_account_key", "serviceAccount", CREDENTIAL),
];

const HETZNER: &[Key] = &[
    key("location", "location", TEXT),
    key("datacenter", "datacenter", TEXT),
    key("instance_type", "serverType", TEXT).required("\"cx22\""),
    key("networks", "networks", TEXTS),
    key("firewalls", "firewalls", TEXTS),
    key("public_ip", "assignPublicIPv4", FLAG),
    key("public_ipv6", "assignPublicIPv6", FLAG),
    key("placement_group_prefix", "placementGroupPrefix", TEXT),
    key("labels", "labels", Kind::TEXT_MAP),
    key("token", "token", CREDENTIAL),
];

const NUTANIX: &[Key] = &[
    key("endpoint", "endpoint", ADDRESS),
    key("port", "port", or_reference!(Kind::Number(1, 65535))),
    key("insecure", "allowInsecure", FLAG),
    key("proxy", "proxyURL", ADDRESS),
    key("cluster", "clusterName", TEXT),
    key("project", "projectName", TEXT),
    key("cpus", "cpus", Kind::POSITIVE).required("2"),
    key("cores_per_cpu", "cpuCores", Kind::POSITIVE),
    key("cpu_passthrough", "cpuPassthrough", Kind::Flag),
    key("memory_mib", "memoryMB", Kind::POSITIVE).required("4096"),
    key("disk_gib", "diskSize", Kind::POSITIVE),
    key("subnet", "subnetName", TEXT).required("\"nodes\""),
    key("extra_subnets", "additionalSubnetNames", Kind::TEXTS),
    key("categories", "categories", Kind::TEXT_MAP),
    key("username", "username", CREDENTIAL),
    key("password", "password", CREDENTIAL),
];

#[rustfmt::skip]
const OPENSTACK: &[Key] = &[
    key("endpoint", "identityEndpoint", ADDRESS),
    key("region", "region", TEXT),
    key("zone", "availabilityZone", TEXT),
    key("domain", "domainName", TEXT),
    key("project", "projectName", TEXT),
    key("project_id", "projectID", TEXT),
    key("tenant", "tenantName", TEXT),
    key("tenant_id", "tenantID", TEXT),
    key("instance_type", "flavor", TEXT).required("\"m1.medium\""),
    key("disk_gib", "rootDiskSizeGB", Kind::POSITIVE),
    key("disk_type", "rootDiskVolumeType", TEXT),
    key("network", "network", TEXT),
    key("networks", "networks", TEXTS),
    key("subnet", "subnet", TEXT),
    key("security_groups", "securityGroups", TEXTS),
    key("disable_port_security", "disablePortSecurity", FLAG),
    key("floating_ip_pool", "floatingIpPool", TEXT),
    key("server_group", "serverGroup", TEXT),
    key("config_drive", "configDrive", FLAG),
    key("trust_device_path", "trustDevicePath", FLAG),
    key("volume_attach_limit", "nodeVolumeAttachLimit", Kind::NATURAL),
    key("compute_api_version", "computeAPIVersion", TEXT),
    key("ready_check_period", "instanceReadyCheckPeriod", DURATION),
    key("ready_check_timeout", "instanceReadyCheckTimeout", DURATION),
    key("tags", "tags", Kind::TEXT_MAP),
    key("username", "username", CREDENTIAL),
    key("password", "password", CREDENTIAL),
    key("application_credential_id", "applicationCredentialID", CREDENTIAL),
    key("application_credential_secret", "applicationCredentialSecret", CREDENTIAL),
    key("token", "tokenId", CREDENTIAL),
];

const VSPHERE_TAG: Kind = Kind::Table(&[
    key("category_id", "categoryID", Kind::Text)
        .required("\"urn:vmomi:InventoryServiceCategory:…\""),
    key("id", "id", Kind::Text),
    key("name", "name", Kind::Text),
    key("description", "description", Kind::Text),
]);

const VSPHERE: &[Key] = &[
    key("server", "vsphereURL", ADDRESS),
    key("insecure", "allowInsecure", FLAG),
    key("datacenter", "datacenter", TEXT),
    key("cluster", "cluster", TEXT),
    key("resource_pool", "resourcePool", TEXT),
    key("folder", "folder", TEXT),
    key("datastore", "datastore", TEXT),
    key("datastore_cluster", "datastoreCluster", TEXT),
    key("cpus", "cpus", Kind::POSITIVE),
    key("memory_mib", "memoryMB", Kind::POSITIVE),
    key("disk_gib", "diskSizeGB", Kind::POSITIVE),
    key("network", "vmNetName", TEXT),
    key("networks", "networks", TEXTS),
    key("anti_affinity", "vmAntiAffinity", FLAG),
    key("vm_group", "vmGroup", TEXT),
    key("tags", "tags", Kind::List(&VSPHERE_TAG)),
    key("username", "username", CREDENTIAL),
    key("password", "password", CREDENTIAL),
];
