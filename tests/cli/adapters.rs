//! Tests the corpus, the scoring of engines through adapters, and the scorecard.

use serde_json::{Value, json};

use crate::harness::Scratch;
use crate::tools::install_once;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const CASES: [&str; 10] =
    ["copies", "conflicts", "late", "cost", "corrections", "top", "validity", "crash", "prices", "speed"];

fn corpus() -> Scratch {
    let scratch = Scratch::new();
    assert_eq!(scratch.run("scenario --out .").stdout.lines().count(), CASES.len());
    scratch
}

fn trial(scratch: &Scratch, folder: &str, adapter: &str) -> Value {
    let run = scratch.run(&format!("score {folder} --adapter {}", adapter.replace(' ', "␣")));
    let trial: Value = serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{run:?}"));
    assert_eq!(run.code, if trial["verdict"] == "wrong" { 3 } else { 0 });
    trial
}

#[test]
fn the_corpus_is_frozen() {
    let printed =
        ["small", "medium"].map(|size| Scratch::new().run(&format!("scenario --out . --size {size}")).stdout);
    assert!(
        printed[1].contains("speed")
            && include_str!("../../experiments/corpus.txt").starts_with(&printed.concat())
    );
    let other = Scratch::new().run("scenario copies --out . --seed 1").stdout;
    assert!(other.starts_with("small copies ") && !printed[0].contains(&other));
}

#[test]
fn each_wrong_engine_is_caught_under_its_own_heading_and_no_other() {
    let scratch = corpus();
    for (fault, heading) in [
        ("knows-the-future", "causality"),
        ("shows-half-an-epoch", "atomicity"),
        ("doubles-after-a-crash", "crash"),
        ("forgets-ids", "copies"),
        ("breaks-ties-wrongly", "top"),
    ] {
        let trials = CASES[..9].iter().map(|case| {
            trial(&scratch, case, &format!("python3 {ROOT}/tests/cli/wrong_engine.py {fault} {case}"))
        });
        let mut findings = Vec::from_iter(trials.flat_map(|it| it["findings"].as_array().unwrap().clone()));
        findings.dedup();
        assert_eq!(findings, [heading], "{fault}");
    }
    let doubled = trial(
        &scratch,
        "crash",
        &format!("python3 {ROOT}/tests/cli/wrong_engine.py doubles-after-a-crash crash"),
    );
    assert_eq!(doubled["corpus"], "version 1, small");
    let row = &doubled["first_wrong_row"];
    assert_eq!(
        (&row["epoch"], row["value"].as_i64(), &doubled["partial_states"]),
        (&json!(5), row["expected"].as_i64().map(|it| it * 2), &Value::Null)
    );
    let [error, epochs] = [&doubled["errors"][0], &doubled["epochs"]];
    assert_eq!(
        [&error["from_epoch"], &error["epochs"], &error["is_final"]],
        [&json!(5), &json!(8), &json!(true)]
    );
    assert_eq!(
        (&epochs[3]["error"], &doubled["restarts"][0]["replayed_epochs"]),
        (&epochs[2]["expected"], &json!(3))
    );
}

/// DuckDB's adapter runs `semantics.sql`, so this also checks that page against the batch oracle.
#[test]
fn the_scorecard_finds_both_plans_and_the_sql_semantics_exact() {
    let python = install_once("duckdb-python", |prefix| {
        let mut command = std::process::Command::new("sh");
        command.args(["-c", r#"python3 -m venv "$0" && "$0/bin/pip" install --quiet duckdb"#]).arg(prefix);
        command
    });
    let (scratch, plain) = (Scratch::new(), format!("python3␣{ROOT}/experiments/adapters/plain.py"));
    let flags =
        format!("--engine tuned,reference,duckdb --python {}/bin/python --adapter {plain}", python.display());
    let run = scratch.run(&format!("scorecard --size small --runs 2 {flags}"));
    assert_eq!((run.code, &run.stdout), (0, &scratch.read("results/report.md")), "{}", run.stderr);
    for engine in ["clicktally, tuned", "clicktally, reference", "DuckDB, recomputing"] {
        assert!(run.stdout.contains(&format!("| {engine} |{}\n", " exact |".repeat(11))), "{}", run.stdout);
    }
    assert!(
        run.stdout
            .contains("| plain Python | exact | exact | exact | not run | exact | exact | not run | exact |")
    );
    let results: Value = serde_json::from_str(&scratch.read("results/results.json")).unwrap();
    assert_eq!(results["engines"][0]["trials"].as_array().unwrap().len(), 11);
    assert_eq!(results["engines"][0]["trials"][7]["restarts"][1]["replayed_epochs"], 0);
    assert!(scratch.read("results/latency.svg").contains("plain Python"));
}

#[test]
fn a_log_becomes_a_scenario_without_its_ids_and_addresses() {
    let scratch = Scratch::new();
    let log = "id,ad_id,ts,ip,type\nx,a,1780000000,10.0.0.1,\ny,\"b\"\"\",1780000001,,\nx,a,1780000000,10.0.0.1,\nz,a,1780000000,,impression\n";
    let run = scratch
        .write("log.csv", log)
        .run("scenario --from log.csv --map click_id=id,event_id=id --epoch-size 2 --out own");
    let run = run.says("read 4 = clicks 3 + other events 1");
    assert!(!scratch.read("own/events.jsonl").contains("10.0.0.1"));
    let trial = trial(&scratch, "own", &format!("{} adapter", env!("CARGO_BIN_EXE_clicktally")));
    let expected =
        Vec::from_iter(trial["epochs"].as_array().unwrap().iter().map(|it| it["expected"].clone()));
    assert_eq!((&trial["verdict"], expected), (&json!("exact"), vec![json!(2); 2]));
    scratch.run("scenario --from own/events.jsonl --out own").fails(2, "could be overwritten");
    assert_eq!(
        (trial["checksum"].as_str(), &trial["corpus"]),
        (run.stdout.trim().strip_prefix("log "), &Value::Null)
    );

    let before = scratch.read("own/events.jsonl");
    let priced =
        "click_id,ad_id,ts,price,pricing,currency\nx,a,1780000000,1,cpc,USD\ny,a,1780000000,1,cpc,JPY\n";
    for (log, message) in [("click_id,ad_id,ts\n", "has no clicks"), (priced, "several currencies")] {
        scratch.write("log.csv", log).run("scenario --from log.csv --view cost --out own").fails(1, message);
        assert_eq!(scratch.read("own/events.jsonl"), before);
    }
    scratch.write("own/events.jsonl", "").run("score own --adapter true").fails(1, "has no rows");
}

#[test]
fn an_adapter_that_breaks_the_protocol_is_told_how() {
    let (scratch, hello) = (corpus(), r#"echo '{"op":"hello","name":"n","version":"1"}'"#);
    let ready = format!(r#"{hello}; echo '{{"op":"ready","epoch":0}}'"#);
    for (script, message) in [
        (
            "echo no module >&2".into(),
            "has ended, where `hello` was due; docs/adapters.md has the protocol. Its stderr ends:\nno module",
        ),
        ("echo Starting...".into(), "wrote \"Starting...\", which is no message"),
        (hello.replace("\"}", r#"","lacks":["topk"]}"#), "lacks \"topk\", which is none of"),
        (format!("{hello}; sleep 60"), "does not flush"),
        (ready.replace(":0", ":1"), "an epoch of at most 0"),
        (format!(r#"{ready}; echo '{{"op":"done","epoch":2}}'"#), "the barrier of epoch 1"),
        (format!(r#"{ready}; echo '{{"op":"set","key":["a"],"value":1}}'; echo end"#), "has 3 parts"),
    ] {
        scratch
            .write("adapter.sh", script)
            .run("score copies --adapter sh␣adapter.sh --timeout 5s")
            .fails(1, message);
    }
}

#[test]
fn score_judges_top_lists_costs_validity_and_answers_that_come_too_early() {
    let scratch = corpus();
    let score = |case: &str, flags: &str, csv: &str| -> Value {
        serde_json::from_str(&scratch.pipe(&format!("score {case} - {flags}"), csv.as_bytes()).stdout)
            .unwrap()
    };
    let changes = |case: &str, flags: &str| {
        scratch.run(&format!("aggregate {case}/events.jsonl --epoch-from epoch --changes {flags}")).stdout
    };
    scratch.write("c.toml", "[fraud]\nrules = ['ip_rate', 'repeat']\nip_rate = 8");
    for (case, flags, top) in [
        ("top", "--diff top/diffs.jsonl --top 5", "--top 5"),
        ("cost", "--by ad_id --metrics cost", ""),
        ("validity", "--config c.toml --by reason", ""),
    ] {
        let found = score(case, top, &changes(case, flags));
        assert!(
            found["states"].as_u64() > Some(5)
                && found["errors"] == json!([])
                && found["unexplained_states"] == 0,
            "{case}: {found}"
        );
    }
    assert_eq!(score("top", "--top 6", &changes("top", "--diff top/diffs.jsonl --top 5"))["wrong_rows"], 1);

    let total = score("late", "", "clicks\n0")["expected"].take();
    let prophet = scratch.pipe("score late -", format!("epoch,clicks,diff\n1,{total},1").as_bytes());
    let found: Value = serde_json::from_str(&prophet.stdout).unwrap();
    assert_eq!((prophet.code, &found["early_states"], &found["wrong_rows"]), (3, &json!(1), &json!(0)));
    assert_eq!((&found["errors"][0]["epochs"], &found["errors"][0]["is_final"]), (&json!(11), &json!(false)));
}
