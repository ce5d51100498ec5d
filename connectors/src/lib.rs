//! clicktally's edges: files and Kafka in; result files, Kafka and databases out; and the words of a query.

mod client;
mod formula;
#[cfg(feature = "feeds")]
pub mod kafka;
mod names;
mod question;
mod read;
#[cfg(feature = "feeds")]
pub mod sink;
mod watch;
mod write;

pub use client::{Client, ClientError};
pub use names::{check_correction_id, is_plain_name};
pub use question::{BadQuestion, QuestionWords, parse_duration, parse_zone};
pub use read::{
    Agents, BadFlag, Diff, Epochs, Parsed, Problem, ReadError, Reading, ReadingFlags, Source, is_diff_file,
    parse_money, parse_time, read_diff, read_events,
};
pub use watch::Watcher;
pub use write::{
    Cell, Column, Format, Sheet, leader_cells, question_cells, question_columns, spell_correction,
    spell_event, spell_id, spell_minute,
};
