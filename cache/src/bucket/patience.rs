//! How long a remote store is waited for, and when it is asked again.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

/// A transfer gets the caller's patience anew for each of these, so a trickle ends as silence does.
const STRIDE: usize = 1 << 20;
const CONNECTIONS: usize = 64;

/// The store as a whole cannot be used now, so other keys would fare no better.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(pub(super) String);

pub enum Failure {
    /// Nothing listens there.
    Down(String),
    /// Worth another attempt, after at least this long.
    Passing(String, Duration),
    Lasting(anyhow::Error),
}

impl Failure {
    pub fn silence(patience: Duration) -> Self {
        let cause = format!("the server is silent or too slow (waited {patience:?})");
        Self::Passing(cause, Duration::ZERO)
    }

    pub fn of_status(status: u16, cause: String, asked: Duration) -> Self {
        match status {
            408 | 429 | 500 | 502.. => Self::Passing(cause, asked),
            _ => Self::Lasting(anyhow!(cause)),
        }
    }

    pub fn too_large(limit: u64) -> Self {
        Self::Lasting(anyhow!("it is larger than {limit} bytes"))
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Lasting(error)
    }
}

/// Repeats `attempt` while its failures may pass: once at least, and then until patience runs out.
pub fn persist<T>(
    patience: Duration,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T> {
    let (start, mut failures) = (Instant::now(), 0);
    loop {
        let (cause, asked, most) = match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Lasting(error)) => return Err(error),
            Err(Failure::Down(cause)) => (cause, Duration::ZERO, 3),
            Err(Failure::Passing(cause, asked)) => (cause, asked, 8),
        };
        failures += 1;
        // Jitter keeps throttled clients from coming back together.
        let backoff = (patience / 400 * (1 << failures)).mul_f64(0.5 + fastrand::f64() / 2.0);
        let pause = backoff.max(asked).min(patience);
        if failures >= most || (failures > 1 && start.elapsed() + pause > patience) {
            return Err(Unavailable(cause).into());
        }
        std::thread::sleep(pause);
    }
}

pub fn upload_time(patience: Duration, size: usize) -> Duration {
    patience.mul_f64(1.0 + size as f64 / STRIDE as f64)
}

/// A body as it arrives, held to a size and a pace.
pub struct Download {
    pub bytes: Vec<u8>,
    limit: u64,
    patience: Duration,
    deadline: Instant,
}

impl Download {
    pub fn new(patience: Duration, limit: u64) -> Self {
        Self {
            bytes: Vec::new(),
            limit,
            patience,
            deadline: Instant::now() + patience,
        }
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    pub fn add(&mut self, chunk: &[u8]) -> Result<(), Failure> {
        let (before, after) = (self.bytes.len(), self.bytes.len() + chunk.len());
        if after as u64 > self.limit {
            return Err(Failure::too_large(self.limit));
        }
        if after / STRIDE > before / STRIDE {
            self.deadline = Instant::now() + self.patience;
        } else if self.time_left().is_zero() {
            return Err(Failure::silence(self.patience));
        }
        self.bytes.extend_from_slice(chunk);
        Ok(())
    }
}

/// Asks about many keys at once. When the store proves unavailable, the rest fail unasked.
pub fn for_all<T: Send + Sync>(
    keys: &[String],
    ask: impl Fn(&str) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    let answers: Vec<_> = keys.iter().map(|_| OnceLock::new()).collect();
    let (next, outage) = (AtomicUsize::new(0), OnceLock::new());
    let work = || {
        while outage.get().is_none() {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(key) = keys.get(index) else { break };
            if let Err(error) = answers[index].get_or_init(|| ask(key))
                && error.is::<Unavailable>()
            {
                outage.get_or_init(|| format!("{error:#}"));
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..keys.len().min(CONNECTIONS) {
            scope.spawn(work);
        }
        work();
    });
    let unasked = || Err(Unavailable(outage.get().cloned().unwrap_or_default()).into());
    let answers = answers.into_iter().map(OnceLock::into_inner);
    answers
        .map(|answer| answer.unwrap_or_else(unasked))
        .collect()
}

/// A server's own words, fit for one line of a terminal.
pub fn excerpt(text: &str) -> String {
    let line = text.trim().lines().next().unwrap_or("");
    line.chars().filter(|c| !c.is_control()).take(300).collect()
}
