//! Tests that invoices never change once issued, and that together they always equal a recount.

use std::collections::{BTreeMap, BTreeSet};

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::{Server, T0, TINY, rebuild};
use crate::harness::Scratch;

const ADVERTISERS: [(&str, &str); 2] = [("acme", "America/New_York"), ("globex", "Asia/Kolkata")];
const CURRENCIES: [&str; 2] = ["USD", "EUR"];
const MONTHS: [&str; 4] = ["2026-02-01", "2026-03-01", "2026-04-01", "2026-05-01"];
const ADS: usize = 6;

/// A row of the catalog: an advertiser, a currency, and a price in cents.
type Terms = (usize, usize, i64);

/// What has been sent, in a form that the test recounts by itself.
#[derive(Default)]
struct Sent {
    /// Each click's ad and second.
    clicks: Vec<(usize, i64)>,
    voided: BTreeSet<usize>,
    /// Each ad's terms, by the second from which they hold.
    terms: [BTreeMap<i64, Terms>; ADS],
}

fn start_of(month: usize, zone: &str) -> i64 {
    MONTHS[month].parse::<jiff::civil::Date>().unwrap().in_tz(zone).unwrap().timestamp().as_second()
}

impl Sent {
    /// Returns the clicks and the cents of an advertiser in a currency, in the first `months` months.
    fn recount(&self, advertiser: usize, currency: usize, months: usize) -> (i64, i64) {
        let range = start_of(0, ADVERTISERS[advertiser].1)..start_of(months, ADVERTISERS[advertiser].1);
        let billed = self
            .clicks
            .iter()
            .enumerate()
            .filter(|(id, (_, second))| !self.voided.contains(id) && range.contains(second));
        let terms = billed.map(|(_, (ad, second))| self.terms[*ad].range(..=second).next_back().unwrap().1);
        terms
            .filter(|it| (it.0, it.1) == (advertiser, currency))
            .fold((0, 0), |sum, it| (sum.0 + 1, sum.1 + it.2))
    }

    fn catalog_rows(&self, ad: usize) -> String {
        let row = |(from, (advertiser, currency, cents)): (&i64, &Terms)| {
            let from = if *from == 0 { String::new() } else { from.to_string() };
            format!(
                "ad{ad},{from},c{advertiser},{},0.{cents:02},cpc,{}\n",
                ADVERTISERS[*advertiser].0, CURRENCIES[*currency]
            )
        };
        self.terms[ad].iter().map(row).collect()
    }
}

fn cents(cost: &Value) -> i64 {
    let (whole, fraction) = cost.as_str().unwrap().split_once('.').unwrap_or((cost.as_str().unwrap(), ""));
    format!("{whole}{fraction:0<2}").parse().unwrap()
}

#[test]
fn three_months_of_invoices_sum_to_the_recount_for_each_advertiser_and_currency() {
    for seed in 0..2 {
        let (scratch, mut random, mut sent) =
            (Scratch::new(), Xoshiro256PlusPlus::seed_from_u64(seed), Sent::default());
        let flags = if seed == 0 { "--archive-interval 1s" } else { TINY };
        let mut server = Server::start(&scratch, flags);
        (0..ADS).for_each(|ad| _ = sent.terms[ad].insert(0, (ad % 2, ad / 2 % 2, 10 + ad as i64)));
        server.catalog("PUT", &String::from_iter((0..ADS).map(|ad| sent.catalog_rows(ad)))).is(200);
        let (mut issued, mut billed, mut causes) = (Vec::new(), [[(0, 0); 2]; 2], BTreeSet::new());
        // Things keep happening between any two invoices, to every month so far.
        for (turn, (month, advertiser, currency)) in
            (0..12).map(|turn| (turn / 4, turn / 2 % 2, turn % 2)).enumerate()
        {
            // Most times are near the start of a month, where the advertisers' zones disagree about the month.
            let second = |random: &mut Xoshiro256PlusPlus| {
                let hours = [-6, -5, 4, 5, 300][random.random_range(0..5)];
                start_of(random.random_range(0..=month + 1), "UTC")
                    + hours * 3600
                    + random.random_range(0..3600)
            };
            sent.clicks.extend((0..150).map(|_| (random.random_range(0..ADS), second(&mut random))));
            let rows = sent
                .clicks
                .iter()
                .enumerate()
                .skip(turn * 100)
                .map(|(id, (ad, second))| format!("k{id},ad{ad},{second}\n"));
            server.post("/v1/clicks", format!("click_id,ad_id,ts\n{}", String::from_iter(rows))).is(200);
            let voids = BTreeSet::from_iter((0..10).map(|_| random.random_range(0..sent.clicks.len())));
            let rows = String::from_iter(voids.iter().map(|id| format!("k{id},-1\n")));
            server
                .post(&format!("/v1/corrections?id=voids-{turn}"), format!("click_id,diff\n{rows}"))
                .is(200);
            sent.voided.extend(voids);
            let (ad, from) = (random.random_range(0..ADS), second(&mut random) / 60 * 60);
            sent.terms[ad].insert(
                from,
                (random.random_range(0..2), random.random_range(0..2), random.random_range(1..100)),
            );
            server.catalog("PATCH", &sent.catalog_rows(ad)).is(200);
            if random.random_bool(0.6) {
                drop(server);
                server = Server::start(&scratch, flags);
            }

            let ((name, zone), code) = (ADVERTISERS[advertiser], CURRENCIES[currency]);
            let path = format!(
                "/v1/invoices?advertiser_id={name}&tz={zone}&currency={code}&from={}&to={}",
                MONTHS[month],
                MONTHS[month + 1]
            );
            let mut invoice = server.post(&path, "").is(200).json;
            invoice.as_object_mut().unwrap().remove("warnings");
            let (lines, carried) =
                (invoice["lines"].as_array().unwrap(), invoice["carried"].as_array().unwrap());
            assert_eq!(
                lines.iter().chain(carried).map(|it| cents(&it["cost"])).sum::<i64>(),
                cents(&invoice["total"]["cost"])
            );
            causes.extend(
                carried.iter().map(|it| it["cause"].as_str().unwrap().split(' ').next().unwrap().to_owned()),
            );
            let sum = &mut billed[advertiser][currency];
            *sum = (
                sum.0 + invoice["total"]["billable_clicks"].as_i64().unwrap(),
                sum.1 + cents(&invoice["total"]["cost"]),
            );
            assert_eq!(*sum, sent.recount(advertiser, currency, month + 1), "seed {seed}: {invoice}");
            issued.push((path, invoice));
        }
        assert_eq!(Vec::from_iter(causes), ["change", "correction", "late"]);

        server.wait_for_archive();
        server.stop();
        rebuild(&scratch);
        let server = Server::start(&scratch, flags);
        for (path, invoice) in &issued {
            assert_eq!(&server.post(path, "").is(200).json, invoice);
            assert_eq!(&server.get(&format!("/v1/invoices/{}", invoice["id"].as_str().unwrap())), invoice);
        }
    }
}

#[test]
fn an_invoice_needs_a_settled_range_of_its_own_and_one_currency() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    server.catalog("PUT", "a,,=c,acme,0.5,cpc,\nb,,=c,acme,2,cpc,EUR\n").is(200);
    server.clicks(&[("1", "a", 0), ("2", "b", 0)]);
    let issue = |query: &str| server.post(&format!("/v1/invoices?advertiser_id=acme&{query}"), "");
    issue("from=2026-05-01&to=2026-06-01").fails(400, "mixed_currency", "EUR and USD");
    issue("from=2026-05-01&to=2100-01-01&currency=USD").fails(409, "not_settled", "dry_run");
    issue("from=2026-05-01&currency=USD").is(400);
    issue("from=2026-05-01&to=2026-06-01&currency=GBP").fails(400, "bad_parameter", "no events in GBP");
    server.post("/v1/invoices?advertiser_id=Acme&from=2026-05-01&to=2026-06-01", "").fails(
        400,
        "bad_parameter",
        "Acme",
    );
    let tried = issue("from=2026-05-01&to=2026-06-01&currency=USD&dry_run=true").is(200).json;
    assert_eq!(
        (&tried["id"], &tried["total"]),
        (&Value::Null, &json!({"billable_clicks": 1, "cost": "0.5"}))
    );
    assert_eq!(server.get("/v1/invoices")["invoices"], json!([]));

    let command =
        format!("invoice --url http://{} --advertiser-id acme --currency USD --output csv", server.address);
    let header = "invoice,cause,campaign_id,ad_id,currency,clicks,invalid_clicks,billable_clicks,cost";
    scratch
        .run(&format!("{command} --from 2026-05-01 --to 2026-06-01"))
        .prints(0, &[header, "INV-000001,,'=c,a,USD,1,0,1,0.5"])
        .says("acme owes 0.5 USD")
        .says("also has 2 EUR");
    issue("from=2026-05-31&to=2026-07-01&currency=USD").is(409);
    server.post("/v1/corrections?id=fraud", "click_id,diff\n1,-1\n").is(200);
    let credit = [header, "INV-000001,correction fraud,'=c,a,USD,-1,0,-1,-0.5"];
    scratch.run(&format!("{command} --from 2026-06-01 --to 2026-07-01")).prints(0, &credit);
    assert_eq!(
        Vec::from_iter(server.call("GET", "/v1/invoices/INV-000002?format=csv", &[], b"").text.lines()),
        credit
    );
    assert_eq!(server.get(&format!("/v1/counts?from={T0}"))["total"]["clicks"], 1);

    assert!(!server.get("/v1/status").to_string().contains("[billing]"));
    server.stop();
    let server = Server::start(scratch.write("c.toml", "[billing]\ncurrency = 'CHF'"), "--config c.toml");
    assert!(server.get("/v1/status")["warnings"].to_string().contains("is CHF, and was USD"));
}
