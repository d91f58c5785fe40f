//! Asking a server again and again.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::cli::{Exit, output};
use crate::cluster::Span;
use crate::converge::api::status_of;
use crate::machines::Obstacles;
use crate::words::printable;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const MOST_LINES: usize = 20;

/// Gives what `round` was still waiting for when time ran out. Only a denial ends it early.
pub fn watch(timeout: Span, mut round: impl FnMut() -> Result<Vec<String>>) -> Result<Vec<String>> {
    let (start, mut pause) = (Instant::now(), FIRST_PAUSE);
    let (mut known, mut told) = (Vec::new(), Vec::new());
    loop {
        let lines = match round() {
            Ok(lines) => {
                known.clone_from(&lines);
                lines
            }
            Err(error)
                if error.is::<Obstacles>() || matches!(status_of(&error), Some(401 | 403)) =>
            {
                return Err(error);
            }
            Err(error) => [&[format!("{error:#}")], known.as_slice()].concat(),
        };
        let left = timeout.duration().saturating_sub(start.elapsed());
        if lines.is_empty() || left.is_zero() {
            return Ok(lines);
        }
        if lines != told {
            output::note(&format!("Waiting for:{}", listed(&lines)));
        }
        thread::sleep(pause.min(left));
        (pause, told) = (LONGEST_PAUSE.min(pause * 2), lines);
    }
}

fn listed(lines: &[String]) -> String {
    let more = lines.len().saturating_sub(MOST_LINES);
    let more = (more > 0).then(|| format!("and {more} more"));
    let lines = lines.iter().take(MOST_LINES).chain(&more);
    String::from_iter(lines.map(|line| format!("\n  {}", printable(line))))
}

/// Fails, naming them, if any `lines` are left.
pub fn conclude(timeout: Span, lines: &[String]) -> Result<()> {
    if lines.is_empty() {
        return Ok(());
    }
    output::error(&format!(
        "after {timeout}, still waiting for:{}",
        listed(lines)
    ));
    Err(Exit::Failed.into())
}
