//! Writes the standard workload as Avro, with the `apache-avro` crate.

use std::fs::File;
use std::io;
use std::path::Path;

use apache_avro::types::Value;
use apache_avro::{Schema, Writer};

use crate::workload::Workload;

pub(super) const SCHEMA: &str = r#"{"type": "record", "name": "Click", "fields": [
    {"name": "click_id", "type": "string"}, {"name": "ad_id", "type": "string"},
    {"name": "ts", "type": {"type": "long", "logicalType": "timestamp-millis"}},
    {"name": "country", "type": "string"}, {"name": "device", "type": "string"},
    {"name": "user_id", "type": ["null", "string"]}, {"name": "ip", "type": ["null", "string"]}]}"#;

/// Returns one row of the workload, which is given as JSON, as a value of [`SCHEMA`].
pub(super) fn record(json: &[u8]) -> io::Result<Value> {
    let serde_json::Value::Object(members) = serde_json::from_slice(json)? else {
        return Err(io::Error::other("a row of the workload is no object"));
    };
    let field = |(name, value): (String, serde_json::Value)| {
        let text = || Value::String(value.as_str().unwrap_or_default().to_owned());
        let value = match name.as_str() {
            "ts" => Value::TimestampMillis(value.as_i64().unwrap_or_default()),
            "user_id" | "ip" => Value::Union(1, text().into()),
            _ => text(),
        };
        (name, value)
    };
    Ok(Value::Record(members.into_iter().map(field).collect()))
}

/// Writes a container file without compression.
pub(super) fn write_file(workload: &Workload, path: &Path) -> io::Result<()> {
    let (schema, mut json) = (Schema::parse_str(SCHEMA).map_err(io::Error::other)?, Vec::new());
    let mut writer = Writer::new(&schema, File::create(path)?).map_err(io::Error::other)?;
    for row in 0..workload.clicks {
        json.clear();
        workload.write_rows(row..row + 1, &mut json)?;
        writer.unvalidated_append_value(record(&json)?).map_err(io::Error::other)?;
    }
    writer.into_inner().map(drop).map_err(io::Error::other)
}
