//! Turns one Avro value into JSON, by following its schema through its bytes. No tree of values is built on the way.
//!
//! A union is written as the value that it holds, and a logical type as its text, so that a record reads as the JSON
//! that a person would write for it.

use std::collections::{BTreeMap, HashMap};

use apache_avro::Schema;
use apache_avro::schema::{InnerDecimalSchema, Name, UuidSchema};
use clicktally_dataflow::Id;

use super::typed::{self, Json};

/// The most bytes of one block, or of the JSON of one value, whatever length damaged input claims.
pub(super) const MAX_BYTES: usize = 128 << 20;
/// The deepest nesting of a value. Only a schema that refers to itself can reach it.
const MAX_DEPTH: usize = 128;

/// The named types of a schema, which its references stand for.
pub(super) type Names = HashMap<Name, Schema>;

/// The reason that bytes are no value of a schema.
type Outcome<T> = Result<T, &'static str>;

pub(super) const WRONG_LENGTH: &str = "its length does not fit its schema";

/// Appends the JSON of the value at the start of `bytes` to `out`, and moves `bytes` past the value.
pub(super) fn to_json(bytes: &mut &[u8], schema: &Schema, names: &Names, out: &mut Vec<u8>) -> Outcome<()> {
    let mut decoder = Decoder { bytes, names, max_end: out.len() + MAX_BYTES };
    decoder.value(schema, 0, &mut Json(out))?;
    *bytes = decoder.bytes;
    Ok(())
}

/// Decodes a `long`, which is a zigzag varint, from the bytes that `next` gives.
#[inline]
pub(super) fn long(mut next: impl FnMut() -> Option<u8>) -> Outcome<i64> {
    let mut bits = 0u64;
    for shift in (0..64).step_by(7) {
        let byte = next().ok_or(WRONG_LENGTH)?;
        bits |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok((bits >> 1).cast_signed() ^ -(bits & 1).cast_signed());
        }
    }
    Err("a number has over 64 bits")
}

struct Decoder<'a, 'b> {
    bytes: &'b [u8],
    names: &'a Names,
    /// The length that the output may reach. A list of nulls takes no input, however long it is.
    max_end: usize,
}

impl<'b> Decoder<'_, 'b> {
    fn value(&mut self, schema: &Schema, depth: usize, json: &mut Json<'_>) -> Outcome<()> {
        if depth > MAX_DEPTH || json.0.len() > self.max_end {
            return Err("a value nests deeper than 128, or is over 128 MiB");
        }
        match schema {
            Schema::String => json.text(self.text()?),
            Schema::Int | Schema::Long => json.integer(self.long()?),
            Schema::Union(union) => {
                self.choice(union.variants()).and_then(|it| self.value(it, depth + 1, json))?
            }
            Schema::Ref { name } => {
                self.value(self.names.get(name).ok_or("a type is unknown")?, depth + 1, json)?
            }
            Schema::Record(record) => {
                json.0.push(b'{');
                for (index, field) in record.fields.iter().enumerate() {
                    json.0.extend((index > 0).then_some(b','));
                    json.text(&field.name);
                    json.0.push(b':');
                    self.value(&field.schema, depth + 1, json)?;
                }
                json.0.push(b'}');
            }
            Schema::Array(array) => {
                json.0.push(b'[');
                self.items(|decoder| {
                    decoder.value(&array.items, depth + 1, json).map(|()| json.0.push(b','))
                })?;
                json.0.pop_if(|last| *last == b',');
                json.0.push(b']');
            }
            Schema::Map(map) => {
                // The members are sorted, so that equal records give equal text for `--id-from content`.
                let (mut members, start) = (BTreeMap::new(), json.0.len());
                self.items(|decoder| {
                    let (key, from) = (decoder.text()?, json.0.len() - start);
                    decoder.value(&map.types, depth + 1, json)?;
                    members.insert(key, from..json.0.len() - start);
                    Ok(())
                })?;
                let values = json.0.split_off(start);
                json.object(members, |json, range| json.0.extend_from_slice(&values[range]));
            }
            Schema::Enum(names) => json.text(self.choice(&names.symbols)?),
            Schema::Null => json.0.extend_from_slice(b"null"),
            Schema::Boolean => match self.array()? {
                [byte @ (0 | 1)] => json.literal(byte == 1),
                _ => return Err("a boolean is neither 0 nor 1"),
            },
            Schema::Float => json.float(f32::from_le_bytes(self.array()?), f32::MANTISSA_DIGITS),
            Schema::Double => json.float(f64::from_le_bytes(self.array()?), f64::MANTISSA_DIGITS),
            Schema::Bytes => json.bytes(self.counted()?),
            Schema::Fixed(fixed) | Schema::Duration(fixed) => json.bytes(self.take(fixed.size)?),
            Schema::Decimal(decimal) => {
                let unscaled = match &decimal.inner {
                    InnerDecimalSchema::Bytes => self.counted()?,
                    InnerDecimalSchema::Fixed(fixed) => self.take(fixed.size)?,
                };
                json.quoted(typed::decimal_bytes(unscaled, decimal.scale as i64));
            }
            Schema::BigDecimal => {
                let mut parts = Decoder { bytes: self.counted()?, ..*self };
                json.quoted(typed::decimal_bytes(parts.counted()?, parts.long()?));
            }
            Schema::Uuid(UuidSchema::String) => json.text(self.text()?),
            Schema::Uuid(UuidSchema::Bytes) => {
                json.quoted(Id::Uuid(self.counted()?.try_into().or(Err(WRONG_LENGTH))?))
            }
            Schema::Uuid(UuidSchema::Fixed(_)) => json.quoted(Id::Uuid(self.array()?)),
            Schema::Date => json.quoted(typed::date(self.long()?.into())),
            Schema::TimeMillis => json.quoted(typed::time_of_day(self.nanos(1_000_000)?)),
            Schema::TimeMicros => json.quoted(typed::time_of_day(self.nanos(1000)?)),
            Schema::TimestampMillis => json.quoted(typed::time(self.nanos(1_000_000)?, true)),
            Schema::TimestampMicros => json.quoted(typed::time(self.nanos(1000)?, true)),
            Schema::TimestampNanos => json.quoted(typed::time(self.nanos(1)?, true)),
            Schema::LocalTimestampMillis => json.quoted(typed::time(self.nanos(1_000_000)?, false)),
            Schema::LocalTimestampMicros => json.quoted(typed::time(self.nanos(1000)?, false)),
            Schema::LocalTimestampNanos => json.quoted(typed::time(self.nanos(1)?, false)),
        }
        Ok(())
    }

    /// Calls `item` for each item of a list or a map. The items come in blocks, and a negative count means that the
    /// block's size in bytes follows.
    fn items(&mut self, mut item: impl FnMut(&mut Self) -> Outcome<()>) -> Outcome<()> {
        loop {
            let count = match self.long()? {
                0 => return Ok(()),
                count @ 1.. => count,
                negative => self.long().map(|_| negative)?,
            };
            (0..count.unsigned_abs()).try_for_each(|_| item(self))?;
        }
    }

    /// Reads the index of one of `choices`.
    fn choice<'c, T>(&mut self, choices: &'c [T]) -> Outcome<&'c T> {
        let index = usize::try_from(self.long()?).ok();
        index.and_then(|index| choices.get(index)).ok_or("a union or an enum has no such variant")
    }

    fn nanos(&mut self, unit_ns: i128) -> Outcome<i128> {
        Ok(i128::from(self.long()?) * unit_ns)
    }

    #[inline]
    fn long(&mut self) -> Outcome<i64> {
        long(|| self.bytes.split_off_first().copied())
    }

    #[inline]
    fn text(&mut self) -> Outcome<&'b str> {
        std::str::from_utf8(self.counted()?).or(Err("a string is not UTF-8"))
    }

    /// Reads a length, and as many bytes.
    #[inline]
    fn counted(&mut self) -> Outcome<&'b [u8]> {
        let length = self.long()?.try_into().or(Err(WRONG_LENGTH))?;
        self.take(length)
    }

    fn array<const N: usize>(&mut self) -> Outcome<[u8; N]> {
        self.take(N)?.try_into().or(Err(WRONG_LENGTH))
    }

    #[inline]
    fn take(&mut self, length: usize) -> Outcome<&'b [u8]> {
        self.bytes.split_off(..length).ok_or(WRONG_LENGTH)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn json(schema: &str, mut bytes: &[u8]) -> Outcome<String> {
        let mut out = Vec::new();
        to_json(&mut bytes, &Schema::parse_str(schema).unwrap(), &Names::new(), &mut out)?;
        assert_eq!(bytes, b"", "{schema}");
        Ok(String::from_utf8(out).unwrap())
    }

    #[test]
    fn each_encoding_of_the_specification() {
        let logical = |of: &str, name: &str| format!(r#"{{"type": "{of}", "logicalType": "{name}"}}"#);
        let fixed = |size, more| format!(r#"{{"type": "fixed", "name": "F", "size": {size}{more}}}"#);
        let cases: [(&str, &[u8], &str); 16] = [
            (r#""long""#, b"\x81\x01", "-65"),
            (r#""boolean""#, b"\x01", "true"),
            (r#""float""#, b"\0\0\xc0\x3f", r#""1.5""#),
            (r#""string""#, b"\x06a\"\n", r#""a\"\n""#),
            (r#""bytes""#, b"\x04\xff\0", r#""ff00""#),
            (r#"["null", "int"]"#, b"\x02\x06", "3"),
            (r#"{"type": "enum", "name": "E", "symbols": ["a", "b"]}"#, b"\x02", r#""b""#),
            (r#"{"type": "array", "items": "long"}"#, b"\x03\x04\x06\x36\x02\x01\0", "[3,27,-1]"),
            (r#"{"type": "array", "items": "long"}"#, b"\0", "[]"),
            (r#"{"type": "map", "values": "int"}"#, b"\x04\x02b\x02\x02a\x14\0", r#"{"a":10,"b":1}"#),
            (
                &fixed(2, r#", "logicalType": "decimal", "precision": 4, "scale": 2"#),
                b"\xff\x06",
                r#""-2.50""#,
            ),
            (
                &fixed(16, r#", "logicalType": "uuid""#),
                &[0x1a; 16],
                r#""1a1a1a1a-1a1a-1a1a-1a1a-1a1a1a1a1a1a""#,
            ),
            (&logical("bytes", "big-decimal"), b"\x06\x02\x19\x02", r#""2.5""#),
            (&logical("int", "date"), b"\x04", r#""1970-01-03""#),
            (&logical("long", "timestamp-micros"), b"\xd0\x0f", r#""1970-01-01T00:00:00.001Z""#),
            (&logical("long", "local-timestamp-millis"), b"\xd0\x0f", r#""1970-01-01T00:00:01""#),
        ];
        for (schema, bytes, expected) in cases {
            assert_eq!(json(schema, bytes).as_deref(), Ok(expected));
            assert_eq!(json(schema, &bytes[..bytes.len() - 1]), Err(WRONG_LENGTH), "{schema}");
        }
        assert!(json(r#"["null", "int"]"#, b"\x04").is_err() && json(r#""string""#, b"\x02\xff").is_err());
    }
}
