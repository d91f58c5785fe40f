//! `--help`, and the examples in it.

use std::collections::BTreeSet;
use std::fs;

use kbuild::cli::help::{self, Program};

use super::calls::{calls, parser};
use super::files_below;
use crate::support::{AGENT, KBUILD, Project, run};

#[test]
fn every_command_has_an_example_of_itself_that_parses() {
    for program in Program::both() {
        let names = Vec::from_iter(program.commands().into_iter().map(help::name));
        for (name, _) in program.examples.all() {
            assert!(names.contains(&name), "there is no command {name}");
        }
        for name in names {
            let block = program.examples.of(name);
            let block = block.unwrap_or_else(|| panic!("give `{name}` an example in examples.txt"));
            assert!(
                block.starts_with("# "),
                "say what the example of {name} is for"
            );
            assert!(
                block.lines().all(|line| line.len() <= 78),
                "{block}\nwould wrap"
            );
            let mut is_shown = false;
            for call in calls(block) {
                let parsed = parser(&call[0]).try_get_matches_from(&call);
                let matches = parsed.unwrap_or_else(|error| panic!("{call:?}: {error}"));
                let (mut called, mut matches) = (format!("{} ", call[0]), &matches);
                while let Some((word, below)) = matches.subcommand() {
                    (called, matches) = (format!("{called}{word} "), below);
                }
                is_shown |= called.starts_with(&format!("{name} "));
            }
            assert!(is_shown, "no example of {name} runs it");
        }
    }
}

#[test]
fn every_command_and_argument_is_explained() {
    for program in Program::both() {
        for command in program.commands() {
            let name = help::name(command);
            assert!(command.get_about().is_some(), "{name}");
            for argument in command.get_arguments().filter(|it| !it.is_hide_set()) {
                let text = argument.get_help().map(ToString::to_string);
                let is_explained = text.is_some_and(|it| !it.starts_with('['));
                assert!(is_explained, "{name}: {}", argument.get_id());
            }
        }
    }
}

#[test]
fn help_shows_each_commands_examples() {
    let project = Project::empty();
    for (program, file) in Program::both().iter().zip([KBUILD, AGENT]) {
        for name in program.commands().into_iter().map(help::name) {
            let words = name.split(' ').skip(1);
            let text = run(project.command(file).args(words).arg("--help"))
                .ok()
                .text();
            let block = program.examples.of(name).unwrap().replace('\n', "\n  ");
            assert!(text.contains(&format!("Examples:\n  {block}")), "{text}");
        }
    }
}

#[test]
fn the_first_screen_sorts_every_command_and_fits_a_terminal() {
    let project = Project::empty();
    let narrow = |args: &[&str]| run(project.command(KBUILD).env("COLUMNS", "80").args(args));
    let text = narrow(&["--help"]).ok().text();
    assert!(text.lines().all(|line| line.len() <= 80), "{text}");
    assert!(
        !text.contains("Commands:"),
        "put each command in a group:\n{text}"
    );
    for command in help::subcommands(&help::command()) {
        let line = format!("\n  {} ", command.get_name());
        assert!(text.contains(&line), "{line}");
    }
    assert_eq!(narrow(&["help"]).ok().text(), text);
    assert_eq!(narrow(&[]).exits(2).stderr, text);
    narrow(&["plam"]).exits(2).says(&["'plan'"]);
}

#[test]
fn every_variable_that_kbuild_reads_is_in_the_manual() {
    let [kbuild, _] = Program::both();
    let rows = kbuild.variables.iter().chain(kbuild.rarer_variables);
    let listed = rows.flat_map(|(names, _)| names.split(", "));
    let listed = listed.filter_map(|it| Some(it.strip_prefix("KBUILD_")?.to_owned()));
    let mut read = BTreeSet::new();
    let files = ["src", "store/src", "cache/src", "publish/src"].map(|it| files_below(it, "rs"));
    for file in files
        .iter()
        .flatten()
        .filter(|it| !it.ends_with("help/tables.rs"))
    {
        let text = fs::read_to_string(file).unwrap();
        let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let names = text
            .split("\"KBUILD_")
            .skip(1)
            .filter_map(|it| it.split('"').next());
        let names = names.filter(|it| it.chars().all(|c| c.is_ascii_uppercase() || c == '_'));
        read.extend(names.map(String::from));
    }
    // Only tests read this one.
    read.remove("BLESS");
    assert_eq!(read, listed.collect());
}
