//! Generates labelled clicks: people, and three kinds of fraud that stay under the limits of the rules.

use std::ops::Range;

use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;

use crate::random::Random;

pub(super) const HEADER: &str = "click_id,ts,ad_id,publisher_id,user_id,ip,kind,is_fraud\n";
/// The kinds of fraud. Each farm has new addresses and users, and picks a publisher at random.
pub(super) const KINDS: [&str; 3] = ["slow farm", "changing users", "home proxies"];
const START_MS: i64 = 1_767_225_600_000;
const HOUR_MS: i64 = 3_600_000;
pub(super) const HOURS: i64 = 12;
const PUBLISHERS: u32 = 200;
/// How many clicks one farm makes, in one hour.
const FARM_CLICKS: u64 = 1500;

/// Returns about `count` rows of CSV in the order of time, of which a twentieth are fraud.
pub(super) fn generate(count: u64) -> Vec<String> {
    let (mut random, mut rows) = (Random::seed_from_u64(1), Vec::new());
    let mut add =
        |random: &mut Random, times: Range<i64>, publisher: u32, user: String, ip: u32, kind: &str| {
            let (ts, ad, ip) = (
                START_MS + random.random_range(times),
                random.random_range(0..1000),
                std::net::Ipv4Addr::from(ip),
            );
            let row = format!(
                "c{},{ts},ad{ad},p{publisher},{user},{ip},{kind},{}\n",
                rows.len(),
                u8::from(kind != "person")
            );
            rows.push((ts, row));
        };
    let zipf = |size: u64, exponent| Zipf::new(size as f64, exponent).expect("the size is at least 1");
    let (people, sites) = (zipf(count, 0.5), zipf(PUBLISHERS.into(), 1.0));
    for _ in 0..count - count / 20 {
        // A fifth of the people share the addresses of mobile carriers, so a busy address or subnet proves nothing.
        let (person, site) = (random.sample(people) as u32, random.sample(sites) as u32);
        let spread = person.wrapping_mul(2_654_435_761);
        let ip = if person % 5 == 0 { 0x6440_0000 + spread % (count as u32 / 200 + 1) } else { spread };
        add(&mut random, 0..HOURS * HOUR_MS, site, format!("u{person}"), ip, "person");
    }
    for farm in 0..count / 20 / FARM_CLICKS {
        let (start, site) =
            (random.random_range(0..(HOURS - 1) * HOUR_MS), random.random_range(1..=PUBLISHERS));
        let (base, kind) = (random.random::<u32>() & 0x7fff_0000, farm as usize % KINDS.len());
        for click in 0..FARM_CLICKS as u32 {
            let (user, ip) = match kind {
                // 150 addresses in 10 subnets, each with one user, click every six minutes.
                0 => (click % 150, base + click % 10 * 256 + click % 150 / 10),
                // Five addresses have a new user for each click.
                1 => (click, base + click % 5 * 256),
                // Each click has an address and a user of its own.
                _ => (click, random.random()),
            };
            let at = start + i64::from(click) * HOUR_MS / FARM_CLICKS as i64;
            add(&mut random, at..at + 30_000, site, format!("f{farm}-{user}"), ip, KINDS[kind]);
        }
    }
    rows.sort();
    rows.into_iter().map(|(_, row)| row).collect()
}
