//! The `catalog` command: reads a catalog with the reading flags and gives it to a server, or prints the server's.

use std::io::{self, Write};
use std::path::PathBuf;

use clicktally_connectors::{Format, ReadingFlags, read_catalog, write_catalog};

use crate::flags::{ReadingArgs, one_source};
use crate::outcome::{Finished, Outcome};
use crate::send::{ServerArgs, declare_as, warn, with_progress, zone_of};
use crate::summary::count;

#[derive(clap::Args)]
pub(crate) struct Catalog {
    /// The table of ads that replaces the server's catalog, in any format, or - for stdin
    #[arg(value_name = "FILE", required_unless_present = "list")]
    file: Option<PathBuf>,
    #[command(flatten)]
    server: ServerArgs,
    /// Replace the rows of only the ads that the file names
    #[arg(long)]
    patch: bool,
    /// Report what would change, without changing anything
    #[arg(long)]
    dry_run: bool,
    /// The zone of the file's dates and local times; `billing` is the server's billing zone [default: UTC]
    #[arg(long, value_name = "ZONE", conflicts_with = "input_tz", allow_hyphen_values = true)]
    tz: Option<String>,
    /// Print the server's catalog as CSV instead
    #[arg(long, conflicts_with_all = ["file", "patch", "dry_run", "tz"])]
    list: bool,
    #[command(flatten)]
    reading: ReadingArgs,
}

impl Catalog {
    pub(crate) fn run(self) -> Outcome {
        let client = self.server.client()?.unhurried();
        let Some(path) = self.file else {
            let mut file = tempfile::tempfile()?;
            client.download("/v1/catalog", &[("format", "csv")], &mut file, warn)?;
            io::Seek::rewind(&mut file).and_then(|()| io::copy(&mut file, &mut io::stdout()))?;
            return Ok(Finished::Clean);
        };
        let (source, mut flags) = (one_source(&path)?, ReadingFlags::from(self.reading));
        declare_as(&client, &mut flags)?;
        flags.input_tz = zone_of(&client, self.tz)?.or(flags.input_tz);
        let reading = flags.parse()?;
        let mut file = read_catalog(&source, &reading, 1 << 31)?;
        if !file.zoneless_dates.is_empty()
            && zone_of(&client, Some("billing".into()))?.as_deref() != Some("UTC")
        {
            file.warnings.extend(file.zoneless_dates.iter());
        }
        if file.skipped > 0 {
            warn(&format!("--where skipped {}", count(file.skipped, "row")));
        }
        // The rows are compressed, so that a catalog of millions of ads stays within the limit on a body.
        let mut body = zstd::Encoder::new(Vec::new(), 1)?;
        write_catalog(&mut body, Format::RawCsv, reading.declarations(), file.catalog.rows())?;
        let (body, query) = (body.finish()?, [("dry_run", if self.dry_run { "true" } else { "false" })]);
        let mut answer =
            with_progress(&client, || client.upload("/v1/catalog", !self.patch, &query, &body, warn))?;
        if let Some(said) = answer["warnings"].as_array_mut() {
            let own = file.warnings.messages().into_iter().map(serde_json::Value::from);
            said.extend(Vec::from_iter(own.filter(|warning| !said.contains(warning))));
        }
        writeln!(io::stdout(), "{answer:#}")?;
        answer["warnings"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|warning| warning.as_str())
            .for_each(warn);
        Ok(Finished::Clean)
    }
}
