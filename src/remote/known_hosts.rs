//! `kbuild.known_hosts`: each host's key, pinned on first contact, in OpenSSH's format.
//!
//! kbuild's ssh never writes that file. It reads a copy, and notes a new key in a scratch file for that
//! host; the key is then added here, atomically and under a lock, unless another got there first.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, bail};
use kbuild_store::{Digest, atomic};

use super::shell_word;
use crate::document;

const COPY: &str = "pinned";
const MOST_BYTES: u64 = 64 << 20;

pub struct KnownHosts {
    path: PathBuf,
    scratch: tempfile::TempDir,
}

impl KnownHosts {
    pub fn open(path: &Path) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix("kbuild-ssh-").tempdir();
        let scratch = scratch.context("cannot make a temporary folder")?;
        fs_err::write(scratch.path().join(COPY), read(path)?)?;
        Ok(Self {
            path: path.into(),
            scratch,
        })
    }

    /// The file for ssh to note a new key in, and the pins as they were at the start.
    pub fn files(&self, alias: &str) -> [PathBuf; 2] {
        let own = Digest::of(alias.as_bytes()).to_string();
        [own.as_str(), COPY].map(|name| self.scratch.path().join(name))
    }

    pub fn has_all(&self, aliases: &[String]) -> Result<bool> {
        let text = read(&self.path)?;
        Ok(aliases.iter().all(|alias| !keys(&text, alias).is_empty()))
    }

    /// Pins the keys that ssh has noted for `aliases`.
    pub fn pin(&self, aliases: &[String]) -> Result<()> {
        for alias in aliases {
            let [noted, _] = self.files(alias);
            let noted = read(&noted)?;
            for key in keys(&noted, alias) {
                self.add(alias, key)?;
            }
        }
        Ok(())
    }

    fn add(&self, alias: &str, key: [&str; 2]) -> Result<()> {
        let dir = self.path.parent().unwrap_or(Path::new("."));
        let _turn = crate::committed::take_turn(dir)?;
        let text = read(&self.path)?;
        let pinned = keys(&text, alias);
        if pinned.contains(&key) {
            return Ok(());
        }
        if !pinned.is_empty() {
            return Err(self.changed(alias));
        }
        write(
            &self.path,
            text.lines().collect(),
            Some(&format!("{alias} {}", key.join(" "))),
        )
    }

    /// The error to give if what ssh `said` is that a key has changed.
    pub fn refusal(&self, aliases: &[String], said: &str) -> Option<Error> {
        let is_named = |alias: &&String| said.contains(&format!("key for {alias} has changed"));
        Some(self.changed(aliases.iter().find(is_named)?))
    }

    fn changed(&self, alias: &str) -> Error {
        let path = shell_word(&self.path.to_string_lossy());
        anyhow!(
            "the host key of {alias} has changed: either the machine was reinstalled, or another \
             is posing as it. If you expected this, forget the old key with: ssh-keygen -R {} -f {path}",
            shell_word(alias)
        )
    }
}

/// The names that have a pin, in lower case.
pub struct Pinned(BTreeSet<String>);

impl Pinned {
    pub fn read(path: &Path) -> Result<Self> {
        let text = read(path)?.to_ascii_lowercase();
        let names = text
            .lines()
            .filter_map(|line| line.split_whitespace().next());
        Ok(Self(
            names
                .flat_map(|it| it.split(','))
                .map(String::from)
                .collect(),
        ))
    }

    pub fn has(&self, alias: &str) -> bool {
        self.0.contains(alias)
    }
}

/// Forgets the keys of `alias`, and pins `key`, as `TYPE BASE64`, in their place.
pub fn repin(path: &Path, alias: &str, key: Option<&str>) -> Result<()> {
    let _turn = crate::committed::take_turn(path.parent().unwrap_or(Path::new(".")))?;
    let text = read(path)?;
    let others = text.lines().filter(|line| keys(line, alias).is_empty());
    write(
        path,
        others.collect(),
        key.map(|key| format!("{alias} {key}")).as_deref(),
    )
}

fn write<'a>(path: &Path, mut lines: Vec<&'a str>, new: Option<&'a str>) -> Result<()> {
    // In order of name, so that the file does not depend on which host answered first.
    if let Some(line) = new {
        let place = lines.iter().position(|other| *other > line);
        lines.insert(place.unwrap_or(lines.len()), line);
    }
    let text = String::from_iter(lines.into_iter().flat_map(|line| [line, "\n"]));
    Ok(atomic::write(path, text.as_bytes(), 0o644)?)
}

fn read(path: &Path) -> Result<String> {
    let name = path.display();
    let text = match document::read_regular(path, MOST_BYTES).and_then(document::text) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        text => text.with_context(|| format!("cannot read {name}"))?,
    };
    // ssh would pass over the markers, and trust the keys of both sides.
    if let Some(line) = document::conflict(&text) {
        bail!("{name}:{line}: a merge conflict is unresolved; keep one key for each host");
    }
    Ok(text)
}

/// Each type and key on a line for `alias`. A damaged line counts too, and so is never pinned over.
fn keys<'a>(text: &'a str, alias: &str) -> BTreeSet<[&'a str; 2]> {
    let key = |line: &'a str| {
        let mut words = line.split_whitespace();
        let mut names = words.next()?.split(',');
        let is_ours = names.any(|name| name.eq_ignore_ascii_case(alias));
        is_ours.then(|| [(); 2].map(|()| words.next().unwrap_or_default()))
    };
    text.lines().filter_map(key).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meet(known_hosts: &KnownHosts, alias: &str, key: &str) -> Result<()> {
        let [noted, _] = known_hosts.files(alias);
        std::fs::write(noted, format!("{alias} ssh-ed25519 {key}\n")).unwrap();
        known_hosts.pin(&[alias.into()])
    }

    #[test]
    fn parallel_first_contacts_all_count_and_the_first_key_wins() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("known_hosts");
        std::fs::write(&path, "\u{feff}# ours\r\nA.demo ssh-ed25519 OLD").unwrap();
        let late = KnownHosts::open(&path).unwrap();
        std::thread::scope(|scope| {
            for n in 0..16 {
                let own = KnownHosts::open(&path).unwrap();
                scope.spawn(move || meet(&own, &format!("h{n}.demo"), "KEY").unwrap());
            }
        });
        meet(&late, "h1.demo", "KEY").unwrap();
        for alias in ["h2.demo", "a.demo"] {
            let refused = meet(&late, alias, "OTHER").unwrap_err().to_string();
            assert!(refused.contains(&format!("ssh-keygen -R {alias} -f")));
        }
        let text = std::fs::read_to_string(path).unwrap();
        assert!(text.lines().count() == 18 && text.lines().is_sorted());
    }
}
