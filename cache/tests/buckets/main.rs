//! Every kind of store, against its real server where one can be run.

#![allow(clippy::unwrap_used)]

#[path = "../servers/mod.rs"]
mod servers;
mod suite;
