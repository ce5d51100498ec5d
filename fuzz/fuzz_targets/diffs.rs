//! Fuzzes the diff file parser. A file that is accepted must give the same corrections after it has been normalized to
//! the JSON lines that `correct` sends.
#![no_main]

use clicktally_connectors::{ReadingFlags, Source, read_diff};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let reading = ReadingFlags::default().parse().unwrap().respelled();
    let read = |bytes: Vec<u8>| read_diff(&Source::memory("fuzz", bytes.into(), 1 << 22), &reading);
    if let Ok(diff) = read(bytes.to_vec())
        && !diff.respelled.is_empty()
    {
        assert_eq!(read(diff.respelled).unwrap().corrections, diff.corrections);
    }
});
