//! The trial's network namespace: a router with a bridge for each subnet.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fmt::Write;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use kbuild_cache::bucket::{self, Location, Options};

use super::layout::{self, Layout};
use super::process::{self, Process};
use super::{Trial, balancer, dns, is_root, load, save, store};

const HOLDER: &str = "network.pid";
const SERVICES: &str = "services.pid";
const LAYOUT: &str = "network.json";
const LOG: &str = "network.log";
/// Written once the services listen.
const READY: &str = "services.ready";

const ROUTER: &str = "set -e
cd /proc/sys/net
echo 1 >ipv4/ip_forward
for name in all default; do
  echo 0 >ipv4/conf/$name/arp_ignore
  [ ! -d ipv6 ] || { echo 1 >ipv6/conf/$name/forwarding; echo 0 >ipv6/conf/$name/accept_dad; }
done
ip link set lo up
ip address flush scope global
bridge() { ip link show $1 >/dev/null 2>&1 || ip link add $1 address $2 up type bridge mcast_snooping 0; }
";

impl Trial {
    pub fn is_up(&self) -> Result<bool> {
        Ok(Process::find(&self.dir.join(HOLDER))?.is_some())
    }

    /// `program` on the trial's network.
    pub(super) fn on_network(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let holder = Process::find(&self.dir.join(HOLDER))?;
        let holder = holder.context("the trial is not running; start it with `kbuild try up`")?;
        let users = |pid: &str| fs_err::metadata(format!("/proc/{pid}/ns/user")).map(|ns| ns.ino());
        let pid = holder.pid.to_string();
        let mut command = Command::new("nsenter");
        command.args(["--target", &pid, "--net"]);
        if users(&pid)? != users("self")? {
            command.args(["--user", "--preserve-credentials"]);
        }
        command.arg("--").arg(program);
        Ok(command)
    }

    /// Makes the network, or changes it to `layout`.
    pub(super) fn start_network(&self, layout: &Layout) -> Result<()> {
        let path = |name| self.dir.join(name);
        let is_new = !self.is_up()?;
        if is_new {
            // Whatever still runs is on a network that nothing can enter.
            self.stop_all()?;
            self.hold_namespace()?;
        }
        let is_served = Process::find(&path(SERVICES))?.is_some();
        if is_served && load(&path(LAYOUT))?.as_ref() == Some(layout) {
            return Ok(());
        }
        Process::end(&path(SERVICES))?;
        process::run(self.on_network("sh")?.args(["-c", &script(layout)?]))
            .context("cannot set up the trial's network")?;
        save(&path(LAYOUT), layout)?;
        self.write_names(layout)?;

        fs_err::write(path(READY), "")?;
        let mut serve = self.on_network(std::env::current_exe()?)?;
        serve.args(["try", "serve-network"]);
        let services = Process::start(&serve, &self.dir, &path(SERVICES), &path(LOG))?;
        process::wait_for("the trial's name server", || {
            ensure!(services.is_running(), self.network_failure(""));
            Ok(fs_err::metadata(path(READY))?.len() > 0)
        })
    }

    fn hold_namespace(&self) -> Result<()> {
        let mut hold = in_new_namespace();
        hold.args(["sleep", "infinity"]);
        let [record, log] = [HOLDER, LOG].map(|name| self.dir.join(name));
        let holder = Process::start(&hold, &self.dir, &record, &log)?;
        let name = format!("/proc/{}/comm", holder.pid);
        process::wait_for("the trial's network namespace", || {
            let remedy = "; this takes root, or a system that lets users make namespaces";
            ensure!(holder.is_running(), self.network_failure(remedy));
            Ok(fs::read(&name).is_ok_and(|name| name == b"sleep\n"))
        })
    }

    fn network_failure(&self, remedy: &str) -> String {
        let log = fs::read_to_string(self.dir.join(LOG)).unwrap_or_default();
        let cause = log.lines().last().unwrap_or_default();
        format!("cannot start the trial's network: {cause}{remedy}")
    }

    pub(super) fn stop_network(&self) -> Result<()> {
        Process::end(&self.dir.join(SERVICES))?;
        Process::end(&self.dir.join(HOLDER))
    }

    /// Pulls a host's cables, if it has any.
    pub(super) fn unplug(&self, host: &str) {
        let machines = self.machines().unwrap_or_default();
        let hardware = machines.get(host).and_then(|it| it.empty.as_ref());
        for index in 0..hardware.map_or(1, |it| it.macs.len()) {
            if let Ok(mut ip) = self.on_network("ip") {
                let _ = process::run(ip.args(["link", "delete", &layout::nth_port(host, index)]));
            }
        }
    }

    /// Answers for names, the API endpoint and the store, for ever. Runs in the trial's folder.
    pub fn serve_network() -> Result<()> {
        let layout: Layout = load(Path::new(LAYOUT))?.context("this folder holds no trial")?;
        let cannot = |at: SocketAddr| format!("cannot listen on {at}");
        let mut sockets = Vec::new();
        for gateway in &layout.gateways {
            let at = (gateway.addr(), 53).into();
            sockets.push(UdpSocket::bind(at).with_context(|| cannot(at))?);
        }
        let balanced = layout.balancer.as_ref().map(|balancer| {
            let listener = TcpListener::bind(balancer.listen);
            let listener = listener.with_context(|| cannot(balancer.listen))?;
            anyhow::Ok((listener, &balancer.backends))
        });
        let balanced = balanced.transpose()?;
        let stored = layout.store.iter().find(|one| !one.is_own).map(|one| {
            let at = (one.address, store::PORT).into();
            TcpListener::bind(at).with_context(|| cannot(at))
        });
        let stored = stored.transpose()?;
        let folder = Location::Folder(store::FOLDER.into());
        let folder = bucket::open(&folder, &Options::from_environment())?;
        fs_err::write(READY, "ready")?;
        thread::scope(|scope| {
            if let Some(listener) = &stored {
                scope.spawn(|| store::serve(listener, &*folder));
            }
            for socket in &sockets {
                scope.spawn(|| dns::serve(socket, &layout.names));
            }
            if let Some((listener, backends)) = &balanced {
                balancer::serve(listener, backends);
            }
        });
        Ok(())
    }
}

/// Lacks only the program to run there.
pub(super) fn in_new_namespace() -> Command {
    let mut unshare = Command::new("unshare");
    unshare.args((!is_root()).then_some("--map-root-user"));
    unshare.arg("--net");
    unshare
}

/// Holds only addresses and hashes, so nothing needs quoting.
fn script(layout: &Layout) -> Result<String> {
    let mut script = ROUTER.to_owned();
    for gateway in &layout.gateways {
        let bridge = layout::bridge(*gateway);
        writeln!(script, "bridge {bridge} {}", layout::mac(&bridge))?;
        writeln!(script, "ip address add {gateway} dev {bridge}")?;
    }
    let balancer = layout.balancer.iter().map(|one| one.listen.ip());
    let served = balancer.chain(layout.store.iter().map(|one| one.address));
    for ip in BTreeSet::from_iter(served)
        .into_iter()
        .filter(|ip| !ip.is_loopback())
    {
        match layout.gateway(ip) {
            Ok(gateway) if gateway.addr() == ip => {}
            Ok(gateway) => writeln!(
                script,
                "ip address add {ip} dev {}",
                layout::bridge(gateway)
            )?,
            Err(_) => writeln!(script, "ip address replace {ip} dev lo")?,
        }
    }
    Ok(script)
}
