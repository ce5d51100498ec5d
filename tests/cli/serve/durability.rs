//! Tests the data folder: its lock, a damaged WAL, a full disk, and the formats of past releases.

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;

use super::{Server, T0};
use crate::harness::Scratch;

const SEGMENT: &str = "data/log/00000000000000000001.log";
const SERVE: &str = "serve --data-dir data --listen 127.0.0.1:0";

#[test]
fn one_server_has_the_folder_and_a_restart_keeps_its_epochs() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--clock event");
    let epoch = server.clicks(&[("1", "a", 0), ("2", "a", 0), ("2", "a", 0)]);
    scratch.run(SERVE).fails(1, "locked by another clicktally");
    let status = |server: &Server| {
        let mut status = server.get("/v1/status");
        (status["storage"].take(), status).1
    };
    let before = status(&server);
    server.stop();
    let server = Server::start(&scratch, "--clock event");
    assert_eq!(status(&server), before);
    assert_eq!(server.clicks(&[("3", "a", 0)]), epoch + 1);
}

#[test]
fn a_torn_tail_is_recovered_and_damage_before_it_is_refused() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--clock event");
    let ends = ["1", "2", "3"].map(|id| {
        server.clicks(&[(id, "a", 0)]);
        scratch.path(SEGMENT).metadata().unwrap().len() as usize
    });
    drop(server);
    let mut log = std::fs::read(scratch.path(SEGMENT)).unwrap();
    let server = Server::start(scratch.write(SEGMENT, &log[..ends[2] - 9]), "--clock event");
    assert_eq!(server.total(), 2);
    assert!(server.log().contains("cut off a torn write"));
    drop(server);
    log[ends[1] - 20] ^= 1;
    scratch.write(SEGMENT, log).run(SERVE).fails(1, &format!("{SEGMENT}: corrupt at offset {}", ends[0]));
}

/// A limit on the size of files fails a write just as a full disk does, and needs no privileges.
#[test]
fn a_full_disk_gives_503_and_no_acknowledgement() {
    let scratch = Scratch::new();
    let mut command = Command::new("sh");
    command.args(["-c", &format!("ulimit -f 64; exec \"$0\" {SERVE}"), env!("CARGO_BIN_EXE_clicktally")]);
    command.current_dir(scratch.path("")).stderr(Stdio::piped());
    let server = Server::spawn(command);
    server.clicks(&[("before", "a", 0)]);
    let many: String = (0..5000).map(|id| format!("{id},a,{T0},-1\n")).collect();
    for (path, last) in [("/v1/clicks", "other"), ("/v1/corrections?id=fix", "diff")] {
        server.post(path, format!("click_id,ad_id,ts,{last}\n{many}")).fails(
            503,
            "log_unwritable",
            "disk space",
        );
    }
    // What fits is taken again, and the refused correction has not used up its id.
    server.clicks(&[("after", "a", 0)]);
    server.post("/v1/corrections?id=fix", "click_id,diff\nbefore,-1").is(200);
    assert_eq!(server.totals(), [2, 2, 0, 2]);
    drop(server);
    let server = Server::start(&scratch, "");
    assert_eq!((server.total(), server.totals()), (1.into(), [2, 2, 0, 2]));
}

/// Each folder under `tests/golden` was written by a past format, and must give its answers for ever.
#[test]
fn golden_data_folders_open_whole() {
    let folders: Vec<_> = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/golden")
        .read_dir()
        .unwrap()
        .map(|it| it.unwrap().path())
        .collect();
    assert!(!folders.is_empty());
    for folder in folders {
        let scratch = Scratch::new();
        scratch.copy(folder.join("data"), "data");
        let answers: Value =
            serde_json::from_slice(&std::fs::read(folder.join("answers.json")).unwrap()).unwrap();
        let check = |flags: &str, has_history: bool| {
            let server = Server::start(&scratch, &format!("--clock event {flags}"));
            for (path, expected) in answers.as_object().unwrap() {
                let mut expected = expected.clone();
                if !has_history {
                    expected.as_object_mut().unwrap().remove("oldest_epoch");
                }
                if has_history || !path.contains("as_of") {
                    assert!(
                        includes(&server.get(path), &expected),
                        "{}: {path}: {}",
                        folder.display(),
                        server.get(path)
                    );
                }
            }
            server.stop();
        };
        let rules = std::fs::read_to_string(folder.join("flags")).unwrap_or_default();
        check(&rules, true);
        // And the same once this release has sealed it, and made another from its archive.
        check(&format!("--memory 1KiB {rules}"), false);
        check(&rules, false);
        std::fs::rename(scratch.path("data"), scratch.path("old")).unwrap();
        scratch.run("rebuild --archive old/archive --data-dir data").prints(0, &[]);
        check(&rules, false);
    }
}

/// Returns whether `got` equals `expected`, ignoring object members that only `got` has, as a later release may add.
fn includes(got: &Value, expected: &Value) -> bool {
    match (got, expected) {
        (Value::Object(got), Value::Object(expected)) => {
            expected.iter().all(|(name, it)| got.get(name).is_some_and(|got| includes(got, it)))
        }
        (Value::Array(got), Value::Array(expected)) => {
            got.len() == expected.len() && got.iter().zip(expected).all(|(got, it)| includes(got, it))
        }
        _ => got == expected,
    }
}
