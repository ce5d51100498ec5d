//! Fuzzes the parsers that only reading flags reach: servers' logs, dotted paths, wrappers, other delimiters and
//! encodings, and `inspect`. The first byte chooses the flags. Every row must be accepted, rejected or skipped. The
//! vector path and the portable one must agree.
#![no_main]

use clicktally_connectors::{Epochs, ReadError, ReadingFlags, Source, inspect, read_events};

fn flags(choice: u8) -> ReadingFlags {
    let list = |text: &str| text.split(',').map(String::from).collect();
    let content = ReadingFlags { id_from: list("content"), ..ReadingFlags::default() };
    match choice % 6 {
        0 => ReadingFlags { map: list("ad_id=url.ad"), conditions: list("path=/c"), ..content },
        1 => ReadingFlags { map: list("ad_id=cs-uri-query.ad,ts=date+time"), ..content },
        2 => ReadingFlags { map: list("ad_id=ad,ts=^.at"), rows: Some("a.b".into()), ..content },
        3 => ReadingFlags { map: list("ad_id=p.items.0.ad"), translate: list("type:tap=click"), ..content },
        4 => ReadingFlags { columns: list("ts,_,ad_id"), delimiter: Some(" ".into()), ..content },
        _ => {
            ReadingFlags { encoding: Some("shift_jis".into()), price_unit: Some("micros".into()), ..content }
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, bytes)) = input.split_first() else { return };
    let source = Source::memory("fuzz", bytes.to_vec().into(), 1 << 22);
    let read = |reading| {
        let mut all = Vec::new();
        let _ = read_events::<ReadError>(&source, &reading, Epochs::ONE, 0, |parsed| {
            let events: usize = parsed.events.iter().map(|(_, records)| records.len()).sum();
            assert_eq!(parsed.rows, (events + parsed.rejects.len()) as u64 + parsed.skipped);
            all.extend(parsed.events);
            Ok(())
        });
        all
    };
    let reading = flags(choice).parse().unwrap();
    assert_eq!(read(reading.clone().portable()), read(reading));
    let _ = inspect(&source, ReadingFlags::default());
});
