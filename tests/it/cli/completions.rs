//! `kbuild completions`, as real shells read it.

use crate::support::{Project, run};

fn with_script(shell: &str) -> Project {
    let project = Project::empty();
    project.write(
        "script",
        project.kbuild(&["completions", shell]).ok().stdout,
    );
    project
}

/// What has been typed, and all that is then offered.
const CASES: [(&str, &str); 7] = [
    ("kbuild ss", "ssh ssh-config"),
    ("kbuild cache ke", "keygen key"),
    ("kbuild plan --ex", "--exit-code"),
    ("kbuild machines power w-1 --ha", "--hard"),
    ("kbuild render machine-controller --of", "--offline"),
    ("kbuild try up --driver n", "namespace"),
    // Not the hidden ones.
    ("kbuild try s", "status stop start"),
];

#[test]
#[ignore = "needs tests/run"]
fn bash_completes_commands_options_and_values() {
    let project = with_script("bash");
    let script = r#"source ./script
        read -ra COMP_WORDS <<<"$0"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        [[ $(complete -p kbuild) =~ -F\ ([^ ]+) ]]
        "${BASH_REMATCH[1]}" kbuild "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[*]}""#;
    for (typed, expected) in CASES {
        let ran = run(project.command("bash").args(["-ec", script, typed])).ok();
        assert_eq!((ran.text().trim(), ran.stderr.as_str()), (expected, ""));
    }
}

#[test]
fn each_shell_gets_a_script_and_no_other_does() {
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let project = with_script(shell);
        let script = project.read("script");
        assert!(script.contains("exit-code") && !script.contains("serve-node"));
        let json = project.kbuild(&["completions", shell, "--json"]).json();
        assert_eq!(json["script"], script);
    }
    let refused = Project::empty().kbuild(&["completions", "csh"]);
    refused
        .exits(2)
        .says(&["bash, elvish, fish, powershell, zsh"]);
}
