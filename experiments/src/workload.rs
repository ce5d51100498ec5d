//! Generates seeded click logs. Click `n` is a pure function of the seed and `n`, so the generator can repeat an
//! earlier click without remembering it.

use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::time::Duration;

use clicktally_connectors::{parse_duration, parse_time};
use clicktally_dataflow::{Id, Kind};
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;

use crate::random::Random;

const COUNTRIES: [&str; 20] = [
    "US", "IN", "BR", "JP", "DE", "GB", "FR", "ID", "MX", "CA", "IT", "ES", "KR", "AU", "NL", "PL", "TR",
    "SE", "NG", "NA",
];
const DEVICES: [&str; 3] = ["mobile", "desktop", "tablet"];
/// How many rows back a copy may reach for the row that it repeats.
const COPY_REACH: u64 = 50_000;
/// The number of consecutive rows in one burst from a click farm.
const FARM_CLICKS: u64 = 250;
const PLATFORMS: [&str; 4] = [
    "Windows NT 10.0; Win64; x64",
    "Macintosh; Intel Mac OS X 10_15_7",
    "Linux; Android 14; K",
    "X11; Linux x86_64",
];
const BOTS: [&str; 3] = ["Mozilla/5.0 (compatible; Googlebot/2.1)", "curl/8.5.0", "python-requests/2.31.0"];

/// The parameters of a generated click stream. The default is the standard workload.
#[derive(Debug, Clone, clap::Args)]
pub struct Workload {
    /// Rows to write, copies included
    #[arg(long, default_value_t = 5_000_000, value_name = "N")]
    pub clicks: u64,
    /// The random seed; the same seed and flags give the same bytes
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Number of distinct ads
    #[arg(long, default_value_t = 1_000_000, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub ads: u32,
    /// Zipf exponent of the ads' popularity; 0 is uniform
    #[arg(long, default_value_t = 1.0, value_parser = skew)]
    pub skew: f64,
    /// Share of the clicks that go to one hot ad, on top of what its popularity gives it
    #[arg(long, default_value_t = 0.0, value_name = "SHARE", value_parser = share)]
    pub hot: f64,
    /// Event time of the first click
    #[arg(long, default_value = "2026-01-01T00:00:00Z", value_name = "TIME", value_parser = start)]
    pub start: i64,
    /// Span of event time that the clicks cover [default: a second for each 11,600 clicks]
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
    /// The longest delay of a late click
    #[arg(long, default_value = "10m", value_name = "DURATION", value_parser = parse_duration)]
    pub lateness: Duration,
    /// Make each id a UUIDv7, which starts with its click's time
    #[arg(long)]
    pub ordered_ids: bool,
    /// Give each row a price and a pricing
    #[arg(long)]
    pub prices: bool,
    /// Give each row a browser's user agent
    #[arg(long)]
    pub agents: bool,
    /// Share of the clicks that come from click farms: 250 in a row, on one ad from one address
    #[arg(long, default_value_t = 0.0, value_name = "SHARE", value_parser = share)]
    pub farms: f64,
    /// Share of the clicks that have a declared bot's user agent
    #[arg(long, default_value_t = 0.0, value_name = "SHARE", value_parser = share)]
    pub bots: f64,
    /// Share of the clicks that are a user's second click on an ad within two seconds
    #[arg(long, default_value_t = 0.0, value_name = "SHARE", value_parser = share)]
    pub doubles: f64,
    /// Share of the clicks that come from one address and user on one ad
    #[arg(long, default_value_t = 0.0, value_name = "SHARE", value_parser = share)]
    pub flood: f64,
    /// Share of the rows that are impressions, deliveries, conversions, wins and win notices
    #[arg(long, default_value_t = 0.0, value_name = "SHARE", value_parser = share)]
    pub others: f64,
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

#[derive(Clone, Copy)]
struct Click {
    kind: Kind,
    /// For a conversion, the click that it follows.
    cause: Option<[u8; 16]>,
    price_cents: Option<u32>,
    agent: Option<Agent>,
    id: [u8; 16],
    ad: u32,
    ts_ms: i64,
    country: usize,
    device: usize,
    user: u32,
    ip: Ipv4Addr,
}

#[derive(Clone, Copy)]
enum Agent {
    Browser { platform: usize, version: u32 },
    Bot(usize),
}

impl Workload {
    /// Writes the clicks as JSON lines.
    pub fn write(&self, out: impl Write) -> io::Result<()> {
        let mut out = io::BufWriter::with_capacity(1 << 20, out);
        self.write_rows(0..self.clicks, &mut out)?;
        out.flush()
    }

    pub(crate) fn write_rows(&self, mut rows: std::ops::Range<u64>, out: &mut impl Write) -> io::Result<()> {
        rows.try_for_each(|row| self.row(row).write(out, ""))
    }

    /// Writes rows that also have one of their ad's three values of `creative`, that creative's `layout`, and one of 20
    /// values of `placement`. The values come from the id, so that all copies of a click agree.
    #[cfg(feature = "bench")]
    pub(crate) fn write_rows_with_dimensions(
        &self,
        mut rows: std::ops::Range<u64>,
        out: &mut impl Write,
    ) -> io::Result<()> {
        let (mut members, mut digits) = (String::new(), itoa::Buffer::new());
        rows.try_for_each(|row| {
            let click = self.row(row);
            let (variant, placement) = (click.id[0] % 3, click.id[1] % 20);
            members.clear();
            members.extend([r#","creative":"cr"#, digits.format(click.ad * 3 + u32::from(variant))]);
            members.extend([r#"","placement":"p"#, digits.format(placement)]);
            members.extend([r#"","layout":""#, ["banner", "native", "video"][usize::from(variant)], "\""]);
            click.write(out, &members)
        })
    }

    /// Returns the id, ad, country and time of each row that does not repeat an earlier one.
    #[cfg(feature = "bench")]
    pub(crate) fn originals(&self) -> impl Iterator<Item = (Id<'static>, u32, &'static str, i64)> {
        let is_first =
            |&row: &u64| row == 0 || self.random(row, 0).random::<f64>() >= self.copies + self.conflicts;
        let clicks = (0..self.clicks).filter(is_first).map(|row| self.click_with_options(row));
        clicks.map(|click| (Id::Uuid(click.id), click.ad, COUNTRIES[click.country], click.ts_ms))
    }

    /// Writes a diff file with the given number of corrections to these clicks, as JSON lines. It cycles through voids,
    /// replacements and adjustments.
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
            writeln!(
                out,
                r#"{{"{}":"{}","type":"{}","diff":-1}}"#,
                click.id_field(),
                Id::Uuid(click.id),
                click.kind
            )?;
            if turn % 3 == 1 && replaced.insert(click.id) {
                Click { ad: random.random_range(1..=self.ads), ..click }.write(&mut out, r#","diff":1"#)?;
            }
        }
        out.flush()
    }

    /// Returns the event at position `row`: an original, an exact copy or a conflicting copy.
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
        let click = self.click_with_options(original);
        conflict.map_or(click, |(shift_ms, country)| Click {
            ts_ms: click.ts_ms + shift_ms,
            country,
            ..click
        })
    }

    /// Returns the plain click for `row` with the options for event types, prices and invalid traffic applied.
    fn click_with_options(&self, row: u64) -> Click {
        let (mut click, random) = (self.click(row), &mut self.random(row, 2));
        click.price_cents = self.prices.then(|| random.random_range(1..500));
        click.agent = self.agents.then(|| Agent::Browser {
            platform: random.random_range(0..PLATFORMS.len()),
            version: random.random_range(100..150),
        });
        let earlier = || self.click(row.saturating_sub(1));
        if random.random_bool(self.others) {
            click.kind = Kind::ALL[random.random_range(1..Kind::ALL.len())];
            if click.kind == Kind::Conversion {
                let cause = earlier();
                click = Click { cause: Some(cause.id), ad: cause.ad, user: cause.user, ..click };
            }
        } else if random.random_bool(self.flood) {
            click = Click { ad: 1, user: 1, ip: Ipv4Addr::new(203, 0, 113, 1), ..click };
        } else if self.farms > 0.0 && self.random(row / FARM_CLICKS, 3).random_bool(self.farms) {
            let first = self.click(row - row % FARM_CLICKS);
            click = Click {
                ad: first.ad,
                ip: first.ip,
                ts_ms: first.ts_ms + (row % FARM_CLICKS) as i64,
                ..click
            };
        } else if random.random_bool(self.bots) {
            click.agent = Some(Agent::Bot(random.random_range(0..BOTS.len())));
        } else if random.random_bool(self.doubles) {
            let first = earlier();
            click = Click {
                ad: first.ad,
                user: first.user,
                ip: first.ip,
                ts_ms: first.ts_ms + random.random_range(1..2000),
                ..click
            };
        }
        click
    }

    /// Returns the plain click for `row`, which has no price, user agent or invalid-traffic pattern.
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
        let ts_ms = self.start + due_ms as i64 - late_ms as i64;
        if self.ordered_ids {
            id[..6].copy_from_slice(&ts_ms.to_be_bytes()[2..]);
            id[6] |= 0x70;
        }
        Click {
            kind: Kind::Click,
            cause: None,
            price_cents: None,
            agent: None,
            id,
            ad: if random.random_bool(self.hot) { 1 } else { ad },
            ts_ms,
            country: random.random_range(0..COUNTRIES.len()),
            device: random.random_range(0..DEVICES.len()),
            user: random.random_range(0..50_000_000),
            ip: Ipv4Addr::from_bits(random.random()),
        }
    }

    /// Returns a generator that depends only on the seed, `row` and `purpose`. Each purpose is an independent stream.
    fn random(&self, row: u64, purpose: u64) -> Random {
        let base: u64 = Random::seed_from_u64(self.seed ^ purpose.reverse_bits()).random();
        Random::seed_from_u64(base ^ row)
    }
}

impl Click {
    fn id_field(&self) -> &str {
        if self.kind == Kind::Click { "click_id" } else { "event_id" }
    }

    /// Writes the event as one JSON line, with `extra` inserted before the closing brace.
    fn write(&self, out: &mut impl Write, extra: &str) -> io::Result<()> {
        let Self { ad, ts_ms, user, ip, .. } = self;
        let (country, device, mut digits) =
            (COUNTRIES[self.country], DEVICES[self.device], itoa::Buffer::new());
        // The JSON is formatted by hand for speed, because a benchmark's load generator shares cores with the server.
        write!(out, r#"{{"{}":"{}"#, self.id_field(), Id::Uuid(self.id))?;
        let [a, b, c, d] = ip.octets().map(i64::from);
        let visitor = [r#","country":""#, country, r#"","device":""#, device, r#"","user_id":"u_"#];
        let members: [(&[&str], i64); 7] = [
            (&[r#"","ad_id":"ad_"#], (*ad).into()),
            (&[r#"","ts":"#], *ts_ms),
            (&visitor, (*user).into()),
            (&[r#"","ip":""#], a),
            (&["."], b),
            (&["."], c),
            (&["."], d),
        ];
        for (texts, number) in members {
            texts
                .iter()
                .chain(&[digits.format(number)])
                .try_for_each(|text| out.write_all(text.as_bytes()))?;
        }
        out.write_all(b"\"")?;
        if self.kind != Kind::Click {
            write!(out, r#","type":"{}""#, self.kind)?;
        }
        if let Some(cause) = self.cause {
            write!(out, r#","click_id":"{}""#, Id::Uuid(cause))?;
        }
        if let Some(cents) = self.price_cents {
            let pricing = match self.kind {
                Kind::Click => "cpc",
                Kind::Conversion => "cpa",
                _ => "cpm",
            };
            write!(out, r#","price":{}.{:02},"pricing":"{pricing}""#, cents / 100, cents % 100)?;
        }
        match self.agent {
            Some(Agent::Bot(bot)) => write!(out, r#","user_agent":"{}""#, BOTS[bot])?,
            Some(Agent::Browser { platform, version }) => {
                write!(out, r#","user_agent":"Mozilla/5.0 ({}) AppleWebKit/537.36 "#, PLATFORMS[platform])?;
                write!(out, r#"(KHTML, like Gecko) Chrome/{version}.0.0.0 Safari/537.36""#)?;
            }
            None => {}
        }
        writeln!(out, "{extra}}}")
    }
}
