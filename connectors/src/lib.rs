//! clicktally's edges: files and Kafka in; result files, Kafka and databases out; and the words of a query.

mod client;
mod formula;
pub mod kafka;
mod names;
mod question;
mod read;
pub mod sink;
mod watch;
mod write;

pub use self::client::{Client, ClientError};
pub use self::names::{check_correction_id, is_plain_name};
pub use self::question::{BadQuestion, QuestionWords, parse_duration, parse_zone};
pub use self::read::{
    Agents, BadFlag, Diff, Epochs, Parsed, Problem, ReadError, Reading, ReadingFlags, Source, is_diff_file,
    parse_money, parse_time, read_diff, read_events,
};
pub use self::watch::Watcher;
pub use self::write::{
    Cell, Column, Format, Sheet, leader_cells, question_cells, question_columns, spell_correction,
    spell_event, spell_id, spell_minute,
};
