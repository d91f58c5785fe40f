//! Debian packages → file tree → bootable disk, with no outside program and no privilege. Knows
//! nothing of clusters.
//!
//! Internal to kbuild: the product is the command line and its files, and this API may change
//! in any release.

mod arch;
pub mod boot;
pub mod compression;
pub mod containers;
pub mod content;
pub mod deb;
pub mod debian;
pub mod disk;
pub mod erofs;
pub mod image;
pub mod install;
pub mod inventory;
pub mod listing;
pub mod sandbox;
pub mod secure_boot;
mod tarball;
pub mod tree;
pub mod verity;

pub use arch::Arch;
