//! Decides what a sink's rows are grouped by, and reads one minute's rows.

use std::collections::BTreeMap;

use clicktally_dataflow::{By, Counts, Dimension, Extra, Filter, Labels, Metrics, Minute, Query, QueryError};
use clicktally_engine::Snapshot;

/// What the rows of a round are grouped by.
#[derive(PartialEq)]
pub(super) struct Grouping {
    by: Vec<Dimension>,
    /// The extra dimensions that have a column, in the order of their names.
    pub(super) extras: Vec<Extra>,
    /// For a target without such columns, the currencies other than the deployment's. The cost in each has a row of its
    /// own, and all other metrics stay in the row that names no currency.
    pub(super) costs_apart: Vec<String>,
    currency: Extra,
}

impl Grouping {
    /// Returns the grouping by `by` and `extras` and, once `at` has several currencies, by currency too.
    pub(super) fn new(
        by: &[Dimension],
        extras: &[Extra],
        currency: Extra,
        has_columns: bool,
        at: &Snapshot,
    ) -> Self {
        let others =
            Vec::from_iter(at.currencies.iter().filter(|it| *it != currency.default_value()).cloned());
        let mut extras = extras.to_vec();
        extras.extend((has_columns && !others.is_empty() && !extras.contains(&currency)).then_some(currency));
        extras.sort();
        Self { by: by.to_vec(), extras, costs_apart: if has_columns { Vec::new() } else { others }, currency }
    }

    /// Returns a minute's nonzero rows. Their labels are those of a count: all six built-in dimensions, with the unused
    /// ones empty, and then the name and the value of each extra dimension that is not empty.
    pub(super) fn rows(
        &self,
        counts: &Counts,
        minute: Minute,
        filter: Filter,
    ) -> Result<BTreeMap<Labels, Metrics>, QueryError> {
        let extras = if self.costs_apart.is_empty() { &self.extras[..] } else { &[self.currency] };
        let by =
            self.by.iter().copied().map(By::Dimension).chain(extras.iter().copied().map(By::Extra)).collect();
        let mut rows = BTreeMap::<Labels, Metrics>::new();
        for row in counts
            .table(&Query { minutes: minute..minute + 1, filter, by, ..Query::default() }, usize::MAX)?
            .rows()
        {
            let mut texts = row.labels.texts();
            let built_in: Vec<_> = Dimension::ALL
                .iter()
                .map(|it| self.by.contains(it).then(|| texts.next()).flatten().unwrap_or(""))
                .collect();
            let pairs = Vec::from_iter(extras.iter().map(|it| it.name()).zip(texts));
            // A sink has no column for invalid impressions, and its rows are compared with these.
            let mut add = |pairs: &[(&str, &str)], metrics| {
                *rows.entry(labels_of(built_in.iter().copied(), pairs.iter().copied())).or_default() +=
                    Metrics { invalid_impressions: 0, ..metrics }
            };
            if self.costs_apart.is_empty() {
                add(&pairs, row.metrics);
            } else if pairs[0].1 == self.currency.default_value() {
                add(&[], row.metrics);
            } else {
                add(&[], Metrics { cost: Default::default(), ..row.metrics });
                add(&pairs, Metrics { cost: row.metrics.cost, ..Metrics::default() });
            }
        }
        rows.retain(|_, metrics| *metrics != Metrics::default());
        Ok(rows)
    }
}

/// Returns the labels of a row with these values of the six built-in dimensions, and these extra dimensions.
pub(super) fn labels_of<'a>(
    built_in: impl Iterator<Item = &'a str>,
    extras: impl Iterator<Item = (&'a str, &'a str)>,
) -> Labels {
    let extras = BTreeMap::from_iter(extras.filter(|(_, value)| !value.is_empty()));
    Labels::new(
        built_in.chain([""; 6]).take(6).chain(extras.into_iter().flat_map(|(name, value)| [name, value])),
    )
}

/// Returns a row's value of an extra dimension, which is empty if it has none.
pub(super) fn extra_of<'a>(labels: &'a Labels, name: &str) -> &'a str {
    labels.extras().find(|(other, _)| *other == name).map_or("", |(_, value)| value)
}
