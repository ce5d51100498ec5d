//! Decodes Protobuf messages in Confluent's framing into JSON, with a schema that is compiled at run time.

use std::collections::{BTreeMap, HashMap};

use base64::Engine;
use prost_reflect::prost::encoding::decode_varint;
use prost_reflect::{
    DynamicMessage, FieldDescriptor, FileDescriptor, Kind, MapKey, MessageDescriptor, ReflectMessage, Value,
};
use protox::file::{File, FileResolver, GoogleFileResolver};

use super::guard::guarded;
use super::typed::{self, Json};

/// The name under which a schema itself is compiled.
const MAIN_FILE: &str = "the-registered-schema.proto";

/// The parts that matter of the files that a registry knows without a reference, besides those of `google/protobuf`.
const BUILT_IN: [(&str, &str); 9] = [
    (
        "confluent/meta.proto",
        r#"package confluent; import "google/protobuf/descriptor.proto";
        message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }"#,
    ),
    (
        "confluent/type/decimal.proto",
        "package confluent.type; message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }",
    ),
    (
        "google/type/date.proto",
        "package google.type; message Date { int32 year = 1; int32 month = 2; int32 day = 3; }",
    ),
    ("google/type/datetime.proto", "package google.type; message TimeZone { string id = 1; }
        message DateTime { int32 year = 1; int32 month = 2; int32 day = 3; int32 hours = 4; int32 minutes = 5; int32 seconds = 6; }"),
    ("google/type/postal_address.proto", "package google.type; message PostalAddress { string region_code = 2; }"),
    ("google/type/decimal.proto", "package google.type; message Decimal { string value = 1; }"),
    (
        "google/type/latlng.proto",
        "package google.type; message LatLng { double latitude = 1; double longitude = 2; }",
    ),
    (
        "google/type/money.proto",
        "package google.type; message Money { string currency_code = 1; int64 units = 2; int32 nanos = 3; }",
    ),
    (
        "google/type/timeofday.proto",
        "package google.type; message TimeOfDay { int32 hours = 1; int32 minutes = 2; int32 seconds = 3; int32 nanos = 4; }",
    ),
];

pub(super) struct ProtobufSchema(FileDescriptor);

impl ProtobufSchema {
    /// Compiles a schema. `imports` has the path and the text of each file that it refers to.
    pub(super) fn parse<'a>(
        text: &'a str,
        imports: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, String> {
        let built_in =
            BUILT_IN.map(|(name, text)| (name.to_owned(), format!(r#"syntax = "proto3"; {text}"#)));
        let given = imports.chain([(MAIN_FILE, text)]).map(|(name, text)| (name.to_owned(), text.to_owned()));
        let mut compiler =
            protox::Compiler::with_file_resolver(Files(built_in.into_iter().chain(given).collect()));
        let pool = guarded(|| compiler.open_file(MAIN_FILE).map(|it| it.descriptor_pool()))?;
        pool.get_file_by_name(MAIN_FILE).map(Self).ok_or_else(|| "it did not compile".into())
    }

    /// Appends a message as JSON. The message starts with the indexes that say which of the file's types it has.
    pub(super) fn decode(&self, mut message: &[u8], out: &mut Vec<u8>) -> Result<(), String> {
        let descriptor = self.take_type(&mut message).ok_or("it names a type that its schema lacks")?;
        let message = DynamicMessage::decode(descriptor, message).map_err(|error| error.to_string())?;
        write_message(&mut Json(out), &message);
        Ok(())
    }

    /// Takes a count and that many indexes, each a zigzag varint. A count of 0 stands for the file's first type.
    fn take_type(&self, bytes: &mut &[u8]) -> Option<MessageDescriptor> {
        let mut number = || usize::try_from(decode_varint(bytes).ok().filter(|it| it % 2 == 0)? / 2).ok();
        let count = number()?;
        let outermost = self.0.messages().nth(if count == 0 { 0 } else { number()? })?;
        (1..count).try_fold(outermost, |outer, _| outer.child_messages().nth(number()?))
    }
}

/// The files that a schema may import, by path.
struct Files(HashMap<String, String>);

impl FileResolver for Files {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        let Some(text) = self.0.get(name).filter(|_| !name.starts_with("google/protobuf/")) else {
            return GoogleFileResolver::new().open_file(name);
        };
        // Clients register a compiled file in base64, and some registries hand it back as it came.
        let Ok(compiled) = base64::prelude::BASE64_STANDARD.decode(text) else {
            return File::from_source(name, text);
        };
        let mut file = File::decode_file_descriptor_proto(&compiled[..])
            .map_err(protox::Error::new)?
            .file_descriptor_proto()
            .clone();
        file.name = Some(name.into());
        Ok(File::from_file_descriptor_proto(file))
    }
}

fn write_message(json: &mut Json<'_>, message: &DynamicMessage) {
    let descriptor = message.descriptor();
    let get = |name: &str| message.get_field_by_name(name).map_or(Value::I64(0), |value| value.into_owned());
    let number = |name: &str| get(name).as_i64().or(get(name).as_i32().map(Into::into)).map_or(0, i128::from);
    match descriptor.full_name() {
        "google.protobuf.Timestamp" => {
            json.quoted(typed::time(number("seconds") * 1_000_000_000 + number("nanos"), true))
        }
        "google.type.Money" => {
            json.quoted(typed::decimal(number("units") * 1_000_000_000 + number("nanos"), 9))
        }
        "confluent.type.Decimal" => {
            json.quoted(typed::decimal_bytes(
                get("value").as_bytes().map_or(&[], |it| it),
                number("scale") as i64,
            ));
        }
        // These types only wrap one value, or one of several.
        name if name == "google.type.Decimal"
            || name.starts_with("google.protobuf.")
                && (name.ends_with("Value") || name.ends_with("Struct")) =>
        {
            let field = message.fields().next().map(|it| it.0).or(descriptor.fields().next());
            match field.filter(|field| field.name() != "null_value") {
                Some(field) => write(json, &message.get_field(&field), &field.kind()),
                None => json.literal("null"),
            }
        }
        _ => {
            let fields = descriptor.fields().filter(|field| is_given(message, field));
            json.object(fields.map(|field| (field.name().to_owned(), field)), |json, field| {
                write(json, &message.get_field(&field), &field.kind());
            });
        }
    }
}

/// Returns whether a field is written. Protobuf cannot tell a default from a value that was never set. A zero would make
/// every unset id the same id, so it counts as missing, whereas `false`, an enum's first value and an empty list count.
fn is_given(message: &DynamicMessage, field: &FieldDescriptor) -> bool {
    message.has_field(field)
        || (!field.supports_presence()
            && (field.is_list() || matches!(field.kind(), Kind::Bool | Kind::Enum(_))))
}

fn write(json: &mut Json<'_>, value: &Value, kind: &Kind) {
    match value {
        Value::Bool(value) => json.literal(value),
        Value::I32(value) => json.integer(*value),
        Value::I64(value) => json.integer(*value),
        Value::U32(value) => json.integer(*value),
        Value::U64(value) => json.integer(*value),
        Value::F32(value) => json.float(*value, f32::MANTISSA_DIGITS),
        Value::F64(value) => json.float(*value, f64::MANTISSA_DIGITS),
        Value::String(text) => json.text(text),
        Value::Bytes(bytes) => json.bytes(bytes),
        Value::EnumNumber(number) => match kind.as_enum().and_then(|it| it.get_value(*number)) {
            Some(value) if *number == 0 && value.name().ends_with("UNSPECIFIED") => json.literal("null"),
            Some(value) => json.text(value.name()),
            None => json.integer(*number),
        },
        Value::Message(message) => write_message(json, message),
        Value::List(items) => json.list(items, |json, item| write(json, item, kind)),
        Value::Map(members) => {
            let kind = kind.as_message().map_or(Kind::String, |entry| entry.map_entry_value_field().kind());
            let members = BTreeMap::from_iter(members.iter().map(|(key, value)| (key_text(key), value)));
            json.object(members, |json, value| write(json, value, &kind));
        }
    }
}

fn key_text(key: &MapKey) -> String {
    match key {
        MapKey::Bool(key) => key.to_string(),
        MapKey::I32(key) => key.to_string(),
        MapKey::I64(key) => key.to_string(),
        MapKey::U32(key) => key.to_string(),
        MapKey::U64(key) => key.to_string(),
        MapKey::String(key) => key.clone(),
    }
}
