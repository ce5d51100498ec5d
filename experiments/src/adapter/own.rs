//! clicktally's own adapter. It runs the service that `serve` runs, so each epoch is synced to its log before the answer.

use std::error::Error;
use std::io::{BufRead, Write};
use std::path::Path;

use clicktally_dataflow::{
    Action, Correction, Counts, Id, Key, Kind, Options, OwnedRecord, Plan, Records, Rules, TopK,
};
use clicktally_engine::service::{ClockSettings, CorrectionRequest, Follow, Service, Settings};
use clicktally_engine::{Batch, MemoryBudget, View};

use super::protocol::{Hello, Reply, Request, write_line};
use crate::corpus::{RULES, TOP_DEPTH, ViewKind};

const MEMORY_BYTES: usize = 8 << 30;

type Fallible<T> = Result<T, Box<dyn Error>>;

/// Speaks the adapter protocol until `input` ends.
pub fn run_adapter(plan: Plan, input: impl BufRead, mut out: impl Write) -> Fallible<()> {
    let (name, settings) =
        (format!("clicktally, {plan}"), "a log that is synced in each epoch; 8 GiB".into());
    write_line(
        &mut out,
        &Reply::Hello(Hello { name, version: env!("CARGO_PKG_VERSION").into(), settings, lacks: Vec::new() }),
    )?;
    out.flush()?;
    let mut requests = input.lines().map(|line| Fallible::Ok(serde_json::from_str::<Request>(&line?)?));
    let Some(Request::Start { view: kind, dir, workers }) = requests.next().transpose()? else {
        return Err("the first message must be `start`; run this through `clicktally score --adapter`".into());
    };
    let (service, progress) =
        (open(&dir, kind, Options { plan, workers, ..Options::default() })?, dir.join("epoch"));
    let snapshot = service.state().history.latest().snapshot.clone();
    let mut follower = Follower {
        kind,
        view: View::new(kind.request(), usize::MAX),
        top: TopK::new(),
        epoch: snapshot.epoch,
        out,
    };
    follower.show(&snapshot.counts, &Counts::default())?;
    // An epoch is safe to take twice, so this file may be behind the log.
    follower.say(&Reply::Ready {
        epoch: std::fs::read_to_string(&progress).ok().and_then(|it| it.parse().ok()).unwrap_or(0),
    })?;

    let (mut clicks, mut actions) = (Records::default(), Vec::new());
    for request in requests {
        match request? {
            Request::Click(click) => clicks.push(&click.event())?,
            Request::Void { click_id } => {
                actions.push((Key::new(Kind::Click, Id::Text(&click_id))?, Action::Void))
            }
            Request::Assert(click) => {
                let version = OwnedRecord::new(&click.event())?;
                actions.push((version.record().to_key(), Action::Assert(version)));
            }
            Request::Barrier { epoch } => {
                apply(&service, epoch, std::mem::take(&mut clicks), std::mem::take(&mut actions))?;
                let trail = service.state().history.since(follower.epoch)?;
                trail
                    .steps()
                    .iter()
                    .try_for_each(|step| follower.show(&trail.latest().snapshot.counts, &step.changes))?;
                follower.epoch = trail.latest().snapshot.epoch;
                // The file is replaced in one step, because a kill could otherwise leave it empty.
                std::fs::write(progress.with_extension("new"), epoch.to_string())?;
                std::fs::rename(progress.with_extension("new"), &progress)?;
                follower.say(&Reply::Done { epoch })?;
            }
            Request::Start { .. } => return Err("`start` came twice".into()),
        }
    }
    Ok(())
}

fn open(dir: &Path, kind: ViewKind, options: Options) -> Fallible<Service> {
    let settings = Settings {
        options,
        clock: ClockSettings { follow: Follow::Event, ..ClockSettings::default() },
        rules: if kind == ViewKind::Validity { RULES } else { Rules::default() },
        budget: MemoryBudget(MEMORY_BYTES),
        queue_bytes: MEMORY_BYTES / 4,
        history_bytes: MEMORY_BYTES / 4,
        ..Settings::default()
    };
    Ok(Service::open(&dir.join("data"), settings)?)
}

fn apply(service: &Service, epoch: u64, clicks: Records, mut actions: Vec<(Key, Action)>) -> Fallible<()> {
    if !clicks.is_empty() {
        service
            .ingest_patiently(
                Batch { source: "adapter".into(), events: vec![clicks], ..Batch::default() },
                None,
                || {},
            )?
            .wait()?;
    }
    if !actions.is_empty() {
        actions.sort_unstable();
        let (id, correction) =
            (Some(format!("epoch-{epoch}")), Correction { actions, ..Correction::default() });
        service
            .correct(CorrectionRequest {
                id,
                correction,
                source: "adapter".into(),
                ..CorrectionRequest::default()
            })?
            .wait()?;
    }
    Ok(())
}

/// Follows the service's epochs as a subscriber does, and writes the changes of the view.
struct Follower<W> {
    kind: ViewKind,
    view: View,
    top: TopK,
    /// The last of the service's epochs that has been shown.
    epoch: u64,
    out: W,
}

impl<W: Write> Follower<W> {
    fn show(&mut self, counts: &Counts, changes: &Counts) -> Fallible<()> {
        let diffs = self.view.advance(counts, changes, 0)?;
        let mut entries = Vec::new();
        if self.kind == ViewKind::Top {
            entries.extend(ViewKind::ranked(&self.top).map(|(key, _)| (key, 0)));
            self.top = self.view.top_after(&self.top, &diffs, TOP_DEPTH);
            entries.extend(ViewKind::ranked(&self.top));
        } else {
            for versions in diffs.chunk_by(|a, b| (&a.0.labels, a.0.time) == (&b.0.labels, b.0.time)) {
                let (row, diff) = &versions[versions.len() - 1];
                let (key, value) = self.kind.entry(row);
                entries.push((key, if *diff > 0 { value } else { 0 }));
            }
        }
        for (key, value) in entries {
            write_line(
                &mut self.out,
                &Reply::Set { key: key.into_iter().map(Into::into).collect(), value: value.try_into()? },
            )?;
        }
        Ok(write_line(&mut self.out, &Reply::Commit)?)
    }

    fn say(&mut self, reply: &Reply) -> Fallible<()> {
        write_line(&mut self.out, reply)?;
        Ok(self.out.flush()?)
    }
}
