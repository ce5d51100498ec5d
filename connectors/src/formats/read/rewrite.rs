//! Changes a row's cells between splitting the row and reading its fields. It fills the cells that are not columns of
//! the file (partition folders, dotted paths, joined columns, content ids), and applies `--missing` and `--integer`.

use std::borrow::Cow;

use clicktally_dataflow::{Id, Rejection};

use super::error::Fault;
use super::field::{FIELDS, Field};
use super::layout::{Layout, Slots, clean};
use super::paths::{Children, GivenTwice, is_json};
use super::row::{Origin, Row, check_utf8};
use super::values::without_zero_fraction;

/// Rewrites a row and passes it to `visit`. Returns the slots that a path or a join has filled.
pub(super) fn rewrite(
    row: Row<'_>,
    content_id: Option<Id<'_>>,
    layout: &Layout<'_>,
    visit: &mut dyn FnMut(Row<'_>),
) -> Slots {
    // The members of a nested JSON row or a Parquet struct are cells already, so often no path is left to follow.
    let has_work = |cells: &[&str]| {
        layout.rewrites_every_row() || layout.paths.iter().any(|it| !cells[it.from].is_empty())
    };
    let Some(&cells) = row.cells.as_ref().ok().filter(|cells| has_work(cells)) else {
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
    for text in &layout.reading.missing {
        let missing =
            cells.iter_mut().enumerate().filter(|(slot, it)| *slot != diff && text.eq_ignore_ascii_case(it));
        missing.for_each(|(_, cell)| *cell = "");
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

/// A slot, and the value that was derived for it.
type Derived<'t> = (usize, Cow<'t, str>);

fn slots(derived: &[Derived<'_>]) -> Slots {
    derived.iter().fold(0, |slots, (slot, _)| slots | 1 << slot)
}

/// Returns the values of the empty cells that a dotted path or a join can fill, or a fault and the slots that
/// were found up to it.
fn derive<'t>(cells: &[&'t str], layout: &Layout<'_>) -> Result<Vec<Derived<'t>>, (Slots, Fault)> {
    fn get<'c>(cells: &[&'c str], derived: &'c [(usize, Cow<'_, str>)], slot: usize) -> &'c str {
        derived.iter().find(|it| it.0 == slot).map_or(cells[slot], |it| clean(&it.1))
    }
    // Several paths often lead into one cell, such as a URL, which is then taken apart only once.
    let (mut derived, mut opened) = (Vec::new(), None::<(usize, Children<'t>)>);
    for path in layout.paths.iter().filter(|path| !cells[path.from].is_empty()) {
        if get(cells, &derived, path.slot).is_empty() {
            let twice =
                |GivenTwice| (layout.reachable(1 << path.from), Fault::given_twice(layout.name(path.slot)));
            derived.retain(|it| it.0 != path.slot);
            opened.take_if(|(from, _)| *from != path.from);
            let (_, children) = opened.get_or_insert_with(|| (path.from, Children::of(cells[path.from])));
            derived.extend(children.follow(path.rest).map_err(twice)?.map(|value| (path.slot, value)));
        }
    }
    for (slot, parts) in layout.joins.iter().filter(|(slot, _)| cells[*slot].is_empty()) {
        let parts: Vec<_> = parts.iter().map(|&part| get(cells, &derived, part)).collect();
        let joined = parts.iter().any(|part| !part.is_empty()).then(|| parts.join(" "));
        derived.extend(joined.map(|joined| (*slot, joined.into())));
    }
    // A list or an object is refused here, as it is in a JSON row.
    let is_field = |slot: usize| layout.map.iter().any(|it| it.1 == slot);
    match derived.iter().find(|(slot, value)| {
        is_json(value)
            && is_field(*slot)
            && serde_json::from_str::<&serde_json::value::RawValue>(value).is_ok()
    }) {
        Some((slot, value)) => Err((
            slots(&derived),
            Fault::value(Rejection::BadField, layout.name(*slot), value, layout.not_a_value(*slot, value)),
        )),
        None => Ok(derived),
    }
}
