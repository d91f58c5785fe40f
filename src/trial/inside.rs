//! Going into a trial: a user's command with all that it should see there, and ssh to the hosts.

use std::ffi::OsStr;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail};
use kbuild_store::{Digest, atomic};

use super::machines::is_native;
use super::{Driver, Layout, Machine, Trial, process};

/// Enough for several emulated machines that boot at once.
const BOOT_PATIENCE: Duration = Duration::from_secs(900);
const NAMESPACE_PATIENCE: Duration = Duration::from_secs(240);

/// Names resolve from the trial's list alone; this machine's daemons would give the real addresses.
const ENTER: &str = r#"set -e
for file in hosts nsswitch.conf; do
  [ ! -e /etc/$file ] || mount --no-mtab --bind "$KBUILD_TRIAL/etc/$file" /etc/$file
done
[ ! -d /run/nscd ] || mount --no-mtab -t tmpfs tmpfs /run/nscd
exec "$@""#;

impl Trial {
    /// `program` as `kbuild try run` runs it. Each wrapper replaces itself with the next.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = self.on_network("unshare")?;
        let kbuild = env::current_exe()?;
        // A folder for each kbuild, as several may be in use at once.
        let own = Digest::of(kbuild.as_os_str().as_encoded_bytes()).short();
        let (tools, own) = (self.dir.join("bin"), self.dir.join("bin").join(own));
        fs_err::create_dir_all(&own)?;
        if let Err(error) = symlink(&kbuild, own.join("kbuild"))
            && error.kind() != std::io::ErrorKind::AlreadyExists
        {
            return Err(error).context("cannot put kbuild on the trial's PATH");
        }
        let path = crate::tool::user_path();
        let path = env::join_paths([own, tools].into_iter().chain(env::split_paths(&path)))?;
        command
            .args(["--mount", "--propagation", "slave"])
            .args(["sh", "-c", ENTER, "kbuild try run"])
            .arg(program)
            .env("PATH", path)
            .env("KBUILD_TRIAL", &self.dir)
            .env("KBUILD_FILE", &self.spec)
            .env("KUBECONFIG", self.kubeconfig())
            .env_remove("SSH_AUTH_SOCK");
        Ok(command)
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.join("kubeconfig")
    }

    /// Whether it is a day old, or older than the spec or a certificate.
    pub fn is_kubeconfig_stale(&self) -> bool {
        let changed = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
        let yesterday = SystemTime::now().checked_sub(Duration::from_secs(86_400));
        let certificates = self.dir.join(crate::secrets::FOLDER).join("cert");
        let due = yesterday
            .max(changed(&self.spec))
            .max(changed(&certificates));
        changed(&self.kubeconfig()) < due
    }

    pub(super) fn write_names(&self, layout: &Layout) -> Result<()> {
        let mut hosts = "127.0.0.1 localhost\n::1 localhost\n".to_owned();
        for (name, ip) in layout.names.iter().chain(&layout.hosts) {
            hosts += &format!("{ip} {name}\n");
        }
        let switch = fs::read_to_string("/etc/nsswitch.conf").unwrap_or_default();
        let others = switch.lines().filter(|line| !line.starts_with("hosts:"));
        let switch = Vec::from_iter(others.chain(["hosts: files\n"])).join("\n");
        let dir = self.dir.join("etc");
        fs_err::create_dir_all(&dir)?;
        atomic::write(&dir.join("hosts"), hosts.as_bytes(), 0o644)?;
        Ok(atomic::write(
            &dir.join("nsswitch.conf"),
            switch.as_bytes(),
            0o644,
        )?)
    }

    /// The public half of the trial's ssh key, which is made on first use.
    pub(super) fn public_key(&self) -> Result<String> {
        let (private, public) = (self.dir.join("id"), self.dir.join("id.pub"));
        if !fs::read(&public).is_ok_and(|key| key.ends_with(b"\n")) {
            // ssh-keygen asks before it replaces what an interrupted run left.
            let _ = fs::remove_file(&private);
            let options = ["-q", "-t", "ed25519", "-N", "", "-C", "kbuild-trial", "-f"];
            process::run(Command::new("ssh-keygen").args(options).arg(&private))?;
        }
        Ok(fs_err::read_to_string(public)?.trim().to_owned())
    }

    /// Nothing but the host can be at its address here, so its key goes unchecked.
    fn ssh(&self, machine: &Machine, script: &str) -> Result<Command> {
        let options = "-F none -i id -oIdentitiesOnly=yes -oIdentityAgent=none -oBatchMode=yes \
                       -oConnectTimeout=10 -oServerAliveInterval=10 -oLogLevel=ERROR \
                       -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null \
                       -oGlobalKnownHostsFile=/dev/null";
        let mut command = self.on_network("ssh")?;
        command
            .current_dir(&self.dir)
            .stdin(Stdio::null())
            .args(options.split(' '))
            .args(["-l", &machine.user, "-p", &machine.port.to_string()])
            .args([&machine.address.to_string(), script]);
        Ok(command)
    }

    pub fn wait_for_ssh(&self, name: &str, machine: &Machine) -> Result<()> {
        let start = Instant::now();
        let patience = match machine.driver {
            Driver::Qemu => BOOT_PATIENCE,
            Driver::Namespace => NAMESPACE_PATIENCE,
        };
        while let Err(error) = process::run(&mut self.ssh(machine, "true")?) {
            if !self.is_running(name)? {
                let log = fs::read(self.log(name)).unwrap_or_default();
                let log = String::from_utf8_lossy(&log);
                let lines = Vec::from_iter(log.lines());
                let last = lines[lines.len().saturating_sub(5)..].join("\n  ");
                bail!("{name} stopped while it was booting:\n  {last}");
            }
            if start.elapsed() > patience {
                let seconds = patience.as_secs();
                bail!("{name} gave no login within {seconds} seconds: {error}");
            }
            thread::sleep(Duration::from_millis(300));
        }
        Ok(())
    }

    /// Copies kubectl from a running host's image, so that its version suits the cluster.
    pub fn fetch_kubectl(&self, name: &str, machine: &Machine) -> Result<()> {
        let tools = self.dir.join("bin");
        let source = tools.join("kubectl.image");
        let image = machine.image.to_string();
        if !is_native(machine.arch) || fs::read_to_string(&source).is_ok_and(|id| id == image) {
            return Ok(());
        }
        self.wait_for_ssh(name, machine)?;
        fs_err::create_dir_all(&tools)?;
        let staged = tempfile::NamedTempFile::new_in(&tools)?;
        let mut ssh = self.ssh(
            machine,
            r#"path=$(command -v kubectl) || exit 0; cat "$path""#,
        )?;
        process::run(ssh.stdout(staged.reopen()?)).context("cannot copy kubectl")?;
        // An open file cannot be run.
        drop(ssh);
        if staged.as_file().metadata()?.len() > 0 {
            fs_err::set_permissions(staged.path(), fs::Permissions::from_mode(0o755))?;
            staged.persist(tools.join("kubectl"))?;
        }
        Ok(atomic::write(&source, image.as_bytes(), 0o644)?)
    }
}
