//! Runs the benchmark that `Bench::subject` names.

use std::io::Write;
use std::path::PathBuf;

use super::options::{Bench, BenchError, Subject};
use super::{
    aggregate, catalog, cluster, formats, history, kafka, limits, links, model, research, resize, serve,
    shared_log, validity,
};

impl Bench {
    /// Measures the binary at `clicktally`, and writes a report in Markdown.
    pub fn run(&self, clicktally: PathBuf, out: &mut dyn Write) -> Result<(), BenchError> {
        let scratch = tempfile::tempdir_in(self.scratch.clone().unwrap_or_else(std::env::temp_dir))?;
        match self.subject {
            Subject::Aggregate => aggregate::run(self, &clicktally, scratch.path(), out),
            Subject::Formats => formats::run(self, &clicktally, scratch.path(), out),
            Subject::Validity => validity::run(self, &clicktally, scratch.path(), out),
            Subject::History => history::run(self, &clicktally, scratch.path(), out),
            Subject::Catalog => catalog::run(self, &clicktally, scratch.path(), out),
            Subject::Cluster => cluster::run(self, &clicktally, scratch.path(), out),
            Subject::SharedLog => shared_log::run(self, &clicktally, scratch.path(), out),
            Subject::Links => links::run(self, &clicktally, scratch.path(), out),
            Subject::Model => model::run(self, &clicktally, scratch.path(), out),
            Subject::Resize => resize::run(self, &clicktally, scratch.path(), out),
            Subject::Kafka => kafka::run(self, &clicktally, scratch.path(), out),
            Subject::Limits => limits::run(self, &clicktally, scratch.path(), out),
            Subject::Peers => research::peers::run(self, &clicktally, scratch.path(), out),
            Subject::Research => research::run(self, &clicktally, scratch.path(), out),
            Subject::Serve => serve::run(self, &clicktally, scratch.path(), out),
        }
    }
}
