//! Describes a file: its format and columns, the flags that it probably needs, and how its first rows read with them.

mod guess;
mod sample;

use self::sample::Sample;
use super::error::{Problem, ReadError};
use super::events::{self, Epochs};
use super::field::{FIELDS, joined_parts, normalize_name};
use super::flags::{Reading, ReadingFlags};
use super::layout::{Layout, TYPE_SLOTS};
use super::source::Source;

/// What [`inspect`] found out about a file.
#[derive(Debug)]
pub struct Inspection {
    /// The file's format and compression, in words.
    pub format: String,
    /// The columns, and the dotted paths into them, that the first rows have.
    pub columns: Vec<ColumnReport>,
    /// The given flags, and those that the file probably needs besides.
    pub flags: ReadingFlags,
    /// How the first rows read with these flags, or `None` if they cannot be read yet.
    pub trial: Option<Trial>,
    /// What may make the counts wrong, or could not be decided, each with its remedy.
    pub doubts: Vec<String>,
}

/// One column of an inspected file.
#[derive(Debug)]
pub struct ColumnReport {
    /// The name by which a flag refers to the column.
    pub name: String,
    /// The fields that are read from the column, and the flags that use it. The list is empty if it is ignored.
    pub uses: Vec<&'static str>,
    /// The first few different values.
    pub examples: Vec<String>,
}

/// The outcome of reading the first rows of a file.
#[derive(Debug)]
pub struct Trial {
    /// The number of rows that gave an event.
    pub accepted: u64,
    /// The number of rows that `--where` skipped.
    pub skipped: u64,
    /// The number of rows that were rejected.
    pub rejected: u64,
}

/// Inspects the start of `source`, which is opened several times. The `flags` that are given are kept.
pub fn inspect(source: &Source, flags: ReadingFlags) -> Result<Inspection, ReadError> {
    report(source, flags).map_err(|problem| source.error(problem))
}

fn report(source: &Source, mut flags: ReadingFlags) -> Result<Inspection, Problem> {
    let parse =
        |flags: &ReadingFlags| flags.clone().parse().map_err(|error| Problem::Format(error.to_string()));
    let mut sample = Sample::take(source, &parse(&flags)?)?;
    let mut unwrapped = None;
    while let Some(better) = guess::structure(&sample, &flags) {
        flags = better;
        unwrapped = Some(std::mem::replace(&mut sample, Sample::take(source, &parse(&flags)?)?));
    }
    if flags.rows.is_some() {
        let bare = || Sample::take(source, &parse(&ReadingFlags { rows: None, ..flags.clone() })?);
        let outer = unwrapped.map_or_else(bare, Ok)?.columns.into_iter().filter(|it| !it.name.contains(".0"));
        sample.columns.extend(outer.map(|it| sample::Column { name: format!("^.{}", it.name), ..it }));
    }
    let mut doubts = Vec::new();
    if sample.is_lossy {
        doubts.push(format!("some text {}", parse(&flags)?.undecodable()));
    }
    let is_diff = sample.columns.iter().any(|column| normalize_name(&column.name) == "diff");
    if is_diff {
        doubts.push("it has a diff column, so it is a diff file; apply it with --diff or `correct`".into());
    } else {
        doubts.extend(guess::fields(&sample, &parse(&flags)?, &mut flags));
    }
    let reading = parse(&flags)?;
    let trial = match (!is_diff).then(|| try_reading(source, &reading, &mut doubts)) {
        Some(Err(Problem::MissingColumn { wanted, .. })) => {
            doubts.extend(doubts.is_empty().then_some(wanted));
            None
        }
        Some(Err(problem)) => {
            doubts.extend((!sample.is_lossy).then(|| problem.to_string()));
            None
        }
        Some(Ok(trial)) => Some(trial),
        None => None,
    };
    let layout = Layout::new(&reading, is_diff);
    let columns = sample.columns.iter().map(|column| ColumnReport {
        name: column.name.clone(),
        uses: uses(&column.name, &layout),
        examples: column.distinct().into_iter().take(3).map(String::from).collect(),
    });
    Ok(Inspection { columns: columns.collect(), format: sample.format, flags, trial, doubts })
}

/// Reads the first chunk as events, and adds its warnings and one example of each kind of rejection to `doubts`.
fn try_reading(source: &Source, reading: &Reading, doubts: &mut Vec<String>) -> Result<Trial, Problem> {
    let (context, mut chunks) = events::open(source, reading, false)?;
    let chunk = chunks.next(&context.layout)?;
    let parsed = chunk.map(|chunk| events::parse(&chunk, &context, Epochs::ONE)).unwrap_or_default();
    doubts.extend(parsed.warnings.messages());
    let mut reasons = Vec::new();
    for letter in parsed.rejects.iter() {
        if !reasons.contains(&letter.reason) {
            reasons.push(letter.reason);
            doubts.push(format!("line {} is rejected: {}", letter.line, letter.message));
        }
    }
    let rejected = parsed.rejects.len() as u64;
    Ok(Trial { accepted: parsed.rows - parsed.skipped - rejected, skipped: parsed.skipped, rejected })
}

/// Returns the fields that are read from a column, and the flags that use it.
fn uses(column: &str, layout: &Layout<'_>) -> Vec<&'static str> {
    let Some(slot) = layout.slot(column) else { return Vec::new() };
    let is_part = |of: usize| {
        of == slot || joined_parts(layout.name(of)).iter().any(|it| layout.slot(it) == Some(slot))
    };
    let own = FIELDS.get(slot).map(|it| it.0).filter(|&field| layout.reading.mapped(field).is_none());
    let own = own.filter(|&field| layout.is_diff || (field as usize) < super::field::Field::Diff as usize);
    let others = layout.aliases.iter().chain(&layout.map).filter(|it| is_part(it.1)).map(|it| it.0);
    let mut uses: Vec<_> = own.into_iter().chain(others).map(|field| field.word()).collect();
    uses.extend(
        layout.named.iter().filter(|it| it.slots.iter().any(|&it| is_part(it))).map(|it| it.field.name),
    );
    uses.extend((layout.reads_type_hints && TYPE_SLOTS.contains(&slot)).then_some("type"));
    uses.extend(layout.id.iter().any(|&it| is_part(it)).then_some("--id-from"));
    uses.extend(layout.conditions.iter().any(|&it| is_part(it)).then_some("--where"));
    uses
}
