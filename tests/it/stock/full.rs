//! Debian roots with no kbuild in them, beside a trial's control plane.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use kbuild::trial::cgroup;
use serde_json::json;

use crate::images::EXAMPLE;
use crate::support::{Project, Running, run, shell, test_dir};
use crate::trial::{Trial, eventually};

const SPEC: &str = include_str!("../../../examples/autoscaled/kbuild.toml");
const STOCK: &str = "bootstrap.mirrors = ['http://192.0.2.1:8080/none', 'http://192.0.2.1:8080']\n\
                     user_data = { cloud_init = ['own.yaml'], ignition = ['own.ign'] }\ncount";

struct Machine {
    name: &'static str,
    dir: PathBuf,
    power: Option<Running>,
}

impl Machine {
    /// A copy of `../stock`, switched off.
    fn new(project: &Project, name: &'static str, address: &str) -> Self {
        let folders = "{power,python,seed}";
        let copy = format!("mkdir -p ../{name}/{folders}; cp -a ../stock ../{name}/root");
        shell(project, &copy).ok();
        let machine = Self {
            name,
            dir: project.outside(name),
            power: None,
        };
        let network = format!(
            "[Match]\nName=eth0\n[Network]\nAddress={address}/24\nGateway=192.0.2.1\nDNS=192.0.2.1\n"
        );
        machine.write("root/etc/systemd/network/eth0.network", network);
        let identity = json!({ "instance-id": name, "local-hostname": name });
        machine.write("seed/meta-data", identity.to_string());
        machine
    }

    fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        fs::write(self.dir.join(path), content).unwrap();
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.dir.join(path)).unwrap_or_default()
    }

    /// As the trial boots its own, but with a writable root and so no initrd's part.
    fn boot(&mut self, trial: &Trial) {
        let boot = include_str!("../../../src/trial/namespace/boot.sh");
        self.write("boot.sh", boot.replace("/usr/lib/kbuild/mount-state", ":"));
        let mount = include_str!("../../../src/trial/namespace/mount.sh");
        self.write("mount.sh", mount);
        self.write("plug.sh", include_str!("plug.sh"));
        self.write("console.log", "");
        fs::rename(self.dir.join("root/var"), self.dir.join("var")).unwrap();
        fs::create_dir(self.dir.join("root/var")).unwrap();
        let mut command = trial.command(&["env", "-C", self.dir.to_str().unwrap()]);
        command.args(["bash", "plug.sh"]);
        command.args(cgroup::create(&self.dir).unwrap());
        command.envs([("HOST", self.name), ("ROOT_HASH", "0"), ("VOLUMES", "none")]);
        self.power = Some(Running::start(
            command.env("IMAGE", &self.dir).stdout(Stdio::null()),
        ));
    }

    fn wait_for(&mut self, trial: &Trial, kubectl_wait: &str) {
        let line = format!("kubectl wait --timeout=0 {kubectl_wait}");
        eventually(&line, || {
            let ended = self.power.as_mut().unwrap().0.try_wait().unwrap();
            let log = self.read("console.log");
            let is_failure = |line: &str| {
                line.contains("giving up after")
                    || line.contains("]: release ") && line.contains(" failed: ")
            };
            assert_eq!((ended, log.lines().find(|it| is_failure(it))), (None, None));
            trial.run(&Vec::from_iter(line.split(' '))).code == Some(0)
        });
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.read("console.log");
            let end = &log[log.floor_char_boundary(log.len().saturating_sub(8000))..];
            eprintln!("the log of {} ends with:\n{end}", self.name);
        }
        self.power = None;
        let _ = cgroup::remove(&self.dir);
    }
}

/// Ignition itself, which is given its config as a file.
fn ignite(project: &Project, machine: &Machine, config: &[u8]) {
    machine.write("config.ign", config);
    // Debian's build ends by labelling the files for SELinux, which this root does not have.
    let no_labels = "mkdir -p bin root/etc/selinux; ln -s /usr/bin/true bin/setfiles
                     echo SELINUXTYPE=none >root/etc/selinux/config";
    shell(project, &format!("cd ../{}; {no_labels}", machine.name)).ok();
    let path = format!("{}/bin:/usr/sbin:/usr/bin", machine.dir.display());
    let usr = test_dir().join("tools/usr");
    let libraries = usr.join("lib/x86_64-linux-gnu");
    for stage in ["fetch-offline", "files"] {
        let mut ignition = project.command(libraries.join("ld-linux-x86-64.so.2"));
        ignition.arg("--library-path").arg(&libraries);
        ignition.arg(usr.join("lib/dracut/modules.d/30ignition/ignition"));
        let options = "-platform file -log-to-stdout -config-cache cache -state-file state \
                       -neednet neednet -stage";
        ignition.args(options.split(' ')).arg(stage);
        ignition.arg("-root").arg(machine.dir.join("root"));
        ignition.current_dir(&machine.dir).env("PATH", &path);
        run(ignition.env("IGNITION_CONFIG_FILE", "config.ign")).ok();
    }
}

/// The programs in the store of pool workers, and when each was written.
fn programs(objects: &Path) -> Vec<(PathBuf, std::time::SystemTime)> {
    let all = fs::read_dir(objects).unwrap().flatten();
    let large = all.filter(|it| it.metadata().unwrap().len() > 1 << 20);
    let dated = large.map(|it| (it.path(), it.metadata().unwrap().modified().unwrap()));
    let mut dated = Vec::from_iter(dated);
    dated.sort();
    dated
}

/// Makes `../stock`, and in `../www` what it downloads.
fn prepare(project: &Project) {
    let (mirror, script) = (test_dir().join("mirror"), include_str!("root.sh"));
    let mut make = project.command("bash");
    make.args(["-c", script, "root.sh"]);
    run(make.args([&project.outside("stock"), &mirror])).ok();
    shell(project, "test -z \"$(find ../stock -name '*kbuild*')\"").ok();

    project.kbuild(&["fetch", "--agents", "../www"]).ok();
    let link = format!("ln -s {}/debian* ../www", mirror.display());
    shell(project, &link).ok();
}

fn serve(trial: &Trial) -> Running {
    let serve = "python3 -m http.server --bind 192.0.2.1 --directory ../www 8080";
    let mut serve = trial.command(&Vec::from_iter(serve.split(' ')));
    Running::start(serve.stderr(Stdio::null()).stdout(Stdio::null()))
}

#[test]
#[ignore = "needs tests/run"]
fn stock_roots_join_from_cloud_init_and_from_ignition_alone() {
    let project = EXAMPLE.warm_checkout();
    project.write("kbuild.toml", SPEC);
    project.edit("image = \"node\"\ncount", STOCK);
    project.edit("[ssh]", "[ssh]\nuser = 'ops'");
    let own = "#cloud-config\nusers: [{name: ann}]\nwrite_files: [{path: /etc/own, content: mine}]";
    project.write("own.yaml", own);
    let own = json!({
        "ignition": {"version": "3.0.0"},
        "passwd": {"users": [{"name": "ann"}]},
        "storage": {"files": [{"path": "/etc/own", "contents": {"source": "data:,mine"}}]},
    });
    project.write("own.ign", own.to_string());
    prepare(&project);
    let trial = Trial::new(project);
    let project = &trial.project;
    trial.up(&[]).ok().says(&["no stock image"]);
    let kbuild = |line: &str| trial.run(&Vec::from_iter(format!("kbuild {line}").split(' ')));
    let _server = serve(&trial);

    let mut cloud = Machine::new(project, "cloud", "192.0.2.201");
    let user_data = kbuild("show --reveal cloud-init/workers").ok().stdout;
    cloud.write("seed/user-data", &user_data);
    cloud.boot(&trial);
    let mut ignited = Machine::new(project, "ignited", "192.0.2.202");
    ignited.write("root/etc/cloud/cloud-init.disabled", "");
    let config = kbuild("show --reveal ignition/workers").ok().stdout;
    ignite(project, &ignited, &config);
    ignited.boot(&trial);

    let mut machines = [cloud, ignited];
    for machine in &mut machines {
        let name = machine.name;
        machine.wait_for(&trial, &format!("--for=condition=Ready node/{name}"));
        assert_eq!(machine.read("root/etc/own"), "mine");
        let users = machine.read("root/etc/passwd");
        assert!(users.contains("\nann:") && users.contains("\nops:"));
        let place = json!({ "spec": { "nodeName": name } });
        let pod =
            format!("kubectl run {name} --image=localhost/kbuild/pause:1 --overrides={place}");
        trial.run(&Vec::from_iter(pod.split(' '))).ok();
        machine.wait_for(&trial, &format!("--for=condition=Ready pod/{name}"));
    }
    kbuild("wait").ok();
    let result = machines[0].read("var/lib/cloud/data/result.json");
    assert!(result.contains("NoCloud"), "{result}");
    assert!(!result.contains("scripts"), "{result}");

    let store = trial.dir().join("pull-store");
    let objects = store.join("clusters/autoscaled/pools/workers/objects");
    let before = programs(&objects);
    assert_eq!(before.len(), 3);
    project.edit("hello", "goodbye");
    kbuild("reapply --yes").ok();
    for machine in &machines {
        assert_eq!(machine.read("root/etc/motd"), "goodbye\n");
    }
    assert_eq!(programs(&objects), before);
    kbuild("plan --exit-code").ok();
    let again = kbuild("show --reveal cloud-init/workers").ok();
    assert_eq!(again.stdout, user_data);

    fs::remove_file(&before[0].0).unwrap();
    kbuild("plan --exit-code").exits(3);
    kbuild("reapply --yes").ok();
    assert!(before[0].0.exists());

    let lock = project.read("kbuild.lock");
    let next = lock.replace("version = \"1.34.", "version = \"1.35.");
    project.write("kbuild.lock", next);
    project.edit("\"1.34\"", "\"1.35\"");
    project.edit("goodbye", "farewell");
    let plan = kbuild("plan --json").ok();
    assert!(plan.text().contains("newer than the control plane"));
    (kbuild("reapply --yes").exits(1)).says(&["newer than the control plane"]);
}

#[test]
#[ignore = "needs tests/run"]
fn a_stock_root_takes_a_seat_and_serves_a_worker() {
    let cloud = "
        [cloud]
        platform = 'aws'
        region = 'eu-west-1'
        subnets.a = { type = 'public', zone = 'eu-west-1a', cidr = '192.0.2.128/25' }
        aws.instance_type = 't3.medium'
        [pools.workers]
        role = 'worker'
        image = 'node'
        count = { min = 0, max = 1 }
        aws = {}
        # A trial starts only with a machine of its own.
        [pools.other]
        role = 'plain'
        image = 'node'
        hosts.other = '192.0.2.9'
        [pools.control]
        role = 'control-plane'
        count = 1
        bootstrap.mirrors = ['http://192.0.2.1:8080']
        aws.fixed_addresses = ['192.0.2.201']";
    let project = EXAMPLE.warm_checkout();
    let (common, _) = SPEC.split_once("[pools.").unwrap();
    project.write("kbuild.toml", common.to_owned() + cloud);
    project.edit("endpoint = ", "# ");
    let debs = test_dir().join("mirror/debian/pool/main/e/etcd");
    let release = format!(
        "mkdir -p ../no-releases/v3.5.26; cd ../no-releases/v3.5.26; name=etcd-v3.5.26-linux-amd64
         for deb in {}/*_amd64.deb; do dpkg-deb -x $deb .; done
         mv usr/bin $name; tar -czf $name.tar.gz $name; sha256sum $name.tar.gz >SHA256SUMS",
        debs.display()
    );
    shell(&project, &release).ok();
    prepare(&project);
    let trial = Trial::new(project);
    trial.up(&["--no-apply"]).ok();
    let kbuild = |line: &str| trial.run(&Vec::from_iter(format!("kbuild {line}").split(' ')));
    kbuild("reapply --yes").ok();
    let _server = serve(&trial);

    let mut seat = Machine::new(&trial.project, "stock-seat", "192.0.2.201");
    let user_data = kbuild("show --reveal cloud-init/control").ok().stdout;
    seat.write("seed/user-data", &user_data);
    seat.boot(&trial);
    kbuild("wait --timeout=6m").ok();
    trial.kbuild(&["add", "workers"]).ok();
    seat.wait_for(&trial, "--for=condition=Ready node/workers-1");
    assert!(seat.dir.join("var/lib/etcd/member/wal").exists());
}
