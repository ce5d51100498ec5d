//! Splits a large query by ad into pieces that any thread can answer, so that the whole answer is never in memory.

use differential_dataflow::difference::Multiply;

use super::run::Run;
use super::sum::{Counts, Lane};
use super::table::{Labeller, Table};
use crate::model::{By, Dimension, Labels, Query};

/// About this many entries make a piece, which then fits in a core's own cache.
const PIECE_ENTRIES: usize = 4096;
/// A piece costs two searches in each run, so it has at least this many entries for each.
const ENTRIES_FOR_A_RUN: usize = 32;
/// The number of ads that are sampled for each piece, to choose where the pieces begin.
const SAMPLES: usize = 8;

/// The part of a query's answer for a range of ads.
pub struct Piece<'a> {
    counts: &'a Counts,
    query: &'a Query,
    first_ad: Labels,
    /// The first ad of the next piece, if there is one.
    next_ad: Option<Labels>,
}

impl Counts {
    /// Splits `query` into pieces whose rows, one piece after another, are those of [`Self::table`]. Returns `None`
    /// unless the query groups by ad first, asks for all ads, and reads only counts that are in this process's memory.
    pub fn pieces<'a>(&'a self, query: &'a Query) -> Option<Vec<Piece<'a>>> {
        let is_arranged = self.parts.iter().all(|part| matches!(part.lane(), Lane::Worker(_)));
        if !is_arranged
            || query.by.first() != Some(&By::Dimension(Dimension::AdId))
            || query.filter.ads().is_some()
        {
            return None;
        }
        let runs: Vec<&Run> = self.runs(query.minutes.clone()).collect();
        let stride = PIECE_ENTRIES.max(runs.len() * ENTRIES_FOR_A_RUN) / SAMPLES;
        let sampled = runs.iter().flat_map(|run| run.entries()).step_by(stride);
        let mut ads =
            Vec::from_iter(sampled.map(|(group, _)| Labels::from_joined(group.labels.first_bytes())));
        ads.sort_unstable();
        let mut starts = Vec::from_iter([Labels::default()].into_iter().chain(ads).step_by(SAMPLES));
        starts.dedup();
        let ends = starts.iter().skip(1).cloned().map(Some).chain([None]);
        Some(
            starts
                .iter()
                .cloned()
                .zip(ends)
                .map(|(first_ad, next_ad)| Piece { counts: self, query, first_ad, next_ad })
                .collect(),
        )
    }
}

impl Piece<'_> {
    /// Answers the query for this piece's ads.
    pub fn table(&self) -> Table {
        let Self { query, .. } = self;
        let (mut labeller, mut entries) = (Labeller::new(query), Vec::with_capacity(PIECE_ENTRIES * 2));
        let passes_all = !query.filter.has_extras() && query.filter.dimensions().next().is_none();
        for part in &self.counts.parts {
            for run in part.runs(&query.minutes) {
                let end = self.next_ad.as_ref().map_or(run.len, |ad| run.position(ad));
                for (group, tally) in run.slice(run.position(&self.first_ad)..end) {
                    if passes_all || query.filter.passes(group.labels.parts()) {
                        entries.push((labeller.group(group), tally.multiply(&part.sign)));
                    }
                }
            }
        }
        Table::of(entries)
    }
}

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZone;

    use super::*;
    use crate::counts::Batch;
    use crate::model::{ALL_TIME, Buckets, Filter, Group, Kind, Tally};

    fn counts(ads: usize, step: usize) -> Counts {
        let run = |minute| {
            let group = |ad: usize, country| {
                let ad = format!(
                    "{}{}",
                    "a long name that is not inline".repeat(ad % 3 / 2),
                    "1".repeat(ad % 2) + &ad.to_string()
                );
                Group {
                    minute,
                    labels: Labels::new([&ad, "", "", "", country]),
                    kind: Kind::Click,
                    invalid: None,
                }
            };
            let groups = (0..ads).step_by(step).flat_map(|ad| [group(ad, "DE"), group(ad, "FR")]);
            let mut entries =
                Vec::from_iter(groups.map(|group| (group, Tally { count: 2, ..Tally::default() })));
            entries.sort();
            entries.dedup();
            Run::new(&entries)
        };
        Counts::new(0, 1, Vec::from_iter(Batch::new((1..4).map(run).collect())))
    }

    #[test]
    fn the_pieces_of_a_query_make_up_its_table() {
        let mut all = counts(9000, 1);
        all.subtract(&counts(12_000, 7), 2..ALL_TIME.end);
        let (by, mut filter) = ([Dimension::AdId, Dimension::Country].map(By::Dimension), Filter::default());
        filter.require(Dimension::Country, ["FR".to_owned()]);
        let buckets = Buckets::Every(std::num::NonZeroU32::MIN, TimeZone::UTC);
        for query in [
            Query { by: by.to_vec(), buckets, ..Query::default() },
            Query { by: by[..1].to_vec(), minutes: 1..3, filter, ..Query::default() },
        ] {
            let pieces = all.pieces(&query).unwrap();
            assert!(pieces.len() > 5);
            let rows = Vec::from_iter(pieces.iter().flat_map(|piece| Vec::from_iter(piece.table().rows())));
            assert!(rows.into_iter().eq(all.table(&query, usize::MAX).unwrap().rows()));
        }
        assert!(all.pieces(&Query { by: by[1..].to_vec(), ..Query::default() }).is_none());
    }
}
