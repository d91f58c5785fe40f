//! Who applies a config, from which commit and with which CA, and what the checkout lacks.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::UNIX_EPOCH;

use kbuild_agent::Origin;

use crate::cluster::Cluster;

/// What git printed, if it ran and succeeded.
fn git(dir: &Path, args: &[&str]) -> Option<String> {
    let output = crate::git::git(dir).args(args).output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    output.status.success().then(|| text.trim().to_owned())
}

/// Without git, or outside a repository, there is no commit.
pub fn of_checkout(dir: &Path, cluster: &Cluster, ca: Option<String>) -> Origin {
    let commit = git(dir, &["rev-parse", "--verify", "HEAD"]);
    let has_edits = |paths: &[String]| {
        let mut args = vec!["status", "--porcelain", "--untracked-files=no", "--"];
        args.extend(paths.iter().map(String::as_str));
        git(dir, &args).is_some_and(|edits| !edits.is_empty())
    };
    // All in the environment's folder but the other clusters' own.
    let shared = cluster.environment.as_ref().map(|it| {
        let others = it.others.iter().map(|other| &other.folder);
        let others = others.map(|folder| format!(":(literal,exclude){}", folder.display()));
        let all = format!(":(literal){}", Path::new(".").join(&it.folder).display());
        Vec::from_iter([all].into_iter().chain(others))
    });
    let is_edited = || has_edits(&[".".into()]) || shared.is_some_and(|it| has_edits(&it));
    Origin {
        applied_by: Some(Origin::local_user()),
        is_dirty: commit.is_some() && is_edited(),
        commit,
        ca,
        run: UNIX_EPOCH
            .elapsed()
            .ok()
            .map(|time| time.as_millis() as u64),
        ..Origin::default()
    }
}

/// Those of `commits` that are not in HEAD's history, which is all of them outside a repository.
pub fn missing_commits(dir: &Path, commits: BTreeSet<&str>) -> BTreeSet<String> {
    let is_held = |commit: &str| {
        // It is a host's word, so it must not pass for an option or a ref.
        let is_hash = commit.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_hash && git(dir, &["merge-base", "--is-ancestor", commit, "HEAD"]).is_some()
    };
    let missing = commits.into_iter().filter(|commit| !is_held(commit));
    missing.map(String::from).collect()
}
