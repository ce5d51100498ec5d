//! A request's parameters, and the question that they ask.

use std::ops::RangeInclusive;

use clicktally_connectors::QueryParams;
use clicktally_dataflow::{ALL_TIME, Dimension, Minute, QueryRequest};

use crate::error::{ApiError, Code};

pub(crate) struct Params {
    pairs: Vec<(String, String)>,
    /// The advertiser that the caller's token is limited to.
    advertiser: Option<String>,
}

impl Params {
    /// Refuses a name that is not in `known`, and a repeated one unless it is a filter.
    pub(crate) fn parse(query: &str, known: &[&[&str]], advertiser: Option<&str>) -> Result<Self, ApiError> {
        // Decoding would turn different bytes into the same U+FFFD.
        percent_encoding::percent_decode_str(query)
            .decode_utf8()
            .map_err(|_| Code::BadParameter.because("the parameters are not UTF-8"))?;
        let pairs: Vec<(String, String)> = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        for (index, (name, _)) in pairs.iter().enumerate() {
            if !known.iter().any(|names| names.contains(&name.as_str())) {
                let takes = if known.is_empty() { "none".into() } else { known.concat().join(", ") };
                return Err(Code::BadParameter
                    .because(format!("unknown parameter {name:?}; this route takes {takes}")));
            }
            if name.parse::<Dimension>().is_err() && pairs[..index].iter().any(|(other, _)| other == name) {
                return Err(Code::BadParameter.because(format!("{name} is given twice")));
            }
        }
        Ok(Self { pairs, advertiser: advertiser.map(str::to_owned) })
    }

    /// Whether the caller may know of every advertiser.
    pub(crate) fn sees_all(&self) -> bool {
        self.advertiser.is_none()
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.pairs.iter().find(|(other, _)| other == name).map(|(_, value)| value.as_str())
    }

    pub(crate) fn number(&self, name: &str, range: RangeInclusive<u64>) -> Result<Option<u64>, ApiError> {
        let bad = || match *range.end() {
            u64::MAX => Code::BadParameter.because(format!("{name}: give a whole number")),
            end => Code::BadParameter
                .because(format!("{name}: give a whole number from {} to {end}", range.start())),
        };
        self.get(name)
            .map(|text| text.parse().ok().filter(|number| range.contains(number)).ok_or_else(bad))
            .transpose()
    }

    /// A name without a value is true: `dry_run` alone must never apply.
    pub(crate) fn flag(&self, name: &str) -> Result<bool, ApiError> {
        match self.get(name).map(str::to_ascii_lowercase).as_deref() {
            None | Some("false" | "0") => Ok(false),
            Some("" | "true" | "1") => Ok(true),
            Some(_) => Err(Code::BadParameter.because(format!("{name}: give true or false"))),
        }
    }

    pub(crate) fn words(&self) -> QueryParams {
        let [from, to, last, step, by, tz, metrics, fill] =
            ["from", "to", "last", "step", "by", "tz", "metrics", "fill"]
                .map(|name| self.get(name).map(str::to_owned));
        // A `+` that was not escaped has become a space.
        let tz = tz.map(|zone| zone.replace(' ', "+"));
        let [from, to] = [from, to].map(|time| {
            time.map(
                |it| if it.contains('T') && !it.ends_with(['C', 'T']) { it.replace(' ', "+") } else { it },
            )
        });
        let filters = self.pairs.iter().filter_map(|(name, value)| Some((name.parse().ok()?, value.clone())));
        QueryParams { from, to, last, step, by, tz, metrics, fill, filters: filters.collect() }
    }

    /// Every question goes through here, which is what keeps an advertiser to their own rows.
    pub(crate) fn question(&self, words: &QueryParams) -> Result<QueryRequest, ApiError> {
        let mut question = words.parse()?;
        if let Some(advertiser) = &self.advertiser {
            question.filter.require(Dimension::AdvertiserId, [advertiser.clone()]);
        }
        Ok(question)
    }

    /// The question of `/v1/counts` and its step, which by default suits the range.
    pub(crate) fn series(&self, now: Minute) -> Result<(QueryRequest, String), ApiError> {
        let mut words = self.ranged_words();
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

    /// The question of `/v1/top`, and how many rows it wants.
    pub(crate) fn ranking(&self, depth: &str) -> Result<(QueryRequest, usize), ApiError> {
        let mut words = self.ranged_words();
        words.by.get_or_insert_with(|| "ad_id".into());
        words.metrics = self.get("metric").map(str::to_owned).or(words.metrics);
        let question = self.question(&words)?;
        if question.by.is_empty() || question.metrics.len() > 1 || words.step.is_some() {
            return Err(
                Code::BadParameter.because("a top list ranks a dimension by one metric, without a step")
            );
        }
        Ok((question, self.number(depth, 1..=10_000)?.unwrap_or(10) as usize))
    }

    /// By default, the last hour.
    pub(crate) fn ranged_words(&self) -> QueryParams {
        let mut words = self.words();
        if words.from.is_none() && words.to.is_none() {
            words.last.get_or_insert_with(|| "1h".into());
        }
        words
    }
}
