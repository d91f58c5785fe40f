//! `kbuild man`, as groff reads it.

use std::fs;

use kbuild::cli::help::{self, Program};

use crate::support::{Project, assert_holds, run};

#[test]
fn every_command_gets_a_page_and_every_link_leads_to_one() {
    let project = Project::empty();
    let written = project.kbuild(&["man", "man/man1", "--json"]).ok().json();
    let mut count = 0;
    for program in Program::both() {
        for name in program.commands().into_iter().map(help::name) {
            let page = project.read(&format!("man/man1/{}.1", name.replace(' ', "-")));
            assert_holds(&page, &[".SH EXAMPLES", "EXIT STATUS", "NO_COLOR"]);
            assert!(page.is_ascii(), "{name}");
            for before in page
                .split_inclusive(r"\fR(1)")
                .filter_map(|it| it.strip_suffix(r"\fR(1)"))
            {
                let target = before.rsplit(r"\fB").next().unwrap().replace('\\', "");
                assert!(
                    project.path(&format!("man/man1/{target}.1")).exists(),
                    "{target}"
                );
            }
            count += 1;
        }
    }
    assert_eq!(written["files"].as_array().unwrap().len(), count);
    assert_eq!(
        fs::read_dir(project.path("man/man1")).unwrap().count(),
        count
    );
    let main = project.kbuild(&["man"]).ok().text();
    assert_eq!(main, project.read("man/man1/kbuild.1"));
    project
        .kbuild(&["man", "man/man1/kbuild.1"])
        .exits(1)
        .says(&["kbuild.1"]);
}

#[test]
#[ignore = "needs tests/run"]
fn groff_has_no_warning_and_examples_can_be_pasted() {
    let project = Project::empty();
    project.kbuild(&["man", "."]).ok();
    let script = "groff -man -ww -Tutf8 -P-cbou ./*.1";
    let ran = run(project.command("sh").args(["-c", script])).ok();
    assert_eq!(ran.stderr, "");
    let text = ran.text();
    for program in Program::both() {
        let lines = program.examples.all().flat_map(|(_, block)| block.lines());
        assert_holds(&text, &Vec::from_iter(lines));
    }
    let parts = [
        "kbuild cache gc [OPTIONS]",
        "--max-age <AGE>",
        "KBUILD_DEBIAN_MIRROR",
    ];
    assert_holds(&text, &parts);
}
