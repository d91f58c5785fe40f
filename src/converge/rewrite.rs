//! Having the API server write every Secret again, with the key that is now in use.

use anyhow::{Context, Result};
use kbuild_store::{Unit, map_in_order};
use serde_json::{Value, json};

use super::Fleet;
use super::api::{Api, escape, persist};
use super::steps::ASKING;

/// A Secret may hold 1 MiB, and a page must fit in one answer of an agent.
const PAGE: usize = 10;

impl Fleet<'_> {
    pub fn rewrite_secrets(&self) -> Result<()> {
        let api = Api(&self.gateway);
        let names_of = |secret: Value| {
            ["namespace", "name"].map(|key| {
                secret["metadata"][key]
                    .as_str()
                    .unwrap_or_default()
                    .to_owned()
            })
        };
        let all = persist(ASKING, || {
            api.list_as("/api/v1/secrets", "", PAGE, names_of)
        })?;
        let task = (self.progress).task("Rewriting Secrets", all.len() as u64, Unit::Items);
        map_in_order(&all, |[namespace, name]| {
            persist(ASKING, || rewrite(api, namespace, name))
                .map(|()| task.advance(1))
                .with_context(|| format!("cannot rewrite Secret {namespace}/{name}"))
        })
        .map(drop)
    }
}

/// The server stores even an unchanged object anew if another key encrypted it.
fn rewrite(api: Api, namespace: &str, name: &str) -> Result<()> {
    let (namespace, name) = (escape(namespace), escape(name));
    let path = format!("/api/v1/namespaces/{namespace}/secrets/{name}");
    let reply = api.write("PATCH", &path, "merge-patch+json", &json!({}))?;
    match reply.status {
        404 => Ok(()),
        _ => reply.accept().map(drop),
    }
}
