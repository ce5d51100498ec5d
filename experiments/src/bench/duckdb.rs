//! Runs DuckDB, the peer of `aggregate`, through its Python package.

use std::path::Path;
use std::process::{Command, Stdio};

use super::options::{Bench, BenchError};

/// A query that reads the standard workload from JSON lines. In any query here, `INPUT` stands for the file.
pub(super) const JSON: &str = "FROM read_json(INPUT, format = 'newline_delimited',
    columns = {click_id: 'UUID', ad_id: 'VARCHAR', country: 'VARCHAR', ts: 'BIGINT'})";

/// Returns DuckDB's version, or fails if it is not installed.
pub(super) fn version(bench: &Bench) -> Result<String, BenchError> {
    let output =
        Command::new(&bench.python).args(["-c", "import duckdb; print(duckdb.__version__)"]).output();
    let output = output.ok().filter(|output| output.status.success());
    let output = output.ok_or_else(|| BenchError::NoDuckDb(bench.python.display().to_string()))?;
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Returns the command that does what `aggregate` does, with the rows that the query `clicks` gives. The workload's copies
/// are exact, so `DISTINCT` is enough, and DuckDB does not have to pick a winner among conflicting copies.
pub(super) fn count(bench: &Bench, clicks: &str, input: &Path, output: &Path) -> Command {
    let query = format!(
        "SELECT ad_id, country, strftime(epoch_ms(minute * 60000), '%Y-%m-%dT%H:%M:%SZ') AS time, clicks
         FROM (
             SELECT ad_id, country, minute, count(*) AS clicks
             FROM (SELECT DISTINCT click_id, ad_id, country, ts // 60000 AS minute FROM ({clicks}))
             GROUP BY ALL
         )
         ORDER BY ad_id, country, minute"
    );
    copy(bench, &query, input, output, "HEADER")
}

/// Returns the command that writes the rows of `query` to `output`, with these options of `COPY`.
pub(super) fn copy(bench: &Bench, query: &str, input: &Path, output: &Path, options: &str) -> Command {
    let quoted = |path: &Path| format!("'{}'", path.display().to_string().replace('\'', "''"));
    let sql = format!(
        "SET threads = {}; SET enable_progress_bar = false; SET temp_directory = {}; COPY ({}) TO {} ({options})",
        bench.workers,
        quoted(&output.with_extension("spill")),
        query.replace("INPUT", &quoted(input)),
        quoted(output),
    );
    let mut command = Command::new(&bench.python);
    command.args(["-c", "import duckdb, sys; duckdb.execute(sys.argv[1])", &sql]).stdout(Stdio::null());
    command
}
