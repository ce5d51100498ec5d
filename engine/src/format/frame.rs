//! Writes and reads the checksummed frames of a log segment, and distinguishes a torn last write from corruption.

use std::io::{self, Read};

/// The size of a frame's header: the payload's length, its CRC-32, and a CRC-32 of those eight bytes, all
/// little-endian.
pub(crate) const HEADER_BYTES: usize = 12;

/// Fills in the header, which is the first `HEADER_BYTES` of `frame`, for the payload that follows it.
pub(crate) fn write_header(frame: &mut [u8]) -> io::Result<()> {
    let (header, payload) = frame.split_at_mut(HEADER_BYTES);
    let length = u32::try_from(payload.len()).map_err(|_| io::Error::other("an epoch is over 4 GiB"))?;
    header[..4].copy_from_slice(&length.to_le_bytes());
    header[4..8].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
    let checksum = crc32fast::hash(&header[..8]);
    header[8..].copy_from_slice(&checksum.to_le_bytes());
    Ok(())
}

/// The outcome of reading one frame.
pub(crate) enum Frame {
    /// The frame is complete and its checksums match.
    Whole,
    /// The input has no more bytes.
    End,
    /// The frame is invalid and no valid header follows it, so it is taken for an interrupted last write.
    Torn,
    /// The frame is invalid and a valid header follows it. Only the last write can be torn, so this is corruption.
    Damaged,
}

/// Reads the next frame into `payload`, which is meaningful only if the result is [`Frame::Whole`]. After an invalid
/// frame, this consumes the rest of the input to look for another header.
pub(crate) fn read(file: &mut impl Read, payload: &mut Vec<u8>) -> io::Result<Frame> {
    payload.clear();
    file.take(HEADER_BYTES as u64).read_to_end(payload)?;
    if payload.is_empty() {
        return Ok(Frame::End);
    }
    if let Some((length, checksum)) = header(payload) {
        payload.clear();
        file.take(length as u64).read_to_end(payload)?;
        if payload.len() == length && crc32fast::hash(payload) == checksum {
            return Ok(Frame::Whole);
        }
        payload.clear();
    }
    file.read_to_end(payload)?;
    let is_followed = (0..payload.len()).any(|at| header(&payload[at..]).is_some());
    Ok(if is_followed { Frame::Damaged } else { Frame::Torn })
}

/// Returns the payload's length and checksum, if `bytes` starts with a valid header.
fn header(bytes: &[u8]) -> Option<(usize, u32)> {
    let (words, _) = bytes.first_chunk::<HEADER_BYTES>()?.as_chunks::<4>();
    let [length, checksum, own_checksum] = [words[0], words[1], words[2]].map(u32::from_le_bytes);
    (crc32fast::hash(&bytes[..8]) == own_checksum).then_some((length as usize, checksum))
}
