//! `kbuild render`

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde_json::json;

use super::images::known;
use super::project::Project;
use super::{Context, Exit, objects, output};
use crate::cluster::{Controller, Invalid};
use crate::issuer::{self, ServiceAccounts};
use crate::publish::record::Record;
use crate::pull::policy;
use crate::render::objects::Extension;
use crate::render::tfvars::Variables;
use crate::render::yaml;

/// Print the cluster for Terraform, Cluster API and others
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    what: What,
}

#[derive(clap::Subcommand)]
enum What {
    /// Cluster API's objects for the cluster and its pools, as YAML
    Capi(ObjectArgs),
    /// A MachineDeployment for each pool, as YAML
    MachineController(ObjectArgs),
    /// The least that the nodes of a pool that pulls must be allowed in the store, as JSON
    Policy {
        /// Only this pool's policy [default: each pool's, under its name]
        pool: Option<String>,
        /// On GCS, who gets the rights, such as serviceAccount:EMAIL
        #[arg(long, requires = "pool")]
        member: Option<String>,
        /// Print instead what everybody must be allowed in the issuer's discovery store
        #[arg(long, conflicts_with = "pool")]
        discovery: bool,
    },
    /// All the infrastructure of the spec's `[cloud]`, for Terraform or OpenTofu
    Terraform(super::terraform::Args),
    /// Each pool's image ID and the spec's settings, as variables for Terraform modules of your own
    Tfvars,
    /// The records of the API, etcd's members and the hosts, as a zone file
    Zone(super::dns::ZoneArgs),
}

#[derive(clap::Args)]
struct ObjectArgs {
    /// Print the Secrets too, with their values
    #[arg(long)]
    reveal: bool,
    /// Add the fields that only EKS Anywhere's build of Cluster API knows
    #[arg(long)]
    extensions: bool,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    match &args.what {
        What::Capi(args) => for_controller(context, &project, Controller::Capi, args),
        What::MachineController(args) => {
            for_controller(context, &project, Controller::MachineController, args)
        }
        What::Policy {
            discovery: true, ..
        } => discovery_policy(&project),
        What::Policy { pool, member, .. } => policies(&project, pool.as_deref(), member.as_deref()),
        What::Terraform(args) => super::terraform::run(context, project, args),
        What::Tfvars => tfvars(context, &project),
        What::Zone(args) => super::dns::render_zone(context, &project, args),
    }
}

fn for_controller(
    context: &Context,
    project: &Project,
    asked: Controller,
    args: &ObjectArgs,
) -> Result<()> {
    let controller = objects::machines(project)?.controller;
    if controller != asked {
        bail!(Exit::WrongCall(format!(
            "`machines.controller` is \"{controller}\"; run `kbuild render {controller}`"
        )));
    }
    let mut bodies = Vec::new();
    for object in objects::render(context, project)? {
        let called = format!("{} {}", object.kind(), object.name());
        if !object.hidden.is_empty() && !args.reveal {
            output::note(&format!(
                "{called} is left out; `kbuild machines apply` makes it, and --reveal prints it"
            ));
            continue;
        }
        let mut body = objects::reveal(context, project, &object)?;
        for Extension {
            field,
            value,
            warning,
        } in object.extensions
        {
            match args.extensions {
                true => body["spec"][field] = value,
                false => output::warning(&format!(
                    "{called} has `spec.{field}` only with --extensions: {warning}"
                )),
            }
        }
        bodies.push(body);
    }
    match context.globals.json {
        true => output::json(&json!({ "apiVersion": "v1", "kind": "List", "items": bodies })),
        false => output::bytes(yaml::documents(&bodies).as_bytes()),
    }
}

fn tfvars(context: &Context, project: &Project) -> Result<()> {
    let (cluster, record) = (&project.cluster, Record::read(&project.dir)?);
    let names = Vec::from_iter(cluster.images.keys().map(|name| name.as_str()));
    let images = known::find(context, project, &context.graph()?, &record, &names)?;
    let variables = Variables::new(cluster, &record, &known::editions(cluster, &images))?;
    match context.globals.json {
        true => output::json(variables.json()),
        false => output::bytes(variables.hcl().as_bytes()),
    }
}

fn discovery_policy(project: &Project) -> Result<()> {
    let own = ServiceAccounts::of(&project.cluster);
    let Some(store) = own.and_then(|own| own.discovery_store.as_ref()) else {
        let message = format!("the spec has no `{}.discovery_store`", issuer::TABLE);
        bail!(Exit::WrongCall(message));
    };
    output::json(&issuer::policy::of(store).map_err(|error| Exit::WrongCall(error.to_string()))?)
}

fn policies(project: &Project, pool: Option<&str>, member: Option<&str>) -> Result<()> {
    let cluster = &project.cluster;
    let pools = Vec::from_iter(cluster.pulling_pools().map(|(pool, _)| pool.name.as_str()));
    if pools.is_empty() {
        let message = "no pool pulls, so none needs a policy; one with `count` does";
        bail!(Exit::WrongCall(message.to_owned()));
    }
    let of = |pool: &str| {
        let policy = policy::of_pool(cluster, &cluster.pools[pool], member);
        policy.map_err(|error| Exit::WrongCall(error.to_string()))
    };
    match pool {
        Some(pool) if pools.contains(&pool) => output::json(&of(pool)?),
        Some(pool) => {
            let unknown = Invalid::unknown(pool, "a pool that pulls", &pools);
            bail!(Exit::WrongCall(unknown.to_string()))
        }
        None => {
            let all = pools.iter().map(|pool| Ok((pool, of(pool)?)));
            output::json(&all.collect::<Result<BTreeMap<_, _>>>()?)
        }
    }
}
