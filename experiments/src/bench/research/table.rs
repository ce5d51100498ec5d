//! Formats results as a Markdown table.

use serde_json::Value;

/// Formats JSON objects as a Markdown table, with the first object's keys as its header.
pub(super) fn table(rows: &[Value]) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let rows: Vec<_> = rows.iter().filter_map(Value::as_object).collect();
    let names: Vec<_> = rows.iter().take(1).flat_map(|row| row.keys().cloned()).collect();
    let body = rows.iter().map(|row| {
        line(
            row.values()
                .map(|it| it.to_string().trim_matches('"').trim_end_matches(".0").to_owned())
                .collect(),
        )
    });
    [line(names.clone()), line(names.iter().map(|_| "--:".into()).collect())]
        .into_iter()
        .chain(body)
        .collect()
}
