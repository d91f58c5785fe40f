//! All that is said of the commands beyond their arguments. `--help`, the man pages and
//! `docs/cli.md` are made from this.

mod tables;

use clap::{Command, CommandFactory};
use kbuild_agent::help::Examples;

use super::Cli;
use tables::Table;

const EXAMPLES: Examples = Examples(include_str!("examples.txt"));

const GROUPS: [(&str, &[&str]); 7] = [
    ("Start", &["init", "import", "validate", "doctor", "try"]),
    (
        "Build",
        &["lock", "fetch", "images", "build", "show", "diff", "cache"],
    ),
    (
        "Change the cluster",
        &["plan", "reapply", "rollback", "status", "wait"],
    ),
    (
        "Reach it",
        &["hosts", "ssh", "ssh-config", "tunnel", "kubeconfig"],
    ),
    ("Keys and data", &["secret", "certs", "etcd"]),
    (
        "Machines and infrastructure",
        &["render", "machines", "serve", "installer", "dns"],
    ),
    ("Shell and editor", &["completions", "man", "schema"]),
];

const CLOSING: &str = "`kbuild help COMMAND` explains a command, with examples. For the terms, the exit\n\
                       statuses and the environment, read `kbuild man | man -l -`.";

/// kbuild's command line with all of its help.
pub fn command() -> Command {
    let command = Cli::command();
    let styles = command.get_styles();
    let (header, literal) = (styles.get_header(), styles.get_literal());
    let width = subcommands(&command).map(|it| it.get_name().len()).max();
    let width = width.unwrap_or(0);
    // clap lists subcommands under one heading only.
    let mut template = "{about-with-newline}\n{usage-heading} {usage}\n".to_owned();
    for (title, members) in groups(&command) {
        template += &format!("\n{header}{title}:{header:#}\n");
        for member in members {
            let (name, summary) = (member.get_name(), summary(member));
            template += &format!("  {literal}{name:width$}{literal:#}  {summary}\n");
        }
    }
    template += &format!("\n{header}Options:{header:#}\n{{options}}{{after-help}}");
    EXAMPLES.add_to(command.help_template(template).after_help(CLOSING))
}

/// The subcommands that are for users.
pub fn subcommands(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|it| !it.is_hide_set())
}

/// The same, under titles.
pub fn groups(command: &Command) -> Vec<(&'static str, Vec<&Command>)> {
    let mut rest = Vec::from_iter(subcommands(command));
    let mut groups = Vec::new();
    for (title, names) in GROUPS.into_iter().filter(|_| name(command) == "kbuild") {
        rest.retain(|it| !names.contains(&it.get_name()));
        let members = names.iter().filter_map(|it| command.find_subcommand(it));
        groups.push((title, members.collect()));
    }
    groups.extend((!rest.is_empty()).then_some(("Commands", rest)));
    groups
}

/// Such as `kbuild cache gc`, for a command of a [`Program`].
pub fn name(command: &Command) -> &str {
    command.get_bin_name().unwrap_or(command.get_name())
}

pub fn summary(command: &Command) -> String {
    (command.get_about().map(ToString::to_string)).unwrap_or_default()
}

/// Such as `kbuild show [OPTIONS] <NAME>`.
pub fn usage(command: &Command) -> String {
    let usage = command.clone().render_usage().to_string();
    usage.trim_start_matches("Usage: ").to_owned()
}

pub struct Program {
    pub command: Command,
    pub examples: Examples,
    pub terms: Table,
    pub statuses: Table,
    /// The variables that most commands heed.
    pub variables: Table,
    pub rarer_variables: Table,
}

impl Program {
    pub fn both() -> [Self; 2] {
        let built = |command: Command| {
            let mut command = command.disable_help_subcommand(true);
            command.build();
            command
        };
        let kbuild = Self {
            command: built(Cli::command()),
            examples: EXAMPLES,
            terms: tables::TERMS,
            statuses: tables::STATUSES,
            variables: tables::VARIABLES,
            rarer_variables: tables::RARER_VARIABLES,
        };
        let agent = Self {
            command: built(kbuild_agent::cli::command()),
            examples: kbuild_agent::cli::EXAMPLES,
            terms: &[],
            statuses: tables::AGENT_STATUSES,
            variables: tables::AGENT_VARIABLES,
            rarer_variables: &[],
        };
        [kbuild, agent]
    }

    /// The program itself and every command for users, each before its subcommands.
    pub fn commands(&self) -> Vec<&Command> {
        let (mut all, mut pending) = (Vec::new(), vec![&self.command]);
        while let Some(command) = pending.pop() {
            all.push(command);
            let below = groups(command).into_iter().flat_map(|(_, it)| it);
            pending.extend(below.rev());
        }
        all
    }
}
