//! What the help of kbuild and of kbuild-agent have in common.

use clap::{ColorChoice, Command, Parser};

/// Blocks of shell, each below a line such as `[kbuild cache gc]` that names its command.
#[derive(Clone, Copy)]
pub struct Examples(pub &'static str);

impl Examples {
    /// Each command's name, and its block.
    pub fn all(self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let blocks = self.0.trim_start_matches('[').split("\n[");
        let blocks = blocks.filter_map(|block| block.split_once("]\n"));
        blocks.map(|(name, block)| (name, block.trim()))
    }

    pub fn of(self, name: &str) -> Option<&'static str> {
        self.all().find(|it| it.0 == name).map(|it| it.1)
    }

    /// Puts them in the help of `program` and its subcommands, before any closing words.
    pub fn add_to(self, program: Command) -> Command {
        self.add_below("", program)
    }

    fn add_below(self, parents: &str, command: Command) -> Command {
        let name = format!("{parents}{}", command.get_name());
        let command = command.mut_subcommands(|it| self.add_below(&format!("{name} "), it));
        let Some(block) = self.of(&name) else {
            return command;
        };
        let header = command.get_styles().get_header();
        let mut text = format!("{header}Examples:{header:#}");
        text.extend(block.lines().flat_map(|line| ["\n  ", line]));
        text.extend(command.get_after_help().map(|it| format!("\n\n{it}")));
        command.after_help(text)
    }
}

/// Parses this process's arguments. `with_help` is put together only if something is to be shown.
pub fn parse<T: Parser>(with_help: fn() -> Command) -> Result<T, clap::Error> {
    T::try_parse().map_err(|plain| {
        let choice = match allows_colour() {
            true => ColorChoice::Auto,
            false => ColorChoice::Never,
        };
        let parsed = with_help().color(choice).try_get_matches();
        parsed.err().unwrap_or(plain)
    })
}

/// Whether the environment lets a terminal have colour.
pub fn allows_colour() -> bool {
    let read = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    read("NO_COLOR").is_none() && read("TERM").is_some_and(|terminal| terminal != "dumb")
}
