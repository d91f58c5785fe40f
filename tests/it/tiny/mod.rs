//! The smallest image that kbuild builds. Its packages are stand-ins, so it does not boot, and it
//! takes a twentieth of a second.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::repository::Repository;
use crate::support::{Project, run};

/// The lock depends on the repository's URL, and this one is the same in every folder.
pub const SPEC: &str = r#"cluster.name = "shop"
sources.agent = "agent"
repositories.own = { url = "file:///proc/self/cwd/packages", suite = "trixie", key = "own.asc" }

[images.node]
repositories = ["own"]
slot_size = "16MiB"
"#;

/// The repository, and a project that has been locked against it. A static is never dropped, so
/// each run first removes what the last one left.
static SHARED: LazyLock<PathBuf> = LazyLock::new(|| {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("tiny");
    let _ = fs::remove_dir_all(&dir);
    fs::create_dir_all(&dir).unwrap();
    let (repository, project) = (Repository::new(), Project::new(SPEC));
    let source = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut script = project.command(source.join("tests/it/tiny/packages.sh"));
    run(script.args([repository.path("pool"), source.join("recipes")])).ok();
    repository.publish();
    copy(&repository.path(""), &dir.join("packages"));

    symlink(dir.join("packages"), project.path("packages")).unwrap();
    let key = repository.key.gpg(&["--export", "--armor"]);
    project.write("own.asc", key.stdout);
    project.write("agent", agent(0));
    project.kbuild(&["lock"]).ok();
    copy(&project.dir, &dir.join("project"));
    dir
});

/// Locked, with an empty store. Without its link `packages`, it has no mirror.
pub fn checkout() -> Project {
    let project = Project::empty();
    copy(&SHARED.join("project"), &project.dir);
    project
}

/// The header of a static program for amd64, and a byte that tells it from others.
pub fn agent(mark: u8) -> Vec<u8> {
    let (start, kind) = (b"\x7fELF\x02\x01\x01", [2, 0, 62, 0, 1, 0, 0, 0]);
    [&start[..], &[0; 9], &kind, &[0; 40], &[mark]].concat()
}

/// Copies all that is in one folder to another, with modes, times, links and holes.
pub fn copy(from: &Path, to: &Path) {
    let mut cp = std::process::Command::new("cp");
    run(cp.arg("-aT").args([from, to])).ok();
}
