//! Answers a [`Query`]: sums the counts into sorted rows.

use std::io;

use differential_dataflow::difference::Semigroup;
use hashbrown::{HashMap, HashSet};

use super::remote_query;
use super::sum::{Counts, Lane, Part};
use crate::model::{
    By, Entry, Group, Kind, Labels, Metrics, Minute, Query, QueryError, Reason, Records, Row, Tally,
    consolidate,
};

/// A query that visits at least this many entries reads each lane, such as a worker's counts, on its own thread.
const PARALLEL_ENTRIES: usize = 500_000;
/// The number of entries that are buffered before they are first sorted and summed.
const UNSUMMED_ENTRIES: usize = 1 << 14;
/// The buffer is summed again when it has grown to this many times its length after the previous summing.
const GATHERED: usize = 3;

/// A callback that takes the buffered entries when they exceed the row limit, or fails the query.
type Overflow<'a> = dyn FnMut(Vec<Entry>) -> Result<(), QueryError> + 'a;

/// The result of a query, which [`Table::rows`] reads.
pub struct Table {
    /// The sorted and summed entries of each lane. An entry's group holds the labels and time of its row.
    runs: Vec<Vec<Entry>>,
    /// The unique users of each row, sorted like `runs`. The number of users is in the tally's `count`.
    users: Vec<Entry>,
}

impl Counts {
    /// Answers `query`. Fails with [`QueryError::TooManyRows`] if it needs more than `max_rows` rows, which bounds the
    /// memory that the read takes.
    pub fn table(&self, query: &Query, max_rows: usize) -> Result<Table, QueryError> {
        let mut shares: Vec<_> = self.parts.iter().map(Part::lane).collect();
        shares.sort_unstable();
        shares.dedup();
        let query = &self.within_retention(query);
        let run = |share| {
            let parts = self.parts.iter().filter(|part| part.lane() == share);
            sum(parts, query, max_rows, &mut |_| Err(QueryError::TooManyRows(max_rows)))
        };
        let runs: Result<Vec<_>, _> =
            if self.effort(query) < PARALLEL_ENTRIES && !matches!(shares[..], [.., Lane::Process(_), _]) {
                shares.into_iter().map(run).collect()
            } else {
                std::thread::scope(|scope| {
                    let threads: Vec<_> = shares.into_iter().map(|it| scope.spawn(move || run(it))).collect();
                    let results = threads.into_iter().map(|thread| thread.join());
                    results
                        .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                        .collect()
                })
            };
        let table = Table { runs: runs?, users: Vec::new() };
        if table.runs.iter().map(Vec::len).sum::<usize>() > max_rows && table.rows().nth(max_rows).is_some() {
            return Err(QueryError::TooManyRows(max_rows));
        }
        Ok(table)
    }

    /// Answers a query whose result may not fit in `max_bytes`, as partial tables that add up to the result. The last
    /// table is returned, and the others are passed to `spill`.
    pub fn tables(
        &self,
        query: &Query,
        max_bytes: usize,
        mut spill: impl FnMut(Table) -> io::Result<()>,
    ) -> Result<Table, QueryError> {
        let table = |entries| Table { runs: vec![entries], users: Vec::new() };
        self.entries_within(query, max_bytes, &mut |entries| Ok(spill(table(entries))?)).map(table)
    }

    /// Works like [`Self::tables`], but produces sorted entries instead of tables.
    pub(crate) fn entries_within(
        &self,
        query: &Query,
        max_bytes: usize,
        spill: &mut Overflow<'_>,
    ) -> Result<Vec<Entry>, QueryError> {
        // The buffer grows to `GATHERED` times the number of rows, and sorting it takes half as much memory again.
        let max_rows = max_bytes / (size_of::<Entry>() * GATHERED * 3 / 2);
        sum(self.parts.iter(), &self.within_retention(query), max_rows, spill)
    }

    /// Restricts `query` to the minutes that retention has kept. The changes that are subtracted to reach a past epoch
    /// may belong to days that have since been dropped.
    fn within_retention(&self, query: &Query) -> Query {
        Query { minutes: query.minutes.start.max(self.kept_from())..query.minutes.end, ..query.clone() }
    }
}

impl Table {
    /// Returns the table of these entries, whose groups hold the labels and times of their rows.
    pub(super) fn of(mut entries: Vec<Entry>) -> Self {
        sort_by_row(&mut entries);
        Self { runs: vec![entries], users: Vec::new() }
    }

    /// Fills in each row's `unique_users`. `clicks` must come from [`Selection::Users`](crate::Selection::Users) for
    /// the same query and step. Returns the number of distinct users over all rows, which is not the sum of the rows.
    pub fn count_users(&mut self, query: &Query, clicks: &[Records]) -> i64 {
        let (mut labeller, mut rows) = (Labeller::new(query), HashMap::new());
        let (mut everybody, mut seen) = (HashSet::new(), HashSet::new());
        for click in clicks.iter().flat_map(Records::iter) {
            let (next, user) = (rows.len() as u32, click.visitor().user);
            let (number, users) =
                rows.entry(labeller.row(click.minute(), click.labels(), None)).or_insert((next, 0));
            *users += i64::from(seen.insert((*number, user)));
            everybody.insert(user);
        }
        let group = |(labels, minute)| Group { minute, labels, kind: Kind::Click, invalid: None };
        self.users = rows
            .into_iter()
            .map(|(row, (_, count))| (group(row), Tally { count, ..Tally::default() }))
            .collect();
        sort_by_row(&mut self.users);
        everybody.len() as i64
    }

    /// Returns the rows, ordered by labels and then by time. A row may be zero in every metric that the caller wants.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        let mut runs: Vec<&[Entry]> =
            [&self.users].into_iter().chain(&self.runs).map(Vec::as_slice).collect();
        std::iter::from_fn(move || {
            let (labels, time) = runs.iter().filter_map(|run| run.first()).map(row_key).min()?;
            let mut metrics = Metrics::default();
            for (index, run) in runs.iter_mut().enumerate() {
                while let [entry, rest @ ..] = run
                    && row_key(entry) == (labels, time)
                {
                    if index == 0 {
                        metrics.unique_users = entry.1.count;
                    } else {
                        add(&mut metrics, entry);
                    }
                    *run = rest;
                }
            }
            Some(Row { labels: labels.clone(), time, metrics })
        })
    }
}

#[inline]
fn row_key((group, _): &Entry) -> (&Labels, Minute) {
    (&group.labels, group.minute)
}

fn add(metrics: &mut Metrics, (group, tally): &Entry) {
    metrics.cost += tally.cost;
    match group.kind {
        Kind::Click => metrics.clicks += tally.count,
        Kind::Impression => metrics.impressions += tally.count,
        Kind::Delivery => metrics.deliveries += tally.count,
        Kind::Conversion => metrics.conversions += tally.count,
        Kind::Win | Kind::WinNotice => {}
    }
    match (group.invalid, group.kind) {
        (None, _) => {}
        (_, Kind::Impression) => metrics.invalid_impressions += tally.count,
        _ => metrics.invalid_clicks += tally.count,
    }
}

/// Evaluates `query` on `parts` and returns the entries, sorted by row and summed. Whenever the buffer is summed and
/// has more than `max_rows` rows, `overflow` takes its entries or fails the query.
fn sum<'a>(
    parts: impl Iterator<Item = &'a Part> + Clone,
    query: &Query,
    max_rows: usize,
    overflow: &mut Overflow<'_>,
) -> Result<Vec<Entry>, QueryError> {
    let mut entries: Vec<Entry> = Vec::new();
    let (mut sum_at, mut outcome) = (UNSUMMED_ENTRIES, Ok(()));
    let mut condense = |entries: &mut Vec<Entry>, sum_at: &mut usize| {
        sort_by_row(entries);
        if entries.len() > max_rows && entries.chunk_by(|a, b| row_key(a) == row_key(b)).count() > max_rows {
            overflow(std::mem::take(entries))?;
        }
        *sum_at = UNSUMMED_ENTRIES.max(entries.len().saturating_mul(GATHERED));
        entries.reserve_exact(*sum_at - entries.len());
        Ok(())
    };
    let mut remotes: Vec<_> = parts.clone().filter_map(|part| Some((part, part.remote()?))).collect();
    remotes.sort_by_key(|(part, _)| part.lane());
    for parts in remotes.chunk_by(|a, b| a.0.lane() == b.0.lane()) {
        remote_query::ask(parts, query, |more| {
            entries.extend(more);
            if entries.len() >= sum_at { condense(&mut entries, &mut sum_at) } else { Ok(()) }
        })?;
    }
    let mut labeller = Labeller::new(query);
    for part in parts {
        part.scan(query, |group, tally| {
            if outcome.is_err() {
                return;
            }
            // Fast path for charts: there are no labels to build, and the entry belongs to the previous entry's row.
            if let Some((last, sum)) =
                entries.last_mut().filter(|_| query.by.is_empty() && labeller.bucket.0 == group.minute)
                && (last.minute, last.kind, last.invalid) == (labeller.bucket.1, group.kind, group.invalid)
            {
                return sum.plus_equals(&tally);
            }
            let group = labeller.group(group);
            match entries.last_mut() {
                Some((last, sum)) if *last == group => sum.plus_equals(&tally),
                _ => entries.push((group, tally)),
            }
            if entries.len() >= sum_at {
                outcome = condense(&mut entries, &mut sum_at);
            }
        })?;
    }
    sort_by_row(&mut entries);
    outcome.map(|()| entries)
}

fn sort_by_row(entries: &mut Vec<Entry>) {
    // The stable sort merges sorted runs, and the arrangement's runs are often still sorted in row order.
    entries.sort_by(|a, b| {
        row_key(a).cmp(&row_key(b)).then((a.0.kind, a.0.invalid).cmp(&(b.0.kind, b.0.invalid)))
    });
    consolidate(entries);
}

/// Maps a count or a click to the labels and time bucket of its row in a query's result.
pub(super) struct Labeller<'a> {
    query: &'a Query,
    /// The last minute looked up and the start of its bucket, cached because finding a bucket takes time zone look-ups.
    bucket: (Minute, Minute),
    /// The number of leading dimensions that must be read to cover all those that the query groups by.
    needed: usize,
    /// The query's dimensions as a bit mask, if it groups only by built-in ones, in their own order.
    picked: Option<u8>,
    scratch: Vec<u8>,
}

impl<'a> Labeller<'a> {
    pub(super) fn new(query: &'a Query) -> Self {
        let needed =
            query.by.iter().map(|by| if let By::Dimension(it) = by { *it as usize + 1 } else { 0 }).max();
        let pick = |bits: u8, by: &By| match *by {
            By::Dimension(dimension) if bits >> dimension as u8 == 0 => Some(bits | 1 << dimension as u8),
            _ => None,
        };
        Self {
            query,
            picked: query.by.iter().try_fold(0, pick),
            needed: needed.unwrap_or(0),
            bucket: (0, 0),
            scratch: Vec::new(),
        }
    }

    /// Returns the group that stands for the row of a count.
    #[inline(always)]
    pub(super) fn group(&mut self, &Group { minute, ref labels, kind, invalid }: &Group) -> Group {
        if self.bucket.0 == minute
            && let Some(labels) = self.picked.and_then(|wanted| labels.pick(wanted))
        {
            return Group { minute: self.bucket.1, labels, kind, invalid };
        }
        let (labels, minute) = self.row(minute, labels.parts(), invalid);
        Group { minute, labels, kind, invalid }
    }

    fn row<'d>(
        &mut self,
        minute: Minute,
        labels: impl Iterator<Item = &'d [u8]> + Clone,
        invalid: Option<Reason>,
    ) -> (Labels, Minute) {
        if self.bucket.0 != minute {
            self.bucket = (minute, self.query.buckets.start(minute));
        }
        if self.query.by.is_empty() {
            return (Labels::default(), self.bucket.1);
        }
        let mut values: [&[u8]; 6] = [&[]; 6];
        values[..self.needed]
            .iter_mut()
            .zip(labels.clone())
            .for_each(|(value, dimension)| *value = dimension);
        let parts = self.query.by.iter().map(|by| match by {
            By::Dimension(dimension) => values[*dimension as usize],
            By::Reason => invalid.map_or("", Reason::word).as_bytes(),
            By::Extra(extra) => extra.find(labels.clone().skip(values.len())),
        });
        (Labels::join(parts, &mut self.scratch), self.bucket.1)
    }
}
