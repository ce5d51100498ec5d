//! Tests the server's tokens and scopes, its cross-origin rules, and the precedence and validation of its settings.

use serde_json::json;

use super::{ALL, Server, T0, read_all};
use crate::harness::Scratch;

const CONFIG: &str = r#"
[[tokens]]
token = "ingest-0123456789"
scopes = ["ingest"]
[[tokens]]
token = "read-0123456789ab"
scopes = ["read"]
[[tokens]]
token = "acme-0123456789ab"
scopes = ["read"]
advertiser = "acme"
[[tokens]]
token_env = "ADMIN_TOKEN"
scopes = ["admin"]
"#;

#[test]
fn each_route_needs_its_scope_and_an_advertiser_sees_only_their_own() {
    let scratch = Scratch::new();
    let mut command = scratch
        .write("config", CONFIG)
        .command("serve --data-dir data --listen 127.0.0.1:0 --config config --log-level debug");
    command.env("ADMIN_TOKEN", "admin-0123456789a");
    let server = Server::spawn(command);
    let tokens = [
        "wrong-0123456789a",
        "ingest-0123456789",
        "read-0123456789ab",
        "acme-0123456789ab",
        "admin-0123456789a",
    ];
    let call = |token: &str, method, path: &str, body: &str| {
        server.call(method, path, &[("authorization", &format!("Bearer {token}"))], body.as_bytes())
    };
    let clicks = format!(
        "click_id,ad_id,advertiser_id,ts\n1,own,acme,{now}\n2,secret,rival,{now}",
        now = super::now_seconds()
    );
    for (method, path, body, statuses) in [
        ("POST", "/v1/clicks", clicks.as_str(), [401, 200, 403, 403, 200]),
        ("POST", "/v1/corrections?id=x", "click_id,diff\n9,-1", [401, 403, 403, 403, 200]),
        ("DELETE", "/v1/corrections/x", "", [401, 403, 403, 403, 200]),
        ("GET", "/v1/counts", "", [401, 403, 200, 200, 200]),
        ("GET", "/v1/corrections", "", [401, 403, 200, 403, 200]),
        ("GET", "/v1/status", "", [401, 403, 200, 403, 200]),
        ("GET", "/v1/rejects", "", [401, 403, 200, 403, 200]),
        ("GET", "/metrics", "", [401, 403, 200, 403, 200]),
        ("GET", "/healthz", "", [200; 5]),
    ] {
        assert_eq!(tokens.map(|token| call(token, method, path, body).status), statuses, "{method} {path}");
    }
    for path in
        ["/v1/counts?by=ad_id", "/v1/counts?by=ad_id&format=csv", "/v1/top?n=5", "/v1/values?field=ad_id"]
    {
        let seen = |token, filter| {
            ["own", "secret"]
                .map(|ad| call(token, "GET", &format!("{path}{filter}"), "").is(200).text.contains(ad))
        };
        assert_eq!(
            [seen(tokens[2], ""), seen(tokens[3], ""), seen(tokens[3], "&advertiser_id=rival")],
            [[true, true], [true, false], [false, false]]
        );
    }
    let streams = ["by=ad_id", "top=5"].map(|query| {
        let mut stream = server.raw(
            format!("GET /v1/changes?{query} HTTP/1.0\r\nauthorization: Bearer {}\r\n\r\n", tokens[3])
                .as_bytes(),
        );
        std::io::Read::read_exact(&mut stream, &mut [0; 8]).unwrap();
        stream
    });
    assert!(!server.log().contains("0123456789"));
    server.stop();
    assert!(
        streams.map(read_all).iter().all(|events| events.contains("\"own\"") && !events.contains("secret"))
    );
}

#[test]
fn a_page_on_another_origin_can_neither_write_nor_read_unless_it_is_allowed() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--allow-origin https://good.example");
    let click = json!({"click_id": 1, "ad_id": "a", "ts": T0}).to_string();
    for origin in
        ["https://other.example", "https://good.example.other.example", "null", "http://127.0.0.1:1"]
    {
        for (method, path) in [("POST", "/v1/clicks"), ("GET", "/v1/counts"), ("OPTIONS", "/v1/clicks")] {
            let answer = server.call(method, path, &[("origin", origin)], click.as_bytes()).fails(
                403,
                "forbidden",
                "--allow-origin",
            );
            assert!(!answer.headers.contains_key("access-control-allow-origin"));
        }
    }
    // A page that has pointed its own name at this machine.
    server.call("GET", "/v1/counts", &[("host", "other.example")], b"").is(403);
    assert_eq!(server.total(), 0);
    let good = [("origin", "https://good.example")];
    assert_eq!(
        server.call("OPTIONS", "/v1/clicks", &good, b"").is(204).headers["access-control-allow-methods"],
        "POST"
    );
    assert_eq!(
        server.call("POST", "/v1/clicks", &good, click.as_bytes()).is(200).headers["access-control-allow-origin"],
        good[0].1
    );
    server
        .call("GET", &format!("/v1/counts?{ALL}"), &[("origin", &format!("http://{}", server.address))], b"")
        .is(200);
}

#[test]
fn a_flag_overrides_the_environment_which_overrides_the_file() {
    let scratch = Scratch::new();
    scratch.write("config", "data_dir = \"file\"\nlisten = \"127.0.0.1:0\"\nlog_format = \"json\"");
    for (flag, variable, folder) in [
        ("", None, "file"),
        ("", Some("variable"), "variable"),
        ("--data-dir flag", Some("variable"), "flag"),
    ] {
        let mut command = scratch.command(&format!("serve --config config {flag}"));
        command.envs(variable.map(|folder| ("CLICKTALLY_DATA_DIR", folder)));
        let log = Server::spawn(command).log();
        let lines: Vec<serde_json::Value> =
            log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!(lines.iter().any(|line| line["folder"] == folder), "{log}");
    }
}

#[test]
fn unsafe_or_unknown_settings_are_refused() {
    for (config, message) in [
        ("listen = \"0.0.0.0:0\"", "not a loopback address"),
        ("[limits]\nbodies = \"1MiB\"", "line 2: unknown field `bodies`"),
        ("[[tokens]]\ntoken = \"short\"\nscopes = [\"read\"]", "16 or more"),
        (
            "[[tokens]]\ntoken = \"0123456789abcdef\"\nscopes = [\"admin\"]\nadvertiser = \"a\"",
            "can have only \"read\"",
        ),
        ("allow_origin = [\"*\"]", "is not an origin"),
    ] {
        // Without a data folder it could not start even if the check were gone.
        let run = Scratch::new().write("config", config).run("serve --config config").fails(2, message);
        assert!(!run.stderr.contains("0123456789"));
    }
}
