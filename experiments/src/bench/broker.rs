//! Fetches Apache Kafka with Maven, and runs a broker in KRaft mode, for the benchmark and the tests.

use std::fs::File;
use std::io;
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

const POM: &str = include_str!("../../adapters/pom.xml");
/// The partitions of a benchmark's topic.
pub(super) const PARTITIONS: i32 = 8;

/// The settings of a cluster of one. Later lines override these.
const SETTINGS: &str = "process.roles=broker,controller
    node.id=1
    controller.listener.names=CONTROLLER
    log.dirs=data
    offsets.topic.num.partitions=1
    offsets.topic.replication.factor=1
    transaction.state.log.num.partitions=1
    transaction.state.log.replication.factor=1
    transaction.state.log.min.isr=1";

/// A broker with its data in a folder. It is killed when it is dropped.
pub struct KafkaBroker {
    /// The Java program, and its options up to the main class.
    java: Vec<String>,
    folder: PathBuf,
    process: Option<Child>,
}

impl KafkaBroker {
    /// Returns the command with which Maven, run in `folder`, copies Kafka's jars to `jars`.
    pub fn fetch(maven: &Path, folder: &Path, jars: &Path) -> io::Result<Command> {
        std::fs::write(folder.join("pom.xml"), POM)?;
        let mut command = Command::new(maven);
        command.args(["--batch-mode", "--quiet", "dependency:copy-dependencies"]).current_dir(folder);
        command.arg(format!("-DoutputDirectory={}", jars.display()));
        Ok(command)
    }

    /// Prepares `folder` for a broker with these `settings`, which must name its listeners and the controllers. `java`
    /// is the program and its options, and `format_flags` are for Kafka's storage tool.
    pub fn new(
        java: &[&str],
        jars: &Path,
        folder: &Path,
        settings: &str,
        format_flags: &[&str],
    ) -> io::Result<Self> {
        std::fs::write(folder.join("server.properties"), format!("{SETTINGS}\n{settings}"))?;
        let java =
            java.iter().map(ToString::to_string).chain(["-cp".into(), jars.join("*").display().to_string()]);
        let broker = Self { java: java.collect(), folder: folder.to_owned(), process: None };
        let mut format =
            broker.command("kafka.tools.StorageTool format -t Y2xpY2t0YWxseS10ZXN0cw -c server.properties");
        match format.args(format_flags).output()? {
            output if output.status.success() => Ok(broker),
            output => Err(io::Error::other(format!(
                "Kafka needs Java 17: {}",
                String::from_utf8_lossy(&output.stderr)
            ))),
        }
    }

    /// Starts the broker unless it is running, without waiting for it.
    pub fn start(&mut self) -> io::Result<()> {
        if self.process.is_none() {
            let log = File::create(self.folder.join("log"))?;
            self.process = Some(
                self.command("kafka.Kafka server.properties").stdout(log.try_clone()?).stderr(log).spawn()?,
            );
        }
        Ok(())
    }

    /// Waits until the broker accepts connections at `address`.
    pub fn wait_for(&self, address: &str) -> io::Result<()> {
        let start = Instant::now();
        while TcpStream::connect(address).is_err() {
            if start.elapsed() > Duration::from_secs(120) {
                return Err(io::Error::other(format!(
                    "Kafka did not start: {}",
                    std::fs::read_to_string(self.folder.join("log"))?
                )));
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    }

    /// Kills the broker without a clean shutdown.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(&self.java[0]);
        command.args(&self.java[1..]).args(arguments.split(' ')).current_dir(&self.folder);
        command
    }
}

impl Drop for KafkaBroker {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A broker for a benchmark, on a free port of loopback.
pub(super) struct LocalKafka {
    _broker: KafkaBroker,
    pub(super) address: String,
    /// The folder with the jars of the broker and of Kafka Streams.
    pub(super) jars: PathBuf,
}

impl LocalKafka {
    /// Fetches Kafka and starts it in `scratch`. Fails with `NotFound` if Java or Maven is missing.
    pub(super) fn start(scratch: &Path) -> io::Result<Self> {
        let jars = scratch.join("jars");
        let fetched = KafkaBroker::fetch("mvn".as_ref(), scratch, &jars)?.output()?;
        if !fetched.status.success() {
            return Err(io::Error::other(format!(
                "Maven could not fetch Kafka: {}",
                String::from_utf8_lossy(&fetched.stdout)
            )));
        }
        let listeners = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
        let (address, controller) = (listeners[0].local_addr()?.to_string(), listeners[1].local_addr()?);
        // Generated events have old times, so retention must not start while the benchmark runs.
        let settings = format!(
            "controller.quorum.voters=1@{controller}
            listeners=PLAINTEXT://{address},CONTROLLER://{controller}
            num.partitions={PARTITIONS}
            group.initial.rebalance.delay.ms=0
            log.initial.task.delay.ms=86400000"
        );
        let mut broker = KafkaBroker::new(&["java", "-Xmx1g"], &jars, scratch, &settings, &[])?;
        drop(listeners);
        broker.start().and_then(|()| broker.wait_for(&address))?;
        Ok(Self { _broker: broker, address, jars })
    }
}
