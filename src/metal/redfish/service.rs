//! Redfish's protocol (DSP0266): requests, links, ETags, tasks and errors.

use std::io::Read;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::blocking::Client;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, IF_MATCH};
use reqwest::{Method, Url, redirect};
use serde_json::Value;

use crate::secrets::Secret;
use crate::words::printable;

const CONNECTING: Duration = Duration::from_secs(15);
const ANSWERING: Duration = Duration::from_secs(60);
pub const WORKING: Duration = Duration::from_secs(300);
const MOST_BYTES: u64 = 4 << 20;
const MOST_ATTEMPTS: usize = 6;
const MESSAGES: &str = "@Message.ExtendedInfo";

pub struct Login {
    user: String,
    password: String,
}

impl Login {
    pub fn parse(secret: &Secret) -> Option<Self> {
        let text = std::str::from_utf8(secret.expose()).ok()?;
        let text = (text.trim_start_matches('\u{feff}')).trim_end_matches(['\r', '\n']);
        let (user, password) = text.split_once(':')?;
        (!user.is_empty() && !text.contains('\n')).then(|| Self {
            user: user.into(),
            password: password.into(),
        })
    }
}

pub struct Service {
    http: Client,
    pub address: Url,
    login: Option<Login>,
}

pub struct Reply {
    /// After any redirect.
    pub url: Url,
    status: u16,
    headers: HeaderMap,
    pub body: Value,
}

impl Reply {
    fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    fn pause(&self) -> Duration {
        let asked = self.header("retry-after").and_then(|it| it.parse().ok());
        Duration::from_secs(asked.unwrap_or(2).min(30)).max(Duration::from_millis(100))
    }

    fn task_state(&self) -> Option<&str> {
        self.body["TaskState"].as_str()
    }

    fn has_failed_task(&self) -> bool {
        matches!(
            self.task_state(),
            Some("Exception" | "Killed" | "Cancelled")
        ) || (self.task_state() == Some("Completed") && self.body["TaskStatus"] == "Critical")
    }

    fn is_under_way(&self) -> bool {
        let is_open = (self.task_state()).map_or(self.status == 202, |it| it != "Completed");
        is_open && !self.has_failed_task()
    }
}

impl Service {
    pub fn new(address: &str, login: Option<Login>, certificates: Option<&[u8]>) -> Result<Self> {
        let address = Url::parse(address)?;
        let mut builder = Client::builder()
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECTING)
            .timeout(ANSWERING)
            // Some BMCs close a kept connection unannounced, and some read headers in one case only.
            .pool_max_idle_per_host(0)
            .http1_title_case_headers();
        if let Some(pem) = certificates {
            builder = builder.tls_backend_preconfigured(super::tls::config(pem)?);
        }
        if address.scheme() == "http" {
            builder = builder.no_proxy();
        }
        Ok(Self {
            http: builder.build()?,
            address,
            login,
        })
    }

    /// Every request carries the login, so none may go anywhere else.
    pub fn follow(&self, from: &Url, link: &str) -> Result<Url> {
        let url = from.join(link).ok();
        let url = url.filter(|it| it.origin() == self.address.origin());
        url.with_context(|| {
            format!(
                "it leads on to {}, and kbuild takes the login to no other address than `bmc`",
                self.quote(link)
            )
        })
    }

    /// The resource that `link`, a part of `from`, refers to.
    pub fn linked(&self, from: &Reply, link: &Value) -> Result<Option<Reply>> {
        let link = link["@odata.id"].as_str().or(link.as_str());
        (link.map(|link| self.get(&self.follow(&from.url, link)?))).transpose()
    }

    pub fn get(&self, url: &Url) -> Result<Reply> {
        let reply = self.accept(self.send(Method::GET, url, None, None)?)?;
        ensure!(
            reply.body.is_object(),
            "its answer for {} is not Redfish; check `bmc`",
            url.path()
        );
        Ok(reply)
    }

    pub fn post(&self, url: &Url, body: &Value) -> Result<()> {
        (self.finish(self.send(Method::POST, url, Some(body), None)?)).map(drop)
    }

    /// Sets `properties` in the resource's object `part`.
    pub fn patch(&self, resource: &Reply, part: &str, properties: &Value) -> Result<()> {
        let (url, body) = (&resource.url, serde_json::json!({ part: properties }));
        let send = |etag: Option<&str>| self.send(Method::PATCH, url, Some(&body), etag);
        let mut reply = send(etag_of(resource))?;
        if reply.status == 412 {
            // It may have changed meanwhile. Or this BMC refuses its own weak ETags, or all.
            let now = self.get(url)?;
            let strong = etag_of(&now).and_then(|it| it.strip_prefix("W/"));
            let etags = etag_of(&now).into_iter().chain(strong).map(Some);
            for etag in etags.chain([None]) {
                reply = send(etag)?;
                if reply.status != 412 {
                    break;
                }
            }
        }
        // A service that takes only some of them answers with success, and annotates the others.
        let reply = self.finish(reply)?;
        for name in properties.as_object().into_iter().flat_map(|it| it.keys()) {
            let notes = &reply.body[part][format!("{name}{MESSAGES}")];
            let is_fine = |it: &Value| it["MessageSeverity"] == "OK" || it["Severity"] == "OK";
            let is_taken = items(notes).all(is_fine);
            ensure!(is_taken, "it did not take {name}: {}", self.words([notes]));
        }
        Ok(())
    }

    fn send(
        &self,
        method: Method,
        url: &Url,
        body: Option<&Value>,
        etag: Option<&str>,
    ) -> Result<Reply> {
        let mut reply = self.send_once(&method, url, body, etag)?;
        for _ in 1..MOST_ATTEMPTS {
            let next = match (reply.status, reply.header("location")) {
                (301 | 302 | 307 | 308, Some(link)) => self.follow(&reply.url, link)?,
                (429 | 503, _) => {
                    sleep(reply.pause());
                    reply.url.clone()
                }
                _ => break,
            };
            reply = self.send_once(&method, &next, body, etag)?;
        }
        Ok(reply)
    }

    fn send_once(
        &self,
        method: &Method,
        url: &Url,
        body: Option<&Value>,
        etag: Option<&str>,
    ) -> Result<Reply> {
        let mut request = (self.http.request(method.clone(), url.clone()))
            .header(ACCEPT, "application/json")
            .header("OData-Version", "4.0");
        if let Some(Login { user, password }) = &self.login {
            request = request.basic_auth(user, Some(password));
        }
        if let Some(etag) = etag {
            request = request.header(IF_MATCH, etag);
        }
        if let Some(body) = body {
            request = (request.header(CONTENT_TYPE, "application/json")).body(body.to_string());
        }
        let response = request.send().map_err(unreached)?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let mut bytes = Vec::new();
        (response.take(MOST_BYTES + 1).read_to_end(&mut bytes)).context("its answer broke off")?;
        ensure!(bytes.len() as u64 <= MOST_BYTES, "its answer is over 4 MiB");
        Ok(Reply {
            url: url.clone(),
            status,
            headers,
            body: serde_json::from_slice(&bytes).unwrap_or_default(),
        })
    }

    fn accept(&self, reply: Reply) -> Result<Reply> {
        let (status, error) = (reply.status, &reply.body["error"]);
        match status {
            200..300 => Ok(reply),
            401 if self.login.is_none() => {
                bail!("it wants a login; name a secret with USER:PASSWORD in `bmc_credentials`")
            }
            401 => bail!("it refuses the login in `bmc_credentials`"),
            _ => bail!(
                "it answered status {status} for {}: {}",
                reply.url.path(),
                self.words([&error["message"], &error[MESSAGES]])
            ),
        }
    }

    /// Waits for the task that a request has started, if any.
    fn finish(&self, reply: Reply) -> Result<Reply> {
        let (mut reply, start) = (self.accept(reply)?, Instant::now());
        let task = reply.task_state().and(reply.body["@odata.id"].as_str());
        let monitor = reply.header("location").or(task);
        let monitor = monitor.filter(|_| reply.is_under_way());
        if let Some(url) = (monitor.map(|it| self.follow(&reply.url, it))).transpose()? {
            while reply.is_under_way() {
                ensure!(
                    start.elapsed() < WORKING,
                    "its task has not ended in {} seconds",
                    WORKING.as_secs()
                );
                sleep(reply.pause());
                reply = self.accept(self.send(Method::GET, &url, None, None)?)?;
            }
        }
        ensure!(
            !reply.has_failed_task(),
            "its task failed: {}",
            self.words([&reply.body["Messages"]])
        );
        Ok(reply)
    }

    /// Each of `parts` is a text, or a list of messages.
    fn words<const N: usize>(&self, parts: [&Value; N]) -> String {
        let mut texts = Vec::new();
        for part in parts {
            texts.extend(part.as_str());
            for message in items(part) {
                texts.extend(
                    message["Message"]
                        .as_str()
                        .or(message["MessageId"].as_str()),
                );
                texts.extend(message["Resolution"].as_str().filter(|it| *it != "None"));
            }
        }
        texts.dedup();
        match texts.is_empty() {
            true => "it gave no reason".into(),
            false => self.quote(&texts.join(" ")),
        }
    }

    /// The BMC's own text, made fit for a message.
    pub fn quote(&self, text: &str) -> String {
        let text = match self.login.as_ref().filter(|it| !it.password.is_empty()) {
            Some(login) => text.replace(&login.password, "(password)"),
            None => text.to_owned(),
        };
        printable(&String::from_iter(text.chars().take(1000)))
    }
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn etag_of(resource: &Reply) -> Option<&str> {
    let etag = resource.header("etag");
    (etag.or(resource.body["@odata.etag"].as_str())).filter(|it| !it.is_empty())
}

fn unreached(error: reqwest::Error) -> anyhow::Error {
    let cause = anyhow!(error.without_url()).root_cause().to_string();
    match cause.contains("certificate") {
        true => anyhow!("{cause}; put its certificate, or its authority's, in `bmc_certificates`"),
        false => anyhow!("cannot reach it: {cause}"),
    }
}
