//! The keys that encrypt Secrets in etcd, numbered from 1.
//!
//! A rotation adds one and drops none. Every snapshot then stays readable, and an old key gives its
//! holder no hold on what the newer ones encrypt.

use anyhow::Result;

use super::ENCRYPTION_KEY;
use super::rotation::Journal;
use crate::secrets::{Name, Secrets};

pub fn name(number: u32) -> Result<Name> {
    match number {
        1 => ENCRYPTION_KEY.parse(),
        _ => format!("{ENCRYPTION_KEY}-{number}").parse(),
    }
}

pub(super) fn newest(secrets: &Secrets) -> Result<u32> {
    let mut number = 1;
    while secrets.get(&name(number + 1)?).is_some() {
        number += 1;
    }
    Ok(number)
}

/// The one that encrypts. The others only decrypt.
pub fn in_use(secrets: &Secrets) -> Result<u32> {
    Ok(Journal::of(secrets)?.encrypts_with.unwrap_or(1))
}

/// The one in use, and then the others, newest first.
pub fn all(secrets: &Secrets) -> Result<Vec<u32>> {
    let first = in_use(secrets)?;
    let others = (1..=newest(secrets)?).rev().filter(|it| *it != first);
    Ok([first].into_iter().chain(others).collect())
}
