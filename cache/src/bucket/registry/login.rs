//! Sends requests to a registry, and answers its challenges.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result, anyhow};
use kbuild_store::download::root_cause;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::WWW_AUTHENTICATE;
use reqwest::{Method, StatusCode};
use url::Url;

use super::docker::{self, Account};
use super::{header, lock};
use crate::bucket::credentials::{client_builder, field, form, json, send, text};
use crate::bucket::patience::{Failure, Unavailable};
use crate::bucket::{Options, Remote};

pub struct Login {
    host: String,
    repository: String,
    base: Url,
    options: Options,
    client: OnceLock<Result<Client, Unavailable>>,
    account: OnceLock<Result<Option<Account>, Unavailable>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    proof: Option<Proof>,
    /// All that was ever asked for, so that reads and writes do not take turns at getting tokens.
    scopes: BTreeSet<String>,
    /// The last one, for a refusal that comes with none.
    challenge: String,
}

#[derive(Clone, PartialEq)]
enum Proof {
    Password(String, String),
    /// With whether it was asked for to write with.
    Token(String, bool),
}

impl Login {
    pub fn new(remote: &Remote, base: &Url, options: &Options) -> Self {
        Self {
            host: remote.host.clone(),
            repository: remote.prefix.clone(),
            base: base.clone(),
            options: options.clone(),
            client: OnceLock::new(),
            account: OnceLock::new(),
            state: Mutex::default(),
        }
    }

    pub fn send(
        &self,
        method: Method,
        url: &Url,
        finish: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, Failure> {
        // A registry may send uploads elsewhere, and credentials must not follow.
        let is_registry = |url: &Url| url.origin() == self.base.origin();
        // A token that another thread got meanwhile may lack this request's scope.
        let is_write = !matches!(method, Method::GET | Method::HEAD);
        for _ in 0..4 {
            let proof = lock(&self.state).proof.clone();
            let request = finish(self.client()?.request(method.clone(), url.clone()));
            let request = match proof.as_ref().filter(|_| is_registry(url)) {
                Some(Proof::Password(user, password)) => request.basic_auth(user, Some(password)),
                Some(Proof::Token(token, _)) => request.bearer_auth(token),
                None => request,
            };
            let reply = send(request, self.options.patience)?;
            let is_challenged = match reply.status() {
                StatusCode::UNAUTHORIZED => true,
                // Many registries forbid a write with a reader's token, and ask for no other.
                StatusCode::FORBIDDEN => is_write && matches!(proof, Some(Proof::Token(_, false))),
                _ => false,
            };
            if !is_challenged || !is_registry(reply.url()) {
                return Ok(reply);
            }
            if lock(&self.state).proof == proof {
                let renewed = self.answer(&self.challenge(&reply), is_write)?;
                if renewed == proof {
                    break;
                }
                lock(&self.state).proof = renewed;
            }
        }
        let (host, whom) = (&self.host, self.whom()?);
        Err(anyhow!("the registry refused {whom}; run `docker login {host}`").into())
    }

    fn whom(&self) -> Result<&'static str> {
        Ok(match self.account()? {
            Some(_) => "the credentials in Docker's config",
            None => "a request with no credentials",
        })
    }

    fn challenge(&self, reply: &Response) -> String {
        let mut state = lock(&self.state);
        if reply.status() == StatusCode::UNAUTHORIZED {
            state.challenge = header(reply, WWW_AUTHENTICATE).unwrap_or("").into();
        }
        state.challenge.clone()
    }

    fn answer(&self, challenge: &str, is_write: bool) -> Result<Option<Proof>, Failure> {
        let (scheme, rest) = challenge.split_once(' ').unwrap_or((challenge, ""));
        let account = self.account()?;
        if !scheme.eq_ignore_ascii_case("bearer") {
            return Ok(match account {
                Some(Account::Password(user, password)) => {
                    Some(Proof::Password(user.clone(), password.clone()))
                }
                _ => None,
            });
        }
        let parameters = parameters(rest);
        let realm = parameters.get("realm").and_then(|it| Url::parse(it).ok());
        let mut realm = realm
            .filter(|realm| realm.scheme() == "https" || self.base.scheme() == "http")
            .context("the registry names no token service that uses https")?;
        let service = parameters.get("service").map_or("", String::as_str);
        let [reading, writing] =
            ["pull", "pull,push"].map(|it| format!("repository:{}:{it}", self.repository));
        let scopes = {
            let asked = parameters.get("scope").unwrap_or(&reading).split(' ');
            let mut state = lock(&self.state);
            state.scopes.extend(asked.map(String::from));
            state.scopes.extend(is_write.then(|| writing.clone()));
            Vec::from_iter(state.scopes.clone())
        };
        let request = match account {
            Some(Account::RefreshToken(token)) => {
                let pairs = [
                    ("grant_type", "refresh_token"),
                    ("client_id", "kbuild"),
                    ("service", service),
                    ("scope", &scopes.join(" ")),
                    ("refresh_token", token),
                ];
                form(self.client()?.post(realm), &pairs)
            }
            _ => {
                (realm.query_pairs_mut().append_pair("service", service))
                    .extend_pairs(scopes.iter().map(|scope| ("scope", scope)));
                let request = self.client()?.get(realm);
                match account {
                    Some(Account::Password(user, password)) => {
                        request.basic_auth(user, Some(password))
                    }
                    _ => request,
                }
            }
        };
        let reply = match text(request, self.options.patience) {
            Err(Failure::Lasting(error)) => {
                let (host, whom) = (&self.host, self.whom()?);
                let cause = format!("no token for {whom}: {error}; run `docker login {host}`");
                return Err(Failure::Lasting(Unavailable(cause).into()));
            }
            reply => json(&reply?).context("the token service's reply is unusable")?,
        };
        let token = field(&reply, "token").or_else(|_| field(&reply, "access_token"));
        let token = token.context("the token service gave no token")?;
        Ok(Some(Proof::Token(token.into(), scopes.contains(&writing))))
    }

    fn client(&self) -> Result<&Client> {
        let made = self.client.get_or_init(|| {
            let builder = client_builder(self.options.patience);
            let client = builder.https_only(self.base.scheme() == "https").build();
            client
                .map_err(|error| Unavailable(format!("cannot set up HTTP: {}", root_cause(&error))))
        });
        Ok(made.as_ref().map_err(Clone::clone)?)
    }

    fn account(&self) -> Result<Option<&Account>> {
        let found = self.account.get_or_init(|| {
            docker::account(&self.options, &self.host).map_err(|it| Unavailable(format!("{it:#}")))
        });
        Ok(found.as_ref().map_err(Clone::clone)?.as_ref())
    }
}

/// `a="b,c", d=e`
fn parameters(mut text: &str) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    while let Some((name, rest)) = text.split_once('=') {
        let (value, rest) = match rest.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"').unwrap_or((quoted, "")),
            None => rest.split_once(',').unwrap_or((rest, "")),
        };
        found.insert(name.trim_matches([',', ' ']).to_lowercase(), value.into());
        text = rest;
    }
    found
}
