//! Colour, on a real terminal.

use super::SPEC;
use crate::support::{AGENT, KBUILD, Project, run};

const COLOURED: &[(&str, &str)] = &[("TERM", "xterm")];

/// All that `line` puts on a terminal.
fn screen(project: &Project, line: &str, environment: &[(&str, &str)]) -> String {
    let mut script = project.command("script");
    script.envs([("K", KBUILD), ("A", AGENT)]);
    let line = format!("stty cols 100 rows 30; {line}");
    run(script
        .envs(environment.iter().copied())
        .args(["-qec", &line, "/dev/null"]))
    .text()
}

/// Unlike the sequences that move the cursor, those for colour and weight end in `m`.
fn has_colour(screen: &str) -> bool {
    let mut sequences = screen.split("\x1b[").skip(1);
    sequences.any(|it| it.chars().find(char::is_ascii_alphabetic) == Some('m'))
}

#[test]
#[ignore = "needs tests/run"]
fn no_color_and_a_dumb_terminal_turn_all_colour_off() {
    let project = Project::new(SPEC);
    project.write("bad.toml", "[cluster]\nnam = 'demo'\n");
    for (line, says) in [
        ("$K --help", "Start:"),
        ("$K plan -h", "Examples:"),
        ("$K plam", "unrecognized"),
        ("$K validate -f bad.toml", "bad.toml:2"),
        ("$K show nothing", "nothing"),
        ("$A --help", "Examples:"),
        ("$A plam", "unrecognized"),
    ] {
        for environment in [COLOURED, &[("TERM", "xterm"), ("NO_COLOR", "")]] {
            assert!(has_colour(&screen(&project, line, environment)), "{line}");
        }
        for environment in [
            [("TERM", "xterm"), ("NO_COLOR", "1")],
            [("TERM", "dumb"), ("CI", "true")],
        ] {
            let text = screen(&project, line, &environment);
            assert!(
                text.contains(says) && !text.contains('\x1b'),
                "{line}: {text:?}"
            );
        }
        let piped = screen(&project, &format!("{line} 2>&1 | cat"), COLOURED);
        assert!(
            piped.contains(says) && !piped.contains('\x1b'),
            "{line}: {piped:?}"
        );
    }
}

#[test]
#[ignore = "needs tests/run"]
fn bars_warnings_and_diffs_heed_them_too() {
    let line = "$K build cert/; $K cache verify; $K diff cert/ca cert/etcd-ca";
    let on = |environment| screen(&Project::new(SPEC), line, environment);
    assert!(has_colour(&on(COLOURED)));
    let plain = on(&[("TERM", "xterm"), ("NO_COLOR", "1")]);
    let has_all = ["warning: ", "\x1b[2K", "@@"].map(|it| plain.contains(it));
    assert!(has_all == [true; 3] && !has_colour(&plain), "{plain:?}");
    let dumb = on(&[("TERM", "dumb")]);
    assert!(
        dumb.contains("Issuing certificates") && !dumb.contains('\x1b'),
        "{dumb:?}"
    );
}
