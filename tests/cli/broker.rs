//! Real Apache Kafka brokers on loopback, for what librdkafka's mock cluster cannot show. Maven fetches Kafka once.

use clicktally_experiments::bench::KafkaBroker;

use crate::certificates::write_certificates;
use crate::harness::Scratch;
use crate::tools::{Port, install_once, program};
use crate::topics::Topics;

pub(crate) const USER: &str = "tester";
pub(crate) const PASSWORD: &str = "a-password-of-the-test";

/// A broker that is killed when it is dropped.
pub(crate) struct Broker {
    process: KafkaBroker,
    /// The port that needs no authentication, and whose clients may do anything.
    pub(crate) plain: Port,
    /// The port for SASL over TLS, with the mechanisms SCRAM-SHA-512 and OAUTHBEARER, which takes unsigned tokens. The
    /// folder has the CA's certificate as `ca.pem`.
    pub(crate) sasl: Port,
    _controller: Port,
    pub(crate) folder: Scratch,
}

impl Broker {
    /// Starts a cluster of one, with further `settings`.
    pub(crate) fn start(settings: &str) -> (Self, Topics) {
        let ([broker], topics) = Self::cluster(settings);
        (broker, topics)
    }

    pub(crate) fn cluster<const N: usize>(settings: &str) -> ([Self; N], Topics) {
        let controllers = [(); N].map(|()| Port::free());
        let voters =
            Vec::from_iter(controllers.iter().enumerate().map(|(id, port)| format!("{id}@{port}"))).join(",");
        let mut ids = 0..;
        let settings = |id| format!("node.id={id}\ncontroller.quorum.voters={voters}\n{settings}");
        let mut brokers = controllers.map(|controller| Self::new(controller, &settings(ids.next().unwrap())));
        brokers.iter_mut().for_each(|broker| broker.process.start().unwrap());
        brokers.iter_mut().for_each(Self::restart);
        let topics = Topics(Vec::from_iter(brokers.iter().map(|broker| broker.plain.to_string())).join(","));
        (brokers, topics)
    }

    fn new(controller: Port, settings: &str) -> Self {
        let (folder, [plain, sasl]) = (Scratch::new(), [(); 2].map(|()| Port::free()));
        write_certificates(&folder);
        folder.write("store.pem", folder.read("server.key") + &folder.read("server.pem"));
        let settings = format!(
            "listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL
            listeners=PLAINTEXT://{plain},SASL_SSL://{sasl},CONTROLLER://{controller}
            ssl.keystore.type=PEM
            ssl.keystore.location=store.pem
            sasl.enabled.mechanisms=SCRAM-SHA-512,OAUTHBEARER
            listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config=\
                org.apache.kafka.common.security.scram.ScramLoginModule required;
            listener.name.sasl_ssl.oauthbearer.sasl.jaas.config=\
                org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required \
                unsecuredLoginStringClaim_sub=\"broker\";
            broker.heartbeat.interval.ms=500
            broker.session.timeout.ms=4000
            {settings}"
        );
        let (maven, java) = (program("maven", "mvn"), program("openjdk", "java"));
        let jars = install_once("kafka", |jars| {
            let mut command = KafkaBroker::fetch(&maven, &folder.path(""), jars).unwrap();
            command.env("JAVA_HOME", java.canonicalize().unwrap().ancestors().nth(2).unwrap());
            command
        });
        let java = [java.to_str().unwrap(), "-Xmx512m", "-XX:TieredStopAtLevel=1"];
        let user = format!("SCRAM-SHA-512=[name={USER},password={PASSWORD}]");
        let process =
            KafkaBroker::new(&java, &jars, &folder.path(""), &settings, &["--add-scram", &user]).unwrap();
        Self { process, plain, sasl, _controller: controller, folder }
    }

    pub(crate) fn kill(&mut self) {
        self.process.kill();
    }

    /// Starts the broker unless it is running, and waits until it accepts connections.
    pub(crate) fn restart(&mut self) {
        self.process.start().and_then(|()| self.process.wait_for(&self.sasl.to_string())).unwrap();
    }

    /// Opens the file that holds the first messages of a topic's partition 0.
    pub(crate) fn segment(&self, topic: &str) -> std::fs::File {
        let path = self.folder.path(&format!("data/{topic}-0/{:020}.log", 0));
        std::fs::File::options().read(true).write(true).open(path).unwrap()
    }
}
