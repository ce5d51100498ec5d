//! Runs one round of a sink: finds the rows that the target lacks, and writes them in order of minute and labels.
//!
//! While the service retains the changes since the target's epoch, they determine the rows to write. Otherwise the
//! service still knows which minutes changed, and those minutes are read back from the target and compared.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use clicktally_dataflow::{ALL_TIME, Counts, Dimension, Filter, Kind, Labels, Metrics, Minute};
use clicktally_engine::service::{Published, Service, Trail};

use super::address::SinkSettings;
use super::grouping::Grouping;
use super::target::{Cursor, Ending, Form, RESTATED, SinkError, Target, Update};

/// The most rows that are passed to a target at once.
const BATCH_ROWS: usize = 5000;

/// Fails if a target's cursor is that of another data folder, or of one of the sinks named in `others`.
pub(super) fn check_owner(
    recorded: Option<&Cursor>,
    service: &Service,
    others: &[String],
) -> Result<(), SinkError> {
    match recorded {
        Some(it) if ![format!("{:x}", service.state().origin), "0".into()].contains(&it.origin) => {
            Err(SinkError::Taken("another data folder".into()))
        }
        Some(it) if others.contains(&it.sink) => Err(SinkError::Taken(format!("the sink {}", it.sink))),
        _ => Ok(()),
    }
}

/// Brings the target to the latest epoch. Returns that epoch, and the number of rows written or deleted.
///
/// Fails if the target belongs to another data folder or to one of the sinks named in `others`. `may_have_more` means
/// that a failed round may have left rows in the target from any epoch after its cursor's.
pub(super) fn run(
    target: &mut dyn Target,
    service: &Service,
    settings: &SinkSettings,
    others: &[String],
    windows: &[u32],
    may_have_more: bool,
) -> Result<(u64, u64), SinkError> {
    let SinkSettings { by, extras, currency, address, .. } = settings;
    let grouping_at =
        |at: &Published| Grouping::new(by, extras, *currency, address.word() != "redis", &at.snapshot);
    let grouping = grouping_at(service.state().history.latest());
    target.prepare(&grouping)?;
    let recorded = target.begin()?;
    check_owner(recorded.as_ref(), service, others)?;
    // A cursor that is ahead comes from a later writer of the shared log, or from before a restore.
    let (latest, check_lease) =
        (*service.epochs().borrow(), || service.check_lease().map_err(|_| SinkError::Fenced));
    if recorded.as_ref().is_some_and(|it| it.epoch > latest) {
        service.confirm_writer().map_err(|_| SinkError::Fenced)?;
    }
    check_lease()?;
    let recorded = recorded.filter(|_| !target.may_lack_rows());
    let Plan { at, cursor, before, trail, mut minutes } = Plan::new(service, settings, &grouping, recorded);
    if grouping_at(&at) != grouping {
        return Err(SinkError::Target("a new currency has come since the round began".into()));
    }
    let (counts, tops) =
        (&at.snapshot.counts, windows.iter().copied().zip(&at.snapshot.leaders).collect::<Vec<_>>());
    // Minutes that the service's retention has dropped are left unchanged in the target.
    let kept = service.storage().state.rollups[0].max(cursor.minutes.start);
    let changes = trail.as_ref().map(|trail| changes_by_minute(trail, may_have_more));
    let mut held = BTreeSet::new();
    if changes.is_none() && (before.is_none() || !minutes.is_empty()) {
        held = target.minutes(before.as_ref().map(|_| &minutes))?;
        minutes.extend(&held);
    }

    let (ending, mut updates, mut rows) =
        (Ending { cursor: &cursor, now: at.snapshot.now, tops: &tops }, Vec::new(), 0);
    for &time in minutes.range(kept..) {
        let had = before.as_ref().is_some_and(|before| before.contains(&time));
        let read = |counts: &Counts, filter| grouping.rows(counts, time, filter);
        let due = match &changes {
            Some(changes) => {
                let mut moved = BTreeMap::new();
                for changes in changes.get(&time).into_iter().flatten().filter(|_| had || may_have_more) {
                    moved.extend(
                        read(changes, Filter::default())?.into_keys().map(|it| (it, Metrics::default())),
                    );
                }
                let mut filter = Filter::default();
                if had && settings.by.contains(&Dimension::AdId) {
                    filter.require(Dimension::AdId, moved.keys().map(|labels| labels.first().to_owned()));
                }
                let now: Vec<_> = read(counts, filter)?
                    .into_iter()
                    .filter(|(it, _)| !had || moved.contains_key(it))
                    .collect();
                moved.extend(now);
                moved
            }
            None => {
                let now = if cursor.minutes.contains(&time) {
                    read(counts, Filter::default())?
                } else {
                    BTreeMap::new()
                };
                difference(if held.contains(&time) { target.rows(time)? } else { HashMap::new() }, now)
            }
        };
        let status = match settings.form {
            Form::Live => "live",
            Form::Settled
                if had || (before.is_none() && held.contains(&time) && cursor.minutes.contains(&time)) =>
            {
                RESTATED
            }
            Form::Settled => "settled",
        };
        for (labels, metrics) in due {
            updates.push(Update { time, labels, metrics, status });
            rows += 1;
            if updates.len() == BATCH_ROWS {
                check_lease()?;
                target.put(&std::mem::take(&mut updates), &ending)?;
            }
        }
    }
    check_lease()?;
    target.put(&updates, &ending)?;
    target.commit(&ending).map(|()| (cursor.epoch, rows))
}

/// Everything that a round needs from the service's state, read as of one epoch.
struct Plan {
    at: Published,
    /// The cursor that the target will record at the end of the round.
    cursor: Cursor,
    /// The minutes that the target already covers, or `None` unless its cursor matches this history and these settings.
    before: Option<Range<Minute>>,
    /// The changes since the target's epoch, if its cursor matches and the service still retains them.
    trail: Option<Trail>,
    /// The minutes in which the target may differ from the counts.
    minutes: BTreeSet<Minute>,
}

impl Plan {
    fn new(
        service: &Service,
        settings: &SinkSettings,
        grouping: &Grouping,
        recorded: Option<Cursor>,
    ) -> Self {
        let state = service.state();
        let (at, life) =
            (state.history.latest().clone(), |epoch| format!("{:016x}", state.incarnation_of(epoch)));
        let open = [Kind::Click, Kind::Impression, Kind::Delivery, Kind::Conversion]
            .map(|kind| at.times.first_open(kind));
        let end =
            if settings.form == Form::Settled { open.into_iter().min().unwrap_or(0) } else { ALL_TIME.end };
        let start = u64::from(at.snapshot.now).saturating_sub(settings.ttl.as_secs() / 60) as Minute;
        let (epoch, form, by) = (at.snapshot.epoch, settings.form, settings.by.clone());
        let (origin, sink) = (format!("{:x}", state.origin), settings.name.clone());
        let extras = grouping.extras.iter().map(|it| it.name().to_owned()).collect();
        let cursor = Cursor { epoch, life: life(epoch), origin, sink, form, by, extras, minutes: start..end };

        let recorded = recorded.filter(|it| it.epoch <= epoch && it.life == life(it.epoch));
        let recorded = recorded.filter(|it| {
            (it.form, &it.by, &it.extras) == (form, &cursor.by, &cursor.extras) && it.minutes.start <= start
        });
        let mut minutes = BTreeSet::new();
        if let Some(recorded) = &recorded {
            minutes.extend(state.changed_minutes.since(recorded.epoch, start..recorded.minutes.end));
        }
        minutes.extend(
            state.changed_minutes.since(0, recorded.as_ref().map_or(start, |it| it.minutes.end)..end),
        );
        let trail = recorded.as_ref().and_then(|recorded| state.history.since(recorded.epoch).ok());
        Self { at, cursor, before: recorded.map(|it| it.minutes), trail, minutes }
    }
}

/// Groups the changes by minute. Each minute gets their sum or, with `apart`, one entry for each epoch, so that changes
/// in different epochs cannot cancel out.
fn changes_by_minute(trail: &Trail, apart: bool) -> BTreeMap<Minute, Vec<Counts>> {
    let mut all = BTreeMap::<_, Vec<Counts>>::new();
    for step in trail.steps() {
        for &minute in &step.minutes {
            let sums = all.entry(minute).or_default();
            sums.extend((apart || sums.is_empty()).then(Counts::default));
            sums.last_mut().into_iter().for_each(|sum| sum.add(&step.changes, minute..minute + 1));
        }
    }
    all
}

/// Returns the rows to write in order to turn `held` into `now`. A row to delete has all metrics zero.
fn difference(
    mut held: HashMap<Labels, Metrics>,
    mut now: BTreeMap<Labels, Metrics>,
) -> BTreeMap<Labels, Metrics> {
    now.retain(|labels, metrics| held.remove(labels) != Some(*metrics));
    now.extend(
        held.into_iter()
            .filter(|(_, it)| *it != Metrics::default())
            .map(|(labels, _)| (labels, Metrics::default())),
    );
    now
}
