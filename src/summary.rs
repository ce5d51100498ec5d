//! Accounts for every input row that a command reads: writes the rejects file, and prints the summary on stderr.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use clicktally_connectors::{Cell, Column, Format, Parsed, Sheet, Source};
use clicktally_dataflow::{Rejection, WarningKind, Warnings};

use crate::outcome::{Error, Finished, say};

/// How many rejected rows are shown for each reason.
const SHOWN_REJECTS: u64 = 5;
/// How many of the warnings given to `Summary::warn` are shown.
const SHOWN_WARNINGS: usize = 20;

/// An extra output file, such as `--rejects` or `--stats`: CSV if its name ends in `.csv`, otherwise JSON lines.
pub(crate) struct SideFile {
    path: PathBuf,
    sheet: Sheet<File>,
}

impl SideFile {
    /// Creates the file, but refuses to overwrite one of the inputs.
    pub(crate) fn create(path: &Path, columns: &[Column], inputs: &[Source]) -> Result<Self, Error> {
        if let Ok(existing) = path.canonicalize()
            && inputs
                .iter()
                .any(|input| Path::new(input.name()).canonicalize().is_ok_and(|input| input == existing))
        {
            return Err(Error::Usage(format!("{} is an input; write to another file", path.display())));
        }
        let format = if path.extension().is_some_and(|it| it.eq_ignore_ascii_case("csv")) {
            Format::Csv
        } else {
            Format::JsonLines
        };
        let sheet = File::create(path).and_then(|file| Sheet::new(file, format, columns.to_vec()));
        Ok(Self { sheet: sheet.map_err(Error::at(path))?, path: path.to_owned() })
    }

    pub(crate) fn row<'a>(&mut self, cells: impl IntoIterator<Item = Cell<'a>>) -> Result<(), Error> {
        self.sheet.row(cells).map_err(Error::at(&self.path))
    }

    pub(crate) fn finish(self) -> Result<(), Error> {
        self.sheet.finish().map_err(Error::at(&self.path))
    }
}

/// The row counts, sample rejects and warnings that a command collects while it reads, to print at the end.
#[derive(Default)]
pub(crate) struct Summary {
    pub(crate) read: u64,
    skipped: u64,
    rejected: BTreeMap<Rejection, u64>,
    examples: Vec<String>,
    warnings: Vec<String>,
    /// The warnings about the files' content, merged over all files.
    doubts: Warnings,
    /// For each kind of warning and column, the first file that has the warning and how many files do.
    files: BTreeMap<(WarningKind, String), (String, u64)>,
    /// How many conflicts the counted events have.
    pub(crate) conflicts: u64,
    rejects: Option<SideFile>,
}

impl Summary {
    pub(crate) fn new(rejects: Option<&Path>, inputs: &[Source]) -> Result<Self, Error> {
        use Column::{Number, Text};
        let columns = [Text("file"), Number("line"), Text("reason"), Text("message"), Text("row")];
        Ok(Self {
            rejects: rejects.map(|path| SideFile::create(path, &columns, inputs)).transpose()?,
            ..Self::default()
        })
    }

    pub(crate) fn add(&mut self, source: &Source, parsed: &Parsed) -> Result<(), Error> {
        self.read += parsed.rows;
        self.skipped += parsed.skipped;
        for reject in &parsed.rejects {
            let (file, reason) = (source.name(), reject.reason.word());
            let count = self.rejected.entry(reject.reason).or_default();
            *count += 1;
            if *count <= SHOWN_REJECTS {
                self.examples.push(format!("{file}:{}: {reason}: {}", reject.line, reject.message));
            }
            if let Some(rejects) = &mut self.rejects {
                let [file, reason, message, row] =
                    [file, reason, &reject.message, &reject.row].map(|it| Cell::Text(it.as_bytes()));
                rejects.row([file, Cell::Number(reject.line.cast_signed()), reason, message, row])?;
            }
        }
        Ok(())
    }

    /// Adds a file's warnings. A warning that several files share is printed once, under the first file's name.
    pub(crate) fn add_warnings(&mut self, file: &str, warnings: &Warnings) {
        for warning in warnings.iter() {
            self.files.entry((warning.kind, warning.column.clone())).or_insert((file.to_owned(), 0)).1 += 1;
        }
        self.doubts.extend(warnings.iter());
    }

    pub(crate) fn has_warning(&self, kind: WarningKind) -> bool {
        self.doubts.iter().any(|warning| warning.kind == kind)
    }

    pub(crate) fn warn(&mut self, warning: String) {
        self.warnings.push(warning);
    }

    /// Returns how many rows were neither skipped nor rejected.
    pub(crate) fn accepted(&self) -> u64 {
        self.read - self.skipped - self.rejected.values().sum::<u64>()
    }

    /// Prints the summary. `accepted` says what became of the rows that were not skipped or rejected.
    pub(crate) fn finish(self, accepted: &str) -> Result<Finished, Error> {
        let rejected: u64 = self.rejected.values().sum();
        self.examples.iter().for_each(say);
        if rejected > self.examples.len() as u64 {
            let cure = if self.rejects.is_some() {
                "the --rejects file has them all"
            } else {
                "--rejects FILE keeps them all"
            };
            say(format_args!("and {} more; {cure}", rejected - self.examples.len() as u64));
        }
        for warning in self.doubts.iter() {
            let (file, files) = &self.files[&(warning.kind, warning.column.clone())];
            let others =
                if *files > 1 { format!(" and {}", count(files - 1, "other file")) } else { String::new() };
            say(format_args!("warning: {file}{others}: {warning}"));
        }
        self.warnings.iter().take(SHOWN_WARNINGS).for_each(|warning| say(format_args!("warning: {warning}")));
        if self.warnings.len() > SHOWN_WARNINGS {
            say(format_args!("and {} more warnings", self.warnings.len() - SHOWN_WARNINGS));
        }
        let reasons: Vec<_> =
            self.rejected.iter().map(|(reason, count)| format!("{} {count}", reason.word())).collect();
        let reasons = if reasons.is_empty() { String::new() } else { format!(" ({})", reasons.join(", ")) };
        let conflicts =
            if self.conflicts > 0 { format!("; conflicts {}", self.conflicts) } else { String::new() };
        say(format_args!(
            "read {} = {accepted} + skipped {} + rejected {rejected}{reasons}{conflicts}",
            self.read, self.skipped
        ));
        if [Rejection::BadTimestamp, Rejection::FutureTimestamp]
            .iter()
            .any(|reason| self.rejected.contains_key(reason))
        {
            say(
                "If the times are spelled another way, give their format with --ts-format (such as '%d/%m/%Y %H:%M' \
                 or %Y%m%d%H%M%S%3f) and their zone with --input-tz.",
            );
        }
        self.rejects.map(SideFile::finish).transpose()?;
        Ok(if rejected == 0 { Finished::Clean } else { Finished::WithFindings })
    }
}

/// Formats a number with its noun, as in `1 line` or `2 lines`.
pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
