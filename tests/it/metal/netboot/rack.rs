//! Network namespaces for a server and its machines, and a `serve` to watch.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::background::Background;
use crate::support::{Ran, run};
use crate::trial::Trial;

/// A namespace with no uplink, which ends when this is dropped.
pub struct Net(Child);

impl Net {
    pub fn new() -> Self {
        let holder = Command::new("unshare")
            .args(["--net", "sleep", "infinity"])
            .spawn();
        let net = Self(holder.unwrap());
        while fs::read(format!("/proc/{}/comm", net.pid())).unwrap() != b"sleep\n" {
            thread::sleep(Duration::from_millis(2));
        }
        net
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// The sockets and programs that `work` starts are in the namespace.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let space = File::open(format!("/proc/{}/ns/net", self.pid())).unwrap();
        thread::scope(|scope| {
            let inside = scope.spawn(|| {
                move_into_link_name_space(space.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
                work()
            });
            inside.join().unwrap()
        })
    }

    pub fn shell(&self, script: &str) -> Ran {
        self.within(|| run(Command::new("sh").args(["-ec", script])))
    }

    /// Makes the cable `port`, from `bridge` to this namespace's `eth0`, when run beside the bridge.
    pub fn cable(&self, port: &str, bridge: &str, mac: u8) -> String {
        let (pid, mac) = (self.pid(), format!("52:54:00:00:00:{mac:02x}"));
        format!(
            "ip link add {port} master {bridge} up type veth peer name eth0 address {mac} netns {pid}"
        )
    }

    pub fn take(&self, address: &str) {
        let script = format!(
            "ip link set eth0 up; ip address add {address}/24 dev eth0; ip route add default dev eth0"
        );
        self.shell(&script).ok();
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The words that make `sh` run a command with all its output on standard error.
pub const ALL_TO_STDERR: [&str; 3] = ["-c", r#"exec "$@" >&2"#, "sh"];

pub fn serve(trial: &Trial, interface: &str, args: &[&str]) -> Background {
    let mut command = trial.command(&["sh"]);
    command
        .args(ALL_TO_STDERR)
        .args(["kbuild", "serve", "--interface", interface]);
    let serve = Background::start(command.args(args));
    hear(&serve, "Listening on");
    serve
}

#[track_caller]
pub fn hear(serve: &Background, words: &str) {
    let start = Instant::now();
    loop {
        let said = serve.said();
        if said.contains(words) {
            return;
        }
        // Indented lines quote another program.
        let mut own = said.lines().filter(|line| !line.starts_with(' '));
        let has_ended = own.any(|line| line.contains("error: ") || line.contains(" done"));
        assert!(
            !has_ended && start.elapsed() < Duration::from_secs(1500),
            "no {words:?} in:\n{said}"
        );
        thread::sleep(Duration::from_millis(20));
    }
}
