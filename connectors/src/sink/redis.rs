//! The sink target for Redis. Each minute and metric is one expiring hash that maps ad ids to values. The
//! cost in another currency than the deployment's is a metric of its own, such as `cost_EUR`.
//!
//! Redis may evict any key, and a later write would make the hash again with only some of its ads. So the sink
//! remembers how many ads each hash has, and checks that before each write and from time to time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use clicktally_dataflow::{CURRENCY, Labels, Metrics, Minute, minute_of};
use redis::{Client, Cmd, Value};
use serde_json::json;

use super::grouping::{Grouping, extra_of, labels_of};
use super::redis_nodes::Nodes;
use super::target::{Cursor, Ending, METRICS, SinkError, Target, Update, read_metrics, top_list};
use crate::formats::format_minute;

const PREFIX: &str = "clicktally";

/// The most hashes that one check looks at. The next check goes on from there.
const CHECKED_HASHES: usize = 2000;

const EVICTED: SinkError =
    SinkError::Lost("if Redis evicts keys, give it more memory, or the sink a shorter ttl");

/// A minute, the index of a metric in [`METRICS`], and a currency unless it is the deployment's.
type Hash = (Minute, usize, Option<[u8; 3]>);

/// The index of the cost in [`METRICS`].
const COST: usize = METRICS.len() - 1;

pub(super) struct Counters {
    nodes: Nodes,
    ttl: Duration,
    /// The number of ads in each hash that exists. It is complete once a round has been committed.
    lengths: BTreeMap<Hash, usize>,
    /// The time of the last commit, and the names of the keys that it wrote.
    committed: Option<(Instant, Vec<String>)>,
    /// The hash at which the next check starts.
    next_checked: Hash,
    /// The currencies other than the deployment's.
    currencies: Vec<[u8; 3]>,
}

impl Counters {
    pub(super) fn connect(client: &Client, ttl: Duration) -> Result<Self, SinkError> {
        Ok(Self {
            nodes: Nodes::connect(client)?,
            ttl,
            lengths: BTreeMap::new(),
            committed: None,
            next_checked: Hash::default(),
            currencies: Vec::new(),
        })
    }

    /// Returns every hash that a minute may have.
    fn hashes(&self, minute: Minute) -> Vec<Hash> {
        let costs = self.currencies.iter().map(|code| (minute, COST, Some(*code)));
        (0..METRICS.len()).map(|metric| (minute, metric, None)).chain(costs).collect()
    }

    fn set_length(&mut self, hash: Hash, length: usize) {
        _ = if length == 0 { self.lengths.remove(&hash) } else { self.lengths.insert(hash, length) };
    }
}

/// Returns a command on a hash, with the hash's key.
fn on((minute, metric, currency): Hash, command: impl FnOnce(&str) -> Cmd) -> (String, Cmd) {
    let currency = currency.map(|code| format!("_{}", code.escape_ascii())).unwrap_or_default();
    named(&format!("{}{currency}:{}", METRICS[metric], format_minute(minute)), command)
}

fn named(name: &str, command: impl FnOnce(&str) -> Cmd) -> (String, Cmd) {
    let key = format!("{PREFIX}:{name}");
    let command = command(&key);
    (key, command)
}

impl Target for Counters {
    fn fence(&mut self, name: &str) -> Result<(), SinkError> {
        self.nodes.replace_clients(name)
    }

    fn prepare(&mut self, grouping: &Grouping) -> Result<(), SinkError> {
        self.currencies =
            grouping.costs_apart.iter().filter_map(|code| code.as_bytes().try_into().ok()).collect();
        Ok(())
    }

    fn begin(&mut self) -> Result<Option<Cursor>, SinkError> {
        let cursor: Option<String> =
            self.nodes.run(vec![named("resume_from", |key| Cmd::get(key))])?.pop().flatten();
        Ok(cursor.and_then(|cursor| serde_json::from_str(&cursor).ok()))
    }

    fn may_lack_rows(&self) -> bool {
        self.committed.is_none()
    }

    fn check(&mut self) -> Result<(), SinkError> {
        let mut rest = self.lengths.range(self.next_checked..);
        let (hashes, expected): (Vec<Hash>, Vec<usize>) =
            rest.by_ref().take(CHECKED_HASHES).map(|(hash, length)| (*hash, *length)).unzip();
        self.next_checked = rest.next().map_or(Hash::default(), |(hash, _)| *hash);
        let found: Vec<usize> =
            self.nodes.run(hashes.into_iter().map(|hash| on(hash, |key| Cmd::hlen(key))).collect())?;
        // The top lists expire, so they are missed only while they are recent.
        let keys =
            self.committed.iter().filter(|(at, _)| at.elapsed() < self.ttl / 2).flat_map(|(_, keys)| keys);
        let exist: Vec<bool> = self.nodes.run(keys.map(|key| (key.clone(), Cmd::exists(key))).collect())?;
        if found == expected && !exist.contains(&false) { Ok(()) } else { Err(EVICTED) }
    }

    fn is_atomic(&self) -> bool {
        false
    }

    fn minutes(&mut self, wanted: Option<&BTreeSet<Minute>>) -> Result<BTreeSet<Minute>, SinkError> {
        if let Some(wanted) = wanted {
            return Ok(wanted.clone());
        }
        self.lengths.clear();
        let time = |key: &String| key.splitn(3, ':').nth(2)?.parse::<jiff::Timestamp>().ok();
        let keys = self.nodes.scan(&format!("{PREFIX}:*:*Z"))?;
        Ok(keys.iter().filter_map(time).map(|time| minute_of(time.as_millisecond())).collect())
    }

    fn rows(&mut self, minute: Minute) -> Result<HashMap<Labels, Metrics>, SinkError> {
        let keys = self.hashes(minute);
        let hashes: Vec<HashMap<String, String>> =
            self.nodes.run(keys.iter().map(|&it| on(it, |key| Cmd::hgetall(key))).collect())?;
        keys.iter().zip(&hashes).for_each(|(key, hash)| self.set_length(*key, hash.len()));
        let (own, costs) = hashes.split_at(METRICS.len());
        let row = |ad: &String| {
            (
                Labels::new([ad.as_str()]),
                read_metrics(own.iter().map(|hash| hash.get(ad).map_or("0", String::as_str))),
            )
        };
        let mut rows: HashMap<_, _> = own.iter().flat_map(HashMap::keys).map(row).collect();
        for (code, (ad, cost)) in
            self.currencies.iter().zip(costs).flat_map(|(code, hash)| hash.iter().map(move |it| (code, it)))
        {
            let labels = labels_of(
                [ad.as_str()].into_iter(),
                [(CURRENCY, &*String::from_utf8_lossy(code))].into_iter(),
            );
            rows.insert(labels, read_metrics(["0"; COST].into_iter().chain([cost.as_str()])));
        }
        Ok(rows)
    }

    fn put(&mut self, updates: &[Update], ending: &Ending<'_>) -> Result<(), SinkError> {
        // Each hash is listed with the indexes of the commands that give its length before and after the write.
        let (mut commands, mut hashes) = (Vec::new(), Vec::new());
        for updates in updates.chunk_by(|a, b| a.time == b.time) {
            let seconds =
                (i64::from(updates[0].time) + 1 - i64::from(ending.now)) * 60 + self.ttl.as_secs() as i64;
            for hash in self.hashes(updates[0].time) {
                let (metric, before, mut set, mut gone) =
                    (METRICS[hash.1], commands.len(), Vec::new(), Vec::new());
                let is_of_hash =
                    |it: &&Update| extra_of(&it.labels, CURRENCY).as_bytes().try_into().ok() == hash.2;
                for Update { labels, metrics, .. } in updates.iter().filter(is_of_hash) {
                    match metrics.get(metric) {
                        0 => gone.push(labels.first()),
                        value => set.push((labels.first(), metric.spell(value))),
                    }
                }
                commands.push(on(hash, |key| Cmd::hlen(key)));
                commands.extend((!gone.is_empty()).then(|| on(hash, |key| Cmd::hdel(key, gone))));
                if !set.is_empty() {
                    commands.extend([
                        on(hash, |key| Cmd::hset_multiple(key, &set)),
                        on(hash, |key| Cmd::expire(key, seconds)),
                    ]);
                }
                hashes.push((hash, before, commands.len()));
                commands.push(on(hash, |key| Cmd::hlen(key)));
            }
        }
        let replies: Vec<Value> = self.nodes.run(commands)?;
        let length = |index: usize| if let Value::Int(length) = replies[index] { length as usize } else { 0 };
        for (hash, before, after) in hashes {
            if length(before) != self.lengths.get(&hash).copied().unwrap_or(0) {
                return Err(EVICTED);
            }
            self.set_length(hash, length(after));
        }
        Ok(())
    }

    fn commit(&mut self, Ending { cursor, tops, .. }: &Ending<'_>) -> Result<(), SinkError> {
        let seconds = self.ttl.as_secs();
        let tops = tops.iter().map(|(window, it)| {
            named(&format!("top:{window}m"), |key| Cmd::set_ex(key, top_list(it).to_string(), seconds))
        });
        let own = [
            named("epoch", |key| Cmd::set(key, cursor.epoch)),
            named("resume_from", |key| Cmd::set(key, json!(cursor).to_string())),
        ];
        let commands: Vec<_> = tops.chain(own).collect();
        let keys = commands.iter().map(|(key, _)| key.clone()).collect();
        self.nodes.run::<Value>(commands)?;
        (self.lengths, self.committed) =
            (self.lengths.split_off(&(cursor.minutes.start, 0, None)), Some((Instant::now(), keys)));
        Ok(())
    }
}
