//! An image's way through a store, with neither a node nor a network.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use kbuild_agent::pull::{Catalog, Image, Stock, Unpacked};
use kbuild_agent::slots::delta::Index;
use kbuild_agent::slots::{ImageId, Manifest, Part, root_of};
use kbuild_store::{Blob, Digest};

use crate::images::EXAMPLE;

#[derive(Default)]
struct Bucket(RefCell<BTreeMap<Digest, Vec<u8>>>);

fn copy(file: &[u8], at: u64, bytes: &mut [u8]) -> Result<()> {
    bytes.copy_from_slice(&file[at as usize..][..bytes.len()]);
    Ok(())
}

impl Bucket {
    fn catalog(&self, image: &Image) -> Result<Catalog> {
        Catalog::parse(image, &self.0.borrow()[&image.catalog.digest])
    }

    /// Also gives how many bytes were uploaded.
    fn upload(&self, root: &[u8], uki: &[u8], earlier: Option<&Image>) -> (Image, usize) {
        let (mut stock, mut sent) = (Stock::default(), 0);
        if let Some(image) = earlier {
            stock.add(self.catalog(image).unwrap(), |_| true);
        }
        let unpacked = Unpacked {
            manifest: Manifest {
                id: ImageId {
                    root_hash: String::new(),
                    boot: None,
                },
                root_size: root.len() as u64,
                uki: Blob::of(uki),
            },
            kubernetes: None,
            superblock: b"",
            read: &|part, at, bytes| copy(if part == Part::Root { root } else { uki }, at, bytes),
        };
        let image = unpacked.pack(stock, |bytes| {
            let blob = Blob::of(&bytes);
            sent += bytes.len();
            self.0.borrow_mut().insert(blob.digest, bytes);
            Ok(blob)
        });
        (image.unwrap(), sent)
    }

    /// Gives the part as a holder of `old` writes it, and the bytes and requests that this took.
    fn fetch(&self, image: &Image, part: Part, old: &[u8]) -> Result<(Vec<u8>, usize, usize)> {
        let held = |at, bytes: &mut [u8]| copy(old, at, bytes);
        let index = Index::of(old.len() as u64, part.block(), &held)?;
        let (mut new, fetched, requests) = (Vec::new(), Cell::new(0), Cell::new(0));
        let read = |pack: &Blob, Range { start, end }: Range<u64>| {
            fetched.set(fetched.get() + (end - start) as usize);
            requests.set(requests.get() + 1);
            let all = self.0.borrow();
            let range = all[&pack.digest].get(start as usize..end as usize);
            Ok(range.unwrap_or_default().to_vec())
        };
        self.catalog(image)?
            .fetch(part, &index, &read, |batch, lacking| {
                assert_eq!(batch.at, new.len() as u64);
                new.extend_from_slice(&batch.assemble(&held, lacking)?);
                Ok(())
            })?;
        Ok((new, fetched.get(), requests.get()))
    }
}

fn noise(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn erofs_of(disk: &Path) -> Vec<u8> {
    let (file, area) = (File::open(disk).unwrap(), root_of(disk).unwrap().0);
    let mut blocks = [0; 4];
    (file.read_exact_at(&mut blocks, area.offset + 1024 + 36)).unwrap();
    let mut root = vec![0; u32::from_le_bytes(blocks) as usize * 4096];
    file.read_exact_at(&mut root, area.offset).unwrap();
    root
}

#[test]
#[ignore = "needs tests/run"]
fn one_more_file_in_a_real_root_costs_a_small_part_of_it() {
    let project = EXAMPLE.warm_checkout();
    project.write("added", noise(1, 100_000));
    let table = "[images.node]";
    project.edit(
        table,
        &format!("{table}\nfiles.'/usr/bin/added'.source = 'added'"),
    );
    let built = project.kbuild(&["images", "--json"]).ok().json();
    let new = erofs_of(built["images"][0]["path"].as_str().unwrap().as_ref());
    let (old, bucket) = (erofs_of(EXAMPLE.disk()), Bucket::default());

    let (first, _) = bucket.upload(&old, b"", None);
    let (second, uploaded) = bucket.upload(&new, b"", Some(&first));
    let (written, fetched, requests) = bucket.fetch(&second, Part::Root, &old).unwrap();
    let (fetched, size) = (fetched + second.catalog.size as usize, new.len());
    eprintln!(
        "of {size} bytes, {uploaded} were uploaded and {fetched} fetched in {requests} requests"
    );
    assert!(written == new && fetched > 100_000);
    assert!(uploaded < size / 20 && fetched < size / 20 && requests < 40);
}

#[test]
fn a_node_gets_the_same_bytes_whatever_it_holds_and_in_few_requests() {
    let (bucket, root) = (Bucket::default(), noise(1, 17 << 20));
    let uki = [noise(2, 1024), vec![0; 2048], noise(3, 100)].concat();
    let (image, _) = bucket.upload(&root, &uki, None);
    let mut pierced = root.clone();
    (pierced.iter_mut().step_by(8192)).for_each(|byte| *byte ^= 1);
    for old in [&[][..], &pierced, &root[4096..], &root] {
        let (written, _, requests) = bucket.fetch(&image, Part::Root, old).unwrap();
        assert!(written == root && requests <= 5, "{requests}");
    }
    assert_eq!(bucket.fetch(&image, Part::Uki, &[]).unwrap().0, uki);

    // Packs of which little is left are let go.
    let rest = [&root[..4096], &noise(4, 4096)].concat();
    let (next, _) = bucket.upload(&rest, &uki, Some(&image));
    assert!(next.packs.iter().all(|pack| !image.packs.contains(pack)));
    assert_eq!(bucket.fetch(&next, Part::Root, &[]).unwrap().0, rest);
}

#[test]
fn a_damaged_pack_is_named_and_a_catalog_that_does_not_fit_is_refused() {
    let (bucket, root) = (Bucket::default(), noise(1, 1 << 16));
    let damages: [fn(&mut Vec<u8>); 2] = [|it| it[40_000] ^= 1, |it| it.truncate(40_000)];
    for damage in damages {
        let (mut image, _) = bucket.upload(&root, b"", None);
        let pack = image.packs[0].digest;
        damage(bucket.0.borrow_mut().get_mut(&pack).unwrap());
        let error = bucket.fetch(&image, Part::Root, &[]).unwrap_err();
        assert!(
            error
                .to_string()
                .contains(&format!("{} is damaged", pack.short()))
        );
        assert!(bucket.fetch(&image, Part::Root, &root[4096..]).is_ok());

        image.packs[0].size -= 1;
        assert!(bucket.catalog(&image).is_err());
    }
}
