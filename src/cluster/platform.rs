//! Where images are published, and where pools start their machines.

use std::collections::BTreeSet;
use std::fmt;

use kbuild_publish::Api;
use serde::Serialize;

use super::Name;
use super::text::{Invalid, checked_text, choice};

choice! {
    Platform, "a platform", {
        Aws = "aws",
        Azure = "azure",
        Cloudstack = "cloudstack",
        Digitalocean = "digitalocean",
        Docker = "docker",
        Equinixmetal = "equinixmetal",
        Gce = "gce",
        Hetzner = "hetzner",
        Http = "http",
        Nutanix = "nutanix",
        Oci = "oci",
        Openstack = "openstack",
        Packet = "packet",
        Scaleway = "scaleway",
        Tinkerbell = "tinkerbell",
        Vsphere = "vsphere",
    }
}

impl Platform {
    pub const ALL: [Self; 16] = [
        Self::Aws,
        Self::Azure,
        Self::Cloudstack,
        Self::Digitalocean,
        Self::Docker,
        Self::Equinixmetal,
        Self::Gce,
        Self::Hetzner,
        Self::Http,
        Self::Nutanix,
        Self::Oci,
        Self::Openstack,
        Self::Packet,
        Self::Scaleway,
        Self::Tinkerbell,
        Self::Vsphere,
    ];

    /// Where the images of its machines are published. `None` if it takes no image of a user's.
    pub fn keeper(self) -> Option<Self> {
        match self {
            Self::Digitalocean | Self::Equinixmetal | Self::Packet | Self::Scaleway => None,
            Self::Docker => Some(Self::Oci),
            Self::Tinkerbell => Some(Self::Http),
            _ => Some(self),
        }
    }

    pub fn keeps_images(self) -> bool {
        self.keeper() == Some(self)
    }

    /// Whether kbuild renders a whole cluster here, and not only etcd's volumes.
    pub fn is_rendered_whole(self) -> bool {
        matches!(self, Self::Aws | Self::Gce)
    }

    /// Whether a subnet spans the zones of its region.
    pub fn has_regional_subnets(self) -> bool {
        matches!(self, Self::Azure | Self::Gce | Self::Openstack)
    }
}

checked_text! {
    /// What a platform calls something: any one line.
    ForeignName, check_foreign_name
}

fn check_foreign_name(text: &str) -> Result<&str, Invalid> {
    let is_line = text.len() <= 1024 && !text.contains(char::is_control);
    if is_line && !text.is_empty() && text.trim() == text {
        return Ok(text);
    }
    let form = "write it on one line, with no space at either end";
    Err(Invalid::not(text, "a name or ID", form))
}

/// A place in which one image has one ID. Displays as `gce` or `aws/eu-west-1`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub platform: Platform,
    pub region: Option<String>,
}

impl Target {
    pub fn how_to_publish(&self, image: &str) -> String {
        match self.platform {
            Platform::Hetzner => format!(
                "Hetzner has no upload API, so write the disk to a server from its rescue system, \
                 take a snapshot, and run `kbuild images {image} --record hetzner=SNAPSHOT-ID`"
            ),
            _ => format!("run `kbuild images {image} --publish`"),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.platform.name())?;
        self.region.iter().try_for_each(|name| write!(f, "/{name}"))
    }
}

impl Serialize for Target {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// What the spec says of a [`Target`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Site {
    /// Marks the images as ours.
    pub owner: Name,
    /// `None` where nothing can be uploaded. Its paths are relative to the spec's folder.
    pub api: Option<Api>,
    /// The images that go there.
    pub images: BTreeSet<Name>,
}

impl Site {
    /// The owner, and the settings that choose the account. An ID holds only while they stay.
    pub fn scope(&self) -> String {
        let account = self.api.iter().flat_map(Api::account);
        Vec::from_iter([self.owner.as_str()].into_iter().chain(account)).join(" ")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Placement {
    /// Where its image is kept.
    pub target: Target,
    /// An image that the platform has, for a pool with no [`super::Pool::image`].
    pub stock: Option<ForeignName>,
}
