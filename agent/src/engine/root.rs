//! The only code that touches the node's file system.
//!
//! Paths are absolute, with the root as `/`. [`Root::locate`] resolves symlinks as a process
//! confined to the root would; everything else takes such a resolved path and walks it from the
//! root's descriptor without following any link. So nothing leaves the root, even in a race.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use kbuild_store::Blob;
use rustix::fs::{self as sys, AtFlags, FileType, Gid, OFlags, Uid};
use rustix::io::Errno;

use super::item::{Ids, Item, Location, Place, Rights};
use crate::config::Mode;

const MAX_LINKS: usize = 40;
/// Linux's limit on one extended attribute, and on the list of their names.
const MAX_ATTRIBUTE_BYTES: usize = 65_536;
const NO_FOLLOW: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);

pub struct Root {
    directory: File,
    /// Who stands in for `root`: the user that the agent runs as.
    pub own_ids: Ids,
}

impl Root {
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let uid = rustix::process::geteuid().as_raw();
        let gid = rustix::process::getegid().as_raw();
        Ok(Self {
            directory: sys::open(path, flags, sys::Mode::empty())?.into(),
            own_ids: Ids {
                uid,
                gid: if uid == 0 { 0 } else { gid },
            },
        })
    }

    pub fn directory(&self, path: &Path) -> io::Result<File> {
        let start = enter(&self.directory, OsStr::new("."))?;
        let mut names = path.iter().skip(1);
        names.try_fold(start, |directory, name| enter(&directory, name))
    }

    fn parent<'p>(&self, path: &'p Path) -> io::Result<(File, &'p OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::ISDIR)?;
        Ok((self.directory(parent)?, name))
    }

    /// Resolves the directory `path`, which need not exist.
    pub fn locate(&self, path: &Path) -> io::Result<Location> {
        self.locate_around(path, &BTreeSet::new())
    }

    /// Like [`Self::locate`], but the symlinks at `leaving` are obstacles.
    pub fn locate_around(&self, path: &Path, leaving: &BTreeSet<PathBuf>) -> io::Result<Location> {
        let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let mut pending = reversed(path);
        let mut at = Location::default();
        let mut links = 0;
        while let Some(name) = pending.pop() {
            if name == "/" {
                at.path = "/".into();
            } else if name == ".." {
                if !at.missing.is_empty() {
                    return Err(Errno::NOENT.into());
                }
                at.path.pop();
            } else if name != "." {
                at.path.push(name);
                if !at.missing.is_empty() {
                    at.missing.push(at.path.clone());
                    continue;
                }
                match self.inspect(&at.path, false)? {
                    Place::Directory => {}
                    // Another user's link could steer root's writes anywhere.
                    Place::Item(Item::Symlink { target, ids })
                        if (ids.uid == 0 || ids.uid == self.own_ids.uid)
                            && !leaving.contains(&at.path) =>
                    {
                        links += 1;
                        if links > MAX_LINKS {
                            return Err(Errno::LOOP.into());
                        }
                        at.path.pop();
                        pending.extend(reversed(&target));
                    }
                    place => {
                        at.obstacle = Some(place).filter(|place| *place != Place::Empty);
                        at.missing.push(at.path.clone());
                    }
                }
            }
        }
        Ok(at)
    }

    pub fn place(&self, path: &Path) -> io::Result<Place> {
        self.inspect(path, true)
    }

    /// Without `read_files`, a regular file counts as [`Place::Other`].
    fn inspect(&self, path: &Path, read_files: bool) -> io::Result<Place> {
        let Some((directory, name)) = if_present(self.parent(path))? else {
            return Ok(Place::Empty);
        };
        let stat = sys::statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW);
        let Some(stat) = if_present(stat.map_err(io::Error::from))? else {
            return Ok(Place::Empty);
        };
        let ids = Ids {
            uid: stat.st_uid,
            gid: stat.st_gid,
        };
        Ok(match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => Place::Directory,
            FileType::Symlink => {
                let target = sys::readlinkat(&directory, name, Vec::new())?;
                let target = OsStr::from_bytes(target.as_bytes()).into();
                Place::Item(Item::Symlink { target, ids })
            }
            FileType::RegularFile if read_files => {
                let file = open_regular(&directory, name)?;
                let mut hasher = blake3::Hasher::new();
                hasher.update_reader(&file)?;
                Place::Item(Item::File {
                    content: Blob {
                        digest: hasher.finalize().into(),
                        size: hasher.count(),
                    },
                    mode: Mode::from_bits(file.metadata()?.mode()),
                    ids,
                    attributes: attributes(&file),
                })
            }
            _ => Place::Other,
        })
    }

    pub fn open_file(&self, path: &Path) -> io::Result<File> {
        let (directory, name) = self.parent(path)?;
        open_regular(&directory, name)
    }

    pub fn read(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        let Some(mut file) = if_present(self.open_file(path))? else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }

    /// Like [`Self::read`], for a path that is not resolved yet.
    pub fn read_through_links(&self, path: &str) -> io::Result<Option<Vec<u8>>> {
        self.read(&self.locate(Path::new(path))?.path)
    }

    /// The paths in a directory; none if it is not there.
    pub fn list(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        let Some(directory) = if_present(self.directory(path))? else {
            return Ok(Vec::new());
        };
        let mut paths = Vec::new();
        for entry in sys::Dir::new(directory)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                paths.push(path.join(name));
            }
        }
        Ok(paths)
    }

    /// Makes `item` at a path that is free. A file's bytes are on disk when this returns.
    pub fn create(&self, path: &Path, item: &Item, bytes: &mut dyn Read) -> io::Result<()> {
        checkpoint()?;
        let (directory, name) = self.parent(path)?;
        match item {
            Item::Symlink { target, ids } => {
                sys::symlinkat(target, &directory, name)?;
                let (uid, gid) = (Uid::from_raw(ids.uid), Gid::from_raw(ids.gid));
                let flags = AtFlags::SYMLINK_NOFOLLOW;
                Ok(sys::chownat(&directory, name, Some(uid), Some(gid), flags)?)
            }
            Item::File {
                content,
                mode,
                ids,
                attributes,
            } => {
                let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | NO_FOLLOW;
                let private = sys::Mode::RUSR | sys::Mode::WUSR;
                let mut file = File::from(sys::openat(&directory, name, flags, private)?);
                checkpoint()?;
                io::copy(bytes, &mut file)?;
                io::Seek::rewind(&mut file)?;
                let written = blake3::Hasher::new().update_reader(&file)?.finalize();
                if content.digest != written.into() {
                    return Err(io::Error::other("its source has changed or is damaged"));
                }
                // A change of owner clears setuid and capabilities, so it goes first.
                fchown(&file, Some(ids.uid), Some(ids.gid))?;
                for (name, value) in attributes {
                    match sys::fsetxattr(&file, name, value, sys::XattrFlags::empty()) {
                        Ok(()) | Err(Errno::NOTSUP | Errno::PERM) => {}
                        Err(error) => return Err(error.into()),
                    }
                }
                file.set_permissions(Permissions::from_mode(mode.bits()))?;
                file.sync_all()
            }
        }
    }

    /// Makes a directory if it is not there, and gives it exactly `mode`.
    pub fn make_directory(&self, path: &Path, mode: u32) -> io::Result<()> {
        checkpoint()?;
        let (directory, name) = self.parent(path)?;
        // With its mode from the start, as after a crash just here nothing may come back to it.
        match sys::mkdirat(&directory, name, sys::Mode::from_raw_mode(mode)) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        enter(&directory, name)?.set_permissions(Permissions::from_mode(mode))
    }

    /// `None` if no directory is there.
    pub fn rights(&self, path: &Path) -> io::Result<Option<Rights>> {
        let found = if_present(self.directory(path).and_then(|file| file.metadata()))?;
        Ok(found.map(|found| Rights {
            mode: Mode::from_bits(found.mode()),
            ids: Ids {
                uid: found.uid(),
                gid: found.gid(),
            },
        }))
    }

    pub fn set_rights(&self, path: &Path, rights: Rights) -> io::Result<()> {
        checkpoint()?;
        let directory = self.directory(path)?;
        fchown(&directory, Some(rights.ids.uid), Some(rights.ids.gid))?;
        directory.set_permissions(Permissions::from_mode(rights.mode.bits()))?;
        directory.sync_all()
    }

    pub fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        checkpoint()?;
        let ((a, from), (b, to)) = (self.parent(from)?, self.parent(to)?);
        Ok(sys::linkat(a, from, b, to, AtFlags::empty())?)
    }

    pub fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        checkpoint()?;
        let ((a, from), (b, to)) = (self.parent(from)?, self.parent(to)?);
        Ok(sys::renameat(a, from, b, to)?)
    }

    pub fn exists(&self, path: &Path) -> io::Result<bool> {
        Ok(self.inspect(path, false)? != Place::Empty)
    }

    /// Removes whatever is at `path`, with all below it.
    pub fn remove(&self, path: &Path) -> io::Result<()> {
        // Looking first matters: a read-only file system refuses to remove even what is not there.
        let flags = match self.inspect(path, false)? {
            Place::Empty => return Ok(()),
            Place::Directory => {
                self.list(path)?.iter().try_for_each(|p| self.remove(p))?;
                AtFlags::REMOVEDIR
            }
            _ => AtFlags::empty(),
        };
        self.unlink(path, flags)
    }

    pub fn remove_if_empty_directory(&self, path: &Path) -> io::Result<()> {
        if self.inspect(path, false)? != Place::Directory {
            return Ok(());
        }
        // A mount point is in use, as much as a directory with files in it.
        let in_use = [ErrorKind::DirectoryNotEmpty, ErrorKind::ResourceBusy];
        match self.unlink(path, AtFlags::REMOVEDIR) {
            Err(error) if in_use.contains(&error.kind()) => Ok(()),
            removed => removed,
        }
    }

    fn unlink(&self, path: &Path, flags: AtFlags) -> io::Result<()> {
        checkpoint()?;
        let (directory, name) = self.parent(path)?;
        Ok(sys::unlinkat(directory, name, flags)?)
    }

    /// Makes the names in a directory durable, if it is still there.
    pub fn sync(&self, path: &Path) -> io::Result<()> {
        checkpoint()?;
        match if_present(self.directory(path))?.map(sys::fsync) {
            // A read-only file system may have no way to sync, and has no need.
            None | Some(Ok(()) | Err(Errno::INVAL | Errno::ROFS)) => Ok(()),
            Some(Err(error)) => Err(error.into()),
        }
    }
}

fn enter(directory: &File, name: &OsStr) -> io::Result<File> {
    let flags = OFlags::DIRECTORY | NO_FOLLOW;
    Ok(sys::openat(directory, name, flags, sys::Mode::empty())?.into())
}

fn open_regular(directory: &File, name: &OsStr) -> io::Result<File> {
    let flags = OFlags::NONBLOCK | NO_FOLLOW;
    let file = File::from(sys::openat(directory, name, flags, sys::Mode::empty())?);
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok(file)
}

/// A file system without extended attributes gives none.
fn attributes(file: &File) -> BTreeMap<String, Vec<u8>> {
    if sys::flistxattr_query(file).unwrap_or(0) == 0 {
        return BTreeMap::new();
    }
    let fetch = |call: &dyn Fn(&mut [u8]) -> rustix::io::Result<usize>| {
        let mut buffer = vec![0; MAX_ATTRIBUTE_BYTES];
        let length = call(&mut buffer).ok()?;
        buffer.get(..length).map(<[u8]>::to_vec)
    };
    let names = fetch(&|buffer| sys::flistxattr(file, buffer)).unwrap_or_default();
    let attribute = |name: &str| {
        let value = fetch(&|buffer| sys::fgetxattr(file, name, buffer))?;
        Some((name.to_owned(), value))
    };
    let names = String::from_utf8_lossy(&names);
    names.split_terminator('\0').filter_map(attribute).collect()
}

pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    let absent = [ErrorKind::NotFound, ErrorKind::NotADirectory];
    match result {
        Err(error) if absent.contains(&error.kind()) => Ok(None),
        other => other.map(Some),
    }
}

/// Comes before every write, so that tests can fail or crash there.
fn checkpoint() -> io::Result<()> {
    #[cfg(test)]
    super::tests::faults::check()?;
    Ok(())
}
