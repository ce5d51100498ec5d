//! Reads the logs of web servers: access logs in the Common and the Combined Log Format, and W3C extended logs.

use std::borrow::Cow;

use clicktally_dataflow::Rejection;

use super::error::{Fault, Problem};
use super::layout::{Layout, Slots, clean};
use super::paths::split_at;

/// The columns of an access log. `extra` is the next field after the user agent, where nginx's usual configuration puts
/// the forwarded-for list.
const ACCESS_COLUMNS: [&str; 9] =
    ["ip", "ts", "method", "url", "path", "status", "referrer", "user_agent", "extra"];

/// The number of lines at the top of a file that decide whether it is a log.
const SNIFFED_LINES: usize = 20;

/// The format of a log, and the mapping from its columns to slots.
pub(super) struct Log {
    pub(super) is_w3c: bool,
    /// Whether the log is CloudFront's, which percent-encodes its fields once more.
    is_cloudfront: bool,
    pub(super) columns: Vec<String>,
    slots: Vec<Option<usize>>,
    pub(super) present: Slots,
    pub(super) line_end: u8,
    /// The number of quotes in the first line of an access log.
    quotes: usize,
}

impl Log {
    /// Returns the format of a file that starts with `head`, or `None` if it is not a log.
    pub(super) fn sniff(head: &[u8], line_end: u8, layout: &Layout<'_>) -> Result<Option<Self>, Problem> {
        let lines =
            head.split(|&byte| byte == line_end).map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
        let lines: Vec<_> = lines.take(SNIFFED_LINES).collect();
        for directive in lines.iter().take_while(|line| line.starts_with(b"#")) {
            if let Some(log) = Self::of_directive(directive, line_end, layout)? {
                return Ok(Some(log));
            }
        }
        let requests =
            lines.iter().filter(|line| access_cells(&String::from_utf8_lossy(line)).is_some()).count();
        let columns = || ACCESS_COLUMNS.map(String::from).into();
        (requests > 0 && requests * 2 >= lines.len())
            .then(|| Ok(Self { quotes: quotes(lines[0]), ..Self::new(false, columns(), line_end, layout)? }))
            .transpose()
    }

    /// Returns the format that a `#Fields:` line declares for the rows after it, or `None` for any other line.
    pub(super) fn of_directive(
        line: &[u8],
        line_end: u8,
        layout: &Layout<'_>,
    ) -> Result<Option<Self>, Problem> {
        let Some(names) = line.strip_prefix(b"#Fields:") else { return Ok(None) };
        let columns = String::from_utf8_lossy(names).split_whitespace().map(String::from).collect();
        Self::new(true, columns, line_end, layout).map(Some)
    }

    fn new(is_w3c: bool, columns: Vec<String>, line_end: u8, layout: &Layout<'_>) -> Result<Self, Problem> {
        let (slots, present) = layout.assign(&columns)?;
        layout.require(present, &columns)?;
        let is_cloudfront = columns.iter().any(|name| name.starts_with("x-edge-"));
        Ok(Self { is_w3c, is_cloudfront, columns, slots, present, line_end, quotes: 0 })
    }

    /// Returns a fault if a last line without a line end has fewer fields than the first, as in a log that was copied
    /// while the line was written. Its content id would differ from that of the whole line.
    pub(super) fn cut_short(&self, last_line: &[u8]) -> Option<Fault> {
        (quotes(last_line) < self.quotes)
            .then(|| Fault::new(Rejection::Malformed, "the last line is cut short"))
    }

    /// Fills `cells` from a line of an access log that has no escapes. Returns false for any other line, which must go
    /// through [`Self::cells`].
    pub(super) fn plain<'t>(&self, line: &'t str, cells: &mut [&'t str]) -> bool {
        let Some(split) = (!self.is_w3c).then(|| access_cells(line)).flatten() else { return false };
        self.slots.iter().zip(split).all(|column| match column {
            (None, _) => true,
            (&Some(slot), Cow::Borrowed(cell)) => {
                cells[slot] = if cell == "-" { "" } else { clean(cell) };
                true
            }
            (_, Cow::Owned(_)) => false,
        })
    }

    /// Splits a line, and returns its cells by slot.
    pub(super) fn cells<'t>(&self, line: &'t str, layout: &Layout<'_>) -> Result<Vec<Cow<'t, str>>, Fault> {
        let mut cells = vec![Cow::Borrowed(""); layout.slots()];
        for (slot, cell) in self.slots.iter().zip(self.split(line)?) {
            slot.iter().for_each(|&slot| cells[slot] = cell.clone());
        }
        Ok(cells)
    }

    /// Splits a line, and returns its cells by column. A dash means a missing value.
    pub(super) fn split<'t>(&self, line: &'t str) -> Result<Vec<Cow<'t, str>>, Fault> {
        let malformed = |message| Fault::new(Rejection::Malformed, message);
        let cells = match self.is_w3c {
            true => self.w3c_cells(line),
            false => access_cells(line)
                .ok_or_else(|| malformed("the line is not in the Common or Combined Log Format".into()))?
                .into(),
        };
        if cells.len() != self.columns.len() {
            return Err(malformed(format!(
                "the row has {} cells for {} fields",
                cells.len(),
                self.columns.len()
            )));
        }
        Ok(cells.into_iter().map(|cell| if cell == "-" { "".into() } else { cell }).collect())
    }

    fn w3c_cells<'t>(&self, line: &'t str) -> Vec<Cow<'t, str>> {
        let mut rest = line;
        let cells: Vec<_> = match line.contains('\t') {
            true => line.split('\t').map(Cow::Borrowed).collect(),
            false => std::iter::from_fn(|| field(&mut rest)).collect(),
        };
        let decode = |(index, cell): (usize, Cow<'t, str>)| match self.columns.get(index) {
            // IIS writes a plus sign for each space of a user agent.
            Some(name) if name.eq_ignore_ascii_case("cs(User-Agent)") => match self.is_cloudfront {
                true => percent_encoding::percent_decode_str(&cell).decode_utf8_lossy().into_owned().into(),
                false => cell.replace('+', " ").into(),
            },
            // Only the percent signs are restored. A dotted path decodes the rest along with the client's own escapes.
            _ if self.is_cloudfront && cell.contains("%25") => cell.replace("%25", "%").into(),
            _ => cell,
        };
        cells.into_iter().enumerate().map(decode).collect()
    }
}

fn quotes(line: &[u8]) -> usize {
    line.windows(2).filter(|pair| pair[0] != b'\\' && pair[1] == b'"').count()
}

/// Splits a line of an access log into the [`ACCESS_COLUMNS`], or returns `None` if it is not such a line.
fn access_cells(line: &str) -> Option<[Cow<'_, str>; ACCESS_COLUMNS.len()]> {
    // A quote in the user's name is escaped, so the first `] "` ends the time.
    let bytes = line.as_bytes();
    let time_end = memchr::memchr_iter(b']', bytes).find(|&at| bytes[at..].starts_with(b"] \""))?;
    let time_start =
        memchr::memrchr_iter(b'[', &bytes[..time_end]).find(|&at| bytes[..at].ends_with(b" "))?;
    let (who, time) = (&line[..time_start - 1], &line[time_start + 1..time_end]);
    let mut rest = &line[time_end + 1..];
    let (request, status, bytes) = (field(&mut rest)?, field(&mut rest)?, field(&mut rest)?);
    let is_count = |text: &str| text == "-" || text.bytes().all(|byte| byte.is_ascii_digit());
    if time.as_bytes().get(2) != Some(&b'/')
        || status.len() > 3
        || !is_count(&status)
        || !is_count(&bytes)
        || who.bytes().filter(|&byte| byte == b' ').count() < 2
    {
        return None;
    }
    // A last field without its closing quote shows that the line was cut short.
    let mut optional = || if rest.trim().is_empty() { Some("".into()) } else { field(&mut rest) };
    let (referrer, agent) = (optional()?, optional()?);
    let extra = optional().unwrap_or_default();
    let [method, url, path] = match request {
        Cow::Borrowed(request) => request_parts(request).map(Cow::Borrowed),
        Cow::Owned(request) => request_parts(&request).map(|part| part.to_owned().into()),
    };
    Some([client(who).into(), time.into(), method, url, path, status, referrer, agent, extra])
}

/// Returns the method, the URL and the path of a request line.
fn request_parts(request: &str) -> [&str; 3] {
    let (method, target) = split_at(request, b' ').unwrap_or_default();
    let version =
        memchr::memrchr_iter(b' ', target.as_bytes()).find(|&at| target[at..].starts_with(" HTTP/"));
    let url = &target[..version.unwrap_or(target.len())];
    let path = &url[..memchr::memchr2(b'?', b'#', url.as_bytes()).unwrap_or(url.len())];
    // A request to a proxy names the host too.
    let host_and_path = (!path.starts_with('/')).then(|| path.split_once("://")).flatten();
    [method, url, host_and_path.map_or(path, |(_, it)| it.find('/').map_or("/", |at| &it[at..]))]
}

/// Returns the client's address from the words before the time. Apache may put the virtual host first.
fn client(who: &str) -> &str {
    if let Some((first, "- -")) = split_at(who, b' ') {
        return first.trim_end_matches(',');
    }
    let mut words = who.split(' ').map(|word| word.trim_end_matches(','));
    let first = words.clone().next().unwrap_or_default();
    words.find(|word| word.parse::<std::net::IpAddr>().is_ok()).unwrap_or(first)
}

/// Takes the next field from `rest`: a word, or a text in quotes. Returns `None` at the end, or if a quote is not closed.
fn field<'t>(rest: &mut &'t str) -> Option<Cow<'t, str>> {
    let text = rest.trim_start_matches(' ');
    let Some(quoted) = text.strip_prefix('"') else {
        let word;
        (word, *rest) = split_at(text, b' ').unwrap_or((text, ""));
        return (!word.is_empty()).then_some(word.into());
    };
    let (bytes, mut at) = (quoted.as_bytes(), memchr::memchr2(b'"', b'\\', quoted.as_bytes())?);
    if let [b'"'] | [b'"', b' ', ..] = bytes[at..] {
        *rest = &quoted[at + 1..];
        return Some(quoted[..at].into());
    }
    let mut unescaped = bytes[..at].to_vec();
    loop {
        let hex = || u8::from_str_radix(quoted.get(at + 2..at + 4)?, 16).ok();
        let (byte, length) = match bytes[at..] {
            [] => return None,
            [b'"'] | [b'"', b' ', ..] => break,
            [b'\\', b'x', ..] if let Some(byte) = hex() => (byte, 4),
            [b'\\', byte @ (b'"' | b'\\'), ..] | [b'"', byte @ b'"', ..] => (byte, 2),
            [byte, ..] => (byte, 1),
        };
        unescaped.push(byte);
        at += length;
    }
    *rest = &quoted[at + 1..];
    // Bytes that are not UTF-8 stay escaped, so that different values stay different.
    Some(String::from_utf8(unescaped).map_or(quoted[..at].into(), Cow::Owned))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lines_that_servers_write() {
        let time = "[28/May/2026:22:26:40 +0200]";
        for (line, expected) in [
            (format!(r#"::1 - ann lee {time} "GET /c?a=1 HTTP/1.0" 200 -"#), "::1|GET|/c?a=1|/c|200|||"),
            (
                format!(
                    r#"x.example:443 10.0.0.1 - - {time} "GET http://x.example/c?a=\xC3\xA9 b HTTP/1.1" 302 0 "-" "a \"b\" \\" "10.0.0.2""#
                ),
                r#"10.0.0.1|GET|http://x.example/c?a=é b|/c|302|-|a "b" \|10.0.0.2"#,
            ),
            (
                format!(r#"10.0.0.1, 10.0.0.2 - - {time} "\x16\x03\xFF" 400 157 "-" "-""#),
                "10.0.0.1||||400|-|-|",
            ),
        ] {
            let mut cells = access_cells(&line).unwrap().to_vec();
            assert_eq!(cells.remove(1), time[1..time.len() - 1]);
            assert_eq!(cells.join("|"), expected);
        }
        assert_eq!(access_cells(&format!(r#"::1 - - {time} "GET / HTTP/1.1" 200 1 "-" "Mozil"#)), None);
    }
}
