//! clicktally's edges: event files and diff files in, result files out, and the words of a query.

mod formula;
mod question;
mod read;
mod write;

pub use question::{BadQuestion, QuestionWords, parse_duration, parse_zone};
pub use read::{
    BadFlag, Diff, Epochs, Findings, Parsed, Problem, ReadError, Reading, ReadingFlags, Reject, Source,
    parse_time, read_diff, read_events,
};
pub use write::{Cell, Column, Format, Sheet, question_cells, question_columns, spell_minute};
