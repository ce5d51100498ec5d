//! Tests diff files in `aggregate`: voids, asserts, adjustments, and files that are refused.

use crate::harness::{Run, Scratch};

const CLICKS: &str =
    "click_id,ad_id,ts\nc1,a,1780000000\nc1,a,1780000000\nc2,a,1780000000\nc3,b,1780000000\n";

/// Runs `aggregate` on `CLICKS` with each of `diffs` as a diff file, for totals by ad.
fn correct(diffs: &[&str]) -> Run {
    let scratch = Scratch::new();
    let flags = diffs.iter().enumerate().map(|(index, diff)| {
        scratch.write(&format!("fix{index}"), diff);
        format!("--diff fix{index} ")
    });
    scratch
        .write("in", CLICKS)
        .run(&format!("aggregate in --by ad_id --step all {}", flags.collect::<String>()))
}

#[test]
fn a_void_takes_every_copy_and_an_unknown_id_nothing() {
    correct(&["click_id,diff\nc1,-1\nc1,-1\nc9,-1\n"])
        .prints(0, &["ad_id,clicks", "a,1", "b,1"])
        .says("fix0: voided 1 unknown id, such as click \"c9\"")
        .says("read 4 = counted 3 + duplicates 1");
}

#[test]
fn the_latest_void_or_assert_decides() {
    let void = "click_id,diff\nc1,-1\n";
    let replace = "click_id,ad_id,ts,diff\nc1,z,1780009999,+1\nc1,a,1780000000,-1\n";
    correct(&[void, replace]).prints(0, &["ad_id,clicks", "a,1", "b,1", "z,1"]);
    correct(&[replace, void]).prints(0, &["ad_id,clicks", "a,1", "b,1"]);
}

#[test]
fn adjustments_are_never_clamped_and_the_same_rows_apply_once() {
    let csv = "ad_id,minute,diff\na,2026-05-28 20:26,5\nb,2026-05-28 20:26,-3\n";
    let json = r#"[{"ad_id":"b","time":1779999999,"diff":-3},{"ad_id":"a","time":1779999960,"diff":5}]"#;
    correct(&[csv, json])
        .prints(0, &["ad_id,clicks", "a,7", "b,-2"])
        .says("fix1: already_applied")
        .says("1 row below zero");
}

#[test]
fn a_file_is_refused_whole_with_the_line_at_fault() {
    for (rows, message) in [
        ("c1,x,1780000000,1\nc1,y,1780000000,1", "line 4: line 3 has a different +1 row"),
        ("c1,,,2", "line 3: a row with an id has diff -1, 0 or 1"),
        ("c1,,,0", "line 3: a row with an id and diff 0 needs a fraud_score"),
        ("c1,,,1", "line 3: no ad_id"),
        ("c1,,,", "line 3: diff \"\" is not a whole number"),
        (",a,1780000000,-1", "line 3: the row has no id"),
        ("c1,-1", "line 3: the row has 2 cells for 4 columns"),
    ] {
        correct(&[&format!("click_id,ad_id,ts,diff\nc3,,,-1\n{rows}\n")]).fails(1, message);
    }
    correct(&["click_id,ad_id,ts,user_id,diff\nc1,x,1780000000,u,1\nc1,x,1780000000,v,1"])
        .fails(1, "a different +1 row");
    correct(&[CLICKS]).fails(1, "no diff column; the columns found are: click_id, ad_id, ts");
}

#[test]
fn reading_flags_serve_a_diff_file_that_has_their_columns_and_one_that_has_not() {
    let scratch = Scratch::new();
    scratch.write("in", "1,7,1780000000\n2,7,1780000000\n");
    scratch.write("void", "user,app,diff\n1,7,-1\n").write("adjust", "ad_id,time,diff\n8,1780000000,4\n");
    scratch
        .run("aggregate in --columns user,app,ts --map ad_id=app --id-from user,app --diff void --diff adjust --top 9")
        .prints(0, &["ad_id,clicks", "8,4", "7,1"]);
}

#[test]
fn the_diff_column_of_a_file_without_a_header_may_be_named_in_any_case() {
    let scratch = Scratch::new();
    scratch.write("in", "c1,a,1780000000,\nc2,a,1780000000,\n").write("void", "c1,,,-1\n");
    scratch
        .run("aggregate in --columns click_id,ad_id,ts,Diff --diff void --top 9")
        .prints(0, &["ad_id,clicks", "a,1"]);
}
