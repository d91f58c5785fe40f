//! kbuild as its users run it. Tests marked `ignore` need what `tests/run` sets up, and those in a
//! module named `full` run only with `tests/run --full`.

#![allow(clippy::unwrap_used)]

mod access;
mod agent;
mod api_server;
mod artifacts;
mod autoscaled;
mod background;
mod boot;
mod cache;
mod capi;
mod certs;
mod ci;
mod cloud;
mod cloud_nodes;
mod cluster;
mod config;
mod crash;
mod diff;
mod environment;
mod generated;
mod going_back;
mod groups;
mod images;
mod import;
mod init;
mod issuer;
mod kops;
mod kubeadm;
mod layout;
mod lock;
mod machine_controller;
mod machines;
mod manual;
mod metal;
mod node_services;
mod plan;
mod publish;
mod pull_agent;
mod pull_rollout;
mod puppet;
mod reapply;
mod repository;
mod seats;
mod secrets;
#[path = "../../cache/tests/servers/mod.rs"]
mod servers;
mod sources;
mod spec;
mod stock;
mod stored;
mod support;
mod terraform;
mod tiny;
mod tofu;
mod trial;
mod updates;
mod yaml;
