//! Reads a diff file, whose rows are corrections: voids, asserts, fraud scores, adjustments of totals, and blocks.
//! Reading is all or nothing, so one invalid row fails the whole file.

use std::collections::{BTreeMap, BTreeSet};

use clicktally_dataflow::{
    Action, Adjustment, Block, Correction, Dimension, Id, InvalidEvent, Key, Kind, Money, OwnedRecord,
    Rejection, Score, Target, WarningKind, Warnings, minute_of,
};

use super::error::{Fault, Problem, ReadError};
use super::events;
use super::field::Field;
use super::fields::Fields;
use super::flags::Reading;
use super::numbers::whole;
use super::source::Source;
use super::values::bare_address;

/// The most that one row may add to or take from `clicks`, or from `cost`.
const MAX_ADJUSTMENT: i64 = 1_000_000_000_000;

/// The bytes that a diff file may have for each row that it may have.
const ROW_BYTES: usize = 64;

/// The parsed contents of a diff file.
#[derive(Debug, Default)]
pub struct Diff {
    /// One correction for each epoch that `--epoch-from` names or, without that flag, a single one under epoch 0. A
    /// correction's rows are sorted, so files that differ only in row order give equal corrections.
    pub corrections: BTreeMap<u64, Correction>,
    /// The number of rows that `--where` skipped.
    pub skipped: u64,
    /// Warnings about suspicious values in the rows.
    pub warnings: Warnings,
    /// Warnings for the `from` and `to` dates of blocks that were read in UTC because no time zone was given. They are
    /// separate because they matter only if the billing time zone is not UTC.
    pub zoneless_dates: Warnings,
    /// The rows as JSON lines. It is filled only with [`Reading::respelled`].
    pub respelled: Vec<u8>,
}

/// Reads `source` as a diff file, and fails at the first invalid row.
pub fn read_diff(source: &Source, reading: &Reading) -> Result<Diff, ReadError> {
    read(source, reading).map_err(|problem| source.error(problem))
}

fn read(source: &Source, reading: &Reading) -> Result<Diff, Problem> {
    let (context, mut chunks) = events::open(source, reading, true)?;
    let mut drafts: BTreeMap<u64, Draft> = BTreeMap::new();
    let (mut skipped, mut scratch) = (0, String::new());
    let (mut rows, mut bytes, max_bytes) = (0, 0, reading.max_diff_rows.saturating_mul(ROW_BYTES));
    let (mut respelled, mut warnings, mut zoneless_dates) =
        (Vec::new(), Warnings::default(), Warnings::default());
    while let Some(chunk) = chunks.next(&context.layout)? {
        let mut refusal = None;
        let seen = chunk.parse(&context.layout, |row| {
            let outcome =
                row.cells.and_then(|cells| match Fields::new(&context, cells, row.origin, &mut None) {
                    Some(fields) => {
                        (rows, bytes) =
                            (rows + 1, bytes + cells.iter().map(|cell| cell.len()).sum::<usize>());
                        drafts.entry(fields.epoch()?.unwrap_or(0)).or_default().add(
                            &fields,
                            row.line,
                            &mut scratch,
                            &mut warnings,
                        )?;
                        fields.warn(&mut warnings);
                        for field in [Field::From, Field::To] {
                            fields.warn_of_zoneless(field, WarningKind::BlockDates, &mut zoneless_dates);
                        }
                        fields.respell(0, &mut scratch, &mut respelled)
                    }
                    None => {
                        skipped += 1;
                        Ok(())
                    }
                });
            if let Err(fault) = outcome {
                let is_time = matches!(fault.reason, Rejection::BadTimestamp | Rejection::FutureTimestamp);
                let message =
                    fault.message + if is_time { " (other spellings take --ts-format)" } else { "" };
                refusal.get_or_insert(Problem::Refused { line: row.line, message });
            }
        });
        warnings.extend(seen.warnings.iter());
        if rows > reading.max_diff_rows || bytes > max_bytes {
            let (rows, cure) = (reading.max_diff_rows, "split the file, or give the server more --memory");
            let message =
                format!("a diff file may have {rows} rows, whose values take {max_bytes} bytes; {cure}");
            return Err(std::io::Error::new(std::io::ErrorKind::FileTooLarge, message).into());
        }
        if let Some(refusal) = refusal {
            let columns =
                if chunks.header.is_none() && chunk.rows_before == 0 { chunk.columns() } else { Vec::new() };
            if !columns.is_empty() {
                context.layout.require(seen.present, &columns)?;
            }
            return Err(refusal);
        }
    }
    let mut corrections: BTreeMap<_, _> =
        drafts.into_iter().map(|(epoch, draft)| (epoch, draft.finish())).collect();
    if reading.epoch_column.is_none() {
        corrections.entry(0).or_default();
    }
    Ok(Diff { corrections, skipped, warnings, zoneless_dates, respelled })
}

/// A correction that is being built from the rows of one epoch.
#[derive(Default)]
struct Draft {
    ids: BTreeMap<Key, Requested>,
    adjustments: Vec<Adjustment>,
    blocks: BTreeSet<Block>,
}

/// The actions that the rows request for one id. An assert or a score is paired with its line, for error messages.
#[derive(Default)]
struct Requested {
    void: bool,
    assert: Option<(OwnedRecord, u64)>,
    score: Option<(Score, u64)>,
}

impl Draft {
    fn add(
        &mut self,
        fields: &Fields<'_>,
        line: u64,
        scratch: &mut String,
        warnings: &mut Warnings,
    ) -> Result<(), Fault> {
        fields.check_sizes()?;
        fields.check_advertiser()?;
        let text = &fields[Field::Diff];
        let diff = whole(text).filter(|diff| (-MAX_ADJUSTMENT..=MAX_ADJUSTMENT).contains(diff));
        let diff = diff.ok_or_else(|| {
            Fault::value(Rejection::BadField, "diff", text, "is not a whole number within ±10^12")
        })?;
        if !fields[Field::BlockIp].is_empty() || !fields[Field::BlockUser].is_empty() {
            self.blocks.insert(block(fields, diff)?);
            return Ok(());
        }
        let kind = fields.kind()?;
        // An earlier release counted events under placeholder ids, so a -1 row may void such an id. This applies only
        // if the row has no `time`, and so cannot be an adjustment.
        let placeholder = fields.placeholder_id().filter(|_| diff == -1 && fields[Field::Time].is_empty());
        let Some(id) = fields.id(kind, 0, scratch)?.or(placeholder.map(Id::new)) else {
            let adjustment = adjustment(fields, kind, diff)?;
            let has_only_price = fields[Field::Cost].is_empty() && !fields[Field::Price].is_empty();
            if has_only_price || adjustment.cost.nanos().signum() * i128::from(diff.signum()) < 0 {
                warnings.add(WarningKind::AdjustedCost, "", &format!("line {line}"));
            }
            self.adjustments.push(adjustment);
            return Ok(());
        };
        let requested = self.ids.entry(Key::new(kind, id)?).or_default();
        match diff {
            -1 => requested.void = true,
            1 => set_once(
                &mut requested.assert,
                fields.event(0, scratch, OwnedRecord::from_full)?,
                line,
                "+1 row",
            )?,
            0 if kind != Kind::Click => return Err(refuse("only a click takes a score")),
            0 => {
                let score = fields
                    .score()?
                    .ok_or_else(|| refuse("a row with an id and diff 0 needs a fraud_score"))?;
                set_once(&mut requested.score, score, line, "score")?;
            }
            _ => {
                return Err(refuse(
                    "a row with an id has diff -1, 0 or 1; to adjust a total, leave the id out",
                ));
            }
        }
        Ok(())
    }

    /// Builds the correction in canonical order. If an id has both an assert and a void, the assert wins.
    fn finish(mut self) -> Correction {
        let mut actions = Vec::new();
        for (key, requested) in self.ids {
            let ruling = requested
                .assert
                .map(|(version, _)| Action::Assert(version))
                .or(requested.void.then_some(Action::Void));
            let score = requested.score.map(|(score, _)| Action::Score(score));
            actions.extend(ruling.into_iter().chain(score).map(|action| (key.clone(), action)));
        }
        self.adjustments.sort();
        Correction { actions, adjustments: self.adjustments, blocks: self.blocks.into_iter().collect() }
    }
}

/// Records an id's assert or score. Repeating the same value is harmless, but a different value is an error because
/// there is no way to choose between the two.
fn set_once<T: PartialEq>(
    requested: &mut Option<(T, u64)>,
    value: T,
    line: u64,
    what: &str,
) -> Result<(), Fault> {
    match requested {
        Some((earlier, line)) if *earlier != value => {
            Err(refuse(&format!("line {line} has a different {what} for this id")))
        }
        Some(_) => Ok(()),
        None => {
            *requested = Some((value, line));
            Ok(())
        }
    }
}

fn adjustment(fields: &Fields<'_>, kind: Kind, clicks: i64) -> Result<Adjustment, Fault> {
    let reading = fields.context.layout.reading;
    if fields[Field::Time].is_empty() && (reading.id_from_row || reading.id_from_content()) {
        return Err(refuse(
            "the row has no id, and a diff file's rows get none from their content or number; give it the click_id that `explain` shows",
        ));
    }
    if fields[Field::AdId].is_empty() || fields[Field::Time].is_empty() {
        return Err(refuse(
            "the row has no id; to adjust a total it needs ad_id and a column named time or minute, not ts",
        ));
    }
    if kind != Kind::Click {
        return Err(refuse("only clicks can be adjusted; other events are corrected by id"));
    }
    let nanos = fields.amount(Field::Cost)?.unwrap_or(0);
    if nanos.abs() > i128::from(MAX_ADJUSTMENT) * 1_000_000_000 {
        return Err(Fault::value(Rejection::BadField, "cost", &fields[Field::Cost], "is not within ±10^12"));
    }
    let dimensions: [String; 6] =
        std::array::from_fn(|index| fields.dimension(Dimension::ALL[index]).into_owned());
    if dimensions.iter().any(|value| value.contains('\0')) {
        return Err(InvalidEvent::Nul.into());
    }

    let (minute, cost) = (minute_of(fields.time(Field::Time)?), Money::from_nanos(nanos));
    Ok(Adjustment { minute, dimensions, clicks, cost }
        .with_extras(fields.named().pack(&mut Default::default())?[0]))
}

fn block(fields: &Fields<'_>, diff: i64) -> Result<Block, Fault> {
    let target = match (&fields[Field::BlockIp], &fields[Field::BlockUser]) {
        _ if diff != 1 => return Err(refuse("a block has diff 1; to lift one, revert its correction")),
        (ip, user) if ip.len() + user.len() > super::row::MAX_FIELD_BYTES => {
            return Err(refuse("the ip or user is too long to be any click's"));
        }
        ("", user) => Target::User(user.to_owned()),
        (ip, "") if ip.contains(',') && bare_address(ip) != ip => {
            return Err(refuse("block_ip is a list; give each address a row"));
        }
        (ip, "") => Target::of_ip(bare_address(ip)).ok_or_else(|| {
            Fault::value(Rejection::BadField, "block_ip", ip, "is not a network, like 203.0.113.0/24")
        })?,
        _ => return Err(refuse("a row blocks either an ip or a user; give each a row")),
    };
    if fields[Field::From].is_empty() {
        return Err(refuse("a block needs from, the time that it starts"));
    }
    let (from_ms, to_ms) = (
        fields.edge(Field::From)?,
        if fields[Field::To].is_empty() { i64::MAX } else { fields.edge(Field::To)? },
    );
    if from_ms < to_ms {
        Ok(Block { target, from_ms, to_ms })
    } else {
        Err(refuse("a block's to must be after its from"))
    }
}

fn refuse(message: &str) -> Fault {
    Fault::new(Rejection::BadField, message)
}
