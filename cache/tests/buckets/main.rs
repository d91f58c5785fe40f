//! Every kind of store, against its real server where one can be run.

#![allow(clippy::unwrap_used)]

mod addresses;
mod credentials;
mod registry;
#[path = "../servers/mod.rs"]
mod servers;
mod suite;
mod user;
