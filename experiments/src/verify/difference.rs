//! Compares an answer with the expected one, and describes the first difference in words.

use clicktally_connectors::format_minute;
use clicktally_dataflow::{Labels, Metrics, Row};

/// Compares two lists, and returns an error that shows the first pair of items that differ.
pub(super) fn same<T: PartialEq + FormatRow>(what: &str, got: &[T], expected: &[T]) -> Result<(), String> {
    let Some(at) = (0..got.len().max(expected.len())).find(|&at| got.get(at) != expected.get(at)) else {
        return Ok(());
    };
    let [got, expected] = [got, expected].map(|all| all.get(at).map_or("nothing".into(), T::spell));
    Err(format!("{what}\n  got       {got}\n  expected  {expected}"))
}

/// Formats a value for a failure message.
pub(super) trait FormatRow {
    fn spell(&self) -> String;
}

impl FormatRow for Row {
    fn spell(&self) -> String {
        format!("{:?} at {}: {}", self.labels, format_minute(self.time), Some(self.metrics).spell())
    }
}

impl FormatRow for Option<Metrics> {
    fn spell(&self) -> String {
        let Some(Metrics {
            clicks,
            invalid_clicks,
            impressions,
            deliveries,
            conversions,
            cost,
            unique_users,
            invalid_impressions,
        }) = *self
        else {
            return "nothing".into();
        };
        let counts = [
            ("clicks", clicks),
            ("invalid_clicks", invalid_clicks),
            ("impressions", impressions),
            ("invalid_impressions", invalid_impressions),
            ("deliveries", deliveries),
            ("conversions", conversions),
            ("unique_users", unique_users),
        ];
        let counts =
            counts.iter().filter(|(_, count)| *count != 0).map(|(name, count)| format!("{name} {count}"));
        Vec::from_iter(counts.chain([format!("cost {cost}")])).join(", ")
    }
}

impl FormatRow for (Labels, i128) {
    fn spell(&self) -> String {
        format!("{:?} with {}", self.0, self.1)
    }
}

impl FormatRow for i64 {
    fn spell(&self) -> String {
        self.to_string()
    }
}

impl FormatRow for usize {
    fn spell(&self) -> String {
        self.to_string()
    }
}
