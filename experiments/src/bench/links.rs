//! `bench links`: follows signed links at a steady rate and as fast as they go, and checks that each is counted once.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use clicktally_connectors::{LinkKind, LinkSecrets};

use super::load::Load;
use super::options::{Bench, BenchError, number, same};
use super::server::Server;

const SECRET: &str = "the-secret-of-the-benchmark";
const STEADY_RATE: u32 = 20_000;
const CONNECTIONS: usize = 256;
/// Links are signed beforehand, for at most this rate. Any more requests repeat links.
const SIGNED_RATE: u64 = 60_000;

pub(super) fn run(
    bench: &Bench,
    clicktally: &Path,
    scratch: &Path,
    out: &mut dyn Write,
) -> Result<(), BenchError> {
    let secrets = LinkSecrets::new(&[SECRET.into()]).map_err(io::Error::other)?;
    let sign = |id: u64| {
        let (id, ad) = (format!("c{id}"), format!("ad_{}", id % 1000));
        let fields = [
            ("click_id", &*id),
            ("ad_id", &ad),
            ("price", "0.25"),
            ("pricing", "cpc"),
            ("to", "https://shop.example/shoes"),
        ];
        secrets.sign(LinkKind::Redirect, &fields.map(|(name, value)| (name.into(), value.into())))
    };
    let links = (0..SIGNED_RATE * bench.seconds)
        .map(sign)
        .collect::<Result<Vec<_>, _>>()
        .map_err(io::Error::other)?;
    let time = Duration::from_secs(bench.seconds);
    writeln!(
        out,
        "{CONNECTIONS} connections, {} s for each load. Every link is counted once.\n",
        bench.seconds
    )?;
    writeln!(out, "| load | redirects | `/healthz` |\n|---|---|---|")?;
    for (name, per_second) in [("steady", Some(STEADY_RATE)), ("as fast as it goes", None)] {
        let server = Server::start(bench, clicktally, &scratch.join(name), &["--link-secret", SECRET])?;
        let load = Load { connections: CONNECTIONS, per_second };
        let redirects = load.get(server.address, time, "302", |turn| &links[turn as usize % links.len()])?;
        let probes = load.get(server.address, time.min(Duration::from_secs(5)), "200", |_| "/healthz")?;
        let counted = number(&server.get("/v1/counts?last=1h")?["total"]["clicks"]);
        same("the number of clicks", counted as usize, redirects.sorted.len().min(links.len()))?;
        let [redirects, probes] = [redirects, probes].map(|it| format!("{:.0}/s: {it}", it.per_second));
        writeln!(out, "| {name} | {redirects} | {probes} |")?;
    }
    Ok(())
}
