//! Sorts `aggregate`'s inputs into event files, diff files, and the corrections of a server's archive.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clicktally_connectors::Source;
use clicktally_engine::{ArchivedCorrection, ArchivedSettings, read_corrections, verify_file};

use crate::flags::sources;
use crate::outcome::Error;

pub(super) const HORIZON_WARNING: &str = "the archive's server has a horizon, behind which it forgets ids and this \
    recount does not, so late voids and copies may count differently here; `rebuild` gives the server's own numbers";

/// The inputs of `aggregate`, with folders expanded into files.
pub(super) struct Inputs {
    pub(super) files: Vec<Source>,
    pub(super) diffs: Vec<Source>,
    /// The archive's corrections and reverts, each once and in the order that the server applied them.
    pub(super) archived: Vec<ArchivedCorrection>,
    /// The horizon and the catalog of the server of an archive among the inputs.
    pub(super) settings: ArchivedSettings,
    /// Whether an archive's events were named without its corrections.
    pub(super) lacks_corrections: bool,
}

impl Inputs {
    /// Sorts the paths from the command line. An archive's own folder stands for both its events and its corrections.
    pub(super) fn new(files: &[PathBuf], diffs: &[PathBuf]) -> Result<Self, Error> {
        let is_archive =
            |folder: &Path| ["events", "commands"].iter().all(|table| folder.join(table).is_dir());
        let (mut events, mut corrections, mut archives) = (Vec::new(), Vec::new(), Vec::new());
        for path in files {
            if is_archive(path) {
                events.push(path.join("events"));
                corrections.extend(Some(path.join("corrections")).filter(|folder| folder.is_dir()));
            } else {
                events.push(path.clone());
            }
            archives.extend(path.ancestors().take(2).find(|folder| is_archive(folder)));
        }
        for folder in std::collections::BTreeSet::from_iter(&archives) {
            let tables = ["events", "corrections", "commands"].map(|table| folder.join(table));
            let files = sources(&Vec::from_iter(tables.into_iter().filter(|table| table.is_dir())))?;
            let is_parquet = |path: &&Path| path.extension().is_some_and(|it| it == "parquet");
            files.iter().filter_map(Source::path).filter(is_parquet).try_for_each(verify_file)?;
        }
        let (mut archived, mut plain) = (BTreeMap::new(), Vec::new());
        for source in sources(&[&corrections, diffs].concat())? {
            match source.path().map(read_corrections).transpose()?.flatten() {
                // The map drops duplicates, because a compaction briefly leaves the same rows in two files. Its key
                // sorts a revert before a correction of the same epoch.
                Some(all) => archived
                    .extend(all.into_iter().map(|it| ((it.epoch, it.rows.is_some(), it.id.clone()), it))),
                None => plain.push(source),
            }
        }
        let commands = sources(&Vec::from_iter(archives.iter().map(|folder| folder.join("commands"))))?;
        let mut settings = ArchivedSettings::default();
        commands.iter().filter_map(Source::path).try_for_each(|path| settings.read(path))?;
        Ok(Self {
            settings,
            lacks_corrections: archived.is_empty()
                && archives.iter().any(|it| it.join("corrections").is_dir()),
            files: sources(&events)?,
            diffs: plain,
            archived: archived.into_values().collect(),
        })
    }
}
