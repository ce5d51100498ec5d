//! Holds the route table, takes each request through it, and listens.

mod connections;
mod dispatch;
mod listen;
mod openapi;
mod rejoin;
mod route;
mod table;

pub use self::listen::{ServeError, serve};
