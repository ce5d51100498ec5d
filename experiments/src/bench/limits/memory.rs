//! Measures the peak memory of a server under `--memory 512MiB` through each heavy request, and through the restart after
//! it is then killed.

use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::Path;
use std::time::{Duration, Instant};

use clicktally_engine::MemoryBudget;

use super::clicks::{Row, START_MS, expect_total, post, scramble, skewed_ad};
use crate::bench::http::Connection;
use crate::bench::options::{Bench, BenchError};
use crate::bench::server::{Server, joined};

const ADS: u64 = 90_000;
const BY_AD: &str = "from=2026-01-01&step=all&by=ad_id&metrics=clicks,invalid_clicks,cost";

pub(super) struct Subject<'a> {
    pub(super) bench: &'a Bench,
    pub(super) clicktally: &'a Path,
    pub(super) data: &'a Path,
}

fn mib(bytes: Option<u64>) -> String {
    bytes.map_or("unknown".into(), |bytes| format!("{} MiB", bytes >> 20))
}

impl Subject<'_> {
    fn start(&self) -> Result<Server, BenchError> {
        Server::start(self.bench, self.clicktally, self.data, &["--memory", "512MiB", "--fraud"])
    }

    /// Kills and restarts the server, and checks a total before and after.
    fn finish(&self, name: String, server: Server, start: Instant, (metric, total): (&str, u64)) -> Row {
        let seconds = start.elapsed().as_secs_f64();
        expect_total(&server, metric, total)?;
        let peak = mib(server.peak_bytes());
        drop(server);
        let server = self.start()?;
        expect_total(&server, metric, total)?;
        Ok((name, format!("{peak}, in {seconds:.1} s; {} at the restart", mib(server.peak_bytes()))))
    }

    /// Starts a server that has this many clicks, at the standard workload's rate, by as many users.
    fn with_traffic(&self, clicks: u64) -> Result<Server, BenchError> {
        let server = self.start()?;
        post(&server, 0..clicks, |it| (skewed_ad(it, 100_000), it as i64 * 1000 / 11_600, it))
            .map(|()| server)
    }

    pub(super) fn block(&self) -> Row {
        let clicks = self.bench.clicks.unwrap_or(20_000_000);
        let (server, start) = (self.with_traffic(clicks)?, Instant::now());
        Connection::open(server.address)?
            .call("/v1/corrections", b"block_ip,from,diff\n10.0.0.0/8,2026-01-01,1")?;
        self.finish(format!("a block that hits {clicks} clicks"), server, start, ("invalid_clicks", clicks))
    }

    pub(super) fn diff(&self) -> Row {
        let rows = MemoryBudget::LEAST.correction_rows() as u64;
        let (server, start) = (self.with_traffic(rows)?, Instant::now());
        let voids = String::from_iter((0..rows).map(|number| format!("{:x},-1\n", scramble(number))));
        Connection::open(server.address)?
            .call("/v1/corrections", format!("click_id,diff\n{voids}").as_bytes())?;
        let (taken, busy) = (start.elapsed(), mib(server.resident_bytes()));
        std::thread::sleep(Duration::from_secs(20));
        let idle = mib(server.resident_bytes());
        let name = format!(
            "a diff file of {rows} rows that voids every click; {busy} after it, and {idle} 20 s later"
        );
        self.finish(name, server, Instant::now() - taken, ("clicks", 0))
    }

    /// Every other click comes from one user and address, and is invalid. Each of the rest has its own.
    pub(super) fn flood(&self) -> Row {
        let (server, start, clicks) =
            (self.start()?, Instant::now(), self.bench.clicks.unwrap_or(20_000_000) / 8 * 2);
        post(&server, 0..clicks, |it| (1, (scramble(it) % 60_000) as i64, if it % 2 == 0 { 0 } else { it }))?;
        let network = |visitor| scramble(visitor).to_le_bytes()[..2].to_vec();
        let neighbours =
            (1..clicks).step_by(2).filter(|visitor| network(*visitor) == network(0)).count() as u64;
        let name = format!("{clicks} clicks for one ad in one minute");
        self.finish(name, server, start, ("invalid_clicks", clicks / 2 + neighbours))
    }

    fn with_ads(&self) -> Result<Server, BenchError> {
        let server = self.start()?;
        post(&server, 0..ADS, |it| (it, 0, it)).map(|()| server)
    }

    /// Each subscriber reads its snapshot, and then a diff of 20,000 rows.
    pub(super) fn subscribers(&self) -> Row {
        let (server, start) = (self.with_ads()?, Instant::now());
        let read = |stream: &mut BufReader<TcpStream>, name: &str| {
            let mut line = String::new();
            while !line.starts_with("event: ") && !line.starts_with('{') {
                line.clear();
                stream
                    .read_line(&mut line)
                    .ok()
                    .filter(|count| *count > 0)
                    .ok_or(io::ErrorKind::UnexpectedEof)?;
            }
            let bytes = stream.skip_until(b'\n')? + stream.skip_until(b'\n')?;
            let is_right = line.trim() == format!("event: {name}") && bytes > 20_000 * 100;
            if is_right { Ok(()) } else { Err(io::Error::other(format!("a subscriber got {line}"))) }
        };
        let request = format!("GET /v1/changes?{BY_AD} HTTP/1.0\r\n\r\n");
        let mut streams =
            (0..256).map(|_| ask(&server, &request).map(BufReader::new)).collect::<io::Result<Vec<_>>>()?;
        streams.iter_mut().try_for_each(|stream| read(stream, "snapshot"))?;
        post(&server, ADS..ADS + 20_000, |it| (it - ADS, 1, it))?;
        streams.iter_mut().try_for_each(|stream| read(stream, "diff"))?;
        self.finish(
            format!("256 subscribers to a query of {ADS} rows"),
            server,
            start,
            ("clicks", ADS + 20_000),
        )
    }

    /// The clients arrive in waves, so that the limit on waiting reads turns none of them away.
    pub(super) fn unread(&self) -> Row {
        let (server, start, mut streams) = (self.with_ads()?, Instant::now(), Vec::new());
        let (request, mut answered) =
            (format!("GET /v1/counts?{BY_AD} HTTP/1.1\r\nhost: localhost\r\n\r\n"), 0);
        for _ in 0..9 {
            let wave = (0..100).map(|_| ask(&server, &request)).collect::<io::Result<Vec<_>>>()?;
            for stream in &wave {
                let mut status = [0; 12];
                stream.peek(&mut status)?;
                answered += usize::from(status.ends_with(b"200"));
            }
            streams.extend(wave);
        }
        let name =
            format!("900 clients that never read its answer, of which {answered} got 200 and the rest 429");
        self.finish(name, server, start, ("clicks", ADS))
    }

    pub(super) fn gzip(&self) -> Row {
        let row = |number: usize| format!("{},a,{START_MS},{:0200}\n", number % 100, number % 100);
        let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
        packer.write_all(b"click_id,ad_id,ts,user_id\n")?;
        (0..(128 << 20) / row(99).len()).try_for_each(|number| packer.write_all(row(number).as_bytes()))?;
        let (body, server, start) = (packer.finish()?, self.start()?, Instant::now());
        std::thread::scope(|scope| {
            let post = || Connection::open(server.address)?.call("/v1/clicks", &body);
            Vec::from_iter((0..50).map(|_| scope.spawn(post))).into_iter().try_for_each(joined)
        })?;
        self.finish("50 gzip bodies at once, of 128 MiB each unpacked".into(), server, start, ("clicks", 100))
    }
}

/// Sends a request, and returns the connection without reading from it.
fn ask(server: &Server, request: &str) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect(server.address)?;
    stream.set_read_timeout(Some(Duration::from_secs(120)))?;
    stream.write_all(request.as_bytes()).map(|()| stream)
}
