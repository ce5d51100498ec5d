//! Tests the server's environment variables and its handling of signals.

use super::{Server, T0, eventually};
use crate::harness::Scratch;

#[test]
fn every_flag_has_its_environment_variable() {
    let scratch = Scratch::new();
    let help = scratch.run("serve --help").stdout;
    let flags = help.lines().filter_map(|line| line.strip_prefix("      --")?.split([' ', '[', '=']).next());
    // With a variable, `--check` could keep every server in an environment from starting.
    let flags = flags.filter(|flag| *flag != "check");
    let variables =
        Vec::from_iter(flags.map(|flag| format!("CLICKTALLY_{}", flag.to_uppercase().replace('-', "_"))));
    assert!(variables.len() > 30, "{help}");
    variables.iter().for_each(|variable| assert!(help.contains(variable), "{variable} is not in {help}"));

    let mut command = scratch.command("serve");
    command.envs([("CLICKTALLY_DATA_DIR", "data"), ("CLICKTALLY_LISTEN", "127.0.0.1:0")]);
    command.envs([
        ("CLICKTALLY_MAP", "ad_id=app"),
        ("CLICKTALLY_WATCH", "drop"),
        ("CLICKTALLY_FRAUD", "true"),
    ]);
    scratch.write("drop/in", format!("click_id,app,ts,user_agent\n1,a,{T0},curl/8\n"));
    let server = Server::spawn(command);
    eventually(|| server.total() == 1);
    assert_eq!(server.get("/v1/counts?from=2026-05-28&metrics=invalid_clicks")["total"]["invalid_clicks"], 1);
}

#[test]
fn a_hangup_does_not_end_the_server() {
    let scratch = Scratch::new();
    let server = Server::start(&scratch, "");
    crate::tools::signal(&server.child, "HUP");
    server.clicks(&[("1", "a", 0)]);
    assert_eq!(server.total(), 1);
    server.stop();
}
