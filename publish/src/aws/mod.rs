//! AMIs in one region.

mod api;
pub mod groups;
mod image;
pub mod route53;
mod snapshot;
mod users;
mod variables;

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use kbuild_store::{Digest, Unit};
use serde::Serialize;
use serde_json::Value;

use crate::{Label, Owned, Provider, Session, Upload};
use api::{Api, items, unless};
use image::Image;

/// Of EC2's 50, four are kbuild's.
const MOST_TAGS: usize = 46;
const MOST_GIB: u64 = 65_536;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Settings {
    /// Such as `eu-west-1`, `cn-north-1` or `us-gov-west-1`. Required.
    pub region: String,
    /// `https://HOST[:PORT]` of a server that answers for EC2, EBS and Auto Scaling alike.
    /// Default: what `AWS_ENDPOINT_URL` or the profile says, or else the region's own.
    pub endpoint: Option<String>,
    /// The ARN of a KMS key in this region, which encrypts the snapshot. Default: as the account does.
    pub kms_key: Option<String>,
    /// More tags for the image and its snapshot. Default: none.
    pub tags: BTreeMap<String, String>,
}

pub fn open(settings: &Settings, session: Session) -> Result<Box<dyn Provider>> {
    ensure!(
        settings.tags.len() <= MOST_TAGS,
        "`tags` has {} entries, and EC2 has room for {MOST_TAGS}",
        settings.tags.len()
    );
    for (key, value) in &settings.tags {
        let ours = [Label::OWNER_KEY, Label::HASH_KEY, snapshot::SEALED_KEY];
        ensure!(
            !ours.contains(&key.as_str()) && !key.to_lowercase().starts_with("aws:"),
            "the tag {key:?} is reserved; give it another name"
        );
        ensure!(
            (1..=127).contains(&key.chars().count()) && value.chars().count() <= 255,
            "the tag {key:?} does not fit: a name has 1 to 127 characters, and a value up to 255"
        );
    }
    if let Some(key) = &settings.kms_key {
        let region = &settings.region;
        ensure!(
            key.starts_with("arn:")
                && key.contains(&format!(":kms:{region}:"))
                && key.contains(":key/"),
            "`kms_key` is {key:?}; make it the ARN of a key in {region}, \
             as in arn:aws:kms:{region}:ACCOUNT:key/ID"
        );
    }
    Ok(Box::new(Aws {
        api: Api::new(&settings.region, settings.endpoint.as_deref(), session)?,
        settings: settings.clone(),
    }))
}

struct Aws {
    api: Api,
    settings: Settings,
}

impl Provider for Aws {
    fn find(&self, hash: Digest) -> Result<Option<String>> {
        let owner = self.api.session.owner.clone();
        let mut found = self.images(&Label { owner, hash }.name())?.into_iter();
        let found = found.find(|it| it.hash == Some(hash) && it.state == "available");
        Ok(found.map(|image| image.id))
    }

    fn publish(&self, upload: &Upload) -> Result<String> {
        match self.image(&upload.label)? {
            Some(image) if image.state == "available" => return Ok(image.id),
            Some(image) if image.has_failed() => {
                self.remove(&image)?;
                self.create(upload)?;
            }
            Some(_) => {}
            None => self.create(upload)?,
        }
        let image = self.available(&upload.label)?;
        if let Err(error) = self.tidy(&image, upload) {
            let warning = format!("{} is ready, but {error:#}", image.id);
            self.api.session.progress.warn(&warning);
        }
        Ok(image.id)
    }

    fn list(&self) -> Result<Vec<Owned>> {
        let (mut images, snapshots) = (self.images("kbuild-*")?, self.snapshots(None)?);
        images.retain(|image| image.hash.is_some());
        let mut owned = Vec::from_iter(images.iter().filter_map(|image| {
            Some(Owned {
                id: image.id.clone(),
                hash: image.hash?,
                created: image.created,
                is_ready: matches!(&*image.state, "available" | "disabled"),
            })
        }));
        for snapshot in &snapshots {
            let mut of_hash = images.iter().filter(|it| it.hash == Some(snapshot.hash));
            if !of_hash.any(|image| image.stands_on(snapshot, &snapshots)) {
                owned.push(Owned {
                    id: snapshot.id.clone(),
                    hash: snapshot.hash,
                    created: snapshot.created,
                    is_ready: false,
                });
            }
        }
        Ok(owned)
    }

    fn users(&self, images: &[Owned]) -> Result<BTreeMap<String, Vec<String>>> {
        users::of(self, images)
    }

    fn delete(&self, owned: &Owned) -> Result<()> {
        let is_it = |id: &str, hash| id == owned.id && hash == Some(owned.hash);
        if (self.snapshots(None)?.iter()).any(|it| is_it(&it.id, Some(it.hash))) {
            return self.delete_snapshot(&owned.id);
        }
        let images = self.images("kbuild-*")?;
        let found = images.iter().find(|it| is_it(&it.id, it.hash));
        found.map_or(Ok(()), |image| self.remove(image))
    }
}

impl Aws {
    fn create(&self, upload: &Upload) -> Result<()> {
        ensure!(
            upload.source.disk().size() <= MOST_GIB * snapshot::GIB,
            "the disk is larger than EBS's {MOST_GIB} GiB; lower images.{}.disk_size",
            upload.name
        );
        let registration = self.registration(upload)?;
        let register = |snapshot: String| {
            self.once_known(&upload.label, || self.register(&registration, &snapshot))
        };
        match self.whole_snapshot(upload).and_then(register) {
            // A run that finished first may have removed the snapshot that this one was writing.
            Err(error) if !self.image(&upload.label).is_ok_and(|it| it.is_some()) => Err(error),
            _ => Ok(()),
        }
    }

    fn available(&self, label: &Label) -> Result<Image> {
        let (session, region) = (&self.api.session, &self.api.region);
        let what = format!("the image in {region}");
        let _task = (session.progress).task(&format!("Waiting for {what}"), 0, Unit::Items);
        // A new image takes a moment to be listed.
        session.wait(&what, || match self.image(label)? {
            Some(image) if image.state == "available" => Ok(Some(image)),
            Some(image) if image.state == "disabled" => bail!(
                "{} in {region} is disabled; enable it, or deregister it",
                image.id
            ),
            Some(image) if image.has_failed() => {
                let rest = match self.remove(&image) {
                    Ok(()) => "it was removed".into(),
                    Err(error) => format!("{error:#}"),
                };
                bail!("{} failed in {region}: {}; {rest}", image.id, image.reason)
            }
            _ => Ok(None),
        })
    }

    /// Removes the snapshots that other attempts at the image left.
    fn tidy(&self, image: &Image, upload: &Upload) -> Result<()> {
        let ours = self.snapshots(image.hash)?;
        for spare in ours.iter().filter(|it| !image.stands_on(it, &ours)) {
            self.delete_snapshot(&spare.id)?;
        }
        // Look-alikes drop the tags that RegisterImage is given.
        match image.is_tagged {
            true => Ok(()),
            false => self.add_tags(&image.id, &self.tags(upload)),
        }
    }

    fn remove(&self, image: &Image) -> Result<()> {
        let ours = self.snapshots(image.hash)?;
        let mut others = self.images("*")?;
        others.retain(|other| other.id != image.id);
        self.deregister(&image.id)?;
        for snapshot in ours.iter().filter(|it| image.stands_on(it, &ours)) {
            if others.iter().any(|it| it.snapshots.contains(&snapshot.id)) {
                continue;
            }
            // EC2 takes a moment to see that the image is gone.
            let what = format!("{} to be free", snapshot.id);
            (self.api.session).wait(&what, || {
                unless(
                    &["InvalidSnapshot.InUse"],
                    self.delete_snapshot(&snapshot.id),
                )
            })?;
        }
        Ok(())
    }

    fn tags(&self, upload: &Upload) -> Vec<(String, String)> {
        let mut tags = BTreeMap::from([("Name".to_owned(), upload.name.to_owned())]);
        tags.extend(self.settings.tags.clone());
        tags.extend(upload.label.tags().map(|(key, value)| (key.into(), value)));
        tags.into_iter().collect()
    }

    fn add_tags(&self, id: &str, tags: &[(String, String)]) -> Result<()> {
        let parameters = tag_parameters("Tag", tags);
        let mut asked = borrowed(&parameters);
        asked.push(("ResourceId.1", id));
        self.api.ec2("CreateTags", &asked).map(drop)
    }
}

fn tag<'a>(item: &'a Value, key: &str) -> Option<&'a str> {
    let found = items(&item["tagSet"]).iter().find(|tag| tag["key"] == key);
    found?["value"].as_str()
}

fn tag_parameters(list: &str, tags: &[(String, String)]) -> Vec<(String, String)> {
    Vec::from_iter(tags.iter().zip(1..).flat_map(|((key, value), number)| {
        [
            (format!("{list}.{number}.Key"), key.clone()),
            (format!("{list}.{number}.Value"), value.clone()),
        ]
    }))
}

fn borrowed(pairs: &[(String, String)]) -> Vec<(&str, &str)> {
    Vec::from_iter(pairs.iter().map(|(key, value)| (&**key, &**value)))
}
