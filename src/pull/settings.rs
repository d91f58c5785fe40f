//! What a node is told of the store.

use kbuild_agent::pull::Settings;
use kbuild_cache::keys::PublicKey;

use crate::cluster::Pull;

pub fn settings(pull: &Pull, root_key: PublicKey) -> Settings {
    Settings {
        url: pull.url.to_string(),
        endpoint: pull.endpoint.as_ref().map(ToString::to_string),
        region: pull.region.as_ref().map(ToString::to_string),
        interval: pull.interval.duration().as_secs(),
        root_key,
        pool_key: None,
    }
}
