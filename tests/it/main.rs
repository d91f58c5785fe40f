//! kbuild as its users run it. Tests marked `ignore` need what `tests/run` sets up, and those in a
//! module named `full` run only with `tests/run --full`.

#![allow(clippy::unwrap_used)]

mod agent;
mod artifacts;
mod boot;
mod images;
mod init;
mod lock;
mod reapply;
mod repository;
mod secrets;
mod spec;
mod support;
