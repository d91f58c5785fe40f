//! Reads a `.deb`: an ar archive of `debian-binary`, `control.tar` and `data.tar`, in that order.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result, bail, ensure};

/// Scripts and lists together. The largest in Debian are a few MiB.
const MAX_CONTROL_BYTES: u64 = 64 << 20;
/// Enough for `xz -9`, which needs 65 MiB.
const MAX_XZ_MEMORY: u64 = 256 << 20;

pub struct Deb<R> {
    /// The files of `control.tar` by name, such as `control` and `postinst`.
    pub control: BTreeMap<String, Vec<u8>>,
    rest: BufReader<R>,
}

impl<R: Read> Deb<R> {
    pub fn open(source: R) -> Result<Self> {
        let mut rest = BufReader::with_capacity(128 << 10, source);
        let mut magic = [0; 8];
        ensure!(
            rest.read_exact(&mut magic).is_ok() && magic == *b"!<arch>\n",
            "it is not a Debian package"
        );
        let (name, size) = seek_member(&mut rest, "control.tar")?;
        let mut member = (&mut rest).take(size);
        let mut control = BTreeMap::new();
        let bounded = decoder(&name, &mut member)?.take(MAX_CONTROL_BYTES);
        for entry in tar::Archive::new(bounded).entries()? {
            let mut entry = entry.context("its control.tar is damaged, or larger than 64 MiB")?;
            if entry.header().entry_type().is_file() {
                let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
                let mut bytes = Vec::new();
                entry.read_to_end(&mut bytes)?;
                control.insert(path.trim_start_matches("./").to_owned(), bytes);
            }
        }
        let unread = member.limit();
        skip(&mut rest, unread + size % 2)?;
        Ok(Self { control, rest })
    }

    /// The files that the package installs.
    pub fn data<'a>(mut self) -> Result<tar::Archive<Box<dyn Read + 'a>>>
    where
        R: 'a,
    {
        let (name, size) = seek_member(&mut self.rest, "data.tar")?;
        Ok(tar::Archive::new(decoder(&name, self.rest.take(size))?))
    }
}

/// Decompresses `source` as the ending of `name` says. A name with no such ending is left alone.
pub fn decoder<'a>(name: &str, source: impl BufRead + 'a) -> Result<Box<dyn Read + 'a>> {
    Ok(match name.rsplit_once('.').map(|(_, ending)| ending) {
        Some("xz" | "lzma") => {
            let flags = liblzma::stream::CONCATENATED;
            let stream = liblzma::stream::Stream::new_auto_decoder(MAX_XZ_MEMORY, flags)?;
            Box::new(liblzma::bufread::XzDecoder::new_stream(source, stream))
        }
        Some("gz") => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        Some("zst") => Box::new(zstd::Decoder::with_buffer(source)?),
        Some("bz2") => bail!("{name} is compressed with bzip2; repack it with xz, zstd or gzip"),
        _ => Box::new(source),
    })
}

/// Moves to the start of the next member whose name starts with `stem`; gives its name and size.
fn seek_member(source: &mut impl Read, stem: &str) -> Result<(String, u64)> {
    loop {
        let mut header = [0; 60];
        source
            .read_exact(&mut header)
            .with_context(|| format!("it has no {stem}"))?;
        let name = String::from_utf8_lossy(&header[..16]);
        let name = name.trim_end().trim_end_matches('/');
        let size: u64 = String::from_utf8_lossy(&header[48..58])
            .trim()
            .parse()
            .context("its archive header is damaged")?;
        if name.starts_with(stem) {
            return Ok((name.to_owned(), size));
        }
        skip(source, size + size % 2)?;
    }
}

fn skip(source: &mut impl Read, count: u64) -> io::Result<u64> {
    io::copy(&mut source.take(count), &mut io::sink())
}
