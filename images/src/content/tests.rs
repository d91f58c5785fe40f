use std::fs;
use std::io::{self, Read};

use kbuild_store::{Error, Store};

use super::*;

/// Sizes at which a file is stored differently.
pub fn boundary_sizes() -> impl Iterator<Item = usize> {
    let edges = [1, 4032, 4064, BLOCK, 2 * BLOCK, 3 * BLOCK];
    let chunked = [CHUNK, CHUNK + BLOCK, CHUNK + 2 * BLOCK, 8 * CHUNK];
    (edges.into_iter().chain(chunked))
        .flat_map(|edge| [edge - 1, edge, edge + 1])
        .chain([17 * CHUNK + 5000])
}

/// Stretches of noise, zeros and text, so that some chunks shrink and some do not.
pub fn mixed_bytes(rng: &mut fastrand::Rng, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    for stretch in bytes.chunks_mut(rng.u32(2000..300_000) as usize) {
        match rng.u8(..4) {
            0 => rng.fill(stretch),
            1 => {}
            _ => {
                rng.fill(stretch);
                stretch.iter_mut().for_each(|byte| *byte = b'a' + *byte % 5);
            }
        }
    }
    bytes
}

pub fn pack(store: &Store, files: &[impl AsRef<[u8]>]) -> Vec<Content> {
    let mut writer = PackWriter::new(store).unwrap();
    let packed: Vec<_> = (files.iter().map(AsRef::as_ref))
        .map(|mut bytes| writer.add(bytes.len() as u64, &mut bytes).unwrap())
        .collect();
    let pack = Arc::new(writer.finish().unwrap());
    let in_pack = |file| Content::Packed(pack.clone(), file);
    packed.into_iter().map(in_pack).collect()
}

fn store() -> (tempfile::TempDir, Store) {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    (dir, store)
}

fn pack_of(content: &Content) -> &Pack {
    match content {
        Content::Packed(pack, _) => pack,
        Content::Bytes(_) => panic!("not packed"),
    }
}

#[test]
fn files_read_back_and_pack_alike_on_any_number_of_cores() {
    let (_dir, store) = store();
    let mut rng = fastrand::Rng::with_seed(1);
    let files: Vec<_> = (boundary_sizes().map(|size| mixed_bytes(&mut rng, size))).collect();
    let [alone, shared] = [1, 5].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads);
        pool.build().unwrap().install(|| pack(&store, &files))
    });
    assert_eq!(pack_of(&alone[0]), pack_of(&shared[0]));
    for (content, bytes) in shared.iter().zip(&files) {
        assert_eq!(content.digest(), Digest::of(bytes));
        assert!(ContentReader::new(&store).read(content).unwrap() == *bytes);
    }
}

#[test]
fn what_starts_like_a_compressed_file_stays_plain() {
    let (_dir, store) = store();
    let blocks_for = |start: &[u8]| {
        let mut bytes = start.to_vec();
        bytes.resize(2 * CHUNK, 0);
        pack_of(&pack(&store, &[bytes])[0]).blocks.size as usize / BLOCK
    };
    assert_eq!(blocks_for(b"\x7fELF"), 2);
    assert_eq!(blocks_for(b"\xfd7zXZ\0"), 64);
}

#[test]
fn exactly_the_declared_size_is_read_and_none_of_it_is_trusted() {
    let (_dir, store) = store();
    let mut writer = PackWriter::new(&store).unwrap();
    let mut source = io::repeat(7).take(3 << 20);
    let file = writer.add(5000, &mut source).unwrap();
    assert_eq!(source.limit(), (3 << 20) - 5000);
    let json = serde_json::to_string(&file).unwrap();
    assert_eq!(json, format!("[5000,\"{}\",0,0]", file.digest));
    assert_eq!(serde_json::from_str::<Packed>(&json).unwrap(), file);

    let error = writer.add(u64::MAX, &mut source).unwrap_err();
    assert!(error.to_string().contains("ends before"), "{error}");
}

#[test]
fn damage_to_any_object_is_named() {
    for (victim, reading) in [(0, 0), (1, 1), (2, 1)] {
        let (dir, store) = store();
        let contents = pack(&store, &[vec![1; 100], vec![2; 50_000]]);
        let object = pack_of(&contents[0]).objects()[victim];
        let path = dir.path().join("objects").join(object.digest.to_string());
        fs::remove_file(&path).unwrap();
        fs::write(path, vec![0xff; object.size as usize]).unwrap();

        let reader = ContentReader::new(&store);
        let error = reader.read(&contents[reading]).unwrap_err();
        assert!(matches!(error.downcast_ref(), Some(Error::Damaged(d)) if *d == object.digest));
    }
}
