//! Implements the database operations of the [`sql`](super::sql) sink for PostgreSQL.

use postgres::config::SslMode;
use postgres::types::ToSql;
use postgres::{Client, Config, NoTls, SimpleQueryMessage};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::sql::{COUNTS, ColumnType, Database, Table};
use super::target::{ANSWERING, CONNECTING, SinkError, refused};

pub(super) fn connect(config: &Config) -> Result<Client, SinkError> {
    let mut config = config.clone();
    config.connect_timeout(CONNECTING).tcp_user_timeout(ANSWERING).keepalives_idle(ANSWERING / 4);
    // Only `require` uses TLS. With `prefer`, verification would fail on the self-signed certificates that many servers
    // have, whereas libpq does not verify them.
    let mut client = match config.get_ssl_mode() {
        SslMode::Require => {
            let roots = MakeRustlsConnect::with_native_certs();
            config.connect(roots.map_err(|_| SinkError::Address("the system has no root certificates"))?.0)
        }
        _ => config.connect(NoTls),
    }
    .map_err(refused)?;
    client.run("SET TIME ZONE 'UTC'; SET DateStyle = ISO; SET client_min_messages = warning").map(|_| client)
}

fn type_of(sort: ColumnType) -> &'static str {
    match sort {
        ColumnType::Time => "timestamptz",
        ColumnType::Hash | ColumnType::Text => "text",
        ColumnType::Number => "bigint",
        ColumnType::Money => "numeric(38, 9)",
    }
}

impl Database for Client {
    const QUOTE: char = '"';
    const END_SILENT_SESSION: &str = "SET idle_in_transaction_session_timeout = '15s'";

    fn run(&mut self, sql: &str) -> Result<Vec<Vec<String>>, SinkError> {
        let row = |message| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|at| row.get(at).unwrap_or("").to_owned()).collect())
            }
            _ => None,
        };
        Ok(self.simple_query(sql).map_err(refused)?.into_iter().filter_map(row).collect())
    }

    fn has(&mut self, table: &Table) -> Result<bool, SinkError> {
        Ok(self.run(&format!("SELECT 1 WHERE to_regclass('{}') IS NULL", table.name))?.is_empty())
    }

    fn columns(&mut self, table: &Table) -> Result<Vec<String>, SinkError> {
        Ok(self
            .run(&format!("SELECT attname FROM pg_attribute WHERE attrelid = to_regclass('{}')", table.name))?
            .into_iter()
            .filter_map(|row| row.into_iter().next())
            .collect())
    }

    fn create(&mut self, table: &Table) -> Result<(), SinkError> {
        let name = table.name;
        let columns = table.list(usize::MAX, |name, sort| format!("{name} {} NOT NULL", type_of(sort)));
        let index =
            if name == COUNTS.name { format!("CREATE INDEX ON {name} (ad_id, time)") } else { String::new() };
        self.run(&format!(
            "CREATE TABLE {name} ({columns}, PRIMARY KEY ({})); {index}",
            table.names(table.key)
        ))
        .map(drop)
    }

    fn upsert(&mut self, table: &Table, rows: &[Vec<String>]) -> Result<(), SinkError> {
        if rows.is_empty() {
            return Ok(());
        }
        let all = table.len();
        let arrays = (1..=all).map(|number| format!("${number}::text[]")).collect::<Vec<_>>().join(", ");
        let sql = format!(
            "INSERT INTO {} ({names}) SELECT {} FROM unnest({arrays}) AS given ({names}) ON CONFLICT ({}) DO UPDATE SET {}",
            table.name,
            table.list(all, |name, sort| format!("given.{name}::{}", type_of(sort))),
            table.names(table.key),
            table.list(all, |name, _| format!("{name} = excluded.{name}")),
            names = table.names(all),
        );
        let columns: Vec<Vec<&str>> =
            (0..all).map(|at| rows.iter().map(|row| row[at].as_str()).collect()).collect();
        self.execute(&sql, &columns.iter().map(|it| it as &(dyn ToSql + Sync)).collect::<Vec<_>>())
            .map(drop)
            .map_err(refused)
    }
}
