//! Booting listed machines over the network, on one interface.
//!
//! [`dhcp`], [`tftp`] and [`http`] know packets, and [`policy`] who is due for what; none has an effect.
//! The [`Desk`] keeps each machine's boot and the record. [`listen`] joins them to a [`Link`]'s sockets.
//!
//! All machines ask for one file, so what is broadcast holds no secret. Each gets its own, by the MAC
//! that its IP address leads to, and in it a token that is good from that address for that boot.

mod desk;
pub mod dhcp;
mod event;
pub mod http;
mod link;
mod listen;
pub mod policy;
mod roll;
pub mod tftp;

pub use desk::{Desk, Phase};
pub use event::{Event, Kind};
pub use link::Link;
pub use listen::Sockets;
pub use roll::{Listed, Roll};

const BOOT_FILE: &str = "kbuild.efi";
