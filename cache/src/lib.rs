//! Object stores, signatures, and the cache that machines share through them.
//!
//! Internal to kbuild: the product is the command line and its files, and this API may change
//! in any release.

pub mod bucket;
pub mod bundle;
pub mod keys;
pub mod shared;
