//! A file follows from the disk's bytes alone.

use kbuild_formats::{Disk, Format};
use sha2::{Digest, Sha256};

use crate::sample::{MIB, Sample};

/// Each changes only together with `kbuild_formats::VERSION`.
const PINNED: [(Format, &str); 6] = [
    (Format::Raw, "b0b6eec98dd32e4f"),
    (Format::Qcow2, "2614ca5bdb7edd50"),
    (Format::Vhd, "9b67888906c97e6b"),
    (Format::Vmdk, "5ee930ea56495669"),
    (Format::Ova, "2a87ac206a4254a0"),
    (Format::Gce, "c085c0b05e7e6757"),
];

fn hashes(sample: &Sample, threads: usize) -> Vec<(Format, String)> {
    let dir = tempfile::tempdir().unwrap();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads);
    let pool = pool.build().unwrap();
    let hash = |(format, _)| {
        pool.install(|| sample.write(format, dir.path()));
        let bytes = std::fs::read(dir.path().join("out")).unwrap();
        (format, hex::encode(&Sha256::digest(bytes)[..8]))
    };
    PINNED.map(hash).to_vec()
}

#[test]
fn neither_cores_nor_extents_change_a_file() {
    let lines = (0..300_000u64).flat_map(|nth| format!("{}\n", nth * nth % 9973).into_bytes());
    let text = Vec::from_iter(lines);
    let (size, runs) = (6 * MIB, vec![(100, text.clone()), (4 * MIB, text)]);
    let sparse = Sample { size, runs };
    let mut bytes = vec![0; size as usize];
    sparse.read_at(0, &mut bytes).unwrap();
    let runs = vec![(0, bytes)];

    let pinned = PINNED.map(|(format, hash)| (format, hash.to_owned()));
    assert_eq!(hashes(&sparse, 1), pinned);
    assert_eq!(hashes(&Sample { size, runs }, 5), pinned);
}
