//! Tests erasures, and tokens that hide personal fields.

use std::path::Path;

use parquet::file::reader::{FileReader, SerializedFileReader};
use serde_json::{Value, json};

use super::{ALL, Server, T0, TINY, eventually, rebuild};
use crate::harness::Scratch;

const USER: &str = "zoe-quintero";
const IP: &str = "203.0.113.77";
const AGENT: &str = "Mozilla/5.0 RareBuild/4711";

/// Returns the files under `folder` that hold the user, the address or the agent. Parquet is decoded. The other formats
/// are not compressed, and hold an address as its bytes.
pub(super) fn holders(folder: &Path) -> Vec<String> {
    let needles: [&[u8]; 5] =
        [&USER.as_bytes()[4..], IP.as_bytes(), b"RareBuild", &[203, 0, 113, 77], &[77, 113, 0, 203]];
    let holds = |path: &Path| {
        // A running server may delete a file at any time.
        let mut bytes = std::fs::read(path).unwrap_or_default();
        if let Ok(Ok(file)) = std::fs::File::open(path).map(SerializedFileReader::new) {
            file.get_row_iter(None).unwrap().for_each(|row| bytes.extend(row.unwrap().to_string().bytes()));
        }
        needles.iter().any(|needle| bytes.windows(needle.len()).any(|it| it == *needle))
    };
    let files = walkdir::WalkDir::new(folder).into_iter().flatten().filter(|it| it.file_type().is_file());
    files.filter(|it| holds(it.path())).map(|it| it.path().display().to_string()).collect()
}

/// Returns clicks of the person among those of others: enough in one minute to break every rate limit.
pub(super) fn traffic(batch: i64) -> String {
    let row = |n: i64| {
        let (user, ip, agent) = match n % 4 {
            0 => (USER.into(), IP.into(), AGENT),
            1 => (USER.into(), format!("198.51.100.{}", n % 7), AGENT),
            2 => (format!("user{}", n % 50), IP.into(), AGENT),
            _ => (format!("user{}", n % 50), format!("203.0.113.{}", n % 40), "Mozilla/5.0 Common"),
        };
        let second = if n < 600 { T0 + n % 60 } else { T0 + n * 97 };
        format!("k{batch}-{n},ad{},{second},{user},{ip},{agent},0.5,cpc\n", n / 500)
    };
    format!("click_id,ad_id,ts,user_id,ip,user_agent,price,pricing\n{}", String::from_iter((0..800).map(row)))
}

impl Server {
    pub(super) fn erase_the_person(&self) -> String {
        let answer =
            self.post("/v1/erasures", json!([{"user_id": USER}, {"ip": IP}]).to_string()).is(200).json;
        format!("/v1/erasures/{}", answer["id"].as_str().unwrap())
    }

    /// Returns every number that a person's fields can affect.
    pub(super) fn verdicts(&self) -> [Vec<String>; 2] {
        ["by=ad_id,reason&metrics=clicks,invalid_clicks,cost", "by=ad_id&metrics=unique_users"]
            .map(|query| self.lines(query))
    }
}

#[test]
fn after_an_erasure_no_file_holds_the_person_and_every_number_is_the_same() {
    for (flags, crashes) in [("--archive-interval 1s", false), (TINY, true)] {
        let flags = format!("--fraud --keep user_agent {flags}");
        let (scratch, control) = (Scratch::new(), Scratch::new());
        let (mut server, control) = (Server::start(&scratch, &flags), Server::start(&control, &flags));
        for server in [&server, &control] {
            server.post("/v1/clicks", traffic(0)).is(200);
            server
                .post(
                    "/v1/clicks",
                    format!("click_id,ad_id,ts,user_id,ip\nbad,a,never,{USER},{IP}\nok,a,{T0},,\n"),
                )
                .is(200);
            let block = json!({"block_user": USER, "from": T0 + 65_000, "diff": 1});
            server.post("/v1/corrections?id=user", block.to_string()).is(200);
            server
                .post("/v1/corrections?id=ip", format!("block_ip,from,diff\n{IP},{},1\n", T0 + 70_000))
                .is(200);
            let replaced = format!("click_id,ad_id,ts,user_id,ip,diff\nk0-3,ad9,{T0},{USER},{IP},1\n");
            server.post("/v1/corrections?id=replace", replaced).is(200);
            server.post("/v1/clicks", traffic(1)).is(200);
        }
        assert!(!holders(&scratch.path("data")).is_empty());
        assert!(["blocked", "ip_rate"].iter().all(|reason| control.verdicts()[0].concat().contains(reason)));

        let erasure = server.erase_the_person();
        if crashes {
            drop(server);
            server = Server::start(&scratch, &flags);
        }
        eventually(|| server.get(&erasure)["state"] != "running");
        assert_eq!(
            (holders(&scratch.path("data")), server.get(&erasure)["state"].take()),
            (vec![], json!("done"))
        );
        assert_eq!(server.verdicts(), control.verdicts());

        // Copies that come later, new clicks and reverts act as they do where nobody was erased.
        for server in [&server, &control] {
            [0, 2].into_iter().for_each(|batch| _ = server.post("/v1/clicks", traffic(batch)).is(200));
            server.call("DELETE", "/v1/corrections/user", &[], b"").is(200);
        }
        assert_eq!((server.verdicts(), server.totals()), (control.verdicts(), control.totals()));
        assert!(!server.log().contains(USER) && !server.log().contains(IP));
        server.wait_for_archive();
        server.stop();
        assert_eq!(holders(&scratch.path("data")), [""; 0]);
        scratch.run("check data").prints(0, &[]);
        rebuild(&scratch);
        let server = Server::start(&scratch, &flags);
        assert_eq!(
            (server.verdicts(), server.get(&erasure)["state"].take()),
            (control.verdicts(), json!("done"))
        );
    }
}

#[test]
fn an_erasure_is_incomplete_while_an_id_holds_the_value() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    server.post("/v1/clicks", format!("click_id,ad_id,ts,user_id\n{USER},a,{T0},{USER}\n")).is(200);
    for body in ["{}", r#"{"ip": "10.0.0.*"}"#, r#"{"email": "x"}"#] {
        server.post("/v1/erasures", body).fails(400, "bad_body", "user_id");
    }
    let erasure = server.erase_the_person();
    eventually(|| server.get(&erasure)["state"] != "running");
    assert_eq!(server.get(&erasure)["state"], "incomplete");
}

#[test]
fn a_token_that_hides_fields_sees_them_on_no_route() {
    let scratch = Scratch::new();
    let tokens = "[[tokens]]\ntoken = 'all-0123456789abc'\nscopes = ['admin']\n[[tokens]]\ntoken = 'few-0123456789abc'\nscopes = ['admin']\nhide = ['user_id', 'ip']";
    // The field is kept at first, and no longer declared when the events are read.
    let server = Server::start(&scratch, "--fraud --keep referrer");
    server.post("/v1/clicks", format!("click_id,ad_id,ts,user_id,ip,referrer\n1,a,{T0},{USER},{IP},from-{USER}\n{USER}-2,a,{T0},{USER},,\n2,a,never,{USER},{IP},\n"),).is(200);
    server.stop();
    let server = Server::start(scratch.write("c.toml", tokens), "--config c.toml --fraud");
    let call = |who: &str, method, path: &str, body: &str| {
        server.call(
            method,
            path,
            &[("authorization", &format!("Bearer {who}-0123456789abc"))],
            body.as_bytes(),
        )
    };
    call("all", "POST", "/v1/corrections?id=block", &format!("block_ip,from,diff\n{IP},{T0},1\n")).is(200);
    let paths = [
        "/v1/explain?click_id=1",
        &format!("/v1/explain?ad_id=a&from={T0}&to=2026-05-29"),
        "/v1/export?from=2000-01-01&of=events",
        "/v1/export?from=2000-01-01&of=events&format=csv",
        "/v1/rejects",
    ];
    for path in paths {
        let [all, few] = ["all", "few"].map(|who| call(who, "GET", path, "").is(200).text);
        assert!(all.contains(IP) && !few.contains(IP) && !few.contains(USER), "{path}: {all} {few}");
    }
    let users: Value = call("few", "GET", &format!("/v1/counts?{ALL}&metrics=clicks"), "").is(200).json;
    assert_eq!(users["total"]["clicks"], 2);
    call("few", "GET", "/v1/backup", "").is(403);
}

#[test]
fn the_original_file_does_not_differ_from_a_server_that_has_erased() {
    let scratch = Scratch::new();
    let server = Server::start(scratch.write("log.csv", traffic(0)), "--keep user_agent");
    server.post("/v1/clicks", traffic(0)).is(200);
    server.erase_the_person();
    let run = scratch.run(&format!(
        "reconcile --url http://{} --from 2026-05-28 --to 2026-05-31 --against log.csv",
        server.address
    ));
    run.prints(0, &[]);
}
