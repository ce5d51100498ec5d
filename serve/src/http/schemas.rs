//! JSON objects whose fields depend on the request, and the OpenAPI schemas that describe them.
//!
//! The schemas are built from the same lists of dimensions and metrics as the rows themselves.

use clicktally_dataflow::{By, CURRENCY, Dimension, Measure, Metric, Metrics, Money};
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
    /// The value of each requested metric. Money is a decimal number in a string, and a ratio without a divisor is null.
    MetricValues = [metrics()];
    /// A row with the requested dimensions and metrics. In a stream of changes, `diff` is 1 (add) or -1 (remove).
    ResultRow = [dimensions(), metrics(), of("reason time arrived cause invoice", [Type::String]), of("settled", [Type::Boolean]), of("diff epoch", [Type::Integer])];
    /// An event. Fields that it does not have are omitted. Declared dimensions and kept fields are further texts.
    EventRow = [event()];
    /// A row of the catalog. Declared dimensions are further texts.
    CatalogRow = [of("ad_id from campaign_id advertiser_id pricing currency", [Type::String]), of("price", [Type::String, Type::Number, Type::Null])];
    /// A row of a diff file, the format in which corrections are posted.
    DiffRow = [event(), of("time cost block_ip block_user from to", [Type::String, Type::Number]), of("diff", [Type::Integer])];
}

impl DimensionValues {
    pub(crate) fn new(by: &[By], values: impl IntoIterator<Item = impl Into<Value>>) -> Self {
        Self(by.iter().map(|it| it.word()).zip(values).collect())
    }
}

impl MetricValues {
    pub(crate) fn new(shown: &[Metric], metrics: &Metrics) -> Self {
        Self::of(shown.iter().copied().map(Measure::Sum), metrics)
    }

    pub(crate) fn of(shown: impl IntoIterator<Item = Measure>, metrics: &Metrics) -> Self {
        let value = |measure: Measure, value: i128| match measure {
            Measure::Sum(metric) if metric != Metric::Cost => Value::from(value as i64),
            Measure::Ratio(ratio) if !ratio.is_money() => Value::from(value as f64 / 1e9),
            _ => Value::from(Money::from_nanos(value).to_string()),
        };
        Self(
            shown
                .into_iter()
                .map(|it| (it.word(), Value::from(it.of(metrics).map(|sum| value(it, sum)))))
                .collect(),
        )
    }

    /// Returns the values without those that come from the cost, unless that is in one currency.
    pub(crate) fn if_one_currency(mut self, currencies: usize) -> Self {
        let is_money =
            |name: &str| name.parse::<Measure>().is_ok_and(|it| it.sums().any(|sum| sum == Metric::Cost));
        self.0
            .as_object_mut()
            .into_iter()
            .for_each(|all| all.retain(|name, _| currencies <= 1 || !is_money(name)));
        self
    }
}

/// Returns a field for each of the space-separated `names`, whose value may have any of `types`.
fn of<const N: usize>(names: &'static str, types: [Type; N]) -> Members {
    let types = if let [only] = &types[..] { only.clone().into() } else { SchemaType::from_iter(types) };
    names.split(' ').map(|name| (name, types.clone())).collect()
}

fn dimensions() -> Members {
    Dimension::ALL
        .iter()
        .map(|it| it.word())
        .chain([CURRENCY])
        .flat_map(|name| of(name, [Type::String]))
        .collect()
}

fn metrics() -> Members {
    Metric::ALL
        .iter()
        .flat_map(|&it| of(it.word(), [if it == Metric::Cost { Type::String } else { Type::Integer }]))
        .chain(of("ctr cvr", [Type::Number, Type::Null]))
        .chain(of("cpc ecpm", [Type::String, Type::Null]))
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
