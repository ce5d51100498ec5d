//! Decodes Avro, from container files and from messages, into JSON.
//!
//! A union is written as the value that it holds, and a logical type as its text, so that a record reads as the JSON
//! that a person would write for it.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Cursor, Read};

use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::schema::{Name, ResolvedSchema};
use apache_avro::types::Value;
use apache_avro::{Reader, Schema};

use super::compression::{Stream, damaged};
use super::guard::guarded;
use super::typed::{self, Json};

pub(super) const MAGIC: &[u8] = b"Obj\x01";

/// The most that the decoder allocates for one block, text or list, whatever length damaged input claims.
const MAX_ALLOCATION_BYTES: usize = 128 << 20;

/// The named types of a schema, which its references stand for.
type Names = HashMap<Name, Schema>;

/// Returns the records of a container file as JSON lines.
pub(super) fn json_lines(file: Stream) -> io::Result<Stream> {
    apache_avro::util::max_allocation_bytes(MAX_ALLOCATION_BYTES);
    let records = guarded(|| Reader::new(file)).map_err(damaged)?;
    let schema = records.writer_schema().clone();
    let names = names(vec![&schema]).map_err(damaged)?;
    Ok(Box::new(Container { records, schema, names, line: Cursor::default() }))
}

struct Container {
    records: Reader<'static, Stream>,
    schema: Schema,
    names: Names,
    /// The unread part of the latest record.
    line: Cursor<Vec<u8>>,
}

impl Read for Container {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.line.position() == self.line.get_ref().len() as u64
            && let Some(record) = guarded(|| self.records.next().transpose()).map_err(damaged)?
        {
            self.line.set_position(0);
            let line = self.line.get_mut();
            line.clear();
            write(&mut Json(line), &record, &self.schema, &self.names);
            line.push(b'\n');
        }
        self.line.read(buffer)
    }
}

/// The schema that some messages were written with.
pub(super) struct AvroSchema {
    /// The schemas that are referred to, and then the schema itself.
    schemas: Vec<Schema>,
    names: Names,
}

impl AvroSchema {
    /// Parses a schema. `references` are the schemas that it refers to, each after those that it refers to itself.
    pub(super) fn parse(text: &str, references: &[&str]) -> Result<Self, String> {
        apache_avro::util::max_allocation_bytes(MAX_ALLOCATION_BYTES);
        let lenient = |text: &str| {
            let mut schema = serde_json::from_str(text)?;
            relax(&mut schema);
            Ok::<_, serde_json::Error>(schema.to_string())
        };
        let (text, references) = guarded(|| {
            Ok::<_, serde_json::Error>((
                lenient(text)?,
                references.iter().map(|it| lenient(it)).collect::<Result<Vec<_>, _>>()?,
            ))
        })?;
        let (schema, mut schemas) = guarded(|| Schema::parse_str_with_list(&text, &references))?;
        schemas.push(schema);
        Ok(Self { names: names(schemas.iter().collect())?, schemas })
    }

    /// Returns a function that appends a message to a buffer as JSON. Making it is slow, so use it for many messages.
    pub(super) fn decoder(&self) -> impl Fn(&[u8], &mut Vec<u8>) -> Result<(), String> {
        let schema = self.schemas.last().expect("`parse` adds the schema");
        let reader = GenericDatumReader::builder(schema)
            .writer_schemata(self.schemas.iter().collect())
            .and_then(|it| it.build());
        move |mut message, out| {
            let reader = reader.as_ref().map_err(ToString::to_string)?;
            // The decoder takes the end of its input for a null, so a spare byte shows whether it read past the message.
            let mut spare = &[0][..];
            let value = guarded(|| reader.read_value(&mut message.by_ref().chain(&mut spare)))?;
            if spare.is_empty() || !message.is_empty() {
                return Err("its length does not fit its schema".into());
            }
            write(&mut Json(out), &value, schema, &self.names);
            Ok(())
        }
    }
}

/// Rewrites what registries accept in a schema and the decoder does not, without changing how values are encoded.
fn relax(schema: &mut serde_json::Value) {
    use serde_json::Value::{Array, Object, String};
    match schema {
        String(name) => *name = name.replace('-', "_"),
        Array(parts) => parts.iter_mut().for_each(relax),
        Object(members) => {
            // A default serves only readers of another schema. A UUID is its text, even where it is empty.
            members.remove("default");
            if members.get("type").is_some_and(|it| it == "string") {
                members.remove("logicalType");
            }
            let is_connects =
                members.get("connect.name").is_some_and(|it| it == "org.apache.kafka.connect.data.Decimal");
            if let Some(scale) = members
                .get("connect.parameters")
                .and_then(|it| it["scale"].as_str()?.parse::<u32>().ok())
                .filter(|_| is_connects)
            {
                members.extend([("logicalType".into(), "decimal".into()), ("scale".into(), scale.into())]);
            }
            if members.get("logicalType").is_some_and(|it| it == "decimal") && !members.contains_key("size") {
                members.insert("precision".into(), 1000.into());
            }
            let is_named =
                |key: &str| ["name", "namespace", "type", "fields", "items", "values"].contains(&key);
            members.iter_mut().filter(|(key, _)| is_named(key)).for_each(|(_, part)| relax(part));
        }
        _ => {}
    }
}

fn names(schemas: Vec<&Schema>) -> Result<Names, String> {
    let resolved = guarded(|| ResolvedSchema::new_with_schemata(schemas))?;
    Ok(resolved.get_names().iter().map(|(name, &schema)| (name.clone(), schema.clone())).collect())
}

/// Writes a value. The schema is followed alongside it, because only the schema has the scale of a decimal.
fn write(json: &mut Json<'_>, value: &Value, schema: &Schema, names: &Names) {
    let time = |value: &i64, unit_ns: i128, is_utc| typed::time(i128::from(*value) * unit_ns, is_utc);
    match (value, schema) {
        (_, Schema::Ref { name }) => write(json, value, names.get(name).unwrap_or(&Schema::Null), names),
        (Value::Record(values), Schema::Record(record)) => {
            let members = values
                .iter()
                .zip(&record.fields)
                .map(|((name, value), field)| (name, (value, &field.schema)));
            json.object(members, |json, (value, schema)| write(json, value, schema, names));
        }
        (Value::Union(index, value), Schema::Union(union)) => {
            write(json, value, union.variants().get(*index as usize).unwrap_or(&Schema::Null), names);
        }
        (Value::Array(items), Schema::Array(array)) => {
            json.list(items, |json, item| write(json, item, &array.items, names))
        }
        // The members are sorted, so that equal records give equal text for `--id-from content`.
        (Value::Map(members), Schema::Map(map)) => {
            json.object(BTreeMap::from_iter(members), |json, value| write(json, value, &map.types, names));
        }
        (Value::Decimal(value), Schema::Decimal(decimal)) => {
            json.quoted(typed::decimal_bytes(
                &Vec::try_from(value).unwrap_or_default(),
                decimal.scale as i64,
            ));
        }
        (Value::BigDecimal(value), _) => {
            let (unscaled, scale) = value.as_bigint_and_exponent();
            json.quoted(typed::decimal_bytes(&unscaled.to_signed_bytes_be(), scale));
        }
        (Value::Boolean(value), _) => json.literal(value),
        (Value::Int(value), _) => json.integer(*value),
        (Value::Long(value), _) => json.integer(*value),
        (Value::Float(value), _) => json.float(*value, f32::MANTISSA_DIGITS),
        (Value::Double(value), _) => json.float(*value, f64::MANTISSA_DIGITS),
        (Value::String(text) | Value::Enum(_, text), _) => json.text(text),
        (Value::Bytes(bytes) | Value::Fixed(_, bytes), _) => json.bytes(bytes),
        (Value::Uuid(uuid), _) => json.quoted(uuid),
        (Value::Date(days), _) => json.quoted(typed::date((*days).into())),
        (Value::TimeMillis(value), _) => json.quoted(typed::time_of_day(i128::from(*value) * 1_000_000)),
        (Value::TimeMicros(value), _) => json.quoted(typed::time_of_day(i128::from(*value) * 1000)),
        (Value::TimestampMillis(value), _) => json.quoted(time(value, 1_000_000, true)),
        (Value::TimestampMicros(value), _) => json.quoted(time(value, 1000, true)),
        (Value::TimestampNanos(value), _) => json.quoted(time(value, 1, true)),
        (Value::LocalTimestampMillis(value), _) => json.quoted(time(value, 1_000_000, false)),
        (Value::LocalTimestampMicros(value), _) => json.quoted(time(value, 1000, false)),
        (Value::LocalTimestampNanos(value), _) => json.quoted(time(value, 1, false)),
        (Value::Duration(duration), _) => json.bytes(&<[u8; 12]>::from(*duration)),
        // Besides a null, this leaves only pairs of a value and a schema that the decoder never gives.
        _ => json.literal("null"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schema_that_only_a_lenient_registry_takes() {
        let schema = r#"{"type": "record", "name": "Click", "namespace": "ad-server", "fields": [
            {"name": "a", "type": {"type": "string", "logicalType": "uuid"}, "default": null},
            {"name": "b", "type": {"type": "bytes", "logicalType": "decimal", "scale": 2}},
            {"name": "c", "type": {"type": "bytes", "connect.name": "org.apache.kafka.connect.data.Decimal",
                "connect.parameters": {"scale": "1"}}}]}"#;
        let mut json = Vec::new();
        AvroSchema::parse(schema, &[]).unwrap().decoder()(b"\0\x022\x022", &mut json).unwrap();
        assert_eq!(json, br#"{"a":"","b":"0.50","c":"5"}"#);
    }
}
