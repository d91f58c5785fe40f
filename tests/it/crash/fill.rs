//! Runs a program on a disk with no room, and then with more and more, until it fits.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Ran, run, test_dir};

/// What a disk can run out of.
#[derive(Clone, Copy, Debug)]
pub enum Room {
    Blocks(u64),
    Files(u64),
}

/// A tmpfs over a folder, with what that held. `tests/setup/isolated` keeps the mount private.
pub struct Disk(PathBuf);

const PLENTY: &str = "size=64m,nr_inodes=9999";

impl Disk {
    pub fn under(folder: &Path) -> Self {
        assert!(test_dir().is_dir());
        let aside = folder.with_extension("aside");
        fs::create_dir_all(folder).unwrap();
        fs::rename(folder, &aside).unwrap();
        fs::create_dir(folder).unwrap();
        let mut mount = Command::new("mount");
        run(mount
            .args(["-t", "tmpfs", "-o", PLENTY, "none"])
            .arg(folder))
        .ok();
        crate::tiny::copy(&aside, folder);
        // A size of zero would mean no limit.
        fs::write(folder.join("ballast"), "x").unwrap();
        Self(folder.into())
    }

    /// Afterwards there is plenty again.
    pub fn run_with(&self, room: Room, mut command: Command) -> Ran {
        let now = rustix::fs::statvfs(&self.0).unwrap();
        self.limit(&match room {
            Room::Blocks(free) => format!("nr_blocks={}", now.f_blocks - now.f_bfree + free),
            Room::Files(free) => format!("nr_inodes={}", now.f_files - now.f_ffree + free),
        });
        let ran = run(&mut command);
        self.limit(PLENTY);
        ran
    }

    fn limit(&self, options: &str) {
        rustix::mount::mount_remount(&self.0, rustix::mount::MountFlags::empty(), options).unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.0, rustix::mount::UnmountFlags::DETACH);
    }
}

/// Has `round` set a scene, run one command with that much room, and check what is left. Each
/// failure must say that the disk is full, and `parts`.
pub fn at_each_level(parts: &[&str], mut round: impl FnMut(Room) -> Ran) {
    for room in [Room::Blocks, Room::Files] {
        let mut free = 0;
        loop {
            println!("{:?}", room(free));
            let ran = round(room(free));
            if ran.code == Some(0) {
                break;
            }
            let said = ran.exits(1).says(parts).stderr;
            let is_clear = said.contains("is full") || said.contains("No space left on device");
            assert!(is_clear, "{said}");
            free += 1 + free / 2;
        }
        assert!(free > 0, "it needed no room");
    }
}
