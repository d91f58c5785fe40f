//! The keys that say where images are published.

use kbuild_formats::Format;

use crate::cluster::Platform;
use crate::spec::schema::Shape::{Flag, LooseWord, Text};
use crate::spec::schema::shape::{either, key, map, section, table, texts};
use crate::spec::schema::{Key, Shape};

pub fn providers() -> Shape {
    let provider = |platform: Platform| {
        let about = "Marks each upload, so that pruning leaves others' alone";
        let owner = key("owner", Text, about).usually("`cluster.name`");
        let keys = account(platform).into_iter().chain([owner]);
        let keys = section(&format!("`[providers.{platform}]`"), keys);
        let about = "Where this platform keeps images";
        key(platform.name(), table(keys), about)
    };
    let keepers = Platform::ALL.into_iter().filter(|it| it.keeps_images());
    table(Vec::from_iter(keepers.map(provider)))
}

/// What a pool's platform table has, whatever starts its machines.
#[rustfmt::skip]
pub fn placement(platform: Platform) -> Vec<Key> {
    let image = key("image", Text, "A [stock image](stock-images.md), as the platform names it, in place of one of the spec's");
    let region = match platform {
        Platform::Aws | Platform::Openstack => Some(key("region", Text, "On AWS and OpenStack: where its image goes. Not in a cloud's group")),
        Platform::Azure => Some(key("location", Text, "On Azure: where its image goes. Not in a cloud's group")),
        Platform::Cloudstack => Some(key("zone", Text, "On CloudStack: where its image goes")),
        _ => None,
    };
    let region = region.map(|it| it.usually("the only one that `[providers.PLATFORM]` lists"));
    section("`[pools.NAME.PLATFORM]`", [image].into_iter().chain(region))
}

#[rustfmt::skip]
fn account(platform: Platform) -> Vec<Key> {
    let ca_file = key("ca_file", Text, "A PEM file of authorities to trust besides the system's");
    let formats = |all: bool| {
        let fitting = Format::ALL.into_iter().filter(|it| all || *it != Format::Oci);
        LooseWord(fitting.map(Format::name).collect())
    };
    match platform {
        Platform::Aws => vec![
            key("regions", texts(), "Regions that get every image that goes to [AWS](providers/aws.md)").usually("its pools'"),
            key("kms_key", either([Text, texts()]), "The ARN of the key that encrypts the snapshot, or one per region").usually("the account's"),
            key("tags", map("NAME", Text), "Up to 46 more tags for the AMI and its snapshot"),
            key("endpoint", Text, "A server that answers for EC2, EBS and Auto Scaling").usually("`AWS_ENDPOINT_URL`, the profile's, or the region's"),
        ],
        Platform::Azure => vec![
            key("resource_group", Text, "Where [Azure](providers/azure.md) keeps the images. It must exist").required(),
            key("locations", texts(), "Each gets an upload and an image of its own").usually("its pools'"),
            key("subscription", Text, "The subscription's ID").usually("`AZURE_SUBSCRIPTION_ID`, then the one that `az` has chosen"),
            key("gallery", Text, "A Compute Gallery in that group for every image, made if absent").usually("managed images"),
            key("endpoint", Text, "Resource Manager's URL").usually("the public cloud's"),
        ],
        Platform::Cloudstack => vec![
            key("zones", texts(), "Names or IDs of [CloudStack's](providers/cloudstack.md) zones. Each gets an upload").usually("its pools'"),
            key("endpoint", Text, "The API's URL").usually("`CLOUDSTACK_API_URL`, or the profile's"),
            ca_file,
            key("profile", Text, "The profile in `~/.cmk/config` that holds the keys").usually("CloudMonkey's current one"),
            key("project", Text, "The name or ID of the project that owns the templates").usually("the account owns them"),
            key("hypervisor", LooseWord(vec!["kvm", "vmware", "xenserver"]), "What the templates are for").usually("`\"kvm\"`"),
            key("os_type", Text, "The guest OS type's name or ID").usually("the newest 64-bit Debian"),
        ],
        Platform::Gce => vec![
            key("project", Text, "The ID of the project on [GCE](providers/gce.md). Its images serve every region").required(),
            key("bucket", Text, "Holds an image while it is imported. It must exist").required(),
            key("storage_location", Text, "The region or multi-region that stores images, such as `\"eu\"`").usually("the one nearest the bucket"),
            key("endpoint", Text, "A URL that serves both APIs").usually("Google's"),
        ],
        Platform::Http => vec![
            key("url", Text, "Where machines find [the files](providers/http.md)").required(),
            key("upload", Text, "Where kbuild puts them: a folder, `s3://`, `gs://`, `az://`, or a server that takes `PUT`").usually("`url`"),
            key("format", formats(false), "The files' [format](formats.md)").or("\"qcow2\""),
        ],
        Platform::Nutanix => vec![
            key("endpoint", Text, "The host name (port 9440) or URL of [Prism Central](providers/nutanix.md)").usually("`NUTANIX_ENDPOINT` and `NUTANIX_PORT`"),
            ca_file,
            key("clusters", texts(), "The names or UUIDs of the clusters that get the image first").usually("Prism's choice"),
        ],
        Platform::Oci => vec![
            key("repository", Text, "`\"HOST/NAME\"` in [a registry](providers/oci.md), with no tag").required(),
            key("format", formats(true), "`\"oci\"` pushes a container image. Any other [format](formats.md) is pushed as an artifact").or("\"qcow2\""),
            key("container_disk", Flag, "Wraps a `raw` or `qcow2` file as KubeVirt's containerDisk").or("false"),
            key("endpoint", Text, "The registry's address").usually("https at the host, or http on loopback"),
        ],
        Platform::Openstack => vec![
            key("cloud", Text, "An entry of [OpenStack's](providers/openstack.md) `clouds.yaml`").usually("`OS_CLOUD`, and without that the other `OS_*` variables"),
            key("regions", texts(), "Each gets an upload").usually("`OS_REGION_NAME`, the entry's `region_name`, or the only one"),
            key("endpoint", Text, "Keystone's URL").usually("the entry's `auth_url`, or `OS_AUTH_URL`"),
            key("format", LooseWord(vec!["qcow2", "raw"]), "What is uploaded. Ceph clones `\"raw\"` without copying").usually("`\"qcow2\"`"),
            key("properties", map("NAME", Text), "More Glance properties for new images, such as `hw_disk_bus`"),
        ],
        Platform::Vsphere => vec![
            key("endpoint", Text, "The host name or URL of [vCenter](providers/vsphere.md)").usually("`GOVC_URL` or `VSPHERE_SERVER`"),
            ca_file.usually("`GOVC_TLS_CA_CERTS`"),
            key("datacenter", Text, "The datacenter's name or inventory path").usually("the only one"),
            key("folder", Text, "Where templates go. It must exist").usually("the datacenter's folder of VMs"),
            key("resource_pool", Text, "The pool, cluster or host that takes the import").usually("the only cluster or host"),
            key("datastore", Text, "Where the disk goes").usually("the only one that the pool reaches"),
            key("network", Text, "What the template's adapter is on; clones choose their own").usually("one that the pool reaches"),
        ],
        _ => Vec::new(),
    }
}
