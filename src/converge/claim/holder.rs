//! Who this run is, and whether another one on this machine is still there.

use std::path::Path;

use anyhow::{Context, Result};
use kbuild_agent::Origin;
use rustix::io::Errno;
use rustix::process::{Pid, getpid, test_kill_process};
use time::OffsetDateTime;

use super::record::{Process, Record, SECONDS, USUAL_SECONDS};
use crate::secrets::random;

const VARIABLE: &str = "KBUILD_CLAIM_SECONDS";

pub fn this_run() -> Result<Record> {
    let seconds = match std::env::var(VARIABLE).ok().filter(|text| !text.is_empty()) {
        None => USUAL_SECONDS,
        Some(text) => (text
            .parse()
            .ok()
            .filter(|seconds| SECONDS.contains(seconds)))
        .with_context(|| {
            let (least, most) = SECONDS.into_inner();
            format!("{VARIABLE} must be a number from {least} to {most}")
        })?,
    };
    let (id, now) = (getpid().as_raw_nonzero().get(), OffsetDateTime::now_utc());
    let holder = format!(
        "{} (process {id}, since {} {:02}:{:02} UTC)",
        Origin::local_user(),
        now.date(),
        now.hour(),
        now.minute()
    );
    let process = realm().map(|realm| Process { realm, id });
    let run = format!("{:032x}", u128::from_le_bytes(random()?));
    Ok(Record::new(run, holder, process, seconds))
}

/// One boot of one machine, and one container on it.
fn realm() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = Path::new("/proc/self/ns/pid").read_link().ok()?;
    let machine = rustix::system::uname();
    let machine = machine.nodename().to_string_lossy();
    Some(format!("{machine} {} {}", boot.trim(), namespace.display()))
}

pub fn is_dead(record: &Record) -> bool {
    let here = (record.process.as_ref()).filter(|it| realm().is_some_and(|ours| ours == it.realm));
    let id = here.and_then(|process| Pid::from_raw(process.id.max(0)));
    id.is_some_and(|id| test_kill_process(id) == Err(Errno::SRCH))
}
