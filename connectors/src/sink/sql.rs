//! The sink target for SQL databases. Each round is one transaction, which stores the rows together with their epoch.

use std::collections::{BTreeSet, HashMap};

use clicktally_dataflow::{Labels, Metrics, Minute, TopK, minute_of};

use super::grouping::{Grouping, extra_of, labels_of};
use super::target::{Cursor, Ending, METRICS, RESTATED, SinkError, Target, Update, read_metrics};

/// The type of a column, which each database maps to one of its own SQL types.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ColumnType {
    Time,
    /// A hash written as 32 hex digits.
    Hash,
    Text,
    Number,
    Money,
}

/// The schema of one table.
pub(super) struct Table {
    pub(super) name: &'static str,
    pub(super) columns: &'static [(&'static str, ColumnType)],
    /// The quoted names of the columns of text that follow those: one for each extra dimension.
    pub(super) further: Vec<String>,
    /// The number of leading columns that form the primary key.
    pub(super) key: usize,
}

/// The table of counts. Its key has a hash of the dimensions, whose values could exceed an index's size limit.
pub(super) const COUNTS: Table = Table {
    name: "ad_click_agg",
    columns: &[
        ("time", ColumnType::Time),
        ("row_key", ColumnType::Hash),
        ("ad_id", ColumnType::Text),
        ("campaign_id", ColumnType::Text),
        ("advertiser_id", ColumnType::Text),
        ("publisher_id", ColumnType::Text),
        ("country", ColumnType::Text),
        ("device", ColumnType::Text),
        ("clicks", ColumnType::Number),
        ("invalid_clicks", ColumnType::Number),
        ("billable_clicks", ColumnType::Number),
        ("impressions", ColumnType::Number),
        ("deliveries", ColumnType::Number),
        ("conversions", ColumnType::Number),
        ("cost", ColumnType::Money),
        ("status", ColumnType::Text),
        ("epoch", ColumnType::Number),
    ],
    further: Vec::new(),
    key: 2,
};
const TOPS: Table = Table {
    name: "top_n_ads",
    columns: &[
        ("window_minutes", ColumnType::Number),
        ("place", ColumnType::Number),
        ("ad_id", ColumnType::Text),
        ("clicks", ColumnType::Number),
        ("time", ColumnType::Time),
        ("epoch", ColumnType::Number),
    ],
    further: Vec::new(),
    key: 2,
};
const CURSOR: Table = Table {
    name: "clicktally_epoch",
    columns: &[("id", ColumnType::Number), ("epoch", ColumnType::Number), ("resume_from", ColumnType::Text)],
    further: Vec::new(),
    key: 1,
};

/// A database connection that treats times as UTC. Values are read as text, and written as text parameters.
pub(super) trait Database {
    /// The character around a quoted name.
    const QUOTE: char;
    /// The statement after which the database ends a session that stays silent for 15 s in a transaction. A frozen
    /// writer would otherwise keep the next one from the cursor's row.
    const END_SILENT_SESSION: &str;

    /// Keeps that statement from ending a session that is only idle.
    fn keep_alive(&mut self) -> Result<(), SinkError> {
        Ok(())
    }

    /// Runs a statement and returns its rows. `sql` must not contain any text from users.
    fn run(&mut self, sql: &str) -> Result<Vec<Vec<String>>, SinkError>;

    /// Returns whether the table exists. This avoids `IF NOT EXISTS`, which always needs the privilege to create.
    fn has(&mut self, table: &Table) -> Result<bool, SinkError>;

    fn create(&mut self, table: &Table) -> Result<(), SinkError>;

    /// Returns the names of the table's columns.
    fn columns(&mut self, table: &Table) -> Result<Vec<String>, SinkError>;

    fn upsert(&mut self, table: &Table, rows: &[Vec<String>]) -> Result<(), SinkError>;
}

impl Table {
    /// Formats each of the first `count` columns with `format`, and joins the results with commas.
    pub(super) fn list(&self, count: usize, format: impl Fn(&str, ColumnType) -> String) -> String {
        let all = self
            .columns
            .iter()
            .copied()
            .chain(self.further.iter().map(|name| (name.as_str(), ColumnType::Text)));
        all.take(count).map(|(name, sort)| format(name, sort)).collect::<Vec<_>>().join(", ")
    }

    pub(super) fn len(&self) -> usize {
        self.columns.len() + self.further.len()
    }

    pub(super) fn names(&self, count: usize) -> String {
        self.list(count, |name, _| name.into())
    }
}

/// The sink's three tables in one database: the counts, the top-K lists and the cursor.
pub(super) struct Tables<D> {
    database: D,
    /// The table of counts, and the names of the extra dimensions that it has been given columns for.
    counts: (Table, Vec<&'static str>),
    /// The minute and the top-K lists that were last written, so that unchanged lists are not written again.
    tops: Option<(Minute, Vec<TopK>)>,
}

impl<D: Database> Tables<D> {
    /// Creates any of the tables that are missing.
    pub(super) fn open(mut database: D) -> Result<Self, SinkError> {
        for table in [CURSOR, COUNTS, TOPS] {
            if !database.has(&table)? {
                // A new counts table lacks the rows that the stored cursor covers, so the cursor must go.
                if table.name == COUNTS.name {
                    database.run(&format!("DELETE FROM {}", CURSOR.name))?;
                }
                database.create(&table)?;
            }
        }
        Ok(Self { database, counts: (COUNTS, Vec::new()), tops: None })
    }

    /// Deletes a minute's rows that have these keys.
    fn delete(&mut self, minute: Minute, keys: &[String]) -> Result<(), SinkError> {
        let (time, keys) = (format_time(minute), keys.join("', '"));
        self.database
            .run(&format!("DELETE FROM {} WHERE time = '{time}' AND row_key IN ('{keys}')", COUNTS.name))
            .map(drop)
    }
}

impl<D: Database> Target for Tables<D> {
    fn prepare(&mut self, grouping: &Grouping) -> Result<(), SinkError> {
        let names = Vec::from_iter(grouping.extras.iter().map(|extra| extra.name()));
        if names != self.counts.1 {
            // A declared name has only letters, digits and `_`, but it may be a keyword.
            let (present, quote) =
                (self.database.columns(&COUNTS)?, |name| format!("{0}{name}{0}", D::QUOTE));
            for name in names.iter().filter(|name| !present.iter().any(|it| it == *name)) {
                self.database.run(&format!(
                    "ALTER TABLE {} ADD COLUMN {} text NOT NULL DEFAULT ('')",
                    COUNTS.name,
                    quote(name)
                ))?;
            }
            self.counts = (Table { further: names.iter().map(quote).collect(), ..COUNTS }, names);
        }
        Ok(())
    }

    fn fence(&mut self, _: &str) -> Result<(), SinkError> {
        self.database.run(D::END_SILENT_SESSION).map(drop)
    }

    fn check(&mut self) -> Result<(), SinkError> {
        self.database.keep_alive()
    }

    fn begin(&mut self) -> Result<Option<Cursor>, SinkError> {
        self.database.run("BEGIN")?;
        // The row lock waits for any open transaction of a crashed process, which may still commit.
        let rows =
            self.database.run(&format!("SELECT resume_from FROM {} WHERE id = 1 FOR UPDATE", CURSOR.name))?;
        if rows.is_empty() {
            self.database.upsert(&CURSOR, &[vec!["1".into(), "0".into(), String::new()]])?;
        }
        Ok(rows.first().and_then(|row| serde_json::from_str(row.first()?).ok()))
    }

    fn is_atomic(&self) -> bool {
        true
    }

    fn minutes(&mut self, wanted: Option<&BTreeSet<Minute>>) -> Result<BTreeSet<Minute>, SinkError> {
        let ends = wanted.and_then(|wanted| wanted.first().zip(wanted.last()));
        let within = ends.map(|(first, last)| {
            format!("WHERE time BETWEEN '{}' AND '{}'", format_time(*first), format_time(*last))
        });
        let rows = self.database.run(&format!(
            "SELECT DISTINCT time FROM {} {}",
            COUNTS.name,
            within.unwrap_or_default()
        ))?;
        let minute =
            |row: &Vec<String>| format!("{}Z", row.first()?.get(..19)?).parse::<jiff::Timestamp>().ok();
        let minutes = rows.iter().filter_map(minute).map(|time| minute_of(time.as_millisecond()));
        Ok(minutes.filter(|minute| wanted.is_none_or(|wanted| wanted.contains(minute))).collect())
    }

    fn rows(&mut self, minute: Minute) -> Result<HashMap<Labels, Metrics>, SinkError> {
        let ((table, names), time) = (&self.counts, format_time(minute));
        let (mut rows, mut stale) = (HashMap::new(), Vec::new());
        for row in self.database.run(&format!(
            "SELECT {} FROM {} WHERE time = '{time}'",
            table.names(usize::MAX),
            table.name
        ))? {
            let texts = |from| row.iter().skip(from).map(String::as_str);
            let labels = labels_of(texts(2), names.iter().copied().zip(texts(table.columns.len())));
            // A row that was written under a dimension that the sink no longer has cannot be found by its labels.
            match texts(1)
                .next()
                .filter(|key| *key != row_key(&labels) && key.bytes().all(|it| it.is_ascii_hexdigit()))
            {
                Some(key) => stale.push(key.to_owned()),
                None => _ = rows.insert(labels, read_metrics(texts(8))),
            }
        }
        stale.chunks(5000).try_for_each(|keys| self.delete(minute, keys))?;
        Ok(rows)
    }

    fn put(&mut self, updates: &[Update], ending: &Ending<'_>) -> Result<(), SinkError> {
        // A row that is restated to zero is kept, so that readers can see the restatement.
        let (gone, rows): (Vec<_>, Vec<_>) =
            updates.iter().partition(|it| it.metrics == Metrics::default() && it.status != RESTATED);
        for gone in gone.chunk_by(|a, b| a.time == b.time) {
            self.delete(gone[0].time, &Vec::from_iter(gone.iter().map(|it| row_key(&it.labels))))?;
        }
        let row = |Update { time, labels, metrics, status }: &Update| {
            let mut row = vec![format_time(*time), row_key(labels)];
            row.extend(labels.texts().take(6).map(str::to_owned));
            row.extend(METRICS.map(|metric| metric.spell(metrics.get(metric))));
            row.extend([status.to_string(), ending.cursor.epoch.to_string()]);
            row.extend(self.counts.1.iter().map(|name| extra_of(labels, name).to_owned()));
            row
        };
        let rows: Vec<_> = rows.into_iter().map(row).collect();
        self.database.upsert(&self.counts.0, &rows)
    }

    fn commit(&mut self, Ending { cursor, now, tops }: &Ending<'_>) -> Result<(), SinkError> {
        let (epoch, lists) =
            (cursor.epoch.to_string(), Some((*now, tops.iter().map(|(_, it)| (*it).clone()).collect())));
        if lists != self.tops {
            let mut rows = Vec::new();
            for (window, leaders) in *tops {
                self.database.run(&format!(
                    "DELETE FROM {} WHERE window_minutes = {window} AND place > {}",
                    TOPS.name,
                    leaders.len()
                ))?;
                rows.extend((1..).zip(*leaders).map(|(place, (ad, clicks)): (u32, _)| {
                    vec![
                        window.to_string(),
                        place.to_string(),
                        ad.first().into(),
                        clicks.to_string(),
                        format_time(*now),
                        epoch.clone(),
                    ]
                }));
            }
            self.database.upsert(&TOPS, &rows)?;
        }
        self.database.upsert(&CURSOR, &[vec!["1".into(), epoch, serde_json::json!(cursor).to_string()]])?;
        self.database.run("COMMIT")?;
        self.tops = lists;
        Ok(())
    }
}

/// Formats a minute as a SQL timestamp in UTC, without a zone suffix.
fn format_time(minute: Minute) -> String {
    crate::formats::format_minute(minute).replace('T', " ").replace('Z', "")
}

/// Returns, in hex, the first 128 bits of the BLAKE3 hash of a row's labels, each terminated by NUL.
fn row_key(labels: &Labels) -> String {
    let mut hasher = blake3::Hasher::new();
    labels
        .parts()
        .take(6 + labels.extras().count() * 2)
        .for_each(|part| _ = hasher.update(part).update(&[0]));
    hasher.finalize().to_hex()[..32].to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Existing tables hold these keys, so a change to the key would duplicate each of their rows.
    #[test]
    fn the_row_key_is_pinned() {
        let labels = Labels::new(["shoes", "spring", "acme", "", "US", "é"]);
        assert_eq!(row_key(&labels), "ffd60ac556349e8c402f847ffae107ba");
    }
}
