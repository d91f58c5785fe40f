//! Blind changes to a valid input.

use fastrand::Rng;

const TELLING: &[&[u8]] = &[
    b"\0\0\0\0",
    b"\xff\xff\xff\xff\xff\xff\xff\xff",
    b"\xff\xff\xff\x7f",
    b"\x80",
    b"\xc0\x0c",
    b"\n",
    b"/",
    b"/../",
    b"-1",
    b"18446744073709551615",
    "é".as_bytes(),
];

pub fn mutate(rng: &mut Rng, seed: &[u8]) -> Vec<u8> {
    let mut bytes = seed.to_vec();
    for _ in 0..rng.usize(1..4) {
        // Most of a binary format is padding, so places next to other bytes are preferred.
        let mut places = (0..20).map(|_| rng.usize(..=bytes.len()));
        let at = places.find(|at| bytes.get(*at) != Some(&0));
        let at = at.unwrap_or(0).saturating_sub(rng.usize(..2));
        let word = TELLING[rng.usize(..TELLING.len())];
        let end = (at + rng.usize(1..40)).min(bytes.len());
        let (replaced, new) = match rng.u8(..12) {
            0 => (at..bytes.len(), Vec::new()),
            1 => (at..end, Vec::new()),
            2 => (at..at, bytes[at..end].to_vec()),
            3 | 4 => (at..at, word.to_vec()),
            5..8 => (at..bytes.len().min(at + word.len()), word.to_vec()),
            8 | 9 => (at..end.min(at + 1), vec![rng.u8(..8)]),
            _ => (at..end.min(at + 1), vec![rng.u8(..)]),
        };
        bytes.splice(replaced, new);
    }
    bytes
}
