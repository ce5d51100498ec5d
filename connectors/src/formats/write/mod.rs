//! Writes rows of results as CSV, JSON lines or Parquet.

mod cell;
mod event;
mod parquet;
mod sheet;
mod tables;
mod text;

pub use self::cell::{Cell, Column, Format, query_cells, query_columns, top_list_cells};
pub use self::event::{format_correction, format_event, format_id};
pub use self::sheet::Sheet;
pub use self::tables::{EventTable, write_catalog};
pub use self::text::{Lines, format_instant, format_minute};
