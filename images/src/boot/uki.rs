//! The unified kernel image: systemd's stub with more PE sections behind its own.
//!
//! Sections follow each other in the file without gaps and nothing follows the last, which is what
//! an Authenticode signature needs. The kernel comes last, since it may grow in place.

use anyhow::{Context, Result, ensure};
use kbuild_store::{Blob, Pieces, Store};
use object::LittleEndian as LE;
use object::read::pe::{ImageNtHeaders, ImageOptionalHeader, PeFile64};

const SECTION_HEADER: usize = 40;
/// The format's own limit.
const MAX_FILE_ALIGNMENT: u64 = 64 << 10;
/// Initialised data, readable.
const READ_ONLY_DATA: u32 = 0x4000_0040;

/// Offsets from the PE signature, in a 64-bit image.
const SECTION_COUNT: usize = 6;
const SYMBOL_TABLE: usize = 12;
const OPTIONAL_HEADER: usize = 24;
const DATA_SIZE: usize = OPTIONAL_HEADER + 8;
const IMAGE_SIZE: usize = OPTIONAL_HEADER + 56;
pub(crate) const CHECKSUM: usize = OPTIONAL_HEADER + 64;
pub(crate) const CERTIFICATES: usize = OPTIONAL_HEADER + 144;

#[derive(Clone, Copy, Debug)]
pub struct UkiParts<'a> {
    /// The content of `os-release`.
    pub os_release: &'a [u8],
    pub cmdline: &'a str,
    /// The kernel's version.
    pub uname: &'a str,
    pub initrd: Blob,
    pub linux: Blob,
}

/// The image, in which the kernel and the initrd stay pieces of their own.
pub fn assemble(store: &Store, stub: &[u8], parts: UkiParts) -> Result<Pieces> {
    let sections = [
        (".osrel", store.put(parts.os_release)?),
        (".cmdline", store.put(parts.cmdline.as_bytes())?),
        (".uname", store.put(parts.uname.as_bytes())?),
        (".initrd", parts.initrd),
        (".linux", parts.linux),
    ];
    let sizes = sections.map(|(name, content)| (name, content.size));
    let (head, file_alignment) = extend_stub(stub, &sizes)?;
    let mut image = Pieces::default();
    image.push_object(store.put(&head)?);
    for (_, content) in sections {
        image.align(file_alignment);
        image.push_object(content);
    }
    image.align(file_alignment);
    Ok(image)
}

/// The stub with headers that announce sections of these names and sizes, and the alignment of
/// sections in the file.
pub(super) fn extend_stub(stub: &[u8], sections: &[(&str, u64)]) -> Result<(Vec<u8>, u64)> {
    announce(stub, sections).context("cannot make a unified kernel image from systemd's EFI stub")
}

fn announce(stub: &[u8], sections: &[(&str, u64)]) -> Result<(Vec<u8>, u64)> {
    let file = PeFile64::parse(stub).context("it is not a 64-bit EFI program")?;
    let optional = file.nt_headers().optional_header();
    let file_alignment = u64::from(optional.file_alignment());
    let page = u64::from(optional.section_alignment());
    let own = file.section_table();
    let own_end = own.max_section_file_offset();
    let pe = file.dos_header().nt_headers_offset() as usize;
    let optional_size = file.nt_headers().file_header().size_of_optional_header;
    let table = pe + OPTIONAL_HEADER + usize::from(optional_size.get(LE));
    ensure!(
        file_alignment.is_power_of_two()
            && file_alignment <= MAX_FILE_ALIGNMENT
            && page.is_power_of_two()
            && table >= pe + CERTIFICATES + 8,
        "its headers are damaged"
    );

    // A signature or a symbol table may follow the sections. Neither would stay valid.
    let mut head = (stub.get(..own_end as usize).context("it is cut short")?).to_vec();
    let first_free = table + own.len() * SECTION_HEADER;
    let room = head.len().min(optional.size_of_headers() as usize);
    ensure!(
        first_free + sections.len() * SECTION_HEADER <= room,
        "its headers have no room for {} more sections",
        sections.len()
    );

    let mut put = |at: usize, bytes: &[u8]| head[at..at + bytes.len()].copy_from_slice(bytes);
    let field = |value: u64| {
        let value = u32::try_from(value).context("the kernel and initrd exceed 4 GiB");
        value.map(u32::to_le_bytes)
    };
    let mut offset = own_end.next_multiple_of(file_alignment);
    let mut address = u64::from(optional.size_of_image()).next_multiple_of(page);
    let mut data_size = u64::from(optional.size_of_initialized_data());
    for (index, &(name, size)) in sections.iter().enumerate() {
        let at = first_free + index * SECTION_HEADER;
        let stored = size.next_multiple_of(file_alignment);
        put(at, &[0; SECTION_HEADER]);
        put(at, name.as_bytes());
        put(at + 8, &field(size)?);
        put(at + 12, &field(address)?);
        put(at + 16, &field(stored)?);
        put(at + 20, &field(offset)?);
        put(at + 36, &READ_ONLY_DATA.to_le_bytes());
        offset += stored;
        data_size += stored;
        address += size.max(1).next_multiple_of(page);
    }
    let count = u16::try_from(own.len() + sections.len())?;
    put(pe + SECTION_COUNT, &count.to_le_bytes());
    put(pe + DATA_SIZE, &field(data_size)?);
    put(pe + IMAGE_SIZE, &field(address)?);
    put(pe + SYMBOL_TABLE, &[0; 8]);
    put(pe + CHECKSUM, &[0; 4]);
    put(pe + CERTIFICATES, &[0; 8]);
    Ok((head, file_alignment))
}
