//! Follows a dotted path into a cell's text, which may be JSON, a URL or a bare query string.

use std::borrow::Cow;

use serde_json::value::RawValue;

use super::field::normalize_name;
use super::json_text::{Members, repaired};

/// The error for a name that a text gives twice, with different values.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct GivenTwice;

/// Returns the value at `path` in `text`. A name may hold dots itself, so the longest name that matches is tried first.
pub(super) fn follow(text: &str, path: &str) -> Result<Option<String>, GivenTwice> {
    let children = children(text);
    for end in [path.len()].into_iter().chain(path.rmatch_indices('.').map(|(at, _)| at)) {
        let found = match (child(&children, &path[..end])?, path.get(end + 1..)) {
            (Some(value), Some(rest)) => follow(value, rest)?,
            (value, _) => value.map(str::to_owned),
        };
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}

/// Returns the value that has exactly this name or, failing that, a name that differs only in case and separators.
fn child<'c>(children: &'c [(String, String)], name: &str) -> Result<Option<&'c str>, GivenTwice> {
    let (has_exact, loose) = (children.iter().any(|(key, _)| key == name), normalize_name(name));
    let named =
        children.iter().filter(|(key, _)| if has_exact { key == name } else { normalize_name(key) == loose });
    let mut values = named.map(|(_, value)| value.as_str()).filter(|value| !value.is_empty());
    let first = values.next();
    if values.all(|other| Some(other) == first) { Ok(first) } else { Err(GivenTwice) }
}

pub(super) fn is_json(text: &str) -> bool {
    text.starts_with(['{', '[']) && text.ends_with(['}', ']'])
}

/// Returns the members of a JSON object, the items of a JSON list by index, or the parameters of a query.
pub(super) fn children(text: &str) -> Vec<(String, String)> {
    let text = text.trim();
    if is_json(text) {
        return json_children(text).or_else(|| json_children(&repaired(text)?.text)).unwrap_or_default();
    }
    // A `?` after the first `=` belongs to a value, such as a URL that a bare query string holds unescaped.
    let query = match text.split_once('?') {
        Some((before, query))
            if !before.contains('=')
                || before.starts_with('/')
                || before.starts_with("http") && before.contains("://") =>
        {
            query
        }
        _ => text,
    };
    let parameters =
        query.split('#').next().unwrap_or_default().split('&').filter_map(|it| it.split_once('='));
    // `amp;` is left over from a link that was escaped for HTML.
    parameters.map(|(name, value)| (decode(name.trim_start_matches("amp;")), decode(value))).collect()
}

fn json_children(text: &str) -> Option<Vec<(String, String)>> {
    let members = match text.starts_with('{') {
        true => serde_json::from_str::<Members<'_>>(text).ok()?.0,
        false => (0..)
            .map(|index: u32| index.to_string())
            .zip(serde_json::from_str::<Vec<&RawValue>>(text).ok()?)
            .collect(),
    };
    let value =
        |raw: &str| if raw.starts_with('"') { serde_json::from_str(raw).ok() } else { Some(raw.to_owned()) };
    members.into_iter().map(|(key, raw)| Some((key, value(raw.get())?))).collect()
}

/// Decodes a part of a query. Bytes that are not UTF-8 stay escaped, so that different values stay different.
fn decode(text: &str) -> String {
    let text = text.replace('+', " ");
    percent_encoding::percent_decode_str(&text).decode_utf8().map(Cow::into_owned).unwrap_or(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_reaches_into_urls_queries_json_and_lists() {
        for (text, path, expected) in [
            ("https://x.example/c;s=1?cid=1&ad=red+shoes#ad=no", "ad", Some("red shoes")),
            ("ad=a%26b&to=https://y.example/?ad=other", "ad", Some("a&b")),
            ("/c?to=https%3A%2F%2Fy.example%2F%3Futm_campaign%3Dsale", "to.utm_campaign", Some("sale")),
            ("/c?ep.ad=x&amp;Ad_ID=%E9", "ep.ad", Some("x")),
            ("/c?ep.ad=x&amp;Ad_ID=%E9", "adid", Some("%E9")),
            ("/c?id=1&ID=2&id=1", "id", Some("1")),
            (r#"{"items":[{"ad":1.50},{"ad":"b"}],"x":NaN}"#, "items.0.ad", Some("1.50")),
            (r#"{"page":"{\"url\":\"/?ad=z\"}"}"#, "page.url.ad", Some("z")),
            (r#"["a"]"#, "1", None),
            ("/favicon.ico", "ad", None),
        ] {
            assert_eq!(follow(text, path), Ok(expected.map(str::to_owned)), "{text}");
        }
        assert_eq!(follow("/c?ad=1&ad=2", "ad"), Err(GivenTwice));
    }
}
