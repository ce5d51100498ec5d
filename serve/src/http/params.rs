//! Validates a request's query string, and turns it into typed parameters and queries.
//!
//! Every query built here is restricted to the caller's advertiser, if their token is limited to one.

use std::str::FromStr;

use clicktally_connectors::{Declarations, QueryParams};
use clicktally_dataflow::{ALL_TIME, By, CURRENCY, Dimension, Minute, QueryRequest, UnknownWord};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::access::Caller;
use super::error::{ApiError, Code};

/// The decoded parameters of a request, with the restriction that the caller's token puts on queries.
pub(crate) struct Params {
    pairs: Vec<(String, String)>,
    pub(crate) caller: Caller,
    declarations: Declarations,
}

impl Params {
    /// Parses a query string. Refuses a name that is not in `known`, and a repeated name unless it is a filter. A
    /// route that filters by every built-in dimension also does by the currency and the declared ones.
    pub(crate) fn parse(
        query: &str,
        known: &[String],
        caller: Caller,
        declarations: &Declarations,
    ) -> Result<Self, ApiError> {
        let takes_all = known.iter().any(|name| name == Dimension::Device.word());
        let declared = || declarations.dimensions.iter().map(|it| it.name()).filter(|_| takes_all);
        let is_declared = |name: &str| declared().any(|it| it.eq_ignore_ascii_case(name));
        // Check for UTF-8 first, because lossy decoding would turn different invalid bytes into the same U+FFFD.
        percent_encoding::percent_decode_str(query)
            .decode_utf8()
            .map_err(|_| Code::BadParameter.because("the parameters are not UTF-8"))?;
        let pairs: Vec<(String, String)> = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        for (index, (name, _)) in pairs.iter().enumerate() {
            if !known.contains(name) && !is_declared(name) {
                let takes = if known.is_empty() {
                    "none".into()
                } else {
                    Vec::from_iter(known.iter().map(String::as_str).chain(declared())).join(", ")
                };
                return Err(Code::BadParameter
                    .because(format!("unknown parameter {name:?}; this route takes {takes}")));
            }
            let is_filter =
                name.parse::<Dimension>().is_ok() || is_declared(name) || (takes_all && name == CURRENCY);
            if !is_filter && pairs[..index].iter().any(|(other, _)| other == name) {
                return Err(Code::BadParameter.because(format!("{name} is given twice")));
            }
        }
        Ok(Self { pairs, caller, declarations: declarations.clone() })
    }

    /// Returns a text that is the same for two requests only if they have the same parameters and see the same rows.
    pub(crate) fn identity(&self) -> String {
        format!("{:?} {:?}", std::collections::BTreeSet::from_iter(&self.pairs), self.caller.advertiser)
    }

    /// Returns the name of the caller's token, to log with a change.
    pub(crate) fn by(&self) -> Option<String> {
        self.caller.name.clone()
    }

    /// Returns whether the caller may see the data of every advertiser.
    pub(crate) fn sees_all(&self) -> bool {
        self.caller.advertiser.is_none()
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.pairs.iter().find(|(other, _)| other == name).map(|(_, value)| value.as_str())
    }

    /// Returns how many times a parameter is given.
    pub(crate) fn count(&self, name: &str) -> usize {
        self.pairs.iter().filter(|(other, _)| other == name).count()
    }

    /// Reads a route's own parameters into its request type, checking each against its OpenAPI description.
    pub(crate) fn typed<T: DeserializeOwned>(&self, described: &[Value]) -> Result<T, ApiError> {
        let mut members = Map::new();
        for parameter in described {
            let name = parameter["name"].as_str().unwrap_or_default();
            let Some(text) = self.get(name) else { continue };
            let value = typed_value(text, &parameter["schema"]);
            members.insert(
                name.into(),
                value.map_err(|cure| Code::BadParameter.because(format!("{name}: give {cure}")))?,
            );
        }
        serde_json::from_value(members.into()).map_err(|error| Code::BadParameter.because(error))
    }

    /// Returns the shared query parameters as unparsed text.
    pub(crate) fn words(&self) -> QueryParams {
        let [from, to, last, step, by, tz, metrics, fill, per] =
            ["from", "to", "last", "step", "by", "tz", "metrics", "fill", "per"]
                .map(|name| self.get(name).map(str::to_owned));
        // A `+` in a UTC offset that the client did not escape was decoded as a space, so restore it.
        let tz = tz.map(|zone| zone.replace(' ', "+"));
        let [from, to] = [from, to].map(|time| {
            time.map(
                |it| if it.contains('T') && !it.ends_with(['C', 'T']) { it.replace(' ', "+") } else { it },
            )
        });
        let filters = self.pairs.iter().filter_map(|(name, value)| Some((name.parse().ok()?, value.clone())));
        let is_extra =
            |(name, _): &&(String, String)| matches!(self.declarations.column(name), Ok(By::Extra(_)));
        let (named_filters, declarations) =
            (self.pairs.iter().filter(is_extra).cloned().collect(), self.declarations.clone());
        QueryParams {
            from,
            to,
            last,
            step,
            by,
            tz,
            metrics,
            fill,
            filters: filters.collect(),
            named_filters,
            per,
            declarations,
        }
    }

    /// Parses `words` into a query, restricted to the caller's advertiser if their token is limited to one. Every query
    /// must be built here, because this is what keeps advertisers from seeing each other's rows.
    pub(crate) fn question(&self, words: &QueryParams) -> Result<QueryRequest, ApiError> {
        let mut question = words.parse()?;
        if let Some(advertiser) = &self.caller.advertiser {
            question.filter.require(Dimension::AdvertiserId, [advertiser.clone()]);
        }
        Ok(question)
    }

    /// Returns the time series query of `/v1/counts`, and its step. The default step depends on the range's length.
    pub(crate) fn series(&self, now: Minute) -> Result<(QueryRequest, String), ApiError> {
        let mut words = self.ranged_words();
        if words.per.is_some() {
            return Err(Code::BadParameter.because("per goes with top; use by"));
        }
        if words.step.is_none() {
            let minutes = words.parse()?.window.at(now);
            let end = if minutes.end == ALL_TIME.end { now } else { minutes.end };
            words.step = Some(match end.saturating_sub(minutes.start) {
                0..360 => "1m".into(),
                360..10_080 => "1h".into(),
                _ => "1d".into(),
            });
        }
        Ok((self.question(&words)?, words.step.unwrap_or_default()))
    }

    /// Returns the query of a top list, which ranks by `metric` if that is given.
    pub(crate) fn ranking(&self, metric: Option<String>) -> Result<QueryRequest, ApiError> {
        let mut words = self.ranged_words();
        words.by.get_or_insert_with(|| "ad_id".into());
        words.metrics = metric.or(words.metrics);
        let question = self.question(&words)?;
        if question.by.is_empty() || question.shown.len() > 1 || words.step.is_some() {
            return Err(
                Code::BadParameter.because("a top list ranks a dimension by one metric, without a step")
            );
        }
        Ok(question)
    }

    /// Returns the shared query parameters, with the last hour as the range if the request gives none.
    pub(crate) fn ranged_words(&self) -> QueryParams {
        let mut words = self.words();
        if words.from.is_none() && words.to.is_none() {
            words.last.get_or_insert_with(|| "1h".into());
        }
        words
    }
}

/// Converts `text` to a JSON value that fits `schema`. On failure, returns a description of what was expected.
fn typed_value(text: &str, schema: &Value) -> Result<Value, String> {
    if let Some(choices) = schema["enum"].as_array() {
        let cure = || Vec::from_iter(choices.iter().filter_map(Value::as_str)).join(" or ");
        return choices.iter().find(|choice| *choice == text).cloned().ok_or_else(cure);
    }
    match schema["type"].as_str() {
        Some("integer") => {
            let (least, most) = (schema["minimum"].as_u64().unwrap_or(0), schema["maximum"].as_u64());
            let number =
                text.parse::<u64>().ok().filter(|number| (least..=most.unwrap_or(u64::MAX)).contains(number));
            let range = most.map(|most| format!(" from {least} to {most}")).unwrap_or_default();
            number.map(Value::from).ok_or_else(|| format!("a whole number{range}"))
        }
        // A name without a value means true, because a bare `dry_run` must never apply a correction.
        Some("boolean") => match &*text.to_ascii_lowercase() {
            "false" | "0" => Ok(false.into()),
            "" | "true" | "1" => Ok(true.into()),
            _ => Err("true or false".into()),
        },
        _ => Ok(text.into()),
    }
}

/// Parses the value of the parameter `name` as one of the dataflow's keywords, such as an event type or a dimension.
pub(crate) fn parse_word<T: FromStr<Err = UnknownWord>>(name: &str, text: &str) -> Result<T, ApiError> {
    text.parse().map_err(|error| Code::BadParameter.because(format!("{name}: {error}")))
}
