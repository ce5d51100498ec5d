//! Decides which of a file's columns are wanted, and assigns each a slot: an index into a row's array of cells.
//!
//! The first slots are the columns named after a [`Field`]. Aliases, hint columns and columns named by flags follow.

use super::error::Problem;
use super::field::{ALIASES, FIELDS, Field, joined_parts, normalize_name};
use super::flags::{NamedField, Reading};
use super::paths::children;

/// Hint columns, which are not fields but suggest an event's type or that rows are totals. Their slots
/// follow those of the aliases.
const HINTS: [&str; 4] = ["event_type", "event_name", "event", "clicks"];
const FIRST_HINT: usize = FIELDS.len() + ALIASES.len();

/// The slots of the hint columns that may hold the event type.
pub(super) const TYPE_SLOTS: [usize; 3] = [FIRST_HINT, FIRST_HINT + 1, FIRST_HINT + 2];
/// The slot of the `clicks` column, whose values may show that the rows are totals and not single events.
pub(super) const CLICKS_SLOT: usize = FIRST_HINT + 3;

/// The fields that are compared as text, so that `1001` and `1001.0` are different values.
pub(super) const IDENTIFIERS: [Field; 11] = [
    Field::AdId,
    Field::CampaignId,
    Field::AdvertiserId,
    Field::PublisherId,
    Field::Country,
    Field::Device,
    Field::ClickId,
    Field::EventId,
    Field::UserId,
    Field::AuctionId,
    Field::ImpId,
];

/// Returns a cell's trimmed value. `null`, `NULL`, `\N` and an unexpanded `${...}` macro mean missing,
/// and become empty.
#[inline(always)]
pub(super) fn clean(cell: &str) -> &str {
    let (Some(&first), Some(&last)) = (cell.as_bytes().first(), cell.as_bytes().last()) else { return cell };
    // The tests share one branch, which is nearly always taken.
    let may_be_null = (first == b'$') | (first == b'\\') | ((cell.len() == 4) & (first | 0x20 == b'n'));
    if first.is_ascii_graphic() & last.is_ascii_graphic() & !may_be_null { cell } else { clean_slowly(cell) }
}

fn clean_slowly(cell: &str) -> &str {
    let cell = cell.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    match cell.as_bytes() {
        b"null" | b"NULL" | b"\\N" => "",
        // A value that contains NUL is the joined parts of a composite id, not a macro.
        [b'$', b'{', name @ .., b'}'] if !name.contains(&0) => "",
        _ => cell,
    }
}

/// A set of slots, as a bit mask.
pub(super) type Slots = u128;

/// A way to fill a slot: by following the `rest` of its dotted path into the text of the slot `from`.
pub(super) struct Path<'a> {
    pub(super) slot: usize,
    pub(super) from: usize,
    pub(super) rest: &'a str,
}

/// The slots that the currency, a declared dimension or a kept field comes from. The first that has a value counts.
pub(super) struct NamedSlots<'a> {
    pub(super) field: &'a NamedField,
    pub(super) slots: Vec<usize>,
}

/// The mapping from a file's column names to slots, under one set of reading flags.
pub(super) struct Layout<'a> {
    pub(super) reading: &'a Reading,
    /// Whether the file is a diff file. A diff file may lack a column that a flag names, because the same flags also
    /// apply to the event files that are read with it.
    pub(super) is_diff: bool,
    /// Whether a file may lack any column, as one that is only inspected may.
    pub(super) is_lenient: bool,
    /// Each slot's column: its normalized name, and its name for messages.
    names: Vec<(String, &'a str)>,
    /// The slots that are read. A column with any other slot is ignored and may hold anything.
    used: Slots,
    /// The slots that are read on a best-effort basis: it is no error if such a column is a list or appears twice.
    pub(super) optional: Slots,
    /// The slots that the [`IDENTIFIERS`] come from.
    pub(super) identifiers: Slots,
    /// Whether a row without a `type` takes it from the [`TYPE_SLOTS`]. This is true unless a flag supplies the type.
    pub(super) reads_type_hints: bool,
    /// The slots that `--integer` names.
    pub(super) integers: Vec<usize>,
    pub(super) aliases: Vec<(Field, usize)>,
    pub(super) map: Vec<(Field, usize)>,
    pub(super) named: Vec<NamedSlots<'a>>,
    /// The slots that `--id-from` names.
    pub(super) id: Vec<usize>,
    /// The slot of each `--where` condition, in the order of the conditions.
    pub(super) conditions: Vec<usize>,
    pub(super) epoch: Option<usize>,
    /// The ways to fill the slots that have dotted names, with the longest column first.
    pub(super) paths: Vec<Path<'a>>,
    /// Each slot with a name like `date+time`, and the slots of its parts.
    pub(super) joins: Vec<(usize, Vec<usize>)>,
    /// The slot that takes the row's content id.
    pub(super) content: Option<usize>,
    /// Default values from the file's partition folders, each paired with its slot. They fill a row's empty cells.
    pub(super) constants: Vec<(usize, &'a str)>,
}

impl<'a> Layout<'a> {
    pub(super) fn new(reading: &'a Reading, is_diff: bool) -> Self {
        let mut names: Vec<_> =
            FIELDS.iter().chain(&ALIASES).map(|(_, word)| (normalize_name(word), *word)).collect();
        let is_read = |field: Field| {
            let replaced = |list: &[(Field, String)]| list.iter().any(|(other, _)| *other == field);
            !replaced(&reading.set)
                && (is_diff || !(replaced(&reading.map) || field as usize > Field::Diff as usize))
        };
        let own = FIELDS.iter().chain(&ALIASES).enumerate().filter(|(_, (field, _))| is_read(*field));
        let mut used = own.fold(0, |used, (slot, _)| used | 1 << slot);
        let aliases = (FIELDS.len()..).zip(ALIASES).filter(|(_, (field, _))| is_read(*field));
        let aliases = aliases.map(|(slot, (field, _))| (field, slot)).collect();
        names.extend(HINTS.map(|word| (normalize_name(word), word)));
        let reads_type_hints = is_read(Field::Type) && reading.mapped(Field::Type).is_none();
        let type_slots = TYPE_SLOTS.into_iter().filter(|_| reads_type_hints);
        let hints = type_slots.chain((!is_diff).then_some(CLICKS_SLOT));
        let mut optional = hints
            .fold(used & (1 << Field::Bot as usize | 1 << Field::Prefetch as usize), |slots, slot| {
                slots | 1 << slot
            });
        used |= optional;
        let mut slot = |column: &'a str, is_needed: bool| {
            let name = normalize_name(column);
            let slot = names.iter().position(|(other, _)| *other == name).unwrap_or_else(|| {
                names.push((name, column));
                names.len() - 1
            });
            if is_needed {
                optional &= !(1 << slot);
            } else if used & 1 << slot == 0 {
                optional |= 1 << slot;
            }
            used |= 1 << slot;
            slot
        };
        let (mut paths, mut joins) = (Vec::new(), Vec::new());
        for (_, column) in reading.named_columns() {
            let parts = joined_parts(column);
            for &name in parts.iter().chain([&column.as_str()]) {
                let prefixes = name.rmatch_indices('.').map(|(at, _)| (&name[..at], &name[at + 1..]));
                for (from, rest) in prefixes.filter(|(from, _)| !from.is_empty()) {
                    paths.push(Path { slot: slot(name, false), from: slot(from, false), rest });
                }
            }
            if !parts.is_empty() {
                joins.push((slot(column, true), parts.iter().map(|part| slot(part, false)).collect()));
            }
        }
        let named = reading.named.iter().map(|field| {
            // As with a built-in field, a diff file may have the field under its own name in spite of `--map`.
            let own = (field.column.is_none() || is_diff).then_some(field.name);
            let is_read = field.constant.is_none() && Field::named(field.name).is_none();
            let columns = field.column.as_deref().into_iter().chain(own).filter(|_| is_read);
            NamedSlots { field, slots: columns.map(|column| slot(column, !field.is_kept)).collect() }
        });
        let named: Vec<_> = named.collect();
        let declared = named.iter().filter(|it| !it.field.is_kept).flat_map(|it| &it.slots);
        let declared = declared.fold(0, |slots, slot| slots | 1 << slot);
        let mut slot = |column: &'a String| slot(column, true);
        let map: Vec<_> = reading.map.iter().map(|(field, column)| (*field, slot(column))).collect();
        let source_of = |field: Field| map.iter().find(|it| it.0 == field).map_or(field as usize, |it| it.1);
        let id: Vec<_> = reading.id_columns.iter().map(&mut slot).collect();
        Self {
            reading,
            is_diff,
            is_lenient: false,
            aliases,
            identifiers: IDENTIFIERS.iter().fold(declared, |slots, &field| slots | 1 << source_of(field)),
            named,
            map,
            content: id.first().copied().filter(|_| reading.id_from_content() && !is_diff),
            id,
            conditions: reading.conditions.iter().map(|condition| slot(&condition.column)).collect(),
            integers: reading.integer_columns.iter().map(&mut slot).collect(),
            epoch: reading.epoch_column.as_ref().map(slot),
            constants: Vec::new(),
            paths,
            joins,
            names,
            used,
            optional,
            reads_type_hints,
        }
    }

    /// Returns the slot that a field comes from.
    pub(super) fn source_of(&self, field: Field) -> usize {
        self.map.iter().find(|it| it.0 == field).map_or(field as usize, |it| it.1)
    }

    /// Returns whether a row passes every `--where` condition.
    #[inline]
    pub(super) fn keeps(&self, cells: &[&str]) -> bool {
        self.reading.conditions.iter().zip(&self.conditions).all(|(condition, &slot)| {
            // A void needs nothing but its id, so it is not skipped for lacking the column.
            (cells[slot] == clean(&condition.value)) == condition.equal
                || (self.is_diff && cells[slot].is_empty())
        })
    }

    /// Returns why a slot cannot take `json`, which is a list or an object, and what to do.
    pub(super) fn not_a_value(&self, slot: usize, json: &str) -> String {
        let (mut part, mut inner) = (self.name(slot).to_owned(), json.to_owned());
        for _ in 0..4 {
            let children = if inner.starts_with(['{', '[']) { children(&inner) } else { break };
            let Some((key, value)) = children.iter().find(|it| it.0 == "id").or(children.first()).cloned()
            else {
                break;
            };
            (part, inner) = (format!("{part}.{key}"), value);
        }
        let part = if part == self.name(slot) { part + ".0" } else { part };
        format!("is not a text or a number; {}", self.cure_for_nested(slot, &part))
    }

    /// Returns the flags that make a file readable whose column in `slot` is nested, with a value at the path `part`.
    pub(super) fn cure_for_nested(&self, slot: usize, part: &str) -> String {
        let mut fields = self.map.iter().chain(&self.aliases).filter(|it| it.1 == slot).map(|it| it.0);
        match fields.next().or(FIELDS.get(slot).map(|it| it.0)).map(Field::word) {
            Some(field) => {
                format!("name a part of it, as in --map {field}={part}, or leave it out with --set {field}=")
            }
            None => format!("name a part of it in the flag, such as {part}"),
        }
    }

    /// Returns the name of the column that a field comes from.
    pub(super) fn column_of(&self, field: Field) -> &str {
        self.reading.mapped(field).unwrap_or(field.word())
    }

    /// Returns whether text that is not UTF-8 is harmless in a slot, because its value is not kept.
    pub(super) fn takes_any_text(&self, slot: usize) -> bool {
        let is_agent = self.slot(self.column_of(Field::UserAgent)) == Some(slot);
        self.optional & 1 << slot != 0 || (is_agent && !self.id.contains(&slot))
    }

    /// Returns whether any flag or partition folder changes a row's cells before they are read.
    pub(super) fn rewrites_cells(&self) -> bool {
        !self.paths.is_empty() || self.rewrites_every_row()
    }

    /// Returns whether anything other than a dotted path changes a row's cells.
    #[inline]
    pub(super) fn rewrites_every_row(&self) -> bool {
        !(self.constants.is_empty()
            && self.integers.is_empty()
            && self.reading.missing.is_empty()
            && self.joins.is_empty()
            && self.content.is_none())
    }

    /// Sets the values that these columns take in rows that have none. Columns that are not wanted are ignored.
    pub(super) fn with_constants(self, columns: &'a [(String, String)]) -> Self {
        let constants =
            columns.iter().filter_map(|(column, value)| Some((self.slot(column)?, clean(value)))).collect();
        Self { constants, ..self }
    }

    pub(super) fn slots(&self) -> usize {
        self.names.len()
    }

    /// Returns the slot of a column, or `None` if the column is not wanted.
    pub(super) fn slot(&self, column: &str) -> Option<usize> {
        let name = normalize_name(column);
        self.names.iter().position(|(other, _)| *other == name).filter(|slot| self.used & 1 << slot != 0)
    }

    pub(super) fn name(&self, slot: usize) -> &str {
        self.names[slot].1
    }

    /// Returns whether a wanted column lies inside the JSON object or Parquet struct at `path`.
    pub(super) fn reaches_into(&self, path: &str) -> bool {
        let prefix = normalize_name(path) + ".";
        self.names.iter().any(|(name, _)| name.starts_with(&prefix))
    }

    /// Returns each column's slot, and the set of slots that are filled. Fails if two columns have the same slot, since
    /// either could be the intended one. For an optional slot, the first column is used instead.
    pub(super) fn assign(&self, columns: &[String]) -> Result<(Vec<Option<usize>>, Slots), Problem> {
        let mut slots: Vec<_> = columns.iter().map(|column| self.slot(column)).collect();
        let mut present = 0;
        for column in &mut slots {
            match *column {
                Some(slot) if present & 1 << slot == 0 => present |= 1 << slot,
                Some(slot) if self.optional & 1 << slot == 0 => {
                    return Err(Problem::Format(format!(
                        "two columns are named {}; rename one",
                        self.name(slot)
                    )));
                }
                _ => *column = None,
            }
        }
        Ok((slots, present))
    }

    /// Returns the `present` slots of a header, and the slots that a path or a join might fill from them.
    pub(super) fn reachable(&self, present: Slots) -> Slots {
        let present = present | self.constant_slots();
        let paths = self.paths.iter().filter(|path| present & 1 << path.from != 0);
        let present = paths.fold(present, |slots, path| slots | 1 << path.slot);
        let joins = self.joins.iter().filter(|(_, parts)| parts.iter().all(|part| present & 1 << part != 0));
        joins.fold(present, |slots, (slot, _)| slots | 1 << slot)
    }

    /// Fails if no row could be accepted from a file whose header has only these slots.
    pub(super) fn require(&self, present: Slots, columns: &[String]) -> Result<(), Problem> {
        self.require_found(self.reachable(present), columns)
    }

    /// Fails if no row could be accepted from a file whose rows have filled only these slots.
    pub(super) fn require_found(&self, present: Slots, columns: &[String]) -> Result<(), Problem> {
        let Some((wanted, mut cure)) = self.lacks(present).filter(|_| !self.is_lenient) else {
            return Ok(());
        };
        if columns.iter().any(|name| name.contains(char::REPLACEMENT_CHARACTER)) {
            return Err(Problem::Format(format!("its header {}", self.reading.undecodable())));
        }
        if let Some(list) =
            columns.iter().find_map(|name| name.split_once(".0.")).filter(|_| self.reading.rows.is_none())
        {
            cure += &format!(". If the rows are the items of {0}, add --rows {0}", list.0);
        }
        cure += ". `clicktally inspect` suggests the flags for a file";
        let shown = columns.iter().take(40).map(|name| name.trim().chars().take(40).collect::<String>());
        let mut found = shown.map(|name| name.replace(char::is_control, " ")).collect::<Vec<_>>().join(", ");
        if columns.len() > 40 {
            found += ", …";
        }
        Err(Problem::MissingColumn { wanted, found, cure })
    }

    /// Returns whether a file with only the `present` slots supplies `field`: directly, by an alias, or by a flag.
    pub(super) fn gives(&self, present: Slots, field: Field) -> bool {
        let mut others = self.aliases.iter().chain(&self.map).filter(|(of, _)| *of == field);
        present & 1 << field as usize != 0
            || others.any(|(_, slot)| present & 1 << slot != 0)
            || self.reading.set.iter().any(|(of, _)| *of == field)
    }

    /// Returns a (flag, column) pair for each column that a flag names and that a file with the `present` slots lacks.
    pub(super) fn absent(&self, present: Slots) -> impl Iterator<Item = (&'static str, &String)> {
        let present = present | self.constant_slots();
        self.reading
            .named_columns()
            .filter(move |(_, column)| self.slot(column).is_none_or(|slot| present & 1 << slot == 0))
    }

    fn constant_slots(&self) -> Slots {
        self.constants.iter().map(|it| it.0).chain(self.content).fold(0, |slots, slot| slots | 1 << slot)
    }

    /// Returns a description of the required columns that are not in `present`, and advice on how to supply them.
    /// Returns `None` if nothing is missing.
    pub(super) fn lacks(&self, present: Slots) -> Option<(String, String)> {
        let present = present | self.constant_slots();
        if let Some((flag, column)) = self
            .absent(present)
            .find(|(flag, _)| (!self.is_diff && *flag != "integer") || *flag == "epoch-from")
        {
            return Some((
                format!("no column {column:?}, which --{flag} names"),
                format!("Give --{flag} one of them"),
            ));
        }
        let gives = |field| self.gives(present, field);
        let has_id = self.reading.id_from_row
            || !self.id.is_empty()
            || gives(Field::ClickId)
            || gives(Field::EventId)
            || gives(Field::IdParts)
            || [Field::Exchange, Field::AuctionId, Field::ImpId].into_iter().all(gives);
        let needs = match self.is_diff {
            true if self.reading.is_catalog => {
                vec![(gives(Field::AdId), "ad_id", "name the ad's with --map ad_id=COLUMN")]
            }
            true => vec![(
                gives(Field::Diff),
                "diff",
                "name it with --map diff=COLUMN, or give all rows one with --set diff=-1",
            )],
            false => vec![
                (gives(Field::AdId) || gives(Field::Type), "ad_id", "name the ad's with --map ad_id=COLUMN"),
                (gives(Field::Ts), "ts", "name the time's with --map ts=COLUMN"),
                (
                    has_id,
                    "id (click_id or event_id)",
                    "name the id's with --map click_id=COLUMN or, for a log without ids, \
                     use --id-from COLUMN,COLUMN, --id-from content or --id-from row",
                ),
            ],
        };
        let (wanted, mut cures): (Vec<_>, Vec<_>) =
            needs.iter().filter(|need| !need.0).map(|need| (need.1, need.2)).unzip();
        if present & !self.optional == 0 {
            cures.push("if the file has no header, name its columns with --columns");
        }
        let wanted = Some(wanted).filter(|wanted| !wanted.is_empty())?;
        Some((
            format!("no {} column", wanted.join(" column, no ")),
            format!("To read it, {}", cures.join("; ")),
        ))
    }
}
