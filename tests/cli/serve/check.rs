//! Tests `clicktally check`, and that damage to the archive never gives other counts.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::Server;
use crate::harness::Scratch;

/// Returns a folder with a log, a checkpoint, SSTables, a closed day and an archive.
fn folder() -> Scratch {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "--memory 1KiB --clock event");
    server.clicks(&[("1", "a", 0), ("2", "b", 0), ("3", "b", 0)]);
    server.post("/v1/days/2026-05-28/close?force=true", "").is(200);
    server.post("/v1/corrections", "click_id,diff\n1,-1").is(200);
    super::eventually(|| {
        server.clicks(&[("3", "b", 0)]);
        server.get("/v1/status")["storage"]["checkpoint_epoch"].as_u64() > Some(3)
    });
    scratch.run("check data").fails(1, "locked by another clicktally");
    server.stop();
    scratch
}

fn files(scratch: &Scratch, folder: &str) -> Vec<String> {
    let entries =
        walkdir::WalkDir::new(scratch.path(folder)).sort_by_file_name().into_iter().map(Result::unwrap);
    let files = entries.filter(|entry| entry.file_type().is_file());
    files.map(|file| file.path().strip_prefix(scratch.path("")).unwrap().display().to_string()).collect()
}

/// Runs `trial` while one bit of a file is flipped.
fn flipped(scratch: &Scratch, file: &str, bit: impl FnOnce(usize) -> usize, trial: impl FnOnce()) {
    let whole = std::fs::read(scratch.path(file)).unwrap();
    let (mut damaged, bit) = (whole.clone(), bit(whole.len() * 8));
    damaged[bit / 8] ^= 1 << (bit % 8);
    scratch.write(file, damaged);
    trial();
    scratch.write(file, whole);
}

#[test]
fn check_names_each_damaged_file_and_its_cure() {
    let scratch = folder();
    scratch.run("check data").prints(0, &[]).says("0 damaged");
    scratch.run("check elsewhere").fails(1, "this is no data folder");
    let kinds = [
        ("log", "restore"),
        ("state", "move the folder `state` aside"),
        ("billing", "move the folder `state` aside"),
        ("archive", "put it back"),
    ];
    for (folder, cure) in kinds {
        let files = files(&scratch, &format!("data/{folder}"));
        assert!(!files.is_empty());
        for file in files {
            flipped(
                &scratch,
                &file,
                |bits| bits / 2,
                || {
                    let run = scratch.run("check data");
                    let name = file.rsplit('/').next().unwrap();
                    assert!(
                        run.code == 3 && run.stdout.contains(name) && run.stdout.contains(cure),
                        "{file}: {run:?}"
                    );
                },
            );
        }
    }
    std::fs::remove_file(scratch.path(&files(&scratch, "data/archive/events")[0])).unwrap();
    assert!(scratch.run("check data").stdout.contains("put the missing files back"));
}

#[test]
fn every_golden_folder_passes_the_check() {
    for folder in ["archive-v3", "log-v1", "state-v1", "state-v2", "state-v3", "state-v4", "unnamed-v1"] {
        let scratch = Scratch::new();
        scratch.copy(format!("{}/tests/golden/{folder}/data", env!("CARGO_MANIFEST_DIR")), "data");
        scratch.run("check data").prints(0, &[]);
    }
}

#[test]
fn no_flipped_bit_of_the_archive_is_counted_or_rebuilt() {
    let (scratch, mut random) = (folder(), Xoshiro256PlusPlus::seed_from_u64(1));
    let events = files(&scratch, "data/archive/events");
    let all = [events, files(&scratch, "data/archive/commands")].concat();
    for round in 0..40 {
        let file = &all[round % all.len()];
        // The four bytes that start the file are not read by a rebuild.
        flipped(
            &scratch,
            file,
            |bits| random.random_range(32..bits),
            || {
                let name = file.rsplit('/').next().unwrap();
                scratch.run(&format!("rebuild --archive data/archive --data-dir new-{round}")).fails(1, name);
                scratch.run("aggregate data/archive").fails(1, name);
            },
        );
    }
}
