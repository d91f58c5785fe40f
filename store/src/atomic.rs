//! Writes to files that users keep: a reader, a crash or a full disk sees the old file or the new.
//!
//! The new file grows beside its place under a hidden name, and its writer holds a lock on it. So
//! one that is not locked is a killed run's, and the next run that writes in that folder removes it.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use tempfile::NamedTempFile;

/// How the name of an unfinished file starts.
pub const UNFINISHED: &str = ".kbuild-tmp-";
/// Earlier releases take no lock, so only names that start so can be told to be dead.
pub const LOCKED: &str = ".kbuild-tmp-locked-";

/// Replaces `path`. The mode is exact, whatever the umask.
pub fn write(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    install(path, bytes, mode, Staged::replace)
}

/// Like [`write`], but fails with [`io::ErrorKind::AlreadyExists`] rather than replace a file.
pub fn create(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    install(path, bytes, mode, |staged| {
        staged.finish(|file, path| Ok(file.persist_noclobber(path)?))
    })
}

fn install(
    path: &Path,
    bytes: &[u8],
    mode: u32,
    finish: impl Fn(Staged) -> io::Result<()>,
) -> io::Result<()> {
    let attempt = || {
        let staged = Staged::new(path, mode)?;
        let mut file = staged.file();
        file.write_all(bytes)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        finish(staged)
    };
    let outcome = match attempt() {
        // Where locks do not reach other machines, one of those may have taken it for a dead run's.
        Err(error) if error.kind() == io::ErrorKind::NotFound => attempt(),
        outcome => outcome,
    };
    outcome.map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("cannot write {}: {error}", path.display()),
        )
    })
}

/// A file that is too large to hold in memory, on its way to its place. Dropping it leaves nothing.
pub struct Staged {
    file: NamedTempFile,
    path: PathBuf,
}

impl Staged {
    /// The umask applies to `mode`.
    pub fn new(path: &Path, mode: u32) -> io::Result<Self> {
        let dir = folder_of(path);
        clear_leftovers(dir);
        loop {
            let file = (tempfile::Builder::new().prefix(LOCKED))
                .permissions(Permissions::from_mode(mode))
                .tempfile_in(dir)?;
            // Another run may remove it until it is locked. Where nothing can be locked, none does.
            if file.as_file().lock().is_err() || file.path().try_exists()? {
                let path = path.to_owned();
                return Ok(Self { file, path });
            }
        }
    }

    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    pub fn replace(self) -> io::Result<()> {
        self.finish(|file, path| Ok(file.persist(path)?))
    }

    fn finish(
        self,
        rename: impl FnOnce(NamedTempFile, &Path) -> io::Result<File>,
    ) -> io::Result<()> {
        self.file().sync_all()?;
        rename(self.file, &self.path)?;
        File::open(folder_of(&self.path))?.sync_all()
    }
}

fn folder_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|dir| !dir.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

/// Once in a run, since a folder may be given thousands of files.
fn clear_leftovers(dir: &Path) {
    static CLEARED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let mut cleared = CLEARED.lock().unwrap_or_else(PoisonError::into_inner);
    if !cleared.insert(dir.to_owned()) {
        return;
    }
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(LOCKED)
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::open(entry.path())
            // Shared, which is all that NFS grants a reader.
            && file.try_lock_shared().is_ok()
        {
            // Another user's may not be ours to remove.
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unlocked_file_of_an_earlier_release_is_left_to_its_writer() {
        let dir = tempfile::tempdir().unwrap();
        let [earlier, dead] = [UNFINISHED, LOCKED].map(|it| dir.path().join(format!("{it}abc")));
        for path in [&earlier, &dead] {
            fs::write(path, "half").unwrap();
        }
        write(&dir.path().join("file"), b"", 0o600).unwrap();
        assert!(earlier.exists() && !dead.exists());
    }

    #[test]
    fn write_replaces_and_create_does_not() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        create(&path, b"one", 0o600).unwrap();
        let refused = create(&path, b"two", 0o600).unwrap_err();
        assert_eq!(refused.kind(), io::ErrorKind::AlreadyExists);
        assert_eq!(std::fs::read(&path).unwrap(), b"one");

        write(&path, b"three", 0o664).unwrap();
        assert_eq!(std::fs::read(&path).unwrap(), b"three");
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o664);
        assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 1);
    }
}
