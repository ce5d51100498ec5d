//! Generates click logs. Click `n` is a function of the seed and `n`, so a copy needs no memory.

use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::time::Duration;

use clicktally_connectors::{parse_duration, parse_time};
use clicktally_dataflow::Id;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;

use crate::Random;

const COUNTRIES: [&str; 20] = [
    "US", "IN", "BR", "JP", "DE", "GB", "FR", "ID", "MX", "CA", "IT", "ES", "KR", "AU", "NL", "PL", "TR",
    "SE", "NG", "NA",
];
const DEVICES: [&str; 3] = ["mobile", "desktop", "tablet"];
/// A copy repeats one of so many clicks before it.
const COPY_REACH: u64 = 50_000;

/// A stream of clicks. The default is the standard workload.
#[derive(Debug, Clone, clap::Args)]
pub struct Workload {
    /// Rows to write, copies included
    #[arg(long, default_value_t = 5_000_000, value_name = "N")]
    pub clicks: u64,
    /// The same seed and flags give the same bytes
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Different ads
    #[arg(long, default_value_t = 1_000_000, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub ads: u32,
    /// Zipf exponent of the ads' popularity; 0 is uniform
    #[arg(long, default_value_t = 1.0, value_parser = skew)]
    pub skew: f64,
    /// Share of the clicks that go to one ad, beyond its popularity
    #[arg(long, default_value_t = 0.0, value_name = "SHARE", value_parser = share)]
    pub hot: f64,
    /// Event time of the first click
    #[arg(long, default_value = "2026-01-01T00:00:00Z", value_name = "TIME", value_parser = start)]
    pub start: i64,
    /// Event time that the clicks cover [default: a second for each 11,600]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub span: Option<Duration>,
    /// Share of the rows that repeat a recent click exactly
    #[arg(long, default_value_t = 0.02, value_name = "SHARE", value_parser = share)]
    pub copies: f64,
    /// Share of the rows that repeat a recent click's id with another time and country
    #[arg(long, default_value_t = 0.0, value_name = "SHARE", value_parser = share)]
    pub conflicts: f64,
    /// Share of the clicks that arrive late
    #[arg(long, default_value_t = 0.01, value_name = "SHARE", value_parser = share)]
    pub late: f64,
    /// How late they are at most
    #[arg(long, default_value = "10m", value_name = "DURATION", value_parser = parse_duration)]
    pub lateness: Duration,
}

impl Default for Workload {
    fn default() -> Self {
        use clap::{Args, FromArgMatches};
        let matches = Self::augment_args(clap::Command::new("")).get_matches_from([""]);
        Self::from_arg_matches(&matches).expect("every flag has a default")
    }
}

fn share(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or_else(|| "give a number from 0 to 1".into())
}

fn skew(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|skew| (0.0..=10.0).contains(skew))
        .ok_or_else(|| "give a number from 0 to 10".into())
}

fn start(text: &str) -> Result<i64, String> {
    parse_time(text, &jiff::tz::TimeZone::UTC)
        .ok_or_else(|| "give a time such as 2026-01-01T00:00:00Z".into())
}

struct Click {
    id: [u8; 16],
    ad: u32,
    ts_ms: i64,
    country: usize,
    device: usize,
    user: u32,
    ip: Ipv4Addr,
}

impl Workload {
    /// Writes the clicks as JSON lines.
    pub fn write(&self, out: impl Write) -> io::Result<()> {
        let mut out = io::BufWriter::with_capacity(1 << 20, out);
        for row in 0..self.clicks {
            self.row(row).write(&mut out, "")?;
        }
        out.flush()
    }

    /// Writes a diff file of so many corrections to these clicks, as JSON lines: voids, replacements
    /// and adjustments by turns.
    pub fn write_corrections(&self, corrections: u64, out: impl Write) -> io::Result<()> {
        let mut out = io::BufWriter::new(out);
        let mut replaced = std::collections::HashSet::new();
        let mut random = self.random(u64::MAX, 0);
        for turn in 0..if self.clicks == 0 { 0 } else { corrections } {
            let click = self.row(random.random_range(0..self.clicks));
            if turn % 3 == 2 {
                let (Click { ad, ts_ms, .. }, country) = (&click, COUNTRIES[click.country]);
                let clicks = random.random_range(1..=5);
                writeln!(
                    out,
                    r#"{{"ad_id":"ad_{ad}","country":"{country}","time":{ts_ms},"diff":{clicks}}}"#
                )?;
                continue;
            }
            writeln!(out, r#"{{"click_id":"{}","diff":-1}}"#, Id::Uuid(click.id))?;
            if turn % 3 == 1 && replaced.insert(click.id) {
                Click { ad: random.random_range(1..=self.ads), ..click }.write(&mut out, r#","diff":1"#)?;
            }
        }
        out.flush()
    }

    fn row(&self, row: u64) -> Click {
        let mut conflict = None;
        let mut original = row;
        // The row that is repeated may itself be a repeat.
        loop {
            let mut random = self.random(original, 0);
            let kind: f64 = random.random();
            if original == 0 || kind >= self.copies + self.conflicts {
                break;
            }
            if kind >= self.copies {
                conflict.get_or_insert((
                    random.random_range(-60_000..60_000),
                    random.random_range(0..COUNTRIES.len()),
                ));
            }
            original -= random.random_range(1..=original.min(COPY_REACH));
        }
        let click = self.click(original);
        conflict.map_or(Click { ..click }, |(shift_ms, country)| Click {
            ts_ms: click.ts_ms + shift_ms,
            country,
            ..click
        })
    }

    fn click(&self, row: u64) -> Click {
        let random = &mut self.random(row, 1);
        let popularity = Zipf::new(f64::from(self.ads.max(1)), self.skew);
        let ad = popularity.map_or(1, |popularity| random.sample(popularity) as u32);
        let due_ms = match self.span {
            Some(span) => span.as_millis() * u128::from(row) / u128::from(self.clicks.max(1)),
            None => u128::from(row) * 1000 / 11_600,
        };
        let late_ms = if random.random_bool(self.late) {
            random.random_range(0..=self.lateness.as_millis())
        } else {
            0
        };
        let mut id: [u8; 16] = random.random();
        (id[6], id[8]) = (id[6] & 0x0f | 0x40, id[8] & 0x3f | 0x80);
        Click {
            id,
            ad: if random.random_bool(self.hot) { 1 } else { ad },
            ts_ms: self.start + due_ms as i64 - late_ms as i64,
            country: random.random_range(0..COUNTRIES.len()),
            device: random.random_range(0..DEVICES.len()),
            user: random.random_range(0..50_000_000),
            ip: Ipv4Addr::from_bits(random.random()),
        }
    }

    fn random(&self, row: u64, purpose: u64) -> Random {
        let base: u64 = Random::seed_from_u64(self.seed ^ purpose << 63).random();
        Random::seed_from_u64(base ^ row)
    }
}

impl Click {
    fn write(&self, out: &mut impl Write, extra: &str) -> io::Result<()> {
        let Self { ad, ts_ms, user, ip, .. } = self;
        let (id, country, device) = (Id::Uuid(self.id), COUNTRIES[self.country], DEVICES[self.device]);
        writeln!(
            out,
            r#"{{"click_id":"{id}","ad_id":"ad_{ad}","ts":{ts_ms},"country":"{country}","device":"{device}","user_id":"u_{user}","ip":"{ip}"{extra}}}"#
        )
    }
}
