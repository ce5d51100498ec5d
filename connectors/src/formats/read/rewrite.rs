//! Changes a row's cells between splitting the row and reading its fields. It fills the cells that are not columns of
//! the file (partition folders, dotted paths, joined columns, content ids), and applies `--missing` and `--integer`.

use clicktally_dataflow::{Id, Rejection};

use super::error::Fault;
use super::field::{FIELDS, Field};
use super::layout::{Layout, Slots, clean};
use super::paths::{GivenTwice, follow, is_json};
use super::row::{Origin, Row, check_utf8};
use super::values::without_zero_fraction;

/// Rewrites a row and passes it to `visit`. Returns the slots that a path or a join has filled.
pub(super) fn rewrite(
    row: Row<'_>,
    content_id: Option<Id<'_>>,
    layout: &Layout<'_>,
    visit: impl FnOnce(Row<'_>),
) -> Slots {
    let Ok(cells) = row.cells else {
        visit(row);
        return 0;
    };
    let mut cells = cells.to_vec();
    for &(slot, value) in &layout.constants {
        cells[slot] = if cells[slot].is_empty() { value } else { cells[slot] };
    }
    let derived = match derive(&cells, layout) {
        Ok(derived) => derived,
        Err((found, fault)) => {
            visit(Row { cells: Err(fault), ..row });
            return found;
        }
    };
    // A column that only happens to have a field's name, such as a `device` object, does not give that field.
    for path in layout.paths.iter().filter(|path| path.from < FIELDS.len()) {
        cells[path.from] = if is_json(cells[path.from]) { "" } else { cells[path.from] };
    }
    derived.iter().for_each(|(slot, value)| cells[*slot] = clean(value));
    let diff = layout.source_of(Field::Diff);
    for (slot, cell) in cells.iter_mut().enumerate() {
        if slot != diff && layout.reading.missing.iter().any(|text| text.eq_ignore_ascii_case(cell)) {
            *cell = "";
        }
    }
    for &slot in &layout.integers {
        cells[slot] = without_zero_fraction(cells[slot]).unwrap_or(cells[slot]);
    }
    let content_id = content_id.map(|id| id.to_string());
    if let Some((slot, id)) =
        layout.content.zip(content_id.as_deref()).filter(|(slot, _)| cells[*slot].is_empty())
    {
        cells[slot] = id;
    }
    let cells = if row.origin.is_lossy { check_utf8(&cells, layout) } else { Ok(&cells[..]) };
    let may_have_replacement = row.origin.may_have_replacement || !derived.is_empty();
    visit(Row { cells, origin: Origin { may_have_nul: true, may_have_replacement, ..row.origin }, ..row });
    slots(&derived)
}

fn slots(derived: &[(usize, String)]) -> Slots {
    derived.iter().fold(0, |slots, (slot, _)| slots | 1 << slot)
}

/// Returns the values of the empty cells that a dotted path or a join can fill, or a fault and the slots that
/// were found up to it.
fn derive(cells: &[&str], layout: &Layout<'_>) -> Result<Vec<(usize, String)>, (Slots, Fault)> {
    fn get<'c>(cells: &[&'c str], derived: &'c [(usize, String)], slot: usize) -> &'c str {
        derived.iter().find(|it| it.0 == slot).map_or(cells[slot], |it| clean(&it.1))
    }
    let mut derived = Vec::new();
    for path in layout.paths.iter().filter(|path| !cells[path.from].is_empty()) {
        if get(cells, &derived, path.slot).is_empty() {
            let twice =
                |GivenTwice| (layout.reachable(1 << path.from), Fault::given_twice(layout.name(path.slot)));
            derived.retain(|it| it.0 != path.slot);
            derived
                .extend(follow(cells[path.from], path.rest).map_err(twice)?.map(|value| (path.slot, value)));
        }
    }
    for (slot, parts) in layout.joins.iter().filter(|(slot, _)| cells[*slot].is_empty()) {
        let parts: Vec<_> = parts.iter().map(|&part| get(cells, &derived, part)).collect();
        let joined = parts.iter().any(|part| !part.is_empty()).then(|| parts.join(" "));
        derived.extend(joined.map(|joined| (*slot, joined)));
    }
    // A list or an object is refused here, as it is in a JSON row.
    let is_field = |slot: usize| layout.map.iter().any(|it| it.1 == slot);
    match derived.iter().find(|(slot, value)| {
        is_field(*slot)
            && serde_json::from_str::<&serde_json::value::RawValue>(value).is_ok()
            && is_json(value)
    }) {
        Some((slot, value)) => Err((
            slots(&derived),
            Fault::value(Rejection::BadField, layout.name(*slot), value, layout.not_a_value(*slot, value)),
        )),
        None => Ok(derived),
    }
}
