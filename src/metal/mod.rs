//! Physical machines: what has become of each, and what it is given when it is installed.

pub mod installer;
pub mod network;
pub mod record;
pub mod redfish;
pub mod seed;
pub mod verbs;
