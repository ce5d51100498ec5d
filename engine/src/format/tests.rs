//! Pins the stored types to bytes that a release wrote: each value in the golden folders must decode, and encode again
//! to the same bytes. Enum variants that the folders lack are compared with bytes written out in the test.

use std::path::{Path, PathBuf};

use clicktally_dataflow::format::{decode_prefix, encode};

use super::frame::{self, Frame};
use super::v1;
use crate::env::PREAMBLE_BYTES;

/// Returns the path of each file in a golden folder, with the file's bytes after the preamble.
fn golden(folder: &str) -> Vec<(PathBuf, Vec<u8>)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/golden").join(folder);
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths
        .map(|path| (path.clone(), std::fs::read(path).unwrap()[PREAMBLE_BYTES as usize..].to_vec()))
        .collect()
}

/// Returns the non-empty frame payloads of all files in a golden folder.
fn frames(folder: &str) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    for (_, bytes) in golden(folder) {
        let (mut reader, mut payload) = (&bytes[..], Vec::new());
        while let Frame::Whole = frame::read(&mut reader, &mut payload).unwrap() {
            frames.extend((!payload.is_empty()).then(|| payload.clone()));
        }
    }
    frames
}

#[track_caller]
fn round_trip<'a, T: serde::Serialize + serde::Deserialize<'a>>(bytes: &'a [u8]) -> T {
    let value = decode_prefix(bytes).unwrap().0;
    assert_eq!(encode(&value), bytes);
    value
}

#[test]
fn released_entries_keep_their_bytes_through_the_live_types() {
    let frames = [frames("log-v1/data/log"), frames("state-v1/data/log")].concat();
    assert!(frames.len() > 5);
    for bytes in frames {
        let mut again = Vec::new();
        super::entry::Entry::decode(&bytes).unwrap().encode(&mut again);
        assert_eq!(again, bytes);
    }
}

#[test]
fn released_checkpoints_layers_and_statements_keep_their_bytes() {
    let mut seen = (0, 0);
    for (path, bytes) in golden("state-v1/data/state") {
        if path.extension().unwrap() == "checkpoint" {
            let checkpoint: v1::Checkpoint<'_> = round_trip(&bytes[..bytes.len() - 4]);
            let notes: v1::Notes<'_> = round_trip(round_trip::<v1::Rest<'_>>(checkpoint.rest).notes);
            let state: v1::Books = round_trip(notes.callers);
            assert_eq!((checkpoint.stamp.epoch, notes.epoch, state.days.len()), (16, 16, 1));
            let loaded = crate::service::ServiceState::decode(notes.callers).unwrap();
            assert_eq!((loaded.corrections.len(), loaded.days.len()), (state.corrections.len(), 1));
            seen.0 += 1;
        } else {
            let extent: v1::Extent = round_trip(&bytes[bytes.len() - 20..][..16]);
            let start = (extent.offset - PREAMBLE_BYTES) as usize;
            assert!(round_trip::<v1::Footer>(&bytes[start..][..extent.length as usize]).entries > 0);
            seen.1 += 1;
        }
    }
    assert_eq!(seen, (1, 8));
    let pages = frames("state-v1/data/billing");
    let statements = pages.iter().filter(|bytes| round_trip::<v1::Page<'_>>(bytes).cause.is_none());
    assert_eq!(statements.count(), 2);
}

#[test]
fn the_variants_keep_their_numbers() {
    let hex = |bytes: Vec<u8>| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let reasons = clicktally_dataflow::Rejection::ALL
        .map(|reason| (reason.word(), encode(&v1::Rejection::from(reason))[0]));
    let words = [
        "malformed",
        "missing_field",
        "bad_field",
        "bad_timestamp",
        "future_timestamp",
        "expired",
        "too_large",
    ];
    assert!(reasons.into_iter().eq(words.into_iter().zip(0..)));
    let offsets = v1::Offsets { topic_id: 1, next: [(2, 3)].into(), skipped: 4, gaps: 5, lost: 6 };
    let mark = v1::FileMark {
        hash: [0; 32],
        name: "f".into(),
        size_bytes: 1,
        modified_ns: 2,
        rows: 3,
        is_done: true,
    };
    let limits = v1::Limits { advertiser_id: None, daily: Some(1), total: None };
    let (text, zeros) = ("0100000000000000", "00".repeat(32));
    for (item, expected) in [
        (v1::Item::Revert { id: "r".into() }, format!("02000000 {text} 72")),
        (
            v1::Item::File(mark),
            format!("03000000 {zeros} {text} 66 0100000000000000 02000000000000000000000000000000 0300000000000000 01"),
        ),
        (v1::Item::Horizon(9), "05000000 09000000".into()),
        (
            v1::Item::Offsets { source: "s".into(), offsets },
            format!(
                "06000000 {text} 73 01000000000000000000000000000000 0100000000000000 02000000 0300000000000000
                 0400000000000000 0500000000000000 0600000000000000"
            ),
        ),
        (v1::Item::Incarnation(1), "07000000 0100000000000000".into()),
        (v1::Item::Refused { source: "s".into(), rows: 2 }, format!("08000000 {text} 73 0200000000000000")),
        (
            v1::Item::Budget { campaign_id: "c".into(), limits: Some(limits) },
            format!("0a000000 {text} 63 01 00 01 01000000000000000000000000000000 00"),
        ),
    ] {
        assert_eq!(hex(encode(&item)), expected.split_whitespace().collect::<String>());
    }
}
