//! Opening and changing secrets, while no other run can.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kbuild_store::{Progress, Unit, atomic, map_in_order};

use super::format::{self, FORMAT, Index};
use super::keys::{Identity, Recipients, fingerprint_of};
use super::{Entry, Generation, INDEX, KeyFile, Listing, Name, Secret, Secrets, Version};
use crate::cluster::Recipient;

/// Where a cluster's secrets are, and who may open them.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub dir: &'a Path,
    pub cluster: &'a str,
    /// With none, the folder keeps those it has, and a new one takes the key file's.
    pub recipients: &'a [Recipient],
    /// Absent for a user who has no place for one.
    pub key_file: Option<&'a Path>,
}

pub struct NewSecret {
    pub name: Name,
    /// Kept in clear. May be empty.
    pub public: String,
    pub value: Secret,
}

pub struct Editor<'a> {
    access: Access<'a>,
    progress: &'a dyn Progress,
    secrets: Secrets,
    recipients: Recipients,
    key_file: KeyFile<'a>,
    _lock: File,
}

impl<'a> Editor<'a> {
    /// Waits for other runs, then reads the folder, or starts one for a new cluster.
    pub fn open(access: Access<'a>, progress: &'a dyn Progress) -> Result<Self> {
        let dir = access.dir;
        fs_err::create_dir_all(dir)?;
        let lock = crate::committed::take_turn(dir)?;
        let listing = Listing::of(dir)?;
        let secrets = Secrets::load(dir, access.cluster, &listing)?;
        listing.leftovers.iter().try_for_each(fs_err::remove_file)?;
        let recipients = match secrets.recipients(access.recipients)? {
            Some(recipients) => recipients,
            None => own_recipients(access, progress)?,
        };
        let mut editor = Self {
            access,
            progress,
            secrets,
            recipients,
            key_file: KeyFile::new(access),
            _lock: lock,
        };
        if editor.secrets.index.is_none() {
            editor.warn_if_left_out();
            editor.change_index(|_| {})?;
        }
        Ok(editor)
    }

    pub fn secrets(&self) -> &Secrets {
        &self.secrets
    }

    /// The secret's current value. This takes the key.
    pub fn reveal(&self, name: &Name) -> Result<Secret> {
        self.unseal(name, self.secrets.require(name)?.current())
    }

    /// Keeps a secret, under a new version, in place of any that has its name.
    pub fn put(&mut self, new: NewSecret) -> Result<()> {
        let written = self.write_new(new)?;
        self.secrets.entries.extend([written]);
        Ok(())
    }

    /// Gives a secret one more generation, which is trusted but not in use.
    pub fn add_generation(&mut self, new: NewSecret) -> Result<()> {
        let entry = self.secrets.require(&new.name)?;
        let mut generations = self.reseal(&new.name, entry)?;
        generations.push(self.generation(new.public, &new.value)?);
        let written = self.write(new.name, entry.current.clone(), generations)?;
        self.secrets.entries.extend([written]);
        Ok(())
    }

    /// Puts a secret's newest generation to use, and keeps the others or not.
    pub fn use_newest(&mut self, name: &Name, keeps_others: bool) -> Result<()> {
        let entry = self.secrets.require(name)?;
        let newest = entry.versions().last().unwrap_or(&entry.current).clone();
        if entry.current == newest && (keeps_others || entry.generations.len() == 1) {
            return Ok(());
        }
        let mut generations = self.reseal(name, entry)?;
        generations.retain(|one| keeps_others || one.version == newest);
        let written = self.write(name.clone(), newest, generations)?;
        self.secrets.entries.extend([written]);
        Ok(())
    }

    pub fn remove(&mut self, name: &Name) -> Result<()> {
        fs_err::remove_file(self.secrets.path(name))?;
        self.secrets.entries.remove(name);
        Ok(())
    }

    /// Makes and [`put`](Self::put)s a secret for each item, on all cores.
    pub fn put_each<T: Sync>(
        &mut self,
        items: &[T],
        make: impl Fn(&T) -> Result<NewSecret> + Sync,
    ) -> Result<()> {
        let written = map_in_order(items, |item| self.write_new(make(item)?))?;
        self.secrets.entries.extend(written);
        Ok(())
    }

    /// From now on, the folder is refused if it lacks one of these, which it must hold.
    pub fn mark_irreplaceable(&mut self, names: &[Name]) -> Result<()> {
        for name in names {
            self.secrets.require(name)?;
        }
        self.change_index(|index| index.irreplaceable.extend(names.iter().cloned()))
    }

    /// Re-encrypts what is sealed to other recipients; versions stay. This comes last because the
    /// user's own key may be among those that go.
    pub fn finish(mut self) -> Result<Secrets> {
        let fingerprint = self.recipients.fingerprint();
        let entries = self.secrets.entries.iter();
        let stale = Vec::from_iter(entries.filter(|(_, entry)| entry.sealed_to != fingerprint));
        if !stale.is_empty() {
            // Nothing is written unless all can be.
            let mut resealed = map_in_order(&stale, |(name, entry)| {
                anyhow::Ok((*name, &entry.current, self.reseal(name, entry)?))
            })?;
            self.check_someone_remains()?;
            self.warn_if_left_out();
            let mut record = None;
            let exposed = stale.iter().filter(|(_, entry)| self.is_exposed(entry));
            if let Some(new) = self.secrets.exposing(exposed.clone().copied())? {
                resealed.retain(|(name, ..)| **name != new.name);
                record = Some(self.write_new(new)?);
            }
            if exposed.count() > 0 {
                self.progress.warn(
                    "a recipient who was removed can still open the copies in version control; \
                     `kbuild certs list` says what to replace",
                );
            }
            let label = "Re-encrypting secrets for the changed recipients";
            let task = (self.progress).task(label, resealed.len() as u64, Unit::Items);
            let written = map_in_order(&resealed, |&(name, current, ref generations)| {
                task.advance(1);
                self.write(name.clone(), current.clone(), generations.clone())
            })?;
            (self.secrets.entries).extend(written.into_iter().chain(record));
        }
        let recipients = self.recipients.texts().clone();
        self.change_index(|index| index.recipients = recipients)?;
        Ok(self.secrets)
    }

    /// Whether somebody who is no recipient now may open a file that is not sealed to these.
    fn is_exposed(&self, entry: &Entry) -> bool {
        self.secrets.index.as_ref().is_some_and(|index| {
            // Another branch's file has that branch's list, which only its fingerprint tells of.
            let is_from_elsewhere = entry.sealed_to != fingerprint_of(&index.recipients);
            !index.recipients.is_subset(self.recipients.texts())
                || (is_from_elsewhere && self.secrets.has_exposed())
        })
    }

    /// Nothing shows that anybody holds the key of a recipient who is new.
    fn check_someone_remains(&self) -> Result<()> {
        let listed = self.recipients.texts();
        let index = self.secrets.index.as_ref();
        ensure!(
            index.is_none_or(|it| !it.recipients.is_disjoint(listed))
                || self.own_keys().iter().any(|key| listed.contains(key)),
            "secrets.recipients has neither your key nor any that {} lists, so one mistake would \
             lock everybody out; keep one of those for now, and let a new recipient remove it",
            self.access.dir.join(INDEX).display()
        );
        Ok(())
    }

    fn reseal(&self, name: &Name, entry: &Entry) -> Result<Vec<Generation>> {
        let mut generations = entry.generations.clone();
        for generation in &mut generations {
            generation.sealed = self.recipients.seal(&self.unseal(name, generation)?)?;
        }
        Ok(generations)
    }

    fn unseal(&self, name: &Name, generation: &Generation) -> Result<Secret> {
        self.key_file.unseal(&self.secrets, name, generation)
    }

    fn own_keys(&self) -> &[String] {
        self.key_file.public().unwrap_or_default()
    }

    fn warn_if_left_out(&self) {
        let own = self.own_keys();
        if !own.iter().any(|key| self.recipients.texts().contains(key)) {
            let key = own.first().map_or("your public key", String::as_str);
            self.progress.warn(&format!(
                "secrets.recipients lacks {key}, so later changes to the secrets need \
                 KBUILD_KEY_FILE set to a recipient's key"
            ));
        }
    }

    fn generation(&self, public: String, value: &Secret) -> Result<Generation> {
        Ok(Generation {
            version: Version::random()?,
            public,
            sealed: self.recipients.seal(value)?,
        })
    }

    fn write_new(&self, new: NewSecret) -> Result<(Name, Entry)> {
        let generation = self.generation(new.public, &new.value)?;
        self.write(new.name, generation.version.clone(), vec![generation])
    }

    fn write(
        &self,
        name: Name,
        current: Version,
        generations: Vec<Generation>,
    ) -> Result<(Name, Entry)> {
        self.check_someone_remains()?;
        let entry = Entry {
            format: FORMAT,
            sealed_to: self.recipients.fingerprint(),
            current,
            generations,
        };
        let path = self.secrets.path(&name);
        path.parent().map(fs_err::create_dir_all).transpose()?;
        atomic::write(&path, format::render(&entry)?.as_bytes(), 0o644)?;
        Ok((name, entry))
    }

    fn change_index(&mut self, change: impl FnOnce(&mut Index)) -> Result<()> {
        let mut index = self.secrets.index.clone().unwrap_or_else(|| Index {
            format: FORMAT,
            cluster: self.access.cluster.to_owned(),
            recipients: self.recipients.texts().clone(),
            irreplaceable: Default::default(),
        });
        change(&mut index);
        if self.secrets.index.as_ref() != Some(&index) {
            let path = self.access.dir.join(INDEX);
            atomic::write(&path, format::render(&index)?.as_bytes(), 0o644)?;
            self.secrets.index = Some(index);
        }
        Ok(())
    }
}

fn own_recipients(access: Access, progress: &dyn Progress) -> Result<Recipients> {
    let key_file = access.key_file.context(
        "a new cluster needs a key for its secrets; set KBUILD_KEY_FILE, or list secrets.recipients",
    )?;
    let is_new = !key_file.exists();
    let identity = Identity::read_or_make(key_file)?;
    if is_new {
        progress.warn(&format!(
            "made the key {}; back it up, because nothing else opens {}",
            key_file.display(),
            access.dir.display()
        ));
    }
    Recipients::parse(identity.public())
}
