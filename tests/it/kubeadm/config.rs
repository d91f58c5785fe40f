//! A pool's config in a kubeadm config template.

use std::fs;

use serde_json::Value;

use super::provider::{Objects, items};
use super::{SPEC, with_root};
use crate::cases::files::CONTENTS;
use crate::images::EXAMPLE;
use crate::support::Project;

const POOL: &str = "[pools.workers]\nrole = 'worker'\ncount = 1\ndocker.image = 'kindest/node'\n";

/// Each of these would come out changed if it went into the user data as it is.
const AWKWARD: [&[u8]; 14] = [
    b"",
    b"\n",
    b"no line end",
    b"two line ends\n\n",
    b"  indented\nless\n",
    b"\nblank first\n",
    b"{{ v1.local_hostname }}\n",
    b"{% if %}\n",
    b"${#list[@]}\n",
    b"PROVIDER_ID\n",
    b"windows\r\n",
    b"\xef\xbb\xbfa\xe2\x80\xa8b\xc2\x85\n",
    b"\x00\xff\x1b",
    b"plain\n\tbut tabbed \n   \n---\n# still\n",
];

pub const SET_UP: &str = r#"
users.app = { uid = 2345, groups = ["adm", "new"] }
users.daemon = { shell = "/bin/sh" }
users.exporter = { system = true }
sysctls."net.ipv4.tcp_keepalive_time" = 321
modules = ["overlay"]
files."/home/app/.profile" = { text = "mine\n", owner = "app:app" }
files."/opt/set id" = { text = "x", mode = "4750", owner = "exporter:new" }
files."/opt/a: #b {{c}} '$(d)' kubeadm join é" = { text = "odd\n" }
files."/srv/data" = { directory = true, mode = "0710", owner = "app:adm" }
files."/srv/team" = { directory = true, mode = "2775" }
files."/srv/drop" = { directory = true, mode = "1777" }
files."/srv/in/link" = { link = "-{% PROVIDER_ID" }
units."apt-daily.timer".mask = true
units."greet.service".text = """
[Service]
Type=oneshot
RemainAfterExit=yes
User=app
ExecStart=touch /srv/data/greeted
[Install]
WantedBy=multi-user.target
"""
"#;

/// Prints [`IS_SET_UP`] on a machine with [`SET_UP`].
pub const INSPECT: &str = r#"
stat -c '%a %U:%G' /home/app/.profile '/opt/set id' /srv/data; stat -c %U /home/app
stat -c %a /srv/team /srv/drop
cat /opt/a:*é; ls /opt | grep a:; readlink /srv/in/link
id -u app; id -Gn app; getent passwd daemon exporter | cut -d: -f7
systemctl is-enabled greet apt-daily.timer; ls /run | grep -c kbuild-files || true
"#;
pub const IS_SET_UP: &str = "644 app:app\n4750 exporter:new\n710 app:adm\napp
2775\n1777
odd\na: #b {{c}} '$(d)' kubeadm join é\n-{% PROVIDER_ID
2345\napp adm new\n/bin/sh\n/usr/sbin/nologin
enabled\nmasked\n0\n";

/// cloud-init's own code, less its search for a data source.
const CLOUD_INIT: &str = "
import sys
from cloudinit import util
from cloudinit.config.cc_write_files import write_files
from cloudinit.handlers.jinja_template import render_jinja_payload
config = util.load_yaml(render_jinja_payload(sys.stdin.read(), 'user-data', {}))
write_files('write_files', config['write_files'], 'root:root')
print(util.shellify(config['runcmd']))";

pub fn on_a_stock_image(config: &str) -> Project {
    Project::new(&format!("{SPEC}{POOL}{config}"))
}

pub fn render(project: &Project) -> Objects {
    let call = ["render", "capi", "--reveal", "--json"];
    Objects(project.kbuild(&call).ok().json())
}

fn template_name(objects: &Objects) -> Value {
    objects.of_kind("KubeadmConfigTemplate").next().unwrap()["metadata"]["name"].clone()
}

#[test]
#[ignore = "needs tests/run"]
fn cloud_init_leaves_each_byte_as_the_spec_has_it() {
    let large = "a long file\n".repeat(9000).into_bytes();
    let contents = [&AWKWARD[..], &CONTENTS[..], &[&large[..]]].concat();
    let files =
        (0..contents.len()).map(|n| format!("files.'/etc/found/{n}'.source = 'wanted/{n}'\n"));
    let secret = "files.'/etc/found/secret'.secret = 'token'\n";
    let project = on_a_stock_image(&(String::from_iter(files) + secret + SET_UP));
    for (index, bytes) in contents.iter().enumerate() {
        project.write(&format!("wanted/{index}"), bytes);
    }
    project.write("wanted/secret", b" {{ hush }}\xff");
    let set = ["secret", "set", "token", "--from-file", "wanted/secret"];
    project.kbuild(&set).ok();

    let objects = render(&project);
    let inline = items(&objects.worker()["files"]).filter_map(|it| it["content"].as_str());
    assert!(
        inline
            .map(str::len)
            .all(|length| (1..=10240).contains(&length))
    );
    let user_data = objects.user_data(objects.worker(), "true", &[]);
    // Tinkerbell's provider replaces the first, and Docker's the second.
    assert!(!user_data.contains("PROVIDER_ID") && !user_data.contains("kubeadm join"));
    assert!(user_data.lines().all(|line| line.len() < 64 << 10));
    project.write("user-data", user_data);
    project.write("cloud-init", CLOUD_INIT);
    project.write("inspect", INSPECT);
    let script = r#"
        export SYSTEMD_OFFLINE=1
        chroot root python3 -c "$(<cloud-init)" <user-data >root/runcmd
        # Nothing runs here that could be stopped.
        sed -i 's/ mask --now / mask /' root/runcmd
        chroot root sh /runcmd >&2
        diff -r wanted root/etc/found
        [ -e root/run/bootstrap-success ] && [ "$(stat -c %a root/etc/found/secret)" = 600 ]
        chroot root sh <inspect
        # A step that fails keeps kubeadm from running.
        rm root/run/bootstrap-success
        chroot root sh /runcmd >&2 || ls root/run | grep -c success || true"#;
    let told = with_root(&project, EXAMPLE.disk(), script).ok().text();
    assert_eq!(told, format!("{IS_SET_UP}0\n"));
}

#[test]
fn a_file_in_the_secret_still_names_its_template() {
    let project = on_a_stock_image("files.'/etc/large'.source = 'large'\n");
    let name_with = |byte: u8| {
        project.write("large", vec![byte; 20_000]);
        let objects = render(&project);
        assert!(objects.worker().to_string().len() < 2000);
        let secret = objects.of_kind("Secret").next().unwrap();
        [template_name(&objects), secret["metadata"]["name"].clone()]
    };
    let (first, second) = (name_with(1), name_with(2));
    assert!(first[0] != second[0] && first[1] != second[1]);
    assert_eq!(name_with(1), first);
}

#[test]
fn a_config_that_user_data_cannot_hold_is_refused_with_a_remedy() {
    let many = (0..171).map(|n| format!("files.'/etc/{n}'.text = 'a'\n"));
    let large = "files.'/etc/large'.source = 'large'\n".to_owned();
    for (config, cause) in [(many.collect(), "171 files"), (large, "600000 bytes")] {
        let project = on_a_stock_image(&config);
        fs::write(project.path("large"), vec![0; 600_000]).unwrap();
        let ran = project.kbuild(&["render", "capi"]).exits(1);
        ran.says(&["pool workers", cause, "`[pull]`"]);
    }
}

#[test]
fn a_pool_that_pulls_gets_a_new_template_for_a_new_store_but_not_for_new_config() {
    let name = |store: &str, config: &str| {
        let spec = format!(
            "{SPEC}pull.url = '{store}'\nimages.node.recipes = ['kubeadm']
            providers.oci = {{ repository = 'registry.test/node', format = 'oci' }}
            [pools.workers]\nrole = 'worker'\ncount = 1\nimage = 'node'\ndocker = {{}}\n{config}"
        );
        let cluster = super::parse(&spec);
        let inputs = kbuild::render::objects::Inputs::of_spec(&cluster).unwrap();
        let bodies = inputs.objects().unwrap().into_iter().map(|it| it.body);
        template_name(&Objects(
            serde_json::json!({ "items": Vec::from_iter(bodies) }),
        ))
    };
    assert_eq!(name("s3://one", ""), name("s3://one", SET_UP));
    assert_ne!(name("s3://one", ""), name("s3://two", ""));
}

#[test]
fn a_trial_says_why_it_cannot_start_a_pool() {
    let ran = on_a_stock_image("").kbuild(&["try", "up"]).exits(1);
    ran.says(&["runs no controller", "pools workers", "kbuild image"]);
}
