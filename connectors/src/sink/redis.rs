//! The sink target for Redis. Each minute and metric is one expiring hash that maps ad ids to values.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use clicktally_dataflow::{Labels, Metric, Metrics, Minute, minute_of};
use redis::{Client, Commands, Connection};
use serde_json::{Value, json};

use super::target::{
    ANSWERING, CONNECTING, Cursor, Ending, METRICS, SinkError, Target, Update, read_metrics, refused,
};
use crate::formats::format_minute;

const PREFIX: &str = "clicktally";

pub(super) struct Counters {
    connection: Connection,
    ttl: Duration,
}

impl Counters {
    pub(super) fn connect(client: &Client, ttl: Duration) -> Result<Self, SinkError> {
        let connection = client.get_connection_with_timeout(CONNECTING).map_err(refused)?;
        connection
            .set_read_timeout(Some(ANSWERING))
            .and(connection.set_write_timeout(Some(ANSWERING)))
            .map_err(refused)?;
        Ok(Self { connection, ttl })
    }
}

fn key(metric: Metric, minute: Minute) -> String {
    format!("{PREFIX}:{metric}:{}", format_minute(minute))
}

impl Target for Counters {
    fn begin(&mut self) -> Result<Option<Cursor>, SinkError> {
        let cursor: Option<String> = self.connection.get(format!("{PREFIX}:resume_from")).map_err(refused)?;
        Ok(cursor.and_then(|cursor| serde_json::from_str(&cursor).ok()))
    }

    fn is_atomic(&self) -> bool {
        false
    }

    fn minutes(&mut self, wanted: Option<&BTreeSet<Minute>>) -> Result<BTreeSet<Minute>, SinkError> {
        if let Some(wanted) = wanted {
            return Ok(wanted.clone());
        }
        let keys: Result<Vec<String>, _> =
            self.connection.scan_match(format!("{PREFIX}:*:*Z")).map_err(refused)?.collect();
        let time = |key: &String| key.splitn(3, ':').nth(2)?.parse::<jiff::Timestamp>().ok();
        Ok(keys
            .map_err(refused)?
            .iter()
            .filter_map(time)
            .map(|time| minute_of(time.as_millisecond()))
            .collect())
    }

    fn rows(&mut self, minute: Minute) -> Result<HashMap<Labels, Metrics>, SinkError> {
        let mut pipeline = redis::pipe();
        METRICS.iter().for_each(|&metric| _ = pipeline.hgetall(key(metric, minute)));
        let hashes: Vec<HashMap<String, String>> = pipeline.query(&mut self.connection).map_err(refused)?;
        let row = |ad: &String| {
            (
                Labels::new([ad.as_str()]),
                read_metrics(hashes.iter().map(|hash| hash.get(ad).map_or("0", String::as_str))),
            )
        };
        Ok(hashes.iter().flat_map(HashMap::keys).map(row).collect())
    }

    fn put(&mut self, updates: &[Update], ending: &Ending<'_>) -> Result<(), SinkError> {
        let mut pipeline = redis::pipe();
        // The commands run in a transaction, so that no hash is left without an expiry.
        pipeline.atomic();
        for updates in updates.chunk_by(|a, b| a.time == b.time) {
            let seconds =
                (i64::from(updates[0].time) + 1 - i64::from(ending.now)) * 60 + self.ttl.as_secs() as i64;
            for metric in METRICS {
                let (key, mut set, mut gone) = (key(metric, updates[0].time), Vec::new(), Vec::new());
                for Update { labels, metrics, .. } in updates {
                    match metrics.get(metric) {
                        0 => gone.push(labels.first()),
                        value => set.push((labels.first(), metric.spell(value))),
                    }
                }
                if !gone.is_empty() {
                    pipeline.hdel(&key, gone);
                }
                if !set.is_empty() {
                    pipeline.hset_multiple(&key, &set).expire(&key, seconds);
                }
            }
        }
        if updates.is_empty() { Ok(()) } else { pipeline.exec(&mut self.connection).map_err(refused) }
    }

    fn commit(&mut self, Ending { cursor, tops, .. }: &Ending<'_>) -> Result<(), SinkError> {
        let mut pipeline = redis::pipe();
        pipeline
            .atomic()
            .set(format!("{PREFIX}:epoch"), cursor.epoch)
            .set(format!("{PREFIX}:resume_from"), json!(cursor).to_string());
        for (window, leaders) in *tops {
            let rows: Value = leaders
                .iter()
                .map(|(ad, clicks)| json!({"ad_id": ad.first(), "clicks": *clicks as i64}))
                .collect();
            pipeline.set_ex(format!("{PREFIX}:top:{window}m"), rows.to_string(), self.ttl.as_secs());
        }
        pipeline.exec(&mut self.connection).map_err(refused)
    }
}
