//! Compresses a data block with zstd.
//!
//! The entries' lengths, keys and values are compressed apart. Keys are mostly random ids, which would otherwise spoil
//! the statistics by which the text in the values is coded. And a search that finds no key needs no value.

use std::cell::{OnceCell, RefCell};
use std::io;

use zstd::bulk::{Compressor, Decompressor};

use super::block::read_lengths;

const LEVEL: i32 = 3;

/// Returns the stored form of a block: for the lengths, the keys and the values in turn, their size, their compressed
/// size and a zstd frame.
pub(super) fn compress(block: &[u8]) -> io::Result<Vec<u8>> {
    thread_local!(static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::default());
    let (mut streams, mut at) = ([(); 3].map(|()| Vec::with_capacity(block.len())), 0);
    while at < block.len() {
        let ([_, key_bytes, value_bytes], end) = read_lengths(block, at);
        for (stream, bytes) in streams.iter_mut().zip([end - at, key_bytes, value_bytes]) {
            stream.extend_from_slice(&block[at..at + bytes]);
            at += bytes;
        }
    }
    COMPRESSOR.with_borrow_mut(|compressor| {
        compressor.set_compression_level(LEVEL)?;
        let mut stored = Vec::with_capacity(block.len());
        for stream in streams {
            let frame = compressor.compress(&stream)?;
            stored.extend(
                [stream.len(), frame.len()].into_iter().flat_map(|bytes| (bytes as u32).to_le_bytes()),
            );
            stored.extend(frame);
        }
        Ok(stored)
    })
}

/// The values of a block, which are decompressed when one is first read.
pub(super) struct Values {
    size: usize,
    frame: Vec<u8>,
    bytes: OnceCell<Vec<u8>>,
}

impl Values {
    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        self.bytes.get_or_init(|| expand(self.size, &self.frame).expect("the block's checksum was verified"))
    }
}

/// Replaces the stored form of a block with its entries without their values, and returns those. The caller must have
/// verified the block's checksum.
pub(super) fn decompress(bytes: &mut Vec<u8>) -> io::Result<Values> {
    let mut rest = &bytes[..];
    let mut stream = || {
        let mut number = || Some(u32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?) as usize);
        let (size, frame_size) = number().zip(number()).ok_or(io::ErrorKind::UnexpectedEof)?;
        io::Result::Ok((size, rest.split_off(..frame_size).ok_or(io::ErrorKind::UnexpectedEof)?))
    };
    let (lengths, keys, (size, frame)) = (stream()?, stream()?, stream()?);
    let (lengths, keys) = (expand(lengths.0, lengths.1)?, expand(keys.0, keys.1)?);
    let (values, mut at, mut key_at) = (Values { size, frame: frame.to_vec(), bytes: OnceCell::new() }, 0, 0);
    bytes.clear();
    while at < lengths.len() {
        let ([_, key_bytes, _], end) = read_lengths(&lengths, at);
        bytes.extend_from_slice(&lengths[at..end]);
        bytes.extend_from_slice(&keys[key_at..key_at + key_bytes]);
        (at, key_at) = (end, key_at + key_bytes);
    }
    Ok(values)
}

fn expand(size: usize, frame: &[u8]) -> io::Result<Vec<u8>> {
    thread_local!(static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default());
    DECOMPRESSOR.with_borrow_mut(|decompressor| decompressor.decompress(frame, size))
}
