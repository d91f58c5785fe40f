//! `kbuild-agent apply`.

use kbuild_agent::config::{Access, Entry, Kind, Layer};

use super::fill::{self, Disk};
use super::kill::{self, Moments};
use super::*;
use crate::support::AGENT;

fn agent(project: &Project, line: &str) -> Command {
    let mut command = project.command(AGENT);
    command.args(line.split(' ')).args(["--root", "root"]);
    command
}

fn pack(entries: Vec<(&str, Entry)>) -> Vec<u8> {
    let mut layer = Layer::default();
    let placed = entries.into_iter();
    (layer.entries).extend(placed.map(|(path, entry)| (path.parse().unwrap(), entry)));
    layer.pack().unwrap()
}

/// A `root` with files of its own, and two configs between which lies every kind of step.
fn node() -> Project {
    let project = Project::empty();
    project.write("root/etc/restored", "theirs");
    project.write("root/etc/taken", "also theirs");
    let files = |text: &str, paths: &[&'static str]| {
        let file = || Entry::file(text.repeat(5000).as_str(), 0o640);
        Vec::from_iter(paths.iter().map(|path| (*path, file())))
    };
    let old = [
        "/etc/changed",
        "/etc/restored",
        "/gone/deep/file",
        "/swap",
        "/back/file",
    ];
    let new = [
        "/etc/changed",
        "/etc/taken",
        "/made/deep/file",
        "/swap/file",
        "/back",
    ];
    let mut new = files("2", &new);
    let target = "etc".into();
    new.push(("/link", Kind::Symlink { target }.into()));
    new.push(("/etc", Kind::Directory(Access::root(0o750)).into()));
    project.write("old.tar", pack(files("1", &old)));
    project.write("new.tar", pack(new));
    project
}

/// All but the agent's own state.
fn files(project: &Project) -> Snapshot {
    let mut found = snapshot(&project.path("root"));
    found.retain(|name, _| !name.starts_with("var") && name != "ballast");
    found
}

/// A node before and after `apply new.tar`.
struct Change {
    old: Project,
    new: Project,
}

impl Change {
    fn new(is_first: bool) -> Self {
        let old = node();
        if !is_first {
            run(&mut agent(&old, "apply old.tar")).ok();
        }
        let new = twin_of(&old);
        run(&mut agent(&new, "apply new.tar")).ok();
        Self { old, new }
    }

    /// Asserts that files and state agree on one of the two, and names it.
    #[track_caller]
    fn side_of(&self, project: &Project) -> String {
        let status = |project| run(&mut agent(project, "status --json")).ok().json();
        let (found, is_new) = (status(project), files(project) == files(&self.new));
        let like = if is_new { &self.new } else { &self.old };
        assert_eq!(files(project), files(like));
        assert_eq!(
            found["current"]["config"],
            status(like)["current"]["config"]
        );
        assert_eq!(found["was_interrupted"], false);
        if is_new { "new" } else { "old" }.into()
    }

    /// Applies again, and then goes back.
    #[track_caller]
    fn finish(&self, project: &Project) {
        run(&mut agent(project, "apply new.tar")).ok();
        assert_eq!(self.side_of(project), "new");
        let state = |project: &Project| {
            let found = snapshot(&project.path("root/var")).into_iter();
            let modes = Vec::from_iter(found.map(|(name, (mode, _))| (name, mode)));
            (project.path("root/var").metadata().unwrap().mode(), modes)
        };
        assert_eq!(state(project), state(&self.new));
        if self.old.path("root/var").exists() {
            run(&mut agent(project, "rollback")).ok();
            assert_eq!(self.side_of(project), "old");
        }
    }
}

fn kill_apply(moments: Moments, is_first: bool) -> Vec<String> {
    let change = Change::new(is_first);
    kill::at(moments, |killer| {
        let project = twin_of(&change.old);
        killer.run(agent(&project, "apply new.tar"));
        let rebooted = twin_of(&project);
        run(&mut agent(&rebooted, "boot")).ok();
        change.finish(&project);
        change.side_of(&rebooted)
    })
}

#[test]
#[ignore = "needs tests/run"]
fn an_apply_is_killed() {
    kill_apply(Moments::Random(5), false);
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn an_apply_is_killed_a_hundred_times() {
        assert_eq!(kill_apply(Moments::Random(100), false), ["new", "old"]);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_first_apply_is_killed_at_every_write() {
        assert_eq!(kill_apply(Moments::EveryWrite, true), ["new", "old"]);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_nodes_disk_fills() {
        let change = Change::new(false);
        fill::at_each_level(&["the host stays at generation 1"], |room| {
            let project = twin_of(&change.old);
            let disk = Disk::under(&project.path("root"));
            let ran = disk.run_with(room, agent(&project, "apply new.tar"));
            assert_eq!(change.side_of(&project) == "new", ran.code == Some(0));
            change.finish(&project);
            ran
        });
    }
}
