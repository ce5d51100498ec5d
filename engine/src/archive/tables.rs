//! The schemas of the archive's `events`, `commands` and `corrections` tables, and the code that converts their rows.
//! The schemas are a stored format that users also query directly, so they must stay compatible.

use std::collections::BTreeSet;

use clicktally_dataflow::{
    Action, Adjustment, Block, Correction, Event, FullEvent, Id, Ip, Key, Kind, OwnedRecord, Pairs, Score,
    Target, minute_of,
};
use parquet::errors::Result;

use super::columns::Type::{Bytes, Flag, Fraction, Further, Money, Number, Text, Time, Word};
use super::columns::{RowReader, Schema, TableWriter};
use crate::format::{Arrival, Entry, Item};

/// The schema of the `events` table, which has a row for each accepted record.
pub(super) const EVENTS: &Schema = &[
    ("epoch", Number),
    ("arrived", Time),
    ("source", Word),
    ("type", Word),
    ("click_id", Text),
    ("event_id", Text),
    ("id_parts", Text),
    ("ts", Time),
    ("ad_id", Text),
    ("campaign_id", Word),
    ("advertiser_id", Word),
    ("publisher_id", Word),
    ("country", Word),
    ("device", Word),
    ("price", Money),
    ("pricing", Word),
    ("user_id", Text),
    ("ip", Text),
    ("bot", Flag),
    ("fraud_score", Fraction),
    ("exchange", Word),
    ("auction_id", Text),
    ("imp_id", Text),
    ("late", Flag),
    ("", Further),
];

/// The further column that lists, with commas between them, which of a row's further columns are kept fields. The others
/// are extra dimensions.
const KEPT: &str = "kept";

/// The schema of the `commands` table, which has a row for each epoch. Replay decodes `entry`, and the columns after it
/// are a summary for people.
pub(super) const COMMANDS: &Schema = &[
    ("epoch", Number),
    ("entry", Bytes),
    ("arrived", Time),
    ("accepted", Number),
    ("rejected", Number),
    ("command", Word),
];

/// Returns the schema of the `corrections` table, which has a row for each row of a correction and for each revert.
/// `aggregate` reads this table as a diff file.
pub(super) fn corrections() -> Vec<(&'static str, super::columns::Type)> {
    let head = [
        ("epoch", Number),
        ("arrived", Time),
        ("correction", Word),
        ("action", Word),
        ("diff", Number),
        ("cost", Money),
    ];
    let block = [("block_ip", Text), ("block_user", Text), ("block_from", Time), ("block_to", Time)];
    [&head, &block[..], &EVENTS[3..]].concat()
}

/// A row of the `commands` table: a log entry without its events, and the number of events that each batch had.
pub(super) struct Command {
    pub(super) entry: Entry,
    pub(super) accepted: Vec<u64>,
}

impl Command {
    pub(super) fn decode(bytes: &[u8]) -> std::io::Result<Self> {
        Entry::decode_command(bytes).map(|(entry, accepted)| Self { entry, accepted })
    }

    pub(super) fn write(&self, out: &mut TableWriter) -> Result<()> {
        let (mut rejected, mut words) = (0, Vec::new());
        for item in &self.entry.items {
            match item {
                Item::Batch(batch) => rejected += batch.rejected.values().sum::<u64>(),
                Item::Correct { id, .. } => words.push(format!("correct {id}")),
                Item::Revert { id } => words.push(format!("revert {id}")),
                Item::File(mark) => words.push(format!("file {}", mark.name)),
                Item::Rules { from, rules } => {
                    words.push(format!("rules from {}: {rules}", clicktally_dataflow::minute_start(*from)))
                }
                Item::ExtraRules { from, rules } => words
                    .push(format!("extra rules from {}: {rules}", clicktally_dataflow::minute_start(*from))),
                Item::Offsets { source, offsets } if offsets.gaps > 0 => {
                    words.push(format!("gap in {source}"))
                }
                Item::Budget { campaign_id, .. } => words.push(format!("budget {campaign_id}")),
                Item::Close { day, .. } => words.push(format!("close {}", day.date)),
                Item::Offsets { .. }
                | Item::Incarnation(_)
                | Item::Refused { .. }
                | Item::Warnings { .. }
                | Item::Watched { .. }
                | Item::Erased { .. } => {}
                Item::Catalog(patch) => words.push(format!("catalog: {} ads", patch.len())),
                Item::Invoice(invoice, _) => words.push(format!("invoice {}", invoice.advertiser_id)),
                Item::Erase(_) => words.push("erase".into()),
                Item::BudgetCurrency { currency, .. } => words.push(format!("in {currency}")),
                Item::By(name) => words.push(format!("by {name}")),
                Item::Horizon(minute) => {
                    words.push(format!("horizon {}", clicktally_dataflow::minute_start(*minute)))
                }
            }
        }
        let bytes = self.entry.encode_command(&self.accepted);
        out.number(Some(self.entry.epoch as i64)).bytes(&bytes).number(Some(self.entry.arrival_ms));
        out.number(Some(self.accepted.iter().sum::<u64>() as i64)).number(Some(rejected as i64));
        out.text(&words.join("; ")).end_row()
    }
}

/// Returns the further columns that rows with these extra dimensions and kept fields need.
fn further_columns<'a>(rows: impl Iterator<Item = [Pairs<'a>; 2]>) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for [extras, kept] in rows.filter(|pairs| *pairs != [Pairs::default(); 2]) {
        for name in
            extras.iter().chain(kept.iter()).map(|(name, _)| name).chain((!kept.is_empty()).then_some(KEPT))
        {
            if !names.contains(name) {
                names.insert(name.to_owned());
            }
        }
    }
    names
}

/// Returns a file of the `events` table with these rows.
pub(super) fn events_file<'a>(rows: impl Iterator<Item = Arrival<'a>> + Clone) -> Result<Vec<u8>> {
    let further = further_columns(rows.clone().map(|it| [it.record.extras(), it.record.kept()]));
    let mut table = TableWriter::new(EVENTS, further)?;
    for Arrival { record, epoch, arrival_ms, source } in rows {
        write_event(table.number(Some(epoch as i64)).number(Some(arrival_ms)).text(source), &record.full())?;
    }
    table.finish()
}

/// Returns a file of the `corrections` table with the corrections and reverts of these entries, unless they have none.
pub(super) fn corrections_file(entries: &[Entry]) -> Result<Option<Vec<u8>>> {
    let mut all = Vec::new();
    for (entry, item) in entries.iter().flat_map(|entry| entry.items.iter().map(move |item| (entry, item))) {
        match item {
            Item::Correct { id, correction } => all.push((entry, id, Some(&**correction))),
            Item::Revert { id } => all.push((entry, id, None)),
            _ => {}
        }
    }
    let rows = || all.iter().filter_map(|(.., rows)| *rows);
    let asserts = rows().flat_map(|it| &it.actions).filter_map(|(_, action)| match action {
        Action::Assert(version) => Some([version.record().extras(), version.record().kept()]),
        _ => None,
    });
    let adjustments = rows().flat_map(|it| &it.adjustments).map(|it| [it.extras(), Pairs::default()]);
    let mut table = TableWriter::new(&corrections(), further_columns(asserts.chain(adjustments)))?;
    all.iter().try_for_each(|(entry, id, rows)| write_correction(&mut table, entry, id, *rows))?;
    (!all.is_empty()).then(|| table.finish()).transpose()
}

/// Returns a file of the `commands` table with these rows.
pub(super) fn commands_file(commands: impl IntoIterator<Item = Command>) -> Result<Vec<u8>> {
    let mut table = TableWriter::new(COMMANDS, BTreeSet::new())?;
    commands.into_iter().try_for_each(|command| command.write(&mut table))?;
    table.finish()
}

/// Writes the further cells of a row, and ends the row.
#[inline]
fn write_further(out: &mut TableWriter, extras: Pairs<'_>, kept: Pairs<'_>) -> Result<()> {
    if !extras.is_empty() || !kept.is_empty() {
        let (mut dimensions, mut fields) = (extras.iter().peekable(), kept.iter().peekable());
        for name in std::sync::Arc::clone(&out.further).iter() {
            match dimensions.next_if(|it| it.0 == name).or_else(|| fields.next_if(|it| it.0 == name)) {
                None if name == KEPT => {
                    out.text(&Vec::from_iter(kept.iter().map(|(name, _)| name)).join(","))
                }
                pair => out.text(pair.map_or("", |(_, value)| value)),
            };
        }
    }
    out.end_row()
}

/// Reads the cells that [`write_further`] wrote, and packs the extra dimensions and the kept fields into `buffers`.
fn read_further<'b>(row: &mut RowReader<'_>, [extras, kept]: &'b mut [Vec<u8>; 2]) -> Option<[Pairs<'b>; 2]> {
    let cells = row.further()?;
    let names = cells.iter().find(|(name, _)| *name == KEPT).map_or("", |(_, names)| names);
    let of_kind = |is_kept: bool| {
        cells
            .iter()
            .copied()
            .filter(move |(name, _)| *name != KEPT && names.split(',').any(|it| it == *name) == is_kept)
    };
    Some([Pairs::pack(of_kind(false), extras)?, Pairs::pack(of_kind(true), kept)?])
}

/// Writes an event as the cells of [`EVENTS`] from `type` onwards, and ends the row.
#[inline]
fn write_event(out: &mut TableWriter, event: &FullEvent<'_>) -> Result<()> {
    write_id(out, event.kind, event.id, event.click_id).number(Some(event.ts_ms));
    event.dimensions.iter().for_each(|value| _ = out.text(value));
    out.money(event.price_micros.map(|micros| i128::from(micros) * 1000));
    out.text(event.pricing.map_or("", |pricing| pricing.word())).text(event.user_id).show(event.ip);
    out.number(Some(event.bot.into())).number(event.fraud_score.map(bits));
    event.auction.unwrap_or_default().iter().for_each(|part| _ = out.text(part));
    write_further(out.number(Some(event.late.into())), event.extras, event.kept)
}

/// Writes the cells `type`, `click_id`, `event_id` and `id_parts`. The id goes in the column that an input file would
/// have it in, so that `aggregate` can read the archive's files unchanged.
#[inline]
fn write_id<'a>(
    out: &'a mut TableWriter,
    kind: Kind,
    id: Id<'_>,
    click: Option<Id<'_>>,
) -> &'a mut TableWriter {
    out.text(kind.word());
    match (kind, id) {
        (_, Id::Tuple(parts)) => out.show(click).text("").text(parts),
        (Kind::Click, id) => out.show(Some(id)).text("").text(""),
        (_, id) => out.show(click).show(Some(id)).text(""),
    }
}

/// Returns `text` unless it is empty, which is how a null cell reads.
fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

/// Reads the cells that [`write_id`] wrote: the type, the id, and the id of the click that a conversion refers to.
#[inline]
fn read_id<'a>(row: &mut RowReader<'a>) -> Option<(Kind, Id<'a>, Option<Id<'a>>)> {
    let (kind, click, event_id, parts) = (row.text()?.parse().ok()?, row.text()?, row.text()?, row.text()?);
    let id = given(parts).map(Id::Tuple).or(given(event_id).or(given(click)).map(Id::new))?;
    Some((kind, id, given(click).filter(|_| kind != Kind::Click).map(Id::new)))
}

/// Reads the cells that [`write_event`] wrote. Returns `None` if they are not a valid event.
pub(super) fn read_event<'a: 'b, 'b>(
    row: &mut RowReader<'a>,
    buffers: &'b mut [Vec<u8>; 2],
) -> Option<FullEvent<'b>> {
    let (kind, id, click_id) = read_id(row)?;
    let ts_ms = row.number()?;
    let dimensions = [row.text()?, row.text()?, row.text()?, row.text()?, row.text()?, row.text()?];
    let event = Event {
        kind,
        id,
        ts_ms,
        dimensions,
        price_micros: row.bytes().try_into().ok().map(|bytes| (i128::from_be_bytes(bytes) / 1000) as u64),
        pricing: given(row.text()?).and_then(|word| word.parse().ok()),
        user_id: row.text()?,
        ip: given(row.text()?).map(Ip::new),
        bot: row.number()? != 0,
        fraud_score: row.number().and_then(|bits| Score::new(f64::from_bits(bits as u64))),
        // Avoid `== [""; 3]` here: glibc's memcmp on an empty, dangling slice is slower than the rest of this function.
        auction: Some([row.text()?, row.text()?, row.text()?])
            .filter(|parts| parts.iter().any(|part| !part.is_empty())),
        click_id,
        late: row.number()? != 0,
    };
    read_further(row, buffers).map(|[extras, kept]| FullEvent { event, extras, kept })
}

/// Writes a correction to the [`corrections`] table. If `rows` is `None`, writes one row for its revert instead.
fn write_correction(out: &mut TableWriter, entry: &Entry, id: &str, rows: Option<&Correction>) -> Result<()> {
    let start = |out: &mut TableWriter, action, diff, cost| {
        out.number(Some(entry.epoch as i64)).number(Some(entry.arrival_ms)).text(id).text(action);
        out.number(diff).money(cost);
    };
    let skip = |out: &mut TableWriter, cells| (0..cells).for_each(|_| _ = out.number(None));
    let Some(Correction { actions, adjustments, blocks }) = rows else {
        start(out, "revert", None, None);
        return out.end_row();
    };
    for (key, action) in actions {
        let (word, diff) = match action {
            Action::Void => ("void", -1),
            Action::Assert(_) => ("assert", 1),
            Action::Score(_) => ("score", 0),
        };
        start(out, word, Some(diff), None);
        skip(out, 4);
        if let Action::Assert(record) = action {
            write_event(out, &record.record().full())?;
            continue;
        }
        skip(write_id(out, key.kind(), key.id(), None), 12);
        out.number(if let Action::Score(score) = action { Some(bits(*score)) } else { None }).end_row()?;
    }
    for adjustment in adjustments {
        start(out, "adjust", Some(adjustment.clicks), Some(adjustment.cost.nanos()));
        skip(out, 8);
        out.number(Some(i64::from(adjustment.minute) * 60_000));
        adjustment.values().iter().for_each(|value| _ = out.text(value));
        skip(out, 10);
        write_further(out, adjustment.extras(), Pairs::default())?;
    }
    for block in blocks {
        start(out, "block", None, None);
        match &block.target {
            Target::User(user) => out.text("").text(user),
            address => out.show(Some(address)).text(""),
        };
        let bounded = |ms: i64| Some(ms).filter(|ms| (1..1 << 48).contains(ms));
        out.number(bounded(block.from_ms)).number(bounded(block.to_ms)).end_row()?;
    }
    Ok(())
}

/// Reads one row that [`write_correction`] wrote, and adds it to `correction`. The caller must have read the row's
/// cells up to and including `action`. Returns `None` if the row is invalid.
pub(super) fn read_correction_row(
    row: &mut RowReader<'_>,
    action: &str,
    correction: &mut Correction,
) -> Option<()> {
    let (clicks, cost) = (row.number(), row.bytes().try_into().ok().map(i128::from_be_bytes));
    let (ip, user, from_ms, to_ms) = (row.text()?, row.text()?, row.number(), row.number());
    match action {
        "assert" => {
            let record = OwnedRecord::from_full(&read_event(row, &mut Default::default())?).ok()?;
            correction.actions.push((record.record().to_key(), Action::Assert(record)));
        }
        "void" | "score" => {
            let (kind, id, _) = read_id(row)?;
            let score = row.skip(12).number().and_then(|bits| Score::new(f64::from_bits(bits as u64)));
            let action = if action == "void" { Action::Void } else { Action::Score(score?) };
            correction.actions.push((Key::new(kind, id).ok()?, action));
        }
        "adjust" => {
            let minute = minute_of(row.skip(4).number()?);
            let dimensions = [row.text()?, row.text()?, row.text()?, row.text()?, row.text()?, row.text()?]
                .map(Into::into);
            let adjustment = Adjustment {
                minute,
                dimensions,
                clicks: clicks?,
                cost: clicktally_dataflow::Money::from_nanos(cost?),
            };
            correction
                .adjustments
                .push(adjustment.with_extras(read_further(row.skip(10), &mut Default::default())?[0]));
        }
        "block" => correction.blocks.push(Block {
            target: if ip.is_empty() { Target::User(user.into()) } else { Target::of_ip(ip)? },
            from_ms: from_ms.unwrap_or(0),
            to_ms: to_ms.unwrap_or(i64::MAX),
        }),
        _ => return None,
    }
    Some(())
}

fn bits(score: Score) -> i64 {
    score.value().to_bits() as i64
}
