//! Fuzzes the catalog parser. A catalog that is accepted must read back the same after it is written.
#![no_main]

use clicktally_connectors::{Format, ReadingFlags, Source, read_catalog, write_catalog};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let flags = ReadingFlags { dimensions: vec!["placement".into()], ..ReadingFlags::default() };
    let reading = flags.parse().unwrap();
    let read =
        |bytes: Vec<u8>| read_catalog(&Source::memory("fuzz", bytes.into(), 1 << 22), &reading, 1 << 22);
    if let Ok(file) = read(bytes.to_vec()) {
        let mut written = Vec::new();
        write_catalog(&mut written, Format::JsonLines, reading.declarations(), file.catalog.rows()).unwrap();
        assert_eq!(read(written).unwrap().catalog.bytes(), file.catalog.bytes());
    }
});
