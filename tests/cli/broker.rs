//! A real Apache Kafka broker on loopback, for what librdkafka's mock cluster cannot show. Maven fetches it once.

use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::harness::Scratch;
use crate::tools::{Daemon, Port, install_once, program};

pub(crate) const USER: &str = "tester";
pub(crate) const PASSWORD: &str = "a-password-of-the-test";

const POM: &str = "<project><modelVersion>4.0.0</modelVersion>
    <groupId>clicktally</groupId><artifactId>test-broker</artifactId><version>1</version>
    <dependencies><dependency>
        <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>4.1.0</version>
    </dependency></dependencies></project>";

/// A broker that is killed when it is dropped.
pub(crate) struct Broker {
    _daemon: Daemon,
    /// The port that needs no authentication.
    pub(crate) plain: Port,
    /// The port for SASL, with the mechanism SCRAM-SHA-512.
    pub(crate) sasl: Port,
    _controller: Port,
    _folder: Scratch,
}

impl Broker {
    pub(crate) fn start() -> Self {
        let (folder, [plain, sasl, controller]) = (Scratch::new(), [(); 3].map(|()| Port::free()));
        let settings = format!(
            "process.roles=broker,controller
            node.id=1
            controller.quorum.voters=1@{controller}
            controller.listener.names=CONTROLLER
            listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT
            listeners=PLAINTEXT://{plain},SASL_PLAINTEXT://{sasl},CONTROLLER://{controller}
            sasl.enabled.mechanisms=SCRAM-SHA-512
            listener.name.sasl_plaintext.scram-sha-512.sasl.jaas.config=\
                org.apache.kafka.common.security.scram.ScramLoginModule required;
            log.dirs=data
            offsets.topic.num.partitions=1
            offsets.topic.replication.factor=1
            transaction.state.log.num.partitions=1
            transaction.state.log.replication.factor=1
            transaction.state.log.min.isr=1"
        );
        folder.write("server.properties", settings);
        let (mvn, java) = (program("maven", "mvn"), program("openjdk", "java"));
        let jars = install_once("kafka", |prefix| {
            let mut command = Command::new(mvn);
            command.args(["--batch-mode", "--quiet", "dependency:copy-dependencies"]);
            command.arg(format!("-DoutputDirectory={}", prefix.display()));
            command.env("JAVA_HOME", java.canonicalize().unwrap().ancestors().nth(2).unwrap());
            command.current_dir(folder.write("pom.xml", POM).path(""));
            command
        });
        let run = |args: &str| {
            let mut command = Command::new(&java);
            command.args(["-Xmx512m", "-XX:TieredStopAtLevel=1", "-cp"]).arg(jars.join("*"));
            command.args(args.split(' ')).current_dir(folder.path(""));
            command
        };
        let format =
            "kafka.tools.StorageTool format -t Y2xpY2t0YWxseS10ZXN0cw -c server.properties --add-scram";
        let output =
            run(&format!("{format} SCRAM-SHA-512=[name={USER},password={PASSWORD}]")).output().unwrap();
        assert!(output.status.success(), "Kafka needs Java 17: {}", String::from_utf8_lossy(&output.stderr));
        let server = run("kafka.Kafka server.properties").stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let (daemon, start) = (Daemon(server.unwrap()), Instant::now());
        while TcpStream::connect(sasl.to_string()).is_err() {
            assert!(start.elapsed() < Duration::from_secs(120), "the broker did not start");
            std::thread::sleep(Duration::from_millis(100));
        }
        Self { _daemon: daemon, plain, sasl, _controller: controller, _folder: folder }
    }
}
