//! The `bridge` command: joins files of auction wins, win notices and beacons, and prints the funnel from auctions won
//! to billable impressions, with the reasons for the difference at each step.

use std::io;
use std::path::PathBuf;

use clicktally_app::{self as audit, Unmatched};
use clicktally_connectors::{Cell, Column, Epochs, Format, ReadingFlags, Sheet, read_events};
use clicktally_dataflow::{ALL_TIME, Filter, Kind, Rejection, Schedule};

use crate::config::Config;
use crate::flags::{ReadingArgs, sources};
use crate::fraud::Fraud;
use crate::outcome::{Error, Outcome};
use crate::summary::{SideFile, Summary};

#[derive(clap::Args)]
#[command(after_help = crate::outcome::EXIT_CODES)]
pub(crate) struct Bridge {
    /// The auctions that the bidder won. Every file's rows need exchange, auction_id, imp_id, ad_id and ts
    #[arg(long, value_name = "FILE", num_args = 1.., required = true)]
    wins: Vec<PathBuf>,
    /// The exchanges' win notices
    #[arg(long, value_name = "FILE", num_args = 1..)]
    notices: Vec<PathBuf>,
    /// The beacons that were received, copies included
    #[arg(long, value_name = "FILE", num_args = 1.., required = true)]
    beacons: Vec<PathBuf>,
    /// Write each auction that one side has and another lacks here: JSON lines, or CSV if the name ends in .csv
    #[arg(long, value_name = "FILE")]
    unmatched: Option<PathBuf>,
    /// Write the rejected rows here: JSON lines, or CSV if the name ends in .csv
    #[arg(long, value_name = "FILE")]
    rejects: Option<PathBuf>,
    /// Check beacons against the rules `bot` and `score`; a [fraud] table in the config file also turns them on
    #[arg(long)]
    fraud: bool,
    /// A TOML file of settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    reading: ReadingArgs,
}

impl Bridge {
    pub(crate) fn run(self) -> Outcome {
        let Fraud { rules, extra, from, agents } =
            Fraud::new(self.fraud, Config::load(self.config.as_deref())?.fraud.as_ref())?;
        let (flags, mut schedule) = (ReadingFlags { agents, ..self.reading.into() }, Schedule::default());
        schedule.set(from.unwrap_or(0), rules);
        schedule.set_extra(from.unwrap_or(0), extra);
        let sides = [
            (Kind::Win, sources(&self.wins)?),
            (Kind::WinNotice, sources(&self.notices)?),
            (Kind::Impression, sources(&self.beacons)?),
        ];
        let inputs: Vec<_> = sides.iter().flat_map(|(_, files)| files.clone()).collect();
        let columns = ["what", "exchange", "auction_id", "imp_id", "ad_id"].map(Column::Text);
        let mut unmatched = self
            .unmatched
            .map(|path| SideFile::create(&path, &[&columns[..], &[Column::Time("time")]].concat(), &inputs))
            .transpose()?;
        let (mut summary, temporary) =
            (Summary::new(self.rejects.as_deref(), &inputs)?, std::env::temp_dir());
        let mut bridge = audit::Bridge::new(Kind::Impression, Vec::new(), &schedule, &temporary, MAX_BYTES)
            .map_err(Error::at(&temporary))?;

        for (kind, files) in &sides {
            // The flag that names a file sets the type of its rows, and overrides any `--set type=`.
            let set = flags
                .set
                .iter()
                .filter(|it| !it.starts_with("type="))
                .cloned()
                .chain([format!("type={kind}")])
                .collect();
            let reading = ReadingFlags { set, ..flags.clone() }.parse()?;
            for file in files {
                let warnings = read_events::<Error>(file, &reading, Epochs::ONE, 2, |mut parsed| {
                    let nameless = parsed.rejects.extract_if(.., |it| {
                        it.reason == Rejection::MissingField && it.message.starts_with("no id")
                    });
                    nameless.for_each(|_| bridge.add_nameless(*kind));
                    let mut records = parsed.events.iter().flat_map(|(_, records)| records.iter());
                    records.try_for_each(|record| bridge.add(record)).map_err(Error::at(&temporary))?;
                    summary.add(file, &parsed)
                })?;
                summary.add_warnings(file.name(), &warnings);
            }
        }
        let funnel = bridge.finish(&ALL_TIME, &Filter::default(), |Unmatched { what, event }| {
            let texts =
                [what].into_iter().chain(event.auction.unwrap_or_default()).chain([event.dimensions[0]]);
            let cells = texts
                .map(|text| Cell::Text(text.as_bytes()))
                .chain([Cell::Time(clicktally_dataflow::minute_of(event.ts_ms))]);
            unmatched
                .as_mut()
                .map_or(Ok(()), |file| file.row(cells))
                .map_err(|error| io::Error::other(error.to_string()))
        });
        let funnel = funnel.map_err(Error::at(&temporary))?;
        unmatched.map(SideFile::finish).transpose()?;

        let mut sheet = Sheet::new(
            io::stdout(),
            Format::RawCsv,
            vec![
                Column::Text("step"),
                Column::Number("count"),
                Column::Text("ratio"),
                Column::Text("differences"),
            ],
        )?;
        for stage in funnel {
            let differences: Vec<_> =
                stage.differences.iter().map(|(reason, by)| format!("{reason} {by:+}")).collect();
            let (ratio, differences) =
                (stage.ratio.map(|it| format!("{it:.6}")).unwrap_or_default(), differences.join("; "));
            sheet.row([
                Cell::Text(stage.step.as_bytes()),
                Cell::Number(stage.count),
                Cell::Text(ratio.as_bytes()),
                Cell::Text(differences.as_bytes()),
            ])?;
        }
        sheet.finish()?;
        let bridged = summary.accepted();
        summary.finish(&format!("bridged {bridged}"))
    }
}

/// The memory limit for the join. What does not fit spills to the temporary folder.
pub(crate) const MAX_BYTES: usize = 256 << 20;
