//! Someone with a home directory and an environment of their own.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use kbuild_cache::bucket::{self, Bucket, Location, Options};

pub struct User {
    home: tempfile::TempDir,
    environment: BTreeMap<String, String>,
    pub patience: Duration,
}

impl User {
    pub fn new() -> Self {
        let mut user = Self {
            home: tempfile::tempdir().unwrap(),
            environment: BTreeMap::new(),
            patience: Duration::from_secs(20),
        };
        user.set("HOME", &user.path(""));
        user.set("PATH", &user.path("bin"));
        user
    }

    pub fn path(&self, name: &str) -> String {
        self.home.path().join(name).display().to_string()
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.environment.insert(name.into(), value.into());
    }

    /// Gives the file's path.
    pub fn write(&self, name: &str, text: impl ToString) -> String {
        let path = self.path(name);
        std::fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        std::fs::write(&path, text.to_string()).unwrap();
        path
    }

    /// A child process writes it: were it open here while another test forks, it could not be run.
    pub fn install(&self, name: &str, script: &str) {
        let path = self.write(&format!("bin/{name}"), "");
        let source = self.write("script", format!("#!/bin/sh\n{script}\n"));
        self.run(&["cp", "--remove-destination", &source, &path]);
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o755)).unwrap();
    }

    pub fn run(&self, command: &[&str]) -> Vec<u8> {
        let mut program = Command::new(command[0]);
        program.args(&command[1..]).current_dir(&self.home);
        let output = program.stdin(Stdio::null()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    }

    pub fn options(&self) -> Options {
        Options {
            environment: self.environment.clone(),
            patience: self.patience,
            endpoint: None,
            region: None,
        }
    }

    pub fn open(&self, url: &str) -> Arc<dyn Bucket> {
        bucket::open(
            &Location::parse(url, Path::new("/")).unwrap(),
            &self.options(),
        )
        .unwrap()
    }

    /// Why a write fails. Every secret in these tests starts with `hush`.
    #[track_caller]
    pub fn is_told(&self, url: &str, words: &[&str]) {
        let error = format!("{:?}", self.open(url).put("a", vec![1]).unwrap_err());
        assert!(words.iter().all(|word| error.contains(word)), "{error}");
        assert!(!error.contains("hush"), "{error}");
    }
}
