//! What a claim says, and what a run that finds one does about it.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
pub const USUAL_SECONDS: u64 = 30;
pub const SECONDS: std::ops::RangeInclusive<u64> = 2..=3600;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// Tells one run from every other.
    pub run: String,
    /// For people.
    pub holder: String,
    pub process: Option<Process>,
    /// The claim expires when it has not been written for this long.
    pub seconds: u64,
    /// Makes each renewal differ from the last.
    pub renewals: u64,
    pub has_ended: bool,
    /// An earlier holder was overtaken, and the pools' pointers are still as it knows them.
    pub owes_fence: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Equal for processes that can see each other's IDs.
    pub realm: String,
    pub id: i32,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Take,
    /// Only time can tell whether its holder is alive.
    Watch,
    Held,
    /// It is free, but what this run has seen of the cluster may be out of date.
    Overlapped,
}

impl Record {
    pub fn new(run: String, holder: String, process: Option<Process>, seconds: u64) -> Self {
        Self {
            version: VERSION,
            run,
            holder,
            process,
            seconds,
            renewals: 0,
            has_ended: false,
            owes_fence: false,
        }
    }

    /// A damaged claim is somebody's, and expires like any other.
    pub fn parse(text: &str, usual_seconds: u64) -> Result<Self> {
        let value: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
        let version = value["version"].as_u64().unwrap_or(0);
        ensure!(
            version <= VERSION.into(),
            "the cluster's claim has version {version}, and this kbuild knows only {VERSION}; upgrade kbuild"
        );
        let holder = "a run whose claim is damaged".into();
        let unknown = Self::new(String::new(), holder, None, usual_seconds);
        Ok(serde_json::from_value(value).unwrap_or(unknown))
    }

    pub fn life(&self) -> Duration {
        Duration::from_secs(self.seconds.clamp(*SECONDS.start(), *SECONDS.end()))
    }

    /// `is_new`: it was written after this run began to look at the cluster. It has been as it is for
    /// at least `age`. `is_dead`: its process is known to be gone.
    pub fn judge(&self, is_new: bool, age: Duration, is_dead: bool) -> Verdict {
        let is_over = self.has_ended || is_dead || age > self.life();
        match (is_over, is_new) {
            (true, false) => Verdict::Take,
            (true, true) => Verdict::Overlapped,
            (false, false) => Verdict::Watch,
            (false, true) => Verdict::Held,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_expires_and_a_newer_format_is_refused() {
        for text in ["", "{\"version\": 1}", "[", "7"] {
            let record = Record::parse(text, 5).unwrap();
            let after = |seconds| record.judge(false, Duration::from_secs(seconds), false);
            assert_eq!((after(4), after(6)), (Verdict::Watch, Verdict::Take));
        }
        let endless = Record::new("a".into(), "b".into(), None, u64::MAX);
        assert_eq!(endless.life().as_secs(), 3600);
        let error = Record::parse("{\"version\": 2}", 5).unwrap_err();
        assert!(error.to_string().contains("upgrade kbuild"));
    }
}
