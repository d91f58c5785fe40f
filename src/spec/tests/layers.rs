//! Merging, templates, and the two layers that come of them.

use kbuild_agent::config::{self as packed, Kind};

use super::*;
use crate::node::{self, UnitState};
use crate::secrets::Secrets;

const PLAIN: &str = "cluster.name = 'a'\n[pools.p]\nrole = 'plain'\n\
    hosts.h1.address = '192.0.2.1'\nhosts.h2.address = '192.0.2.2'\n";

/// The pool's layer and the host's, as the agent reads them.
fn layers(cluster: &Cluster, pool: &str, host: &str) -> [packed::Layer; 2] {
    let (pool, secrets) = (&cluster.pools[pool], Secrets::empty(Path::new("")));
    let below = node::pool_layer(cluster, pool, &secrets).unwrap();
    let own = node::host_layer(cluster, pool, &pool.hosts[host], &below, &secrets).unwrap();
    [below, own].map(|one| packed::Config::parse(one.tarball).unwrap().layer().clone())
}

fn content(layer: &packed::Layer, path: &str) -> String {
    let Kind::File { content, .. } = &layer.entries[path].kind else {
        panic!("{path} is no file");
    };
    String::from_utf8(content.to_vec()).unwrap()
}

#[test]
fn the_last_layer_wins_and_keeps_its_key() {
    let spec = edited(
        "[cluster]\n",
        "[cluster]\nkubelet = { v = 1, max-pods = 50, a = 1.5 }\n",
    ) + "kubelet.max-pods = 200\n[roles.worker]\nkubelet = { v = 2, max-pods = 70, b = ['x', true] }";
    let cluster = valid(&spec);
    let flags = |pool: &str| {
        let flags = cluster.pools[pool].config.kubelet.iter();
        Vec::from_iter(flags.map(|(_, flag)| format!("{}={}", flag.origin.key, flag.value)))
    };
    assert_eq!(
        flags("workers"),
        [
            "cluster.kubelet.a=1.5",
            "roles.worker.kubelet.b=x,true",
            "pools.workers.kubelet.max-pods=200",
            "roles.worker.kubelet.v=2"
        ]
    );
    assert_eq!(flags("control")[1], "cluster.kubelet.max-pods=50");
}

#[test]
fn a_host_gets_only_what_differs_and_can_remove() {
    let cluster = valid(&format!(
        "{PLAIN}files.'/etc/a'.text = 'a'\nfiles.'/etc/b'.text = 'b'\nsysctls.'a.b' = 1\n\
         units.'x.service' = {{ text = '[Install]', drop_ins.more.text = '' }}\n\
         [pools.p.hosts.h1.files]\n'/etc/a'.text = 'own'\n\
         [pools.p.hosts.h1.units]\n'x.service'.remove = true"
    ));
    let [pool, own] = layers(&cluster, "p", "h1");
    assert_eq!(own.entries.len(), 1);
    let sum = pool.under(&own).unwrap();
    let paths = Vec::from_iter(sum.entries.keys().map(|path| path.as_str()));
    assert_eq!(paths, ["/etc/a", "/etc/b", Config::SYSCTL_PATH]);
    assert!(content(&sum, "/etc/a") == "own" && sum.units.is_empty());
    assert!(layers(&cluster, "p", "h2")[1].is_empty());
}

#[test]
fn units_start_by_their_install_section_and_restart_with_their_drop_ins() {
    let cluster = valid(&format!(
        "{PLAIN}modules = {{ dummy.options = 'numdummies=2', tun = {{}} }}\n[pools.p.units]\n\
         'on.service'.text = \"[Install]\\r\\n\"\n'idle.service'.text = '# [Install]'\n\
         'off.service' = {{ text = '[Install]', enable = false }}\n'many@.service'.text = '[Install]'\n\
         'gone.service'.mask = true\n'ssh.service'.drop_ins.nice.text = '[Service]'"
    ));
    let [layer, _] = layers(&cluster, "p", "h1");
    let states = Vec::from_iter(
        layer
            .units
            .iter()
            .map(|(name, state)| (name.as_str(), *state)),
    );
    assert_eq!(
        states,
        [
            ("gone.service", UnitState::Masked),
            ("idle.service", UnitState::Present),
            ("many@.service", UnitState::Present),
            ("off.service", UnitState::Present),
            ("on.service", UnitState::Enabled),
        ]
    );
    let restarts = |path: &str| {
        Vec::from_iter(
            layer.entries[path]
                .effects
                .restart
                .iter()
                .map(|unit| unit.as_str()),
        )
    };
    assert_eq!(
        restarts("/etc/systemd/system/ssh.service.d/nice.conf"),
        ["ssh.service"]
    );
    assert_eq!(
        restarts(Config::MODULES_PATH),
        ["systemd-modules-load.service"]
    );
    assert_eq!(content(&layer, Config::MODULES_PATH), "dummy\ntun\n");
    assert_eq!(
        content(&layer, Config::MODULE_OPTIONS_PATH),
        "options dummy numdummies=2\n"
    );
}

#[test]
fn a_replaced_kubernetes_file_still_restarts_and_drains() {
    let path = "/etc/systemd/system/kubelet.service";
    let [before, _] = layers(&valid(DEMO), "workers", "w-1");
    let cluster = valid(&with(&format!("files.'{path}'.text = 'mine'")));
    let [after, _] = layers(&cluster, "workers", "w-1");
    assert_eq!(content(&after, path), "mine");
    assert_eq!(after.entries[path].effects, before.entries[path].effects);
    assert!(!after.entries[path].effects.restart.is_empty());
}

#[test]
fn templates_see_the_cluster_and_go_to_the_host_only_if_they_must() {
    let cluster = valid(&format!(
        r#"{PLAIN}vars = {{ on = true, motto = "<{{{{ x }}}}>" }}
        hosts.h1.vars.rack = 1
        hosts.h2.vars = {{ rack = 2, on = false }}
        files."/etc/all" = {{ template = true, text = "{{{{ cluster.name }}}} {{{{ vars.on }}}} {{{{ vars.motto }}}}{{% for h in pools.p.hosts %}} {{{{ h.address }}}}{{% endfor %}}\n" }}
        files."/etc/name" = {{ template = true, text = "{{{{ host.name }}}}.{{{{ pool.name }}}}" }}
        files."/etc/rack" = {{ template = true, text = "{{{{ vars.rack }}}}" }}"#
    ));
    let [pool, h1] = layers(&cluster, "p", "h1");
    assert_eq!(
        content(&pool, "/etc/all"),
        "a true <{{ x }}> 192.0.2.1 192.0.2.2\n"
    );
    assert_eq!((pool.entries.len(), h1.entries.len()), (1, 2));
    assert_eq!(
        [content(&h1, "/etc/name"), content(&h1, "/etc/rack")],
        ["h1.p", "1"]
    );
    let [_, h2] = layers(&cluster, "p", "h2");
    assert!(content(&h2, "/etc/all").starts_with("a false"));
    let reads = &cluster.pools["p"].config.files["/etc/all"].reads;
    assert_eq!(reads["vars.on"].origin.key, "pools.p.vars.on");
}

#[test]
fn a_secret_in_a_template_stays_a_reference() {
    let line = r#"files."/etc/a" = { template = true, text = "é={{ secret('one') }};{{ secret('two') }}" }"#;
    let cluster = valid(&with(line));
    let config = &cluster.pools["workers"].config;
    let entry = &config.files["/etc/a"];
    let splices = entry.content.body().unwrap().secrets.iter();
    let splices = Vec::from_iter(splices.map(|(at, name)| (*at, name.as_str())));
    assert_eq!((text(config, "/etc/a"), entry.mode.bits()), ("é=;", 0o600));
    assert_eq!(splices, [(3, "user/one"), (4, "user/two")]);
}

#[test]
fn each_mistake_is_told_once_at_its_line() {
    let template =
        |text: &str| format!("files.'/etc/a' = {{ template = true, text = \"{text}\" }}");
    let loops = "{% for a in range(9999) %}{% for b in range(9999) %}";
    let big = "{% for a in range(9999) %}{{ 'x' * 9999 }}{% endfor %}";
    let templates = [
        (
            "\\n{{ vars.nope }}",
            "line 2 of the template fails for pool workers: `vars.nope` is not",
        ),
        ("{{ host.nmae }}", "for host w-1"),
        ("{% if %}", "line 1 of the template fails as written"),
        ("{{ secret('a') | upper }}", "changes a secret"),
        ("{{ secret('a') | tojson }}", "changes a secret"),
        ("{{ 'x' ~ secret('a') }}", "changes a secret"),
        (
            "{% filter upper %}{{ secret('a') }}{% endfilter %}",
            "changes a secret",
        ),
        ("{{ secret('../a') }}", "not a secret's name"),
        ("{% include '/etc/passwd' %}", "line 1 of the template"),
        (&format!("{loops}{{% endfor %}}{{% endfor %}}"), "steps"),
        (big, "16 MiB"),
    ];
    let others = [
        ("files.'/etc/a'.template = 'a.j2'", "add `template = true`"),
        (
            "files.'/etc/a' = { text = '', restart = ['nginx'] }",
            "not a unit's name",
        ),
        (
            "files.'/etc/a' = { text = '', reload = 'a@.service' }",
            "name an instance",
        ),
        (
            "files.'/etc/a' = { link = 'b', mode = '0644' }",
            "no mode or owner",
        ),
        ("files.'/etc/a' = { link = 'b', secret = 'c' }", "keep one"),
        (
            "files.'/etc/a' = { text = '', remove = true }",
            "given with `remove`",
        ),
        (
            "files.'/etc/kubernetes'.text = ''",
            "Kubernetes needs /etc/kubernetes to be a folder",
        ),
        (
            "files.'/etc/systemd/system/kubelet.service/a'.text = ''",
            "Kubernetes has a file there",
        ),
        ("roles = 1", "unknown key"),
        (
            "units.'a.service' = { text = '', mask = true }",
            "a masked unit",
        ),
        ("apiserver.v = 2", "no host of pool workers runs apiserver"),
        ("kubelet.maxPods = 2", "write `max-pods`"),
        ("kubelet.'--v' = 2", "write `v`"),
        ("kubelet.v = \"1\\nExecStart=x\"", "one line"),
        ("modules = [\"a\\nb\"]", "not a valid name"),
        ("modules.a.options = 'x\\'", "backslash"),
        ("users.app.uid = -1", "not a user ID"),
        ("users.app.home = '/a:b'", "colon"),
        ("checks.a.http = 'http://192.0.2.1/'", "localhost"),
        ("checks.a.command = []", "must name a program"),
        ("max_unavailable = 0", "1 or more"),
        ("drain_timeout = '5'", "with a unit"),
    ];
    let cases = templates
        .iter()
        .map(|(text, words)| (template(text), *words));
    for (line, words) in cases.chain(others.map(|(line, words)| (line.to_owned(), words))) {
        let error = only_error(with(&line));
        let told = format!("{}; {}", error.cause, error.remedy);
        assert!(
            error.line == 40 && told.contains(words),
            "{line}: {}: {told}",
            error.line
        );
    }
}

#[test]
fn paths_clash_across_layers_unless_one_is_removed_or_a_directory() {
    let spec = |lower: &str, upper: &str| {
        edited(
            "[cluster]\n",
            &format!("[cluster]\nfiles.'/opt/a'.{lower}\n"),
        ) + upper
    };
    let inner = "files.'/opt/a/b'.text = ''\n";
    let error = only_error(spec("link = 'x'", inner));
    assert!(error.line == 41 && error.cause.contains("`cluster.files.\"/opt/a\"`"));
    valid(&spec("directory = true", inner));
    valid(&spec(
        "text = ''",
        &format!("{inner}files.'/opt/a'.remove = true"),
    ));
    let idle = check(with("files.'/opt/b'.remove = true"));
    assert!(idle.value.is_some() && idle.diagnostics[0].cause.contains("nothing to remove"));
}
