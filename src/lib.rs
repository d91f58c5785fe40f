//! kbuild's command line, and all that lies behind it.
//!
//! Data flows one way: text → [`spec`] → [`cluster`] → [`artifact`] → [`plan`] → effects.
//!
//! Internal: the product is the command line and its files, and this API may change in any release.

pub mod artifact;
pub mod cache;
pub mod cli;
pub mod cloud;
pub mod cluster;
pub mod committed;
pub mod converge;
mod credentials;
pub mod diff;
pub mod dns;
pub mod document;
pub mod etcd;
pub mod export;
pub mod git;
pub mod groups;
pub mod image;
pub mod import;
pub mod issuer;
pub mod kubernetes;
pub mod lock;
pub mod machines;
pub mod metal;
pub mod netboot;
pub mod node;
pub mod pki;
pub mod plan;
pub mod provider;
pub mod publish;
pub mod pull;
pub mod puppet;
pub mod recipe;
pub mod remote;
pub mod render;
pub mod secrets;
pub mod secure_boot;
pub mod spec;
pub mod tool;
pub mod trial;
mod words;
