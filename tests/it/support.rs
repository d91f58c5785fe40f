//! A scratch project, and running programs in it.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub const KBUILD: &str = env!("CARGO_BIN_EXE_kbuild");
pub const AGENT: &str = env!("CARGO_BIN_EXE_kbuild-agent");

/// Where `tests/run` put the local Debian mirror and the tools.
pub fn test_dir() -> PathBuf {
    std::env::var_os("KBUILD_TEST_DIR")
        .expect("this test needs tests/run")
        .into()
}

/// A folder for a spec, with a store, home and age identity of its own beside it.
pub struct Project {
    scratch: tempfile::TempDir,
    pub dir: PathBuf,
}

impl Project {
    pub fn empty() -> Self {
        let scratch = tempfile::Builder::new()
            .prefix("kbuild-test-")
            .tempdir()
            .unwrap();
        fs::set_permissions(&scratch, fs::Permissions::from_mode(0o755)).unwrap();
        let dir = scratch.path().join("project");
        fs::create_dir(&dir).unwrap();
        fs::create_dir(scratch.path().join("home")).unwrap();
        Self { scratch, dir }
    }

    pub fn new(spec: &str) -> Self {
        let project = Self::empty();
        project.write("kbuild.toml", spec);
        project
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// A path outside the spec's folder. `store`, `home` and `key.txt` are kbuild's.
    pub fn outside(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// A copy of kbuild with its agent, for a user namespace: its root cannot enter another's home.
    pub fn installed_kbuild(&self) -> PathBuf {
        let dir = self.outside("installed");
        if fs::create_dir(&dir).is_ok() {
            fs::copy(KBUILD, dir.join("kbuild")).unwrap();
            fs::copy(AGENT, dir.join("kbuild-agent")).unwrap();
        }
        dir.join("kbuild")
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Replaces text in the spec, which must be there.
    #[track_caller]
    pub fn edit(&self, old: &str, new: &str) {
        self.write("kbuild.toml", edited(&self.read("kbuild.toml"), old, new));
    }

    /// `program` in the spec's folder, with an environment that leads kbuild to no real mirror,
    /// store or key.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mirrors = std::env::var_os("KBUILD_TEST_DIR")
            .map_or_else(|| self.outside("no-mirror"), PathBuf::from);
        let mut command = Command::new(program);
        command
            .current_dir(&self.dir)
            .stdin(Stdio::null())
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("HOME", self.outside("home"))
            // With no credentials to find, nothing is sent to the real AWS.
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("KBUILD_STORE", self.outside("store"))
            .env("KBUILD_KEY_FILE", self.outside("key.txt"))
            .env(
                "KBUILD_DEBIAN_MIRROR",
                file_url(&mirrors.join("mirror/debian")),
            )
            .env(
                "KBUILD_DEBIAN_SNAPSHOT",
                file_url(&self.outside("no-snapshot")),
            )
            .env(
                "MAMBA_MIRRORED_CHANNELS",
                format!(
                    "{{conda-forge: [{:?}]}}",
                    file_url(&mirrors.join("conda/conda-forge"))
                ),
            )
            .envs(
                [
                    "KBUILD_KUBERNETES_MIRROR",
                    "KBUILD_COREDNS_MIRROR",
                    "KBUILD_CRICTL_MIRROR",
                    "KBUILD_ETCD_MIRROR",
                ]
                .map(|variable| (variable, file_url(&self.outside("no-releases")))),
            );
        command
    }

    pub fn kbuild(&self, args: &[&str]) -> Ran {
        run(self.command(KBUILD).args(args))
    }
}

pub fn file_url(path: &Path) -> String {
    format!("file://{}", path.display())
}

/// A program that has ended.
pub struct Ran {
    command: String,
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

pub fn run(command: &mut Command) -> Ran {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let name = format!("{:?}", words.collect::<Vec<_>>());
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{name}: {error}"));
    Ran {
        command: name,
        code: output.status.code(),
        stdout: output.stdout,
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        let (command, text, stderr) = (&self.command, self.text(), &self.stderr);
        assert_eq!(self.code, Some(code), "{command}\n{text}\n{stderr}");
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    /// Asserts that standard error holds each of `parts`.
    #[track_caller]
    pub fn says(self, parts: &[&str]) -> Self {
        assert_holds(&self.stderr, parts);
        self
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.stdout).unwrap()
    }
}

/// A strict bash in the spec's folder.
pub fn shell(project: &Project, script: &str) -> Ran {
    run(project
        .command("bash")
        .args(["-euo", "pipefail", "-c", script]))
}

/// Commits all in `top`, a path from the spec's folder, which becomes a repository if it is none.
pub fn commit(project: &Project, top: &str) {
    let script = "cd \"$0\" && git init -q && git add -A && \
                  git -c user.name=a -c user.email=a@example.org commit -qm a --allow-empty";
    run(project.command("sh").args(["-c", script, top])).ok();
}

/// `text` with the first `old` replaced, which must be there.
#[track_caller]
pub fn edited(text: &str, old: &str, new: &str) -> String {
    assert!(text.contains(old), "no {old:?}");
    text.replacen(old, new, 1)
}

#[track_caller]
pub fn assert_holds(text: &str, parts: &[&str]) {
    let missing = Vec::from_iter(parts.iter().filter(|part| !text.contains(**part)));
    assert!(missing.is_empty(), "no {missing:?} in:\n{text}");
}

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    eventually_within(Duration::from_secs(180), what, holds);
}

/// Asks less often as time passes, so that a short wait ends soon and a long one costs little.
#[track_caller]
pub fn eventually_within(patience: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < patience, "gave up waiting for {what}");
        let pause = start.elapsed() / 2;
        std::thread::sleep(pause.clamp(Duration::from_millis(20), Duration::from_millis(500)));
    }
}

/// A child that is killed when this is dropped.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
