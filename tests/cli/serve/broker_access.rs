//! Tests how a server and `send` get access to a real broker: TLS, SASL, OIDC, ACLs and topics that do not exist yet.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use serde_json::json;

use super::kafka::click;
use super::{Server, T0, eventually, now_seconds};
use crate::broker::{Broker, PASSWORD, USER};
use crate::harness::Scratch;
use crate::topics::Topics;

fn flags(broker: &Broker, properties: &[&str]) -> String {
    let properties = ["security.protocol=sasl_ssl"].iter().chain(properties);
    properties
        .fold(format!("--kafka {} --topic clicks", broker.sasl), |all, it| all + " --kafka-property " + it)
}

/// Starts a token endpoint whose tokens last four seconds. Returns its URL, and the number of tokens that it has given.
fn token_endpoint() -> (String, Arc<AtomicUsize>) {
    let (listener, given) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let result = (format!("http://{}/token", listener.local_addr().unwrap()), Arc::clone(&given));
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let mut reader = BufReader::new(&stream);
            let head = String::from_iter(
                reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
            );
            let mut form = *b"grant_type=client_credentials&scope=kafka";
            let is_known = reader.read_exact(&mut form).is_ok()
                && form.ends_with(b"credentials&scope=kafka")
                && head.contains(&BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}")));
            let parts = [
                json!({"alg": "none"}),
                json!({"sub": USER, "iat": now_seconds() - 1, "exp": now_seconds() + 4}),
            ];
            let token = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()) + ".").concat();
            let (status, body) = if is_known {
                (200, json!({"access_token": token}))
            } else {
                (401, json!({"error": "invalid_client"}))
            };
            given.fetch_add(is_known.into(), Ordering::Relaxed);
            let _ = write!(&stream, "HTTP/1.1 {status} \r\nconnection: close\r\n\r\n{body}");
        }
    });
    result
}

#[test]
fn tls_trusts_the_systems_roots_and_sasl_takes_a_password_or_a_token() {
    let (scratch, (broker, topics)) = (Scratch::new(), Broker::start("connections.max.reauth.ms=3000"));
    let (user, ca) = (format!("sasl.username={USER}"), broker.folder.path("ca.pem").display().to_string());
    let scram = |password| {
        flags(&broker, &["sasl.mechanism=SCRAM-SHA-512", &user, &format!("sasl.password={password}")])
    };
    // Kafka listens a moment before it serves, and this waits for that.
    topics.create("other", 1, &[]);
    scratch.write("in", click(1, T0)).run(&format!("send in {}", scram(PASSWORD))).fails(1, "certificate");
    scratch.run(&format!("send in {} --ca-file {ca}", scram("wrong"))).fails(1, "uthentication");
    // This is the first message, so the broker has to create the topic.
    scratch.run(&format!("send in {} --ca-file {ca}", scram(PASSWORD))).prints(0, &[]);
    let mut command =
        scratch.command(&format!("serve --data-dir data --listen 127.0.0.1:0 {}", scram(PASSWORD)));
    command.env("SSL_CERT_FILE", &ca);
    let server = Server::spawn(command);
    eventually(|| server.total() == 1);
    drop(server);

    let (url, given) = token_endpoint();
    let oidc = |secret| {
        let own = format!(
            "method=oidc token.endpoint.url={url} client.id={USER} client.secret={secret} scope=kafka extensions=logicalCluster=one"
        );
        let own: Vec<_> = own
            .split(' ')
            .map(|it| format!("sasl.oauthbearer.{it}"))
            .chain([format!("ssl.ca.location={ca}")])
            .collect();
        flags(&broker, &Vec::from_iter(own.iter().map(String::as_str).chain(["sasl.mechanism=OAUTHBEARER"])))
    };
    let run = scratch
        .write("in", click(2, T0))
        .run(&format!("send in {}", oidc("hush")))
        .fails(1, "invalid_client");
    assert!(!run.stderr.contains("hush"));
    scratch.run(&format!("send in {}", oidc(PASSWORD))).prints(0, &[]);
    let server = Server::start(&scratch, &format!("{} --sink kafka://{}/out", oidc(PASSWORD), broker.sasl));
    eventually(|| server.total() == 2 && given.load(Ordering::Relaxed) > 10);
    topics.produce("clicks", [(0, &*click(3, T0))]);
    eventually(|| server.total() == 3);
    server.wait_for_sinks();
    assert_eq!(topics.fold("out")[0]["clicks"], 3);
}

/// Reserves the consumer group for another user, so that the SASL user has no right to it.
#[allow(unsafe_code, reason = "the crate does not wrap CreateAcls")]
fn reserve_group(topics: &Topics) {
    use rdkafka::bindings::*;
    let admin = topics.admin();
    let client = admin.inner().native_ptr();
    // SAFETY: The client outlives the calls, the strings are static, and each object is destroyed after its last use.
    unsafe {
        let mut binding = rd_kafka_AclBinding_new(
            rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_GROUP,
            c"clicktally".as_ptr(),
            rd_kafka_ResourcePatternType_t::RD_KAFKA_RESOURCE_PATTERN_LITERAL,
            c"User:another".as_ptr(),
            c"*".as_ptr(),
            rd_kafka_AclOperation_t::RD_KAFKA_ACL_OPERATION_ALL,
            rd_kafka_AclPermissionType_t::RD_KAFKA_ACL_PERMISSION_TYPE_ALLOW,
            std::ptr::null_mut(),
            0,
        );
        let queue = rd_kafka_queue_new(client);
        rd_kafka_CreateAcls(client, &raw mut binding, 1, std::ptr::null(), queue);
        rd_kafka_event_destroy(rd_kafka_queue_poll(queue, 30_000));
        rd_kafka_queue_destroy(queue);
        rd_kafka_AclBinding_destroy(binding);
    }
}

#[test]
fn a_user_who_may_not_commit_to_the_group_still_reads() {
    let settings = "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
        allow.everyone.if.no.acl.found=true\nsuper.users=User:ANONYMOUS";
    let (scratch, (broker, topics)) = (Scratch::new(), Broker::start(settings));
    topics.create("clicks", 1, &[]);
    reserve_group(&topics);
    let own = [
        format!("sasl.username={USER}"),
        format!("sasl.password={PASSWORD}"),
        format!("ssl.ca.location={}", broker.folder.path("ca.pem").display()),
    ];
    let flags = flags(&broker, &["sasl.mechanism=SCRAM-SHA-512", "debug=cgrp", &own[0], &own[1], &own[2]]);
    let server = Server::start(&scratch, &format!("{flags} --grace 0s --log-level debug"));
    eventually(|| server.log().to_lowercase().contains("group authorization failed"));
    topics.produce("clicks", [(0, &*click(1, T0))]);
    let start = now_seconds();
    eventually(|| server.total() == 1 && server.watermark() > start + 3);
    assert!(!server.log().contains("cannot be read"));
}
