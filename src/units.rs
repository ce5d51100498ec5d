//! Durations, sizes and environment variables, as flags and the config file give them.

use std::str::FromStr;
use std::time::Duration;

use clicktally_connectors::parse_duration;
use serde::Deserialize;

use crate::outcome::Error;

/// Returns the value of an environment variable that the config file names. The error repeats the name only if it looks
/// like one, in case a secret was put there by mistake.
pub(crate) fn env(variable: &str) -> Result<String, Error> {
    let is_name =
        variable.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_');
    let shown = if is_name { variable } else { "an environment variable" };
    std::env::var(variable)
        .map_err(|_| Error::Usage(format!("the config file names {shown}, which is not set")))
}

/// A length of time, such as `"4m"`.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Span(pub(crate) Duration);

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        parse_duration(&text).map(Self)
    }
}

/// A number of bytes, such as `"64MiB"`.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Size(pub(crate) usize);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let units = [
            ("B", 1),
            ("KiB", 1 << 10),
            ("MiB", 1 << 20),
            ("GiB", 1 << 30),
            ("TiB", 1 << 40),
            ("KB", 1000),
            ("MB", 1_000_000),
            ("GB", 1_000_000_000),
        ];
        let unit = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()));
        let bytes = number
            .parse::<usize>()
            .ok()
            .zip(unit)
            .and_then(|(number, (_, bytes))| number.checked_mul(*bytes));
        bytes
            .filter(|&bytes| bytes > 0)
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a size, like 512KiB, 64MiB or 2GiB"))
    }
}

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
