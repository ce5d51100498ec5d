//! `bench shared-log`: measures what a shared log costs in ingest rate, and in latency when its store is far away.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::http::Connection;
use super::options::{Bench, BenchError};
use super::serve::{Clicks, FLOOD, FLOOD_ROWS, STEADY, STEADY_ROWS, check};
use super::server::Server;

/// The time that is added to each request to the store.
const DELAY: Duration = Duration::from_millis(50);
/// How many times each of the two logs is flooded.
const RUNS: usize = 3;

pub(super) fn run(
    bench: &Bench,
    clicktally: &Path,
    scratch: &Path,
    out: &mut dyn Write,
) -> Result<(), BenchError> {
    let (endpoint, clicks) = (endpoint()?, Clicks::generate()?);
    let (time, prefix) = (Duration::from_secs(bench.seconds), jiff::Timestamp::now().as_second());
    let post = |rows| {
        let clicks = &clicks;
        move |connection: &mut Connection, _| connection.call("/v1/clicks", &clicks.take(rows, 0))
    };
    let start = |folder: &str, endpoint: &str, [flag, name]: [&str; 2]| {
        let flags = ["--memory", &bench.memory, flag, &format!("s3://bench/{prefix}/{name}")];
        Server::start_with(bench, clicktally, &scratch.join(folder), &flags, store_variables(endpoint))
    };

    let far = delaying_proxy(endpoint.clone())?;
    let writer = start("writer", &far, ["--log", "steady"])?;
    while writer.get("/v1/status")?["role"] != "writer" {
        std::thread::sleep(DELAY);
    }
    let standby = start("standby", &far, ["--log", "steady"])?;
    let on_writer = STEADY.run(writer.address, time, post(STEADY_ROWS))?;
    let on_standby = STEADY.run(standby.address, time, post(STEADY_ROWS))?;
    [standby, writer].iter().try_for_each(|server| check(server, &clicks))?;

    let mut rates = [Vec::new(), Vec::new()];
    for run in 0..2 * RUNS {
        let name = format!("flood-{run}");
        let server = start(&name, &endpoint, [["--archive", "--log"][run % 2], &name])?;
        clicks.sent.store(0, Ordering::Relaxed);
        rates[run % 2]
            .push(FLOOD.run(server.address, time, post(FLOOD_ROWS))?.per_second * FLOOD_ROWS as f64);
        check(&server, &clicks)?;
        drop(server);
        std::fs::remove_dir_all(scratch.join(name))?;
    }
    rates.iter_mut().for_each(|rates| rates.sort_by(f64::total_cmp));
    let [local, shared] = rates.map(|rates| rates[RUNS / 2]);
    writeln!(out, "{} s for each load. Every server's totals equal what was sent.\n", bench.seconds)?;
    writeln!(out, "| load | result |\n|---|---|\n| as fast as it goes, local log | {local:.0} clicks/s |")?;
    writeln!(out, "| the same, shared log | {shared:.0} clicks/s ({:.0}%) |", 100.0 * shared / local)?;
    for (place, load) in [("the writer", on_writer), ("a standby", on_standby)] {
        let rate = load.per_second * STEADY_ROWS as f64;
        writeln!(
            out,
            "| {rate:.0} clicks/s with {DELAY:?} more for each request: visible on {place} | {load} |"
        )?;
    }
    Ok(())
}

/// Returns the host and port of the S3 server that the environment names.
pub(super) fn endpoint() -> io::Result<String> {
    let how = "start an S3 server with the bucket `bench`, and set AWS_ENDPOINT to its http:// address, and its keys";
    let endpoint =
        std::env::var("AWS_ENDPOINT").ok().and_then(|it| Some(it.strip_prefix("http://")?.to_owned()));
    endpoint.ok_or_else(|| io::Error::other(how))
}

/// Returns the environment variables with which a server reaches the S3 server through `endpoint`.
pub(super) fn store_variables(endpoint: &str) -> Vec<(String, String)> {
    let own =
        [("AWS_ENDPOINT".into(), format!("http://{endpoint}")), ("AWS_ALLOW_HTTP".into(), "true".into())];
    std::env::vars().filter(|(name, _)| name.starts_with("AWS_")).chain(own).collect()
}

/// Returns the address of a proxy for `target` that holds back the start of each request for [`DELAY`].
fn delaying_proxy(target: String) -> io::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?.to_string();
    let connect = move |client: TcpStream| {
        let (store, is_answered) = (TcpStream::connect(&target)?, Arc::new(AtomicBool::new(true)));
        for (mut from, mut to, is_answer) in
            [(client.try_clone()?, store.try_clone()?, false), (store, client, true)]
        {
            let (is_answered, mut buffer) = (Arc::clone(&is_answered), vec![0; 1 << 16]);
            to.set_nodelay(true)?;
            std::thread::spawn(move || {
                while let Ok(length @ 1..) = from.read(&mut buffer) {
                    if is_answered.swap(is_answer, Ordering::SeqCst) && !is_answer {
                        std::thread::sleep(DELAY);
                    }
                    to.write_all(&buffer[..length])?;
                }
                to.shutdown(Shutdown::Write)
            });
        }
        io::Result::Ok(())
    };
    std::thread::spawn(move || listener.incoming().try_for_each(|client| connect(client?)));
    Ok(address)
}
