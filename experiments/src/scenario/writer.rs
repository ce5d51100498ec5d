//! Generates a scenario's random events, corrections and validity rules.

use std::collections::BTreeMap;

use clicktally_dataflow::{
    Action, Adjustment, Block, Correction, Event, ExtraRules, FullEvent, Id, Ip, Key, Kind, Minute, Money,
    Networks, OwnedRecord, PREFETCH, Pairs, Pricing, Rules, Score, Target,
};
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::script::{FIRST_MINUTE, Knobs};
use crate::random::Random;

const IPS: [&str; 9] = [
    "10.0.0.1",
    "::ffff:10.0.0.1",
    "10.0.0.200",
    "10.0.0.*",
    "10.0.1.1",
    "2001:db8::1",
    "2001:db8:0:ff::1",
    "2001:db8:1::1",
    "hashed",
];

pub(super) struct Writer {
    pub(super) knobs: Knobs,
    pub(super) random: Random,
}

impl Writer {
    /// Returns true with a probability. A zero draws no number, so a knob that is off leaves a seed's input as it is.
    pub(super) fn chance(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.random.random_bool(probability)
    }

    /// Returns every copy of every event as (arrival time in milliseconds, record), in order of arrival.
    pub(super) fn arrivals(&mut self) -> Vec<(i64, OwnedRecord)> {
        let mut arrivals = Vec::new();
        for number in 0..self.knobs.ids {
            let first = self.version(number);
            for _ in 0..self.random.random_range(1..=self.knobs.max_copies) {
                let copy = if self.random.random_bool(self.knobs.conflicts) {
                    self.conflicting(number, &first)
                } else {
                    first.clone()
                };
                let max_delay_ms = if self.random.random_bool(self.knobs.late) {
                    i64::from(self.knobs.minutes) * 60_000
                } else {
                    30_000
                };
                let arrival_ms = copy.record().ts_ms() + self.random.random_range(0..max_delay_ms);
                let is_second_half = arrival_ms / 60_000 > i64::from(FIRST_MINUTE + self.knobs.minutes / 2);
                let copy = self.with_extras(copy, is_second_half);
                arrivals.push((
                    arrival_ms,
                    if self.chance(self.knobs.extra_rules) { as_prefetch(&copy) } else { copy },
                ));
            }
        }
        arrivals.sort();
        arrivals
    }

    /// Returns the event, sometimes with declared dimensions and a currency, and then without some of what a catalog
    /// can fill in.
    fn with_extras(&mut self, record: OwnedRecord, has_creative: bool) -> OwnedRecord {
        if !self.chance(self.knobs.extras) {
            return record;
        }
        let (mut event, mut buffer) = (record.record().full(), Vec::new());
        if self.chance(self.knobs.catalog) {
            (event.event.dimensions[2], event.event.price_micros) = ("", None);
        }
        let extras = self.extras(has_creative, true, &mut buffer);
        OwnedRecord::from_full(&FullEvent { extras, ..event }).expect("the event is small and in range")
    }

    /// Returns a conflicting version of `first`. It ties with `first` on up to three leading keys of the winner rule,
    /// so that the later keys also get to decide.
    fn conflicting(&mut self, number: u32, first: &OwnedRecord) -> OwnedRecord {
        let other = self.version(number);
        let (first, mut other) = (first.record().event(), other.record().event());
        let shared = self.random.random_range(0..4);
        other.ts_ms = if shared > 0 { first.ts_ms } else { other.ts_ms };
        other.dimensions = if shared > 1 { first.dimensions } else { other.dimensions };
        other.price_micros = if shared > 2 { first.price_micros } else { other.price_micros };
        pack(&other)
    }

    /// Returns a random event with the id that `number` stands for.
    fn version(&mut self, number: u32) -> OwnedRecord {
        let (key, dimensions) = (key(number), self.dimensions());

        let random = &mut self.random;
        let second = random.random_range(0..i64::from(self.knobs.minutes) * 60);
        let user = format!("u{}", random.random_range(0..12));
        pack(&Event {
            kind: key.kind(),
            dimensions: dimensions.each_ref().map(String::as_str),
            price_micros: *[None, Some(0), Some(1), Some(1_250_000), Some(Money::MAX_PRICE_MICROS)]
                .choose(random)
                .unwrap_or(&None),
            pricing: Pricing::ALL.get(random.random_range(0..4)).copied(),
            user_id: if random.random_bool(0.9) { &user } else { "" },
            ip: IPS.get(random.random_range(0..=IPS.len())).map(|ip| Ip::new(ip)),
            bot: random.random_bool(0.05),
            fraud_score: [0.5, 0.899, 0.9].get(random.random_range(0..30)).copied().and_then(Score::new),
            ..Event::click(
                key.id(),
                "",
                (i64::from(FIRST_MINUTE - self.knobs.minutes / 1440 * 720) * 60 + second) * 1000,
            )
        })
    }

    fn dimensions(&mut self) -> [String; 6] {
        let random = &mut self.random;
        let ad = if random.random_bool(self.knobs.hot) { 1 } else { random.random_range(0..self.knobs.ads) };
        let ad = ad_name(ad);
        let mut pick = |values: &[&'static str]| *values.choose(random).unwrap_or(&"");
        [&*ad, pick(&["", "c1"]), pick(&["v1", "v2"]), "", pick(&["", "DE", "US"]), pick(&["mobile", "tv"])]
            .map(String::from)
    }

    /// Returns random rules and the minute they apply from. Rate limits range from 2 to too high to fire, so that cells
    /// (one ad in one minute) are exercised both with and without an index.
    pub(super) fn rules(&mut self, is_first: bool) -> (Minute, Rules) {
        let random = &mut self.random;
        let rules = Rules {
            blocked: random.random_bool(0.8),
            bot: random.random_bool(0.8),
            score: [0.9, 0.9, 0.5].get(random.random_range(0..4)).copied().and_then(Score::new),
            ip_rate: [2, 4, 7, 100].get(random.random_range(0..5)).copied(),
            subnet_rate: [3, 9, 16, 500].get(random.random_range(0..5)).copied(),
            repeat_ms: [0, 10_000, 10_000, 60_000].get(random.random_range(0..5)).copied(),
        };
        let from = if is_first && random.random_bool(0.7) {
            0
        } else {
            FIRST_MINUTE + random.random_range(0..self.knobs.minutes)
        };
        (from, if !is_first && random.random_bool(0.2) { Rules::default() } else { rules })
    }

    /// Returns random extra rules and the minute they apply from. The first ones are all on.
    pub(super) fn extra_rules(&mut self, is_first: bool) -> (Minute, ExtraRules) {
        let from = if is_first { 0 } else { FIRST_MINUTE + self.random.random_range(0..self.knobs.minutes) };
        let mut is_on = || is_first || self.random.random_bool(0.7);
        let listed = ["10.0.0.0/25", "10.0.0.128-10.0.1.0", "2001:db8::/48"].into_iter().filter(|_| is_on());
        let networks = Networks::new(listed.filter_map(Networks::parse_range));
        (from, ExtraRules::new(is_on(), networks, is_on()))
    }

    fn block(&mut self) -> Option<Block> {
        let random = &mut self.random;
        let target =
            match *["10.0.0.1", "10.0.0.0/25", "10.0.0.0/24", "10.0.0.0/8", "2001:db8::/40", "hashed", "u1"]
                .choose(random)?
            {
                "u1" => Target::User("u1".into()),
                ip => Target::of_ip(ip)?,
            };
        let from_ms = i64::from(FIRST_MINUTE) * 60_000
            + random.random_range(0..i64::from(self.knobs.minutes) * 60) * 1000;
        Some(Block { target, from_ms, to_ms: *[from_ms + 1000, from_ms + 40_000, i64::MAX].choose(random)? })
    }

    pub(super) fn correction(&mut self) -> Correction {
        let mut actions = BTreeMap::new();
        for _ in 0..self.random.random_range(1..=self.knobs.ids / 10) {
            // Some of these ids never arrive, and many only later.
            let number = self.random.random_range(0..self.knobs.ids + 5);
            let action = match self.random.random_range(0..5) {
                0 => {
                    let version = self.version(number);
                    Action::Assert(self.with_extras(version, true))
                }
                1 if key(number).kind() == Kind::Click
                    && let Some(score) = Score::new(self.random.random_range(0.8..=1.0)) =>
                {
                    Action::Score(score)
                }
                _ => Action::Void,
            };
            actions.insert((key(number), matches!(action, Action::Score(_))), action);
        }
        let blocks = (0..self.random.random_range(0..4) / 2).filter_map(|_| self.block()).collect();
        let adjustments = (0..self.random.random_range(0..3)).map(|_| {
            let adjustment = Adjustment {
                minute: FIRST_MINUTE + self.random.random_range(0..self.knobs.minutes),
                dimensions: self.dimensions(),
                clicks: self.random.random_range(-9..9),
                cost: Money::from_nanos(self.random.random_range(-2..3)),
            };
            if self.chance(self.knobs.extras) {
                adjustment.with_extras(self.extras(true, true, &mut Vec::new()))
            } else {
                adjustment
            }
        });
        Correction {
            blocks,
            adjustments: adjustments.collect(),
            actions: actions.into_iter().map(|((key, _), action)| (key, action)).collect(),
        }
    }
}

/// Some ads' names are prefixes of others', and some differ only past what a label holds inline.
pub(super) fn ad_name(ad: u32) -> String {
    if ad % 5 == 4 { format!("an-ad-with-a-name-too-long-to-be-inline-{ad}") } else { format!("a{ad}") }
}

/// Returns the key for an event number, covering every form of id. Neighbouring numbers share the id's text and differ
/// in event kind or id form.
fn key(number: u32) -> Key {
    let kind = if number % 4 == 3 { Kind::ALL[1 + number as usize / 4 % 5] } else { Kind::Click };
    let text = format!("{}{}", number / 4, if number % 4 == 1 { "\0x" } else { "" });
    let id = match number % 4 {
        0 => {
            // Add 1, because the all-zero UUID is a placeholder and not a valid id.
            Id::Uuid(
                (u128::from(number) + 1)
                    .wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)
                    .to_be_bytes(),
            )
        }
        1 => Id::Tuple(&text),
        _ => Id::Text(&text),
    };
    Key::new(kind, id).expect("the id is short")
}

fn as_prefetch(record: &OwnedRecord) -> OwnedRecord {
    let mut buffer = Vec::new();
    let kept = Pairs::pack([(PREFETCH, "true")], &mut buffer).unwrap_or_default();
    OwnedRecord::from_full(&FullEvent { kept, ..record.record().full() })
        .expect("the event is small and in range")
}

fn pack(event: &Event<'_>) -> OwnedRecord {
    OwnedRecord::new(event).expect("the event is small and in range")
}
