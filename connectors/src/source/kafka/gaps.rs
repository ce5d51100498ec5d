//! Finds out which messages a topic has lost, and accepts their loss when an operator says so.

use std::collections::BTreeMap;

use clicktally_engine::{Batch, Mark, Offsets};

use super::topic::{Gap, TopicSource};
use crate::kafka::{Edge, KafkaProblem, Probe, Survey, offsets};

impl TopicSource {
    /// Compares the logged offsets of these partitions with what the brokers have, and returns the gap, if there is one.
    pub(super) fn find_gap(&self, partitions: &[i32]) -> Result<Option<Gap>, KafkaProblem> {
        let (surveyor, name, logged) = (self.topic.brokers.surveyor()?, &self.topic.name, self.logged());
        let next = |number: i32| logged.next.get(&number).copied().unwrap_or(0);
        let starts = offsets(&surveyor, name, partitions, Edge::Start)?;
        let gone = starts.into_iter().map(|(number, start)| (number, next(number)..start));
        let gone: BTreeMap<_, _> = gone.filter(|(_, gone)| !gone.is_empty()).collect();
        if !gone.is_empty() {
            return Ok(Some(Gap::Deleted(gone)));
        }
        let mut cuts = BTreeMap::new();
        for (number, end) in offsets(&surveyor, name, partitions, Edge::End)? {
            let cut = match logged.last_read.get(&number) {
                Some(&(_, epoch)) => {
                    Probe::new(&self.topic.brokers, name, number)?.truncation(next(number), epoch)?
                }
                // Without a leader epoch, nothing tells how much of a shorter log is still the old one.
                None => (end < next(number)).then_some(0),
            };
            cuts.extend(cut.map(|cut| (number, cut)));
        }
        Ok((!cuts.is_empty()).then_some(Gap::Truncated(cuts)))
    }

    /// Accepts the loss of the messages that are missing at this moment, and resumes from the first message after them.
    /// A topic that was recreated is read from its start, and a partition that was truncated from where it was cut.
    ///
    /// Returns how many offsets are known to be lost, or `None` if the source has not stopped at a gap. A source
    /// that is paused at a schema which cannot be used goes on too, and rejects that schema's messages.
    pub fn accept_gap(&self) -> Result<Option<u64>, KafkaProblem> {
        let _turn = self.accepting.lock();
        let Some(gap) = self.status().gap else { return Ok(self.give_up_schema().then_some(0)) };
        let (consumer, name) = (self.topic.brokers.surveyor()?, &self.topic.name);
        let Survey { topic_id, partitions, .. } = Survey::take(&consumer, name)?;
        let (mut next, logged) = (offsets(&consumer, name, &partitions, Edge::Start)?, self.logged());
        let (mut lost, mut truncated_after) = (0, BTreeMap::new());
        for (partition, start) in &mut next {
            let read = logged.next.get(partition).copied().unwrap_or(0);
            match &gap {
                Gap::Recreated(_) => lost += *start as u64,
                Gap::Truncated(cuts) if let Some(&cut) = cuts.get(partition) => {
                    // The log may have been cut further back since the gap was found.
                    let cut = match self.find_gap(&[*partition])? {
                        Some(Gap::Truncated(again)) => again.into_values().fold(cut, i64::min),
                        _ => cut,
                    };
                    (lost, *start) = (lost + (*start - cut).max(0) as u64, cut.max(*start));
                    truncated_after
                        .extend(logged.last_read.get(partition).map(|(_, epoch)| (*partition, *epoch)));
                }
                _ => (lost, *start) = (lost + (*start - read).max(0) as u64, read.max(*start)),
            }
        }
        // Other gaps keep the logged topic id, so a topic that was recreated meanwhile shows up as the next gap.
        let topic_id = if let Gap::Recreated(_) = gap { topic_id } else { logged.topic_id };
        let mark = Mark::Offsets(
            self.name(),
            Offsets { topic_id, next, gaps: 1, lost, truncated_after, ..Offsets::default() },
        );
        let batch = Batch { source: self.name(), ..Batch::default() };
        self.service
            .ingest_patiently(batch, Some(mark), || {})
            .and_then(|it| it.wait())
            .map_err(|it| KafkaProblem(it.to_string()))?;
        tracing::warn!(source = self.name(), lost, "a gap was accepted: {gap}");
        self.update(|status| status.gap = None);
        Ok(Some(lost))
    }
}
