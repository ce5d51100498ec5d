//! Recognizes a file's compression by its first bytes and undoes it, and names the formats that cannot be read.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::bufread::GzDecoder;

use super::error::Problem;

pub(super) type Stream = Box<dyn Read + Send>;

/// How many layers of compression are undone, as in a gzip file that was sent with a content encoding.
const MAX_LAYERS: usize = 3;

/// The number of bytes that [`peek`] returns. It reaches the signature of a tar archive.
const HEAD_BYTES: u64 = 265;

/// Undoes the stream's compression, and also returns the name of each layer, outermost first. Reading fails with
/// [`too_large`] if a layer gives more than `max_bytes`. With `is_trusted`, a decoder may take a window of 2 GiB.
pub(super) fn decompress(
    mut stream: Stream,
    max_bytes: u64,
    is_trusted: bool,
) -> io::Result<(Stream, Vec<&'static str>)> {
    let window_log = if is_trusted { 31 } else { 27 };
    let mut layers = Vec::new();
    while layers.len() < MAX_LAYERS {
        let (head, whole) = peek(stream)?;
        let (name, decoder): (_, Stream) = match head[..] {
            [0x1f, 0x8b, ..] => {
                ("gzip", Box::new(Gzip(Some(GzDecoder::new(BufReader::with_capacity(1 << 15, whole))))))
            }
            // A zstd frame, or a skippable frame, which pzstd writes first.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                let mut decoder = zstd::Decoder::new(whole)?;
                decoder.window_log_max(window_log)?;
                ("zstd", Box::new(decoder))
            }
            [b'B', b'Z', b'h', b'1'..=b'9', ..]
                if matches!(head[4..], [] | [0x31, 0x41, ..] | [0x17, 0x72, ..]) =>
            {
                ("bzip2", Box::new(bzip2::read::MultiBzDecoder::new(whole)))
            }
            [0xfd, b'7', b'z', b'X', ..] => {
                let decoder = liblzma::stream::Stream::new_stream_decoder(
                    1 << window_log,
                    liblzma::stream::CONCATENATED,
                )?;
                ("xz", Box::new(liblzma::read::XzDecoder::new_stream(whole, decoder)))
            }
            _ => return Ok((whole, layers)),
        };
        layers.push(name);
        stream = limited(decoder, max_bytes);
    }
    Ok((stream, layers))
}

/// Returns what a file is and what to do with it, if it starts like a format that cannot be read.
pub(super) fn foreign_format(head: &[u8]) -> Option<&'static str> {
    Some(match head {
        [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            "this is a workbook or a zip archive; save or unpack it as CSV"
        }
        [b'7', b'z', 0xbc, 0xaf, ..] | [b'R', b'a', b'r', b'!', 0x1a, ..] => {
            "this is a 7z or RAR archive; unpack it"
        }
        [0x04, 0x22, 0x4d, 0x18, ..] => "this is compressed with LZ4; unpack it, as with `lz4 -d`",
        [0xff, 0x06, 0, 0, b's', ..] | [0x82, b'S', b'N', b'A', ..] => {
            "this is compressed with Snappy; unpack it"
        }
        [0x1f, 0x9d, ..] => "this is compressed with `compress`; unpack it, as with `gzip -d`",
        [b'O', b'R', b'C', next, ..] if !next.is_ascii_graphic() && *next != b' ' => {
            "this is ORC; export it as Parquet"
        }
        _ if head.starts_with(b"ARROW1") => "this is an Arrow or Feather file; export it as Parquet",
        _ if head.starts_with(b"SQLite format 3\0") => "this is an SQLite database; export a table as CSV",
        _ if head.starts_with(b"%PDF-") => "this is a PDF document; export its data as CSV",
        _ if matches!(head.get(257..263), Some(b"ustar\0" | b"ustar ")) => {
            "this is a tar archive; unpack it, and name its folder"
        }
        _ => return None,
    })
}

/// Returns the first bytes of a stream, and a stream that still starts with them.
pub(super) fn peek(mut stream: Stream) -> io::Result<(Vec<u8>, Stream)> {
    let mut head = Vec::new();
    stream.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(stream))))
}

pub(super) fn damaged(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, Problem::Damaged(cause.to_string()))
}

pub(super) fn too_large() -> io::Error {
    io::Error::new(io::ErrorKind::FileTooLarge, "it unpacks to more than the limit; send it in smaller parts")
}

/// Wraps a decoder so that it fails past `max_bytes`, and reports a decoding error as a damaged file.
pub(super) fn limited(decoder: Stream, max_bytes: u64) -> Stream {
    Box::new(Limited(decoder, max_bytes))
}

/// A decoder, and the number of bytes that it may still produce.
struct Limited(Stream, u64);

impl Read for Limited {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let is_explained = |error: &io::Error| {
            error.raw_os_error().is_some()
                || error.kind() == io::ErrorKind::FileTooLarge
                || error.get_ref().is_some_and(|cause| cause.is::<Problem>())
        };
        let bytes =
            self.0.read(buffer).map_err(|error| if is_explained(&error) { error } else { damaged(error) })?;
        self.1 = self.1.checked_sub(bytes as u64).ok_or_else(too_large)?;
        Ok(bytes)
    }
}

/// A decoder of consecutive gzip members that, like `gzip` itself, ignores zeros that pad a file to a block size.
struct Gzip(Option<GzDecoder<BufReader<Stream>>>);

impl Read for Gzip {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = self.0.as_mut().filter(|_| !buffer.is_empty()) {
            let bytes = member.read(buffer)?;
            if bytes > 0 {
                return Ok(bytes);
            }
            let rest = member.get_mut();
            while let zeros @ 1.. = rest.fill_buf()?.iter().take_while(|&&byte| byte == 0).count() {
                rest.consume(zeros);
            }
            let has_more = !rest.fill_buf()?.is_empty();
            self.0 = self.0.take().filter(|_| has_more).map(|member| GzDecoder::new(member.into_inner()));
        }
        Ok(0)
    }
}
