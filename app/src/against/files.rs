//! The entry point for comparing a server with external files, and the types and steps that the comparisons of events
//! and of totals share.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use clicktally_connectors::{
    BadFlag, Client, ClientError, Parsed, ReadError, ReadingFlags, Source, is_diff_file,
};
use clicktally_dataflow::{Query, Warnings};
use serde_json::Value;

/// The number of rows in the diff file for each cause, such as `missing` or `extra`.
pub type Differences = BTreeMap<&'static str, u64>;

/// The reason that external files could not be compared with a server.
#[derive(Debug, thiserror::Error)]
pub enum AgainstError {
    /// The files do not match the command's flags.
    #[error("{0}")]
    Usage(String),
    /// The diff would do harm, such as voiding good events.
    #[error("{0}")]
    Refused(&'static str),
    /// A row could change another advertiser's bill.
    #[error("{file}:{line}: {cause}; nothing was applied")]
    #[expect(missing_docs, reason = "the message shows what they are")]
    Row { file: String, line: u64, cause: String },
    /// A flag that controls how the files are parsed is invalid.
    #[error(transparent)]
    Flag(#[from] BadFlag),
    /// A file cannot be read.
    #[error(transparent)]
    Read(#[from] ReadError),
    /// A request to the server failed.
    #[error(transparent)]
    Client(#[from] ClientError),
    /// A temporary file, the diff or the report cannot be written.
    #[error("a temporary file or the results cannot be written: {0}")]
    Io(#[from] io::Error),
}

/// Receives progress while files of events are read, so that it can be shown to the user.
pub trait ReadingReport {
    /// Receives a chunk of a file's parsed rows, including the rejected ones.
    fn rows(&mut self, file: &Source, parsed: &Parsed) -> io::Result<()>;

    /// Receives a file's warnings once the whole file is read.
    fn warnings(&mut self, file: &Source, warnings: &Warnings);

    /// Receives the numbers of accepted events inside and outside the range, once all files are read.
    fn totals(&mut self, inside: u64, outside: u64) -> io::Result<()>;
}

/// A comparison of one time range on a server with external files, which are taken as the truth.
pub struct Against<'a> {
    /// The client for the server to compare.
    pub client: &'a Client,
    /// The time range and the filter, as HTTP query parameters.
    pub range: &'a [(&'a str, &'a str)],
    /// The bucket length of files of totals, such as `1d`.
    pub step: &'a str,
    /// The same range, filter and buckets, as a parsed query.
    pub query: Query,
    /// The flags that control how the files are parsed.
    pub flags: ReadingFlags,
    /// The advertisers that the files cover, or empty for all. No other advertiser's bill may change.
    pub advertisers: &'a [String],
    /// The server's currency, and after it every other one that it has seen.
    pub currencies: &'a [String],
    /// The callback that receives each warning.
    pub warn: &'a dyn Fn(&str),
}

impl Against<'_> {
    /// Writes the diff file that makes the server agree with `files`, which must be all events or all totals.
    ///
    /// Returns the server's epoch, and the number of diff rows for each cause.
    pub fn compare(
        &self,
        files: &[Source],
        diff: &mut impl Write,
        report: &mut impl ReadingReport,
    ) -> Result<(u64, Differences), AgainstError> {
        let totals = as_totals(self.flags.clone()).parse()?;
        let are_totals =
            files.iter().map(|file| is_diff_file(file, &totals)).collect::<Result<BTreeSet<_>, _>>()?;
        let (mut differences, mut raised) = (Differences::new(), BTreeSet::new());
        let mut write = |cause, mut row: Value, change: i64| {
            raised.extend(row["ad_id"].as_str().filter(|_| change > 0).map(str::to_owned));
            (row["diff"], row["cause"]) = (change.into(), Value::from(cause));
            *differences.entry(cause).or_default() += 1;
            writeln!(diff, "{row}")
        };
        let epoch = match (are_totals.contains(&true), are_totals.contains(&false)) {
            (true, true) => {
                return Err(AgainstError::Usage("--against: give events or totals, not both".into()));
            }
            (true, false) => self.totals(files, &mut write)?,
            (false, _) => self.events(files, &mut write, report)?,
        };
        if !self.advertisers.is_empty() && !raised.is_empty() {
            self.check_owners(raised)?;
        }
        Ok((epoch, differences))
    }

    /// Warns about each of `ads` whose clicks in the range all belong to an advertiser that the files do not cover.
    fn check_owners(&self, ads: BTreeSet<String>) -> Result<(), AgainstError> {
        let range = Vec::from_iter(self.range.iter().copied().filter(|(name, _)| *name != "advertiser_id"));
        let everyone =
            Against { range: &range, query: self.query.clone(), flags: self.flags.clone(), ..*self };
        for (ad, owner) in everyone.owners()?.into_iter().filter(|(ad, _)| ads.contains(ad)) {
            if let Some([_, owner, _]) =
                owner.filter(|[_, it, _]| !it.is_empty() && !self.advertisers.contains(it))
            {
                (self.warn)(&format!(
                    "the files bill ad {ad:?}, whose clicks in the range are all {owner:?}'s; check --advertiser-id"
                ));
            }
        }
        Ok(())
    }

    /// Returns the flags that read what the server sends, which only declare its fields.
    pub(super) fn plain_flags(&self) -> ReadingFlags {
        ReadingFlags {
            dimensions: self.flags.dimensions.clone(),
            keep: self.flags.keep.clone(),
            ..ReadingFlags::default()
        }
    }

    /// Downloads the range from `/v1/export` into a temporary file, with `more` parameters. Returns the epoch too.
    pub(super) fn download(
        &self,
        more: &[(&str, &str)],
    ) -> Result<(u64, tempfile::NamedTempFile), AgainstError> {
        let mut file = tempfile::NamedTempFile::new()?;
        Ok((
            self.client.download(
                "/v1/export",
                &[self.range, more].concat(),
                file.as_file_mut(),
                self.warn,
            )?,
            file,
        ))
    }
}

/// Changes `flags` so that a file of totals parses as a diff file of adjustments, with its `clicks` column as `diff`.
pub(super) fn as_totals(mut flags: ReadingFlags) -> ReadingFlags {
    let own = flags.map.iter_mut().find_map(|it| Some((it.strip_prefix("clicks=")?.to_owned(), it)));
    match own {
        Some((column, map)) => *map = format!("diff={column}"),
        None => flags.map.push("diff=clicks".into()),
    }
    flags
}
