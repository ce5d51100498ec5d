//! Splits any JSON row into cells with serde_json. This defines what a row means, and gives the reason that a row is
//! invalid. Nearly all rows take the [fast path](super::json_scan) instead.

use std::borrow::Cow;

use clicktally_dataflow::Rejection;

use super::error::Fault;
use super::field::Field;
use super::json_text::{INFINITY, Members, Nesting, repaired};
use super::layout::{Layout, Slots};
use super::paths::children;
use super::row::{MAX_DEPTH, check_utf8};

/// Parses any row and returns its cells by slot. Adds the slots of its members to `present`.
pub(super) fn full<'t>(
    text: &'t str,
    layout: &Layout<'_>,
    present: &mut Slots,
) -> Result<Vec<Cow<'t, str>>, Fault> {
    // A Kafka message may start with a byte-order mark.
    let text = text.trim_start_matches('\u{feff}');
    let mut nesting = Nesting::default();
    nesting.end(text.as_bytes());
    if nesting.deepest > MAX_DEPTH {
        return Err(Fault::new(
            Rejection::TooLarge,
            format!("the row nests deeper than the limit of {MAX_DEPTH}"),
        ));
    }
    members(text, "", layout, present)
}

/// Returns the wanted members of an object by slot, with `prefix` before each name.
pub(super) fn members<'t>(
    text: &'t str,
    prefix: &str,
    layout: &Layout<'_>,
    present: &mut Slots,
) -> Result<Vec<Cow<'t, str>>, Fault> {
    let mut cells = vec![None; layout.slots()];
    let Err(fault) = gather(text, prefix, layout, present, &mut cells) else {
        return Ok(cells.into_iter().map(Option::unwrap_or_default).collect());
    };
    let repaired = repaired(text).ok_or(fault)?;
    let mut cells = vec![None; layout.slots()];
    gather(&repaired.text, prefix, layout, present, &mut cells)?;
    let cells: Vec<_> = cells.iter().map(|cell| cell.as_deref().unwrap_or_default()).collect();
    if let Some(slot) = (0..cells.len())
        .find(|&slot| cells[slot].trim_start_matches('-') == INFINITY && !layout.takes_any_text(slot))
    {
        return Err(Fault::new(Rejection::BadField, format!("{} is infinite", layout.name(slot))));
    }
    if repaired.is_lossy && check_utf8(&cells, layout).is_err() {
        return Err(Fault::new(
            Rejection::Malformed,
            "a field has half of a character, as an escape like \\ud83d alone is",
        ));
    }
    Ok(cells.into_iter().map(|cell| cell.to_owned().into()).collect())
}

/// Stores the wanted members of `object` in `cells`, recursing into nested objects that hold a wanted column. `prefix`
/// is the dotted path to `object`.
fn gather<'t>(
    object: &'t str,
    prefix: &str,
    layout: &Layout<'_>,
    present: &mut Slots,
    cells: &mut [Option<Cow<'t, str>>],
) -> Result<(), Fault> {
    let malformed = |error: serde_json::Error| {
        let cause = error.to_string().replace("at line 1 column", "at column");
        Fault::new(
            Rejection::Malformed,
            format!("not a JSON object: {}", &cause[..cause.floor_char_boundary(200)]),
        )
    };
    let mut nested = None;
    for (key, value) in serde_json::from_str::<Members<'_>>(object).map_err(malformed)?.0 {
        let (path, value) = (format!("{prefix}{key}"), value.get());
        if value.starts_with('{') && layout.reaches_into(&path) {
            gather(value, &format!("{path}."), layout, present, cells)?;
            continue;
        }
        let Some(slot) = layout.slot(&path) else { continue };
        // A dotted path is followed into a list later, as it is into JSON that is held as text.
        if value.starts_with('[') && layout.reaches_into(&path) {
            cells[slot] = Some(Cow::Borrowed(value));
            continue;
        }
        if layout.optional & 1 << slot != 0 && (value.starts_with(['{', '[']) || cells[slot].is_some()) {
            continue;
        }
        *present |= 1 << slot;
        let cell = match value.as_bytes()[0] {
            b'[' if slot == Field::IdParts as usize => {
                let parts = serde_json::from_str::<Vec<String>>(value)
                    .ok()
                    .filter(|parts| !parts.concat().contains('\0'));
                Cow::Owned(
                    parts
                        .ok_or_else(|| {
                            Fault::value(Rejection::BadField, &path, value, "is not a list of texts")
                        })?
                        .join("\0"),
                )
            }
            b'{' | b'[' => {
                let cause = layout.not_a_value(slot, value);
                // The other members are still read, so that the file is not taken to lack them.
                nested.get_or_insert(Fault::value(Rejection::BadField, &path, value, cause));
                continue;
            }
            b'"' => match serde_json::from_str(value) {
                Err(_) if layout.optional & 1 << slot != 0 && !layout.reaches_into(&path) => continue,
                text => Cow::Owned(text.map_err(malformed)?),
            },
            _ => Cow::Borrowed(value),
        };
        if cells[slot].as_ref().is_some_and(|earlier| *earlier != cell) {
            return Err(Fault::given_twice(layout.name(slot)));
        }
        cells[slot] = Some(cell);
    }
    nested.map_or(Ok(()), Err)
}

/// Returns the keys of a row, with the keys of nested objects, and of the first object in a list, as dotted paths.
pub(super) fn columns(row: &[u8]) -> Option<Vec<String>> {
    let row = std::str::from_utf8(row).ok().filter(|row| row.trim_start().starts_with('{'))?;
    let names = children(row).into_iter().flat_map(|(mut key, mut value)| {
        if let Some((_, first)) =
            value.starts_with('[').then(|| children(&value).into_iter().next()).flatten()
        {
            (key, value) = (key + ".0", first);
        }
        match value.starts_with('{') {
            true => children(&value).iter().map(|(name, _)| format!("{key}.{name}")).collect(),
            false => vec![key],
        }
    });
    Some(names.collect::<Vec<_>>()).filter(|names| !names.is_empty())
}
