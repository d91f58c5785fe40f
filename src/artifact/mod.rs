//! From the cluster model to artifacts.

pub mod config;
