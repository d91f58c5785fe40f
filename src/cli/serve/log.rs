//! One line for each event, on standard output.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::cli::output;
use crate::netboot::{Event, Kind};
use crate::words::printable;

/// Firmware repeats itself, and so would the log.
const QUIET: Duration = Duration::from_secs(120);
/// Of lines about unlisted machines in that time, since anybody can make up a MAC.
const MOST_UNLISTED: usize = 100;

pub struct Log {
    is_json: bool,
    recent: Mutex<BTreeMap<Event, Instant>>,
}

#[derive(Serialize)]
struct Line<'a> {
    time: &'a str,
    #[serde(flatten)]
    event: &'a Event,
}

impl Log {
    pub fn new(is_json: bool) -> Self {
        Self {
            is_json,
            recent: Mutex::default(),
        }
    }

    pub fn tell(&self, event: &Event) {
        if self.is_repeat(event) {
            return;
        }
        let now = OffsetDateTime::now_utc();
        let time = now
            .replace_nanosecond(0)
            .unwrap_or(now)
            .format(&Rfc3339)
            .unwrap_or_default();
        let line = match self.is_json {
            true => serde_json::to_string(&Line { time: &time, event }).unwrap_or_default(),
            false => {
                let label = match event.event {
                    Kind::Warning => "warning: ",
                    _ => "",
                };
                let host = event
                    .host
                    .as_ref()
                    .map_or("".into(), |it| format!("{it}: "));
                let text = Vec::from_iter(event.text.lines().map(printable)).join("\n    ");
                format!("{time} {label}{host}{text}")
            }
        };
        // A full disk under the log must not end an installation.
        let _ = output::line(&line);
    }

    fn is_repeat(&self, event: &Event) -> bool {
        use Kind::{Denied, Offered, Unanswered, Unlisted, Waiting, Warning};
        if !matches!(
            event.event,
            Denied | Offered | Unanswered | Unlisted | Waiting | Warning
        ) {
            return false;
        }
        let mut recent = self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        recent.retain(|_, told| told.elapsed() < QUIET);
        let unlisted = recent.keys().filter(|it| it.event == Unlisted);
        let is_quiet = recent.contains_key(event)
            || event.event == Unlisted && unlisted.count() >= MOST_UNLISTED;
        if !is_quiet {
            recent.insert(event.clone(), Instant::now());
        }
        is_quiet
    }
}
