//! Fetches the schemas of messages from a registry that has the API of Confluent's.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;

use super::problem::KafkaProblem;
use crate::formats::{MessageSchema, SchemaText};
use crate::http::{Endpoint, encode};

const TIMEOUT: Duration = Duration::from_secs(10);

/// The most schemas that one schema may refer to, directly or not.
const MAX_REFERENCES: usize = 200;

/// The most answers that are remembered. Past it, all are fetched again as they are needed.
const MAX_CACHED: usize = 10_000;

/// How long the answer that a schema does not exist is remembered.
const ABSENCE: Duration = Duration::from_secs(1);

/// The registry's error code for an id that no schema has.
const SCHEMA_NOT_FOUND: u32 = 40403;

/// What the registry says about a schema id.
#[derive(Clone)]
pub(crate) enum Lookup {
    Found(Arc<MessageSchema>),
    Unknown,
    /// The schema exists and cannot be parsed, for this reason.
    Unusable(String),
}

pub(crate) struct Registry {
    endpoint: Endpoint,
    /// By id, each answer and its time.
    cache: Mutex<HashMap<u32, (Lookup, Instant)>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Registered {
    schema: String,
    /// The registry leaves this out for Avro.
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    subject: String,
    version: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Refusal {
    error_code: u32,
    message: String,
}

impl Registry {
    pub(super) fn new(url: &str, ca_file: Option<&Path>) -> Result<Self, KafkaProblem> {
        Ok(Self {
            endpoint: Endpoint::new(url, ca_file, TIMEOUT).map_err(KafkaProblem)?,
            cache: Mutex::default(),
        })
    }

    /// Looks up the schema with this id. It fails if the registry does, which says nothing about the messages.
    pub(crate) fn schema(&self, id: u32) -> Result<Lookup, KafkaProblem> {
        match self.cache.lock().get(&id) {
            // The registry's ids are signed numbers.
            _ if id > i32::MAX as u32 => return Ok(Lookup::Unknown),
            Some((Lookup::Unknown, asked)) if asked.elapsed() > ABSENCE => {}
            Some((lookup, _)) => return Ok(lookup.clone()),
            None => {}
        }
        let fetch = || {
            let Some(registered) = self.get(&format!("/schemas/ids/{id}"))? else {
                return Ok(Lookup::Unknown);
            };
            let (language, mut references) =
                (registered.schema_type.as_deref().unwrap_or("AVRO"), Vec::new());
            if language != "JSON" {
                self.add_references(&registered, &mut Vec::new(), &mut references)?;
            }
            Ok(MessageSchema::parse(language, &registered.schema, &references)
                .map_or_else(Lookup::Unusable, |it| Lookup::Found(it.into())))
        };
        let schema = fetch().map_err(|cause: String| {
            KafkaProblem(format!("schema {id} cannot be had from the registry: {cause}"))
        })?;
        let mut cache = self.cache.lock();
        if cache.len() == MAX_CACHED {
            cache.clear();
        }
        cache.insert(id, (schema.clone(), Instant::now()));
        Ok(schema)
    }

    /// Adds the schemas that `schema` refers to, each once and after those that it refers to itself.
    fn add_references(
        &self,
        schema: &Registered,
        seen: &mut Vec<String>,
        texts: &mut Vec<SchemaText>,
    ) -> Result<(), String> {
        for Reference { name, subject, version } in schema.references.iter().flatten() {
            if seen.contains(name) {
                continue;
            } else if seen.len() == MAX_REFERENCES {
                return Err(format!("it refers to over {MAX_REFERENCES} others"));
            }
            seen.push(name.clone());
            let other =
                self.get(&format!("/subjects/{}/versions/{version}?deleted=true", encode(subject)))?;
            let other = other.ok_or_else(|| format!("it refers to {subject}, which the registry lacks"))?;
            self.add_references(&other, seen, texts)?;
            texts.push(SchemaText { name: name.clone(), text: other.schema });
        }
        Ok(())
    }

    fn get(&self, path: &str) -> Result<Option<Registered>, String> {
        let (status, body) = self.endpoint.call(path, None)?;
        let Refusal { error_code, message } = serde_json::from_str(&body).unwrap_or_default();
        let cure = match (status, serde_json::from_str(&body)) {
            (200, Ok(registered)) => return Ok(Some(registered)),
            (404, _) if error_code == SCHEMA_NOT_FOUND => return Ok(None),
            (401 | 403, _) => "; check the user:password@ in its URL",
            (..500, _) if error_code == 0 => "; check that the URL is a schema registry's",
            _ => "",
        };
        Err(format!(
            "{} answered {status} {:?}{cure}",
            self.endpoint,
            &message[..message.floor_char_boundary(200)]
        ))
    }
}
