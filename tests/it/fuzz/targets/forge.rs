//! Makes archives with no regard for what is allowed in them.

use std::io::Write;

use kbuild_images::install::Programs;
use tar::{EntryType, Header};

/// `path` is cut to fit.
pub fn header(kind: u8, path: &[u8], size: u64) -> Header {
    let (mut header, length) = (Header::new_gnu(), path.len().min(100));
    header.as_old_mut().name[..length].copy_from_slice(&path[..length]);
    header.set_entry_type(EntryType::new(kind));
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(size);
    header.set_cksum();
    header
}

/// `kind` is tar's own letter. The body of a link is its target.
pub fn entry(kind: u8, path: &[u8], body: &[u8]) -> Vec<u8> {
    let (link, data) = match kind {
        b'1' | b'2' => (body, &[][..]),
        _ => (&[][..], body),
    };
    let mut bytes = Vec::new();
    for (kind, long) in [(b'L', path), (b'K', link)] {
        if long.len() > 100 {
            bytes.extend(entry(kind, b"././@LongLink", long));
        }
    }
    let (mut header, length) = (header(kind, path, data.len() as u64), link.len().min(100));
    header.as_old_mut().linkname[..length].copy_from_slice(&link[..length]);
    header.set_cksum();
    bytes.extend_from_slice(header.as_bytes());
    bytes.extend_from_slice(data);
    bytes.extend(vec![0; data.len().next_multiple_of(512) - data.len()]);
    bytes
}

/// A tar file in a form that survives mutation: each entry is its kind, its path, a line end and
/// its body, and a byte of 1 parts it from the next.
pub fn outline(entries: &[&str]) -> Vec<u8> {
    entries.join("\x01").into()
}

/// From an [`outline`], or from a tar file whose checksums may be wrong.
pub fn tar(input: &[u8]) -> Vec<u8> {
    if input.get(257..262) == Some(b"ustar") {
        return resealed(input);
    }
    let entries = input.split(|byte| *byte == 1).filter_map(|text| {
        let (kind, rest) = text.split_first()?;
        let mut parts = rest.splitn(2, |byte| *byte == b'\n');
        Some(entry(*kind, parts.next()?, parts.next().unwrap_or(b"")))
    });
    Vec::from_iter(entries.chain([vec![0; 512]])).concat()
}

/// With the right checksum in every tar header, wherever it lies.
pub fn resealed(input: &[u8]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for at in (0..input.len().saturating_sub(511)).filter(|at| input[at + 257] == b'u') {
        if input[at + 257..].starts_with(b"ustar") {
            let mut header = Header::from_byte_slice(&bytes[at..at + 512]).clone();
            header.set_cksum();
            bytes[at..at + 512].copy_from_slice(header.as_bytes());
        }
    }
    bytes
}

/// Each member's name ends as its compression would have it.
pub fn deb(control: (&str, &[u8]), data: (&str, &[u8])) -> Vec<u8> {
    let mut bytes = b"!<arch>\n".to_vec();
    for (name, body) in [("debian-binary", &b"2.0\n"[..]), control, data] {
        writeln!(bytes, "{name:48}{:<10}`", body.len()).unwrap();
        bytes.extend_from_slice(body);
        bytes.resize(bytes.len().next_multiple_of(2), b'\n');
    }
    bytes
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::bulk::compress(bytes, 1).unwrap()
}

/// Little-endian numbers, each with its width.
pub fn fields(numbers: &[(usize, usize)]) -> Vec<u8> {
    let bytes = |&(value, width): &(usize, usize)| value.to_le_bytes()[..width].to_vec();
    numbers.iter().flat_map(bytes).collect()
}

/// What a lock would say of a download that holds one program, `tool`.
pub fn programs(file_name: &str) -> Programs {
    Programs {
        product: "tool".into(),
        version: "1".into(),
        file_name: file_name.into(),
        sha256: String::new(),
        names: vec!["tool".into()],
    }
}
