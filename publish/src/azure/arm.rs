//! Azure Resource Manager: resources by their IDs, and the operations that change them.

use anyhow::{Context, Result, anyhow, bail};
use kbuild_cache::bucket::azure::sign_in;
use kbuild_cache::bucket::credentials::reason;
use kbuild_cache::bucket::patience::excerpt;
use kbuild_cache::bucket::token::Token;
use reqwest::Method;
use serde_json::Value;
use url::Url;

use crate::Session;
use crate::client::Reply;
use crate::client::rest::{Dialect, Rest, advised, link_within};
use crate::client::site::{Site, Trust};
use crate::client::values::{items, text, with_query};

pub const PUBLIC: &str = "https://management.azure.com";

pub struct Entra {
    endpoint: String,
}

impl Dialect for Entra {
    const MANUAL: &str = "docs/providers/azure.md";

    fn sign_in(&self, site: &Site) -> Result<Token> {
        sign_in(&site.session.options, &self.endpoint, &self.endpoint)?.context(
            "no Azure credentials were found; run `az login`, or set AZURE_TENANT_ID and \
             AZURE_CLIENT_ID with AZURE_CLIENT_SECRET or AZURE_FEDERATED_TOKEN_FILE",
        )
    }

    fn reason(reply: &Reply) -> String {
        match reply.json() {
            Ok(body) => describe(&body["error"]),
            Err(_) => reason(&reply.text),
        }
    }

    /// A deleted version keeps its definition from being deleted for some seconds more.
    fn is_passing(reply: &Reply) -> bool {
        let body = reply.json().unwrap_or_default();
        let code = text(&body["error"]["code"]);
        matches!(code, "AnotherOperationInProgress" | "CannotDeleteResource")
    }
}

fn describe(error: &Value) -> String {
    let said = [
        &error["code"],
        &error["message"],
        &error["details"][0]["message"],
    ];
    let said = said.into_iter().filter_map(Value::as_str);
    said.map(|it| format!(": {}", excerpt(it))).collect()
}

pub fn state(resource: &Value) -> &str {
    text(&resource["properties"]["provisioningState"])
}

pub struct Arm {
    pub rest: Rest<Entra>,
}

impl Arm {
    pub fn new(endpoint: String, session: Session) -> Result<Self> {
        let site = Site::new(session, endpoint.parse()?, Trust::Authorities(None))?;
        Ok(Self {
            rest: Rest::new(site, Entra { endpoint }),
        })
    }

    fn url(&self, id: &str) -> Result<Url> {
        let is = |kind: &str| (id.to_lowercase()).contains(&format!("/microsoft.compute/{kind}"));
        // From 2025 on, a gallery's definitions default to a security type that takes no disk.
        let version = match (is("disks"), is("galleries")) {
            (true, _) => "2023-04-02",
            (_, true) => "2023-07-03",
            _ => "2024-03-01",
        };
        let url = link_within(&self.rest.site.url, id)?;
        Ok(with_query(&url, &[("api-version", version)]))
    }

    pub fn get(&self, id: &str) -> Result<Option<Value>> {
        self.rest.get_if_present(&self.url(id)?)
    }

    pub fn list(&self, collection: &str) -> Result<Vec<Value>> {
        let mut all = Vec::new();
        self.rest.each_page(&self.url(collection)?, |page| {
            all.extend_from_slice(items(&page["value"]));
            let next = page["nextLink"].as_str().filter(|it| !it.is_empty());
            next.map(|it| link_within(&self.rest.site.url, it))
                .transpose()
        })?;
        Ok(all)
    }

    /// The resource, once Azure is no longer working on it.
    pub fn settled(&self, id: &str) -> Result<Option<Value>> {
        self.rest.site.session.wait(id, || {
            let found = self.get(id)?;
            let is_final = |it: &Value| matches!(state(it), "Succeeded" | "Failed" | "Canceled");
            Ok(found.as_ref().is_none_or(is_final).then_some(found))
        })
    }

    /// It is as good if another run made it, or a request whose reply was lost.
    pub fn create(&self, id: &str, body: &Value) -> Result<()> {
        let reply = match self.rest.call(Method::PUT, &self.url(id)?, Some(body), &[]) {
            Ok(reply) => reply,
            Err(error) => {
                return match self.settled(id) {
                    Ok(Some(found)) if state(&found) == "Succeeded" => Ok(()),
                    _ => Err(error),
                };
            }
        };
        self.finish(id, &reply)?;
        match self.settled(id)? {
            Some(made) if state(&made) == "Succeeded" => Ok(()),
            _ => bail!("Azure did not make {id}; run the command again"),
        }
    }

    pub fn delete(&self, id: &str) -> Result<()> {
        let reply = self
            .rest
            .call(Method::DELETE, &self.url(id)?, None, &[404])?;
        self.finish(id, &reply).map(drop)
    }

    /// Gives the action's result, or null.
    pub fn act(&self, id: &str, action: &str, body: Option<&Value>) -> Result<Value> {
        let url = self.url(&format!("{id}/{action}"))?;
        self.finish(id, &self.rest.call(Method::POST, &url, body, &[])?)
    }

    /// Waits for the operation that the reply tells of.
    fn finish(&self, id: &str, reply: &Reply) -> Result<Value> {
        let link = |name| {
            reply
                .header(name)
                .map(|it| link_within(&self.rest.site.url, it))
        };
        let session = &self.rest.site.session;
        if let Some(operation) = link("azure-asyncoperation").transpose()? {
            let output = session.wait(id, || {
                let operation = self.rest.get(&operation)?;
                match text(&operation["status"]) {
                    "Succeeded" => Ok(Some(operation["properties"]["output"].clone())),
                    "Failed" | "Canceled" => {
                        let cause = describe(&operation["error"]);
                        Err(anyhow!(advised(format!(
                            "Azure's work on {id} failed{cause}"
                        ))))
                    }
                    _ => Ok(None),
                }
            })?;
            if !output.is_null() {
                return Ok(output);
            }
        }
        match link("location")
            .filter(|_| reply.status == 202)
            .transpose()?
        {
            Some(result) => session.wait(id, || {
                let reply = self.rest.call(Method::GET, &result, None, &[])?;
                Ok((reply.status != 202).then(|| reply.json().unwrap_or_default()))
            }),
            None => Ok(reply.json().unwrap_or_default()),
        }
    }
}
