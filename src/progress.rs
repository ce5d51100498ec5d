//! A progress bar for reading input files. It is drawn on stderr, and only if stderr is a terminal.

use clicktally_connectors::Source;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub(crate) struct Progress {
    bar: ProgressBar,
    /// The total size of the sources that have been read to the end.
    done_bytes: u64,
}

impl Progress {
    pub(crate) fn new(sources: &[Source], is_wanted: bool) -> Self {
        let (bar, template) = match sources.iter().map(Source::size_bytes).sum() {
            _ if !is_wanted => (ProgressBar::hidden(), ""),
            Some(bytes) => {
                (ProgressBar::new(bytes), "{wide_bar} {bytes}/{total_bytes}, {msg} rows, {eta} left")
            }
            None => (ProgressBar::no_length(), "{spinner} {bytes}, {msg} rows"),
        };
        let style = ProgressStyle::with_template(template).expect("the templates are right");
        Self { bar: bar.with_style(style).with_finish(ProgressFinish::AndClear), done_bytes: 0 }
    }

    pub(crate) fn show(&self, source: &Source, rows: u64) {
        self.bar.set_position(self.done_bytes + source.read_bytes());
        self.bar.set_message(rows.to_string());
    }

    pub(crate) fn finish_source(&mut self, source: &Source) {
        self.done_bytes += source.size_bytes().unwrap_or_else(|| source.read_bytes());
    }
}
