//! Keeps users' text from running as a formula when a CSV file is opened in a spreadsheet.

/// Returns whether a cell needs a leading `'` so that a spreadsheet does not run it. A formula that already starts with
/// apostrophes needs one too, or [`unguard`] would strip one of its own when the file is read back.
#[inline]
pub(crate) fn needs_guard(cell: &[u8]) -> bool {
    match &cell[cell.iter().take_while(|&&byte| byte == b'\'').count()..] {
        [b'=' | b'@' | b'\t' | b'\r', ..] => true,
        [b'+' | b'-', rest @ ..] => !is_plain_number(rest),
        _ => false,
    }
}

/// Removes the leading `'` that the CSV writer adds to a formula. Returns any other cell unchanged.
#[inline]
pub(crate) fn unguard(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|rest| needs_guard(rest.as_bytes())).unwrap_or(cell)
}

fn is_plain_number(text: &[u8]) -> bool {
    text.splitn(2, |&byte| byte == b'.').all(|part| !part.is_empty() && part.iter().all(u8::is_ascii_digit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_are_guarded_and_read_back() {
        for cell in ["=1+1", "@x", "-a", "+1+1", "-", "'=x"] {
            assert!(needs_guard(cell.as_bytes()), "{cell}");
            assert_eq!(unguard(&format!("'{cell}")), cell);
        }
        for cell in ["-1", "+2.5", "a=b", "'quoted", ""] {
            assert!(!needs_guard(cell.as_bytes()), "{cell}");
            assert_eq!(unguard(cell), cell);
        }
    }
}
