//! Makes a set of stored files with this version's programs.

use std::ffi::OsStr;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;
use crate::support::KBUILD;
use crate::tiny;

const TOP: &str = r#"ssh = { identity = "../id", port = 2222 }
pull = { url = "/proc/self/cwd/pool", interval = "1s" }
providers.http.url = "https://images.example.com"
"#;

const POOLS: &str = r#"publish = ["http"]

[pools.edge]
role = "plain"
count = { min = 1, max = 9 }
files."/srv/stored/motd" = { source = "motd", mode = "0640" }
files."/srv/stored/token" = { secret = "token" }
sysctls = { "vm.max_map_count" = 262144 }
units."stored.service" = { text = "[Service]\nExecStart=/bin/true\n" }

[pools.web]
role = "plain"
hosts.h0 = "127.77.255.1"
files."/srv/stored/motd" = { source = "motd" }
files."/srv/stored/token" = { secret = "token" }

[pools.rack]
role = "plain"
image = "node"
inventory = "hosts.csv"
"#;

const INVENTORY: &str = "name,mac,address,spare
a,52:54:00:00:00:01,127.77.255.2
b,52:54:00:00:00:02,127.77.255.3,yes
c,52:54:00:00:00:03,127.77.255.4,yes
";

const KUBERNETES: &str = r#"cluster = { name = "shop", kubernetes = "1.34", endpoint = "https://192.0.2.10:6443" }
images.node.recipes = ["kubernetes"]
pools.control = { role = "control-plane", image = "node", hosts.cp = "192.0.2.10" }
"#;

/// Under another host name, since generations and claims record it.
fn anonymous(project: &Project, program: impl AsRef<OsStr>, line: &str) -> Command {
    let mut command = project.command("unshare");
    command.args(["--uts", "sh", "-c", r#"hostname example && exec "$@""#, "-"]);
    command.arg(program).args(line.split(' '));
    if project.outside("signing.key").exists() {
        command.env("KBUILD_SIGNING_KEY_FILE", "../signing.key");
    }
    command
}

pub fn set(dir: &Path) {
    let address = HOST.lock().unwrap_or_else(PoisonError::into_inner);
    let project = tiny::checkout();
    let host = start_host(&project, *address);
    let kbuild = |line: &str| run(&mut anonymous(&project, KBUILD, line)).ok();

    let trusted_key = kbuild("cache keygen ../signing.key")
        .text()
        .trim()
        .to_owned();
    let cache = format!("cache = {{ url = \"../cache\", trusted_keys = [{trusted_key:?}] }}\n");
    project.write("kbuild.toml", [TOP, &cache, tiny::SPEC, POOLS].concat());
    project.write("hosts.csv", INVENTORY);
    project.write("motd", "first");
    project.write("../token", TOKEN);
    kbuild("secret set token --from-file ../token");
    kbuild(&format!("images --ids-only --record http={PUBLISHED_AS}"));
    kbuild("cache push");
    kbuild("cache export ../bundle.tar");
    kbuild("machines detach a --yes");
    kbuild("machines install c --overwrite --yes");

    kbuild("reapply --pool edge --pool web");
    project.write(&format!("../node/{MOTD}"), "the node's own");
    let user_data = kbuild("show --reveal ignition/edge").json();
    for file in user_data["storage"]["files"].as_array().unwrap() {
        let source = file["contents"]["source"].as_str().unwrap();
        let bytes = BASE64_STANDARD.decode(source.split_once(',').unwrap().1);
        project.write(
            &format!("../node{}", file["path"].as_str().unwrap()),
            bytes.unwrap(),
        );
    }
    let pull = "pull --name n --root ../node";
    run(anonymous(&project, AGENT, pull).arg("--once")).ok();
    let node = Process::start(&mut anonymous(&project, AGENT, pull));
    project.write("motd", "second");
    kbuild("reapply --pool edge --pool web");
    drop(node);
    project.write("motd", "third");
    kbuild("plan --pool edge --out edge.plan");
    kbuild("plan --pool web --out web.plan");
    project.write("motd", "second");

    let other = Project::new(KUBERNETES);
    fs::copy(project.outside("key.txt"), other.outside("key.txt")).unwrap();
    super::kbuild(&other, "build cert/").ok();

    let published = Record::read(&project.dir).unwrap();
    let imported = kbuild("cache import --json ../bundle.tar").json();
    let expected = Expected {
        kbuild: env!("CARGO_PKG_VERSION").into(),
        artifacts: artifacts(&project),
        certificates: certificates(&other),
        image: published.entries()[0].hash,
        step: published.entries()[0].inputs,
        inputs: imported["inputs"].as_u64().unwrap() as usize,
        cache_key: kbuild("cache key").text(),
        trusted_key,
    };
    let expected = serde_json::to_string_pretty(&expected).unwrap();
    fs::write(dir.join("expected.json"), expected + "\n").unwrap();

    fs::create_dir_all(project.outside("host/etc/ssh")).unwrap();
    fs::create_dir_all(project.outside("host/var/lib")).unwrap();
    fs::create_dir_all(project.outside("host/srv")).unwrap();
    // Its comment names this machine.
    host.sh("ssh-keygen -q -c -C '' -f /etc/ssh/host_key");
    for path in ["etc/ssh/host_key", "srv/stored", "var/lib/kbuild"] {
        tiny::copy(
            &host.path(&format!("/{path}")),
            &project.outside("host").join(path),
        );
    }
    copy_files(&project.dir, &dir.join("project"));
    copy_files(&other.dir, &dir.join("kubernetes"));
    for name in ["key.txt", "bundle.tar"] {
        fs::copy(project.outside(name), dir.join(name)).unwrap();
    }
    for name in ["store", "cache", "node", "host"] {
        let file = fs::File::create(dir.join(format!("{name}.tar.zst"))).unwrap();
        let mut archive = tar::Builder::new(zstd::Encoder::new(file, 9).unwrap());
        archive.follow_symlinks(false);
        archive.append_dir_all(".", project.outside(name)).unwrap();
        archive.into_inner().unwrap().finish().unwrap();
    }
}
