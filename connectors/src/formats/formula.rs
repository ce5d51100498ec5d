//! Keeps users' text from running as a formula when a CSV file is opened in a spreadsheet.

/// Whether a cell gets a leading `'`. So does a formula behind quotes, or it could not be read back.
#[inline]
pub(crate) fn needs_guard(cell: &[u8]) -> bool {
    match &cell[cell.iter().take_while(|&&byte| byte == b'\'').count()..] {
        [b'=' | b'@' | b'\t' | b'\r', ..] => true,
        [b'+' | b'-', rest @ ..] => !is_plain_number(rest),
        _ => false,
    }
}

/// Takes off the `'` that the writer put on.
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
