//! Tests the raw archive on a real S3 server, which may be down, slow, or lack some requests.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use clicktally_dataflow::Rules;

use super::oracle::{FRAUD, Traffic};
use super::{Server, T0, TINY, call, eventually};
use crate::harness::Scratch;
use crate::tools::{Daemon, Port, program, signal};

pub(super) const SECRET: &str = "a-secret-of-the-test";

/// Starts a MinIO server with the bucket `clicks`, and waits until it is healthy.
pub(super) fn minio(scratch: &Scratch, port: &Port) -> Daemon {
    std::fs::create_dir_all(scratch.path("s3/clicks")).unwrap();
    let mut command = Command::new(program("minio-server", "minio"));
    command.args(["server", "--quiet", "--address", &port.to_string()]).arg(scratch.path("s3"));
    command
        .env_clear()
        .env("HOME", scratch.path(""))
        .envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]);
    command.envs([("MINIO_ROOT_USER", "tester"), ("MINIO_ROOT_PASSWORD", SECRET), ("MINIO_CI_CD", "on")]);
    let daemon = Daemon(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    eventually(|| {
        call(&port.to_string(), "GET", "/minio/health/cluster", &[], b"").is_ok_and(|it| it.status == 200)
    });
    daemon
}

/// Returns a command whose archive is on the S3 server at `address`.
fn on_s3(scratch: &Scratch, address: &str, args: &str, secret: &str) -> Command {
    with_store(scratch, address, &format!("{args} --archive s3://clicks/some/prefix"), secret)
}

/// Returns a command that can reach the S3 server at `address`.
pub(super) fn with_store(scratch: &Scratch, address: &str, args: &str, secret: &str) -> Command {
    let mut command = scratch.command(args);
    command.env_clear().env("AWS_ENDPOINT", format!("http://{address}")).env("AWS_ALLOW_HTTP", "true");
    command.env("AWS_ACCESS_KEY_ID", "tester").env("AWS_SECRET_ACCESS_KEY", secret);
    command
}

#[test]
fn s3_may_be_down_frozen_or_refuse_and_nothing_is_lost() {
    let (scratch, port) = (Scratch::new(), Port::free());
    let command = |args: &str, secret: &str| on_s3(&scratch, &port.to_string(), args, secret);
    let serve = |folder: &str, secret: &str| {
        Server::spawn(command(
            &format!("serve --data-dir {folder} --listen 127.0.0.1:0 --fraud {TINY}"),
            secret,
        ))
    };
    let storage = |server: &Server, name: &str| server.get("/v1/status")["storage"][name].take();
    let traffic = Traffic::generate(&scratch, &format!("--clicks 3000 --span 2h {FRAUD}"));
    let post = |server: &Server, part: usize| {
        traffic.batches[part * 15..][..15]
            .chunks(3)
            .for_each(|it| _ = server.post("/v1/clicks", it.join("\n")).is(200));
    };

    let s3 = minio(&scratch, &port);
    let server = serve("data", SECRET);
    post(&server, 0);
    server.wait_for_archive();
    signal(&s3.0, "STOP");
    let archived = storage(&server, "archived_epoch").as_u64().unwrap();
    post(&server, 1);
    drop(s3);
    post(&server, 2);
    eventually(|| storage(&server, "archive_problem").is_string());
    eventually(|| storage(&server, "checkpoint_epoch").as_u64() > Some(archived + 5));
    assert!(scratch.path(&format!("data/log/{:020}.log", archived + 1)).exists());
    drop(server);

    let server = serve("data", "a-wrong-secret");
    post(&server, 3);
    let _s3 = minio(&scratch, &port);
    eventually(|| storage(&server, "archive_problem").as_str().is_some_and(|it| it.contains("403")));
    assert!(!(server.log() + &server.get("/v1/status").to_string()).contains("a-wrong-secret"));
    drop(server);

    let server = serve("data", SECRET);
    traffic.post(&server);
    server.wait_for_archive();
    eventually(|| !scratch.path(&format!("data/log/{:020}.log", archived + 1)).exists());
    let totals = server.totals();
    server.stop();
    let rebuilt = command("rebuild --data-dir other", SECRET).output().unwrap();
    assert!(rebuilt.status.success(), "{}", String::from_utf8_lossy(&rebuilt.stderr));
    let server = serve("other", SECRET);
    traffic.check(&server, Rules::ALL);
    assert_eq!(server.totals(), totals);
    assert!(!scratch.path("data/archive").exists());
    server.post("/v1/clicks", format!("click_id,ad_id,ts\nlast,a,{T0}")).is(200);
    server.wait_for_archive();
}

/// Starts a proxy to `store` that refuses bulk deletes, and holds up as many listings as `slow_listings` says for 4 s each.
fn limited_proxy(store: String, slow_listings: Arc<AtomicUsize>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let relay = move |mut client: TcpStream| -> io::Result<()> {
        let (mut store, mut buffer) = (TcpStream::connect(&store)?, vec![0; 1 << 16]);
        let (mut from, mut to) = (store.try_clone()?, client.try_clone()?);
        std::thread::spawn(move || io::copy(&mut from, &mut to));
        while let count @ 1.. = client.read(&mut buffer)? {
            let text = String::from_utf8_lossy(&buffer[..count]);
            if text.starts_with("POST ") && text.contains("?delete") {
                return client.write_all(b"HTTP/1.1 501 Not Implemented\r\ncontent-length: 0\r\n\r\n");
            }
            if text.contains("list-type=2") && slow_listings.load(Ordering::Relaxed) > 0 {
                slow_listings.fetch_sub(1, Ordering::Relaxed);
                std::thread::sleep(Duration::from_secs(4));
            }
            store.write_all(&buffer[..count])?;
        }
        Ok(())
    };
    std::thread::spawn(move || {
        for (client, relay) in listener.incoming().flatten().zip(std::iter::repeat(relay)) {
            std::thread::spawn(move || relay(client));
        }
    });
    address
}

#[test]
fn a_store_without_bulk_delete_is_compacted_and_a_restore_waits_for_a_slow_listing() {
    let (scratch, port, slow_listings) = (Scratch::new(), Port::free(), Arc::<AtomicUsize>::default());
    let (_s3, proxy) = (minio(&scratch, &port), limited_proxy(port.to_string(), Arc::clone(&slow_listings)));
    let serve = |folder: &str| {
        let args = format!("serve --data-dir {folder} --listen 127.0.0.1:0 --archive-interval 50ms");
        Server::spawn(on_s3(&scratch, &proxy, &args, SECRET))
    };
    serve("data").clicks(&[("first", "a", 0)]);
    scratch.copy("data", "backup");
    let server = serve("data");
    for id in 0..10 {
        server.clicks(&[(&id.to_string(), "a", 0)]);
        server.wait_for_archive();
    }
    eventually(|| scratch.path("s3/clicks/some/prefix/commands").read_dir().unwrap().count() < 4);
    server.stop();
    slow_listings.store(1, Ordering::Relaxed);
    assert_eq!((serve("backup").total(), slow_listings.load(Ordering::Relaxed)), (11.into(), 0));
}
