//! Writes a scenario as files and reads it back, so that other systems can run it and `score` can check them. Every row
//! carries its epoch.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use clicktally_connectors::{
    Epochs, Format, ReadError, Reading, ReadingFlags, Source, format_correction, format_event, read_catalog,
    read_diff, read_events, write_catalog,
};
use clicktally_dataflow::{ExtraRules, Minute, Networks, Records, Rules, Score};
use serde_json::{Value, json};

use super::script::{DIMENSIONS, Epoch, Script};

const FILES: [&str; 3] = ["events.jsonl", "diffs.jsonl", "commands.jsonl"];

/// A line of `commands.jsonl`: the parts of an epoch that event files and diff files cannot express.
#[derive(serde::Serialize, serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Command {
    epoch: u64,
    /// The clock's current minute, against which an event's lateness is measured.
    clock_minute: Option<Minute>,
    /// The epoch of the correction to revert.
    #[serde(skip_serializing_if = "Option::is_none")]
    revert: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rules: Option<Revision>,
    #[serde(skip_serializing_if = "Option::is_none")]
    extra_rules: Option<ExtraRevision>,
    /// Whether the catalog is replaced by the one in `catalog-EPOCH.jsonl`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    catalog: bool,
}

/// A change of the validity rules, in force from `from_minute`.
#[derive(serde::Serialize, serde::Deserialize)]
struct Revision {
    from_minute: Minute,
    blocked: bool,
    bot: bool,
    score: Option<f64>,
    ip_rate: Option<u32>,
    subnet_rate: Option<u32>,
    repeat_ms: Option<u16>,
}

/// A change of the extra validity rules, in force from `from_minute`.
#[derive(serde::Serialize, serde::Deserialize)]
struct ExtraRevision {
    from_minute: Minute,
    prefetch: bool,
    /// The first and the last address of each range. IPv4 is written as `::ffff:a.b.c.d`.
    data_centers: Vec<[Ipv6Addr; 2]>,
    impressions: bool,
}

impl ExtraRevision {
    fn new((from_minute, rules): &(Minute, ExtraRules)) -> Self {
        let ranges =
            rules.data_centers.ranges().iter().map(|&(first, last)| [first, last].map(Ipv6Addr::from_bits));
        Self {
            from_minute: *from_minute,
            prefetch: rules.prefetch,
            data_centers: ranges.collect(),
            impressions: rules.impressions,
        }
    }

    fn rules(self) -> (Minute, ExtraRules) {
        let networks =
            Networks::new(self.data_centers.iter().map(|[first, last]| (first.to_bits(), last.to_bits())));
        (self.from_minute, ExtraRules::new(self.prefetch, networks, self.impressions))
    }
}

/// Returns how a scenario's files are read.
fn reading(epoch_from: Option<&str>) -> io::Result<Reading> {
    let (epoch_from, dimensions) = (epoch_from.map(String::from), DIMENSIONS.map(String::from).into());
    ReadingFlags { epoch_from, dimensions, ..ReadingFlags::default() }.parse().map_err(io::Error::other)
}

fn catalog_path(folder: &Path, epoch: u64) -> std::path::PathBuf {
    folder.join(format!("catalog-{epoch}.jsonl"))
}

impl Script {
    pub(crate) fn write(&self, folder: &Path) -> io::Result<()> {
        let [mut events, mut diffs, mut commands] = FILES.map(|_| String::new());
        fs::create_dir_all(folder)?;
        for (number, epoch) in (1u64..).zip(&self.epochs) {
            let line = |mut row: Value| {
                row["epoch"] = number.into();
                format!("{row}\n")
            };
            events.extend(
                epoch.events.iter().flat_map(Records::iter).map(|record| line(format_event(&record.full()))),
            );
            diffs.extend(
                epoch.applied.iter().flat_map(|(_, correction)| format_correction(correction)).map(line),
            );
            let is_reverted =
                |it: &Epoch| it.applied.as_ref().is_some_and(|(id, _)| Some(id) == epoch.reverted.as_ref());
            let revert =
                self.epochs[..number as usize].iter().position(is_reverted).map(|index| index as u64 + 1);
            let rules = epoch.rules.map(
                |(from_minute, Rules { blocked, bot, score, ip_rate, subnet_rate, repeat_ms })| Revision {
                    from_minute,
                    blocked,
                    bot,
                    score: score.map(Score::value),
                    ip_rate,
                    subnet_rate,
                    repeat_ms,
                },
            );
            if let Some(catalog) = &epoch.catalog {
                let file = fs::File::create(catalog_path(folder, number))?;
                write_catalog(file, Format::JsonLines, reading(None)?.declarations(), catalog.rows())?;
            }
            let catalog = epoch.catalog.is_some();
            commands += &line(json!(Command {
                epoch: number,
                clock_minute: Some(epoch.now),
                revert,
                rules,
                extra_rules: epoch.extra_rules.as_ref().map(ExtraRevision::new),
                catalog
            }));
        }

        FILES
            .iter()
            .zip([events, diffs, commands])
            .try_for_each(|(name, text)| fs::write(folder.join(name), text))
    }
}

/// Reads a scenario's folder and returns its epochs by number. Only `events.jsonl` is required.
pub(crate) fn read(folder: &Path) -> io::Result<BTreeMap<u64, Epoch>> {
    let (plain, reading) = (reading(None)?, reading(Some("epoch"))?);
    let ([events, diffs, commands], mut epochs, mut rejected) =
        (FILES.map(|name| folder.join(name)), BTreeMap::<u64, Epoch>::new(), None);
    let read = read_events::<ReadError>(&Source::file(&events), &reading, Epochs::ONE, 0, |parsed| {
        rejected = rejected.take().or(parsed.rejects.into_iter().next());
        parsed
            .events
            .into_iter()
            .for_each(|(epoch, records)| epochs.entry(epoch).or_default().events.push(records));
        Ok(())
    });
    read.map_err(io::Error::other)?;
    if let Some(row) = rejected {
        return Err(io::Error::other(format!("{}:{}: {}", events.display(), row.line, row.message)));
    }
    if diffs.exists() {
        for (epoch, correction) in
            read_diff(&Source::file(&diffs), &reading).map_err(io::Error::other)?.corrections
        {
            epochs.entry(epoch).or_default().applied = Some((epoch.to_string(), Arc::new(correction)));
        }
    }
    let text = if commands.exists() { fs::read_to_string(&commands)? } else { String::new() };
    for command in serde_json::Deserializer::from_str(&text).into_iter() {
        let Command { epoch, revert, rules, extra_rules, catalog, .. } =
            command.map_err(|error| io::Error::other(format!("{}: {error}", commands.display())))?;
        let read = || read_catalog(&Source::file(&catalog_path(folder, epoch)), &plain, usize::MAX);
        let catalog = catalog.then(read).transpose().map_err(io::Error::other)?;
        let epoch = epochs.entry(epoch).or_default();
        epoch.catalog = catalog.map(|file| file.catalog);
        epoch.extra_rules = extra_rules.map(ExtraRevision::rules);
        epoch.reverted = revert.map(|it| it.to_string());
        epoch.rules =
            rules.map(|Revision { from_minute, blocked, bot, score, ip_rate, subnet_rate, repeat_ms }| {
                (
                    from_minute,
                    Rules {
                        blocked,
                        bot,
                        score: score.and_then(Score::new),
                        ip_rate,
                        subnet_rate,
                        repeat_ms,
                    },
                )
            });
    }
    Ok(epochs)
}
