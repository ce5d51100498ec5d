//! Starts and holds a server's sources (a watched folder and Kafka topics) and its sinks.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clicktally_connectors::Reading;
use clicktally_connectors::sink::{Sink, SinkSettings};
use clicktally_connectors::source::{Topic, TopicSource, Watcher};
use clicktally_dataflow::{Ranking, Window};
use clicktally_engine::service::Service;

/// The running sources and sinks of a service. In a cluster, only the leader has any.
pub struct Feeds {
    /// The Kafka topics that are being read.
    pub topics: Vec<Arc<TopicSource>>,
    /// The sinks that are being written.
    pub sinks: Vec<Arc<Sink>>,
    watcher: Option<Watcher>,
}

impl Feeds {
    /// Starts a thread for the watched folder, each topic and each sink. Sinks put temporary files in `scratch`.
    pub fn start(
        service: &Arc<Service>,
        watch: Option<(PathBuf, Reading)>,
        topics: &[Topic],
        sinks: &[SinkSettings],
        rankings: &[Ranking],
        scratch: &Path,
    ) -> io::Result<Self> {
        let minutes = |it: &Ranking| if let Window::Last(minutes) = it.window { Some(minutes) } else { None };
        let start_sink = |it: &SinkSettings| {
            let others =
                sinks.iter().map(|other| other.name.clone()).filter(|name| *name != it.name).collect();
            let windows = rankings.iter().map_while(minutes).collect();
            Sink::start(it.clone(), others, Arc::clone(service), windows, scratch.to_owned())
        };
        let start_topic = |topic: &Topic| TopicSource::start(topic.clone(), Arc::clone(service));
        Ok(Self {
            watcher: watch.map(|(folder, reading)| Watcher::start(folder, reading, Arc::clone(service))),
            topics: topics.iter().map(start_topic).collect::<io::Result<_>>()?,
            sinks: sinks.iter().map(start_sink).collect::<io::Result<_>>()?,
        })
    }

    /// Returns the watched files that could not be applied, each with its problem.
    pub fn refused_files(&self) -> BTreeMap<String, String> {
        self.watcher.as_ref().map(Watcher::problems).unwrap_or_default()
    }
}
