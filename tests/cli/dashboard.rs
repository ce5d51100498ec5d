//! Tests the dashboard in a real Chromium browser.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::tools::{Port, find, is_root, program};

/// Returns the browser that `CHROMIUM` names, or one on the PATH. As root, first installs one with apt if none is
/// there.
fn chromium() -> Option<PathBuf> {
    let installed = || ["chromium", "chromium-browser", "google-chrome"].into_iter().find_map(find);
    if installed().is_none() && is_root() && find("apt-get").is_some() {
        run(Command::new("sh").args([
            "-c",
            "apt-get update -q && DEBIAN_FRONTEND=noninteractive apt-get install -qy chromium",
        ]));
    }
    std::env::var_os("CHROMIUM").map(PathBuf::from).or_else(installed)
}

fn run(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

#[test]
fn the_page_works_in_chromium() {
    let chromium =
        chromium().expect("install Chromium, and put it on the PATH or name it in the variable CHROMIUM");
    let (node, folder) =
        (program("nodejs", "node"), Path::new(env!("CARGO_MANIFEST_DIR")).join("serve/dashboard"));
    let (path, port) =
        (format!("{}:{}", node.parent().unwrap().display(), std::env::var("PATH").unwrap()), Port::free());
    if !folder.join("node_modules/axe-core").exists() {
        run(Command::new("npm").args(["ci", "--ignore-scripts"]).current_dir(&folder).env("PATH", path));
    }
    let files = std::fs::read_dir(folder.join("test")).unwrap().map(|file| file.unwrap().path());
    let (mut tests, files) =
        (Command::new(node), files.filter(|file| file.to_string_lossy().ends_with(".test.js")));
    tests
        .args(["--test", "--test-concurrency=1", "--test-timeout=300000"])
        .args(files)
        .current_dir(folder)
        .env("CHROMIUM", chromium);
    run(tests.env("CLICKTALLY", env!("CARGO_BIN_EXE_clicktally")).env("LISTEN", port.to_string()));
}
