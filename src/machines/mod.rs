//! Machines that a controller in Kubernetes runs.
//!
//! [`survey`] reads an [`inventory`] from a [`server`]. From that alone, [`changes`] and [`unused`]
//! decide what `apply` does, [`readiness`] what `wait` waits for, [`teardown`] what `destroy`
//! deletes next, and [`single`] what may be done to one machine. [`writer`] sends the requests,
//! and where an apply cannot remove a field, those of [`takeover`].

pub mod changes;
pub mod client;
pub mod controllers;
pub mod fields;
pub mod inventory;
pub mod live;
pub mod readiness;
pub mod resource;
pub mod revision;
pub mod server;
pub mod single;
pub mod stand_in;
pub mod survey;
pub mod takeover;
pub mod teardown;
pub mod unused;
pub mod writer;

use anyhow::{Result, bail};

/// All that stands in the way, found before anything was changed.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n  "))]
pub struct Obstacles(Vec<String>);

impl Obstacles {
    /// Fails if there is any.
    pub fn check(mut lines: Vec<String>) -> Result<()> {
        let mut seen = std::collections::BTreeSet::new();
        lines.retain(|line| seen.insert(line.clone()));
        if lines.len() > 1 {
            lines.insert(0, format!("{} things stand in the way:", lines.len()));
        }
        if !lines.is_empty() {
            bail!(Self(Vec::from_iter(
                lines.iter().map(|it| crate::words::printable(it))
            )));
        }
        Ok(())
    }
}
