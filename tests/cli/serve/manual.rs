//! Runs the commands in the README and the docs, one shell for each page, and checks the output that a page shows.
//!
//! A block that needs another service, or takes minutes, says so after its `sh`, and is not run.

use std::path::Path;
use std::process::Command;

use super::Server;
use crate::harness::Scratch;
use crate::tools::Port;

/// Ends the servers that a page has started, and allows exit code 3, which reports findings.
const PRELUDE: &str = r#"
trap 'kill $(jobs -p) 2> /dev/null || true' EXIT
clicktally() { command clicktally "$@" || test $? = 3; }
curl() { command curl --silent --show-error --fail --noproxy '*' "$@"; }
"#;

/// Takes the place of the `&` after a server's command. A reader would see that the server is ready before going on.
const IN_BACKGROUND: &str = " 2> server.log &\ncurl --retry 60 --retry-delay 1 --retry-all-errors localhost:8080/readyz &> /dev/null\n";

/// Runs a page's blocks in order, and returns how many it has.
fn run_page(root: &Path, page: &Path) -> usize {
    let (scratch, port, text) = (Scratch::new(), Port::free(), std::fs::read_to_string(page).unwrap());
    scratch.copy(root.join("examples"), "examples");
    scratch.write("experiments/adapters/plain.py", include_str!("../../../experiments/adapters/plain.py"));
    let blocks = Vec::from_iter(text.split("```sh\n").skip(1).map(|it| it.split_once("```\n").unwrap()));
    let script = String::from_iter(
        blocks
            .iter()
            .enumerate()
            .map(|(index, (commands, _))| format!("{{\n{commands}}} &> printed-{index}\n")),
    );
    // A reference page may take a server with the example clicks for granted.
    let _server = (script.contains(":8080") && !script.contains("clicktally serve")).then(|| {
        let server = Server::spawn(scratch.command(&format!("serve --data-dir data --listen {port}")));
        server.post("/v1/clicks", scratch.read("examples/clicks.csv")).is(200);
        server
    });
    let script = script
        .replace("clicktally serve", "exec clicktally serve")
        .replace(" &\n", IN_BACKGROUND)
        .replace(":8080", &format!(":{}", port.0));
    let binary = Path::new(env!("CARGO_BIN_EXE_clicktally")).parent().unwrap();
    let status = Command::new("bash")
        .args(["-ec", &format!("{PRELUDE}{script}")])
        .current_dir(scratch.path(""))
        .env("PATH", format!("{}:{}", binary.display(), std::env::var("PATH").unwrap()))
        .env("CLICKTALLY_LISTEN", port.to_string())
        .status()
        .unwrap();
    let printed =
        |index| std::fs::read_to_string(scratch.path(&format!("printed-{index}"))).unwrap_or_default();
    assert!(status.success(), "{}: {}", page.display(), String::from_iter((0..blocks.len()).map(printed)));
    for (index, (_, after)) in blocks.iter().enumerate() {
        if let Some((expected, _)) = after.strip_prefix("\n```text\n").and_then(|it| it.split_once("```")) {
            assert_eq!(printed(index), expected, "{}", page.display());
        }
    }
    blocks.len()
}

#[test]
fn every_command_of_the_manual_runs_and_prints_what_it_says() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = walkdir::WalkDir::new(root.join("docs")).into_iter().map(|entry| entry.unwrap().into_path());
    let pages = files.filter(|path| path.extension().is_some_and(|it| it == "md"));
    let ran: usize = pages.chain([root.join("README.md")]).map(|page| run_page(root, &page)).sum();
    assert!(ran >= 35, "only {ran} blocks were run");
}

#[test]
fn the_operator_in_the_manual_is_the_one_that_the_example_tests() {
    let page = include_str!("../../../docs/how-to/write-an-operator.md");
    let (code, _) = page.split_once("```rust\n").unwrap().1.split_once("```").unwrap();
    assert!(include_str!("../../../dataflow/examples/roaming.rs").contains(code));
}
