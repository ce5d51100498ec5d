//! A private certificate authority, and a certificate that it has signed for 127.0.0.1.

use std::process::Command;

use crate::harness::Scratch;
use crate::tools::program;

/// Writes `ca.pem`, `server.pem` and `server.key` into the folder.
pub(crate) fn write_certificates(folder: &Scratch) {
    let new = "req -x509 -newkey rsa:2048 -nodes -days 2";
    for flags in [
        "-subj /CN=ca -keyout ca.key -out ca.pem",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ] {
        let mut command = Command::new(program("openssl", "openssl"));
        let output = command
            .args(new.split(' ').chain(flags.split(' ')))
            .current_dir(folder.path(""))
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
