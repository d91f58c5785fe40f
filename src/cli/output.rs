//! Results go to standard output, and everything else to standard error.
//!
//! A reader that has gone, as `head` does, is no failure and no reason to stop: the command does all
//! of its work, and ends with the status that it would have had.

#![allow(clippy::disallowed_methods)]

use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, bail};
use serde::Serialize;

static IS_CLOSED: AtomicBool = AtomicBool::new(false);
static LOSS: OnceLock<Loss> = OnceLock::new();

/// A result could not be written, as to a full disk.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot write to standard output: {0}")]
pub struct Loss(String);

pub fn bytes(bytes: &[u8]) -> Result<()> {
    let mut out = io::stdout().lock();
    judge(out.write_all(bytes).and_then(|()| out.flush()))
}

/// Takes the outcome of a write to standard output.
pub fn judge(written: io::Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => IS_CLOSED.store(true, Relaxed),
        Err(error) => bail!(LOSS.get_or_init(|| Loss(error.to_string())).clone()),
        Ok(()) => {}
    }
    Ok(())
}

/// For a command that has nothing left to do but print.
pub fn is_closed() -> bool {
    IS_CLOSED.load(Relaxed)
}

/// The first, even if the command went on or ended for another reason.
pub fn loss() -> Option<&'static Loss> {
    LOSS.get()
}

pub fn is_terminal() -> bool {
    io::stdout().is_terminal()
}

pub fn line(text: &str) -> Result<()> {
    bytes(format!("{text}\n").as_bytes())
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(&serde_json::to_string_pretty(value)?)
}

/// Prints rows with their columns lined up.
pub fn table<const N: usize>(rows: &[[String; N]]) -> Result<()> {
    let widths: [usize; N] = std::array::from_fn(|column| {
        let cells = rows.iter().map(|row| row[column].chars().count());
        cells.max().unwrap_or(0)
    });
    let mut text = String::new();
    for row in rows {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "));
        text.extend([cells.collect::<String>().trim_end(), "\n"]);
    }
    bytes(text.as_bytes())
}

/// Prints a line on standard error. If that fails there is nowhere left to say so.
pub fn note(text: &str) {
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

pub fn error(message: &str) {
    note(&labelled("error", 31, message));
}

pub fn warning(message: &str) {
    note(&labelled("warning", 33, message));
}

pub fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Fails unless the answer is yes.
pub fn ask(question: &str) -> Result<()> {
    note(&format!("{question} [y/N]"));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => bail!("cancelled; nothing was changed"),
    }
}

/// Whether to colour what goes to `stream`.
pub fn wants_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && kbuild_agent::help::allows_colour()
}

fn labelled(label: &str, colour: u8, message: &str) -> String {
    if wants_colour(&io::stderr()) {
        format!("\x1b[1;{colour}m{label}\x1b[0m: {message}")
    } else {
        format!("{label}: {message}")
    }
}
