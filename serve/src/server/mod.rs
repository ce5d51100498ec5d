//! The HTTP server: it listens, accepts connections, and dispatches each request through the route table.

mod connections;
mod dispatch;
mod idle;
mod listen;
mod openapi;
mod rejoin;
mod route;
mod table;

pub use self::listen::{ServeError, serve};
