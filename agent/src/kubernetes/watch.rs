//! Following a collection: one list, then watches that each go on where the last ended. It lists
//! again only when the server has forgotten that place.

use std::io::{BufRead, BufReader, Read};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::api::{Api, MAX_REPLY_BYTES, Metadata, Reply, escape};
use super::retry::{Retry, jitter};

const WATCH_LIFE: Duration = Duration::from_secs(600);

pub enum Event<T> {
    /// Everything there is, in place of all that was known.
    Listed(Vec<T>),
    Changed(T),
    Deleted(T),
}

pub fn follow<T: DeserializeOwned>(
    api: &Api,
    path: &str,
    mut retry: Retry,
    mut handle: impl FnMut(Event<T>),
) -> ! {
    let mut place = None;
    loop {
        let step = match place.clone() {
            None => list(api, path).map(|(items, version)| {
                handle(Event::Listed(items));
                place = Some(version);
            }),
            Some(version) => watch(api, path, &version, &mut place, |event| {
                event.into_iter().for_each(&mut handle);
                retry.succeeded();
            }),
        };
        if let Err(error) = step {
            std::thread::sleep(retry.failed(&error));
        }
    }
}

pub fn list<T: DeserializeOwned>(api: &Api, path: &str) -> Result<(Vec<T>, String)> {
    #[derive(Deserialize)]
    struct Page<T> {
        metadata: PageMetadata,
        items: Vec<T>,
    }
    #[derive(Deserialize)]
    struct PageMetadata {
        #[serde(rename = "resourceVersion")]
        version: String,
        #[serde(default, rename = "continue")]
        next: String,
    }
    let (mut items, mut next) = (Vec::new(), String::new());
    loop {
        let page: Page<T> = api
            .fetch(&format!("{path}?limit=500&continue={next}"))?
            .json()?;
        items.extend(page.items);
        if page.metadata.next.is_empty() {
            return Ok((items, page.metadata.version));
        }
        next = escape(&page.metadata.next);
    }
}

/// Keeps `place` up to date, and tells `heard` of each line, event or not.
fn watch<T: DeserializeOwned>(
    api: &Api,
    path: &str,
    version: &str,
    place: &mut Option<String>,
    mut heard: impl FnMut(Option<Event<T>>),
) -> Result<()> {
    #[derive(Deserialize)]
    struct Line {
        r#type: String,
        object: Value,
    }
    let (life, started) = (jitter(WATCH_LIFE), Instant::now());
    let (version, seconds) = (escape(version), life.as_secs());
    let query = format!(
        "watch=1&allowWatchBookmarks=true&resourceVersion={version}&timeoutSeconds={seconds}"
    );
    let response = api.stream(&format!("{path}?{query}"), life)?;
    if !response.status().is_success() {
        // 504 is for a place that the server has not reached.
        if matches!(response.status().as_u16(), 410 | 504) {
            *place = None;
        }
        return Reply::read(response)?.accepted().map(drop);
    }
    let mut lines = BufReader::new(response);
    loop {
        let mut line = String::new();
        if (&mut lines).take(MAX_REPLY_BYTES).read_line(&mut line)? == 0 {
            // Without a pause, all nodes would fall on the next server together.
            ensure!(
                started.elapsed() > life / 2,
                "the server ended the watch early"
            );
            return Ok(());
        }
        let Line { r#type, object } = serde_json::from_str(&line)?;
        let event = match r#type.as_str() {
            "ADDED" | "MODIFIED" => Some(Event::Changed(T::deserialize(&object)?)),
            "DELETED" => Some(Event::Deleted(T::deserialize(&object)?)),
            "BOOKMARK" => None,
            _ => {
                // The place is too old, or too new after etcd was restored.
                *place = None;
                bail!("listing again: {}", object["message"]);
            }
        };
        *place = Some(Metadata::deserialize(&object["metadata"])?.resource_version);
        heard(event);
    }
}
