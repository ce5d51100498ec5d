//! Scores another system's output on a scenario against the batch oracle: how wrong its final counts are, and whether
//! its changelog passes through states that no prefix of the input explains.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::num::NonZeroU32;
use std::path::Path;

use clicktally_connectors::parse_time;
use clicktally_dataflow::{Buckets, By, Labels, Metric, Minute, Query, Records, minute_of};
use jiff::tz::TimeZone;

use crate::scenario::{self, Prefix};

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
        "the output's columns are {0}; give dimensions, perhaps time, and one count such as clicks; for a changelog, epoch and diff too"
    )]
    Columns(String),
    /// The output is empty, without even a header.
    #[error("the output is empty")]
    Empty,
    /// A row of the output is invalid. Holds its line number and the reason.
    #[error("the output, line {0}: {1}")]
    Row(u64, &'static str),
}

/// How an output differs from the truth.
#[derive(Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Score {
    /// What the final rows should add up to.
    pub expected: i64,
    /// The total excess of the final rows whose count is too high.
    pub over_count: u64,
    /// The total shortfall of the final rows whose count is too low.
    pub under_count: u64,
    /// How many final rows are too high or too low.
    pub wrong_rows: usize,
    /// How many states a changelog goes through: one after each epoch that changes a row.
    pub states: usize,
    /// How many of the changelog's states match no prefix of the input.
    pub unexplained_states: usize,
    /// How many times the changelog gives a row a count that the row has in no prefix of the input.
    pub unexplained_rows: usize,
    /// How many epochs the output's last change comes after the truth's last change. `None` if the output ends wrong or
    /// has no epochs.
    pub epochs_to_converge: Option<u64>,
}

impl Score {
    /// Returns whether the output ends right and never passes through a state that the input does not explain.
    pub fn is_exact(&self) -> bool {
        self.wrong_rows + self.unexplained_states == 0
    }
}

/// The count of each row, by its labels and time.
type State = BTreeMap<(Labels, Minute), i64>;

/// A parsed output: the query that its columns imply, and how much each epoch changes each row.
struct Output {
    query: Query,
    metric: Metric,
    has_epochs: bool,
    changes: BTreeMap<u64, State>,
}

/// Scores CSV in the format that `aggregate` prints, with or without `--changes`. The CSV's columns determine the
/// metric and the grouping.
pub fn score(scenario: &Path, output: impl io::Read) -> Result<Score, ScoreError> {
    let (epochs, output) = (scenario::read(scenario)?, Output::read(output)?);
    let events: usize = epochs.values().flat_map(|epoch| &epoch.events).map(Records::len).sum();
    let (hasher, mut prefix) = (RandomState::new(), Prefix::default());
    let (mut states, mut rows) = (HashSet::from([hasher.hash_one(State::new())]), HashSet::new());
    let (mut truth, mut last_change) = (State::new(), 0);
    for (&number, epoch) in &epochs {
        let mut note = |prefix: &Prefix<'_>| {
            let all = prefix.truth().rows(&output.query).into_iter();
            let state: State = all
                .map(|row| ((row.labels, row.time), row.metrics.get(output.metric) as i64))
                .filter(|(_, count)| *count != 0)
                .collect();
            states.insert(hasher.hash_one(&state));
            rows.extend(state.iter().map(|row| hasher.hash_one(row)));
            state
        };
        for copy in epoch.events.iter().flat_map(Records::iter) {
            prefix.copies.push(copy);
            (output.has_epochs && events <= MAX_ROW_PREFIXES).then(|| note(&prefix));
        }
        prefix.add_commands(epoch);
        let state = note(&prefix);
        if state != truth {
            (truth, last_change) = (state, number);
        }
    }

    let (mut score, mut state, mut own_last) =
        (Score { expected: truth.values().sum(), ..Score::default() }, State::new(), 0);
    for (epoch, mut changes) in output.changes {
        changes.retain(|_, by| *by != 0);
        changes.iter().for_each(|(key, by)| *state.entry(key.clone()).or_default() += by);
        state.retain(|_, count| *count != 0);
        if output.has_epochs && !changes.is_empty() {
            own_last = epoch;
            score.states += 1;
            score.unexplained_states += usize::from(!states.contains(&hasher.hash_one(&state)));
            score.unexplained_rows += changes
                .keys()
                .filter_map(|key| state.get_key_value(key))
                .filter(|row| !rows.contains(&hasher.hash_one(row)))
                .count();
        }
    }
    truth.into_iter().for_each(|(key, count)| *state.entry(key).or_default() -= count);
    for excess in state.into_values().filter(|excess| *excess != 0) {
        score.wrong_rows += 1;
        *(if excess > 0 { &mut score.over_count } else { &mut score.under_count }) += excess.unsigned_abs();
    }
    score.epochs_to_converge =
        (output.has_epochs && score.wrong_rows == 0).then(|| own_last.saturating_sub(last_change));
    Ok(score)
}

impl Output {
    fn read(file: impl io::Read) -> Result<Self, ScoreError> {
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
        let metric =
            named().find_map(|(at, name)| Some((at, name.parse().ok().filter(|it| *it != Metric::Cost)?)));
        let known = labels.len() + 1 + [time, epoch, diff].iter().flatten().count();
        let Some((count, metric)) =
            metric.filter(|_| known == header.len() && epoch.is_some() == diff.is_some())
        else {
            return Err(ScoreError::Columns(Vec::from_iter(&header).join(",")));
        };
        let buckets = time.map_or(Buckets::All, |_| Buckets::Every(NonZeroU32::MIN, TimeZone::UTC));
        let mut changes = BTreeMap::<u64, State>::new();
        for row in reader.records() {
            let row = row?;
            let fault = |why| ScoreError::Row(row.position().map_or(0, |it| it.line()), why);
            let number = |at: Option<usize>| {
                at.map_or(Ok(1), |at| {
                    row[at]
                        .parse::<i32>()
                        .map(i64::from)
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
            *changes.entry(epoch).or_default().entry(key).or_default() += number(Some(count))? * sign;
        }
        Ok(Self {
            query: Query { by, buckets, ..Query::default() },
            metric,
            has_epochs: epoch.is_some(),
            changes,
        })
    }
}
