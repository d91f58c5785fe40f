//! Hosts to test against: each a real `sshd` on a loopback address, in a mount namespace of its
//! own, confined to an overlay of this machine's root. Needs root and `tests/setup/isolated`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::support::{Ran, eventually, run, test_dir};

pub const PORT: u16 = 2222;
/// May use sudo without a password.
pub const ADMIN: &str = "kbuild-admin";
/// Must give sudo a password.
pub const GUEST: &str = "kbuild-guest";

/// Builds the root at `$1/root`, then holds the namespace open until its input ends.
const SET_UP: &str = r#"
set -eu
cd "$1"
mount -t tmpfs none .
cd "$1"
mkdir upper work root
mount -t overlay none -o lowerdir=/,upperdir=upper,workdir=work root
cd root
mount --rbind /dev dev
mount -t proc none proc
for empty in root home run tmp var/cache etc/ssh etc/sudoers.d; do
  mount -t tmpfs -o mode=755 none "$empty"
done
mkdir run/sshd
rm -rf usr/bin/kbuild-agent var/lib/kbuild etc/kbuild
: >etc/bash.bashrc
echo "127.0.0.1 localhost $(uname -n)" >etc/hosts
printf '%s\n' "$2" >etc/ssh/authorized_keys
sed -i 's/^root:[^:]*:/root:*:/' etc/shadow
id=4100
for user in "$3" "$4"; do
  id=$((id + 1))
  echo "$user:x:$id:$id::/home/$user:/bin/sh" >>etc/passwd
  echo "$user:*:20000::::::" >>etc/shadow
  echo "$user:x:$id:" >>etc/group
  install -d -o "$id" "home/$user"
done
printf '%s\n' "$3 ALL=(ALL) NOPASSWD:ALL" "$4 ALL=(ALL) ALL" >etc/sudoers.d/test
ssh-keygen -q -t ed25519 -N '' -f etc/ssh/host_key
echo 'Authorised use only' >etc/ssh/banner
cat >etc/ssh/sshd_config <<END
ListenAddress $5
HostKey /etc/ssh/host_key
AuthorizedKeysFile /etc/ssh/authorized_keys
Banner /etc/ssh/banner
KexAlgorithms curve25519-sha256
UsePAM no
END
chroot . /usr/sbin/sshd -D -E /run/sshd.log &
echo ready
read -r _ || kill $!
wait
"#;

pub struct Sshd {
    pub address: Ipv4Addr,
    holder: Child,
    scratch: tempfile::TempDir,
}

/// Makes a key pair, and gives its public half.
pub fn keygen(path: &Path) -> String {
    let args = ["-q", "-t", "ed25519", "-N", "", "-f"];
    run(Command::new("ssh-keygen").args(args).arg(path)).ok();
    fs::read_to_string(format!("{}.pub", path.display())).unwrap()
}

/// A loopback address that no other test has.
pub fn unused_address() -> Ipv4Addr {
    static NEXT: AtomicU32 = AtomicU32::new(u32::from_be_bytes([127, 77, 0, 1]));
    NEXT.fetch_add(1, Ordering::Relaxed).into()
}

impl Sshd {
    /// A host with no agent, where root, [`ADMIN`] and [`GUEST`] accept `public_key`.
    pub fn start(public_key: &str) -> Self {
        Self::start_at(unused_address(), public_key)
    }

    pub fn start_at(address: Ipv4Addr, public_key: &str) -> Self {
        assert!(test_dir().is_dir());
        let scratch = tempfile::tempdir().unwrap();
        let mut holder = Command::new("unshare")
            .args(["--mount", "sh", "-c", SET_UP, "sshd"])
            .arg(scratch.path())
            .args([public_key, ADMIN, GUEST, &format!("{address}:{PORT}")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let said = BufReader::new(holder.stdout.take().unwrap()).lines().next();
        assert_eq!(said.unwrap().unwrap(), "ready");
        let host = Self {
            address,
            holder,
            scratch,
        };
        let listens = (0..1500).any(|_| {
            std::thread::sleep(Duration::from_millis(20));
            TcpStream::connect((address, PORT)).is_ok()
        });
        assert!(listens, "{}", host.read("/run/sshd.log"));
        host
    }

    /// Where this process sees the host's `path`.
    pub fn path(&self, path: &str) -> PathBuf {
        let (id, scratch) = (self.holder.id(), self.scratch.path().display());
        format!("/proc/{id}/root{scratch}/root{path}").into()
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    /// Runs a script as the host's root.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Ran {
        let mut command = Command::new("nsenter");
        command.args(["--mount", "--target", &self.holder.id().to_string()]);
        command.arg("chroot").arg(self.scratch.path().join("root"));
        run(command.args(["sh", "-euc", script])).ok()
    }

    pub fn logins(&self) -> usize {
        self.read("/run/sshd.log").matches("Accepted ").count()
    }

    /// Every path that differs from this machine's root, with its inode and time of change.
    pub fn written(&self) -> String {
        let mut find = Command::new("find");
        find.arg(self.path("/../upper"));
        run(find.args(["-printf", "%P %i %C@\n"])).ok().text()
    }

    /// The IDs of the children of this host's own sshd, one for each connection.
    pub fn sessions(&self) -> String {
        let sshd = self.read("/run/sshd.pid");
        let children = format!("/proc/{0}/task/{0}/children", sshd.trim());
        fs::read_to_string(children).unwrap()
    }

    /// Ends every connection, as a reboot would.
    pub fn drop_sessions(&self) {
        self.sh(&format!("kill {}", self.sessions()));
    }

    /// As if the host had been reinstalled.
    pub fn change_host_key(&self) {
        self.sh("rm /etc/ssh/host_key*; ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/host_key");
        self.restart();
    }

    /// Has it read its key again.
    pub fn restart(&self) {
        let started = || {
            self.read("/run/sshd.log")
                .matches("Server listening")
                .count()
        };
        let before = started();
        self.sh("kill -HUP $(cat /run/sshd.pid)");
        eventually("sshd's restart", || started() > before);
    }
}

impl Drop for Sshd {
    fn drop(&mut self) {
        // Waiting closes its input first, which is its sign to stop sshd.
        let _ = self.holder.wait();
    }
}
