//! Applies config generations on a node. Knows nothing of specs or providers.
//!
//! [`config`] is what a node should hold, [`Node`] makes it so, and [`protocol`] is how kbuild asks
//! for that from afar.
//!
//! Internal to kbuild: the product is the command line and its files, and this API may change
//! in any release.

pub mod cli;
pub mod cloud;
pub mod config;
mod engine;
pub mod help;
pub mod install;
pub mod kubernetes;
mod machine;
pub mod protocol;
pub mod pull;
mod report;
pub mod slots;
mod versioned;

pub use engine::{
    ApplyOptions, Generation, KeptClaim, Layers, Node, Origin, Secrets, SecretsNeeded, Swap,
};
pub use report::{
    Change, ChangeKind, Failure, Health, Outcome, Report, Status, UnitAction, UnitChange,
};
