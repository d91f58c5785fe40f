//! Bare metal.

mod address;
mod dns;
mod inventory;
