//! Authenticode's side of a PE file: which bytes are hashed, and where the signature goes.

use anyhow::{Context, Result, ensure};
use kbuild_store::{Pieces, Store};
use object::LittleEndian as LE;
use object::read::pe::{ImageNtHeaders, ImageOptionalHeader, PeFile64};
use sha2::{Digest, Sha256};

use super::{Signer, pkcs7};
use crate::boot::uki::{CERTIFICATES, CHECKSUM};
use crate::disk::{bytes_of, slice, stored};

const ALIGNMENT: usize = 8;
/// Revision 2.0, and the type of PKCS #7 signed data.
const CERTIFICATE_KIND: [u8; 4] = [0, 2, 2, 0];

/// The program with one signature, in place of any that it had. All but its headers stay the
/// pieces that they were.
pub fn sign(store: &Store, program: &Pieces, signer: &dyn Signer) -> Result<Pieces> {
    let Signed {
        headers,
        kept,
        table,
    } = Signed::of(bytes_of(store, program)?, signer)?;
    let mut signed = stored(store, &headers)?;
    signed.append(&slice(program, headers.len() as u64..kept as u64));
    signed.align(ALIGNMENT as u64);
    signed.push_object(store.put(&table)?);
    Ok(signed)
}

/// A signed program: new headers, the old bytes up to `kept`, padding, and the certificate table.
pub struct Signed {
    pub headers: Vec<u8>,
    kept: usize,
    pub table: Vec<u8>,
}

impl Signed {
    pub fn of(mut bytes: Vec<u8>, signer: &dyn Signer) -> Result<Self> {
        let file = PeFile64::parse(&*bytes).context("it is not a 64-bit EFI program")?;
        let pe = file.dos_header().nt_headers_offset() as usize;
        let (checksum, directory) = (pe + CHECKSUM, pe + CERTIFICATES);
        let headers = file.nt_headers().optional_header().size_of_headers() as usize;
        ensure!(
            (directory + 8..=bytes.len()).contains(&headers),
            "its headers are damaged"
        );
        let mut sections = Vec::from_iter(file.section_table().iter().map(|section| {
            let start = section.pointer_to_raw_data.get(LE) as usize;
            start..start + section.size_of_raw_data.get(LE) as usize
        }));
        sections.retain(|section| !section.is_empty());
        sections.sort_by_key(|section| section.start);

        let kept = match u32::from_le_bytes(bytes[directory..directory + 4].try_into()?) as usize {
            0 => bytes.len(),
            signature_at => signature_at.clamp(headers, bytes.len()),
        };
        bytes.truncate(kept);
        bytes.resize(kept.next_multiple_of(ALIGNMENT), 0);

        // Firmware takes the rest of the file to start at the sum of the sizes, even if there are gaps.
        let rest = headers + sections.iter().map(|section| section.len()).sum::<usize>();
        let in_headers = [0..checksum, checksum + 4..directory, directory + 8..headers];
        let mut hash = Sha256::new();
        for part in (in_headers.into_iter().chain(sections)).chain(Some(rest..bytes.len())) {
            hash.update(bytes.get(part).context("it is cut short")?);
        }

        let signature = pkcs7::signed_data(&hash.finalize(), signer)?;
        let size = (8 + signature.len()).next_multiple_of(ALIGNMENT);
        let field = |value: usize| u32::try_from(value).map(u32::to_le_bytes);
        let mut table = [&field(size)?, &CERTIFICATE_KIND, &signature[..]].concat();
        table.resize(size, 0);
        let place = [field(bytes.len())?, field(size)?].concat();
        bytes[directory..directory + 8].copy_from_slice(&place);
        bytes[checksum..checksum + 4].fill(0);

        let headers = bytes[..headers].to_vec();
        Ok(Self {
            headers,
            kept,
            table,
        })
    }
}
