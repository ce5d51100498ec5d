//! Simulates a small ad market second by second, for `demo`. Its traffic includes duplicates, late events, lost
//! beacons, bots, click farms and malformed rows.

use std::collections::{BTreeMap, VecDeque};

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::random::Random;

const COUNTRIES: [&str; 10] = ["US", "US", "US", "DE", "DE", "GB", "FR", "BR", "IN", "JP"];
const DEVICES: [&str; 6] = ["mobile", "mobile", "mobile", "desktop", "desktop", "tablet"];
const PUBLISHERS: [&str; 4] = ["news", "weather", "games", "video"];
const FORMATS: [&str; 3] = ["banner", "video", "native"];
/// The interval between bursts from a click farm, in seconds.
const FARM_EVERY: i64 = 17 * 60;
const REMEMBERED_CLICKS: usize = 1000;

/// A generator of ad traffic. The same seed and the same calls give the same events.
pub struct Market {
    random: Random,
    /// The rows that have not arrived yet, by their second of arrival.
    due: BTreeMap<i64, Vec<String>>,
    next_id: u64,
    /// The ids of the latest clicks, oldest first.
    clicks: VecDeque<String>,
}

impl Market {
    /// The campaigns, as (advertiser, campaign, daily budget). The first has the most traffic, and the last never
    /// converts.
    pub const CAMPAIGNS: [(&str, &str, u32); 6] = [
        ("outdoors", "tents", 9000),
        ("kitchen", "knives", 3900),
        ("travel", "islands", 6000),
        ("outdoors", "boots", 3500),
        ("travel", "trains", 2400),
        ("kitchen", "kettles", 4000),
    ];

    /// The advertiser whose prices come from the [catalog](Self::catalog).
    pub const FIXED_PRICES: &str = "travel";

    /// Creates a market in which nothing has happened yet.
    pub fn new(seed: u64) -> Self {
        Self {
            random: Random::seed_from_u64(seed),
            due: BTreeMap::new(),
            next_id: 0,
            clicks: VecDeque::new(),
        }
    }

    /// Appends the rows that arrive in a Unix second to `out`, as JSON lines. With `has_bidder`, it also generates wins
    /// and win notices.
    pub fn second(&mut self, second: i64, has_bidder: bool, out: &mut String) {
        let daylight =
            1.0 - 0.45 * ((second % 86_400 - 3 * 3600) as f64 / 86_400.0 * std::f64::consts::TAU).cos();
        for _ in 0..(6.0 * daylight * self.random.random_range(0.5..1.5)).round() as u32 {
            self.impression(second, has_bidder);
        }
        if second % FARM_EVERY == 0 {
            let (ad, ip) = (self.ad(), format!("203.0.113.{}", self.random.random_range(1..255)));
            for index in 0..110 {
                self.click(json!({"ts": second * 1000 + index * 100, "ip": ip, "user_id": format!("farm-{second}-{index}")}), &ad);
            }
        }
        if self.random.random_ratio(1, 600) {
            let broken = [
                r#"{"click_id":"r1","ad_id":"tents-banner","ts":"just now"}"#,
                r#"{"click_id":"${CLICK_ID}","ad_id":"boots-video","ts":1780000000}"#,
                r#"{"click_id":"r2","ad_id":"knives-banner","ts":1780000000,"price":"free"}"#,
            ];
            self.due
                .entry(second)
                .or_default()
                .extend(broken.choose(&mut self.random).map(|row| row.to_string()));
        }
        while let Some(rows) = self.due.first_entry().filter(|it| *it.key() <= second) {
            rows.remove().iter().for_each(|row| out.extend([row.as_str(), "\n"]));
        }
    }

    /// Returns the catalog as CSV. The advertiser `travel` pays fixed prices in euros, and the others' clicks have prices
    /// of their own.
    pub fn catalog() -> String {
        let mut rows = String::from("ad_id,campaign_id,advertiser_id,ad_format,price,pricing,currency\n");
        for (advertiser, campaign, _) in Self::CAMPAIGNS {
            for (format, cents) in FORMATS.into_iter().zip([45, 60, 52]) {
                let price =
                    if advertiser == Self::FIXED_PRICES { format!("0.{cents},cpc,EUR") } else { ",,".into() };
                rows += &format!("{campaign}-{format},{campaign},{advertiser},{format},{price}\n");
            }
        }
        rows
    }

    /// Returns a diff file that voids up to six clicks from some minutes ago.
    pub fn correction(&mut self) -> String {
        let at = self.random.random_range(0..=self.clicks.len() / 2);
        let voided = self.clicks.drain(at..self.clicks.len().min(at + 6));
        voided.map(|id| format!("{}\n", json!({"click_id": id, "diff": -1}))).collect()
    }

    fn ad(&mut self) -> Value {
        let random = &mut self.random;
        let campaign = (random.random::<f64>().powf(1.5) * Self::CAMPAIGNS.len() as f64) as usize;
        let (advertiser, campaign, _) = Self::CAMPAIGNS[campaign];
        let format = FORMATS[(random.random::<f64>().powi(2) * FORMATS.len() as f64) as usize];
        json!({
            "ad_id": format!("{campaign}-{format}"), "campaign_id": campaign, "advertiser_id": advertiser,
            "publisher_id": PUBLISHERS.choose(random), "country": COUNTRIES.choose(random), "device": DEVICES.choose(random),
        })
    }

    /// Generates one auction and its impression, which sometimes leads to a click and a conversion.
    fn impression(&mut self, second: i64, has_bidder: bool) {
        let (ad, auction, ts_ms) =
            (self.ad(), self.id("a"), second * 1000 + self.random.random_range(0..1000));
        for (kind, loss) in [("win", 0.0), ("win_notice", 0.01), ("impression", 0.03)] {
            if (has_bidder || kind == "impression") && !self.random.random_bool(loss) {
                self.send(json!({"type": kind, "exchange": "open", "auction_id": auction, "imp_id": "1", "ts": ts_ms}), &ad);
            }
        }
        if !self.random.random_bool(0.09) {
            return;
        }
        let user = self.random.random_range(0..400_000u32);
        let (ip, user) = (std::net::Ipv4Addr::from_bits(0x0a00_0000 + user * 41), format!("u{user}"));
        let mut click = json!({"ts": ts_ms + 900, "ip": ip, "user_id": user});
        match self.random.random_range(0..100) {
            0 => click["user_agent"] = "curl/8.5.0".into(),
            1..3 => _ = self.click(json!({"ts": ts_ms + 600, "ip": ip, "user_id": user}), &ad),
            _ => {}
        }
        let click_id = self.click(click, &ad);
        if ad["campaign_id"] != "kettles" && self.random.random_bool(0.04) {
            let (click_id, user) = match self.random.random_range(0..10) {
                0 => (None, "a-stranger"),
                1..4 => (None, &*user),
                _ => (Some(click_id), &*user),
            };
            let (id, ts_ms) = (self.id("v"), ts_ms + self.random.random_range(20_000..900_000));
            self.send(json!({"type": "conversion", "event_id": id, "click_id": click_id, "user_id": user, "ts": ts_ms}), &ad);
        }
    }

    fn click(&mut self, mut click: Value, ad: &Value) -> String {
        let id = self.id("c");
        let price = format!("0.{}", self.random.random_range(20..80));
        click["click_id"] = id.as_str().into();
        if ad["advertiser_id"] != Self::FIXED_PRICES {
            (click["price"], click["pricing"]) = (price.into(), "cpc".into());
        }
        self.send(click, ad);
        self.clicks.push_back(id.clone());
        self.clicks.drain(..self.clicks.len().saturating_sub(REMEMBERED_CLICKS));
        id
    }

    /// Schedules the arrival of an event with the fields of `ad`. A few events arrive twice, and a few arrive late.
    fn send(&mut self, event: Value, ad: &Value) {
        let (second, event, ad) =
            (event["ts"].as_i64().unwrap_or(0) / 1000 + 1, event.to_string(), ad.to_string());
        let row = format!("{},{}", event.trim_end_matches('}'), &ad[1..]);
        let delay = if self.random.random_bool(0.04) { self.random.random_range(60..2400) } else { 0 };
        if self.random.random_bool(0.02) {
            self.due.entry(second + delay + self.random.random_range(0..90)).or_default().push(row.clone());
        }
        self.due.entry(second + delay).or_default().push(row);
    }

    fn id(&mut self, prefix: &str) -> String {
        self.next_id += 1;
        format!("{prefix}{}", self.next_id)
    }
}
