//! A real nginx on loopback, which writes access logs and terminates TLS.

use std::process::Command;

use crate::harness::Scratch;
use crate::tools::{Daemon, Port, program, wait_for_port};

/// Starts nginx in `folder`, with these directives in its `http` block, and waits until it listens on `port`.
pub(crate) fn nginx(folder: &Scratch, port: &Port, http: &str) -> Daemon {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|name| format!("{name}_temp_path temporary;"))
        .concat();
    folder.write(
        "nginx.conf",
        format!(
            "user root; daemon off; master_process off; pid pid; events {{}} http {{ {temporary} {http} }}"
        ),
    );
    let mut command = Command::new(program("nginx", "nginx"));
    let daemon = Daemon(
        command.args(["-c", "nginx.conf", "-e", "errors", "-p"]).arg(folder.path("")).spawn().unwrap(),
    );
    wait_for_port(port, || folder.read("errors"));
    daemon
}
