//! Bare metal.

mod inventory;
