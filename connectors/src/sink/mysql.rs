//! Implements the database operations of the [`sql`](super::sql) sink for MySQL and MariaDB.

use mysql::prelude::Queryable;
use mysql::{Conn, Opts, OptsBuilder, Row, SslOpts, Value};

use super::sql::{COUNTS, ColumnType, Database, Table};
use super::target::{ANSWERING, CONNECTING, SinkError};

/// The most rows in one statement. Even with the longest rows, a statement fits in a packet of the default size.
const STATEMENT_ROWS: usize = 500;

/// Parses the part of a URL after `mysql://`. `?ssl-mode=required` or `?ssl-ca=FILE` enables TLS, and
/// `ssl-mode=verify_ca` leaves the host name unchecked, since the certificate that MySQL makes for itself has none.
///
/// Returns `None` if the URL is invalid or has any other parameter.
pub(super) fn options(rest: &str) -> Option<Opts> {
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (mut mode, mut ca_file) = (None, None);
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        match &*name {
            "ssl-mode" => mode = Some(value.to_lowercase()),
            "ssl-ca" => ca_file = Some(std::path::PathBuf::from(&*value)),
            _ => return None,
        }
    }
    let tls = match mode.as_deref().or(ca_file.as_ref().map(|_| "required")) {
        None | Some("disabled") => None,
        // The driver has Mozilla's roots built in, and adds those of one file.
        Some(mode @ ("required" | "verify_identity" | "verify_ca")) => {
            let tls =
                SslOpts::default().with_root_cert_path(ca_file.or_else(|| openssl_probe::probe().cert_file));
            Some(tls.with_danger_skip_domain_validation(mode == "verify_ca"))
        }
        Some(_) => return None,
    };
    let options = OptsBuilder::from_opts(Opts::from_url(&format!("mysql://{rest}")).ok()?).ssl_opts(tls);
    let options = options.tcp_connect_timeout(Some(CONNECTING)).prefer_socket(false);
    Some(options.read_timeout(Some(ANSWERING)).write_timeout(Some(ANSWERING)).into())
}

pub(super) fn connect(options: &Opts) -> Result<Conn, SinkError> {
    let mut connection = Conn::new(options.clone()).map_err(refused)?;
    connection
        .run("SET NAMES utf8mb4")
        .and_then(|_| connection.run("SET sql_mode = 'STRICT_ALL_TABLES'"))
        .map(|_| connection)
}

/// Converts a driver error, removing the `Variant { … }` wrapper that the `mysql` crate prints around the message.
fn refused(error: mysql::Error) -> SinkError {
    let text = error.to_string();
    SinkError::Target(
        text.split_once("{ ").and_then(|(_, it)| it.strip_suffix(" }")).unwrap_or(&text).to_owned(),
    )
}

impl Database for Conn {
    const QUOTE: char = '`';
    const END_SILENT_SESSION: &str = "SET SESSION wait_timeout = 15";

    fn keep_alive(&mut self) -> Result<(), SinkError> {
        self.run("DO 0").map(drop)
    }

    fn run(&mut self, sql: &str) -> Result<Vec<Vec<String>>, SinkError> {
        let text = |value| {
            if let Value::Bytes(bytes) = value {
                String::from_utf8_lossy(&bytes).into_owned()
            } else {
                String::new()
            }
        };
        Ok(self
            .query::<Row, _>(sql)
            .map_err(refused)?
            .into_iter()
            .map(|row| row.unwrap().into_iter().map(text).collect())
            .collect())
    }

    fn has(&mut self, table: &Table) -> Result<bool, SinkError> {
        Ok(!self.run(&format!("SHOW TABLES LIKE '{}'", table.name.replace('_', "\\_")))?.is_empty())
    }

    fn columns(&mut self, table: &Table) -> Result<Vec<String>, SinkError> {
        Ok(self
            .run(&format!("SHOW COLUMNS FROM {}", table.name))?
            .into_iter()
            .filter_map(|row| row.into_iter().next())
            .collect())
    }

    fn create(&mut self, table: &Table) -> Result<(), SinkError> {
        let name = table.name;
        let columns = table.list(usize::MAX, |name, sort| match sort {
            ColumnType::Time => format!("{name} datetime NOT NULL"),
            ColumnType::Hash => format!("{name} char(32) CHARACTER SET ascii NOT NULL"),
            ColumnType::Text => format!("{name} text NOT NULL"),
            ColumnType::Number => format!("{name} bigint NOT NULL"),
            ColumnType::Money => format!("{name} decimal(38, 9) NOT NULL"),
        });
        let (key, index) =
            (table.names(table.key), if name == COUNTS.name { ", INDEX (ad_id(100), time)" } else { "" });
        // The default collation would treat ids that differ only in case as equal.
        let options = "ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin";
        self.run(&format!("CREATE TABLE {name} ({columns}, PRIMARY KEY ({key}){index}) {options}")).map(drop)
    }

    fn upsert(&mut self, table: &Table, rows: &[Vec<String>]) -> Result<(), SinkError> {
        let all = table.len();
        let (row, set) = (
            format!("({})", table.list(all, |_, _| "?".into())),
            table.list(all, |it, _| format!("{it} = VALUES({it})")),
        );
        rows.chunks(STATEMENT_ROWS).try_for_each(|rows| {
            let values = vec![row.as_str(); rows.len()].join(", ");
            let sql = format!(
                "INSERT INTO {} ({}) VALUES {values} ON DUPLICATE KEY UPDATE {set}",
                table.name,
                table.names(all)
            );
            self.exec_drop(sql, rows.iter().flatten().map(Value::from).collect::<Vec<_>>()).map_err(refused)
        })
    }
}
