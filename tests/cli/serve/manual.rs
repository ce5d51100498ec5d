//! Runs the shell commands in the README and the docs, and checks their output. A code block that needs another
//! service, or takes minutes, is marked so after the `sh` of its fence, and is skipped.

use std::path::Path;
use std::process::Command;

use super::Server;
use crate::harness::Scratch;
use crate::tools::Port;

#[test]
fn every_command_of_the_manual_runs_and_prints_what_it_says() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let (mut ran, binary) = (0, Path::new(env!("CARGO_BIN_EXE_clicktally")).parent().unwrap());
    for page in pages.filter(|path| path.extension().unwrap() == "md").chain([root.join("README.md")]) {
        let (scratch, port, text) = (Scratch::new(), Port::free(), std::fs::read_to_string(&page).unwrap());
        scratch.copy(root.join("examples"), "examples");
        let mut server = None;
        for block in text.split("```sh\n").skip(1) {
            let (commands, after) = block.split_once("```\n").unwrap();
            // The test starts the server itself, so as to wait for it and to end it.
            if commands.contains(":8080") && server.is_none() {
                let started =
                    Server::spawn(scratch.command(&format!("serve --data-dir data --listen {port}")));
                started.post("/v1/clicks", scratch.read("examples/clicks.csv")).is(200);
                server = Some(started);
            }
            let script = commands
                .replace("clicktally serve --data-dir data &", "")
                .replace("cargo run --release --", "clicktally")
                .replace("curl ", "curl --silent --show-error --fail --noproxy '*' ")
                .replace(":8080", &format!(":{}", port.0));
            // A command may end with findings, which is exit code 3.
            let script = format!("clicktally() {{ command clicktally \"$@\" || test $? = 3; }}\n{script}");
            let path = format!("{}:{}", binary.display(), std::env::var("PATH").unwrap());
            let output = Command::new("sh")
                .args(["-ec", &script])
                .current_dir(scratch.path(""))
                .env("PATH", path)
                .output()
                .unwrap();
            let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert!(output.status.success(), "{}: {commands}{printed}", page.display());
            if let Some((expected, _)) = after.strip_prefix("\n```text\n").and_then(|it| it.split_once("```"))
            {
                assert_eq!(printed, expected, "{}", page.display());
            }
            ran += 1;
        }
    }
    assert!(ran >= 15, "only {ran} blocks were run");
}
