//! One file per command, and all the printing.

mod build;
mod cache;
mod certs;
mod completions;
mod context;
mod diff;
mod dns;
mod doctor;
mod etcd;
mod fetch;
mod groups;
pub mod help;
mod hosts;
mod images;
mod import;
mod init;
mod installer;
mod kubeconfig;
mod lock;
mod machines;
mod man;
mod objects;
mod output;
mod plan;
mod progress;
mod project;
mod reapply;
mod render;
mod rollback;
mod rollout;
mod schema;
mod secret;
mod serve;
mod show;
mod ssh;
mod ssh_config;
mod status;
mod terraform;
mod trial;
mod tunnel;
mod validate;
mod wait;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use context::{Context, Globals};

/// Build a Kubernetes cluster's images, config and certificates from one spec
#[derive(Parser)]
#[command(name = "kbuild", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    globals: Globals,
}

#[derive(Subcommand)]
enum Command {
    Init(init::Args),
    Validate(validate::Args),
    Schema(schema::Args),
    Import(import::Args),
    Lock(lock::Args),
    Fetch(fetch::Args),
    Images(images::Args),
    Build(build::Args),
    Show(show::Args),
    Plan(plan::Args),
    Reapply(reapply::Args),
    Diff(diff::Args),
    Rollback(rollback::Args),
    Status(status::Args),
    Wait(wait::Args),
    Hosts(hosts::Args),
    Ssh(ssh::Args),
    SshConfig(ssh_config::Args),
    Tunnel(tunnel::Args),
    Kubeconfig(kubeconfig::Args),
    Certs(certs::Args),
    Secret(secret::Args),
    Etcd(etcd::Args),
    Dns(dns::Args),
    Cache(cache::Args),
    Render(render::Args),
    Machines(machines::Args),
    Installer(installer::Args),
    Try(trial::Args),
    Serve(serve::Args),
    Doctor(doctor::Args),
    Completions(completions::Args),
    Man(man::Args),
}

impl Command {
    fn run(&self, context: &Context) -> anyhow::Result<()> {
        match self {
            Self::Init(args) => init::run(context, args),
            Self::Validate(args) => validate::run(context, args),
            Self::Schema(args) => schema::run(args),
            Self::Import(args) => import::run(context, args),
            Self::Lock(args) => lock::run(context, args),
            Self::Fetch(args) => fetch::run(context, args),
            Self::Images(args) => images::run(context, args),
            Self::Build(args) => build::run(context, args),
            Self::Show(args) => show::run(context, args),
            Self::Plan(args) => plan::run(context, args),
            Self::Reapply(args) => reapply::run(context, args),
            Self::Diff(args) => diff::run(context, args),
            Self::Rollback(args) => rollback::run(context, args),
            Self::Status(args) => status::run(context, args),
            Self::Wait(args) => wait::run(context, args),
            Self::Hosts(args) => hosts::run(context, args),
            Self::Ssh(args) => ssh::run(context, args),
            Self::SshConfig(args) => ssh_config::run(context, args),
            Self::Tunnel(args) => tunnel::run(context, args),
            Self::Kubeconfig(args) => kubeconfig::run(context, args),
            Self::Certs(args) => certs::run(context, args),
            Self::Secret(args) => secret::run(context, args),
            Self::Etcd(args) => etcd::run(context, args),
            Self::Dns(args) => dns::run(context, args),
            Self::Render(args) => render::run(context, args),
            Self::Cache(args) => cache::run(context, args),
            Self::Machines(args) => machines::run(context, args),
            Self::Installer(args) => installer::run(context, args),
            Self::Try(args) => trial::run(context, args),
            Self::Serve(args) => serve::run(context, args),
            Self::Doctor(args) => doctor::run(context, args),
            Self::Completions(args) => completions::run(context, args),
            Self::Man(args) => man::run(context, args),
        }
    }
}

/// Ways to end other than with success, or with a failure's message and status 1.
#[derive(Debug, thiserror::Error)]
enum Exit {
    /// Status 1; the command has already said why.
    #[error("failed")]
    Failed,
    /// Status 2, with this message.
    #[error("{0}")]
    WrongCall(String),
    /// Status 2; the mistakes have already been printed.
    #[error("the spec is invalid")]
    InvalidSpec,
    /// Status 3.
    #[error("there are changes")]
    Changes,
}

pub fn main() -> ExitCode {
    if let Some(status) = kbuild_images::sandbox::serve_if_asked() {
        return status;
    }
    conclude(match kbuild_agent::help::parse(help::command) {
        Ok(cli) => run(cli),
        Err(wrong) if wrong.use_stderr() => wrong.exit(),
        Err(help) => output::judge(help.print()),
    })
}

fn run(cli: Cli) -> anyhow::Result<()> {
    // Every write is atomic, so stopping on the spot is safe. Without a handler it is as safe.
    let _ = ctrlc::set_handler(|| {
        if context::Interrupt::deliver() {
            return;
        }
        output::error(
            "interrupted; nothing is left half-written, so run the command again to go on",
        );
        std::process::exit(1);
    });
    cli.command.run(&Context::new(cli.globals))
}

fn conclude(ended: anyhow::Result<()>) -> ExitCode {
    let status = match &ended {
        Ok(()) => 0,
        Err(error) => {
            let (status, is_told) = match error.downcast_ref() {
                Some(Exit::Failed) => (1, true),
                Some(Exit::WrongCall(_)) => (2, false),
                Some(Exit::InvalidSpec) => (2, true),
                Some(Exit::Changes) => (3, true),
                None => (1, false),
            };
            if !is_told && !error.is::<output::Loss>() {
                output::error(&format!("{error:#}"));
            }
            status
        }
    };
    let Some(loss) = output::loss() else {
        return ExitCode::from(status);
    };
    output::error(&loss.to_string());
    // Both 0 and 3 promise a result that can be read.
    ExitCode::from(if status == 2 { 2 } else { 1 })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    /// clap would give such an argument's value to the global option as well.
    #[test]
    fn no_argument_has_the_name_of_a_global_option() {
        let root = Cli::command();
        let mut commands = Vec::from_iter(root.get_subcommands());
        while let Some(command) = commands.pop() {
            commands.extend(command.get_subcommands());
            for id in command.get_arguments().map(clap::Arg::get_id) {
                let mut globals = root.get_arguments();
                assert!(
                    globals.all(|global| global.get_id() != id),
                    "{command} {id}"
                );
            }
        }
    }
}
