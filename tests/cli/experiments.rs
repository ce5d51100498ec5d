//! Tests the `generate`, `verify` and `score` commands.

use crate::harness::{Scratch, aggregate};

#[test]
fn generate_follows_its_seed_and_knobs() {
    let generate = |flags| Scratch::new().run(&format!("generate --clicks 4000 {flags}")).stdout;
    assert_eq!(generate("--seed 5"), generate("--seed 5"));
    assert_ne!(generate("--seed 5"), generate("--seed 6"));
    aggregate(generate("--copies 0 --late 0 --hot 1 --span 2m"), "--by ad_id").prints(
        0,
        &["ad_id,time,clicks", "ad_1,2026-01-01T00:00:00Z,2000", "ad_1,2026-01-01T00:01:00Z,2000"],
    );
    let copied = generate("--copies 0.25");
    let distinct = copied.lines().collect::<std::collections::HashSet<_>>().len();
    assert!((2900..3100).contains(&distinct), "{distinct}");
    aggregate(&copied, "--by none --step all").prints(0, &["clicks", &distinct.to_string()]);
}

#[test]
fn verify_runs_the_scenarios_that_are_named() {
    let run = Scratch::new().run("verify top-n-churn --seed 100 --runs 2");
    assert_eq!(run.code, 0);
    assert!(
        run.stdout.starts_with("top-n-churn: ok, ") && run.stdout.ends_with("seeds 100 to 101\n"),
        "{run:?}"
    );
}

#[test]
fn a_wrong_plan_is_caught_and_its_shrunk_input_written() {
    let scratch = Scratch::new();
    let run = scratch.run("verify conflicting-copies --wrong first-copy-wins --write out");
    assert!(run.code == 3 && run.stdout.contains("rows to 2,"), "{run:?}");
    assert!(
        run.stdout.contains("\n  expected  [\"") && run.stdout.ends_with(" in out/conflicting-copies\n"),
        "{run:?}"
    );
    assert_eq!(scratch.read("out/conflicting-copies/events.jsonl").lines().count(), 2);
}

#[test]
fn score_finds_nothing_in_our_own_changelog_and_measures_anothers_faults() {
    let scratch = Scratch::new();
    assert_eq!(scratch.run("verify conflicting-copies --runs 1 --write out").code, 0);
    let score = |folder: &str, output: &str| {
        let run = scratch.pipe(&format!("score {folder} -"), output.as_bytes());
        let score: serde_json::Value =
            serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{run:?}"));
        let names =
            ["over_count", "under_count", "unexplained_states", "unexplained_rows", "epochs_to_converge"];
        (run.code, names.map(|name| score[name].as_i64().unwrap_or(-1)))
    };
    let ours =
        scratch.run("aggregate out/conflicting-copies/events.jsonl --epoch-from epoch --changes").stdout;
    assert_eq!(score("out/conflicting-copies", &ours), (0, [0; 5]));

    // The second epoch moves a click from a to b.
    let row = |epoch, id, ad, ts| {
        format!(r#"{{"epoch":{epoch},"click_id":"{id}","ad_id":"{ad}","ts":178000000{ts}}}"#)
    };
    scratch
        .write("s/events.jsonl", [row(1, "x", "a", 5), row(1, "y", "a", 5), row(2, "x", "b", 1)].join("\n"));
    let changes = |rows: &str| score("s", &format!("epoch,ad_id,clicks,diff\n{}", rows.replace(' ', "\n")));
    assert_eq!(changes("1,a,1,1 2,a,1,-1 2,a,2,1 5,a,2,-1 5,a,1,1 5,b,1,1"), (0, [0, 0, 0, 0, 3]));
    assert_eq!(changes("1,a,2,1 2,b,1,1 3,a,2,-1 3,a,1,1"), (3, [0, 0, 1, 0, 1]));
    assert_eq!(changes("1,a,3,1"), (3, [2, 1, 1, 1, -1]));
    assert_eq!(score("s", "ad_id,clicks\na,2\n"), (3, [1, 1, 0, 0, -1]));
    scratch.pipe("score s -", b"ad,n\n").fails(1, "columns are ad,n");
}
