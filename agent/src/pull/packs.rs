//! An image in the store: its blocks in packs, and a catalog of which block lies where.
//!
//! Images share packs, so only new blocks are uploaded. A node reads just the ranges that it lacks.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use kbuild_store::Blob;
use serde::{Deserialize, Serialize};

use super::signed;
use crate::slots::delta::{BATCH, Batch, Index, Mark, Matcher, in_batches, mark};
use crate::slots::{Manifest, Part};
use crate::versioned;

const PACK_BYTES: usize = 8 << 20;
/// Reading this much in vain is quicker than another request.
const LONGEST_GAP: u64 = 64 << 10;
const MAX_CATALOG_BYTES: u64 = 256 << 20;
const PARTS: [Part; 2] = [Part::Uki, Part::Root];

/// What a release says of its image.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    pub manifest: Manifest,
    pub kubernetes: Option<String>,
    pub catalog: Blob,
    pub packs: Vec<Blob>,
}

impl Image {
    pub fn objects(&self) -> impl Iterator<Item = Blob> {
        self.packs.iter().copied().chain([self.catalog])
    }
}

#[derive(Serialize, Deserialize)]
struct Document {
    /// dm-verity's, in hex.
    superblock: String,
    uki: Listing,
    root: Listing,
}

#[derive(Serialize, Deserialize)]
struct Listing {
    index: Index,
    /// Each is so many blocks in a row, from a place.
    runs: Vec<(Place, u64)>,
}

/// The number of one of [`Image::packs`], and a position in it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Place(usize, u64);

struct Block {
    mark: Mark,
    length: usize,
    pack: Blob,
    offset: u64,
}

impl Block {
    fn end(&self) -> u64 {
        self.offset + self.length as u64
    }
}

fn size_of(manifest: &Manifest, part: Part) -> u64 {
    match part {
        Part::Root => manifest.root_size,
        Part::Uki => manifest.uki.size,
    }
}

pub struct Catalog {
    pub superblock: Vec<u8>,
    uki: Vec<Block>,
    root: Vec<Block>,
}

/// Gives a range of a pack.
pub type ReadPack<'a> = &'a dyn Fn(&Blob, Range<u64>) -> Result<Vec<u8>>;

impl Catalog {
    pub fn parse(image: &Image, bytes: &[u8]) -> Result<Self> {
        let document: Document = versioned::parse("the image's catalog", bytes, signed::VERSION)?;
        let blocks = |part: Part, listing: &Listing| {
            let (size, step) = (size_of(&image.manifest, part), part.block() as u64);
            let places = listing.runs.iter().flat_map(|&(Place(pack, at), count)| {
                (0..count).map(move |index| Place(pack, at.saturating_add(index * step)))
            });
            let starts = (0..size).step_by(part.block());
            let all = listing.index.marks().ok()?.into_iter().zip(places);
            let all = all.zip(starts).map(|((mark, Place(pack, offset)), at)| {
                let (pack, length) = (*image.packs.get(pack)?, step.min(size - at));
                (offset.checked_add(length)? <= pack.size).then_some(Block {
                    length: length as usize,
                    mark,
                    pack,
                    offset,
                })
            });
            let all = all.collect::<Option<Vec<_>>>()?;
            (all.len() as u64 == size.div_ceil(step)).then_some(all)
        };
        let misfit = "the image's catalog does not fit its packs";
        Ok(Self {
            superblock: hex::decode(&document.superblock).context(misfit)?,
            uki: blocks(Part::Uki, &document.uki).context(misfit)?,
            root: blocks(Part::Root, &document.root).context(misfit)?,
        })
    }

    /// Gives `fill` each batch of a part, with the bytes that a holder of `held` lacks.
    pub fn fetch(
        &self,
        part: Part,
        held: &Index,
        read: ReadPack,
        mut fill: impl FnMut(Batch, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let matcher = Matcher::new(held, part.block())?;
        let all = match part {
            Part::Root => &self.root,
            Part::Uki => &self.uki,
        };
        let batches = all.chunks(BATCH as usize / part.block());
        for (at, blocks) in (0..).step_by(BATCH as usize).zip(batches) {
            let marks = blocks.iter().map(|block| (block.mark, block.length));
            let (batch, lacking) = matcher.batch_of(at, marks);
            let lacking = Vec::from_iter(lacking.into_iter().map(|index| &blocks[index]));
            fill(batch, &read_blocks(&lacking, read)?)?;
        }
        Ok(())
    }
}

/// Their bytes, one after the other. Those that lie near each other share a request.
fn read_blocks(blocks: &[&Block], read: ReadPack) -> Result<Vec<u8>> {
    let (mut placed, mut size) = (Vec::new(), 0);
    for block in blocks {
        placed.push((*block, size));
        size += block.length;
    }
    placed.sort_by_key(|(block, _)| (block.pack.digest, block.offset));
    let mut all = vec![0; size];
    let is_near =
        |a: &Block, b: &Block| a.pack == b.pack && b.offset.saturating_sub(a.end()) <= LONGEST_GAP;
    for span in placed.chunk_by(|a, b| is_near(a.0, b.0)) {
        let (first, last) = (span[0].0, span[span.len() - 1].0);
        let bytes = read(&first.pack, first.offset..last.end())?;
        for &(block, at) in span {
            let from = (block.offset - first.offset) as usize;
            let found = bytes.get(from..from + block.length);
            let found = found.filter(|it| mark(it) == block.mark).with_context(|| {
                format!(
                    "pack {} is damaged in the store; `kbuild reapply --retry` uploads it again",
                    block.pack.digest.short()
                )
            })?;
            all[at..at + block.length].copy_from_slice(found);
        }
    }
    Ok(all)
}

/// The blocks that a store has already.
#[derive(Default)]
pub struct Stock(HashMap<Mark, Block>);

impl Stock {
    pub fn add(&mut self, catalog: Catalog, is_sound: impl Fn(&Blob) -> bool) {
        let blocks = catalog.uki.into_iter().chain(catalog.root);
        for block in blocks.filter(|block| is_sound(&block.pack)) {
            self.0.entry(block.mark).or_insert(block);
        }
    }

    /// The packs worth keeping for these blocks, and where they hold them. A pack of which little is
    /// left is given up, or the store would grow for ever.
    fn share<'a>(
        mut self,
        marks: impl Iterator<Item = &'a Mark>,
    ) -> (Vec<Blob>, HashMap<Mark, Place>) {
        let mut used = BTreeMap::<_, Vec<Block>>::new();
        for block in marks.filter_map(|mark| self.0.remove(mark)) {
            used.entry(block.pack.digest).or_default().push(block);
        }
        let (mut packs, mut places) = (Vec::new(), HashMap::new());
        for blocks in used.into_values() {
            let bytes: u64 = blocks.iter().map(|block| block.length as u64).sum();
            if bytes >= blocks[0].pack.size / 4 {
                let place = |block: &Block| (block.mark, Place(packs.len(), block.offset));
                places.extend(blocks.iter().map(place));
                packs.push(blocks[0].pack);
            }
        }
        (packs, places)
    }
}

/// An image that is to be packed.
pub struct Unpacked<'a> {
    pub manifest: Manifest,
    pub kubernetes: Option<String>,
    pub superblock: &'a [u8],
    pub read: ReadPart<'a>,
}

/// Fills a buffer from a position in a part.
pub type ReadPart<'a> = &'a dyn Fn(Part, u64, &mut [u8]) -> Result<()>;

impl Unpacked<'_> {
    /// Gives `put` each object that the store lacks, the catalog last.
    pub fn pack(self, stock: Stock, mut put: impl FnMut(Vec<u8>) -> Result<Blob>) -> Result<Image> {
        let size = |part| size_of(&self.manifest, part);
        let [uki, root] = PARTS.map(|part| {
            let read = |at, bytes: &mut [u8]| (self.read)(part, at, bytes);
            Index::of(size(part), part.block(), &read)
        });
        let (uki, root) = (uki?, root?);
        let marks = [uki.marks()?, root.marks()?];
        let (mut packs, mut places) = stock.share(marks.iter().flatten());
        let (mut open, mut listed) = (Vec::new(), [Vec::new(), Vec::new()]);
        for ((part, marks), runs) in PARTS.into_iter().zip(marks).zip(&mut listed) {
            let read = |at, bytes: &mut [u8]| (self.read)(part, at, bytes);
            let mut marks = marks.into_iter();
            in_batches(size(part), &read, |_, bytes| {
                for (block, mark) in bytes.chunks(part.block()).zip(&mut marks) {
                    let place = *places.entry(mark).or_insert_with(|| {
                        open.extend_from_slice(block);
                        Place(packs.len(), (open.len() - block.len()) as u64)
                    });
                    extend(runs, place, part.block() as u64);
                    if open.len() >= PACK_BYTES {
                        packs.push(put(std::mem::take(&mut open))?);
                    }
                }
                Ok(())
            })?;
            ensure!(marks.next().is_none(), "the image was not read whole");
        }
        if !open.is_empty() {
            packs.push(put(open)?);
        }
        let listing = |index, runs| Listing { index, runs };
        let [uki_runs, root_runs] = listed;
        let document = Document {
            superblock: hex::encode(self.superblock),
            uki: listing(uki, uki_runs),
            root: listing(root, root_runs),
        };
        let catalog = signed::with_version("the image's catalog", &document, MAX_CATALOG_BYTES)?;
        Ok(Image {
            catalog: put(catalog)?,
            manifest: self.manifest,
            kubernetes: self.kubernetes,
            packs,
        })
    }
}

fn extend(runs: &mut Vec<(Place, u64)>, place: Place, step: u64) {
    match runs.last_mut() {
        Some((Place(pack, at), count)) if Place(*pack, *at + *count * step) == place => *count += 1,
        _ => runs.push((place, 1)),
    }
}
