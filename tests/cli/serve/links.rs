//! Tests signed links: what they record, what they refuse, and that the person always reaches the landing page.

use serde_json::{Value, json};

use super::machines::Machines;
use super::{Answer, Server, call, eventually};
use crate::harness::Scratch;
use crate::tools::{Port, signal};

const SECRET: &str = "--link-secret the-first-secret-of-the-test";
const SHOP: &str = "https://shop.example/shoes?size=42&note=a%20b";
const PERSON: (&str, &str) =
    ("user-agent", "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0");

/// Returns the path and the query of a link.
fn sign(flags: &str) -> String {
    let run = Scratch::new().run(&format!("link --url http://h {flags}"));
    run.stdout.trim().strip_prefix("http://h").unwrap_or_else(|| panic!("{run:?}")).into()
}

fn link(id: &str) -> String {
    sign(&format!(
        "{SECRET} --to {SHOP} --set ad_id=shoes,click_id={id},user_id=u{id},price=0.25,pricing=cpc"
    ))
}

#[track_caller]
fn follow(server: &Server, link: &str, headers: &[(&str, &str)]) -> Answer {
    let answer = server.call("GET", link, headers, b"").is(302);
    assert_eq!(answer.headers["location"], SHOP);
    answer
}

/// Waits until this many rows have been received, since a slow disk does not hold a redirect up.
fn received(server: &Server, rows: u64) {
    eventually(|| server.get("/v1/status")["received"] == rows);
}

fn outcome(server: &Server, name: &str) -> u64 {
    let (text, start) = (
        server.call("GET", "/metrics", &[], b"").text,
        format!("clicktally_links_total{{outcome=\"{name}\"}} "),
    );
    text.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok()).unwrap()
}

fn event(server: &Server, id: &str) -> Value {
    server.get(&format!("/v1/explain?click_id={id}"))["events"][0].take()
}

#[test]
fn a_link_counts_once_and_one_that_is_changed_leads_nowhere() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, SECRET);
    let good = link("1");
    assert!(
        follow(&server, &good, &[PERSON]).headers["cache-control"].to_str().unwrap().contains("no-store")
    );
    follow(&server, &format!("{good}&utm_source=mail&fbclid=x"), &[PERSON]);
    let refused = [
        good.replace("0.25", "9.25"),
        good.replace("shop.example", "evil.example"),
        good.replace("&pricing=cpc", ""),
        good.replace("redirect", "pixel"),
        good.replace("shoes%3F", "shoes%0D%0ASet-Cookie%3A"),
        good[..good.len() - 2].into(),
        good.split("&sig=").next().unwrap().into(),
        format!("{good}&price=9"),
        format!("{good}&campaign_id=other"),
        format!("{good}&utm_x={}", "x".repeat(9000)),
    ];
    for link in &refused {
        let answer = server.call("GET", link, &[], b"").fails(400, "bad_link", "link");
        assert!(!answer.headers.contains_key("location"), "{link}");
    }
    let expired = sign(&format!("{SECRET} --to {SHOP} --set ad_id=shoes,click_id=2,expires=1700000000000"));
    follow(&server, &expired, &[]);
    server.call("GET", &expired.replace("1700000000", "4700000000"), &[], b"").is(400);
    let pixel = sign(&format!("{SECRET} --pixel --expires 1h --set ad_id=shoes,event_id=1"));
    let (request, mut image) = (format!("GET {pixel} HTTP/1.0\r\n\r\n"), Vec::new());
    std::io::Read::read_to_end(&mut server.raw(request.as_bytes()), &mut image).unwrap();
    assert!(image[image.len() - 43..].starts_with(b"GIF89a"));
    received(&server, 3);
    let totals = json!({"clicks": 1, "impressions": 1, "cost": "0.25"});
    assert_eq!(server.get("/v1/counts?metrics=clicks,impressions,cost")["total"], totals);
    assert_eq!([outcome(&server, "refused"), outcome(&server, "expired")], [refused.len() as u64 + 1, 1]);

    // After a crash and a rotation, both secrets work until the old one is withdrawn.
    drop(server);
    let new = "--link-secret the-second-secret-of-the-test";
    let server = Server::start(&scratch, &format!("{new},the-first-secret-of-the-test"));
    follow(&server, &good, &[]);
    follow(&server, &sign(&format!("{new} --to {SHOP} --set ad_id=shoes,click_id=3")), &[]);
    received(&server, 5);
    assert_eq!(server.total(), 2);
    drop(server);
    Server::start(&scratch, new).call("GET", &good, &[], b"").fails(400, "bad_link", "withdrawn");
}

#[test]
fn the_command_refuses_a_link_that_would_not_work() {
    let scratch = Scratch::new();
    for (flags, message) in [
        ("--to shop.example --set ad_id=a,click_id=1", "whole address"),
        ("--to javascript://%0Aalert(1) --set ad_id=a,click_id=1", "whole address"),
        ("--to https://a.example --set ad_id=a", "click_id"),
        ("--to https://a.example --set ad_id=a,click_id=1,ip=10.0.0.1", "comes from the request"),
        ("--to https://a.example --set ad_id=a,click_id=1,price=free,pricing=cpc", "price"),
    ] {
        scratch.run(&format!("link {SECRET} {flags}")).fails(2, message);
    }
    let mut broken = scratch.command(&format!("link {SECRET} --set ad_id=a,click_id=1 --to"));
    let output = broken.arg("https://a.example/\r\nSet-Cookie: a=b").output().unwrap();
    assert!(output.stdout.is_empty() && String::from_utf8_lossy(&output.stderr).contains("line break"));
}

#[test]
fn the_manuals_python_signs_what_the_server_accepts() {
    let manual = include_str!("../../../docs/links.md");
    let code = manual.split("```python\n").nth(1).unwrap().split("```").next().unwrap();
    let mut python = std::process::Command::new("python3");
    let output = python.args(["-c", code]).env("CLICKTALLY_LINK_SECRET", &SECRET[14..]).output().unwrap();
    let (scratch, printed) = (Scratch::new(), String::from_utf8(output.stdout).unwrap());
    let server = Server::start(&scratch, SECRET);
    let answer = server.call("GET", &printed.trim()[printed.find("/v1/").unwrap()..], &[], b"").is(302);
    assert_eq!(answer.headers["location"], "https://shop.example/caf%C3%A9?size=42");
    eventually(|| server.total() == 1);
}

#[test]
fn a_checker_leaves_the_link_to_the_person() {
    let scratch = Scratch::new();
    scratch.write("clouds.txt", "198.51.100.0/24\n");
    scratch.write(
        "c.toml",
        "[fraud]\nrules = ['blocked', 'bot', 'repeat', 'prefetch', 'data_center']\ndata_centers = ['clouds.txt']",
    );
    let server = Server::start(&scratch, &format!("{SECRET} --config c.toml --trusted-proxy 127.0.0.1"));
    let checkers = [
        vec![PERSON, ("sec-purpose", "prefetch;prerender")],
        vec![PERSON, ("x-purpose", "preview")],
        vec![("user-agent", "Slackbot-LinkExpanding 1.0 (+https://api.slack.com/robots)")],
        vec![PERSON, ("x-forwarded-for", "198.51.100.7")],
    ];
    for (id, headers) in checkers.iter().enumerate() {
        follow(&server, &link(&id.to_string()), headers);
        follow(&server, &link(&id.to_string()), &[PERSON]);
    }
    server.call("HEAD", &link("4"), &[PERSON], b"").is(302);
    follow(&server, &link("4"), &[PERSON]);
    received(&server, 10);
    let counts = server.get("/v1/counts?by=reason&step=all&metrics=clicks,cost");
    let rows = counts["rows"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| format!("{} {} {}", it["reason"], it["clicks"], it["cost"]));
    assert_eq!(
        Vec::from_iter(rows),
        [r#""" 5 "1.25""#, r#""bot" 1 "0""#, r#""data_center" 1 "0""#, r#""prefetch" 3 "0""#]
    );
    assert_eq!(server.post("/v1/reconcile?last=1h", "").is(200).json["drift_rows"], 0);

    // A block that is lifted leaves one click, and rules that are taken back leave each link paid for once.
    server.post("/v1/corrections?id=block", "block_ip,from,diff\n4.4.4.4,2026-01-01,1").is(200);
    follow(&server, &link("5"), &[PERSON, ("x-forwarded-for", "4.4.4.4")]);
    follow(&server, &link("5"), &[PERSON]);
    received(&server, 12);
    server.call("DELETE", "/v1/corrections/block", &[], b"").is(200);
    drop(server);
    scratch.write("c.toml", "[fraud]\nrules = ['score']\nfrom = '2026-01-01'");
    let total =
        Server::start(&scratch, "--config c.toml").get("/v1/counts?metrics=billable_clicks,cost")["total"]
            .take();
    assert_eq!(total, json!({"billable_clicks": 11, "cost": "1.5"}));
}

#[test]
fn only_a_named_proxy_is_believed_and_the_links_listener_serves_nothing_else() {
    let (scratch, port) = (Scratch::new(), Port::free());
    let forwarded = [("x-forwarded-for", "1.1.1.1, 203.0.113.9, 10.0.0.2")];
    for (id, proxies, ip) in [
        ("1", "", "127.0.0.1"),
        ("2", "--trusted-proxy 127.0.0.1", "10.0.0.2"),
        ("3", "--trusted-proxy 127.0.0.1,10.0.0.0/8", "203.0.113.9"),
    ] {
        let server = Server::start(&scratch, &format!("{SECRET} --link-listen {port} {proxies}"));
        let public =
            |method, path: &str| call(&port.to_string(), method, path, &forwarded, b"").unwrap().status;
        assert_eq!(public("GET", &link(id)), 302);
        for (method, path) in [
            ("GET", "/v1/status"),
            ("GET", "/"),
            ("GET", "/metrics"),
            ("POST", "/v1/clicks"),
            ("POST", "/collected"),
        ] {
            assert_eq!(public(method, path), 404, "{path}");
        }
        server.post("/collected", "{}").is(404);
        received(&server, id.parse().unwrap());
        assert_eq!(event(&server, id)["ip"], ip);
        if proxies.is_empty() {
            eventually(|| server.log().contains("name it with --trusted-proxy"));
        }
    }
}

#[test]
fn a_person_is_redirected_while_the_writer_is_frozen_and_their_click_is_counted_later() {
    let machines = Machines::new(SECRET);
    let [leader, follower] = &machines.start_all(2, "")[..] else { unreachable!() };
    let scratch = Scratch::new();
    let member = |folder| {
        Server::spawn(scratch.command(&format!(
            "serve --data-dir {folder} --listen 127.0.0.1:0 --log store --failover-after 1h {SECRET}"
        )))
    };
    let writer = member("a");
    eventually(|| writer.get("/v1/status")["role"] == "writer");
    for (writer, other) in [(leader, follower), (&writer, &member("b"))] {
        let links = [link("1"), link("2")];
        follow(other, &links[0], &[]);
        received(writer, 1);
        signal(&writer.child, "STOP");
        follow(other, &links[1], &[]);
        signal(&writer.child, "CONT");
        eventually(|| writer.total() == 2);
    }
}

#[test]
fn a_click_that_cannot_be_logged_is_counted_as_lost() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, &format!("{SECRET} --log store"));
    eventually(|| server.get("/v1/status")["role"] == "writer");
    std::fs::rename(scratch.path("store"), scratch.path("away")).unwrap();
    follow(&server, &link("1"), &[]);
    eventually(|| outcome(&server, "lost") == 1);
    assert_eq!((server.total(), outcome(&server, "recorded")), (json!(0), 0));
}
