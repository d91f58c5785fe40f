//! Documents past a limit are refused, with the cause, by a kbuild that has 1 GiB of address space.

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::{KBUILD, Project, Ran, run};

/// It ends in the pool's table.
const PLAIN: &str = "cluster = { name = 'a', kubernetes = '1.34' }\n[pools.p]\nrole = 'plain'\n";
const SOURCE: &str = "files.'/etc/a'.source = 'it'\n";
const TEMPLATE: &str = "files.'/etc/a' = { source = 'it', template = true }\n";
const INVENTORY: &str = "inventory = 'it'\n";
const MANIFEST: &str = "[kubernetes]\nmanifests = ['it']\n";
const CLOUD_INIT: &str = "user_data.cloud_init = ['it']\n";
const IGNITION: &str = "user_data.ignition = ['it']\n";
const KUBECONFIG: &str = "import --live --kubeconfig it";
const MIB: u64 = 1 << 20;

/// A hang ends by the limit on processor time, or else by `timeout`.
fn capped(project: &Project, seconds: u32, command: &str) -> Ran {
    let script =
        format!("ulimit -v 1048576; ulimit -t {seconds}; exec timeout 900 \"$0\" {command}");
    run(project.command("sh").args(["-c", &script, KBUILD]))
}

#[track_caller]
fn assert_refused(project: &Project, command: &str, words: &str) {
    let ran = capped(project, 120, command);
    let said = &ran.stderr[..ran.stderr.floor_char_boundary(2000)];
    let is_right = matches!(ran.code, Some(1 | 2)) && ran.stderr.contains(words);
    assert!(
        is_right,
        "{command}: {:?}, and no {words:?} in:\n{said}",
        ran.code
    );
}

/// With more lines in the spec, and `text` as the file `it`.
fn with(lines: &str, text: &str) -> Project {
    let project = Project::new(&format!("{PLAIN}{lines}"));
    project.write("it", text);
    project
}

fn each(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(line).collect()
}

fn address(n: usize) -> String {
    format!("172.16.{}.{}", n >> 8, n & 255)
}

fn hosts(count: usize) -> String {
    each(count, |n| format!("hosts.h{n} = '{}'\n", address(n)))
}

/// Takes no room on the disk.
fn write_zeros(project: &Project, name: &str, size: u64) {
    fs::File::create(project.path(name))
        .unwrap()
        .set_len(size)
        .unwrap();
}

fn alias_bomb() -> String {
    let level = |n| format!("a{}: &a{0} [{}]\n", n + 1, format!("*a{n}, ").repeat(9));
    format!("a0: &a0 {}\n{}", "x".repeat(50_000), each(12, level))
}

#[test]
fn no_huge_file_device_pipe_or_loop_of_links_is_read_to_its_end() {
    let control = "[pools.c]\nrole = 'control-plane'\nhosts.c = '192.0.2.1'";
    let listed = "hosts.a = '127.0.0.1'\n[ssh]\nport = 1";
    // The file, the spec's lines, the command, the limit in MiB, and whether the user names the file,
    // who may then feed a pipe.
    #[rustfmt::skip]
    let rows = [
        ("kbuild.toml", "", "validate", 8, false),
        ("it", SOURCE, "validate", 256, false),
        ("kbuild.machines", "", "validate", 64, false),
        ("kbuild.lock", "[images.a]", "lock --offline", 64, false),
        ("kbuild.published", "[images.a]", "images --ids-only --offline", 64, false),
        ("kbuild.known_hosts", listed, "plan", 64, false),
        ("kbuild.secrets/index.toml", "", "secret list", 16, false),
        ("../key.txt", control, "build cert/ca", 1, true),
        ("it", "", "import it", 32, true),
        ("it", "", KUBECONFIG, 16, true),
    ];
    for (name, lines, command, mib, may_be_a_pipe) in rows {
        let project = with(lines, "");
        let (path, too_large) = (project.path(name), format!("larger than {mib} MiB"));
        project.write(name, "");
        write_zeros(&project, name, 5 << 30);
        assert_refused(&project, command, &too_large);
        fs::remove_file(&path).unwrap();
        symlink(&path, &path).unwrap();
        assert_refused(&project, command, "symbolic links");
        fs::remove_file(&path).unwrap();
        if may_be_a_pipe {
            symlink("/dev/zero", &path).unwrap();
            assert_refused(&project, command, &too_large);
        } else {
            run(project.command("mkfifo").arg(&path)).ok();
            assert_refused(&project, command, "not a regular file");
        }
    }
    let project = with("", "");
    run(project.command("mkfifo").arg("kbuild.secrets")).ok();
    assert_refused(&project, "secret list", "kbuild.secrets");
}

#[test]
fn a_document_past_a_limit_is_refused_with_the_cause() {
    let dotted = format!("{{ {}a = ", "a.".repeat(70));
    let (brackets, header) = ("[".repeat(100_000), "name,mac,address\n");
    let (deep, bomb) = (format!("a:\n{}", "- ".repeat(100_000)), alias_bomb());
    #[rustfmt::skip]
    let rows: [(&str, &str, &str, &str); _] = [
        (&format!("vars.a = {}1{}", dotted.repeat(70), "}".repeat(70)), "", "validate", "nested too deeply"),
        (&format!("vars.a = [{}]", "{},".repeat(300_000)), "", "validate", "more than 300000 brackets"),
        (&format!("vars.a = [{}]", "1,".repeat(65_537)), "", "validate", "more than 65536 entries"),
        (&"=\n".repeat(20_000), "", "validate", "more than 10000 mistakes"),
        ("recipes = ['it']", "", "validate", "needs itself"),
        (INVENTORY, &format!("{header}{}", "a\n".repeat(1 << 20)), "validate", "more than 50000 rows"),
        (INVENTORY, &",".repeat(1 << 20), "validate", "longer than 64 KiB"),
        (INVENTORY, &"\n".repeat((8 << 20) + 1), "validate", "larger than 8 MiB"),
        (MANIFEST, &"\n".repeat((32 << 20) + 1), "validate", "larger than 32 MiB"),
        (CLOUD_INIT, &"#".repeat((1 << 20) + 1), "validate", "over 1 MiB"),
        (CLOUD_INIT, &format!("#cloud-config\n{deep}"), "validate", "nested too deeply"),
        (CLOUD_INIT, &format!("#cloud-config\n{bomb}"), "validate", "too many values"),
        (IGNITION, &brackets, "validate", "nested too deeply"),
        ("", &deep, KUBECONFIG, "nested too deeply"),
        ("", &bomb, KUBECONFIG, "too many values"),
        ("", &deep, "import it", "more than 100 levels"),
        ("", &brackets, "import it", "more than 100 levels"),
        ("", &bomb, "import it", "aliases stand for more than 4 MiB"),
    ];
    for (lines, text, command, words) in rows {
        let project = with(lines, text);
        project.write("recipes/it.toml", "needs = ['it']");
        assert_refused(&project, command, words);
    }
    for (text, words) in [(&deep, "nested too deeply"), (&bomb, "too many values")] {
        capped(&with(MANIFEST, text), 120, "validate")
            .ok()
            .says(&[words, "nothing in it is applied"]);
    }

    let project = with("[images.a]", "");
    for (name, command) in [
        ("kbuild.lock", "lock --offline"),
        ("kbuild.secrets/index.toml", "secret list"),
    ] {
        project.write(name, format!("a = {}", dotted.repeat(70)));
        assert_refused(&project, command, "nested too deeply");
    }
    let project = Project::new("cluster = { name = 'a', environment = 'kbuild.toml' }");
    assert_refused(&project, "validate", "an environment cannot have this key");
    let project = with(
        &each(9, |n| format!("files.'/etc/{n}'.source = 'it'\n")),
        "",
    );
    write_zeros(&project, "it", 30 * MIB);
    assert_refused(&project, "build", "files of pool p take more than 256 MiB");
}

#[test]
fn a_template_that_multiplies_or_never_ends_is_a_mistake_like_any_other() {
    let memory = "512 MiB of memory, or is nested too deeply";
    #[rustfmt::skip]
    let rows: [(&str, &str); _] = [
        ("{{ ([1] * 10000000000) | list | length }}", memory),
        ("{{ 'a\nb' | indent(100000000000) }}", memory),
        ("{{ [1] | batch(10000000000000000000) }}", memory),
        ("{% set n = namespace() %}{% set n.s = n %}{{ n }}", memory),
        (&format!("{{{{ {}1 }}}}", "not ".repeat(1_000_000)), memory),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion limit"),
        ("{% extends 'template' %}", "cycle"),
    ];
    for (text, words) in rows {
        let ran = capped(&with(TEMPLATE, text), 120, "validate --json").exits(2);
        assert_eq!(ran.says(&[words]).json()["diagnostics"][0]["line"], 4);
    }
}

#[test]
fn no_template_comes_out_empty_after_another_has_passed_a_limit() {
    let lines = format!(
        "vars.n = 10000000000\nhosts.h = {{ address = '192.0.2.1', vars.n = 1 }}\n{TEMPLATE}\
         files.'/etc/b' = {{ template = true, text = '{{{{ host.name | upper }}}}' }}"
    );
    let project = with(&lines, "{{ ([1] * vars.n) | list | length }}");
    (capped(&project, 120, "validate").exits(2)).says(&["512 MiB of memory"]);
}

#[test]
fn a_template_sees_its_host_wherever_it_names_it() {
    let own = "files.'/etc/b' = { source = 'it', template = true }";
    let lines = format!("hosts.web-7 = {{ address = '192.0.2.1', {own} }}\n{TEMPLATE}");
    for text in [
        "<{{ host.name[4:] }}>",
        "{% filter replace('X', host.name | last) %}<X>{% endfilter %}",
        "{% set host = host %}<{{ host.name | last }}>",
    ] {
        let shown = with(&lines, text).kbuild(&["show", "config/p/web-7"]).ok();
        let shown = String::from_utf8_lossy(&shown.stdout);
        assert_eq!(shown.matches("<7>").count(), 2, "{text}");
    }
}

#[test]
fn a_template_that_computes_sees_the_same_values_as_one_that_only_substitutes() {
    let values = "hosts.h = '192.0.2.1'\nlabels.a = 'b'\n\
        vars.all = [inf, -0.5, 2.0, -7, 99999999999999999999, true, 'é', [], { b = [{}], a = 1 }]\n";
    let text = "{{ vars.all }} {{ host }} {{ pool }} {{ pools }} {{ cluster }} {{ parameters }}";
    let show = |start: &str| {
        let project = with(&format!("{values}{TEMPLATE}"), &format!("{start}{text}"));
        project.kbuild(&["show", "config/p/h"]).ok().text()
    };
    let plain = show("");
    assert!(plain.contains("99999999999999999999"), "{plain}");
    assert_eq!(show("{% set unused = 1 %}"), plain);
}

mod full {
    use super::*;

    #[test]
    fn what_multiplies_with_hosts_or_takes_long_to_count_is_refused() {
        let own = "files.'/etc/own' = { text = '{{ host.name }}', template = true }\n";
        let long = format!("sysctls.'vm.a' = '{}'\n", "1".repeat(1 << 20));
        let doubling = "{% set n = namespace(s = 'x') %}{% for a in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}";
        let cluster = include_str!("kops/aws.yaml");
        #[rustfmt::skip]
        let rows: [(&str, &str, &str, &str); _] = [
            (&format!("vars.a = [{}]", "1,".repeat(1 << 20)), "", "validate", "more than 2000000 words"),
            (&format!("vars.a = {{ {} }}", "a = 1, ".repeat(100_000)), "", "validate", "more than 10000 mistakes"),
            (&each(200_000, |n| format!("k{n} = 1\n")), "", "validate", "more than 10000 mistakes"),
            (&hosts(50_001), "", "validate", "more than 50000 hosts"),
            (&(hosts(5000) + own + &long), "", "validate", "config takes more than 512 MiB"),
            (&(hosts(5000) + TEMPLATE), &format!("{{{{ host.name }}}}{}", "x".repeat(1_000_000)), "validate", "config takes more than 512 MiB"),
            (TEMPLATE, doubling, "validate", "512 MiB of memory"),
            ("", &format!("[{}]", "1,".repeat(2_000_000)), "import it", "more than 2000000 values"),
            ("", &(each(50_001, |n| format!("kind: A{n}\n---\n")) + cluster), "import it", "more than 50000 fields"),
        ];
        for (lines, text, command, words) in rows {
            assert_refused(&with(lines, text), command, words);
        }
        // The helper takes the lower of its own limit and the one that it inherits.
        let endless = with(TEMPLATE, "{{ ([1] * 10000000000000) | sum }}");
        (capped(&endless, 2, "validate").exits(2)).says(&["seconds of processor time"]);
    }

    #[test]
    fn sources_that_do_not_fit_in_memory_are_named() {
        let image = each(5, |n| format!("files.'/opt/{n}'.source = '{n}'\n"));
        let project = with(&format!("[images.a]\n{image}"), "");
        (0..5).for_each(|n| write_zeros(&project, &n.to_string(), 250 * MIB));
        assert_refused(&project, "validate", "does not fit in memory");
    }

    #[test]
    fn what_large_users_bring_fits() {
        let rows = each(5000, |n| {
            format!(
                "h{n},52:54:00:00:{:02x}:{:02x},{}\n",
                n >> 8,
                n & 255,
                address(n + 2)
            )
        });
        let own = "files.'/etc/own' = { text = '{{ host.name | upper }}', template = true }\n";
        let files = each(500, |n| format!("files.'/etc/{n}'.text = ''\n"));
        let spec = format!("{INVENTORY}{own}{files}[network]\nnodes = '172.16.0.0/16'");
        capped(
            &with(&spec, &format!("name,mac,address\n{rows}")),
            120,
            "validate",
        )
        .ok();

        let field = |n| {
            format!(
                "  field{n}:\n    type: string\n    description: {}\n",
                "word ".repeat(30)
            )
        };
        let crd = |n| {
            format!(
                "---\napiVersion: v1\nkind: A\nmetadata: {{name: a{n}}}\nspec:\n{}",
                each(2000, field)
            )
        };
        let ran = capped(&with(MANIFEST, &each(20, crd)), 120, "validate").ok();
        assert!(!ran.stderr.contains("applied"), "{}", ran.stderr);

        let project = with(SOURCE, "");
        write_zeros(&project, "it", 200 * MIB);
        capped(&project, 120, "build config/").ok();
    }
}
