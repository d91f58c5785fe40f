//! Names in DNS: the zone file here, and updates in the modules.

mod bind;
mod route53;

use crate::support::{Project, run};

const SPEC: &str = r#"
[cluster]
name = "demo"
kubernetes = "1.34"
endpoint = "https://192.0.2.9:6443"

[pools.control]
role = "control-plane"
hosts = { cp-1 = "192.0.2.10" }

[pools.rest]
role = "plain"
hosts = { six = "2001:db8::6", named = "named.example.net", w-1 = "192.0.2.21" }

[dns]
zone = "example.com"
"#;

const RECORDS: &str = "\
api.demo.example.com.\t300\tIN\tA\t192.0.2.9
cp-1.demo.example.com.\t300\tIN\tA\t192.0.2.10
cp-1.etcd.demo.example.com.\t300\tIN\tA\t192.0.2.10
six.demo.example.com.\t300\tIN\tAAAA\t2001:db8::6
w-1.demo.example.com.\t300\tIN\tA\t192.0.2.21
";

fn records(project: &Project) -> String {
    let printed = project.kbuild(&["render", "zone", "--records-only"]);
    printed.ok().text()
}

fn dns(project: &Project, action: &str) -> String {
    project.kbuild(&["dns", action, "--yes"]).ok().text()
}

const NO_CHANGE: &str = "No record needs to change.\n";

#[test]
#[ignore = "needs tests/run"]
fn the_zone_file_is_valid_and_depends_on_the_spec_alone() {
    let project = Project::new(SPEC);
    let zone = |args: &[&str]| {
        let printed = project.kbuild(&[&["render", "zone"], args].concat()).ok();
        project.write("zone", &printed.stdout);
        let mut check = project.command("named-checkzone");
        let said = run(check.args(["-i", "local", "-k", "fail", "example.com", "zone"]));
        (printed.text(), said.ok().text())
    };
    let first = zone(&[]);
    assert!(first.0.ends_with(RECORDS) && first.1.contains("loaded serial 1\n"));
    project.edit("six = \"2001:db8::6\", ", "");
    project.edit("21\" }", "21\", six = \"2001:DB8:0::6\" }");
    assert_eq!(zone(&[]), first);
    project.edit("[dns]", "[dns]\nname_servers = ['w-1.demo.example.com']");
    assert!(zone(&["--serial", "7"]).1.contains("loaded serial 7\n"));
    project.edit("['w-1.demo", "['ns");
    (project.kbuild(&["render", "zone"]).exits(2)).says(&["ns.example.com", "--records-only"]);
    assert_eq!(records(&project), RECORDS);
}

#[test]
fn the_apis_record_follows_the_endpoint() {
    for (endpoint, keys, expected) in [
        ("k.example.com", "", "k.example.com. 300 IN A 192.0.2.10"),
        ("k.example.com", "api_addresses = []", ""),
        ("k.notexample.com", "", ""),
        (
            "k.example.net",
            "api_addresses = ['192.0.2.8']\ndomain = 'example.com'\nttl = 5",
            "api.example.com. 5 IN A 192.0.2.8",
        ),
    ] {
        let project = Project::new(&(SPEC.replace("192.0.2.9", endpoint) + keys));
        let all = records(&project).replace('\t', " ");
        let api = (all.lines()).filter(|it| it.starts_with("k.") || it.starts_with("api."));
        assert_eq!(String::from_iter(api), expected);
    }
}

#[test]
fn mistakes_are_refused_with_their_line() {
    for (keys, cause) in [
        ("updates = 'rfc2136'\nkey = 'k'", "`server` is missing"),
        ("updates = 'route35'", "route53"),
        ("server = '192.0.2.53'", "only for updates by RFC 2136"),
        (
            "updates = 'rfc2136'\nkey = 'k'\nserver = 'a:b'",
            "HOST:PORT",
        ),
        ("domain = 'example.org'", "outside the zone"),
        ("ttl = -1", "a TTL"),
        (
            "ttl = 9\n[pools.p]\nrole = 'plain'\nhosts.api = '192.0.2.7'",
            "both the API and a host",
        ),
    ] {
        let project = Project::new(&format!("{SPEC}{keys}"));
        (project.kbuild(&["validate"]).exits(2)).says(&[cause, "kbuild.toml:"]);
    }
    let project = Project::new("cluster.name = 'demo'");
    (project.kbuild(&["render", "zone"]).exits(2)).says(&["names no zone"]);
}
