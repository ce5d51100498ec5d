//! Real database servers on loopback, which can be crashed and started again.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use mysql::prelude::Queryable;

use crate::harness::Scratch;
use crate::tools::{Daemon, Port, find, is_root, program, signal};

pub(crate) const PASSWORD: &str = "the-password-of-the-test";
/// The user id that PostgreSQL runs under when the tests run as root, which it refuses to be.
const NOBODY: u32 = 65_534;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum DatabaseKind {
    Postgres,
    /// MySQL, or MariaDB if that is on the PATH.
    MySql,
    Redis,
}

pub(crate) struct Database {
    daemon: Option<Daemon>,
    pub(crate) sort: DatabaseKind,
    port: Port,
    /// The folder of the server. For MySQL, it has the certificate of a private CA as `ca.pem`.
    pub(crate) scratch: Scratch,
}

impl Database {
    pub(crate) fn new(sort: DatabaseKind) -> Self {
        let mut database = Self { daemon: None, sort, port: Port::free(), scratch: Scratch::new() };
        database.scratch.write("password", PASSWORD);
        if sort == DatabaseKind::MySql {
            crate::certificates::write_certificates(&database.scratch);
        }
        if sort == DatabaseKind::Postgres && is_root() {
            std::os::unix::fs::chown(database.scratch.path(""), Some(NOBODY), None).unwrap();
        }
        let setup = match sort {
            DatabaseKind::Postgres => Some((
                "initdb",
                "-D data -U tester --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync",
            )),
            DatabaseKind::MySql if find("mariadbd").is_some() => Some((
                "mariadb-install-db",
                "--no-defaults --datadir=DATA --auth-root-authentication-method=normal",
            )),
            DatabaseKind::MySql => Some(("mysqld", "--no-defaults --initialize-insecure --datadir=DATA")),
            DatabaseKind::Redis => None,
        };
        if let Some(output) = setup.map(|(name, flags)| database.command(name, flags).output().unwrap()) {
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        database.start();
        if sort == DatabaseKind::MySql {
            let user = format!("CREATE USER tester@localhost IDENTIFIED BY '{PASSWORD}'");
            let mut root = mysql::Conn::new(&*format!("mysql://root@{}", database.port)).unwrap();
            ["CREATE DATABASE ads", &user, "GRANT ALL ON ads.* TO tester@localhost"]
                .iter()
                .for_each(|sql| root.query_drop(sql).unwrap());
        }
        database
    }

    fn command(&self, name: &str, flags: &str) -> Command {
        let mut command = Command::new(match self.sort {
            DatabaseKind::Postgres => debians(name).unwrap_or_else(|| program("postgresql", name)),
            DatabaseKind::MySql => program("mysql-server", name),
            DatabaseKind::Redis => program("redis-server", name),
        });
        let data = self.scratch.path("data");
        command
            .args(flags.split(' ').map(|flag| flag.replace("DATA", data.to_str().unwrap())))
            .current_dir(self.scratch.path(""));
        match self.sort {
            DatabaseKind::Postgres if is_root() => _ = command.uid(NOBODY).gid(NOBODY),
            DatabaseKind::MySql if is_root() => _ = command.arg("--user=root"),
            _ => {}
        }
        command
    }

    pub(crate) fn url(&self, password: &str) -> String {
        match self.sort {
            DatabaseKind::Postgres => format!("postgres://tester:{password}@{}/postgres", self.port),
            DatabaseKind::MySql => format!("mysql://tester:{password}@{}/ads", self.port),
            DatabaseKind::Redis => format!("redis://:{password}@{}", self.port),
        }
    }

    /// Starts the server unless it is running, and waits until it accepts connections.
    pub(crate) fn start(&mut self) {
        let port = self.port.0;
        let mysql = format!(
            "--no-defaults --datadir=DATA --bind-address=127.0.0.1 --port={port} --socket=DATA/socket --loose-mysqlx=0 \
             --ssl-cert=DATA/../server.pem --ssl-key=DATA/../server.key"
        );
        let mut command = match self.sort {
            _ if self.daemon.is_some() => return,
            DatabaseKind::Postgres => self
                .command("postgres", &format!("-D data -h 127.0.0.1 -p {port} -c unix_socket_directories=")),
            DatabaseKind::MySql => {
                self.command(if find("mariadbd").is_some() { "mariadbd" } else { "mysqld" }, &mysql)
            }
            // Redis runs without persistence, so a crash empties it.
            DatabaseKind::Redis => self.command(
                "redis-server",
                &format!("--bind 127.0.0.1 --port {port} --requirepass {PASSWORD} --save "),
            ),
        };
        let log = std::fs::File::create(self.scratch.path("log")).unwrap();
        self.daemon = Some(Daemon(command.stdout(Stdio::null()).stderr(log).spawn().unwrap()));
        let start = Instant::now();
        while match self.sort {
            DatabaseKind::Postgres => {
                postgres::Client::connect(&self.url(PASSWORD), postgres::NoTls).is_err()
            }
            DatabaseKind::MySql => mysql::Conn::new(&*format!("mysql://root@{}", self.port)).is_err(),
            DatabaseKind::Redis => redis::Client::open(self.url(PASSWORD)).unwrap().get_connection().is_err(),
        } {
            assert!(start.elapsed() < Duration::from_secs(90), "{}", self.scratch.read("log"));
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// Stops the server without a clean shutdown, so that the next start is a crash recovery.
    pub(crate) fn crash(&mut self) {
        // SIGQUIT aborts all of PostgreSQL's processes. The other servers are killed when the daemon is dropped.
        if let Some(mut daemon) = self.daemon.take().filter(|_| self.sort == DatabaseKind::Postgres) {
            signal(&daemon.0, "QUIT");
            daemon.0.wait().unwrap();
        }
    }

    /// Runs a SQL query, and returns its rows as text.
    pub(crate) fn query(&self, sql: &str) -> Vec<Vec<String>> {
        if self.sort == DatabaseKind::MySql {
            let rows: Vec<mysql::Row> = mysql::Conn::new(&*self.url(PASSWORD)).unwrap().query(sql).unwrap();
            return rows
                .into_iter()
                .map(|row| row.unwrap().into_iter().map(mysql::from_value).collect())
                .collect();
        }
        let mut client = postgres::Client::connect(&self.url(PASSWORD), postgres::NoTls).unwrap();
        let row = |message| match message {
            postgres::SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|at| row.get(at).unwrap().to_owned()).collect())
            }
            _ => None,
        };
        client
            .simple_query(&format!("SET TIME ZONE 'UTC'; {sql}"))
            .unwrap()
            .into_iter()
            .filter_map(row)
            .collect()
    }

    pub(crate) fn redis<T: redis::FromRedisValue>(&self, words: &[&str]) -> T {
        let mut connection = redis::Client::open(self.url(PASSWORD)).unwrap().get_connection().unwrap();
        redis::cmd(words[0]).arg(&words[1..]).query(&mut connection).unwrap()
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.crash();
    }
}

/// Finds a PostgreSQL program where Debian installs it, which is not on the PATH.
fn debians(name: &str) -> Option<PathBuf> {
    let versions = std::fs::read_dir("/usr/lib/postgresql").ok()?.flatten();
    versions.map(|version| version.path().join("bin").join(name)).filter(|path| path.is_file()).max()
}
