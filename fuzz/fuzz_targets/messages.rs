//! Fuzzes the decoders of Avro and Protobuf messages. Whatever they accept must come out as valid JSON.
#![no_main]

use std::sync::LazyLock;

use clicktally_connectors::MessageSchema;

const AVRO: &str = r#"{"type": "record", "name": "A", "fields": [
    {"name": "a", "type": ["null", "string", "double", "bytes", {"type": "map", "values": "A"}]},
    {"name": "b", "type": ["null", {"type": "long", "logicalType": "timestamp-micros"}, {"type": "int", "logicalType": "date"}]},
    {"name": "c", "type": {"type": "array", "items": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}}}]}"#;

const PROTOBUF: &str = r#"syntax = "proto3";
    import "google/protobuf/timestamp.proto"; import "google/protobuf/struct.proto"; import "confluent/type/decimal.proto";
    message A {
        enum E { E_UNSPECIFIED = 0; ONE = 1; }
        message B { repeated float a = 1; }
        string a = 1; bytes b = 2; E c = 3; map<int32, A> d = 4; B e = 5;
        google.protobuf.Timestamp f = 6; google.protobuf.Struct g = 7; confluent.type.Decimal h = 8;
    }"#;

static SCHEMAS: LazyLock<[MessageSchema; 2]> = LazyLock::new(|| {
    [("AVRO", AVRO), ("PROTOBUF", PROTOBUF)]
        .map(|(kind, text)| MessageSchema::parse(kind, text, &[]).unwrap())
});

libfuzzer_sys::fuzz_target!(|message: &[u8]| {
    for schema in &*SCHEMAS {
        let mut json = Vec::new();
        if schema.decode(message, &mut json).is_ok() {
            serde_json::from_slice::<&serde_json::value::RawValue>(&json).unwrap();
        }
    }
});
