//! Machines that a controller in Kubernetes runs.

pub mod client;
pub mod server;
