//! Follows a dotted path into a cell's text, which may be JSON, a URL or a bare query string.

use std::borrow::Cow;

use serde_json::value::RawValue;

use super::field::normalize_name;
use super::json_text::{Members, repaired};

/// The error for a name that a text gives twice, with different values.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct GivenTwice;

/// The names and values of the members of a JSON object, of the items of a JSON list, or of the parameters of a query.
pub(super) struct Children<'t>(Vec<(Cow<'t, str>, Cow<'t, str>)>);

impl<'t> Children<'t> {
    pub(super) fn of(text: &'t str) -> Self {
        let text = text.trim();
        if !is_json(text) {
            return Self(parameters(text));
        }
        let members = json_children(text).or_else(|| json_children(&repaired(text)?.text));
        Self(members.into_iter().flatten().map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// Returns the value at `path`. A name may hold dots itself, so the longest name that matches is tried first.
    pub(super) fn follow(&self, path: &str) -> Result<Option<Cow<'t, str>>, GivenTwice> {
        if let Some(value) = self.get(path)? {
            return Ok(Some(value.clone()));
        }
        for (end, _) in path.rmatch_indices('.') {
            if let Some(value) = self.get(&path[..end])?
                && let Some(found) = Children::of(value).follow(&path[end + 1..])?
            {
                return Ok(Some(found.into_owned().into()));
            }
        }
        Ok(None)
    }

    /// Returns the value that has exactly this name or, failing that, a name that differs only in case and separators.
    fn get(&self, name: &str) -> Result<Option<&Cow<'t, str>>, GivenTwice> {
        let loose = self.0.iter().all(|(key, _)| key != name).then(|| normalize_name(name));
        let named = self
            .0
            .iter()
            .filter(|(key, _)| loose.as_ref().map_or(key == name, |it| normalize_name(key) == *it));
        let mut values = named.map(|(_, value)| value).filter(|value| !value.is_empty());
        let first = values.next();
        if values.all(|other| Some(other) == first) { Ok(first) } else { Err(GivenTwice) }
    }
}

pub(super) fn is_json(text: &str) -> bool {
    matches!(text.as_bytes(), [b'{' | b'[', .., b'}' | b']'])
}

/// Returns the [`Children`] of a text as a list.
pub(super) fn children(text: &str) -> Vec<(String, String)> {
    Children::of(text).0.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

/// Returns the parameters of a URL or a bare query string.
fn parameters(text: &str) -> Vec<(Cow<'_, str>, Cow<'_, str>)> {
    // A `?` after the first `=` belongs to a value, such as a URL that a bare query string holds unescaped.
    let is_url = |before: &str| {
        before.starts_with('/')
            || !before.contains('=')
            || before.starts_with("http") && before.contains("://")
    };
    let query = split_at(text, b'?').filter(|(before, _)| is_url(before)).map_or(text, |(_, query)| query);
    let mut rest = split_at(query, b'#').map_or(query, |(query, _)| query);
    let is_encoded = memchr::memchr2(b'%', b'+', rest.as_bytes()).is_some();
    let decode = |text| if is_encoded { decode(text) } else { Cow::Borrowed(text) };
    let mut parameters = Vec::with_capacity(8);
    while !rest.is_empty() {
        let parameter;
        (parameter, rest) = split_at(rest, b'&').unwrap_or((rest, ""));
        if let Some((mut name, value)) = split_at(parameter, b'=') {
            // `amp;` is left over from a link that was escaped for HTML.
            while let Some(own) = name.strip_prefix("amp;") {
                name = own;
            }
            parameters.push((decode(name), decode(value)));
        }
    }
    parameters
}

/// Splits a text at the first occurrence of an ASCII byte, which is faster than `split_once`.
#[inline]
pub(super) fn split_at(text: &str, byte: u8) -> Option<(&str, &str)> {
    memchr::memchr(byte, text.as_bytes()).map(|at| (&text[..at], &text[at + 1..]))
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
fn decode(text: &str) -> Cow<'_, str> {
    if memchr::memchr2(b'%', b'+', text.as_bytes()).is_none() {
        return text.into();
    }
    let text = text.replace('+', " ");
    percent_encoding::percent_decode_str(&text).decode_utf8().map(Cow::into_owned).unwrap_or(text).into()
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
            assert_eq!(Children::of(text).follow(path), Ok(expected.map(Cow::from)), "{text}");
        }
        assert_eq!(Children::of("/c?ad=1&ad=2").follow("ad"), Err(GivenTwice));
    }
}
