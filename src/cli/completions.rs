//! `kbuild completions`

use std::sync::LazyLock;

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use serde_json::json;

use super::{Cli, Context, help, output};

/// Print a script that lets a shell complete commands and options
#[derive(clap::Args)]
pub struct Args {
    /// The shell that is to read it
    shell: Shell,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    static ALL: LazyLock<Command> = LazyLock::new(Cli::command);
    let mut offered = without_hidden(&ALL).version(env!("CARGO_PKG_VERSION"));
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut offered, ALL.get_name(), &mut script);
    match context.globals.json {
        true => output::json(&json!({ "script": String::from_utf8(script)? })),
        false => output::bytes(&script),
    }
}

/// The generators would offer hidden subcommands too.
fn without_hidden(command: &'static Command) -> Command {
    Command::new(command.get_name())
        .about(help::summary(command))
        .args(command.get_arguments())
        .groups(command.get_groups())
        .subcommands(help::subcommands(command).map(without_hidden))
}
