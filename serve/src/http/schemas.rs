//! JSON objects whose fields depend on the request, and the OpenAPI schemas that describe them.
//!
//! The schemas are built from the same lists of dimensions and metrics as the rows themselves.

use clicktally_dataflow::{Dimension, Metric, Metrics};
use serde::Serialize;
use serde_json::Value;
use utoipa::openapi::schema::{ObjectBuilder, SchemaType, Type};
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

/// The name and the JSON type of each field of an object.
type Members = Vec<(&'static str, SchemaType)>;

// Defines wrappers of JSON values and their schemas. Each needs exactly one doc line, which becomes its description.
macro_rules! objects {
    ($(#[doc = $doc:literal] $name:ident = $members:expr;)+) => {$(
        #[doc = $doc]
        #[derive(Serialize)]
        pub(crate) struct $name(pub(crate) Value);

        impl ToSchema for $name {}

        impl PartialSchema for $name {
            fn schema() -> RefOr<Schema> {
                let object = ObjectBuilder::new().description(Some($doc.trim()));
                let members = $members.concat().into_iter();
                members.fold(object, |all, (name, of)| all.property(name, ObjectBuilder::new().schema_type(of))).into()
            }
        }
    )+};
}

objects! {
    /// The value of each requested dimension.
    DimensionValues = [dimensions()];
    /// The value of each requested metric. `cost` is a decimal number in a string.
    MetricValues = [metrics()];
    /// A row with the requested dimensions and metrics. In a stream of changes, `diff` is 1 (add) or -1 (remove).
    ResultRow = [dimensions(), metrics(), of("reason time arrived cause", [Type::String]), of("settled", [Type::Boolean]), of("diff epoch", [Type::Integer])];
    /// An event. Fields that it does not have are omitted.
    EventRow = [event()];
    /// A row of a diff file, the format in which corrections are posted.
    DiffRow = [event(), of("time cost block_ip block_user from to", [Type::String, Type::Number]), of("diff", [Type::Integer])];
}

impl DimensionValues {
    pub(crate) fn new(by: &[Dimension], values: impl IntoIterator<Item = impl Into<Value>>) -> Self {
        Self(by.iter().map(|it| it.word()).zip(values).collect())
    }
}

impl MetricValues {
    pub(crate) fn new(shown: &[Metric], metrics: &Metrics) -> Self {
        let value = |metric: Metric| match metric {
            Metric::Cost => Value::from(metrics.cost.to_string()),
            _ => Value::from(metrics.get(metric) as i64),
        };
        Self(shown.iter().map(|&metric| (metric.word(), value(metric))).collect())
    }
}

/// Returns a field for each of the space-separated `names`, whose value may have any of `types`.
fn of<const N: usize>(names: &'static str, types: [Type; N]) -> Members {
    let types = if let [only] = &types[..] { only.clone().into() } else { SchemaType::from_iter(types) };
    names.split(' ').map(|name| (name, types.clone())).collect()
}

fn dimensions() -> Members {
    Dimension::ALL.iter().flat_map(|it| of(it.word(), [Type::String])).collect()
}

fn metrics() -> Members {
    Metric::ALL
        .iter()
        .flat_map(|&it| of(it.word(), [if it == Metric::Cost { Type::String } else { Type::Integer }]))
        .collect()
}

fn event() -> Members {
    let texts =
        of("click_id event_id type pricing user_id ip user_agent exchange auction_id imp_id", [Type::String]);
    [
        dimensions(),
        texts,
        of("ts price fraud_score", [Type::String, Type::Number]),
        of("id_parts", [Type::Array]),
    ]
    .concat()
}
