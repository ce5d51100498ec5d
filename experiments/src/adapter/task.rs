//! A scenario that is ready to be fed to engines: each epoch's lines, and the right view after it.

use std::io;
use std::path::Path;
use std::sync::Arc;

use clicktally_dataflow::{Action, Labels, Records};

use super::protocol::{Request, write_line};
use crate::corpus::{Manifest, checksum};
use crate::scenario::{self, Prefix};
use crate::state::State;

/// A scenario's input and its right answers.
pub struct Task {
    pub(super) manifest: Manifest,
    pub(super) checksum: String,
    /// The features without which an engine cannot run this.
    pub(super) needs: Vec<&'static str>,
    pub(super) steps: Vec<Step>,
}

/// One epoch, which is numbered by its place from 1.
pub(super) struct Step {
    /// The epoch's lines, with its barrier.
    pub(super) input: Arc<[u8]>,
    pub(super) rows: usize,
    pub(super) truth: State<Labels>,
}

impl Task {
    /// Reads a folder that `clicktally scenario` has made, and counts every epoch with the batch oracle.
    pub fn read(folder: &Path) -> io::Result<Self> {
        let (manifest, epochs) = (Manifest::read(folder)?, scenario::read(folder)?);
        let (mut prefix, mut steps) = (Prefix::default(), Vec::new());
        for (epoch, number) in epochs.values().zip(1..) {
            let clicks =
                epoch.events.iter().flat_map(Records::iter).map(|it| Ok(Request::Click(it.event().into())));
            let corrections =
                epoch.applied.iter().flat_map(|(_, it)| &it.actions).map(|(key, action)| match action {
                    Action::Void => Ok(Request::Void { click_id: key.id().to_string() }),
                    Action::Assert(version) => Ok(Request::Assert(version.record().event().into())),
                    Action::Score(_) => Err(io::Error::other(
                        "diffs.jsonl has a score, and adapters take only voids and asserts",
                    )),
                });
            let (mut input, mut rows) = (Vec::new(), 0);
            for request in clicks.chain(corrections) {
                rows += 1;
                write_line(&mut input, &request?)?;
            }
            write_line(&mut input, &Request::Barrier { epoch: number })?;
            prefix.add(epoch);
            steps.push(Step { input: input.into(), rows, truth: manifest.view.state(&prefix.truth()) });
        }
        if steps.is_empty() {
            return Err(io::Error::other(format!("{}: the scenario has no rows", folder.display())));
        }
        if manifest.crashes.iter().any(|epoch| !(1..steps.len() as u64).contains(epoch)) {
            return Err(io::Error::other(
                "scenario.json: a crash must be in an epoch from 1 to the last but one",
            ));
        }
        let corrections = epochs.values().any(|it| it.applied.is_some()).then_some("corrections");
        let needs = [manifest.view.feature(), corrections, manifest.crashes.first().map(|_| "recovery")];
        Ok(Self {
            needs: needs.into_iter().flatten().collect(),
            checksum: checksum(folder)?,
            manifest,
            steps,
        })
    }
}
