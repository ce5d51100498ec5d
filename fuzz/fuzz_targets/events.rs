//! Fuzzes the event file parser. Every row must be accepted, rejected or skipped, and accepted events must read back
//! the same after they are formatted. The vector path and the portable one must agree.
#![no_main]

use clicktally_connectors::{Epochs, ReadError, ReadingFlags, Source, format_event, read_events};

fn read(bytes: Vec<u8>, is_portable: bool) -> Vec<String> {
    let (source, mut rows) = (Source::memory("fuzz", bytes.into(), 1 << 22), Vec::new());
    let (dimensions, keep) = (vec!["placement".into()], vec!["referrer".into()]);
    let reading = ReadingFlags { dimensions, keep, ..ReadingFlags::default() }.parse().unwrap();
    let reading = if is_portable { reading.portable() } else { reading };
    let _ = read_events::<ReadError>(&source, &reading, Epochs::ONE, 0, |parsed| {
        let before = rows.len();
        let events = parsed.events.iter().flat_map(|(_, records)| records.iter());
        rows.extend(events.map(|record| format_event(&record.full()).to_string()));
        assert_eq!(parsed.rows, (rows.len() - before + parsed.rejects.len()) as u64 + parsed.skipped);
        Ok(())
    });
    rows
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let rows = read(bytes.to_vec(), false);
    assert_eq!(read(bytes.to_vec(), true), rows);
    assert_eq!(read(rows.join("\n").into(), false), rows);
});
