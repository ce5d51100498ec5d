//! The `inspect` command, which describes a file and suggests the flags that read it.

use std::io::{Read, Write};
use std::path::PathBuf;

use clicktally_connectors::{Inspection, ReadingFlags, Source, Trial, inspect};

use crate::flags::ReadingArgs;
use crate::outcome::{Error, Finished, Outcome};

/// The most that is taken from a stream, which must be kept because it is read several times.
const MAX_STREAM_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
pub(crate) struct Inspect {
    /// The file to look at, or - for stdin; of a folder, the first file is taken
    file: PathBuf,
    #[command(flatten)]
    reading: ReadingArgs,
}

impl Inspect {
    pub(crate) fn run(self) -> Outcome {
        let flags = ReadingFlags::from(self.reading);
        flags.clone().parse()?;
        let mut source = Source::expand(&self.file)?.swap_remove(0);
        if source.size_bytes().is_none() {
            let (mut bytes, path) = (Vec::new(), source.path().unwrap_or("/dev/stdin".as_ref()));
            let read =
                std::fs::File::open(path).and_then(|it| it.take(MAX_STREAM_BYTES).read_to_end(&mut bytes));
            read.map_err(Error::at(path))?;
            source = Source::memory(source.name(), bytes.into(), u64::MAX);
        }
        let Inspection { format, columns, flags, trial, doubts } = inspect(&source, flags)?;
        let mut out = std::io::stdout().lock();
        writeln!(out, "{}: {format}\n", printable(source.name(), usize::MAX))?;
        let header = ["column", "read as", "examples"].map(String::from);
        let rows = columns.iter().map(|column| {
            let examples: Vec<_> = column.examples.iter().map(|it| printable(it, 40)).collect();
            let uses = if column.uses.is_empty() { "-".into() } else { column.uses.join(", ") };
            [printable(&column.name, 60), uses, examples.join(" | ")]
        });
        let rows: Vec<_> = [header].into_iter().chain(rows).collect();
        let [names, uses] =
            [0, 1].map(|index| rows.iter().map(|row| row[index].chars().count()).max().unwrap_or(0));
        for [name, used, examples] in &rows {
            writeln!(out, "{}", format!("{name:names$}  {used:uses$}  {examples}").trim_end())?;
        }
        if !doubts.is_empty() {
            writeln!(out, "\nDoubtful:")?;
            doubts.iter().try_for_each(|doubt| writeln!(out, "- {}", printable(doubt, usize::MAX)))?;
        }
        let words = arguments(&flags);
        match trial {
            Some(Trial { accepted, skipped, rejected }) => {
                let with = if words.is_empty() { "Without flags" } else { "With the flags below" };
                let rows = accepted + skipped + rejected;
                writeln!(
                    out,
                    "\n{with}, of the first {rows} rows {accepted} are accepted, {skipped} skipped and {rejected} rejected."
                )?;
            }
            None => writeln!(out, "\nThe file does not read as events yet. This is the command so far.")?,
        }
        let file = self.file.display().to_string();
        let words = ["clicktally", "aggregate", &file].map(String::from).into_iter().chain(words);
        writeln!(out, "\n  {}", words.map(|word| shell_word(&word)).collect::<Vec<_>>().join(" "))?;
        Ok(Finished::Clean)
    }
}

/// Returns the command-line arguments that give these flags.
fn arguments(flags: &ReadingFlags) -> Vec<String> {
    let list = |values: &[String]| Vec::from_iter((!values.is_empty()).then(|| values.join(",")));
    let one = |value: &Option<String>| Vec::from_iter(value.clone());
    let all = [
        ("--encoding", one(&flags.encoding)),
        (
            "--delimiter",
            one(&flags.delimiter.as_ref().map(|it| it.replace('\u{1}', "\\001").replace('\t', "tab"))),
        ),
        ("--columns", list(&flags.columns)),
        ("--rows", one(&flags.rows)),
        ("--where", flags.conditions.clone()),
        ("--map", list(&flags.map)),
        ("--set", list(&flags.set)),
        ("--translate", list(&flags.translate)),
        ("--dimension", flags.dimensions.clone()),
        ("--keep", flags.keep.clone()),
        ("--missing", flags.missing.clone()),
        ("--integer", list(&flags.integer)),
        ("--ts-format", one(&flags.ts_format)),
        ("--input-tz", one(&flags.input_tz)),
        ("--price-unit", one(&flags.price_unit)),
        ("--id-from", list(&flags.id_from)),
        ("--source-id", one(&flags.source_id)),
        ("--max-future", one(&flags.max_future.map(|span| format!("{}s", span.as_secs())))),
    ];
    all.into_iter()
        .flat_map(|(flag, values)| values.into_iter().flat_map(move |value| [flag.into(), value]))
        .collect()
}

/// Quotes a word for a POSIX shell, since it may hold a column's name from the file.
fn shell_word(word: &str) -> String {
    let is_plain = !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_=,./:+%@".contains(c));
    if is_plain { word.into() } else { format!("'{}'", printable(word, usize::MAX).replace('\'', r"'\''")) }
}

/// Returns up to `most` characters of a text from the file, without any that would control a terminal.
fn printable(text: &str, most: usize) -> String {
    let shown = text.chars().take(most).map(|c| if c.is_control() { ' ' } else { c });
    shown.chain(text.chars().nth(most).map(|_| '…')).collect()
}
