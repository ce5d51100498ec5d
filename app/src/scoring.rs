//! The thread that scores each minute's clicks once it has settled, and logs the scores as corrections.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use clicktally_dataflow::{
    Action, Buckets, Correction, DAY, Filter, Kind, Minute, Query, Record, Records, Score, Selection,
};
use clicktally_engine::service::{AuditError, CorrectionRequest, Published, Scanner, Service};
use clicktally_fraud::{History, Model, WINDOW_MINUTES};
use parking_lot::Mutex;

use crate::model_scores::{parse_scores_id, scores_id};
use crate::scoring_status::ScoringStatus;

/// How often the thread looks for minutes to score.
const POLL: Duration = Duration::from_millis(250);
/// Minutes are scanned together until they have this many clicks.
const SCAN_CLICKS: i64 = 200_000;
/// The most scores in one correction. Writes wait while it is applied.
const CORRECTION_ROWS: usize = 25_000;
/// Late clicks need their hour read again, so the thread then rests from them this many times as long as they took.
const LATE_REST: u32 = 9;

/// How a server uses a model.
#[derive(Clone)]
pub struct ScoringSettings {
    /// The model.
    pub model: Arc<Model>,
    /// Whether scores are only shown, and not logged.
    pub is_shadow: bool,
    /// The lowest score that is logged.
    pub floor: f64,
    /// The score from which the status counts a click as flagged.
    pub threshold: f64,
    /// The most clicks that one scan may hold.
    pub scanned_clicks: usize,
    /// The most rows that a correction may have.
    pub correction_rows: usize,
}

/// A handle to the scoring thread, which ends once this is dropped.
pub struct Scoring {
    /// The settings that the thread runs with.
    pub settings: ScoringSettings,
    /// What the thread has done.
    pub status: Mutex<ScoringStatus>,
}

impl Scoring {
    /// Starts the thread. It scores only while the service can be written, which a standby cannot.
    pub fn start(service: Arc<Service>, settings: ScoringSettings) -> std::io::Result<Arc<Self>> {
        let scoring = Arc::new(Self { settings, status: Mutex::default() });
        let (handle, position) = (Arc::downgrade(&scoring), Position::resume(&service, &scoring.settings));
        std::thread::Builder::new().name("scorer".into()).spawn(move || run(&service, &handle, position))?;
        Ok(scoring)
    }
}

/// A bill would leave out scores that are still to come.
#[derive(Debug, thiserror::Error)]
#[error("the model has scored the clicks only until {0}; wait, and see /v1/model if that does not move")]
pub struct NotScored(String);

/// Fails if a model is to log scores for clicks before `end`, and has not yet. Call it before reading the counts.
pub(crate) fn check_scored(scoring: Option<&Scoring>, end: Minute) -> Result<(), NotScored> {
    let until = scoring.filter(|it| !it.settings.is_shadow).map(|it| it.status.lock().scored_until);
    until
        .filter(|until| *until < end)
        .map_or(Ok(()), |until| Err(NotScored(clicktally_connectors::format_minute(until))))
}

/// How far scoring has come.
struct Position {
    history: History,
    /// The first minute that has not been scored.
    next: Minute,
    /// The epoch through which late clicks have been scored, and their number by then if it is known.
    late: (u64, Option<u64>),
    late_due: Instant,
}

impl Position {
    /// Goes on after the last scores that this model has logged, but from at most a day back. A new model starts with the
    /// minutes that are still open, so that it restates nothing.
    fn resume(service: &Service, settings: &ScoringSettings) -> Self {
        let state = service.state();
        let Published { snapshot, times } = state.history.latest();
        let open = times.first_open(Kind::Click);
        let own = state.corrections.iter().filter(|_| !settings.is_shadow).filter_map(|it| {
            parse_scores_id(&it.id)
                .filter(|(model, _)| *model == settings.model.name())
                .map(|(_, minute)| (minute, it.epoch))
        });
        let (next, late) = match own.max().filter(|(minute, _)| minute + DAY >= open) {
            // That minute is scored again, because only some of its corrections may have been logged.
            Some((minute, epoch)) => (minute, (epoch, None)),
            None => (open, (snapshot.epoch, Some(snapshot.totals.late))),
        };
        Self { history: History::default(), next, late, late_due: Instant::now() }
    }
}

fn run(service: &Service, handle: &Weak<Scoring>, mut position: Position) {
    while let Some(scoring) = handle.upgrade() {
        if service.check_writable().is_err() && service.role() == clicktally_engine::Role::Standby {
            // Follow the writer's progress, in order to go on from there after a takeover.
            position = Position::resume(service, &scoring.settings);
            std::thread::sleep(POLL * 4);
            continue;
        }
        let problem =
            Pass { service, scoring: &scoring }.run(&mut position).err().map(|error| error.to_string());
        if let (None, Some(error)) =
            (std::mem::replace(&mut scoring.status.lock().problem, problem.clone()), &problem)
        {
            tracing::error!(error, "clicks cannot be scored; this is tried again");
        }
        drop(scoring);
        std::thread::sleep(POLL * if problem.is_some() { 8 } else { 1 });
    }
}

/// One look at the latest epoch.
struct Pass<'a> {
    service: &'a Service,
    scoring: &'a Scoring,
}

impl Pass<'_> {
    fn run(&self, position: &mut Position) -> Result<(), AuditError> {
        let at = self.service.state().history.latest().clone();
        let (open, horizon) = (at.times.first_open(Kind::Click), at.snapshot.horizon);
        let scored = horizon..position.next;
        for minutes in busy_ranges(&at, position.next.max(horizon)..open)? {
            let outcome = self.score(&mut position.history, minutes.clone(), false);
            self.skip_if_too_large(outcome, &minutes)
                .inspect_err(|_| position.history = History::default())?;
            position.next = minutes.end;
        }
        position.next = position.next.max(open);
        self.scoring.status.lock().scored_until = position.next;

        let (start, late) = (Instant::now(), Some(at.snapshot.totals.late));
        if position.late.1 != late && start >= position.late_due {
            let changed =
                BTreeSet::from_iter(self.service.state().changed_minutes.since(position.late.0, scored));
            let mut history = History::default();
            for run in Vec::from_iter(changed).chunk_by(|a, b| b - a <= WINDOW_MINUTES) {
                for minutes in busy_ranges(&at, run[0]..run[run.len() - 1] + 1)? {
                    self.skip_if_too_large(self.score(&mut history, minutes.clone(), true), &minutes)?;
                }
            }
            (position.late, position.late_due) =
                ((at.snapshot.epoch, late), Instant::now() + start.elapsed() * LATE_REST);
        }
        Ok(())
    }

    fn skip_if_too_large(
        &self,
        outcome: Result<(), AuditError>,
        minutes: &Range<Minute>,
    ) -> Result<(), AuditError> {
        let Err(AuditError::TooMany(limit)) = outcome else { return outcome };
        let minute = clicktally_connectors::format_minute(minutes.start);
        tracing::error!(
            minute,
            limit,
            "a minute has too many clicks to be scored; raise limits.scanned_clicks"
        );
        self.scoring.status.lock().skipped_minutes += 1;
        Ok(())
    }

    /// Scores the clicks of `minutes`, or only the late ones, after giving `history` whatever it lacks of the hour before.
    fn score(
        &self,
        history: &mut History,
        minutes: Range<Minute>,
        only_late: bool,
    ) -> Result<(), AuditError> {
        let (scanner, settings) = (self.service.scanner()?, &self.scoring.settings);
        let events = self.scan(&scanner, minutes.clone())?;
        let clicks = Vec::from_iter(events.iter().flat_map(Records::iter));
        let is_due =
            |click: Record<'_>| !only_late || (click.late() && !self.scoring.status.lock().has(click));
        if !clicks.iter().any(|click| is_due(*click)) {
            return Ok(());
        }
        let from = history
            .next_minute()
            .max(minutes.start.saturating_sub(WINDOW_MINUTES))
            .max(scanner.at.snapshot.horizon);
        for earlier in busy_ranges(&scanner.at, from..minutes.start)? {
            match self.scan(&scanner, earlier) {
                Err(AuditError::TooMany(_)) => {}
                events => history.add(&Vec::from_iter(events?.iter().flat_map(Records::iter))),
            }
        }
        drop(scanner);
        let scores = settings.model.score(history, &clicks);
        let mut scored = Vec::from_iter(clicks.into_iter().zip(scores).filter(|(click, _)| is_due(*click)));
        scored.sort_unstable_by_key(|(click, _)| (click.minute(), click.key()));
        if !settings.is_shadow {
            scored.chunk_by(|a, b| a.0.minute() == b.0.minute()).try_for_each(|minute| self.log(minute))?;
        }
        self.scoring.status.lock().add(
            &scored,
            settings.threshold,
            settings.is_shadow,
            std::mem::take(&mut history.forgotten),
        );
        Ok(())
    }

    fn scan(&self, scanner: &Scanner, minutes: Range<Minute>) -> Result<Vec<Records>, AuditError> {
        scanner.select(
            &Selection::Events(Kind::Click, minutes, Filter::default()),
            self.scoring.settings.scanned_clicks,
        )
    }

    /// Logs the scores of one minute. A click keeps a higher score that it has, such as its sender's.
    fn log(&self, scored: &[(Record<'_>, Score)]) -> Result<(), AuditError> {
        let settings = &self.scoring.settings;
        let is_news = |(click, score): &&(Record<'_>, Score)| {
            score.value() >= settings.floor && click.event().fraud_score < Some(*score)
        };
        let mut actions = scored
            .iter()
            .filter(is_news)
            .map(|(click, score)| (click.to_key(), Action::Score(*score)))
            .peekable();
        while actions.peek().is_some() {
            let correction = Correction {
                actions: actions.by_ref().take(CORRECTION_ROWS.min(settings.correction_rows)).collect(),
                ..Correction::default()
            };
            let id = Some(scores_id(settings.model.name(), scored[0].0.minute(), &correction));
            self.service
                .correct(CorrectionRequest { id, correction, source: "model".into(), ..Default::default() })?
                .wait()?;
        }
        Ok(())
    }
}

/// Divides the minutes that have clicks into ranges that can be scanned at once.
fn busy_ranges(at: &Published, minutes: Range<Minute>) -> Result<Vec<Range<Minute>>, AuditError> {
    let (mut ranges, mut clicks) = (Vec::<Range<Minute>>::new(), 0i64);
    if minutes.is_empty() {
        return Ok(ranges);
    }
    let buckets = Buckets::Every(std::num::NonZeroU32::MIN, jiff::tz::TimeZone::UTC);
    for row in at.snapshot.counts.table(&Query { minutes, buckets, ..Query::default() }, usize::MAX)?.rows() {
        let more = row.metrics.clicks.max(0);
        clicks = clicks.saturating_add(more);
        match ranges.last_mut().filter(|_| clicks <= SCAN_CLICKS) {
            Some(range) => range.end = row.time + 1,
            None => {
                ranges.push(row.time..row.time + 1);
                clicks = more;
            }
        }
    }
    Ok(ranges)
}
