//! Generates input for `bridge`: a bidder's wins, the exchanges' notices and the beacons, with a known number of each
//! kind of fault.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::random::Random;

/// The faults that can be injected. An auction has at most one.
const FAULTS: [&str; 12] = [
    "copied_win",
    "lost_win",
    "copied_notice",
    "lost_notice",
    "lost_beacon",
    "copied_beacon",
    "delayed_beacon",
    "second_beacon",
    "reused_event_id",
    "keyless_beacon",
    "bot_beacon",
    "shared_auction_id",
];

/// Writes `wins.jsonl`, `notices.jsonl` and `beacons.jsonl` for auctions spread over the minute from `start_ms`. About
/// one auction in ten has a fault, and `faults.json` gives the count of each kind.
pub fn write_auctions(auctions: u64, start_ms: i64, seed: u64, folder: &Path) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let create = |name| File::create(folder.join(name)).map(BufWriter::new);
    let (mut wins, mut notices, mut beacons) =
        (create("wins.jsonl")?, create("notices.jsonl")?, create("beacons.jsonl")?);
    let (mut random, mut faults) =
        (Random::seed_from_u64(seed), BTreeMap::from(FAULTS.map(|fault| (fault, 0))));
    // The latest auction without a fault. It is cleared once a faulty auction has reused one of its ids.
    let mut sound = None;
    for number in 0..auctions {
        let fault = FAULTS.choose(&mut random).copied().filter(|_| random.random_bool(0.1));
        let lender = matches!(fault, Some("reused_event_id" | "shared_auction_id")).then(|| sound.take());
        let (fault, lender) = (fault.filter(|_| lender != Some(None)), lender.flatten().unwrap_or(number));
        fault.into_iter().for_each(|fault| *faults.entry(fault).or_default() += 1);
        sound = if fault.is_none() { Some(number) } else { sound };

        let is = |name| fault == Some(name);
        let (exchange, auction) = if is("shared_auction_id") { ("other", lender) } else { ("main", number) };
        let ts_ms = start_ms + (u128::from(number) * 60_000 / u128::from(auctions)) as i64;
        let row = |kind, ts_ms| {
            json!({
                "type": kind, "exchange": exchange, "auction_id": auction.to_string(), "imp_id": "1",
                "ad_id": format!("ad_{}", number % 10), "ts": ts_ms,
            })
        };
        let mut beacon = row("impression", ts_ms + if is("delayed_beacon") { 1_800_000 } else { 0 });
        beacon["event_id"] = format!("b{}", if is("reused_event_id") { lender } else { number }).into();
        // Of two beacons with one id the later is dropped, so make the faulty one a millisecond later.
        beacon["ts"] = (beacon["ts"].as_i64().unwrap_or(ts_ms) + i64::from(is("reused_event_id"))).into();
        beacon["imp_id"] = if is("keyless_beacon") { "${AUCTION_IMP_ID}" } else { "1" }.into();
        beacon["user_agent"] = is("bot_beacon").then_some("curl/8.5.0").into();
        let write = |out: &mut BufWriter<File>, row: &Value, lost, copied| {
            (0..1 + u8::from(is(copied)) - u8::from(is(lost))).try_for_each(|_| writeln!(out, "{row}"))
        };
        write(&mut wins, &row("win", ts_ms), "lost_win", "copied_win")?;
        write(&mut notices, &row("win_notice", ts_ms), "lost_notice", "copied_notice")?;
        write(&mut beacons, &beacon, "lost_beacon", "copied_beacon")?;
        if is("second_beacon") {
            beacon["event_id"] = format!("b{number}-again").into();
            writeln!(beacons, "{beacon}")?;
        }
    }
    [wins, notices, beacons].iter_mut().try_for_each(Write::flush)?;
    std::fs::write(folder.join("faults.json"), format!("{:#}\n", json!(faults)))
}
