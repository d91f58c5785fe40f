//! A run of kbuild that goes on while a test does something else.

use std::fs;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

pub struct Background {
    child: Child,
    stderr: NamedTempFile,
}

impl Background {
    pub fn start(command: &mut Command) -> Self {
        let stderr = NamedTempFile::new().unwrap();
        let command = command.stdout(Stdio::null());
        let child = command.stderr(stderr.reopen().unwrap()).spawn().unwrap();
        Self { child, stderr }
    }

    /// How its claim names it.
    pub fn name(&self) -> String {
        format!("(process {}, since ", self.child.id())
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn said(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    pub fn code(&mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }

    #[track_caller]
    pub fn ends(mut self, code: i32, words: &str) {
        let (found, said) = (self.code(), self.said());
        assert!(
            found == Some(code) && said.contains(words),
            "{found:?}: {said}"
        );
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
