//! Who applies a config, and from which commit.

use std::path::Path;
use std::process::{Command, Stdio};

use kbuild_agent::Origin;

/// Without git, or outside a repository, there is no commit.
pub fn of_checkout(dir: &Path) -> Origin {
    let git = |args: &[&str]| {
        let mut git = Command::new("git");
        git.current_dir(dir).arg("--no-optional-locks").args(args);
        let output = git.stdin(Stdio::null()).output().ok()?;
        let text = String::from_utf8_lossy(&output.stdout);
        output.status.success().then(|| text.trim().to_owned())
    };
    let commit = git(&["rev-parse", "--verify", "HEAD"]);
    let edits = || git(&["status", "--porcelain", "--untracked-files=no", "."]);
    Origin {
        applied_by: Some(Origin::local_user()),
        is_dirty: commit.is_some() && edits().is_some_and(|edits| !edits.is_empty()),
        commit,
        ..Origin::default()
    }
}
