//! Nodes that fetch their config from an object store, and the formats that both sides share.
//!
//! Trust runs one way. User data holds the root key's public half; the root key signs a
//! [`Voucher`] for a deploy key; that signs a pool's [`Pointer`]; and the pointer names a
//! [`Release`] by its hash, which names layers and sealed secrets by theirs. Nodes answer with a
//! [`NodeStatus`]. [`Layout`] says where each of them lies.
//!
//! The node's side is [`puller`], which reaches the store through [`source`], decides by its
//! [`memory`], and has [`take`] apply a release. If that names another image, which lies in
//! [`packs`], the node makes a [`switch`] first.

mod layout;
mod memory;
mod packs;
mod pointer;
mod pool_key;
mod programs;
mod puller;
mod release;
mod settings;
mod signed;
mod source;
mod start;
mod status;
mod switch;
mod take;

pub use layout::{Layout, is_node_name};
pub use packs::{Catalog, Image, Stock, Unpacked};
pub use pointer::{Pointer, Voucher};
pub use pool_key::PoolKey;
pub use programs::{LINKS_DIR, PROGRAMS_DIR};
pub(crate) use puller::Puller;
pub use release::{Program, Release, SealedSecret};
pub use settings::{POOL_KEY_PATH, SETTINGS_PATH, STORE_ENVIRONMENT_PATH, Settings};
pub(crate) use source::Source;
pub(crate) use start::prepare;
pub use status::{FailedRelease, HEARTBEAT, NodeStatus};

#[cfg(test)]
mod tests;
