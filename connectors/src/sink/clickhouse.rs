//! The sink target for ClickHouse, over its HTTP interface.
//!
//! ClickHouse neither updates rows nor has transactions. So each table is a `ReplacingMergeTree`, a row is written whole
//! with a higher `version` than before, and a query with `FINAL` sees only the latest version of each row.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;
use std::path::PathBuf;
use std::time::Duration;

use clicktally_dataflow::{Dimension, Labels, Metrics, Minute};
use serde_json::{Value, json};

use super::grouping::{Grouping, extra_of, labels_of};
use super::target::{ANSWERING, Cursor, Ending, METRICS, SinkError, Target, Update, read_metrics};
use crate::http::{Endpoint, encode};

/// The size at which rows are inserted before their round ends. ClickHouse does best with few, large inserts.
const INSERT_BYTES: usize = 32 << 20;

const DIMENSIONS: &str = "ad_id, campaign_id, advertiser_id, publisher_id, country, device";

/// Each table's name, columns and sorting key. `witness` is a time at which the table of counts has a row.
const TABLES: [(&str, &str, &str); 3] = [
    (
        "ad_click_agg",
        "time DateTime('UTC'), ad_id String, campaign_id String, advertiser_id String, publisher_id String, \
         country String, device String, clicks Int64, invalid_clicks Int64, billable_clicks Int64, impressions Int64, \
         deliveries Int64, conversions Int64, cost Decimal(38, 9), status String, epoch UInt64",
        "time, ad_id, campaign_id, advertiser_id, publisher_id, country, device",
    ),
    (
        "top_n_ads",
        "window_minutes UInt32, place UInt32, ad_id String, clicks Int64, time DateTime('UTC'), epoch UInt64",
        "window_minutes, place",
    ),
    ("clicktally_epoch", "id UInt8, epoch UInt64, resume_from String, witness UInt32", "id"),
];

/// The address of a ClickHouse server, and the database in it.
#[derive(Clone)]
pub(super) struct Server {
    endpoint: Endpoint,
    database: String,
}

impl Server {
    /// Parses the part of a URL after `clickhouse://`. Returns `None` if it is invalid or has an unknown parameter.
    pub(super) fn parse(rest: &str) -> Result<Option<Self>, SinkError> {
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
        let (mut is_secure, mut ca_file) = (false, None);
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            match (&*name, &*value) {
                ("secure", "true" | "false") => is_secure |= value == "true",
                ("ca", path) => (is_secure, ca_file) = (true, Some(PathBuf::from(path))),
                _ => return Ok(None),
            }
        }
        let (scheme, port) = if is_secure { ("https", ":8443") } else { ("http", ":8123") };
        let has_port = authority.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        let url = format!("{scheme}://{authority}{}", if has_port { "" } else { port });
        let endpoint = Endpoint::new(&url, ca_file.as_deref(), ANSWERING).map_err(SinkError::Target)?;
        let database =
            percent_encoding::percent_decode_str(database.trim_end_matches('/')).decode_utf8_lossy();
        let database = if database.is_empty() { "default".into() } else { database.into_owned() };
        Ok((!database.contains('@')).then_some(Self { endpoint, database }))
    }

    /// Posts a statement, which must not contain any text from users except in the rows of an insert.
    fn post(&self, sql: &str, parameters: &str) -> Result<String, SinkError> {
        let suffix = format!("/?database={}&wait_end_of_query=1{parameters}", encode(&self.database));
        match self
            .endpoint
            .call(&suffix, Some(("text/plain; charset=utf-8", sql.as_bytes())))
            .map_err(SinkError::Target)?
        {
            (200, body) => Ok(body),
            (status, body) => Err(SinkError::Target(format!(
                "{} answered {status}: {}",
                self.endpoint,
                body[..body.floor_char_boundary(400)].trim()
            ))),
        }
    }

    /// Posts a statement under the sink's query id. ClickHouse runs one query of an id at a time, so the statement
    /// fails while an insert that the sink has given up on could still land.
    fn post_alone(&self, sql: &str) -> Result<String, SinkError> {
        self.post(sql, &format!("&query_id=clicktally-{}", encode(&self.database)))
    }

    /// Returns the rows of a query, with the value of each of the `columns` as text.
    fn select<'c>(
        &self,
        columns: impl IntoIterator<Item = &'c str>,
        rest: &str,
    ) -> Result<Vec<Vec<String>>, SinkError> {
        let columns: Vec<_> = columns.into_iter().map(|column| format!("toString({column})")).collect();
        let body =
            self.post(&format!("SELECT [{}] AS cells {rest} FORMAT JSONEachRow", columns.join(", ")), "")?;
        let cells = |line| serde_json::from_str::<HashMap<String, _>>(line).ok()?.remove("cells");
        let rows: Option<_> = body.lines().map(cells).collect();
        rows.ok_or_else(|| {
            SinkError::Target(format!(
                "{} does not answer as ClickHouse's HTTP interface does",
                self.endpoint
            ))
        })
    }

    /// Returns the number that a query gives, or 0 if it gives no row.
    fn number(&self, column: &str, rest: &str) -> Result<u64, SinkError> {
        Ok(self.select([column], rest)?.concat().first().and_then(|text| text.parse().ok()).unwrap_or(0))
    }
}

pub(super) struct Tables {
    server: Server,
    /// The version of the rows of the current round.
    version: u64,
    /// The Unix time of the oldest row, or 0 if there is none. If that row goes, the table has lost rows.
    witness: u64,
    may_lack_rows: bool,
    /// The rows that are not inserted yet, as JSON lines.
    pending: String,
    /// The extra dimensions that have been added to the sorting key of the table of counts.
    extras: Vec<String>,
}

impl Tables {
    /// Creates any of the tables that are missing.
    pub(super) fn open(server: Server) -> Result<Self, SinkError> {
        server.post_alone("SELECT 1")?;
        let mut version = 0;
        for (name, columns, key) in TABLES {
            if server.post(&format!("EXISTS TABLE {name}"), "")?.trim() != "1" {
                let engine = format!("ReplacingMergeTree(version) ORDER BY ({key})");
                server.post(
                    &format!("CREATE TABLE {name} ({columns}, version UInt64) ENGINE = {engine}"),
                    "",
                )?;
            }
            version = version.max(server.number("max(version)", &format!("FROM {name}"))?);
        }
        let witness = server.number("witness", "FROM clicktally_epoch FINAL")?;
        let key = server.select(
            ["sorting_key"],
            "FROM system.tables WHERE database = currentDatabase() AND name = 'ad_click_agg'",
        )?;
        let key = key.concat().concat();
        let extras = key
            .split(", ")
            .skip(1 + Dimension::ALL.len())
            .map(|name| name.trim_matches('`').to_owned())
            .collect();
        let mut tables =
            Self { server, version, witness, may_lack_rows: false, pending: String::new(), extras };
        if !tables.has_witness()? {
            (tables.may_lack_rows, tables.witness) = (true, 0);
        }
        Ok(tables)
    }

    fn saw(&mut self, minute: Minute) {
        self.witness = if self.witness == 0 { seconds(minute) } else { self.witness.min(seconds(minute)) };
    }

    fn has_witness(&self) -> Result<bool, SinkError> {
        let rest = format!("FROM ad_click_agg WHERE time = toDateTime({}) LIMIT 1", self.witness);
        Ok(self.witness == 0 || self.server.number("1", &rest)? == 1)
    }

    fn insert_pending(&mut self) -> Result<(), SinkError> {
        if self.pending.is_empty() {
            return Ok(());
        }
        self.server
            .post_alone(&format!(
                "INSERT INTO ad_click_agg FORMAT JSONEachRow\n{}",
                std::mem::take(&mut self.pending)
            ))
            .map(drop)
    }
}

fn seconds(minute: Minute) -> u64 {
    u64::from(minute) * 60
}

impl Target for Tables {
    fn prepare(&mut self, grouping: &Grouping) -> Result<(), SinkError> {
        for name in grouping.extras.iter().map(|extra| extra.name()) {
            if !self.extras.iter().any(|it| it == name) {
                // Rows replace each other by the sorting key, which can take a column only as that is added.
                let key = String::from_iter(self.extras.iter().map(|it| format!(", `{it}`")));
                let key = format!("time, {DIMENSIONS}{key}, `{name}`");
                self.server.post(
                    &format!("ALTER TABLE ad_click_agg ADD COLUMN `{name}` String, MODIFY ORDER BY ({key})"),
                    "",
                )?;
                self.extras.push(name.into());
            }
        }
        Ok(())
    }

    fn begin(&mut self) -> Result<Option<Cursor>, SinkError> {
        // The clock keeps versions rising even if the tables' highest one cannot be seen yet, as on a replica.
        self.version = (self.version + 1).max(jiff::Timestamp::now().as_microsecond().unsigned_abs());
        // A round that wrote the witness's minute again would hide that the table was emptied.
        self.check()?;
        let rows = self.server.select(["resume_from"], "FROM clicktally_epoch FINAL")?;
        Ok(rows.concat().first().and_then(|cursor| serde_json::from_str(cursor).ok()))
    }

    fn may_lack_rows(&self) -> bool {
        self.may_lack_rows
    }

    fn check(&mut self) -> Result<(), SinkError> {
        self.has_witness()?
            .then_some(())
            .ok_or(SinkError::Lost("the oldest rows of ad_click_agg were deleted"))
    }

    fn interval(&self) -> Duration {
        Duration::from_secs(1)
    }

    fn is_atomic(&self) -> bool {
        false
    }

    fn minutes(&mut self, wanted: Option<&BTreeSet<Minute>>) -> Result<BTreeSet<Minute>, SinkError> {
        let first = wanted.and_then(BTreeSet::first).map_or(0, |first| seconds(*first));
        let rest = format!("FROM (SELECT DISTINCT time FROM ad_click_agg WHERE time >= toDateTime({first}))");
        let times = self.server.select(["intDiv(toUInt32(time), 60)"], &rest)?.concat();
        let minutes: BTreeSet<Minute> = times.iter().filter_map(|text| text.parse().ok()).collect();
        minutes.first().into_iter().for_each(|first| self.saw(*first));
        Ok(wanted.map_or(minutes.clone(), |wanted| &minutes & wanted))
    }

    fn rows(&mut self, minute: Minute) -> Result<HashMap<Labels, Metrics>, SinkError> {
        let extras = Vec::from_iter(self.extras.iter().map(|name| format!("`{name}`")));
        let columns = DIMENSIONS
            .split(", ")
            .chain(METRICS.map(|metric| metric.word()))
            .chain(extras.iter().map(String::as_str));
        let rows = self.server.select(
            columns,
            &format!("FROM ad_click_agg FINAL WHERE time = toDateTime({})", seconds(minute)),
        )?;
        let read = |row: &Vec<String>| {
            let texts = || row.iter().map(String::as_str);
            let extras = self.extras.iter().map(String::as_str).zip(texts().skip(6 + METRICS.len()));
            (labels_of(texts(), extras), read_metrics(texts().skip(6)))
        };
        Ok(rows.iter().map(read).collect())
    }

    fn put(&mut self, updates: &[Update], ending: &Ending<'_>) -> Result<(), SinkError> {
        for Update { time, labels, metrics, status } in updates {
            let extras = self.extras.iter().map(|name| (name.as_str(), extra_of(labels, name)));
            let dimensions = Dimension::ALL
                .iter()
                .map(|it| it.word())
                .zip(labels.texts())
                .chain(extras)
                .map(|(name, it)| format!(r#""{name}":{},"#, Value::from(it)));
            let metrics =
                METRICS.iter().map(|&metric| format!(r#""{metric}":{},"#, metric.spell(metrics.get(metric))));
            let (members, epoch, version) =
                (String::from_iter(dimensions.chain(metrics)), ending.cursor.epoch, self.version);
            writeln!(
                self.pending,
                r#"{{"time":{},{members}"status":"{status}","epoch":{epoch},"version":{version}}}"#,
                seconds(*time)
            )
            .expect("a String takes any text");
            self.saw(*time);
        }
        if self.pending.len() > INSERT_BYTES { self.insert_pending() } else { Ok(()) }
    }

    fn commit(&mut self, Ending { cursor, now, tops }: &Ending<'_>) -> Result<(), SinkError> {
        self.insert_pending()?;
        let (epoch, version, mut rows) = (cursor.epoch, self.version, String::new());
        let places = self.server.number("max(place)", "FROM top_n_ads")? as usize;
        for (window, leaders) in *tops {
            // A place that has become vacant is overwritten with an empty ad.
            for place in 0..places.max(leaders.len()) {
                let (ad, clicks) =
                    leaders.get(place).map_or(("", 0), |(ad, clicks)| (ad.first(), *clicks as i64));
                let row = json!({"window_minutes": window, "place": place + 1, "ad_id": ad, "clicks": clicks, "time": seconds(*now), "epoch": epoch, "version": version});
                rows += &format!("{row}\n");
            }
        }
        if !rows.is_empty() {
            self.server.post(&format!("INSERT INTO top_n_ads FORMAT JSONEachRow\n{rows}"), "")?;
        }
        let row = json!({"id": 1, "epoch": epoch, "resume_from": json!(cursor).to_string(), "witness": self.witness, "version": version});
        self.server.post(&format!("INSERT INTO clicktally_epoch FORMAT JSONEachRow\n{row}"), "")?;
        self.may_lack_rows = false;
        Ok(())
    }
}
