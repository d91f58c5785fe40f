//! `run_scripts` and `commands`.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use super::{EXAMPLE, first_image};
use crate::repository::Repository;
use crate::support::{KBUILD, Project, run, shell};

/// A plain image with these keys too, and the example's store.
pub fn plain(keys: &str) -> Project {
    let project = EXAMPLE.warm_checkout();
    let spec = format!("cluster.name = 'demo'\n[images.node]\n{keys}\n");
    project.write("kbuild.toml", spec);
    project
}

/// A built image's root, as erofs-utils reads it.
pub struct Root<'a> {
    project: &'a Project,
    pub image: Value,
    /// Where it is, as options for those tools.
    pub place: String,
}

impl<'a> Root<'a> {
    pub fn of(project: &'a Project, image: Value) -> Self {
        let disk = image["path"].as_str().unwrap();
        let table = run(project.command("sfdisk").args(["--json", disk])).ok();
        let start = table.json()["partitiontable"]["partitions"][1]["start"].as_u64();
        let place = format!("--offset={} {disk}", start.unwrap() * 512);
        Self {
            project,
            image,
            place,
        }
    }

    pub fn build(project: &'a Project) -> Self {
        Self::of(project, first_image(project.kbuild(&["images", "--json"])))
    }

    fn dump(&self, options: &str) -> String {
        shell(
            self.project,
            &format!("dump.erofs {options} {}", self.place),
        )
        .text()
    }

    pub fn text(&self, path: &str) -> String {
        assert!(self.has(path), "no {path}");
        self.dump(&format!("--cat --path={path}"))
    }

    pub fn has(&self, path: &str) -> bool {
        self.dump(&format!("--path={path}")).contains("Uid:")
    }

    /// Such as `0:0 0644`.
    pub fn access(&self, path: &str) -> String {
        let inode = self.dump(&format!("--path={path}"));
        let after = |label| {
            let mut words = inode.split_whitespace().skip_while(|word| *word != label);
            words.nth(1).unwrap().split('/').next().unwrap()
        };
        format!("{}:{} {}", after("Uid:"), after("Gid:"), after("Access:"))
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_command_reaches_neither_the_network_nor_the_hosts_files() {
    let (listener, host) = (TcpListener::bind("127.0.0.1:0"), tempfile::tempdir());
    let (listener, host) = (listener.unwrap(), host.unwrap());
    listener.set_nonblocking(true).unwrap();
    let (port, dir) = (listener.local_addr().unwrap().port(), host.path().display());
    fs::write(host.path().join("mine"), "the host's\n").unwrap();
    let probe = format!(
        r#"try() {{ if (eval "$2") >/dev/null 2>&1; then echo "$1"; fi; }}
        try connects ': >/dev/tcp/127.0.0.1/{port}'
        try reads 'cat {dir}/mine'
        try reads-through-proc 'cat /proc/$PPID/root{dir}/mine'
        try inherits-a-file 'cat <&7'
        try inherits-a-variable 'test "$OF_THE_HOST"'
        mkdir -p {dir} && touch {dir}/written && echo ran"#
    );
    let project = plain("files.'/probe'.source = 'probe'\ncommands = ['bash /probe >/found']");
    project.write("probe", probe);
    let from_the_host = |command: &str| {
        shell(
            &project,
            &format!("OF_THE_HOST=1 {command} 7<{dir}/mine; exit"),
        )
    };

    let image = first_image(from_the_host(&format!("{KBUILD} images --json")));
    assert_eq!(Root::of(&project, image).text("/found"), "ran\n");
    assert!(listener.accept().is_err());
    assert!(!host.path().join("written").exists());

    // Outside, every one of the probes succeeds.
    assert_eq!(from_the_host("bash probe").ok().text().lines().count(), 6);
    assert!(listener.accept().is_ok() && host.path().join("written").exists());
}

#[test]
fn an_image_of_another_architecture_is_refused_with_the_remedy() {
    let refusals = kbuild_images::Arch::ALL.map(kbuild_images::sandbox::check_arch);
    let refusals = Vec::from_iter(refusals.into_iter().filter_map(Result::err));
    assert_eq!(refusals.len(), 1);
    assert!(refusals[0].to_string().contains("kbuild cache push"));
}

mod full {
    use super::*;

    const PREINST: &str = r#"echo "preinst $DPKG_MAINTSCRIPT_PACKAGE $*" >>/etc/order"#;
    const POSTINST: &str = r#"
        echo "postinst $DPKG_MAINTSCRIPT_PACKAGE $*" >>/etc/order
        . /usr/share/debconf/confmodule
        db_get own/colour && echo "$RET" >/etc/colour
        adduser --system --group --home /var/lib/own own
        install -o own -g adm -m 2750 /usr/bin/true /usr/bin/own
        echo one >/etc/own.conf && chown own: /etc/own.conf && sed -i s/one/two/ /etc/own.conf
        date +%N | tee /var/log/own.log /var/cache/own /tmp/own >/etc/machine-id
        mkdir /etc/iscsi /etc/nvme && date +%N | tee /etc/nvme/hostnqn >/etc/iscsi/initiatorname.iscsi
        openssl genpkey -algorithm ed25519 -out /etc/own.key
        invoke-rc.d own start || true
        sleep 1000 >/dev/null 2>&1 3>&- &"#;

    /// `own` depends on `what-own-needs`, so it is configured second.
    fn with_scripts(keys: &str) -> (Repository, Project) {
        let repository = Repository::new();
        let add = |name, fields: &[&str], scripts: &[(&str, &str)]| {
            repository.add_with(name, "1", fields, |root| {
                for (name, text) in scripts {
                    let path = root.join("DEBIAN").join(name);
                    let start = if *name == "templates" {
                        ""
                    } else {
                        "#!/bin/sh -e\n"
                    };
                    fs::write(&path, format!("{start}{text}\n")).unwrap();
                    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
                }
            });
        };
        let template = "Template: own/colour\nType: string\nDefault: blue\nDescription: Colour";
        let scripts = [
            ("preinst", PREINST),
            ("postinst", POSTINST),
            ("templates", template),
        ];
        add("own", &["Depends: what-own-needs, adduser"], &scripts);
        let needed = [("postinst", "echo needed >>/etc/order")];
        add("what-own-needs", &[], &needed);
        repository.publish();
        let project = plain(&format!(
            "packages = ['own']\nrun_scripts = ['own', 'what-own-needs']\n{keys}"
        ));
        repository.declare_in(&project);
        (repository, project)
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn scripts_run_as_dpkg_runs_them_and_leave_the_same_image_for_any_user() {
        let (_repository, project) = with_scripts(
            "files.'/etc/of-own' = { text = 'a', owner = 'own:own' }\n\
             files.'/tmp/tool'.text = 'x'\n\
             commands = ['mv /tmp/tool /opt/tool && rm /etc/motd && chown -h 7:8 /etc/localtime', \
               'echo $(hostname) $(id -G) $(umask) $(stat -c \"%Y %U\" /etc/own.conf) >/etc/seen']",
        );
        let ran = project.kbuild(&["images", "--json"]).ok();
        assert!(!ran.stderr.contains("no recipe covers"), "{}", ran.stderr);
        let ran = ran.says(&["the private key /etc/own.key is left out"]);
        let root = Root::of(&project, first_image(ran));
        let order = "preinst own install\nneeded\npostinst own configure \n";
        assert!(root.text("/etc/order").starts_with(order));
        assert_eq!(root.text("/etc/colour"), "blue\n");
        assert_eq!(root.text("/etc/seen"), "localhost 0 0022 1 own\n");
        assert_eq!(root.text("/etc/own.conf"), "two\n");
        assert_eq!(root.text("/opt/tool"), "x");

        let passwd = root.text("/etc/passwd");
        let row = passwd.lines().find_map(|line| line.strip_prefix("own:x:"));
        let id: u32 = row.unwrap().split(':').next().unwrap().parse().unwrap();
        assert!((200..900).contains(&id), "{passwd}");
        assert!(root.text("/etc/group").contains(&format!("own:x:{id}:")));
        for (path, access) in [
            ("/usr/bin/own", format!("{id}:4 0750")),
            ("/etc/own.conf", format!("{id}:{id} 0644")),
            ("/etc/of-own", format!("{id}:{id} 0644")),
            ("/etc/shadow", "0:42 0640".to_owned()),
            ("/etc/localtime", "7:8 0777".to_owned()),
        ] {
            assert_eq!(root.access(path), access, "{path}");
        }
        for path in ["/var/log/own.log", "/etc/machine-id"] {
            assert_eq!(root.text(path), "", "{path}");
        }
        let initiator = root.text("/etc/iscsi/initiatorname.iscsi");
        assert_eq!(initiator, "GenerateName=yes\n");
        let gone = "/etc/own.key /var/cache/own /tmp/own /tmp/tool /etc/motd /etc/passwd- \
                    /etc/nvme/hostnqn /usr/sbin/policy-rc.d /var/lib/dpkg/info/own.list";
        for path in gone.split_whitespace() {
            assert!(!root.has(path), "{path}");
        }
        assert!(!root.text("/var/lib/dpkg/status").contains("ok unpacked"));

        fs::copy(KBUILD, project.outside("kbuild")).unwrap();
        let unprivileged = "mkdir ../other && chown nobody: ../other && umask 077 && \
            KBUILD_STORE=../other TZ=Pacific/Chatham setpriv --reuid nobody --regid nogroup \
            --groups 4,5 ../kbuild images --json --locked --ids-only";
        let other = first_image(shell(&project, unprivileged));
        assert_eq!(
            (&other["id"], &other["cached"]),
            (&root.image["id"], &false.into())
        );

        // A file is not among the scripts' inputs, and the kernel's arguments are not the commands'.
        for (old, new, runs) in [
            ("'a'", "'b'", 1),
            ("packages", "kernel_args = ['a']\npackages", 0),
        ] {
            project.edit(old, new);
            let told = project.kbuild(&["images", "--ids-only", "-v"]).ok().stderr;
            assert_eq!(told.matches("running sandbox").count(), runs, "{told}");
        }
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn debians_own_scripts_give_what_their_stand_ins_do() {
        let keys = "packages = ['nfs-common']\n";
        let scriptless = plain(keys);
        let scripted = plain(&format!(
            "{keys}run_scripts = ['nfs-common', 'openssh-server', 'rpcbind', 'sudo']"
        ));
        let (scriptless, scripted) = (Root::build(&scriptless), Root::build(&scripted));
        for path in [
            "/etc/idmapd.conf",
            "/etc/ssh/sshd_config",
            "/etc/sudoers",
            "/etc/systemd/system/multi-user.target.wants/rpcbind.service",
            "/var/lib/nfs/sm",
        ] {
            assert_eq!(scripted.access(path), scriptless.access(path), "{path}");
        }
        assert!(scripted.has("/var/lib/ucf/hashfile") && !scriptless.has("/var/lib/ucf/hashfile"));
        assert!(!scripted.has("/etc/ssh/ssh_host_ed25519_key.pub"));
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn failures_say_what_failed_and_what_is_missing() {
        let project = plain("commands = ['true', 'echo some; echo words >&2; exit 3']");
        let failed = project.kbuild(&["images", "--ids-only"]).exits(1);
        failed.says(&["`echo some; echo", "exit status: 3", "| some\n  | words"]);

        // This limit is that of the test's own user namespace.
        let script = "echo 0 >/proc/sys/user/max_user_namespaces && exec $0 images --ids-only";
        let mut limited = project.command("unshare");
        limited.args(["--map-root-user", "sh", "-c", script]);
        let limited = run(limited.arg(project.installed_kbuild()));
        (limited.exits(1)).says(&["cannot make a user namespace", "user.max_user_namespaces"]);

        project.edit("commands", "run_scripts = ['hello']\ncommands");
        let failed = project.kbuild(&["images", "--ids-only"]).exits(1);
        failed.says(&["names hello", "images.node.packages"]);
    }
}
