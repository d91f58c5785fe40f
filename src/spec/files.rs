//! The files that a spec names, such as a `source`.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::ENVIRONMENT_FILE_NAME;
use crate::cluster::Invalid;
use crate::metal::record::Record;

const SIZE_LIMIT: u64 = 256 << 20;
/// For all files together, since they are held in memory.
const TOTAL_LIMIT: u64 = 4 << 30;

pub trait Files {
    /// The bytes of `path`, which is relative to the spec's folder.
    fn read(&self, path: &Path) -> Result<Arc<[u8]>, Invalid>;

    /// Whether anything is at `path`, even what cannot be read.
    fn has(&self, path: &Path) -> bool {
        self.read(path).is_ok()
    }

    /// Whether `path` leads back to the spec's own folder.
    fn is_here(&self, path: &Path) -> bool {
        tidied(path).as_os_str().is_empty()
    }

    /// What has become of the spec's listed machines.
    fn record(&self) -> Result<Record, Invalid> {
        Ok(Record::default())
    }

    /// Visits all in the folder `path` but `.git`, in no set order. Links are followed.
    fn list(&self, path: &Path, _visit: &mut Visit) -> Result<(), Invalid> {
        let cause = format!("{path:?} is not a folder");
        Err(Invalid::new(cause, "name a folder beside the spec"))
    }
}

pub type Visit<'a> = dyn FnMut(&str, Listed) -> Result<(), Invalid> + 'a;

pub enum Listed {
    Folder,
    File {
        bytes: Arc<[u8]>,
        /// For its owner, which is all that git records. Never through a link.
        is_executable: bool,
    },
}

impl<F: Fn(&Path) -> Result<Arc<[u8]>, Invalid>> Files for F {
    fn read(&self, path: &Path) -> Result<Arc<[u8]>, Invalid> {
        self(path)
    }
}

/// The files of a spec in `folder`, reached from another's.
pub(super) struct Within<'a> {
    pub files: &'a dyn Files,
    pub folder: &'a Path,
}

impl Files for Within<'_> {
    fn read(&self, path: &Path) -> Result<Arc<[u8]>, Invalid> {
        self.files.read(&self.folder.join(path))
    }

    fn has(&self, path: &Path) -> bool {
        self.files.has(&self.folder.join(path))
    }

    fn list(&self, path: &Path, visit: &mut Visit) -> Result<(), Invalid> {
        self.files.list(&self.folder.join(path), visit)
    }
}

/// Without `.`, and without each `..` that follows a name. Links are not looked at.
pub fn tidied(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir if tidy.file_name().is_some() => _ = tidy.pop(),
            other => tidy.push(other),
        }
    }
    tidy
}

/// What diagnostics call `path`, which is relative to the folder of the file that they call `spec`.
pub(super) fn name_beside(spec: &str, path: &Path) -> String {
    let dir = Path::new(spec).parent().unwrap_or(Path::new(""));
    let whole = match path.starts_with("..") {
        true => tidied(&dir.join(path)),
        false => dir.join(path),
    };
    whole.to_string_lossy().into_owned()
}

/// Reads from the disk, and never from outside the repository.
pub struct Folder {
    dir: PathBuf,
    /// The top of the git work tree, or else the environment's folder, or else `dir`.
    top: PathBuf,
    /// Holds the record of machines: `dir`, but in a trial.
    record_dir: PathBuf,
    /// So that a file which many pools name is held once.
    seen: RefCell<HashMap<PathBuf, Arc<[u8]>>>,
    total: Cell<u64>,
}

impl Folder {
    pub fn new(spec_dir: &Path) -> io::Result<Self> {
        let dir = fs_err::canonicalize(spec_dir)?;
        let holding = |name| dir.ancestors().find(|dir| dir.join(name).exists());
        let top = holding(".git").or_else(|| holding(ENVIRONMENT_FILE_NAME));
        let top = top.unwrap_or(&dir).to_owned();
        Ok(Self {
            record_dir: dir.clone(),
            dir,
            top,
            seen: RefCell::default(),
            total: Cell::new(0),
        })
    }

    pub fn enter_trial(&mut self, trial: &Path) {
        self.record_dir = trial.to_owned();
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Where `path` really leads. `what` it should be is for messages.
    fn resolve(&self, path: &Path, what: &str) -> Result<PathBuf, Invalid> {
        if path.is_absolute() {
            let cause = format!("{path:?} is absolute, so it may be outside the repository");
            return Err(Invalid::new(cause, relative(what)));
        }
        let real = self.dir.join(path).canonicalize();
        let real = real.map_err(|error| unreadable(path, what, error))?;
        // `.git` holds credentials on many CI systems.
        let inside = real.strip_prefix(&self.top);
        if !inside.is_ok_and(|inside| inside.iter().all(|part| part != ".git")) {
            return Err(Invalid::new(
                format!("{path:?} leads outside the repository's files"),
                format!("copy the {what} into {}", self.top.display()),
            ));
        }
        Ok(real)
    }
}

fn relative(what: &str) -> String {
    format!("give the path of a readable {what}, relative to the spec's folder")
}

fn unreadable(path: &Path, what: &str, error: io::Error) -> Invalid {
    Invalid::new(format!("{path:?} cannot be read: {error}"), relative(what))
}

/// The message of a record that cannot be read ends in its remedy.
pub fn unreadable_record(error: anyhow::Error) -> Invalid {
    let text = format!("{error:#}");
    let (cause, remedy) = text
        .rsplit_once("; ")
        .unwrap_or((&text, "make it readable"));
    Invalid::new(cause, remedy)
}

impl Files for Folder {
    fn record(&self) -> Result<Record, Invalid> {
        Record::read(&self.record_dir).map_err(unreadable_record)
    }

    fn is_here(&self, path: &Path) -> bool {
        (self.dir.join(path).canonicalize()).is_ok_and(|real| real == self.dir)
    }

    fn has(&self, path: &Path) -> bool {
        use io::ErrorKind::{NotADirectory, NotFound};
        let found = self.dir.join(path).symlink_metadata();
        !found.is_err_and(|error| matches!(error.kind(), NotFound | NotADirectory))
    }

    fn read(&self, path: &Path) -> Result<Arc<[u8]>, Invalid> {
        let refuse = |why: &str, remedy: &str| Invalid::new(format!("{path:?} {why}"), remedy);
        let unreadable = |error| unreadable(path, "file", error);
        let real = self.resolve(path, "file")?;
        if let Some(bytes) = self.seen.borrow().get(&real) {
            return Ok(bytes.clone());
        }
        let metadata = real.metadata().map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(refuse("is not a regular file", "name each file on its own"));
        }
        if metadata.len() > SIZE_LIMIT {
            let why = format!("is larger than {} MiB", SIZE_LIMIT >> 20);
            return Err(refuse(&why, "ship it in a package instead"));
        }
        self.total.set(self.total.get() + metadata.len());
        if self.total.get() > TOTAL_LIMIT {
            let why = format!("takes the spec's files past {} GiB", TOTAL_LIMIT >> 30);
            return Err(refuse(&why, "ship large files in packages instead"));
        }
        // Sharing the bytes copies them, and aborts if there is no room for that.
        let mut room = Vec::<u8>::new();
        if room.try_reserve_exact(2 * metadata.len() as usize).is_err() {
            let why = "does not fit in memory beside the spec's other files";
            return Err(refuse(why, "allow kbuild more, or ship it in a package"));
        }
        drop(std::hint::black_box(room));
        let bytes: Arc<[u8]> = fs::read(&real).map_err(unreadable)?.into();
        self.seen.borrow_mut().insert(real, bytes.clone());
        Ok(bytes)
    }

    fn list(&self, path: &Path, visit: &mut Visit) -> Result<(), Invalid> {
        let unreadable = |error| unreadable(path, "folder", error);
        for entry in fs::read_dir(self.resolve(path, "folder")?).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let (name, own) = (entry.file_name(), entry.metadata().map_err(unreadable)?);
            let inner = path.join(&name);
            let Some(name) = name.to_str().filter(|it| !it.contains(char::is_control)) else {
                let cause = format!("the name of {inner:?} is not one line of UTF-8");
                return Err(Invalid::new(cause, "rename it"));
            };
            let listed = match name {
                ".git" => continue,
                _ if entry.path().is_dir() => Listed::Folder,
                _ => Listed::File {
                    bytes: self.read(&inner)?,
                    is_executable: own.is_file() && own.permissions().mode() & 0o100 != 0,
                },
            };
            visit(name, listed)?;
        }
        Ok(())
    }
}
