//! `docs/cli.md`, which is made from the parser.

use std::fs;
use std::path::Path;

use clap::{Arg, Command};
use kbuild::cli::help::{self, Program};

use super::CHECKOUT;

const HEAD: &str = "# Command line

<!-- Made from the parser. To update: KBUILD_BLESS=1 cargo test --test it cli::reference -->

Every command of [kbuild](#kbuild) and of [kbuild-agent](#kbuild-agent), as `--help` and the man pages have it.

Results go to standard output, and progress and errors to standard error. If the reader of either goes away, as `head`
does, the command quietly does all of its work, and ends with the status that it would have had.
";

fn table(heading: [&str; 2], rows: impl IntoIterator<Item = (String, String)>) -> String {
    let cell = |text: &str| text.replace('|', "\\|").replace('\n', " ");
    let rows = rows.into_iter();
    let rows = String::from_iter(rows.map(|(a, b)| format!("| {} | {} |\n", cell(&a), cell(&b))));
    match rows.is_empty() {
        true => rows,
        false => format!("\n| {} |\n|---|---|\n{rows}", heading.join(" | ")),
    }
}

/// Keeps `~` and `$` outside code spans from being read as marks.
fn plain(text: &str) -> String {
    let parts = text
        .split('`')
        .enumerate()
        .map(|(index, part)| match index % 2 {
            0 => part.replace('~', "\\~").replace('$', "\\$"),
            _ => part.to_owned(),
        });
    Vec::from_iter(parts).join("`")
}

fn argument(argument: &Arg) -> (String, String) {
    let short = argument.get_short().map(|it| format!("-{it}, "));
    let text = argument.get_long_help().or(argument.get_help());
    let mut text = plain(&text.unwrap().to_string());
    if argument.get_action().takes_values() {
        let values = argument.get_possible_values().into_iter();
        let values = values
            .filter(|it| !it.is_hide_set())
            .map(|it| match it.get_help() {
                Some(help) => format!("`{}` ({help})", it.get_name()),
                None => format!("`{}`", it.get_name()),
            });
        let values = Vec::from_iter(values).join(", ");
        text.extend((!values.is_empty()).then(|| format!(". One of {values}")));
        let defaults = argument.get_default_values().iter();
        text.extend(defaults.map(|it| format!(" [default: {}]", it.display())));
    }
    (format!("`{}{argument}`", short.unwrap_or_default()), text)
}

fn section(program: &Program, command: &Command) -> String {
    let name = help::name(command);
    let is_main = name == program.command.get_name();
    let about = command.get_long_about().or(command.get_about());
    let about = plain(about.unwrap().to_string().trim_end_matches('.')).replacen("\n\n", ". ", 1);
    let (level, usage) = (
        "#".repeat(name.split(' ').count() + 1),
        help::usage(command),
    );
    let mut text = format!("\n{level} {name}\n\n{about}.\n\n```text\n{usage}\n```\n");
    for (title, members) in help::groups(command) {
        let rows = members.into_iter().map(|it| {
            let anchor = help::name(it).replace(' ', "-");
            (
                format!("[`{}`](#{anchor})", it.get_name()),
                plain(&help::summary(it)),
            )
        });
        text += &table([title, "Does"], rows);
    }
    let mut own = Vec::from_iter(command.get_arguments().filter(|it| {
        !it.is_hide_set() && it.get_id() != "help" && (is_main || !it.is_global_set())
    }));
    own.sort_by_key(|it| !it.is_positional());
    let heading = if is_main { "Global option" } else { "Argument" };
    text += &table([heading, "Means"], own.into_iter().map(argument));
    text += &format!("\n```sh\n{}\n```\n", program.examples.of(name).unwrap());
    let variables = [program.variables, program.rarer_variables].concat();
    let tables = [
        ("Term", program.terms),
        ("Exit status", program.statuses),
        ("Variable", &variables),
    ];
    for (heading, rows) in tables.into_iter().filter(|_| is_main) {
        let rows = rows.iter().map(|(name, meaning)| match heading {
            "Variable" => (format!("`{}`", name.replace(", ", "`, `")), plain(meaning)),
            _ => (name.to_string(), plain(meaning)),
        });
        text += &table([heading, "Means"], rows);
    }
    text
}

#[test]
fn the_reference_is_current() {
    let mut page = HEAD.to_owned();
    for program in Program::both() {
        page.extend(program.commands().iter().map(|it| section(&program, it)));
    }
    let path = Path::new(CHECKOUT).join("docs/cli.md");
    if std::env::var_os("KBUILD_BLESS").is_some() {
        fs::write(&path, &page).unwrap();
    }
    let kept = fs::read_to_string(path).unwrap();
    assert!(
        kept == page,
        "docs/cli.md is stale; run KBUILD_BLESS=1 cargo test --test it cli::reference\n{}",
        similar::TextDiff::from_lines(&kept, &page).unified_diff()
    );
}
