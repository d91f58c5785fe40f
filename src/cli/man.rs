//! `kbuild man`

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use kbuild_store::atomic;
use serde_json::json;

use super::help::{self, Program};
use super::{Context, output};

/// Print the main man page, or write every page to a folder
#[derive(clap::Args)]
pub struct Args {
    /// Write a page here for each command of kbuild and of kbuild-agent
    dir: Option<PathBuf>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let programs = Program::both();
    let Some(dir) = &args.dir else {
        let [kbuild, _] = &programs;
        let page = page(kbuild, &kbuild.command)?;
        return match context.globals.json {
            true => output::json(&json!({ "page": page })),
            false => output::bytes(page.as_bytes()),
        };
    };
    fs_err::create_dir_all(dir)?;
    let mut files = Vec::new();
    for program in &programs {
        for command in program.commands() {
            let path = dir.join(format!("{}.1", title(command)));
            atomic::write(&path, page(program, command)?.as_bytes(), 0o644)
                .with_context(|| format!("cannot write the pages to {}", dir.display()))?;
            files.push(path.display().to_string());
        }
    }
    match context.globals.json {
        true => output::json(&json!({ "files": files })),
        false => output::line(&files.join("\n")),
    }
}

fn title(command: &Command) -> String {
    help::name(command).replace(' ', "-")
}

fn page(program: &Program, command: &Command) -> Result<String> {
    let man = Man::new(command.clone().override_usage(help::usage(command)))
        // No date, so that equal versions give equal pages.
        .date("\"\"")
        .source(concat!("kbuild ", env!("CARGO_PKG_VERSION")))
        .manual("kbuild manual");
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    // A path or a variable must not be broken by a hyphen.
    page.extend(b".nh\n.nr HY 0\n");
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_description_section(&mut page)?;
    commands(command).to_writer(&mut page)?;
    man.render_options_section(&mut page)?;
    closing_sections(program, command).to_writer(&mut page)?;

    // Each section comes with the same definitions, and groff would bend these two marks.
    let definitions = Roff::new().render();
    let body = String::from_utf8(page)?.replace(&definitions, "");
    Ok(definitions + &body.replace('`', r"\(ga").replace('~', r"\(ti"))
}

fn commands(command: &Command) -> Roff {
    let (mut roff, groups) = (Roff::new(), help::groups(command));
    if !groups.is_empty() {
        roff.control("SH", ["COMMANDS"]);
    }
    for (heading, members) in &groups {
        if groups.len() > 1 {
            roff.control("SS", [*heading]);
        }
        for member in members {
            roff.control("TP", []);
            roff.text([bold(title(member)), roman("(1)")]);
            roff.text([roman(help::summary(member))]);
        }
    }
    roff
}

fn closing_sections(program: &Program, command: &Command) -> Roff {
    let (mut roff, name) = (Roff::new(), help::name(command));
    let parent = name.rsplit_once(' ').map(|it| it.0.replace(' ', "-"));
    roff.control("SH", ["EXAMPLES"]).control("EX", []);
    for line in program.examples.of(name).unwrap_or_default().lines() {
        roff.text([roman(line)]);
    }
    roff.control("EE", []);

    let main = title(&program.command);
    let (terms, rarer) = match parent {
        None => (program.terms, program.rarer_variables),
        Some(_) => Default::default(),
    };
    section(&mut roff, "TERMS", terms);
    section(&mut roff, "EXIT STATUS", program.statuses);
    section(
        &mut roff,
        "ENVIRONMENT",
        &[program.variables, rarer].concat(),
    );
    if rarer != program.rarer_variables {
        roff.control("PP", []);
        roff.text([bold(&main), roman("(1) lists the others.")]);
    }

    let mut related = Vec::from_iter(["kbuild".to_owned(), main].into_iter().chain(parent));
    related.extend((name == "kbuild").then(|| "kbuild-agent".to_owned()));
    related.dedup();
    related.retain(|it| *it != title(command));
    let links = related
        .iter()
        .map(|it| [roman(", "), bold(it), roman("(1)")]);
    roff.control("SH", ["SEE ALSO"]);
    roff.text(Vec::from_iter(links.flatten().skip(1)));
    roff
}

fn section(roff: &mut Roff, heading: &str, rows: &[(&str, &str)]) {
    if !rows.is_empty() {
        roff.control("SH", [heading]);
    }
    for (name, meaning) in rows {
        roff.control("TP", []);
        roff.text([bold(*name)]).text([roman(*meaning)]);
    }
}
