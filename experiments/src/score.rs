//! Scores another system's CSV on a scenario against the batch oracle: how wrong its final rows are, how large and how
//! long each error was, and whether its changelog has states that the input does not explain, or not yet.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::num::NonZeroU32;
use std::path::Path;

use clicktally_connectors::{parse_money, parse_time};
use clicktally_dataflow::{Buckets, By, Labels, Metric, Minute, Query, Records, minute_of};
use jiff::tz::TimeZone;

use crate::scenario::{self, Prefix};
use crate::state::{ErrorSpan, State, error_spans, row_hash};

/// Up to this many events, a prefix of the input may end after any row. Above it, prefixes end only at epoch
/// boundaries, because each prefix costs a full recount.
const MAX_ROW_PREFIXES: usize = 5000;

/// Input that cannot be scored.
#[derive(Debug, thiserror::Error)]
pub enum ScoreError {
    /// The scenario's files cannot be read.
    #[error(
        "the scenario: {0}. Each of its rows needs an `epoch`; `clicktally verify --write` makes an example"
    )]
    Scenario(#[from] io::Error),
    /// The output is not CSV.
    #[error("the output: {0}")]
    Csv(#[from] csv::Error),
    /// The output's header is not one that `aggregate` would print.
    #[error(
        "the output's columns are {0}; give dimensions, perhaps time, and one metric such as clicks or cost; for a changelog, epoch and diff too; for a top list, no time"
    )]
    Columns(String),
    /// The output is empty, without even a header.
    #[error("the output is empty")]
    Empty,
    /// A row of the output is invalid. Holds its line number and the reason.
    #[error("the output, line {0}: {1}")]
    Row(u64, &'static str),
}

/// How an output differs from the truth. Costs are in billionths.
#[derive(Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Score {
    /// What the final rows should add up to.
    pub expected: i128,
    /// The total excess of the final rows whose count is too high.
    pub over_count: u128,
    /// The total shortfall of the final rows whose count is too low.
    pub under_count: u128,
    /// How many final rows are too high or too low.
    pub wrong_rows: usize,
    /// How many states a changelog goes through: one after each epoch that changes a row.
    pub states: usize,
    /// How many of the changelog's states match no prefix of the input.
    pub unexplained_states: usize,
    /// How many of the changelog's states match only prefixes that reach into later epochs.
    pub early_states: usize,
    /// How many times the changelog gives a row a count that the row has in no prefix of the input.
    pub unexplained_rows: usize,
    /// How many epochs the output's last change comes after the truth's last change. `None` if the output ends wrong or
    /// has no epochs.
    pub epochs_to_converge: Option<u64>,
    /// Each run of epochs in which a changelog differs from the truth of the same epoch, if only by being behind.
    pub errors: Vec<ErrorSpan>,
}

impl Score {
    /// Returns whether the output ends right, and each of its states is explained by the input up to its epoch.
    pub fn is_exact(&self) -> bool {
        self.wrong_rows + self.unexplained_states + self.early_states == 0
    }
}

/// A row's labels and time.
type Key = (Labels, Minute);

/// A parsed output: the query that its columns imply, and how much each epoch changes each row.
struct Output {
    query: Query,
    metric: Metric,
    /// The length of the list, if the output is a top list.
    top: Option<usize>,
    has_epochs: bool,
    changes: BTreeMap<u64, HashMap<Key, i128>>,
}

/// What the prefixes of the input give.
#[derive(Default)]
struct Truths {
    /// The right state after each epoch that changes it.
    by_epoch: BTreeMap<u64, State<Key>>,
    /// The first epoch in which a prefix gives each state, by its fingerprint.
    first_epochs: HashMap<u64, u64>,
    /// The hash of every row that a prefix gives.
    rows: HashSet<u64>,
}

/// Scores CSV in the format that `aggregate` prints, with or without `--changes`. The CSV's columns determine the
/// metric and the grouping. With `top`, it is a top list of that length.
pub fn score(scenario: &Path, output: impl io::Read, top: Option<usize>) -> Result<Score, ScoreError> {
    let mut output = Output::read(output, top)?;
    let (truths, none) = (Truths::new(scenario, &output)?, State::default());
    let truth_at = |epoch| truths.by_epoch.range(..=epoch).next_back().map_or(&none, |(_, state)| state);
    let (mut score, mut state, mut own_last, mut errors) =
        (Score::default(), State::default(), 0, Vec::new());
    for epoch in BTreeSet::from_iter(output.changes.keys().chain(truths.by_epoch.keys()).copied()) {
        let mut changes = output.changes.remove(&epoch).unwrap_or_default();
        changes.retain(|_, by| *by != 0);
        changes.iter().for_each(|(key, by)| state.set(key.clone(), state.get(key) + by));
        errors.extend(output.has_epochs.then(|| (epoch, state.distance(truth_at(epoch)).size())));
        if output.has_epochs && !changes.is_empty() {
            let first_epoch = truths.first_epochs.get(&state.fingerprint);
            let is_unexplained =
                |key: &&Key| state.get(key) != 0 && !truths.rows.contains(&row_hash(key, state.get(key)));
            own_last = epoch;
            score.states += 1;
            score.unexplained_states += usize::from(first_epoch.is_none());
            score.early_states += usize::from(first_epoch > Some(&epoch));
            score.unexplained_rows += changes.keys().filter(is_unexplained).count();
        }
    }
    let (truth, last_change) = (truth_at(u64::MAX), truths.by_epoch.keys().next_back().copied().unwrap_or(0));
    let distance = state.distance(truth);
    Ok(Score {
        expected: truth.total(),
        over_count: distance.over,
        under_count: distance.under,
        wrong_rows: distance.rows,
        epochs_to_converge: (output.has_epochs && distance.rows == 0)
            .then(|| own_last.saturating_sub(last_change)),
        errors: error_spans(&errors),
        ..score
    })
}

impl Truths {
    fn new(scenario: &Path, output: &Output) -> io::Result<Self> {
        let epochs = scenario::read(scenario)?;
        let events: usize = epochs.values().flat_map(|epoch| &epoch.events).map(Records::len).sum();
        let (mut truths, mut prefix, mut latest) = (Self::default(), Prefix::default(), 0);
        truths.first_epochs.insert(0, 0);
        for (&number, epoch) in &epochs {
            for copy in epoch.events.iter().flat_map(Records::iter) {
                prefix.copies.push(copy);
                (output.has_epochs && events <= MAX_ROW_PREFIXES)
                    .then(|| truths.note(number, &prefix, output));
            }
            prefix.add_commands(epoch);
            let state = truths.note(number, &prefix, output);
            if std::mem::replace(&mut latest, state.fingerprint) != state.fingerprint {
                truths.by_epoch.insert(number, state);
            }
        }
        Ok(truths)
    }

    /// Returns the state that a prefix gives, which ends in `epoch`, and remembers it.
    fn note(
        &mut self,
        epoch: u64,
        prefix: &Prefix<'_>,
        Output { query, metric, top, .. }: &Output,
    ) -> State<Key> {
        let state: State<Key> = match top {
            Some(depth) => prefix
                .truth()
                .top(query, *metric, *depth)
                .into_iter()
                .map(|(labels, value)| ((labels, 0), value))
                .collect(),
            None => prefix
                .truth()
                .rows(query)
                .into_iter()
                .map(|row| ((row.labels, row.time), row.metrics.get(*metric)))
                .collect(),
        };
        self.first_epochs.entry(state.fingerprint).or_insert(epoch);
        self.rows.extend(state.rows().map(|(key, value)| row_hash(key, value)));
        state
    }
}

impl Output {
    fn read(file: impl io::Read, top: Option<usize>) -> Result<Self, ScoreError> {
        let mut reader = csv::ReaderBuilder::new().trim(csv::Trim::All).from_reader(file);
        let header = reader.headers()?.clone();
        if header.is_empty() {
            return Err(ScoreError::Empty);
        }
        let [time, epoch, diff] =
            ["time", "epoch", "diff"].map(|name| header.iter().position(|it| it == name));
        let named = || header.iter().enumerate();
        let (labels, by): (Vec<_>, Vec<By>) =
            named().filter_map(|(at, name)| Some((at, name.parse::<By>().ok()?))).unzip();
        let metric = named().find_map(|(at, name)| Some((at, name.parse().ok()?)));
        let known = labels.len() + 1 + [time, epoch, diff].iter().flatten().count();
        let Some((count, metric)) = metric.filter(|_| {
            known == header.len() && epoch.is_some() == diff.is_some() && top.and(time).is_none()
        }) else {
            return Err(ScoreError::Columns(Vec::from_iter(&header).join(",")));
        };
        let buckets = time.map_or(Buckets::All, |_| Buckets::Every(NonZeroU32::MIN, TimeZone::UTC));
        let mut changes = BTreeMap::<u64, HashMap<Key, i128>>::new();
        for row in reader.records() {
            let row = row?;
            let fault = |why| ScoreError::Row(row.position().map_or(0, |it| it.line()), why);
            let number = |at: Option<usize>| {
                at.map_or(Ok(1), |at| {
                    row[at]
                        .parse::<i32>()
                        .map(i128::from)
                        .map_err(|_| fault("a count, epoch or diff is not a whole number of 32 bits"))
                })
            };
            let time = time
                .map_or(Some(0), |at| parse_time(&row[at], &TimeZone::UTC))
                .ok_or_else(|| fault("the time cannot be read"))?;
            let epoch = u64::try_from(number(epoch)?).map_err(|_| fault("the epoch is below zero"))?;
            let sign = Some(number(diff)?)
                .filter(|diff| diff.abs() == 1)
                .ok_or_else(|| fault("the diff is neither 1 nor -1"))?;
            let key = (Labels::new(labels.iter().map(|&at| &row[at])), minute_of(time));
            let value = match (metric, row[count].strip_prefix('-')) {
                (Metric::Cost, negated) => {
                    let amount = parse_money(negated.unwrap_or(&row[count]))
                        .map_err(|_| fault("the cost cannot be read"))?;
                    amount.nanos() * if negated.is_some() { -1 } else { 1 }
                }
                _ => number(Some(count))?,
            };
            *changes.entry(epoch).or_default().entry(key).or_default() += value * sign;
        }
        Ok(Self {
            query: Query { by, buckets, ..Query::default() },
            metric,
            top,
            has_epochs: epoch.is_some(),
            changes,
        })
    }
}
