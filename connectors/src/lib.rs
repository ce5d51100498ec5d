//! clicktally's edges: event files and diff files in, result files out, and the words of a query.

mod client;
mod formula;
mod question;
mod read;
mod watch;
mod write;

pub use client::{Client, ClientError};
pub use question::{BadQuestion, QuestionWords, parse_duration, parse_zone};
pub use read::{
    Agents, BadFlag, Diff, Epochs, Finding, Parsed, Problem, ReadError, Reading, ReadingFlags, Source,
    is_diff_file, parse_time, read_diff, read_events,
};
pub use watch::Watcher;
pub use write::{Cell, Column, Format, Sheet, leader_cells, question_cells, question_columns, spell_minute};
