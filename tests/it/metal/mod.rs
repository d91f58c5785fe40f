//! Bare metal.

mod address;
mod dns;
mod install;
mod inventory;
mod iso;
mod netboot;
mod redfish;
mod verbs;
