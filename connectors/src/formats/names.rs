//! What users may call things.

const MAX_ID_BYTES: usize = 200;

/// Whether it is fit for a topic, a cluster or a sink: Kafka's own rule, which also needs no escaping anywhere.
pub fn is_plain_name(name: &str) -> bool {
    (1..=240).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// Says what is wrong with an id for a correction, if anything.
pub fn check_correction_id(id: &str) -> Result<(), String> {
    // A client would take `.` or `..` out of the path that reverts it.
    if id.len() > MAX_ID_BYTES || id.contains(char::is_control) || matches!(id, "" | "." | "..") {
        return Err(format!(
            "id: give a name of up to {MAX_ID_BYTES} bytes, without control characters, and not . or .."
        ));
    }
    Ok(())
}
