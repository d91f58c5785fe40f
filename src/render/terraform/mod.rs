//! A `[cloud]` as Terraform. Nothing here calls a cloud, and config never shows.
//!
//! A platform has two parts. Its `network` defines `local.network_id` and `local.subnet_ids`, a map
//! by the subnet's name, and its `machines` knows the network only through those.

mod aws;
mod backend;
mod gce;
mod hub;
mod stack;
mod state;
mod volumes;

use std::collections::BTreeMap;

use anyhow::{Context, Result};

pub use stack::{Address, Stack, data, never_destroyed, postcondition, resource};

use super::hcl::{Block, Expr};
use crate::cloud::{Cloud, Group};
use crate::cluster::{Cluster, Invalid, Name, Platform, choice};
use backend::Backend;

choice! {
    StackName, "a stack", {
        /// The buckets.
        State = "state",
        /// A hub's network.
        Network = "network",
        /// A hub's bastion and plain pools.
        Tools = "tools",
        /// A cluster's machines, and its network unless that is a hub's.
        Cluster = "cluster",
    }
}

impl StackName {
    /// Those that a spec has, in the order in which they are applied.
    pub fn all_of(cluster: &Cluster) -> Vec<Self> {
        let rest: &[Self] = match cluster.is_hub() {
            true => &[Self::Network, Self::Tools],
            false => &[Self::Cluster],
        };
        let state = state::is_needed(cluster).then_some(Self::State);
        state.iter().chain(rest).copied().collect()
    }

    /// Whether it reads [`Inputs`].
    pub fn has_machines(self) -> bool {
        matches!(self, Self::Tools | Self::Cluster)
    }

    fn backend(self, cluster: &Cluster) -> Option<Backend<'_>> {
        Backend::of(cluster, self).filter(|_| self != Self::State)
    }

    /// Where Terraform keeps its state, unless that is beside its files.
    pub fn state_url(self, cluster: &Cluster) -> Option<String> {
        self.backend(cluster).map(|it| it.url())
    }
}

/// What the spec alone does not say, by pool.
#[derive(Default)]
pub struct Inputs {
    /// A published image's ID, or a stock image as the spec names it.
    pub images: BTreeMap<Name, String>,
    /// With no secret in it.
    pub user_data: BTreeMap<Name, String>,
}

impl Inputs {
    fn image(&self, group: &Group) -> Result<&str> {
        let (pool, image) = (&group.pool, self.images.get(&group.pool));
        image.map(String::as_str).with_context(|| {
            format!(
                "pool {pool} has no image; give it `image`, or its platform's table a stock one"
            )
        })
    }

    fn user_data(&self, group: &Group) -> Result<&str> {
        let text = self.user_data.get(&group.pool).map(String::as_str);
        text.with_context(|| format!("pool {} has no user data", group.pool))
    }
}

pub fn network_id() -> Expr {
    Expr::code("local.network_id")
}

pub fn subnet_id(name: &str) -> Expr {
    Expr::code(format!("local.subnet_ids[{}]", Expr::from(name)))
}

pub fn stack(cluster: &Cluster, cloud: &Cloud, name: StackName, inputs: &Inputs) -> Result<Stack> {
    let mut stack = Stack::default();
    providers(&mut stack, cluster, cloud, name);
    match (name, cluster.hub()) {
        (StackName::State, _) => state::add(&mut stack, cluster, cloud)?,
        (StackName::Network, _) => {
            network(&mut stack, cluster, cloud)?;
            hub::give_network(&mut stack);
        }
        (StackName::Tools, _) => hub::take_network(&mut stack, cluster)?,
        (StackName::Cluster, Some(hub)) => {
            hub::take_network(&mut stack, hub)?;
            hub::take_tools(&mut stack, hub)?;
        }
        (StackName::Cluster, None) => network(&mut stack, cluster, cloud)?,
    }
    if name.has_machines() {
        machines(&mut stack, cluster, cloud, inputs)?;
    }
    Ok(stack)
}

/// All of a cluster but its buckets.
pub fn whole(cluster: &Cluster, cloud: &Cloud, inputs: &Inputs) -> Result<Stack> {
    stack(cluster, cloud, StackName::Cluster, inputs)
}

fn providers(stack: &mut Stack, cluster: &Cluster, cloud: &Cloud, name: StackName) {
    let backend = name.backend(cluster);
    let is_shared = name == StackName::Network;
    let least = backend.as_ref().and_then(Backend::least_version);
    let (name, source, version) = match cloud.platform {
        Platform::Aws => ("aws", "hashicorp/aws", "~> 6.0"),
        Platform::Gce => ("google", "hashicorp/google", "~> 7.0"),
        Platform::Azure => ("azurerm", "hashicorp/azurerm", "~> 4.0"),
        Platform::Digitalocean => ("digitalocean", "digitalocean/digitalocean", ">= 1.20"),
        Platform::Hetzner => ("hcloud", "hetznercloud/hcloud", "~> 1.35"),
        Platform::Scaleway => ("scaleway", "scaleway/scaleway", "~> 2.40"),
        _ => (
            "openstack",
            "terraform-provider-openstack/openstack",
            ">= 1.31",
        ),
    };
    let needed = Expr::map([("source", source), ("version", version)]);
    stack.add(
        Block::new("terraform")
            .set("required_version", least.unwrap_or(">= 1.6"))
            .block(Block::new("required_providers").set(name, needed))
            .blocks(backend.map(|it| it.block())),
    );
    let (provider, region) = (Block::labelled("provider", &[name]), &cloud.region);
    stack.add(match cloud.platform {
        Platform::Gce => {
            (provider.maybe("project", cloud.settings.text("project"))).set("region", region)
        }
        Platform::Azure => provider.block(Block::new("features")),
        Platform::Aws => {
            let accounts = Some(&cluster.terraform.allowed_accounts).filter(|it| !it.is_empty());
            (provider.set("region", region))
                .maybe("allowed_account_ids", accounts.map(Expr::list))
                .blocks(is_shared.then(hub::clusters_tags))
        }
        Platform::Openstack if !region.is_empty() => provider.set("region", region),
        _ => provider,
    });
}

fn network(stack: &mut Stack, cluster: &Cluster, cloud: &Cloud) -> Result<()> {
    match cloud.platform {
        Platform::Aws => aws::network(stack, cluster, cloud),
        Platform::Gce => gce::network(stack, cluster, cloud),
        _ => Ok(()),
    }
}

fn machines(stack: &mut Stack, cluster: &Cluster, cloud: &Cloud, inputs: &Inputs) -> Result<()> {
    volumes::add(stack, cloud);
    match cloud.platform {
        Platform::Aws => aws::machines(stack, cluster, cloud, inputs),
        Platform::Gce => gce::machines(stack, cluster, cloud, inputs),
        _ => Ok(()),
    }
}
