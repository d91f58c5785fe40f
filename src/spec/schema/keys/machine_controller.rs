//! What the keys of the machine-controller route mean.

use super::machines::Guide;
use super::noted::Notes;
use crate::cluster::{Controller, Platform};

pub const GUIDE: Guide = Guide {
    controller: Controller::MachineController,
    title: "machine-controller",
    cluster: &[],
    pool: POOL,
    platform: |platform| match platform {
        Platform::Aws => AWS,
        Platform::Azure => AZURE,
        Platform::Digitalocean => DIGITALOCEAN,
        Platform::Equinixmetal | Platform::Packet => EQUINIX_METAL,
        Platform::Gce => GCE,
        Platform::Hetzner => HETZNER,
        Platform::Nutanix => NUTANIX,
        Platform::Openstack => OPENSTACK,
        Platform::Vsphere => VSPHERE,
        _ => &[],
    },
};

const ITS_OWN: &str = "the controller's own";
const CREDENTIAL: &str = "A credential, which takes only a reference to a Secret";

#[rustfmt::skip]
const POOL: &Notes = &[
    ("os", "`\"ubuntu\"`", "A stock image's system. Only older controllers take the last two"),
    ("os_options", "", "For a stock image: its system's settings"),
    ("os_options.upgrade_on_boot", "", "Upgrades packages at the first start"),
    ("os_options.disable_auto_update", "", "For Flatcar: turns off its own updates"),
    ("os_options.disable_locksmith", "", "For Flatcar: turns off locksmithd"),
    ("os_options.disable_update_engine", "", "For Flatcar: turns off update-engine"),
    ("os_options.provisioning", "", "For Flatcar: what reads its user data"),
    ("os_options.attach_subscription", "", "For RHEL: attaches a subscription"),
    ("os_options.use_satellite", "", "For RHEL: registers with a Satellite server"),
    ("os_options.satellite_server", "", "For RHEL: that server"),
    ("os_options.organization", "", "For RHEL: the organization there"),
    ("os_profile", "`osp-OS`, set once by the manager", "For a stock image: an OperatingSystemProfile"),
    ("authorized_keys", "those of `[ssh]`", "For a stock image: public keys that may log in"),
    ("ssh_ca", "", "For a stock image: an ssh CA's public key"),
    ("cloud_config", "made by the manager", "For a stock image: the kubelet's cloud config. One that holds a credential is refused"),
    ("static_network", "DHCP", "A fixed address, for a pool of one Flatcar machine"),
    ("static_network.address", "", "Such as `\"192.0.2.21/24\"`"),
    ("static_network.gateway", "", "Its default route"),
    ("static_network.dns", "", "The addresses of its name servers"),
    ("ip_family", "`\"IPv4\"`", "The machines' IP versions. Not IPv6 alone on Azure, DigitalOcean or GCE"),
    ("max_surge", "1; with `static_network`, 0", "How many more machines there may be in a rollout: a count or a percentage"),
    ("max_unavailable", "0; with `static_network`, 1", "How many fewer machines there may be in a rollout: a count or a percentage"),
    ("min_ready_seconds", "", "How long a node must be ready to count"),
    ("progress_deadline_seconds", "", "How long a rollout may make no progress"),
    ("revision_history_limit", "", "How many old MachineSets are kept"),
    ("paused", "", "Holds back rollouts"),
    ("selector", "`{ workerset = \"NAME\" }`", "The labels by which it finds its Machines"),
    ("labels", "", "Labels of the MachineDeployment"),
    ("annotations", "", "Annotations of the MachineDeployment"),
    ("machine_labels", "", "Labels of each Machine"),
    ("machine_annotations", "", "Annotations of each Machine"),
    ("node_annotations", "", "Annotations of each Node"),
];

#[rustfmt::skip]
const AWS: &Notes = &[
    ("region", "", "The machines' region"),
    ("zone", "", "The machines' availability zone"),
    ("instance_type", "", "The machines' type"),
    ("disk_gib", "", "The root volume's size"),
    ("disk_type", "`\"standard\"`", "The root volume's type"),
    ("disk_iops", "", "The root volume's operations per second"),
    ("disk_encrypted", "", "Whether the root volume is encrypted"),
    ("vpc", "", "The VPC's ID"),
    ("subnet", "", "The subnet's ID"),
    ("security_groups", "", "The security groups' IDs"),
    ("public_ip", "`true`", "Whether the machines have addresses on the internet"),
    ("instance_profile", "", "The machines' instance profile"),
    ("spot", "", "Whether the machines are spot instances"),
    ("spot_max_price", "", "Dollars an hour, such as `\"0.05\"`"),
    ("spot_persistent", "", "Whether the spot request outlasts an interruption"),
    ("spot_interruption", "", "What an interruption does to a machine"),
    ("tags", "", "The machines' tags"),
    ("cluster_tag", "", "Adds the tag `kubernetes.io/cluster/CLUSTER = \"shared\"`"),
    ("assume_role", "", "The ARN of a role that the controller takes on"),
    ("access_key_id|secret_access_key|assume_role_external_id", ITS_OWN, CREDENTIAL),
];

#[rustfmt::skip]
const AZURE: &Notes = &[
    ("location", "", "The machines' location"),
    ("zones", "", "The machines' availability zones"),
    ("resource_group", "", "The machines' resource group"),
    ("instance_type", "", "The machines' size"),
    ("image_reference", "", "An image from the marketplace"),
    ("image_reference.publisher|offer|sku|version", "", "As the marketplace lists it"),
    ("image_plan", "", "That image's purchase plan"),
    ("image_plan.name|publisher|product", "", "As the marketplace lists it"),
    ("disk_gib", "", "The root disk's size"),
    ("disk_type", "", "The root disk's type"),
    ("data_disk_gib", "", "The size of a second disk"),
    ("data_disk_type", "", "That disk's type. The last is not for an availability set"),
    ("network", "", "The virtual network's name"),
    ("network_resource_group", "", "The virtual network's resource group"),
    ("subnet", "", "The subnet's name"),
    ("route_table", "", "The route table's name"),
    ("security_group", "", "The network security group's name"),
    ("public_ip", "", "Whether the machines have addresses on the internet"),
    ("public_ip_sku", "", "Those addresses' SKU"),
    ("load_balancer_sku", "", "The load balancer's SKU"),
    ("accelerated_networking", "", "Turns on accelerated networking"),
    ("availability_set", "", "The availability set's name"),
    ("assign_availability_set", "", "Whether the machines join it"),
    ("boot_diagnostics", "", "Turns on boot diagnostics"),
    ("security_type", "", "The machines' security type"),
    ("secure_boot", "", "With `\"TrustedLaunch\"`: turns on Secure Boot"),
    ("vtpm", "", "With `\"TrustedLaunch\"`: gives each machine a TPM"),
    ("tags", "", "The machines' tags"),
    ("subscription", ITS_OWN, "The subscription's ID"),
    ("tenant", ITS_OWN, "The tenant's ID"),
    ("client_id|client_secret", ITS_OWN, CREDENTIAL),
];

#[rustfmt::skip]
const DIGITALOCEAN: &Notes = &[
    ("region", "", "The region's slug"),
    ("instance_type", "", "The size's slug"),
    ("backups", "", "Turns on backups"),
    ("ipv6", "", "Gives the machines IPv6 addresses"),
    ("private_networking", "", "Turns on private networking"),
    ("monitoring", "", "Turns on monitoring"),
    ("tags", "", "The machines' tags"),
    ("token", ITS_OWN, CREDENTIAL),
];

#[rustfmt::skip]
const EQUINIX_METAL: &Notes = &[
    ("project", "", "The project's ID"),
    ("metro", "required, or else `facilities`", "The machines' metro"),
    ("facilities", "", "The facilities that they may be in"),
    ("instance_type", "", "The machines' plan"),
    ("billing_cycle", "`\"hourly\"`", "How they are billed"),
    ("tags", "", "The machines' tags"),
    ("token", ITS_OWN, CREDENTIAL),
];

#[rustfmt::skip]
const GCE: &Notes = &[
    ("project", "the service account's", "The project's ID"),
    ("zone", "", "The machines' zone"),
    ("instance_type", "", "The machines' type"),
    ("min_cpu_platform", "", "The oldest processor that they may have"),
    ("disk_gib", "25", "The root disk's size"),
    ("disk_type", "", "The root disk's type"),
    ("network", "", "The machines' network"),
    ("subnet", "", "The machines' subnet"),
    ("public_ip", "", "Whether the machines have addresses on the internet"),
    ("preemptible", "", "Whether the machines are preemptible"),
    ("provisioning_model", "", "Whether the machines are spot instances"),
    ("automatic_restart", "", "Whether GCE restarts a machine that it has stopped"),
    ("multizone", "", "Whether the cluster spans zones"),
    ("regional", "", "Whether the cluster is regional"),
    ("nested_virtualization", "", "Lets the machines run virtual machines"),
    ("guest_os_features", "", "What the image is said to support"),
    ("disable_machine_service_account", "", "Gives the machines no service account"),
    ("labels", "", "The machines' labels"),
    ("tags", "", "The machines' network tags"),
    ("service_account_key", ITS_OWN, CREDENTIAL),
];

#[rustfmt::skip]
const HETZNER: &Notes = &[
    ("location", "", "The machines' location"),
    ("datacenter", "", "In place of `location`. Hetzner has dropped datacenters"),
    ("instance_type", "", "The server type"),
    ("networks", "", "The private networks that the machines are in"),
    ("firewalls", "", "The machines' firewalls"),
    ("public_ip", "`true`", "Whether the machines have IPv4 addresses on the internet"),
    ("public_ipv6", "`true`", "Whether the machines have IPv6 addresses on the internet"),
    ("placement_group_prefix", "", "What the names of their placement groups start with"),
    ("labels", "", "The machines' labels"),
    ("token", ITS_OWN, CREDENTIAL),
];

#[rustfmt::skip]
const NUTANIX: &Notes = &[
    ("endpoint", "", "Prism Central's host name"),
    ("port", "", "Prism Central's port"),
    ("insecure", "", "Leaves Prism Central's certificate unchecked"),
    ("proxy", "", "The URL of a proxy before Prism Central"),
    ("cluster", "", "The Prism cluster's name"),
    ("project", "", "The project's name"),
    ("cpus", "", "How many processors each machine has"),
    ("cores_per_cpu", "", "How many cores each processor has"),
    ("cpu_passthrough", "", "Shows the machines their host's processor"),
    ("memory_mib", "", "Each machine's memory"),
    ("disk_gib", "", "The root disk's size"),
    ("subnet", "", "The subnet's name"),
    ("extra_subnets", "", "The names of more subnets"),
    ("categories", "", "The machines' categories"),
    ("username|password", ITS_OWN, CREDENTIAL),
];

#[rustfmt::skip]
const OPENSTACK: &Notes = &[
    ("endpoint", "", "Keystone's URL"),
    ("region", "", "The machines' region"),
    ("zone", "", "The machines' availability zone"),
    ("domain", "", "The domain's name"),
    ("project", "", "The project's name"),
    ("project_id", "", "The project's ID"),
    ("tenant", "", "An old name for `project`"),
    ("tenant_id", "", "An old name for `project_id`"),
    ("instance_type", "", "The machines' flavor"),
    ("disk_gib", "", "Has each machine boot from a volume of this size"),
    ("disk_type", "", "That volume's type"),
    ("network", "", "The machines' network"),
    ("networks", "", "The machines' networks, if they have several"),
    ("subnet", "", "The machines' subnet"),
    ("security_groups", "", "The machines' security groups"),
    ("disable_port_security", "", "Turns off port security"),
    ("floating_ip_pool", "", "The network that gives each machine a floating address"),
    ("server_group", "", "The machines' server group"),
    ("config_drive", "", "Gives user data on a config drive"),
    ("trust_device_path", "", "Trusts the device names that Cinder reports"),
    ("volume_attach_limit", "", "The most volumes on one node"),
    ("compute_api_version", "", "Nova's microversion"),
    ("ready_check_period", "", "How often the controller asks whether a new machine runs"),
    ("ready_check_timeout", "", "How long it goes on asking"),
    ("tags", "", "The servers' metadata, without `machine-uid`"),
    ("username|password|application_credential_id|application_credential_secret|token", ITS_OWN, CREDENTIAL),
];

#[rustfmt::skip]
const VSPHERE: &Notes = &[
    ("server", "", "vCenter's URL"),
    ("insecure", "", "Leaves vCenter's certificate unchecked"),
    ("datacenter", "", "The machines' datacenter"),
    ("cluster", "", "The machines' compute cluster"),
    ("resource_pool", "", "The machines' resource pool"),
    ("folder", "", "The machines' folder"),
    ("datastore", "required, or else `datastore_cluster`", "Where their disks are"),
    ("datastore_cluster", "", "In place of `datastore`: a cluster of them"),
    ("cpus", "the template's", "How many processors each machine has"),
    ("memory_mib", "the template's", "Each machine's memory"),
    ("disk_gib", "the template's", "The root disk's size"),
    ("network", "", "The older form of `networks`, for one"),
    ("networks", "", "The machines' networks"),
    ("anti_affinity", "", "With `cluster`: keeps the machines on different hosts"),
    ("vm_group", "", "With `cluster`: the VM group that they join"),
    ("tags", "", "The machines' tags"),
    ("tags.category_id", "", "The ID of the tag's category"),
    ("tags.id", "", "The ID of a tag that exists"),
    ("tags.name", "", "In place of `id`: the tag's name"),
    ("tags.description", "", "The tag's description"),
    ("username|password", ITS_OWN, CREDENTIAL),
];
