//! A tiny signed Debian repository, made with Debian's own tools.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Project, Ran, file_url, run};

/// An OpenPGP key in a GnuPG home of its own.
pub struct Key {
    home: tempfile::TempDir,
    pub fingerprint: String,
}

impl Key {
    /// When every key is made, so that tests can sign in the past.
    pub const BORN: &str = "--faked-system-time=20200101T000000!";

    pub fn new() -> Self {
        Self::with("ed25519", "sign", "never")
    }

    /// Takes the words of `gpg --quick-generate-key`.
    pub fn with(algorithm: &str, usage: &str, lifetime: &str) -> Self {
        let mut key = Self {
            home: tempfile::tempdir().unwrap(),
            fingerprint: String::new(),
        };
        key.gpg(&[
            Self::BORN,
            "--quick-generate-key",
            "Test",
            algorithm,
            usage,
            lifetime,
        ]);
        let listing = key.gpg(&["--list-keys", "--with-colons"]).text();
        let line = listing.lines().find(|line| line.starts_with("fpr:"));
        key.fingerprint = line.unwrap().split(':').nth(9).unwrap().to_owned();
        key
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn gpg(&self, args: &[&str]) -> Ran {
        let mut gpg = Command::new("gpg");
        gpg.env("GNUPGHOME", self.home());
        gpg.args([
            "--batch",
            "--yes",
            "--pinentry-mode=loopback",
            "--passphrase=",
        ]);
        run(gpg.args(args)).ok()
    }

    pub fn public(&self) -> Vec<u8> {
        self.gpg(&["--export"]).stdout
    }

    /// Clear-signs `text`, with more options for gpg.
    pub fn sign(&self, text: &str, options: &[&str]) -> Vec<u8> {
        let path = self.home().join("text");
        fs::write(&path, text).unwrap();
        let clearsign = ["--output=-", "--clearsign", path.to_str().unwrap()];
        self.gpg(&[options, &clearsign].concat()).stdout
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        let mut gpgconf = Command::new("gpgconf");
        run(gpgconf
            .env("GNUPGHOME", self.home())
            .args(["--kill", "gpg-agent"]));
    }
}

/// Serves the suite `trixie` with the component `main`, and the flat suite `./`.
pub struct Repository {
    dir: tempfile::TempDir,
    pub key: Key,
}

impl Repository {
    pub const IN_RELEASE: &str = "dists/trixie/InRelease";
    pub const INDEX: &str = "dists/trixie/main/binary-amd64/Packages.xz";

    pub fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o755)).unwrap();
        for folder in ["pool", "dists/trixie/main/binary-amd64"] {
            fs::create_dir_all(dir.path().join(folder)).unwrap();
        }
        let key = Key::new();
        Self { dir, key }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn url(&self) -> String {
        file_url(self.dir.path())
    }

    pub fn deb(&self, name: &str, version: &str) -> PathBuf {
        self.path(&format!("pool/{name}_{version}_all.deb"))
    }

    /// Adds an empty package. `fields` are more lines of its control file.
    pub fn add(&self, name: &str, version: &str, fields: &[&str]) {
        self.add_with(name, version, fields, |_| {});
    }

    /// Adds a package of the files that `fill` puts in the given folder, which has `DEBIAN/`.
    pub fn add_with(&self, name: &str, version: &str, fields: &[&str], fill: impl FnOnce(&Path)) {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().join("root");
        fs::create_dir_all(root.join("DEBIAN")).unwrap();
        let mut control = fs::File::create(root.join("DEBIAN/control")).unwrap();
        writeln!(control, "Package: {name}\nVersion: {version}").unwrap();
        let usual = ["Architecture: all", "Maintainer: Test", "Description: test"];
        writeln!(control, "{}", [fields, &usual].concat().join("\n")).unwrap();
        fill(&root);
        let mut dpkg = Command::new("dpkg-deb");
        dpkg.args(["--root-owner-group", "--nocheck", "-Zgzip", "--build"]);
        run(dpkg.arg(root).arg(self.deb(name, version))).ok();
    }

    /// Indexes the pool as it now is, and signs the result.
    pub fn publish(&self) {
        let script = "apt-ftparchive packages pool >Packages && xz -0 <Packages >$0
                      rm -f InRelease dists/trixie/InRelease";
        self.shell(script, Self::INDEX);
        let flat = self.shell("apt-ftparchive release $0", ".");
        for (path, text) in [("InRelease", flat), (Self::IN_RELEASE, self.release())] {
            fs::write(self.path(path), self.key.sign(&text, &[])).unwrap();
        }
    }

    /// The text that `IN_RELEASE` signs.
    pub fn release(&self) -> String {
        let script = "apt-ftparchive -o APT::FTPArchive::Release::Codename=trixie release $0";
        self.shell(script, "dists/trixie")
    }

    /// Adds `[repositories.own]` to a project's spec, and the key beside it.
    pub fn declare_in(&self, project: &Project) {
        project.write("own.asc", self.key.gpg(&["--export", "--armor"]).stdout);
        let (spec, url) = (project.read("kbuild.toml"), self.url());
        let table = format!("url = \"{url}\"\nsuite = \"trixie\"\nkey = \"own.asc\"\n");
        project.write(
            "kbuild.toml",
            format!("{spec}\n[repositories.own]\n{table}"),
        );
    }

    fn shell(&self, script: &str, argument: &str) -> String {
        let mut shell = Command::new("sh");
        shell.current_dir(&self.dir).args(["-ec", script, argument]);
        run(&mut shell).ok().text()
    }
}
