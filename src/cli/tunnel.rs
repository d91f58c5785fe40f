//! `kbuild tunnel`

use std::time::Duration;

use anyhow::Result;

use super::context::Interrupt;
use super::project::Project;
use super::{Context, groups, output};
use crate::cluster::Role;
use crate::remote::{Remote, Tunnel};

/// Not 6443, which a cluster on the user's own machine may have.
pub const DEFAULT_PORT: &str = "17443";
const POLL: Duration = Duration::from_millis(200);

/// Forward a local port to the API server through ssh
///
/// It stays open until Ctrl-C. `kbuild kubeconfig --tunnel` gives a kubeconfig that uses it.
#[derive(clap::Args)]
pub struct Args {
    /// The port on 127.0.0.1; 0 takes any that is free
    #[arg(long, default_value = DEFAULT_PORT)]
    port: u16,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let remote = Remote::new(&project.cluster, &project.places)?;
    let mut port = args.port;
    loop {
        // Anew each time, since the last machine may have been replaced.
        let (_, others) = groups::logins(context, &project, |it| it.role == Role::ControlPlane);
        (others.iter().take(1)).for_each(|it| groups::remark_on_route(&project, it));
        let mut tunnel = Tunnel::open(&remote, &others, port)?;
        port = tunnel.port;
        let interrupt = Interrupt::catch();
        announce(context, &project, &tunnel)?;
        // A terminal's Ctrl-C ends ssh too, which must not be taken for a lost connection.
        let mut is_open = true;
        while is_open && !interrupt.has_come() {
            is_open = tunnel.is_open();
            std::thread::sleep(POLL);
        }
        if interrupt.has_come() {
            output::note("The tunnel is closed.");
            return Ok(());
        }
        let host = &tunnel.host;
        output::warning(&format!("lost the connection to {host}; connecting again"));
    }
}

fn announce(context: &Context, project: &Project, tunnel: &Tunnel) -> Result<()> {
    let (host, port) = (&tunnel.host, tunnel.port);
    let server = format!("https://127.0.0.1:{port}");
    let file = format!("~/.kube/{}", project.cluster.name);
    output::note(&format!(
        "The tunnel to {host} is ready; Ctrl-C closes it. In another terminal:\n  \
         kbuild kubeconfig --tunnel {port} --out {file}\n  \
         kubectl --kubeconfig {file} get nodes"
    ));
    // On one line, for a script that reads it while the tunnel stays open.
    let json = serde_json::json!({ "server": server, "port": port, "host": host });
    output::line(&match context.globals.json {
        true => json.to_string(),
        false => server,
    })
}
