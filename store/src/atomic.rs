//! Writes to files that users keep: a reader, a crash or a full disk sees the old file or the new.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

/// Replaces `path`. The mode is exact, whatever the umask.
pub fn write(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    install(path, bytes, mode, |staged| Ok(staged.persist(path)?))
}

/// Like [`write`], but fails with [`io::ErrorKind::AlreadyExists`] rather than replace a file.
pub fn create(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    install(path, bytes, mode, |staged| {
        Ok(staged.persist_noclobber(path)?)
    })
}

fn install(
    path: &Path,
    bytes: &[u8],
    mode: u32,
    rename: impl FnOnce(NamedTempFile) -> io::Result<File>,
) -> io::Result<()> {
    let dir = match path.parent() {
        Some(dir) if !dir.as_os_str().is_empty() => dir,
        _ => Path::new("."),
    };
    let attempt = || {
        let staged = tempfile::Builder::new()
            .prefix(".kbuild-tmp-")
            .tempfile_in(dir)?;
        let mut file = staged.as_file();
        file.write_all(bytes)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()?;
        rename(staged)?;
        File::open(dir)?.sync_all()
    };
    attempt().map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("cannot write {}: {error}", path.display()),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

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
