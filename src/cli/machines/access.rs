//! Which API server holds a spec's machines.

use anyhow::Result;

use crate::cli::plan::Reach;
use crate::cli::project::Project;
use crate::cli::{Context, Exit, objects, output};
use crate::cluster::{Cluster, Controller, Invalid, Machines};
use crate::machines::client::{Choice, Client};
use crate::machines::server::Server;
use crate::machines::stand_in;
use crate::machines::survey::Site;
use crate::plan::Selection;
use crate::render::objects::Object;
use crate::words::printable;

pub struct Session<'a> {
    pub context: &'a Context,
    pub project: &'a Project,
    pub server: Server<'a>,
    /// Whether it is the control plane that `reapply` sets up.
    pub is_own: bool,
    machines: &'a Machines,
}

/// The names of the managed pools that are selected.
pub fn selected<'a>(cluster: &'a Cluster, selection: &Selection) -> Vec<&'a str> {
    let names = cluster.managed_pools().map(|(pool, _)| pool.name.as_str());
    Vec::from_iter(names.filter(|name| selection.holds_pool(name)))
}

pub fn check_pools(named: &[String], known: &[&str]) -> Result<(), Exit> {
    let unknown = named.iter().find(|name| !known.contains(&name.as_str()));
    let unknown = unknown.map(|name| Invalid::unknown(name, "a pool of this controller", known));
    unknown.map_or(Ok(()), |it| Err(Exit::WrongCall(it.to_string())))
}

impl<'a> Session<'a> {
    /// Contacts nothing yet.
    pub fn open(context: &'a Context, project: &'a Project, choice: &Choice) -> Result<Self> {
        let (cluster, machines) = (&project.cluster, objects::machines(project)?);
        let refuse = |why: &str| Err(Exit::WrongCall(why.to_owned()).into());
        if context.globals.offline {
            return refuse("the machines are behind an API server, which --offline forbids");
        }
        let mut hosts = cluster.hosts().map(|(pool, _)| pool);
        let has_own = hosts.any(|pool| pool.runs_control_plane());
        let has_flag = choice.kubeconfig.is_some() || choice.context.is_some();
        let is_trial = project.places.is_trial();
        if is_trial && (has_flag || !has_own) {
            return refuse(
                "a trial reaches no API server but its own; run this outside `kbuild try run`",
            );
        }
        let is_chosen = has_flag || machines.context.is_some();
        let is_own = is_trial || (has_own && !is_chosen && choice.named_files().is_empty());
        let server = if is_own {
            let trial = if is_trial { " in the trial" } else { "" };
            let name = format!("the control plane of {}{trial}, over ssh", cluster.name);
            Server::new(Reach::default().fleet(context, project)?, name)
        } else {
            let client = Client::open(&Choice {
                context: choice.context.clone().or(machines.context.clone()),
                ..choice.clone()
            })?;
            let endpoint = cluster
                .kubernetes
                .as_ref()
                .and_then(|it| it.endpoint.as_ref());
            if let Some(endpoint) = endpoint.map(ToString::to_string)
                && machines.controller == Controller::MachineController
                && !is_chosen
                && !endpoint.starts_with(client.address())
            {
                output::warning(&format!(
                    "the current context is not at `cluster.endpoint`, {endpoint}; set \
                     `machines.context` to be sure of the server"
                ));
            }
            client.into()
        };
        Ok(Self {
            context,
            project,
            server,
            is_own,
            machines,
        })
    }

    /// Also says which server is meant.
    pub fn announce(context: &'a Context, project: &'a Project, choice: &Choice) -> Result<Self> {
        let session = Self::open(context, project, choice)?;
        output::note(&printable(&format!("Server: {}", session.server.name)));
        Ok(session)
    }

    pub fn site(&self) -> Site<'_> {
        Site {
            server: &self.server,
            cluster: &self.project.cluster.name,
            machines: self.machines,
        }
    }

    /// The spec's objects, for their kinds and their groups' names. No image is built for them.
    pub fn outline(&self) -> Result<Vec<Object>> {
        stand_in::objects(&self.project.cluster, None)
    }

    /// Fails unless the user agrees to something that cannot be undone.
    pub fn insist(&self, question: &str) -> Result<()> {
        super::insist(self.context, question)
    }
}
