//! Trying again without crowding the API server or the journal.

use std::time::Duration;

use super::Log;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// About five minutes' worth, for a cluster to come up in.
const EAGER_FAILURES: u32 = 400;
const EAGER_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);

pub struct Retry<'a> {
    what: &'a str,
    log: Log<'a>,
    failures: u32,
    /// Work that has never succeeded is waiting for a start. Otherwise there is an outage, which
    /// every node sees at once.
    has_worked: bool,
    last_cause: Option<String>,
}

impl<'a> Retry<'a> {
    pub fn new(what: &'a str, log: Log<'a>) -> Self {
        Self {
            what,
            log,
            failures: 0,
            has_worked: false,
            last_cause: None,
        }
    }

    pub fn succeeded(&mut self) {
        if self.last_cause.take().is_some() {
            (self.log)(&format!("{}: working", self.what));
        }
        (self.failures, self.has_worked) = (0, true);
    }

    /// Logs a cause unless it is the last one again, and gives the time to wait.
    pub fn failed(&mut self, error: &anyhow::Error) -> Duration {
        let cause = format!("{}: {error:#}", self.what);
        if self.last_cause.as_ref() != Some(&cause) {
            (self.log)(&cause);
            self.last_cause = Some(cause);
        }
        let is_eager = !self.has_worked && self.failures < EAGER_FAILURES;
        let longest = if is_eager { EAGER_PAUSE } else { LONGEST_PAUSE };
        let pause = FIRST_PAUSE.mul_f64(1.5f64.powf(self.failures.min(20).into()));
        self.failures = self.failures.saturating_add(1);
        jitter(pause.min(longest))
    }
}

/// Between half of `time` and all of it.
pub fn jitter(time: Duration) -> Duration {
    time.mul_f64(0.5 + fastrand::f64() / 2.0)
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn is_eager_for_a_start_and_patient_in_an_outage() {
        let lines = Mutex::new(Vec::new());
        let log = |line: &str| lines.lock().unwrap().push(line.to_owned());
        let (mut retry, down) = (Retry::new("work", &log), anyhow::anyhow!("down"));
        assert!((0..EAGER_FAILURES).all(|_| retry.failed(&down) <= EAGER_PAUSE));
        assert!(retry.failed(&down) > EAGER_PAUSE);

        retry.succeeded();
        let pauses: Vec<_> = (0..30).map(|_| retry.failed(&down)).collect();
        assert!(pauses[0] <= FIRST_PAUSE);
        assert!((LONGEST_PAUSE / 2..=LONGEST_PAUSE).contains(&pauses[29]));
        assert_eq!(
            *lines.lock().unwrap(),
            ["work: down", "work: working", "work: down"]
        );
    }
}
