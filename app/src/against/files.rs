//! The comparison's inputs, result and errors, and the steps that files of events and of totals share.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use clicktally_connectors::{
    BadFlag, Client, ClientError, Parsed, ReadError, ReadingFlags, Source, is_diff_file,
};
use clicktally_dataflow::{Query, Warnings};
use serde_json::Value;

/// How many rows of the diff file there are for each cause.
pub type Differences = BTreeMap<&'static str, u64>;

/// Why outside files could not be compared with a server.
#[derive(Debug, thiserror::Error)]
pub enum AgainstError {
    /// The files do not fit the flags.
    #[error("{0}")]
    Usage(String),
    /// The diff would do harm, such as voiding good events.
    #[error("{0}")]
    Refused(&'static str),
    /// A row would change another advertiser's bill.
    #[error("{file}:{line}: {cause}; nothing was applied")]
    #[expect(missing_docs, reason = "the message shows what they are")]
    Row { file: String, line: u64, cause: String },
    /// A reading flag is wrong.
    #[error(transparent)]
    Flag(#[from] BadFlag),
    /// A file cannot be read.
    #[error(transparent)]
    Read(#[from] ReadError),
    /// The server cannot be asked.
    #[error(transparent)]
    Client(#[from] ClientError),
    /// A temporary file, the diff or the report cannot be written.
    #[error("a temporary file or the results cannot be written: {0}")]
    Io(#[from] io::Error),
}

/// Hears how the reading of files of events goes, in order to tell a person.
pub trait ReadingReport {
    /// Takes some rows of a file, with those that were rejected.
    fn rows(&mut self, file: &Source, parsed: &Parsed) -> io::Result<()>;

    /// Takes the warnings about a file that has been read to its end.
    fn warnings(&mut self, file: &Source, warnings: &Warnings);

    /// Takes the numbers of accepted events inside and outside the range, once all files are read.
    fn totals(&mut self, inside: u64, outside: u64) -> io::Result<()>;
}

/// A server and a range, for which outside files are the truth.
pub struct Against<'a> {
    /// The server.
    pub client: &'a Client,
    /// The range and the filter, as the parameters of a request.
    pub range: &'a [(&'a str, &'a str)],
    /// The length of the buckets of files of totals, such as `1d`.
    pub step: &'a str,
    /// The same range, filter and buckets as a query.
    pub query: Query,
    /// How the files are read.
    pub flags: ReadingFlags,
    /// The advertisers that the files are the truth for, or none for all. No other's bill may change.
    pub advertisers: &'a [String],
    /// Takes each warning.
    pub warn: &'a dyn Fn(&str),
}

impl Against<'_> {
    /// Writes the diff file that makes the server agree with the files, and returns the server's epoch with its sizes.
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

    /// Warns of those `ads` that have only other advertisers' clicks in the range.
    fn check_owners(&self, ads: BTreeSet<String>) -> Result<(), AgainstError> {
        let range = Vec::from_iter(self.range.iter().copied().filter(|(name, _)| *name != "advertiser_id"));
        let everyone =
            Against { range: &range, query: self.query.clone(), flags: self.flags.clone(), ..*self };
        for (ad, owner) in everyone.owners()?.into_iter().filter(|(ad, _)| ads.contains(ad)) {
            if let Some([_, owner]) = owner.filter(|[_, it]| !it.is_empty() && !self.advertisers.contains(it))
            {
                (self.warn)(&format!(
                    "the files bill ad {ad:?}, whose clicks in the range are all {owner:?}'s; check --advertiser-id"
                ));
            }
        }
        Ok(())
    }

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

/// A file of totals reads as one of adjustments, with `clicks` for `diff`.
pub(super) fn as_totals(mut flags: ReadingFlags) -> ReadingFlags {
    let own = flags.map.iter_mut().find_map(|it| Some((it.strip_prefix("clicks=")?.to_owned(), it)));
    match own {
        Some((column, map)) => *map = format!("diff={column}"),
        None => flags.map.push("diff=clicks".into()),
    }
    flags
}
