//! A project as it is in a git commit. The work tree and the index are neither read nor changed.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Component, Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use crate::cluster::{Cluster, Invalid};
use crate::lock::{self, Lock};
use crate::metal::record::{self, Record};
use crate::secrets::{self, Secrets};
use crate::spec::{self, Files, Listed, Severity, Visit};

const SIZE_LIMIT: u64 = 256 << 20;
const COMMIT_ALL: &str = "commit every file that the spec names";

pub struct Snapshot {
    pub cluster: Cluster,
    pub lock: Option<Lock>,
    /// For versions and public halves.
    pub secrets: Secrets,
}

/// The caller named something that is no commit here.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoSuchCommit(String);

/// `spec` is the spec's path in the work tree, or its folder. `None` if the commit has no such spec.
pub fn project_at(spec: &Path, reference: &str) -> Result<Option<Snapshot>> {
    let spec = match spec.is_dir() {
        true => fs_err::canonicalize(spec)?.join(spec::FILE_NAME),
        false => std::path::absolute(spec)?,
    };
    let (dir, name) = (spec.parent().zip(spec.file_name())).context("the spec is not a file")?;
    let tree = Tree::open(dir, reference)?;
    let Some(bytes) = tree.file(name.as_ref())? else {
        return Ok(None);
    };
    let checked = spec::parse(&format!("{reference}:{}", name.display()), &bytes, &tree);
    let Some(mut cluster) = checked.value else {
        let errors = checked.diagnostics.iter();
        let errors = errors.filter(|found| found.severity == Severity::Error);
        let errors: Vec<_> = errors.take(5).map(|found| found.render(false)).collect();
        bail!(
            "the spec in {reference} is not valid; compare with another commit\n{}",
            errors.join("\n")
        );
    };

    let copy = tempfile::tempdir()?;
    for (path, blob) in tree.list(&[lock::FILE_NAME, secrets::FOLDER])? {
        let target = copy.path().join(&path);
        // For a path, git would read its whole folder anew each time.
        let bytes = match blob {
            Some(id) => tree.object(&id, &path.to_string_lossy(), "blob")?,
            None => tree.file(&path)?,
        };
        if let Some((bytes, parent)) = bytes.zip(target.parent()) {
            fs_err::create_dir_all(parent)?;
            fs_err::write(&target, bytes)?;
        }
    }
    let unreadable = |what: &str| format!("cannot read {what} as it is in {reference}");
    let lock = lock::read(copy.path()).with_context(|| unreadable(lock::FILE_NAME))?;
    if let Some(lock) = &lock {
        lock.pin_pools(&mut cluster);
    }
    Ok(Some(Snapshot {
        lock,
        secrets: Secrets::read(&copy.path().join(secrets::FOLDER), &cluster.name)
            .with_context(|| unreadable(secrets::FOLDER))?,
        cluster,
    }))
}

pub(crate) fn git(dir: &Path) -> Command {
    let mut git = Command::new("git");
    git.current_dir(dir).arg("--no-optional-locks");
    git.stdin(Stdio::null());
    git
}

/// What git printed, or else its complaint.
fn ask(dir: &Path, args: &[&str]) -> Result<Result<String, String>> {
    let output = git(dir).args(args).output();
    let output = output.context("cannot run git; install it to compare with a commit")?;
    let text = |bytes| {
        String::from_utf8_lossy(bytes)
            .trim_end_matches('\n')
            .to_owned()
    };
    Ok(match output.status.success() {
        true => Ok(text(&output.stdout)),
        false => Err(text(&output.stderr)),
    })
}

/// One commit's files, read on demand through one git process.
struct Tree {
    dir: PathBuf,
    /// `dir`, from the top of the repository.
    prefix: PathBuf,
    commit: String,
    reader: RefCell<(Child, BufReader<ChildStdout>)>,
}

impl Tree {
    fn open(dir: &Path, reference: &str) -> Result<Self> {
        let prefix = ask(dir, &["rev-parse", "--show-prefix"])?
            .map_err(|why| NoSuchCommit(format!("cannot look for {reference:?} in git: {why}")))?;
        let peeled = format!("{reference}^{{commit}}");
        let verify = ["rev-parse", "--verify", "--end-of-options", &peeled];
        let commit = ask(dir, &verify)?.map_err(|_| {
            NoSuchCommit(format!(
                "{reference:?} is not a commit of this repository; check the name, or fetch it \
                 (a shallow clone, as CI makes, has no other branch)"
            ))
        })?;
        let mut child = git(dir)
            .args(["cat-file", "--batch", "--follow-symlinks"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(child.stdout.take().context("git has no output")?);
        Ok(Self {
            dir: dir.to_owned(),
            prefix: prefix.into(),
            commit,
            reader: RefCell::new((child, output)),
        })
    }

    /// The files at or below `names`, relative to the spec's folder, with the IDs of those that are no links.
    fn list(&self, names: &[&str]) -> Result<Vec<(PathBuf, Option<String>)>> {
        let args = ["ls-tree", "-r", "-z", &self.commit, "--"];
        let listed = ask(&self.dir, &[&args, names].concat())?.map_err(anyhow::Error::msg)?;
        let entries = listed.split_terminator('\0').filter_map(|entry| {
            // "MODE KIND ID\tPATH"
            let (head, path) = entry.split_once('\t')?;
            let id = head.rsplit(' ').next().filter(|_| head.starts_with("100"));
            Some((PathBuf::from(path), id.map(String::from)))
        });
        let is_plain = |part: Component| matches!(part, Component::Normal(_));
        Ok(entries
            .filter(|(path, _)| path.components().all(is_plain))
            .collect())
    }

    /// `None` unless `path`, which is relative to the spec's folder, leads to a file of the commit.
    fn file(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        self.at(path, "blob")
    }

    /// Each entry's mode, name and ID, or `None` unless `path` leads to a folder of the commit.
    fn folder(&self, path: &Path) -> Result<Option<Vec<[String; 3]>>> {
        let Some(tree) = self.at(path, "tree")? else {
            return Ok(None);
        };
        let (mut rest, mut entries) = (&tree[..], Vec::new());
        // "MODE NAME\0" and the ID's bytes.
        while let Some(end) = rest.iter().position(|byte| *byte == 0) {
            let head = str::from_utf8(&rest[..end]).context("a name in it is not UTF-8")?;
            let tail = rest[end + 1..].split_at_checked(self.commit.len() / 2);
            let ((mode, name), (id, tail)) =
                head.split_once(' ').zip(tail).context("it is damaged")?;
            entries.push([mode.to_owned(), name.to_owned(), hex::encode(id)]);
            rest = tail;
        }
        Ok(Some(entries))
    }

    /// `None` for a submodule, whose files the commit does not hold.
    fn listed(&self, path: &Path, mode: &str, id: &str) -> Result<Option<Listed>> {
        let bytes = match mode {
            "160000" => return Ok(None),
            "40000" => return Ok(Some(Listed::Folder)),
            "120000" if self.at(path, "tree")?.is_some() => return Ok(Some(Listed::Folder)),
            "120000" => self.file(path)?,
            _ => self.object(id, &path.to_string_lossy(), "blob")?,
        };
        Ok(Some(Listed::File {
            bytes: bytes.context("it leads to no file of that commit")?.into(),
            is_executable: mode == "100755",
        }))
    }

    fn at(&self, path: &Path, kind: &str) -> Result<Option<Vec<u8>>> {
        let path = self.prefix.join(path);
        let mut from_top = PathBuf::new();
        for part in path.components() {
            match part {
                Component::Normal(name) => from_top.push(name),
                Component::CurDir => {}
                Component::ParentDir if from_top.pop() => {}
                _ => return Ok(None),
            }
        }
        let Some(name) = from_top
            .to_str()
            .filter(|name| !name.contains(['\n', '\r', '\0']))
        else {
            return Ok(None);
        };
        self.object(&format!("{}:{name}", self.commit), name, kind)
    }

    /// `None` unless git takes `object` for one of that `kind`. `name` is for messages.
    fn object(&self, object: &str, name: &str, kind: &str) -> Result<Option<Vec<u8>>> {
        let (child, output) = &mut *self.reader.borrow_mut();
        let input = child.stdin.as_mut().context("git has stopped")?;
        input.write_all(format!("{object}\n").as_bytes())?;
        let mut head = String::new();
        ensure!(output.read_line(&mut head)? > 0, "git has stopped");
        // "ID blob SIZE", "dangling SIZE" and the like come before that many bytes and a line end.
        let mut words = head.split_whitespace().rev();
        let Some(size) = words.next().and_then(|size| size.parse::<u64>().ok()) else {
            return Ok(None);
        };
        if size > SIZE_LIMIT {
            child.stdin = None;
            bail!("{name} is larger than {} MiB", SIZE_LIMIT >> 20);
        }
        let mut bytes = Vec::new();
        let read = output.take(size + 1).read_to_end(&mut bytes)?;
        ensure!(read as u64 == size + 1, "git has stopped");
        bytes.pop();
        Ok((words.next() == Some(kind)).then_some(bytes))
    }
}

impl Files for Tree {
    fn record(&self) -> Result<Record, Invalid> {
        let bytes = self.file(Path::new(record::NAME));
        let record = bytes.and_then(|it| it.map(|it| Record::parse(&it)).transpose());
        (record.map(Option::unwrap_or_default)).map_err(spec::unreadable_record)
    }

    fn is_here(&self, path: &Path) -> bool {
        spec::tidied(&self.prefix.join(path)) == self.prefix
    }

    fn read(&self, path: &Path) -> Result<Arc<[u8]>, Invalid> {
        let cause = match self.file(path) {
            Ok(Some(bytes)) => return Ok(bytes.into()),
            Ok(None) => format!("{path:?} is not a file of that commit"),
            Err(error) => format!("{path:?} cannot be read: {error:#}"),
        };
        Err(Invalid::new(cause, COMMIT_ALL))
    }

    fn list(&self, path: &Path, visit: &mut Visit) -> Result<(), Invalid> {
        let unreadable = |path: &Path, error: anyhow::Error| {
            Invalid::new(format!("{path:?} cannot be read: {error:#}"), COMMIT_ALL)
        };
        let entries = self.folder(path);
        let entries = entries.and_then(|found| found.context("it is no folder of that commit"));
        for [mode, name, id] in entries.map_err(|error| unreadable(path, error))? {
            let inner = path.join(&name);
            let listed = self.listed(&inner, &mode, &id);
            if let Some(listed) = listed.map_err(|error| unreadable(&inner, error))? {
                visit(&name, listed)?;
            }
        }
        Ok(())
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        let (child, _) = self.reader.get_mut();
        let _ = child.kill();
        let _ = child.wait();
    }
}
