//! Runs a topic's reader thread, which starts a new consumer session after each failure. A gap in the topic stops the
//! thread from reading until an operator accepts the gap.

use std::sync::Arc;
use std::time::Duration;

use clicktally_engine::service::{Service, Unavailable};

use parking_lot::Mutex;

use super::session::{Session, Stop};
use super::topic::{Topic, TopicSource};
use crate::kafka::KafkaProblem;

const RETRY: Duration = Duration::from_secs(1);

impl TopicSource {
    /// Starts a thread that reads `topic` into `service` until the service closes.
    pub fn start(topic: Topic, service: Arc<Service>) -> std::io::Result<Arc<Self>> {
        let source = Arc::new(Self {
            topic,
            service,
            status: Mutex::default(),
            accepting: Mutex::default(),
            schema_waits: Mutex::default(),
        });
        let shared = Arc::clone(&source);
        clicktally_engine::spawn("kafka", move || shared.run()).map(|_| source)
    }

    fn run(&self) {
        loop {
            // Only the writer reads, and only while its state says for certain how far the topic has been read.
            if let Err(Unavailable::SharedLog(_)) = self.service.check_writable() {
                if self.service.shared_log().is_some_and(|status| status.borrow().stopped.is_some()) {
                    return;
                }
                std::thread::sleep(RETRY / 10);
                continue;
            }
            match self.status().gap.is_none().then(|| Session::run(self)) {
                None => {}
                Some(Stop::Service(Unavailable::Closed)) => return,
                Some(Stop::Service(error)) => self.report(Some(&KafkaProblem(error.to_string()))),
                Some(Stop::Restart) => {}
                Some(Stop::Kafka(problem)) => self.report(Some(&problem)),
                Some(Stop::Gap(gap)) => {
                    let source = self.name();
                    tracing::error!(
                        "{source} has stopped: {gap}. To go on without them, POST /v1/gaps?source={source}"
                    );
                    self.update(|status| (status.gap, status.problem) = (Some(gap), None));
                }
            }
            std::thread::sleep(RETRY);
        }
    }
}
