//! A schema from a registry, in any of its three languages, which turns the messages that were written with it into JSON.

use super::avro::AvroSchema;
use super::protobuf::ProtobufSchema;

/// The text of a schema, and the name by which other schemas refer to it.
pub struct SchemaText {
    /// The name of an Avro type, or the path of a Protobuf file.
    pub name: String,
    /// The schema itself.
    pub text: String,
}

/// A parsed schema.
pub struct MessageSchema(Language);

enum Language {
    Avro(AvroSchema),
    Protobuf(ProtobufSchema),
    /// The messages are JSON already, so the schema is not needed.
    Json,
}

impl MessageSchema {
    /// Parses a schema in the `language` `AVRO`, `PROTOBUF` or `JSON`. Each of the `references` comes after those that
    /// it refers to itself.
    pub fn parse(language: &str, text: &str, references: &[SchemaText]) -> Result<Self, String> {
        Ok(Self(match language {
            "AVRO" => Language::Avro(AvroSchema::parse(
                text,
                &Vec::from_iter(references.iter().map(|it| &*it.text)),
            )?),
            "PROTOBUF" => Language::Protobuf(ProtobufSchema::parse(
                text,
                references.iter().map(|it| (&*it.name, &*it.text)),
            )?),
            "JSON" => Language::Json,
            _ => return Err(format!("its type is {language:?}, and not AVRO, PROTOBUF or JSON")),
        }))
    }

    /// Appends a message, without its framing, to a buffer as JSON.
    pub fn decode(&self, message: &[u8], out: &mut Vec<u8>) -> Result<(), String> {
        match &self.0 {
            Language::Avro(schema) => schema.decode(message, out),
            Language::Protobuf(schema) => schema.decode(message, out),
            Language::Json => {
                out.extend_from_slice(message);
                Ok(())
            }
        }
    }
}
