//! Validates the names that users choose for topics, clusters, sinks and corrections.

const MAX_ID_BYTES: usize = 200;

/// Returns whether `name` is a valid name for a topic, a cluster or a sink: 1 to 240 ASCII letters, digits, `.`, `_`
/// and `-`. Kafka allows the same characters in topic names, and they need no escaping anywhere.
pub fn is_plain_name(name: &str) -> bool {
    (1..=240).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// Checks the id that a user chose for a correction. The error is a message for that user.
pub fn check_correction_id(id: &str) -> Result<(), String> {
    // The id is a segment of the URL that reverts the correction, and HTTP clients remove `.` and `..` segments.
    if id.len() > MAX_ID_BYTES || id.contains(char::is_control) || matches!(id, "" | "." | "..") {
        return Err(format!(
            "id: give a name of up to {MAX_ID_BYTES} bytes, without control characters, and not . or .."
        ));
    }
    Ok(())
}
