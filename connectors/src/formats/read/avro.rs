//! Reads Avro container files and messages as JSON. The `apache-avro` crate parses schemas and decompresses blocks, and
//! [`avro_datum`](super::avro_datum) decodes the values.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::schema::ResolvedSchema;
use apache_avro::types::Value;
use apache_avro::{Codec, Schema};

use super::avro_datum::{MAX_BYTES, Names, WRONG_LENGTH, long, to_json};
use super::compression::{Stream, damaged};
use super::guard::guarded;

pub(super) const MAGIC: &[u8] = b"Obj\x01";

/// About this many bytes of JSON are decoded at a time.
const LINES_BYTES: usize = 1 << 15;

/// Returns the records of a container file as JSON lines.
pub(super) fn json_lines(file: Stream) -> io::Result<Stream> {
    apache_avro::util::max_allocation_bytes(MAX_BYTES);
    let (mut file, mut marker, header) = (BufReader::new(file), [0; 16], Schema::map(Schema::Bytes).build());
    file.read_exact(&mut [0; MAGIC.len()])?;
    let header =
        guarded(|| GenericDatumReader::builder(&header).build()?.read_value(&mut file)).map_err(damaged)?;
    file.read_exact(&mut marker).map_err(damaged)?;
    let entry = |name| match if let Value::Map(entries) = &header { entries.get(name) } else { None } {
        Some(Value::Bytes(bytes)) => Some(String::from_utf8_lossy(bytes)),
        _ => None,
    };
    let schema = AvroSchema::parse(&entry("avro.schema").unwrap_or_default(), &[]).map_err(damaged)?;
    let codec = entry("avro.codec").unwrap_or("null".into());
    let codec = codec.parse().map_err(|_| damaged(format!("its codec {codec:?} is unknown")))?;
    Ok(Box::new(Container {
        file,
        schema,
        codec,
        marker,
        block: Vec::new(),
        decoded: 0,
        records: 0,
        lines: Cursor::default(),
    }))
}

struct Container {
    file: BufReader<Stream>,
    schema: AvroSchema,
    codec: Codec,
    /// The bytes that end each block.
    marker: [u8; 16],
    block: Vec<u8>,
    /// The bytes of `block` that have been decoded, and the number of records that remain in it.
    decoded: usize,
    records: u64,
    lines: Cursor<Vec<u8>>,
}

impl Container {
    /// Reads the next block, which may have no records.
    fn next_block(&mut self) -> io::Result<()> {
        let mut count = || {
            let number = long(|| self.file.by_ref().bytes().next()?.ok()).ok();
            let number = number.and_then(|it| usize::try_from(it).ok()).filter(|&it| it <= MAX_BYTES);
            number.ok_or_else(|| damaged("no block of up to 128 MiB starts where one should; was it cut, or joined to another file?"))
        };
        let (records, length, mut marker) = (count()?, count()?, [0; 16]);
        self.block.clear();
        self.file.by_ref().take(length as u64).read_to_end(&mut self.block)?;
        if self.file.read_exact(&mut marker).is_err() || marker != self.marker {
            return Err(damaged("a block does not end in the file's marker"));
        }
        (self.decoded, self.records) = (0, records as u64);
        guarded(|| self.codec.decompress(&mut self.block)).map_err(damaged)
    }
}

impl Read for Container {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.lines.fill_buf()?.is_empty() {
            if self.records == 0 {
                if self.decoded < self.block.len() {
                    return Err(damaged("a block has more bytes than its records take"));
                } else if self.file.fill_buf()?.is_empty() {
                    return Ok(0);
                }
                self.next_block()?;
            }
            self.lines.set_position(0);
            let (lines, mut rest) = (self.lines.get_mut(), &self.block[self.decoded..]);
            lines.clear();
            while self.records > 0 && lines.len() < LINES_BYTES {
                to_json(&mut rest, &self.schema.schema, &self.schema.names, lines).map_err(damaged)?;
                lines.push(b'\n');
                self.records -= 1;
            }
            self.decoded = self.block.len() - rest.len();
        }
        self.lines.read(buffer)
    }
}

/// The schema that some values were written with.
pub(super) struct AvroSchema {
    schema: Schema,
    names: Names,
}

impl AvroSchema {
    /// Parses a schema. `references` are the schemas that it refers to, each after those that it refers to itself.
    pub(super) fn parse(text: &str, references: &[&str]) -> Result<Self, String> {
        apache_avro::util::max_allocation_bytes(MAX_BYTES);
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
        let (schema, referred) = guarded(|| Schema::parse_str_with_list(&text, &references))?;
        let resolved =
            guarded(|| ResolvedSchema::new_with_schemata(referred.iter().chain([&schema]).collect()))?;
        let names =
            resolved.get_names().iter().map(|(name, &schema)| (name.clone(), schema.clone())).collect();
        Ok(Self { schema, names })
    }

    /// Appends a message to a buffer as JSON.
    pub(super) fn decode(&self, mut message: &[u8], out: &mut Vec<u8>) -> Result<(), String> {
        to_json(&mut message, &self.schema, &self.names, out)?;
        if message.is_empty() { Ok(()) } else { Err(WRONG_LENGTH.into()) }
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
        AvroSchema::parse(schema, &[]).unwrap().decode(b"\0\x022\x022", &mut json).unwrap();
        assert_eq!(json, br#"{"a":"","b":"0.50","c":"5"}"#);
    }

    #[test]
    fn a_block_without_records_does_not_end_the_file() {
        let marker = [7; 16];
        let parts: [&[u8]; 8] = [
            b"Obj\x01\x02\x16avro.schema\x0c\"long\"\0",
            &marker,
            b"\x02\x02\x02",
            &marker,
            b"\0\0",
            &marker,
            b"\x04\x04\x04\x06",
            &marker,
        ];
        let read = |file: &[u8]| io::read_to_string(json_lines(Box::new(Cursor::new(file.to_vec())))?);
        let file = parts.concat();
        assert_eq!(read(&file).unwrap(), "1\n2\n3\n");
        assert!((1..20).all(|cut| read(&file[..file.len() - cut]).is_err()));
    }
}
