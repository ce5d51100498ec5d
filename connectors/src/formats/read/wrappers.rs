//! Finds the rows inside a JSON value that wraps them, for `--rows`.

use std::ops::Range;

use clicktally_dataflow::Rejection;
use serde_json::value::RawValue;

use super::content_ids::hash;
use super::error::Fault;
use super::field::normalize_name;
use super::json;
use super::json_text::{Members, repaired};
use super::layout::{Layout, Slots, clean};
use super::row::{MAX_DEPTH, check_utf8};

/// The maximum size of a value that wraps rows.
pub(super) const MAX_WRAPPER_BYTES: usize = 256 << 20;

/// The members of a wrapper that flags name with `^.`, which all of its rows share.
#[derive(Default)]
pub(super) struct Outer {
    pub(super) cells: Vec<(usize, String)>,
    pub(super) present: Slots,
    /// The hash of the text around the rows. It is computed only for `--id-from content`.
    pub(super) hash: Option<u128>,
    /// The reason that the wrapper gives no rows. The wrapper then stands as one row.
    pub(super) fault: Option<Fault>,
}

/// Returns a wrapper's own cells, and the range of each of its rows.
pub(super) fn unwrap(wrapper: &[u8], path: &str, layout: &Layout<'_>) -> (Outer, Vec<Range<usize>>) {
    let (mut outer, mut rows) = (Outer::default(), Vec::new());
    if let Err(fault) = read(wrapper, path, layout, &mut outer, &mut rows) {
        // A diff file that is read with the same flags as the events need not be wrapped like them.
        outer.fault = Some(fault).filter(|_| !layout.is_diff);
        rows = std::iter::once(0..wrapper.len()).collect();
    }
    if let Some((first, last)) = rows.first().zip(rows.last()).filter(|_| layout.content.is_some()) {
        outer.hash = Some(hash([&wrapper[..first.start], &wrapper[last.end..]]));
    }
    (outer, rows)
}

fn read(
    wrapper: &[u8],
    path: &str,
    layout: &Layout<'_>,
    outer: &mut Outer,
    rows: &mut Vec<Range<usize>>,
) -> Result<(), Fault> {
    let (text, mut present) = (String::from_utf8_lossy(wrapper), 0);
    let cells = json::members(&text, "^.", layout, &mut present)?;
    let is_lossy = text.len() != wrapper.len() || text.as_bytes() != wrapper;
    if is_lossy {
        check_utf8(&cells.iter().map(|cell| &**cell).collect::<Vec<_>>(), layout)?;
    }
    let given = cells.iter().map(|cell| clean(cell)).enumerate().filter(|(_, cell)| !cell.is_empty());
    (outer.cells, outer.present) = (given.map(|(slot, cell)| (slot, cell.to_owned())).collect(), present);
    // The rows are found in a copy that is valid, and in which every byte has the same offset.
    let text = match is_lossy {
        true => wrapper.iter().map(|&byte| if byte.is_ascii() { char::from(byte) } else { '?' }).collect(),
        false => text,
    };
    let text = repaired(&text).map_or(text, |repaired| repaired.text.into());
    let mut found = Vec::new();
    if !find(text.trim(), &normalize_name(path), 0, &mut found) {
        return Err(Fault::new(Rejection::MissingField, format!("no list at {path}, which --rows names")));
    }
    let start = |row: &str| row.as_ptr().addr() - text.as_ptr().addr();
    rows.extend(found.into_iter().map(|row| start(row)..start(row) + row.len()));
    Ok(())
}

/// Adds the rows at `path` in `value`, and returns whether the path is there. A list on the way stands for each of its
/// items, and an object at the end is one row.
fn find<'t>(value: &'t str, path: &str, depth: usize, rows: &mut Vec<&'t str>) -> bool {
    let items = || serde_json::from_str::<Vec<&RawValue>>(value).into_iter().flatten().map(RawValue::get);
    match value.as_bytes().first() {
        Some(b'[') if path.is_empty() => rows.extend(items()),
        Some(b'{') if path.is_empty() => rows.push(value),
        Some(b'[') if depth < MAX_DEPTH => {
            let found: Vec<_> = items().map(|item| find(item, path, depth + 1, rows)).collect();
            return found.is_empty() || found.contains(&true);
        }
        Some(b'{') if depth < MAX_DEPTH => {
            let mut is_found = false;
            for (key, value) in serde_json::from_str::<Members<'_>>(value).into_iter().flat_map(|it| it.0) {
                let rest = path.strip_prefix(&normalize_name(&key));
                if let Some(rest) =
                    rest.and_then(|rest| if rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') })
                {
                    is_found |= find(value.get(), rest, depth + 1, rows);
                }
            }
            return is_found;
        }
        _ => return false,
    }
    true
}
