//! Checks that the costs of a query are all in one currency, so that none of its sums adds two.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use clicktally_dataflow::{By, Counts, Extra, Metric, Query, QueryError, QueryRequest, Row, Table};

/// The costs that a query would add up are in several currencies, which this lists.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "the costs are in {}, which cannot be added up; group by currency (by=currency), or filter by one (currency={})",
    .0.join(" and "),
    .0[0]
)]
pub struct MixedCurrency(pub Vec<String>);

/// The currencies in which some row of a query has a cost.
///
/// Each currency has a checksum of its rows' costs in place of the rows. So the check takes no memory, and can follow
/// changes, in which costs cancel.
#[derive(Default)]
pub(crate) struct CurrencyCheck {
    checksums: BTreeMap<String, i128>,
    hasher: std::hash::RandomState,
}

impl CurrencyCheck {
    /// Returns whether `question` adds up costs without telling their currencies apart.
    pub(crate) fn applies_to(question: &QueryRequest) -> bool {
        question.metrics.contains(&Metric::Cost) && !question.by.contains(&By::Extra(question.currency))
    }

    /// Adds the costs that `query` finds in `counts`, in about `max_bytes` of memory.
    pub(crate) fn add(
        &mut self,
        counts: &Counts,
        query: &Query,
        currency: Extra,
        max_bytes: usize,
    ) -> Result<(), QueryError> {
        let by_currency = Query { by: [&[By::Extra(currency)], &query.by[..]].concat(), ..query.clone() };
        let mut add = |table: Table| {
            for row in table.rows() {
                self.add_row(row.labels.first(), &row, 1..1 + query.by.len());
            }
            Ok(())
        };
        let last = counts.tables(&by_currency, max_bytes, &mut add)?;
        Ok(add(last)?)
    }

    /// Adds the cost of a row, whose labels at the indexes `columns` are those of the query.
    pub(super) fn add_row(&mut self, currency: &str, row: &Row, columns: std::ops::Range<usize>) {
        if row.metrics.cost.nanos() != 0 {
            let labels: Vec<_> = row.labels.parts().take(columns.end).skip(columns.start).collect();
            let weight = i128::from(self.hasher.hash_one((labels, row.time)) | 1);
            let sum = self.checksums.entry(currency.to_owned()).or_default();
            *sum = sum.wrapping_add(row.metrics.cost.nanos().wrapping_mul(weight));
        }
    }

    /// Fails if there are costs in several currencies.
    pub(crate) fn verdict(&self) -> Result<(), MixedCurrency> {
        let present =
            self.checksums.iter().filter(|(_, sum)| **sum != 0).map(|(currency, _)| currency.clone());
        Some(Vec::from_iter(present))
            .filter(|all| all.len() > 1)
            .map_or(Ok(()), |all| Err(MixedCurrency(all)))
    }
}
