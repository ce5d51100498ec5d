//! `generate` and `verify`.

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
