//! Searches, sorts and pages the rows of a query, and gives each row the currency of its cost.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use clicktally_dataflow::{
    By, Counts, Measure, Metric, Metrics, Money, Query, QueryError, QueryRequest, Records, Row,
};
use clicktally_engine::{Rows, Snapshot};

/// The column that a table is sorted by. Rows that tie are in the order of their labels.
#[derive(Debug, Clone, Copy)]
pub enum SortColumn {
    /// The dimension with this index in the query's `by`.
    Label(usize),
    /// A metric. Rows that lack it come last in either direction.
    Measure(Measure),
}

/// A request for some rows of a sorted table.
pub struct TableRequest {
    /// The query, which has one time bucket.
    pub question: QueryRequest,
    /// The text that one of a row's labels must contain, in any case.
    pub search: String,
    /// The column to sort by.
    pub sort: SortColumn,
    /// Whether the highest value comes first.
    pub is_descending: bool,
    /// The positions of the rows to return.
    pub positions: Range<usize>,
}

/// Some rows of a sorted table, and the sums of all rows that match.
#[derive(Default)]
pub struct TablePage {
    /// The rows, each with the currency of its cost.
    pub rows: Vec<(Row, String)>,
    /// The number of rows that match.
    pub matched: usize,
    /// The sums. Their cost means nothing if `costs` has several currencies, nor their unique users after a search.
    pub total: Metrics,
    /// The cost in each currency that has any.
    pub costs: BTreeMap<String, Money>,
}

impl TableRequest {
    /// Reads the page from `at`, spilling to `folder` beyond `max_bytes`. `clicks` are those that `unique_users` needs.
    ///
    /// No row adds up two currencies: labels that have costs in several get a row for each.
    pub fn read(
        &self,
        at: &Snapshot,
        clicks: &[Records],
        (max_bytes, folder): &(usize, std::path::PathBuf),
    ) -> Result<TablePage, QueryError> {
        let (question, mut query, mut page) =
            (&self.question, self.question.at(at.now), TablePage::default());
        let currency_column = self.group_by_currency(at, &mut query);
        let currency = |row: &Row| {
            currency_column
                .and_then(|index| row.labels.texts().nth(index))
                .unwrap_or(question.currency.default_value())
                .to_owned()
        };
        let mut table = Rows::within(&at.counts, &query, *max_bytes, folder)?;
        let (unique_users, search) = (table.count_users(&query, clicks), self.search.to_lowercase());
        let matches = |row: &Row| {
            search.is_empty()
                || row.labels.texts().take(question.by.len()).any(|it| it.to_lowercase().contains(&search))
        };
        let rows = table.iter().filter(|row| !row.metrics.is_zero(&question.metrics) && matches(row));
        // The unique users of two rows cannot be added, so those of a merged row are counted without the currency.
        let (may_merge, mut users) = (query.by.len() > question.by.len(), HashMap::new());
        if may_merge && question.counts_users() {
            let plain = question.at(at.now);
            let mut whole = Rows::within(&Counts::default(), &plain, *max_bytes, folder)?;
            whole.count_users(&plain, clicks);
            users.extend(whole.iter().map(|row| (key(&row, plain.by.len()), row.metrics.unique_users)));
        }
        let (mut best, end) = (Vec::new(), self.positions.end);
        for row in merge_currencies(rows, may_merge.then_some(question.by.len()), users) {
            page.matched += 1;
            page.total += row.metrics;
            if row.metrics.cost != Money::default() && question.metrics.contains(&Metric::Cost) {
                *page.costs.entry(currency(&row)).or_default() += row.metrics.cost;
            }
            best.push(row);
            if best.len() > 2 * end {
                best.select_nth_unstable_by(end, |a, b| self.compare(a, b));
                best.truncate(end);
            }
        }
        table.finish()?;
        best.sort_unstable_by(|a, b| self.compare(a, b));
        let rows = best.into_iter().take(end).skip(self.positions.start);
        page.rows = rows.map(|row| (row.clone(), currency(&row))).collect();
        page.total.unique_users = unique_users;
        Ok(page)
    }

    /// Makes `query` tell currencies apart if its costs may be in several. Returns the index of the currency's label.
    fn group_by_currency(&self, at: &Snapshot, query: &mut Query) -> Option<usize> {
        let currency = self.question.currency;
        let may_mix =
            self.question.metrics.contains(&Metric::Cost) && at.has_other_currency(currency.default_value());
        if may_mix && !query.by.contains(&By::Extra(currency)) {
            query.by.push(By::Extra(currency));
        }
        query.by.iter().position(|by| *by == By::Extra(currency))
    }

    fn compare(&self, a: &Row, b: &Row) -> Ordering {
        let direct = |order: Ordering| if self.is_descending { order.reverse() } else { order };
        let order = match self.sort {
            SortColumn::Label(index) => direct(a.labels.parts().nth(index).cmp(&b.labels.parts().nth(index))),
            SortColumn::Measure(measure) => {
                let (a, b) = (measure.of(&a.metrics), measure.of(&b.metrics));
                a.is_none().cmp(&b.is_none()).then(direct(a.cmp(&b)))
            }
        };
        order.then_with(|| a.labels.cmp(&b.labels))
    }
}

fn key(row: &Row, labels: usize) -> Vec<String> {
    row.labels.texts().take(labels).map(str::to_owned).collect()
}

/// Merges the sorted rows that share their first `labels` labels, if at most one of them has a cost. Events without a
/// price count under the deployment's currency, and would otherwise be parted from the priced events of their ad.
fn merge_currencies(
    rows: impl Iterator<Item = Row>,
    labels: Option<usize>,
    users: HashMap<Vec<String>, i64>,
) -> impl Iterator<Item = Row> {
    let (mut rows, mut group) = (rows.peekable(), Vec::<Row>::new());
    let has_cost = |row: &Row| row.metrics.cost != Money::default();
    std::iter::from_fn(move || {
        let Some(labels) = labels else { return rows.next() };
        if group.is_empty() {
            group.push(rows.next()?);
            while let Some(row) =
                rows.next_if(|it| it.labels.parts().take(labels).eq(group[0].labels.parts().take(labels)))
            {
                group.push(row);
            }
            group.sort_by_key(|row| !has_cost(row));
            while group.len() > 1 && !group.get(1).is_some_and(has_cost) {
                let metrics = group.swap_remove(1).metrics;
                group[0].metrics += metrics;
                group[0].metrics.unique_users = users.get(&key(&group[0], labels)).copied().unwrap_or(0);
            }
        }
        group.pop()
    })
}
