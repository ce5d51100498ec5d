//! The tuned top-k operator, which lists the most clicked ads of a window among one worker's ads.
//!
//! The operator holds one total for each ad. When the window slides, it reads the minutes that enter
//! and leave from the counts, so no retraction has to be scheduled ahead.

use std::io;

use differential_dataflow::AsCollection;
use differential_dataflow::operators::arrange::Arranged;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::dataflow::operators::vec::Broadcast;

use super::shared::{Shared, time_of};
use super::top_k_index::TopKIndex;
use crate::counts::Counts;
use crate::model::{ALL_TIME, Kind, LOOKAHEAD, Labels, Minute, Query, Ranking, TopK, owner};
use crate::operators::arrangement::{ArrangedCounts, batches_through};
use crate::operators::packed::Collection;

/// The state of the tuned [`top_k`]: the frozen and sealed counts, which have left the arrangement but which a window
/// may still slide over.
#[derive(Default)]
pub struct TopKState {
    pub(crate) cold: Counts,
}

/// Ranks ads like the stock [`top_k`](crate::operators::top_k()), but produces one list per worker, of that worker's
/// ads.
///
/// Each ad belongs to one worker, so merging the lists with [`leaders`](crate::leaders) gives the exact result.
pub fn top_k<'scope>(
    counts: ArrangedCounts<'scope>,
    clock: Collection<'scope, Minute>,
    ranking: Ranking,
    state: &Shared<TopKState>,
) -> Collection<'scope, TopK> {
    let (Arranged { stream, mut trace }, state) = (counts.0, state.share());
    let worker = (stream.scope().index(), stream.scope().peers());
    let mut totals = TopKIndex::new(ranking.depth);
    let (mut time, mut now, mut minutes) = (0, 0, 0..0);
    let query = Query { filter: ranking.filter.clone(), ..Query::default() };
    let (mut changes, mut listed, mut open) = (Vec::new(), TopK::new(), None);
    let updates = stream.binary_frontier(clock.inner.broadcast(), Pipeline, Pipeline, "Top", |_, _| {
        move |(spans, spans_frontier), (ticks, ticks_frontier), output| {
            spans.for_each(|capability, spans| {
                time = time_of(&capability, open.is_some().then_some(time));
                open = capability.retain_least(0);
                changes.extend(spans.drain(..).filter_map(|span| span.inner?.batch()));
            });
            ticks.for_each(|capability, ticks| {
                time = time_of(&capability, open.is_some().then_some(time));
                open = capability.retain_least(0);
                // The first step adds minute 0 and may retract it again, so sum rather than assign.
                let moved: i64 = ticks.drain(..).map(|(minute, _, diff)| i64::from(minute) * diff).sum();
                now += moved;
            });
            let complete = |time: &_| !spans_frontier.less_equal(time) && !ticks_frontier.less_equal(time);
            let Some(capability) = open.take_if(|capability| complete(capability.time())) else { return };

            let mut before = std::mem::replace(&mut minutes, ranking.window.at(now as Minute));
            // If the window has moved past all of its old minutes, starting over is faster than subtracting them.
            if before.end <= minutes.start {
                (totals, before) = (TopKIndex::new(ranking.depth), 0..0);
            }
            let mut counts = Counts::new(0, 1, batches_through(&mut trace, time));
            let changes = Counts::new(0, 1, std::mem::take(&mut changes));
            state.try_run(|state| {
                counts.add(&state.cold, ALL_TIME);
                add(&mut totals, &counts.moved(&changes, before, minutes.clone()), &query, worker)
            });

            let leaders = totals.leaders();
            if leaders != listed {
                let old = std::mem::replace(&mut listed, leaders.clone());
                let lists = [(old, time, -1), (leaders, time, 1)];
                output
                    .session(&capability)
                    .give_iterator(lists.into_iter().filter(|(list, _, _)| !list.is_empty()));
            }
        }
    });
    updates.as_collection()
}

/// Adds the clicks in `moved` to `totals`. It skips the ads of other workers, which frozen and sealed counts also hold.
fn add(
    totals: &mut TopKIndex,
    moved: &Counts,
    query: &Query,
    (index, peers): (usize, usize),
) -> io::Result<()> {
    let mut changes = Vec::new();
    let mut add = |change: (Labels, i64)| {
        changes.extend((owner(change.0.first_bytes(), peers) == index).then_some(change));
        if changes.len() == LOOKAHEAD {
            totals.add_all(&mut changes);
        }
    };
    // An ad's groups are adjacent, so sum them before updating the index.
    let mut run = (Labels::default(), 0);
    for part in &moved.parts {
        let scanned = part.scan(query, |group, tally| {
            if group.kind == Kind::Click {
                let ad = Labels::from_joined(group.labels.first_bytes());
                if ad != run.0 {
                    add(std::mem::replace(&mut run, (ad, 0)));
                }
                run.1 += tally.count;
            }
        });
        scanned.map_err(io::Error::other)?;
    }
    add(run);
    totals.add_all(&mut changes);
    Ok(())
}
