//! Tests a data folder that has been restored from a backup, and an archive whose credentials are incomplete.

use std::net::TcpListener;

use super::Server;
use crate::harness::Scratch;

const SERVE: &str = "serve --data-dir data --listen 127.0.0.1:0";

/// Runs a server on an S3 archive with these variables. Every address that it could ask is this listener's.
fn serve_on_s3(scratch: &Scratch, address: &str, variables: &[&str]) -> std::process::Command {
    let mut command = scratch.command(&format!("{SERVE} --archive s3://bucket/prefix"));
    command.env_clear().env("AWS_ALLOW_HTTP", "true");
    command.envs(["AWS_ENDPOINT", "AWS_METADATA_ENDPOINT"].map(|name| (name, format!("http://{address}"))));
    command.envs(variables.iter().map(|name| (name, format!("http://{address}"))));
    command
}

#[test]
fn credentials_that_are_half_set_are_refused_by_name_and_nobody_is_asked() {
    let (scratch, listener) = (Scratch::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    for (set, missing) in [
        ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        ("AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID"),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ] {
        let output =
            serve_on_s3(&scratch, &listener.local_addr().unwrap().to_string(), &[set]).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && stderr.contains(&format!("lack {missing}")), "{stderr}");
    }
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[test]
fn the_original_folder_starts_while_its_archive_is_down_and_a_copy_does_not() {
    let (scratch, down) = (Scratch::new(), crate::tools::Port::free());
    let serve = || serve_on_s3(&scratch, &down.to_string(), &["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]);
    Server::spawn(serve()).clicks(&[("1", "a", 0)]);
    assert_eq!(Server::spawn(serve()).total(), 1);
    std::fs::rename(scratch.path("data"), scratch.path("backup")).unwrap();
    scratch.copy("backup", "data");
    let output = serve().output().unwrap();
    assert!(
        output.status.code() == Some(1)
            && String::from_utf8_lossy(&output.stderr).contains("copied or restored")
    );
}

#[test]
fn a_copy_does_not_start_a_second_history_while_its_archive_is_not_mounted() {
    let scratch = Scratch::new();
    let serve = |id: &str| {
        let server = Server::start(&scratch, "--archive archive");
        server.clicks(&[(id, "a", 0)]);
        server.stop();
    };
    serve("1");
    scratch.copy("data", "backup");
    serve("2");
    std::fs::rename(scratch.path("archive"), scratch.path("unmounted")).unwrap();
    assert!(scratch.run("check backup").stdout.contains("it lacks its folder"));
    scratch
        .run("serve --data-dir backup --listen 127.0.0.1:0")
        .fails(1, "is empty, so later epochs may be missing");

    // The operator gives the archive up, and the copy goes its own way.
    std::fs::rename(scratch.path("data"), scratch.path("old")).unwrap();
    std::fs::rename(scratch.path("backup"), scratch.path("data")).unwrap();
    std::fs::remove_file(scratch.path("data/archive-location")).unwrap();
    serve("3");
    assert!(scratch.run("check data --archive unmounted").stdout.contains("did not write"));
}
