//! Tests what an operator does to a running server: reloading its settings, naming tokens, alerting and backing up.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use clicktally_dataflow::Rules;
use serde_json::{Value, json};

use super::oracle::{FRAUD, Traffic};
use super::{Server, T0, TINY, eventually};
use crate::harness::Scratch;
use crate::tools::signal;

fn token(name: &str) -> String {
    format!("[[tokens]]\nname = '{name}'\ntoken = '{name}-0123456789abcdef'\nscopes = ['admin']\n")
}

fn call_as(server: &Server, name: &str, method: &str, path: &str, body: &str) -> super::Answer {
    server.call(
        method,
        path,
        &[("authorization", &format!("Bearer {name}-0123456789abcdef"))],
        body.as_bytes(),
    )
}

#[test]
fn a_hangup_reloads_the_tokens_and_a_wrong_config_is_ignored() {
    let scratch = Scratch::new();
    let server = Server::start(scratch.write("c.toml", token("old")), "--config c.toml");
    let status = |name| call_as(&server, name, "GET", "/v1/status", "").status;
    scratch.write("c.toml", token("new"));
    assert_eq!(scratch.run("serve --check --config c.toml --data-dir data").code, 0);
    signal(&server.child, "HUP");
    eventually(|| status("new") == 200);
    assert_eq!(status("old"), 401);

    scratch.write("c.toml", token("old").replace("admin", "everything"));
    scratch.run("serve --check --config c.toml --data-dir data").fails(2, "everything");
    signal(&server.child, "HUP");
    eventually(|| server.log().contains("everything"));
    assert_eq!([status("old"), status("new")], [401, 200]);
}

#[test]
fn each_change_is_listed_with_its_tokens_name_after_a_restart() {
    let scratch = Scratch::new();
    let server = Server::start(scratch.write("c.toml", token("finance") + &token("ops")), "--config c.toml");
    call_as(&server, "ops", "POST", "/v1/clicks", &format!("click_id,ad_id,ts\n2,a,{T0}")).is(200);
    let changes = [
        ("PUT", "/v1/catalog", "ad_id,advertiser_id\na,acme\n", "/v1/catalog"),
        ("POST", "/v1/corrections?id=fix", "click_id,diff\n1,-1\n", "/v1/corrections"),
        ("PUT", "/v1/budgets/spring", r#"{"total": "10"}"#, "/v1/budgets"),
        ("POST", "/v1/days/2026-05-28/close", "", "/v1/billing?day=2026-05-28"),
        ("POST", "/v1/invoices?advertiser_id=acme&from=2026-05-01&to=2026-06-01", "", "/v1/invoices"),
        ("POST", "/v1/erasures", r#"{"user_id": "u"}"#, "/v1/erasures"),
    ];
    changes
        .iter()
        .for_each(|(method, path, body, _)| _ = call_as(&server, "finance", method, path, body).is(200));
    call_as(&server, "ops", "DELETE", "/v1/corrections/fix", "").is(200);
    drop(server);
    let server = Server::start(&scratch, "--config c.toml");
    for (.., path) in changes {
        let text = call_as(&server, "ops", "GET", path, "").is(200).text;
        assert!(text.contains(r#""by":"finance""#), "{path}: {text}");
    }
    assert_eq!(
        call_as(&server, "ops", "GET", "/v1/corrections", "").json["corrections"][0]["reverted_by"],
        "ops"
    );
}

/// Answers the next request with a status, and returns its body.
fn receive(listener: &TcpListener, status: u16) -> Value {
    let mut accepted = None;
    eventually(|| {
        accepted = listener.accept().ok();
        accepted.is_some()
    });
    let mut stream = BufReader::new(accepted.unwrap().0);
    let head =
        Vec::from_iter(stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()));
    let length =
        head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap()];
    stream.read_exact(&mut body).unwrap();
    write!(stream.get_mut(), "HTTP/1.1 {status} X\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
        .unwrap();
    serde_json::from_slice(&body).unwrap()
}

#[test]
fn the_webhook_hears_an_alert_start_and_end_through_a_refusal_and_a_crash() {
    let (scratch, listener) = (Scratch::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    listener.set_nonblocking(true).unwrap();
    scratch.write("c.toml", format!("[alerts]\nwebhook = 'http://{}/hook'", listener.local_addr().unwrap()));
    let server = Server::start(&scratch, "--config c.toml");
    server
        .post("/v1/clicks", format!("click_id,ad_id,ts,campaign_id,price,pricing\n1,a,{T0},spring,2,cpc\n"))
        .is(200);
    server.call("PUT", "/v1/budgets/spring", &[], br#"{"total": "1"}"#).is(200);
    let refused = receive(&listener, 500);
    assert_eq!(
        json!([refused["state"], refused["kind"], refused["subject"]]),
        json!(["started", "budget_exhausted", "spring"])
    );
    drop(server);
    let server = Server::start(&scratch, "--config c.toml");
    assert_eq!(receive(&listener, 200), refused);
    server.call("PUT", "/v1/budgets/spring", &[], br#"{"total": "5"}"#).is(200);
    let ended = receive(&listener, 200);
    assert_eq!(json!([ended["state"], ended["subject"]]), json!(["ended", "spring"]));
}

#[test]
fn a_backup_taken_during_writes_holds_what_was_acknowledged_and_goes_on_exactly() {
    let (scratch, flags) = (Scratch::new(), format!("--clock event --fraud {TINY}"));
    let traffic = Traffic::generate(&scratch, &format!("--clicks 6000 --span 40m {FRAUD}"));
    let server = Server::start(&scratch, &flags);
    let backup = format!("backup --url http://{} --out", server.address);
    let received = std::thread::scope(|scope| {
        scope.spawn(|| traffic.post(&server));
        [1000, 3000, 5000].map(|rows| {
            eventually(|| server.totals()[0] >= rows);
            assert_eq!(scratch.run(&format!("{backup} copy{rows}")).code, 0);
            rows
        })
    });
    scratch.run(&format!("{backup} data")).fails(2, "not empty");
    for rows in received {
        scratch.run(&format!("check copy{rows}")).prints(0, &[]);
        let copy = Server::spawn(
            scratch.command(&format!("serve --data-dir copy{rows} --listen 127.0.0.1:0 {flags}")),
        );
        assert!(copy.totals()[0] >= rows);
        traffic.post(&copy);
        assert_eq!(copy.verdicts(), server.verdicts());
    }
    traffic.check(&server, Rules::ALL);
}
