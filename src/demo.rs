//! The `demo` command: starts a server in a temporary folder, loads a day of generated history into it, and then keeps
//! sending live traffic.

use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, SystemTime};

use clicktally_connectors::{Client, ClientError, format_minute};
use clicktally_dataflow::minute_of;
use clicktally_experiments::Market;
use serde_json::json;

use crate::outcome::{Error, Outcome, say};
use crate::serve::Serve;

const CONFIG: &str = "clock = 'event'\ndimensions = ['ad_format']\nreconcile_every = '5m'\nlog_level = 'warn'\n[fraud]\n[alerts]\nclicks_without_conversions = 2000\n";
/// How many seconds at the end of the history include wins and win notices, which are the bulk of the events.
const BIDDER_SECONDS: i64 = 2 * 3600;
/// The interval between the corrections that are posted during live traffic.
const CORRECTION_SECONDS: i64 = 40;

#[derive(clap::Args)]
pub(crate) struct Demo {
    /// The address to serve HTTP on [default: 127.0.0.1:8080, or a free port]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
}

impl Demo {
    pub(crate) fn run(self) -> Outcome {
        let folder = tempfile::Builder::new()
            .prefix("clicktally-demo-")
            .tempdir()
            .map_err(Error::at(&std::env::temp_dir()))?;
        let config = folder.path().join("config.toml");
        std::fs::write(&config, CONFIG).map_err(Error::at(&config))?;
        let free_port = || if TcpListener::bind("127.0.0.1:8080").is_ok() { 8080 } else { 0 };
        let listen = self.listen.unwrap_or_else(|| format!("127.0.0.1:{}", free_port()));
        Serve::of(folder.path().join("data"), config, listen).run(Some(|address| {
            std::thread::spawn(move || {
                feed(address).map_err(|error| say(format_args!("the traffic has stopped: {error}")))
            });
        }))
    }
}

/// Posts a catalog, a day of history, budgets, invoices and a first correction, and then live traffic until a request fails.
fn feed(address: SocketAddr) -> Result<(), ClientError> {
    let now = || SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs() as i64);
    let client = Client::new(&format!("http://{address}"), None, Duration::from_secs(30))?;
    let (mut market, start, mut body) = (Market::new(1), now(), String::new());
    let post = |path: &str, body: &str| client.post(path, &[], body.as_bytes(), |_| {}).map(drop);
    say(format_args!(
        "Making a day of history, which takes up to a minute; watch it arrive at http://{address}"
    ));
    client.upload("/v1/catalog", true, &[], Market::catalog().as_bytes(), |_| {})?;
    let mut old_voids = None;
    for second in start - 86_400..start {
        market.second(second, start - second < BIDDER_SECONDS, &mut body);
        if second == start - 86_400 + 60 {
            old_voids = Some(market.correction());
        }
        if body.len() > 2 << 20 {
            post("/v1/events", &std::mem::take(&mut body))?;
        }
    }
    post("/v1/events", &std::mem::take(&mut body))?;
    for (advertiser, campaign, daily) in Market::CAMPAIGNS {
        let budget = json!({"advertiser_id": advertiser, "daily": daily, "total": daily * if campaign == "trains" { 1 } else { 30 }});
        client.put("/v1/budgets", campaign, &budget, |_| {})?;
    }
    let yesterday = format_minute(minute_of((start - 86_400) * 1000));
    post(&format!("/v1/days/{}/close?force=true", &yesterday[..10]), "")?;
    // The correction comes between two invoices, so that the second carries it.
    let invoice = |advertiser: &str, from: i64, to: i64| {
        let [from, to] = [from, to].map(|hours| (start / 3600 - hours) * 3600);
        post(&format!("/v1/invoices?advertiser_id={advertiser}&from={from}&to={to}"), "")
    };
    ["outdoors", Market::FIXED_PRICES].into_iter().try_for_each(|advertiser| invoice(advertiser, 24, 12))?;
    post("/v1/corrections?id=dispute-1", &old_voids.unwrap_or_default())?;
    invoice("outdoors", 12, 2)?;
    // The first request for budgets reads the campaigns' history, so make it before the dashboard is announced.
    client.get("/v1/budgets", &[], |_| {})?;
    say(format_args!("The dashboard is at http://{address}\nCtrl-C ends the demo, and deletes its data."));

    for second in start.. {
        while now() < second {
            std::thread::sleep(Duration::from_millis(100));
        }
        market.second(second, true, &mut body);
        post("/v1/events", &std::mem::take(&mut body))?;
        if (second - start) % CORRECTION_SECONDS == 5 {
            post(
                &format!("/v1/corrections?id=fraud-review-{}", (second - start) / CORRECTION_SECONDS + 1),
                &market.correction(),
            )?;
        }
    }
    Ok(())
}
