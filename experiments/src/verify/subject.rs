//! Drives one engine under test, and compares every way of reading its answers with the batch oracle.

use std::collections::BTreeMap;
use std::sync::Arc;

use clicktally_batch::Truth;
use clicktally_connectors::{Declarations, QueryParams};
use clicktally_dataflow::{
    Buckets, By, Dimension, Extra, Labels, Metric, Metrics, Minute, Options, Plan, Query, QueryRequest,
    Ranking, Row, Selection, TopK,
};
use clicktally_engine::service::CorrectionRegistry;
use clicktally_engine::{Command, Disk, Engine, MemoryBudget, View};

use super::difference::same;
use super::wrong::{Seen, Wrong};
use crate::scenario::{DIMENSIONS, Epoch, FIRST_MINUTE, Script, Then};

type Rows = BTreeMap<(Labels, Minute), Metrics>;

/// An engine under test, with one simulated subscriber per query that sees only the diffs.
pub(super) struct Subject {
    pub(super) engine: Engine,
    options: Options,
    disk: Option<(tempfile::TempDir, MemoryBudget)>,
    registry: CorrectionRegistry,
    /// The commands of every epoch so far. They stand in for the WAL, and are replayed after a restart.
    log: Vec<(u64, Vec<Command>)>,
    wrong: Option<(Wrong, Seen)>,

    clients: Vec<(View, Rows, TopK)>,
}

type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

impl Subject {
    pub(super) fn start(plan: Plan, script: &Script, questions: &[QueryRequest]) -> Fallible<Self> {
        let rankings = ranked(questions)
            .map(|(QueryRequest { window, filter, .. }, depth)| Ranking {
                window: window.clone(),
                filter: filter.clone(),
                depth,
            })
            .collect();
        let options = Options {
            plan,
            workers: script.workers,
            serialize: script.serialize,
            rankings,
            ..Options::default()
        };
        let clients = questions
            .iter()
            .map(|question| (View::new(question.clone(), usize::MAX), BTreeMap::new(), TopK::new()))
            .collect();
        let disk = match script.budget.filter(|_| plan == Plan::Tuned) {
            Some(budget) => Some((tempfile::tempdir()?, budget)),
            None => None,
        };
        let mut subject = Self {
            engine: Engine::start(options.clone())?,
            options,
            disk,
            registry: CorrectionRegistry::default(),
            log: Vec::new(),
            wrong: script.wrong.map(|wrong| (wrong, Seen::new())),
            clients,
        };
        subject.restart(script.workers).map(|()| subject)
    }

    /// Replaces the engine with one that resumes from the checkpoint and replays the log. Does nothing without a disk.
    fn restart(&mut self, workers: usize) -> Fallible<()> {
        if let Some((folder, budget)) = &self.disk {
            // Drop the previous engine first, so that it releases the folder.
            self.engine = Engine::start(Options::default())?;
            let options = Options { workers, ..self.options.clone() };
            self.engine = Engine::resume(options, Disk::open(folder.path(), *budget)?)?.0;
            let checkpoint = self.engine.latest().epoch;
            for (number, commands) in self.log.iter().filter(|(number, _)| *number > checkpoint) {
                self.engine.advance(*number, commands.clone())?;
            }
        }
        Ok(())
    }

    /// Freezes, seals, restarts or crashes the engine after an epoch, as the script says.
    pub(super) fn then(&mut self, then: Then) -> Fallible<()> {
        if !matches!(then, Then::Nothing | Then::Crash(_)) {
            self.engine.finish_sealing()?;
            self.engine.seal([0; 3], Default::default)?;
        }
        if matches!(then, Then::Seal | Then::Restart(_)) {
            self.engine.finish_sealing()?;
        }
        if let Then::Restart(workers) | Then::Crash(workers) = then { self.restart(workers) } else { Ok(()) }
    }

    pub(super) fn advance(&mut self, number: u64, epoch: &Epoch) -> Fallible<()> {
        let mut take = |events| {
            self.wrong
                .as_mut()
                .map_or_else(|| Clone::clone(events), |(wrong, seen)| wrong.events(events, epoch.now, seen))
        };
        let mut commands: Vec<_> = epoch.events.iter().map(|events| Command::Events(take(events))).collect();
        if let Some((id, correction)) = &epoch.applied {
            commands.extend(self.registry.apply(id, Arc::clone(correction))?);
        }
        commands.extend(epoch.reverted.as_ref().and_then(|id| self.registry.revert(id)));
        commands.extend(epoch.rules.map(|(from, rules)| Command::Rules(from, rules)));
        commands.extend(epoch.extra_rules.clone().map(|(from, rules)| Command::ExtraRules(from, rules)));
        if let Some(catalog) = &epoch.catalog {
            commands
                .push(self.registry.patch_catalog(self.engine.latest().catalog.patch_to(catalog, true, 0).0));
        }
        commands.push(Command::Clock(epoch.now));
        self.log.push((number, commands.clone()));
        Ok(self.engine.advance(number, commands).map(drop)?)
    }

    /// Checks the latest epoch's rows, diffs, top lists and totals against `truth`. `received` is the number of events
    /// sent so far, copies included.
    pub(super) fn compare(
        &mut self,
        truth: &Truth<'_>,
        received: usize,
        questions: &[QueryRequest],
    ) -> Result<(), String> {
        let snapshot = Arc::clone(self.engine.latest());

        for (question, (view, client, listed)) in questions.iter().zip(&mut self.clients) {
            let query = question.at(snapshot.now);
            let mut expected = truth.rows(&query);
            let mut table = snapshot.counts.table(&query, usize::MAX).map_err(|error| error.to_string())?;
            if !question.by.contains(&By::Reason) {
                let clicks = self
                    .engine
                    .select(&Selection::Users(query.clone()), usize::MAX)
                    .map_err(|error| error.to_string())?;
                let users = table.count_users(&query, &clicks.unwrap_or_default());
                same(
                    "a query's rows with users",
                    &table.rows().filter(|row| row.metrics != Metrics::default()).collect::<Vec<_>>(),
                    &expected,
                )?;
                let whole = truth.rows(&Query { by: Vec::new(), buckets: Buckets::All, ..query.clone() });
                same(
                    "the users of all rows",
                    &[users],
                    &[whole.first().map_or(0, |row| row.metrics.unique_users)],
                )?;
            }
            expected.iter_mut().for_each(|row| row.metrics.unique_users = 0);
            expected.retain(|row| !row.metrics.is_zero(&question.metrics));

            let table = snapshot.counts.table(&query, usize::MAX).map_err(|error| error.to_string())?;
            same(
                "a query's rows",
                &question.rows(|| table.rows(), snapshot.now).collect::<Vec<_>>(),
                &expected,
            )?;

            let diffs = view
                .advance(&snapshot.counts, &snapshot.changes, snapshot.now)
                .map_err(|error| error.to_string())?;
            if ranked(std::slice::from_ref(question)).next().is_some() {
                *listed = view.top_after(listed, &diffs, 3);
                same("a top list that follows diffs", listed, &truth.top(&query, Metric::Clicks, 3))?;
            }
            for (Row { labels, time, metrics }, diff) in diffs {
                let held = if diff > 0 {
                    client.insert((labels, time), metrics)
                } else {
                    client.remove(&(labels, time))
                };
                same("the row that a diff replaces", &[held], &[(diff < 0).then_some(metrics)])?;
            }
            let held = client.iter().map(|((labels, time), metrics)| Row {
                labels: labels.clone(),
                time: *time,
                metrics: *metrics,
            });
            same("the sum of a query's diffs", &held.collect::<Vec<_>>(), &expected)?;
        }
        same("the number of top lists", &[snapshot.leaders.len()], &[ranked(questions).count()])?;
        for ((question, depth), leaders) in ranked(questions).zip(&snapshot.leaders) {
            let own = self.wrong.as_ref().and_then(|(wrong, _)| wrong.top(question, depth, &snapshot));
            same(
                "a top list",
                own.as_ref().unwrap_or(leaders),
                &truth.top(&question.at(snapshot.now), Metric::Clicks, depth),
            )?;
        }
        same("the distinct events", &[snapshot.totals.counted as usize], &[truth.distinct()])?;
        let conflicts = truth.conflicts().map(|(_, count)| count as usize).sum::<usize>();
        // A wrong plan never sees the copies that it drops, and is to be caught by its counts.
        if self.wrong.is_none() {
            same("the conflicts", &[snapshot.totals.conflicts as usize], &[conflicts])?;
        }
        same("the duplicates", &[snapshot.totals.duplicates as usize], &[received - truth.distinct()])
    }
}

/// Returns the queries that are also maintained as top lists, each with its list's depth.
fn ranked(questions: &[QueryRequest]) -> impl Iterator<Item = (&QueryRequest, usize)> {
    questions.iter().filter(|question| question.by == [By::Dimension(Dimension::AdId)]).zip([1, 3, 2])
}

/// Returns a set of queries that together exercise every read path.
pub(super) fn questions() -> Vec<QueryRequest> {
    let declarations =
        Declarations { dimensions: DIMENSIONS.map(Extra::new).into(), ..Declarations::default() };
    let words = |by: &str, step: &str, filters: &[(Dimension, &str)]| QueryParams {
        by: Some(by.into()),
        step: Some(step.into()),
        metrics: Some(
            "clicks,invalid_clicks,impressions,invalid_impressions,deliveries,conversions,cost".into(),
        ),
        declarations: declarations.clone(),
        filters: filters.iter().map(|&(dimension, value)| (dimension, value.into())).collect(),
        ..QueryParams::default()
    };
    let second = |minute: Minute| Some((u64::from(FIRST_MINUTE + minute) * 60).to_string());
    let some_ads = ["a1", "a2", "an-ad-with-a-name-too-long-to-be-inline-4"].map(|ad| (Dimension::AdId, ad));
    let all = [
        words(
            "ad_id,campaign_id,advertiser_id,publisher_id,country,device,creative,placement,currency,reason",
            "1m",
            &[],
        ),
        QueryParams {
            from: second(2),
            to: second(9),
            tz: Some("America/New_York".into()),
            ..words("country,ad_id", "7m", &some_ads)
        },
        QueryParams { last: Some("3m".into()), ..words("none", "2m", &[(Dimension::Device, "tv")]) },
        words("country", "1d", &[]),
        QueryParams {
            named_filters: vec![("placement".into(), "top".into())],
            ..words("campaign_id,creative", "1w", &[])
        },
        words("currency", "1mo", &[(Dimension::AdvertiserId, "v1")]),
        QueryParams { tz: Some("America/New_York".into()), ..words("device", "1d", &some_ads) },
        QueryParams {
            from: second(3),
            to: second(2000),
            tz: Some("Asia/Kolkata".into()),
            ..words("none", "2h", &[])
        },
        QueryParams { last: Some("1m".into()), ..words("ad_id", "all", &[]) },
        QueryParams { last: Some("5m".into()), ..words("ad_id", "all", &[]) },
        QueryParams { from: second(1), ..words("ad_id", "all", &[(Dimension::Country, "DE")]) },
    ];
    all.iter().map(|words| words.parse().expect("the words are right")).collect()
}
