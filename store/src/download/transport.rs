//! Reads an address, and tells failures that may pass from those that will not.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::sync::OnceLock;
use std::time::Duration;

use reqwest::blocking::{Client, Response};
use reqwest::header::RETRY_AFTER;

use super::Address;
use crate::Error;

const ATTEMPTS: u32 = 5;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// Worth another attempt, after at least this long.
    #[error("{0}")]
    Passing(String, Duration),
    #[error("{0}")]
    Lasting(String),
    /// The fault is ours, so no other address would help.
    #[error(transparent)]
    Store(#[from] Error),
}

impl Failure {
    /// The file ended early. A connection may do better next time; a disk will not.
    pub fn cut(address: &Address, cause: String) -> Self {
        match address.local_path() {
            Some(_) => Self::Lasting(cause),
            None => Self::Passing(cause, Duration::ZERO),
        }
    }
}

pub struct Transport {
    /// Made on first use, as it starts a thread and loads the system's certificates.
    client: OnceLock<Result<Client, String>>,
    /// How long a server may stay silent.
    pub stall: Duration,
    /// The pause after the first failure; each later one is twice as long.
    pub pause: Duration,
}

impl Default for Transport {
    fn default() -> Self {
        Self {
            client: OnceLock::new(),
            stall: Duration::from_secs(30),
            pause: Duration::from_millis(250),
        }
    }
}

impl Transport {
    /// Repeats `attempt` while its failures may pass.
    pub fn persist<T>(
        &self,
        mut attempt: impl FnMut() -> Result<T, Failure>,
        tell: impl Fn(&str),
    ) -> Result<T, Failure> {
        for failures in 0..ATTEMPTS - 1 {
            match attempt() {
                Err(Failure::Passing(cause, asked)) => {
                    tell(&cause);
                    let backoff = self.pause * (1 << failures);
                    std::thread::sleep(asked.max(backoff).min(LONGEST_PAUSE));
                }
                settled => return settled,
            }
        }
        attempt()
    }

    /// Passes the file's bytes to `sink`, and stops if there are more than `limit`.
    pub fn read(
        &self,
        address: &Address,
        limit: u64,
        sink: &mut dyn FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Failure> {
        let mut source: Box<dyn Read> = match address.local_path() {
            Some(path) => Box::new(File::open(path).map_err(|e| Failure::Lasting(e.to_string()))?),
            None => Box::new(self.get(address)?),
        };
        let mut buffer = vec![0; 128 << 10];
        let mut left = limit;
        loop {
            let count = match source.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Ok(count) => count,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(Failure::cut(address, root_cause(&error))),
            };
            left = left.checked_sub(count as u64).ok_or_else(|| {
                Failure::Lasting(format!("it is larger than the {limit} bytes expected"))
            })?;
            sink(&buffer[..count])?;
        }
    }

    fn get(&self, address: &Address) -> Result<Response, Failure> {
        let request = self.client()?.get(address.with_secrets());
        let response = request.send().map_err(|error| {
            let error = error.without_url();
            if error.is_redirect() || error.is_builder() {
                Failure::Lasting(root_cause(&error))
            } else {
                Failure::Passing(root_cause(&error), Duration::ZERO)
            }
        })?;
        let status = response.status();
        let cause = format!("the server answered {status}");
        match status.as_u16() {
            200 => Ok(response),
            408 | 429 | 500.. => {
                let asked = response.headers().get(RETRY_AFTER);
                let seconds = asked.and_then(|value| value.to_str().ok()?.parse().ok());
                let pause = Duration::from_secs(seconds.unwrap_or(0));
                Err(Failure::Passing(cause, pause))
            }
            _ => Err(Failure::Lasting(cause)),
        }
    }

    fn client(&self) -> Result<&Client, Failure> {
        let made = self.client.get_or_init(|| {
            // The blocking client applies its time-out to each read, not to the whole body.
            let builder = Client::builder()
                .user_agent(concat!("kbuild/", env!("CARGO_PKG_VERSION")))
                .timeout(self.stall);
            #[cfg(test)]
            let builder = builder.no_proxy();
            builder.build().map_err(|error| root_cause(&error))
        });
        made.as_ref()
            .map_err(|cause| Failure::Lasting(format!("cannot set up HTTP: {cause}")))
    }

    #[cfg(test)]
    pub fn has_client(&self) -> bool {
        self.client.get().is_some()
    }
}

/// The innermost error says what happened; the outer ones may hold a URL with a secret in it.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| (*error).source());
    chain.last().unwrap_or(error).to_string()
}
