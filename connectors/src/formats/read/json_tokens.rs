//! Finds where the tokens and values of a JSON row end, and checks that they are valid, without decoding them.

use super::marks::RowMarks;
use super::numbers::eight_digits;

/// The deepest nesting that is followed here, which is well below the limit on a row.
pub(super) const MAX_DEPTH: usize = 16;

/// Text that is expected at some place in a row. One of the usual length is compared without a call to `memcmp`.
pub(super) struct Literal {
    text: Box<[u8]>,
    /// The first 16 bytes of `text`, and a mask of those that it has.
    head: (u128, u128),
}

impl Literal {
    pub(super) fn new(text: &[u8]) -> Self {
        let head = text
            .iter()
            .take(16)
            .rfold((0, 0), |(head, mask), &it| (head << 8 | u128::from(it), mask << 8 | 0xff));
        Self { text: text.into(), head }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.text.len()
    }

    /// Returns whether `bytes` start with this text.
    #[inline(always)]
    pub(super) fn starts(&self, bytes: &[u8]) -> bool {
        match bytes.first_chunk() {
            Some(head) if u128::from_le_bytes(*head) & self.head.1 != self.head.0 => false,
            Some(_) if self.text.len() <= 16 => true,
            _ => bytes.iter().take(self.text.len()).eq(&self.text),
        }
    }
}

#[inline]
pub(super) fn skip_whitespace(bytes: &[u8], mut at: usize) -> usize {
    while matches!(bytes.get(at), Some(b' ' | b'\n' | b'\r' | b'\t')) {
        at += 1;
    }
    at
}

/// Returns the offset just past the closing quote of the string that `at` lies in, if the rest of the string is valid.
pub(super) fn string_end(bytes: &[u8], mut at: usize, marks: RowMarks<'_>) -> Option<usize> {
    loop {
        at = marks.next(at);
        at += match bytes.get(at..)? {
            [b'"', ..] => return Some(at + 1),
            [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
            [b'\\', b'u', rest @ ..] if rest.get(..4)?.iter().all(u8::is_ascii_hexdigit) => 6,
            _ => return None,
        };
    }
}

/// Returns the offset just past the value at `at`, if the value is valid. It lies in `depth` objects and lists.
pub(super) fn value_end(bytes: &[u8], mut at: usize, marks: RowMarks<'_>, depth: usize) -> Option<usize> {
    let closing = match *bytes.get(at)? {
        b'"' => return string_end(bytes, at + 1, marks),
        b'{' if depth < MAX_DEPTH => b'}',
        b'[' if depth < MAX_DEPTH => b']',
        _ => return scalar_end(bytes, at),
    };
    at = skip_whitespace(bytes, at + 1);
    if *bytes.get(at)? == closing {
        return Some(at + 1);
    }
    loop {
        if closing == b'}' {
            at =
                skip_whitespace(bytes, (*bytes.get(at)? == b'"').then(|| string_end(bytes, at + 1, marks))??);
            at = (*bytes.get(at)? == b':').then(|| skip_whitespace(bytes, at + 1))?;
        }
        at = skip_whitespace(bytes, value_end(bytes, at, marks, depth + 1)?);
        match *bytes.get(at)? {
            b',' => at = skip_whitespace(bytes, at + 1),
            byte => return (byte == closing).then_some(at + 1),
        }
    }
}

/// Returns the offset just past the `true`, `false`, `null` or number at `start`.
#[inline(always)]
pub(super) fn scalar_end(bytes: &[u8], start: usize) -> Option<usize> {
    let first = start + usize::from(*bytes.get(start)? == b'-');
    let Some(mut end) = digits_end(bytes, first) else {
        let word =
            ["null", "true", "false"].into_iter().find(|word| bytes[start..].starts_with(word.as_bytes()));
        return word.map(|word| start + word.len());
    };
    if bytes[first] == b'0' && end > first + 1 {
        return None;
    }
    if bytes.get(end) == Some(&b'.') {
        end = digits_end(bytes, end + 1)?;
    }
    match bytes[end..] {
        [b'e' | b'E', b'+' | b'-', ..] => digits_end(bytes, end + 2),
        [b'e' | b'E', ..] => digits_end(bytes, end + 1),
        _ => Some(end),
    }
}

/// Returns the offset just past the digits at `start`, if there are any.
#[inline(always)]
fn digits_end(bytes: &[u8], start: usize) -> Option<usize> {
    let mut end = start;
    while bytes.get(end..).and_then(<[u8]>::first_chunk).and_then(eight_digits).is_some() {
        end += 8;
    }
    end += bytes[end..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    (end > start).then_some(end)
}
