//! Pools whose machines are not listed: their keys, user data and policy, and a cluster of them.

mod policy;
mod trials;
mod user_data;

const SPEC: &str = include_str!("../../../examples/autoscaled/kbuild.toml");
