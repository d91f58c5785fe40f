//! Finds the calls of kbuild in shell text, and holds those in the docs against the parser.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use clap::Command;
use clap::builder::ValueParser;
use clap::error::ErrorKind;
use kbuild::cli::help;

use super::{CHECKOUT, files_below};

/// Each call of either program, from the program's name on.
pub fn calls(script: &str) -> Vec<Vec<String>> {
    let mut commands = Vec::new();
    split(
        &mut script.replace("\\\n", " ").chars().peekable(),
        &mut commands,
    );
    let mut calls = Vec::new();
    while let Some(words) = commands.pop() {
        let leads_in = |word: &String| {
            let keywords = [
                "-", "run:", "!", "if", "until", "then", "do", "time", "sudo", "exec",
            ];
            word.contains('=') || word.starts_with('-') || keywords.contains(&word.as_str())
        };
        let mut words = Vec::from_iter(words.into_iter().skip_while(leads_in));
        let program = words.first().and_then(|it| it.rsplit('/').next());
        if let Some(program @ ("kbuild" | "kbuild-agent")) = program {
            words[0] = program.to_owned();
            let inner = words.iter().position(|it| it == "--");
            commands.extend(inner.map(|at| words[at + 1..].to_vec()));
            calls.push(words);
        }
    }
    calls.reverse();
    calls
}

/// Reads simple commands up to a closing parenthesis, without their comments and redirections.
fn split(text: &mut std::iter::Peekable<std::str::Chars>, commands: &mut Vec<Vec<String>>) {
    let (mut words, mut word) = (Vec::new(), None::<String>);
    let (mut quote, mut is_target) = (None, false);
    loop {
        let next = text.next();
        match (next, quote) {
            (Some(c), Some(open)) if c == open => quote = None,
            (Some('$' | '<'), None | Some('"')) if text.next_if_eq(&'(').is_some() => {
                split(text, commands);
                word.get_or_insert_default().push_str("$OUTPUT");
            }
            (Some(c @ ('"' | '\'')), None) => {
                word.get_or_insert_default();
                quote = Some(c);
            }
            (Some('#'), None) if word.is_none() => while text.next_if(|c| *c != '\n').is_some() {},
            (Some('<' | '>'), None) => {
                words.extend(word.take().filter(|it| it != "2"));
                text.next_if_eq(&'&');
                is_target = true;
            }
            (None | Some('\n'), _) | (Some(' ' | '\t' | '|' | '&' | ';' | '(' | ')'), None) => {
                words.extend(word.take().filter(|_| !std::mem::take(&mut is_target)));
                if !matches!(next, Some(' ' | '\t')) {
                    commands.push(std::mem::take(&mut words));
                    (quote, is_target) = (None, false);
                }
                match next {
                    Some('(') => split(text, commands),
                    None | Some(')') => return,
                    _ => {}
                }
            }
            (Some(c), _) => word.get_or_insert_default().push(c),
        }
    }
}

pub fn parser(program: &str) -> Command {
    static KBUILD: LazyLock<Command> = LazyLock::new(help::command);
    match program {
        "kbuild" => KBUILD.clone(),
        _ => kbuild_agent::cli::command(),
    }
}

fn is_placeholder(word: &str) -> bool {
    let is_upper = |part: &str| part.len() > 1 && part.chars().all(|c| c.is_ascii_uppercase());
    word.contains(['$', '…', '{']) || word.split(|c: char| !c.is_alphanumeric()).any(is_upper)
}

fn with_any_values(command: Command) -> Command {
    let loosen = |it: clap::Arg| match it.get_action().takes_values() {
        true => it.value_parser(ValueParser::string()),
        false => it,
    };
    command.mut_args(loosen).mut_subcommands(with_any_values)
}

/// What the parser has against `words`. A mention in a sentence may stop short.
fn objection(words: &[String], is_mention: bool) -> Option<String> {
    let words = Vec::from_iter(
        words
            .iter()
            .take_while(|it| !["…", "..."].contains(&it.as_str())),
    );
    let mut parser = parser(words[0]);
    if words.iter().any(|it| is_placeholder(it)) {
        parser = with_any_values(parser);
    }
    let error = parser.try_get_matches_from(&words).err()?;
    let said = error.to_string();
    let is_excused = match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => true,
        ErrorKind::InvalidSubcommand => said.split('\'').nth(1).is_some_and(is_placeholder),
        ErrorKind::InvalidValue => is_mention && said.contains("a value is required"),
        ErrorKind::MissingRequiredArgument
        | ErrorKind::MissingSubcommand
        | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => is_mention,
        _ => false,
    };
    (!is_excused).then(|| said.lines().next().unwrap().to_owned())
}

/// The shell text of a page's code blocks, and the code spans in its sentences.
fn code_of(page: &str) -> (String, Vec<String>) {
    let (mut script, mut prose) = (String::new(), String::new());
    for (index, part) in page.split("```").enumerate() {
        let (language, block) = part.split_once('\n').unwrap_or_default();
        let has_prompts = block.lines().any(|it| it.trim_start().starts_with("$ "));
        if index % 2 == 0 {
            for paragraph in part.split("\n\n") {
                let is_code = paragraph.lines().all(|line| line.starts_with("    "));
                let text = if is_code { &mut script } else { &mut prose };
                text.extend([paragraph, "\n"]);
            }
        } else if has_prompts {
            let block = block.replace("\\\n", " ");
            let typed = block
                .lines()
                .filter_map(|it| it.trim_start().strip_prefix("$ "));
            script.extend(typed.flat_map(|line| [line, "\n"]));
        } else if ["", "sh", "bash", "yaml"].contains(&language) {
            script += block;
        }
    }
    let spans = prose.split('`').skip(1).step_by(2);
    // Tables write what is optional in brackets, and alternatives with bars.
    let spans = spans.map(|it| {
        it.replace('\n', " ")
            .replace(['[', ']'], "")
            .replace("\\|", "|")
    });
    (script, spans.collect())
}

/// How many calls the page has, and what is wrong with them.
fn mistakes_in(page: &str) -> (usize, Vec<String>) {
    let (script, spans) = code_of(page);
    let typed = calls(&script).into_iter().map(|call| (call, false));
    let mentions = spans
        .iter()
        .filter(|it| it.starts_with("kbuild ") || it.starts_with("kbuild-agent "));
    // Stored formats start with lines such as `kbuild store 1`.
    let is_marker = |span: &str| {
        span.split(' ')
            .nth(2)
            .is_some_and(|it| it.parse::<u8>().is_ok())
    };
    let mentions = mentions.filter(|it| !is_marker(it));
    let mentioned = mentions.flat_map(|it| calls(it)).map(|call| (call, true));
    let all = Vec::from_iter(typed.chain(mentioned));
    let mistakes = all.iter().filter_map(|(call, is_mention)| {
        Some(format!(
            "`{}`: {}",
            call.join(" "),
            objection(call, *is_mention)?
        ))
    });
    (all.len(), mistakes.collect())
}

#[test]
fn every_call_in_the_docs_parses() {
    let mut pages = files_below("docs", "md");
    pages.push(Path::new(CHECKOUT).join("README.md"));
    // It is made from the parser, and its usage lines are no shell.
    pages.retain(|page| !page.ends_with("docs/cli.md"));
    let (mut count, mut all) = (0, Vec::new());
    for page in pages {
        let (calls, mistakes) = mistakes_in(&fs::read_to_string(&page).unwrap());
        count += calls;
        all.extend(
            mistakes
                .iter()
                .map(|it| format!("{}: {it}", page.display())),
        );
    }
    assert!(all.is_empty(), "{}", all.join("\n"));
    assert!(count > 200, "only {count} calls were found");
}

#[test]
fn a_stale_call_is_found_wherever_it_stands() {
    for page in [
        "```sh\nkbuild plan --gone\n```",
        "```sh\nkbuild gone\n```",
        "```sh\nkbuild show\n```",
        "```sh\nkbuild wait --timeout soon\n```",
        "```sh\nkbuild wait --timeout TIME --gone\n```",
        "```sh\nkbuild plan \\\n  --gone # why\n```",
        "```sh\nA=b sudo -E target/release/kbuild cache gone\n```",
        "```sh\ncat a | kbuild-agent apply - --gone\n```",
        "```sh\necho \"a=$(kbuild cache key --gone)\" >>b\n```",
        "```sh\nkbuild try run -- kbuild plan --gone\n```",
        "```console\n$ kbuild plan >out --gone\nkbuild says\n```",
        "```yaml\n- run: kbuild images --gone\n```",
        "So:\n\n    kbuild images --gone\n",
        "Run `kbuild images\n--gone` first.",
    ] {
        assert_eq!(mistakes_in(page).1.len(), 1, "{page}");
    }
    let fine = "```sh\nkbuild wait --timeout TIME 2>&1 # --gone\nkbuild help COMMAND\n```\nUse `kbuild show`.";
    assert_eq!(mistakes_in(fine), (3, Vec::new()));
}
