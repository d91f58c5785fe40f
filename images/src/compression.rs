//! Decompresses in bounded memory, whatever a stream's header asks for.

use std::io::{self, BufRead, Read};

use anyhow::{Result, bail};
use liblzma::stream::{self as xz, Stream};

/// Enough for `xz -9`, which needs 65 MiB.
const MAX_XZ_MEMORY: u64 = 256 << 20;
/// 128 MiB, which is enough for `zstd --ultra -22` and for `--long`.
const MAX_ZSTD_WINDOW_LOG: u32 = 27;

/// Decompresses `source` as the ending of `name` says. A name with no such ending is left alone.
pub fn decoder<'a>(name: &str, source: impl BufRead + 'a) -> Result<Box<dyn Read + 'a>> {
    Ok(match name.rsplit_once('.').map(|(_, ending)| ending) {
        Some("xz" | "lzma") => {
            let stream = Stream::new_auto_decoder(MAX_XZ_MEMORY, xz::CONCATENATED)?;
            let decoder = liblzma::bufread::XzDecoder::new_stream(source, stream);
            Box::new(Explained(decoder))
        }
        Some("gz") => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        Some("zst") => {
            let mut decoder = zstd::Decoder::with_buffer(source)?;
            decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
            Box::new(Explained(decoder))
        }
        Some("bz2") => bail!("{name} is compressed with bzip2; repack it with xz, zstd or gzip"),
        _ => Box::new(source),
    })
}

/// Names the limit, where a decoder only says that there is one.
struct Explained<R>(R);

impl<R: Read> Read for Explained<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| {
            let what = match error.get_ref().and_then(|it| it.downcast_ref()) {
                Some(xz::Error::MemLimit) => "xz dictionary is over the limit of 256 MiB",
                // zstd's errors come as text alone.
                _ if error.to_string().contains("too much memory") => {
                    "zstd window is over the limit of 128 MiB"
                }
                _ => return error,
            };
            io::Error::other(format!("its {what}; compress it with the usual settings"))
        })
    }
}
