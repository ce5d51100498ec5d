//! Tests the fraud model: training, scoring a file, and a server that logs the same scores or only shows them.

use serde_json::{Value, json};

use super::{ALL, Server, T0, eventually, rebuild};
use crate::harness::Scratch;

const HEADER: &str = "click_id,ad_id,ts,ip,fraud\n";

/// Returns the clicks of some minutes. In each, 20 people click once, and one new address 5 times.
fn clicks(minutes: std::ops::Range<i64>) -> String {
    let row = |(minute, n): (i64, i64)| {
        let ip = if n < 5 { format!("10.1.{minute}.1") } else { format!("20.{minute}.{n}.1") };
        format!("{minute}-{n},ad{},{},{ip},{}\n", n % 3, T0 + minute * 60 + n * 7 % 60, u8::from(n < 5))
    };
    [HEADER, &String::from_iter(minutes.flat_map(|minute| (0..25).map(move |n| (minute, n))).map(row))]
        .concat()
}

/// Trains `model.json`, and returns the model's name too.
fn trained() -> (Scratch, String) {
    let scratch = Scratch::new();
    let report = scratch
        .write("train.csv", clicks(0..100))
        .run("model train train.csv --label fraud --out model.json")
        .stdout;
    for line in [
        "trained on 2000 clicks",
        "held out: 500 clicks from 2026-05-28T21:46:00Z on, 100 of them fraud",
        "AUC 1.0000",
        "precision 1.0000, recall 1.0000",
        "clicks in the",
    ] {
        assert!(report.contains(line), "{report}");
    }
    (scratch, report["model ".len()..][..8].into())
}

/// Settles everything before `minute`. The event clock ignores the newest hundredth of the clicks, so this takes several.
fn settle(server: &Server, minute: i64) {
    let ids = Vec::from_iter((0..20).map(|id| format!("tick{id}")));
    server.clicks(&Vec::from_iter(ids.iter().map(|id| (id.as_str(), "tick", (minute + 4) * 60 + 30))));
}

fn invalid(server: &Server) -> Value {
    server.get(&format!("/v1/counts?{ALL}&metrics=invalid_clicks"))["total"]["invalid_clicks"].take()
}

fn event(server: &Server, id: &str) -> Value {
    server.get(&format!("/v1/explain?click_id={id}"))["events"][0].take()
}

#[test]
fn training_repeats_and_its_scores_are_a_diff_file() {
    let (scratch, _) = trained();
    scratch.run("model train train.csv --label fraud --out again.json");
    assert_eq!(scratch.read("again.json"), scratch.read("model.json"));
    scratch
        .write("new.csv", clicks(200..210))
        .write("scores.jsonl", scratch.run("model score model.json new.csv").stdout);
    let scored =
        |file| scratch.run(&format!("aggregate new.csv --fraud --diff {file} --by reason --step all"));
    scored("scores.jsonl").prints(0, &["reason,clicks", ",200", "score,50"]);
    scratch.run("model train train.csv --label fraud --invert --out inverse.json");
    scratch.write("inverse.jsonl", scratch.run("model score inverse.json new.csv").stdout);
    scored("inverse.jsonl").prints(0, &["reason,clicks", ",50", "score,200"]);

    scratch.run("model train train.csv --label ad_id --out m").fails(2, "give 1 or 0");
    scratch
        .write("few.csv", clicks(0..1))
        .run("model train few.csv --label fraud --out m")
        .fails(1, "training needs 10");
    scratch.write("words.csv", clicks(0..100).replace(",1\n", ",bad\n").replace(",0\n", ",\n"));
    scratch
        .run("model train words.csv --label fraud --translate model_label:bad=1 --out m")
        .fails(2, "means unknown");
    scratch.run("model score train.csv new.csv").fails(2, "no model");
    scratch.write("later.json", scratch.read("model.json").replace("\"version\":1", "\"version\":2"));
    scratch.run("model score later.json new.csv").fails(2, "version 2");
}

#[test]
fn a_server_logs_the_scores_of_a_file_and_they_outlive_the_model() {
    let (scratch, name) = trained();
    let flags = "--fraud --clock event --archive-interval 100ms";
    let of_file = scratch.write("new.csv", clicks(200..220)).run("model score model.json new.csv").stdout;
    let server = Server::start(&scratch, &format!("{flags} --model model.json"));
    server.post("/v1/clicks", clicks(200..220)).is(200);
    eventually(|| invalid(&server).as_u64() >= Some(70));

    // The restart falls between two minutes, and the later ones have the same features all the same.
    drop(server);
    let server = Server::start(&scratch, &format!("{flags} --model model.json"));
    settle(&server, 220);
    eventually(|| invalid(&server) == 100);
    for row in of_file.lines().step_by(23).map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let event = event(&server, row["click_id"].as_str().unwrap());
        assert_eq!((&event["fraud_score"], &event["model"]), (&row["fraud_score"], &json!(name)));
    }
    server.post("/v1/clicks", format!("{HEADER}late,ad0,{},10.1.203.1,", T0 + 203 * 60 + 59)).is(200);
    eventually(|| invalid(&server) == 101);

    let id = event(&server, "200-0")["correction"].take();
    server.call("DELETE", &format!("/v1/corrections/{}", id.as_str().unwrap()), &[], b"").is(200);
    assert_eq!(invalid(&server), 96);
    assert_eq!(server.post("/v1/reconcile?from=2026-05-28&to=2026-05-30", "").is(200).json["drift_rows"], 0);
    server.wait_for_archive();
    server.stop();
    rebuild(&scratch);
    let server = Server::start(&scratch, flags);
    assert_eq!((invalid(&server), &event(&server, "201-0")["model"]), (json!(96), &json!(name)));
    let revert =
        |name: &str| scratch.run(&format!("correct --url http://{} --revert-model {name}", server.address));
    revert("other").fails(2, "no model named");
    revert(&name).prints(0, &["reverted 20 corrections"]);
    assert_eq!(invalid(&server), 0);
}

#[test]
fn a_day_closes_only_with_all_its_scores() {
    let (scratch, _) = trained();
    scratch.run("serve --data-dir data --model model.json").fails(2, "add --fraud, or --model-shadow");
    let server = Server::start(&scratch, "--fraud --clock event --model model.json");
    server.post("/v1/clicks", clicks(204..214)).is(200);
    settle(&server, 214);
    eventually(|| server.post("/v1/days/2026-05-28/close", "").status == 200);
    assert_eq!(server.get("/v1/billing?day=2026-05-28")["total"]["invalid_clicks"], 50);
}

#[test]
fn a_model_in_shadow_shows_scores_and_moves_nothing() {
    let (scratch, name) = trained();
    let server = Server::start(&scratch, "--fraud --clock event --model model.json --model-shadow");
    server.post("/v1/clicks", clicks(200..204)).is(200);
    settle(&server, 204);
    eventually(|| server.get("/v1/model")["model"]["scored"] == 100);
    let shown = event(&server, "201-0");
    assert!(
        shown["shadow_score"].as_f64() > Some(0.9) && shown["model"] == name && shown["status"] == "counted",
        "{shown}"
    );
    assert_eq!((&server.get("/v1/model")["model"]["flagged"], invalid(&server)), (&json!(20), json!(0)));
    assert_eq!(server.get("/v1/corrections")["corrections"], json!([]));
}
