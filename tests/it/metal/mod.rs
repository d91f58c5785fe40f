//! Bare metal.

mod address;
mod dns;
mod install;
mod inventory;
mod iso;
mod redfish;
mod verbs;
