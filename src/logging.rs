//! Sets up the log on stderr.

use crate::config::LogFormat;
use crate::outcome::Error;

pub(crate) fn start_logging(format: Option<LogFormat>, level: Option<String>) -> Result<(), Error> {
    let level = level.map_or(Ok(tracing::Level::INFO), |level| level.parse());
    let level = level.map_err(|_| Error::Usage("--log-level: give error, warn, info or debug".into()))?;
    // Internal errors are off because a failed write would be reported by another write to stderr, which panics.
    let logger = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false);
    match format {
        Some(LogFormat::Json) => logger.json().flatten_event(true).init(),
        Some(LogFormat::Text) | None => logger.init(),
    }
    Ok(())
}
