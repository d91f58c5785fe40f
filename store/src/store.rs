//! The store on disk.
//!
//! ```text
//! format            "kbuild store 1"
//! objects/DIGEST    immutable content, read-only
//! steps/KEY         the record of one build step
//! files/NAME        whole files made on request, such as disks
//! tmp/RUN/          one run's unfinished writes; the run holds a lock on the directory
//! ```
//!
//! Every file appears by a rename, so runs can share a store and be killed at any moment. Nothing
//! is synced: what a power cut damages is found on reading, and built again. Each run holds a
//! shared lock on the directory, which a sweep waits for.

use std::collections::HashMap;
use std::fs::{self, File, FileTimes, Permissions};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};

use tempfile::NamedTempFile;

use crate::{Blob, Digest, Error, Record};

const FORMAT: &str = "kbuild store 1";
/// How the name of a run's directory starts.
const RUN: &str = "kbuild-run-";
/// The modification time of a finished whole file. Any write to it changes this.
const SEALED_AT: Duration = Duration::from_secs(1);
/// How exactly the time of last use is kept, so that most uses write nothing.
const USE_PRECISION: Duration = Duration::from_secs(600);

pub struct Store {
    root: PathBuf,
    in_use: File,
    scratch: OnceLock<Scratch>,
    /// The objects that this run has streamed in, and their files as it left them.
    own: Mutex<HashMap<Digest, Stamp>>,
}

/// A file's inode, size and time of last change.
type Stamp = (u64, u64, i64, i64);

struct Scratch {
    dir: tempfile::TempDir,
    _lock: File,
}

impl Store {
    /// Opens the store at `root`, making it if need be.
    pub fn open(root: &Path) -> Result<Self, Error> {
        let open = || {
            let directory = File::open(root).or_else(|_| {
                fs::create_dir_all(root)?;
                File::open(root)
            })?;
            directory.lock_shared().map(|()| directory)
        };
        let store = Self {
            in_use: open().map_err(Error::at(root))?,
            root: std::path::absolute(root).map_err(Error::at(root))?,
            scratch: OnceLock::new(),
            own: Mutex::default(),
        };
        let marker = store.root.join("format");
        let found = match fs::read_to_string(&marker) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            read => read.map_err(Error::at(&marker))?.trim().to_owned(),
        };
        if found.is_empty() {
            store.write(&marker, format!("{FORMAT}\n").as_bytes())?;
        } else if found != FORMAT {
            let path = store.root;
            return Err(Error::UnknownFormat { path, found });
        }
        Ok(store)
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Waits until no other run has the store open, and keeps them out from then on.
    pub fn alone(&self, before_waiting: impl FnOnce()) -> Result<(), Error> {
        if self.in_use.try_lock().is_err() {
            before_waiting();
            self.in_use.lock().map_err(Error::at(&self.root))?;
        }
        // This makes nothing, so that it works on a full disk.
        clear_dead_runs(&self.root.join("tmp"));
        Ok(())
    }

    pub fn put(&self, bytes: &[u8]) -> Result<Blob, Error> {
        let blob = Blob::of(bytes);
        let path = self.object_path(blob.digest);
        if !fs::read(&path).is_ok_and(|stored| stored == bytes) {
            self.write(&path, bytes)?;
        }
        Ok(blob)
    }

    /// Starts an object that is too large to hold in memory.
    pub fn writer(&self) -> Result<ObjectWriter<'_>, Error> {
        let (file, path) = self.stage()?.into_parts();
        Ok(ObjectWriter {
            store: self,
            file: BufWriter::with_capacity(256 << 10, file),
            path,
            hasher: blake3::Hasher::new(),
        })
    }

    /// Whether an object of that name and size is present. Its bytes are checked on reading.
    pub fn contains(&self, blob: Blob) -> bool {
        fs::metadata(self.object_path(blob.digest)).is_ok_and(|meta| meta.len() == blob.size)
    }

    /// An object's verified bytes.
    pub fn read(&self, blob: Blob) -> Result<Vec<u8>, Error> {
        let path = self.object_path(blob.digest);
        let bytes = fs::read(&path).map_err(Self::unreadable(blob, &path))?;
        self.expect(blob, Blob::of(&bytes))?;
        Ok(bytes)
    }

    /// An object's file, verified and positioned at its start.
    pub fn open_object(&self, blob: Blob) -> Result<File, Error> {
        let path = self.object_path(blob.digest);
        let mut file = self.open_unverified(blob)?;
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(&file).map_err(Error::at(&path))?;
        self.expect(blob, blob_of(&hasher))?;
        file.rewind().map_err(Error::at(&path))?;
        Ok(file)
    }

    /// Like [`Self::open_object`], but does not read back what this very run has just hashed.
    pub(crate) fn verify(&self, blob: Blob) -> Result<(), Error> {
        let own = self.own().get(&blob.digest).copied();
        if own.is_some() && own == stamp(&self.object_path(blob.digest)) {
            return Ok(());
        }
        self.open_object(blob).map(drop)
    }

    fn own(&self) -> MutexGuard<'_, HashMap<Digest, Stamp>> {
        self.own.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An object's file, for a caller that reads part of it and has that part's own hash to check.
    pub fn open_unverified(&self, blob: Blob) -> Result<File, Error> {
        let path = self.object_path(blob.digest);
        File::open(&path).map_err(Self::unreadable(blob, &path))
    }

    /// The record of the step `key`, whoever wrote it. This does not count as using it.
    pub fn record(&self, key: Digest) -> Option<Record> {
        serde_json::from_slice(&fs::read(self.step_path(key)).ok()?).ok()
    }

    pub fn put_record(&self, key: Digest, record: &Record) -> Result<(), Error> {
        let json = serde_json::to_vec(record).expect("a record is plain data");
        self.write(&self.step_path(key), &json)
    }

    pub fn remove_record(&self, key: Digest) {
        // Another run may have removed it first.
        let _ = fs::remove_file(self.step_path(key));
    }

    /// Reads a file, and notes that it is still of use.
    pub(crate) fn read_used(&self, path: &Path) -> Option<Vec<u8>> {
        let mut file = File::open(path).ok()?;
        if is_long_ago(file.metadata().and_then(|meta| meta.modified())) {
            // The store may be another user's.
            let _ = file.set_modified(SystemTime::now());
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok().map(|_| bytes)
    }

    /// The path of the whole file `name`, if it is there and nobody has written to it.
    pub fn find_file(&self, name: &str, size: u64) -> Option<PathBuf> {
        let path = self.file_path(name);
        let meta = fs::metadata(&path).ok()?;
        if is_long_ago(meta.accessed()) {
            let now = FileTimes::new().set_accessed(SystemTime::now());
            let _ = File::open(&path).and_then(|file| file.set_times(now));
        }
        (meta.len() == size && meta.mtime() == SEALED_AT.as_secs() as i64).then_some(path)
    }

    /// Makes the whole file `name`, read-only, from what `fill` writes.
    pub fn make_file(
        &self,
        name: &str,
        fill: impl FnOnce(&File, &Path) -> Result<(), Error>,
    ) -> Result<PathBuf, Error> {
        let staged = self.stage()?;
        fill(staged.as_file(), &self.file_path(name))?;
        self.seal(staged, name)
    }

    pub(crate) fn seal(&self, staged: NamedTempFile, name: &str) -> Result<PathBuf, Error> {
        let path = self.file_path(name);
        staged
            .as_file()
            .set_modified(SystemTime::UNIX_EPOCH + SEALED_AT)
            .map_err(Error::at(&path))?;
        install(staged, &path)?;
        Ok(path)
    }

    /// Where the whole file `name` is, or would be.
    pub fn file_path(&self, name: &str) -> PathBuf {
        self.root.join("files").join(name)
    }

    /// The names of the whole files that start with `prefix`.
    pub fn file_names(&self, prefix: &str) -> Result<Vec<String>, Error> {
        self.names_in("files", prefix)
    }

    /// The objects whose digests start with `prefix`.
    pub fn objects(&self, prefix: &str) -> Result<Vec<Blob>, Error> {
        let blob = |name: String| {
            let digest = name.parse().ok()?;
            let size = fs::metadata(self.object_path(digest)).ok()?.len();
            Some(Blob { digest, size })
        };
        Ok(self
            .names_in("objects", prefix)?
            .into_iter()
            .filter_map(blob)
            .collect())
    }

    pub(crate) fn names_in(&self, folder: &str, prefix: &str) -> Result<Vec<String>, Error> {
        let path = self.root.join(folder);
        let entries = match fs::read_dir(&path) {
            // Some ways of copying a store leave out its empty folders.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(Error::at(&path))?.flatten(),
        };
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        Ok(names.filter(|name| name.starts_with(prefix)).collect())
    }

    /// An empty directory. If this run is killed, a later one clears it away.
    pub fn scratch_dir(&self) -> Result<tempfile::TempDir, Error> {
        tempfile::tempdir_in(self.scratch()?).map_err(Error::at(&self.root))
    }

    pub(crate) fn object_path(&self, digest: Digest) -> PathBuf {
        self.root.join("objects").join(digest.to_string())
    }

    pub(crate) fn step_path(&self, key: Digest) -> PathBuf {
        self.root.join("steps").join(key.to_string())
    }

    pub(crate) fn write(&self, path: &Path, bytes: &[u8]) -> Result<(), Error> {
        let staged = self.stage()?;
        staged.as_file().write_all(bytes).map_err(Error::at(path))?;
        install(staged, path)
    }

    fn unreadable(blob: Blob, path: &Path) -> impl FnOnce(io::Error) -> Error {
        move |error| match error.kind() {
            io::ErrorKind::NotFound => Error::Damaged(blob.digest),
            _ => Error::at(path)(error),
        }
    }

    /// Removes an object that does not hash to its name, so that it gets built again.
    fn expect(&self, wanted: Blob, found: Blob) -> Result<(), Error> {
        if found == wanted {
            return Ok(());
        }
        if found.digest != wanted.digest {
            // Another run may have removed it first.
            let _ = fs::remove_file(self.object_path(wanted.digest));
        }
        Err(Error::Damaged(wanted.digest))
    }

    pub(crate) fn stage(&self) -> Result<NamedTempFile, Error> {
        NamedTempFile::new_in(self.scratch()?).map_err(Error::at(&self.root))
    }

    fn scratch(&self) -> Result<&Path, Error> {
        let scratch = match self.scratch.get() {
            Some(scratch) => scratch,
            None => {
                let made = self.prepare_writing().map_err(Error::at(&self.root))?;
                self.scratch.get_or_init(|| made)
            }
        };
        Ok(scratch.dir.path())
    }

    /// Makes the directories and this run's scratch space, and clears away that of dead runs.
    fn prepare_writing(&self) -> io::Result<Scratch> {
        for name in ["objects", "steps", "files", "tmp"] {
            fs::create_dir_all(self.root.join(name))?;
        }
        let tmp = self.root.join("tmp");
        // Held while a directory exists that its owner has not locked yet.
        let gate = File::open(&tmp)?;
        gate.lock()?;
        clear_dead_runs(&tmp);
        let dir = tempfile::Builder::new().prefix(RUN).tempdir_in(&tmp)?;
        let lock = File::open(&dir)?;
        lock.lock()?;
        Ok(Scratch { dir, _lock: lock })
    }
}

fn clear_dead_runs(tmp: &Path) {
    for entry in fs::read_dir(tmp).into_iter().flatten().flatten() {
        // The store may have been put in a folder that has a `tmp` of its own.
        let is_ours = entry.file_name().to_string_lossy().starts_with(RUN);
        if is_ours && File::open(entry.path()).is_ok_and(|dir| dir.try_lock().is_ok()) {
            // Another user's leftovers may not be ours to remove.
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

fn stamp(path: &Path) -> Option<Stamp> {
    let meta = fs::metadata(path).ok()?;
    Some((meta.ino(), meta.len(), meta.ctime(), meta.ctime_nsec()))
}

fn is_long_ago(time: io::Result<SystemTime>) -> bool {
    time.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > USE_PRECISION))
}

fn install(staged: NamedTempFile, path: &Path) -> Result<(), Error> {
    staged
        .as_file()
        .set_permissions(Permissions::from_mode(0o444))
        .and_then(|()| Ok(staged.persist(path)?))
        .map(drop)
        .map_err(Error::at(path))
}

fn blob_of(hasher: &blake3::Hasher) -> Blob {
    Blob {
        digest: hasher.finalize().into(),
        size: hasher.count(),
    }
}

/// An object being written. Dropping it leaves nothing behind.
pub struct ObjectWriter<'a> {
    store: &'a Store,
    file: BufWriter<File>,
    path: tempfile::TempPath,
    hasher: blake3::Hasher,
}

impl ObjectWriter<'_> {
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.hasher.update(bytes);
        self.file
            .write_all(bytes)
            .map_err(Error::at(&self.store.root))
    }

    /// The number of bytes written so far.
    pub fn position(&self) -> u64 {
        self.hasher.count()
    }

    /// What the object would be if it ended here.
    pub fn blob(&self) -> Blob {
        blob_of(&self.hasher)
    }

    pub fn finish(self) -> Result<Blob, Error> {
        let blob = self.blob();
        let file = self
            .file
            .into_inner()
            .map_err(|error| Error::at(&self.store.root)(error.into_error()))?;
        let path = self.store.object_path(blob.digest);
        install(NamedTempFile::from_parts(file, self.path), &path)?;
        (self.store.own()).extend(stamp(&path).map(|stamp| (blob.digest, stamp)));
        Ok(blob)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streamed_and_whole_objects_agree() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let mut writer = store.writer().unwrap();
        writer.append(b"hello ").unwrap();
        writer.append(b"world").unwrap();
        let blob = writer.finish().unwrap();
        assert_eq!(store.read(blob).unwrap(), b"hello world");
        assert_eq!(store.put(b"hello world").unwrap(), blob);
    }

    #[test]
    fn a_flipped_byte_is_refused_and_the_object_removed() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let blob = store.put(b"content").unwrap();
        store
            .write(&store.object_path(blob.digest), b"cOntent")
            .unwrap();
        assert!(matches!(store.open_object(blob), Err(Error::Damaged(_))));
        assert!(!store.contains(blob));
    }

    #[test]
    fn a_dead_runs_scratch_space_goes_and_a_live_ones_stays() {
        let dir = tempfile::tempdir().unwrap();
        let live = Store::open(dir.path()).unwrap();
        let mut unfinished = live.writer().unwrap();
        let dead = dir.path().join("tmp/kbuild-run-dead");
        fs::create_dir(&dead).unwrap();
        fs::write(dead.join("half"), "x").unwrap();

        Store::open(dir.path()).unwrap().put(b"other").unwrap();
        assert!(!dead.exists());
        unfinished.append(b"still here").unwrap();
        let blob = unfinished.finish().unwrap();
        assert_eq!(live.read(blob).unwrap(), b"still here");
    }

    #[test]
    fn a_store_in_a_folder_that_had_its_own_tmp_leaves_that_alone() {
        let dir = tempfile::tempdir().unwrap();
        let theirs = ["tmp/thesis", "tmp/run-2024"].map(|name| dir.path().join(name));
        theirs.iter().try_for_each(fs::create_dir_all).unwrap();
        Store::open(dir.path()).unwrap().put(b"object").unwrap();
        assert!(theirs.iter().all(|path| path.exists()));
    }

    #[test]
    fn a_whole_file_that_was_written_to_is_not_found() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        let path = store
            .make_file("disk", |file, path| {
                file.set_len(4).map_err(Error::at(path))
            })
            .unwrap();
        assert_eq!(store.find_file("disk", 4), Some(path.clone()));
        fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
        fs::write(&path, "boot").unwrap();
        assert_eq!(store.find_file("disk", 4), None);
    }

    #[test]
    fn a_newer_format_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("format"), "kbuild store 2\n").unwrap();
        let error = Store::open(dir.path()).err().unwrap();
        assert!(error.to_string().contains("upgrade kbuild"), "{error}");
    }
}
