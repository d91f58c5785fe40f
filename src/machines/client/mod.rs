//! Reaches an API server as kubectl does. No message holds a credential.

mod config;
mod plugin;
mod tls;

use std::env;
use std::io::Read;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kbuild_agent::kubernetes::Call;
use reqwest::blocking::{Client as Http, RequestBuilder};
use reqwest::header::{ACCEPT, CONTENT_TYPE, HOST};
use reqwest::{Identity, Proxy, Url};
use serde_json::{Value, json};
use time::OffsetDateTime;

use crate::converge::api::{Transport, escape};
use config::{Chosen, given};
use plugin::Issued;

const CONNECT_TIME: Duration = Duration::from_secs(10);
/// The server gives each of its webhooks up to 30 seconds.
const REQUEST_TIME: Duration = Duration::from_secs(70);
const REPLY_LIMIT: u64 = 128 << 20;

/// Which API server is meant.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct Choice {
    /// The kubeconfig of the cluster where the machines' controller runs [default: those in KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// That kubeconfig's context [default: the spec's, or the current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

impl Choice {
    /// The kubeconfigs that the flag or else the environment names.
    pub fn named_files(&self) -> Vec<PathBuf> {
        let listed = env::var_os("KUBECONFIG").unwrap_or_default();
        let listed = env::split_paths(&listed).filter(|path| !path.as_os_str().is_empty());
        (self.kubeconfig.clone()).map_or_else(|| listed.collect(), |file| vec![file])
    }
}

pub struct Client {
    chosen: Chosen,
    /// Without any login that was written into it.
    url: Url,
    authority: Option<Vec<u8>>,
    session: Mutex<Option<Session>>,
}

#[derive(Clone)]
struct Session {
    http: Http,
    /// From a plugin, as is its end.
    token: Option<String>,
    expires: Option<OffsetDateTime>,
}

impl Client {
    /// Reads the kubeconfigs, and contacts nothing yet.
    pub fn open(choice: &Choice) -> Result<Self> {
        let given_text = env::var("KUBECONFIG").is_ok_and(|it| it.contains('\n'));
        ensure!(!given_text, config::TEXT_FOR_NAME);
        let mut files = choice.named_files();
        if files.is_empty() {
            let home = env::home_dir().context("name a kubeconfig with --kubeconfig")?;
            files.push(home.join(".kube/config"));
        }
        Self::of(config::choose(&files, choice.context.as_deref())?)
    }

    /// For a kubeconfig that kbuild has just made.
    pub fn of_document(document: &Value) -> Result<Self> {
        Self::of(config::only(document)?)
    }

    fn of(chosen: Chosen) -> Result<Self> {
        let (found, cluster) = (&chosen.cluster, &chosen.cluster.value);
        let url = given(&cluster.server).and_then(|server| match server.contains("://") {
            true => Url::parse(server).ok(),
            false => Url::parse(&format!("https://{server}")).ok(),
        });
        let url = url.filter(|url| ["https", "http"].contains(&url.scheme()));
        let mut url = url.with_context(|| {
            let (file, name) = (found.file.display(), &chosen.name);
            format!("{file}: context {name} needs a `server` such as https://HOST:6443")
        })?;
        let _ = (url.set_username(""), url.set_password(None));
        url.set_query(None);
        ensure!(
            chosen.user.value.auth_provider.is_none(),
            "{}: `auth-provider` is not supported; use the provider's `exec` plugin",
            chosen.user.file.display()
        );
        let authority = found.bytes(
            "certificate-authority",
            &cluster.certificate_authority_data,
            &cluster.certificate_authority,
        )?;
        Ok(Self {
            chosen,
            url,
            authority,
            session: Mutex::default(),
        })
    }

    pub fn address(&self) -> &str {
        self.url.as_str().trim_end_matches('/')
    }

    /// The address, and where it was found.
    pub fn description(&self) -> String {
        let Chosen { name, file, .. } = &self.chosen;
        format!("{} (context {name} in {})", self.address(), file.display())
    }

    /// kubectl, too, sends credentials over TLS alone.
    fn is_secure(&self) -> bool {
        self.url.scheme() == "https"
    }

    /// The name that the server's certificate must carry, where that is not the one in its address.
    fn server_name(&self) -> Option<&str> {
        let name = given(&self.chosen.cluster.value.tls_server_name);
        name.filter(|name| self.is_secure() && Some(*name) != self.url.host_str())
    }

    fn session(&self, is_refused: bool) -> Result<Session> {
        let mut kept = self.session.lock().unwrap_or_else(PoisonError::into_inner);
        let now = OffsetDateTime::now_utc();
        let is_good = |it: &&Session| !is_refused && it.expires.is_none_or(|end| now < end);
        match kept.as_ref().filter(is_good) {
            Some(session) => Ok(session.clone()),
            None => Ok(kept.insert(self.log_in()?).clone()),
        }
    }

    fn log_in(&self) -> Result<Session> {
        let (found, user) = (&self.chosen.user, &self.chosen.user.value);
        let certificate = found.bytes(
            "client-certificate",
            &user.client_certificate_data,
            &user.client_certificate,
        )?;
        let key = found.bytes("client-key", &user.client_key_data, &user.client_key)?;
        let identity = certificate.map(|it| [it, key.unwrap_or_default()].join(&b'\n'));
        let is_known = identity.is_some() || self.own_token()?.is_some();
        let plugin = user.exec.as_ref().filter(|_| self.is_secure() && !is_known);
        let issued = match plugin {
            Some(plugin) if plugin.command.contains('/') => {
                plugin.run(found.path(&plugin.command), self.cluster_info())?
            }
            Some(plugin) => plugin.run(plugin.command.clone().into(), self.cluster_info())?,
            None => Issued {
                token: None,
                identity,
                expires: None,
            },
        };
        Ok(Session {
            http: self.http(issued.identity.as_deref())?,
            token: issued.token,
            expires: issued.expires,
        })
    }

    fn cluster_info(&self) -> Value {
        let cluster = &self.chosen.cluster.value;
        let mut extensions = cluster.extensions.iter().flatten();
        let own = extensions.find(|it| it["name"] == "client.authentication.k8s.io/exec");
        json!({
            "server": self.address(),
            "tls-server-name": cluster.tls_server_name,
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
            "certificate-authority-data": self.authority.as_ref().map(|it| BASE64_STANDARD.encode(it)),
            "proxy-url": cluster.proxy_url,
            "config": own.map(|it| &it["extension"]),
        })
    }

    /// A file is read each time, since such tokens are rotated.
    fn own_token(&self) -> Result<Option<String>> {
        let (found, user) = (&self.chosen.user, &self.chosen.user.value);
        let read = found.bytes("tokenFile", &None, &user.token_file)?;
        let read = read.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let token = given(&read).or(given(&user.token));
        Ok(token.map(|it| it.trim_start_matches('\u{feff}').trim().to_owned()))
    }

    fn http(&self, identity: Option<&[u8]>) -> Result<Http> {
        let (cluster, file) = (
            &self.chosen.cluster.value,
            self.chosen.cluster.file.display(),
        );
        let mut builder = Http::builder()
            .user_agent(concat!("kbuild/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIME)
            .timeout(REQUEST_TIME);
        let is_unchecked = cluster.insecure_skip_tls_verify == Some(true);
        let whose = || format!("context {} in {file}", self.chosen.name);
        if let Some(pem) = &self.authority {
            builder =
                builder.tls_backend_preconfigured(tls::config(pem, identity).with_context(whose)?);
        } else {
            builder = builder.tls_danger_accept_invalid_certs(is_unchecked);
            if let Some(pem) = identity {
                let identity = Identity::from_pem(pem).ok().context(tls::NO_IDENTITY);
                builder = builder.identity(identity.with_context(whose)?);
            }
        }
        let host = self.url.host_str().unwrap_or_default();
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        let is_local = host == "localhost" || address.is_ok_and(|it| it.is_loopback());
        builder = match (given(&cluster.proxy_url), self.server_name()) {
            (Some(_), Some(_)) => {
                bail!("{file}: `proxy-url` cannot be used with `tls-server-name`; remove one")
            }
            (Some(url), None) => {
                let proxy = Proxy::all(url).ok().filter(|_| url.starts_with("http"));
                let wrong = || format!("{file}: `proxy-url` must be an http:// or https:// URL");
                builder.proxy(proxy.with_context(wrong)?)
            }
            (None, Some(name)) => {
                let addresses = self.url.socket_addrs(|| None);
                let addresses = addresses.with_context(|| format!("cannot look up {host}"))?;
                ensure!(
                    name.parse::<IpAddr>().is_err(),
                    "{file}: `tls-server-name` must be a name, not an address"
                );
                builder.no_proxy().resolve_to_addrs(name, &addresses)
            }
            (None, None) if is_local => builder.no_proxy(),
            (None, None) => builder,
        };
        builder.build().map_err(|error| self.unreached(error))
    }

    fn unreached(&self, error: reqwest::Error) -> anyhow::Error {
        let error = anyhow!(error.without_url());
        anyhow!("cannot reach {}: {}", self.address(), error.root_cause())
    }

    fn sign(&self, mut request: RequestBuilder, session: &Session) -> Result<RequestBuilder> {
        let user = &self.chosen.user.value;
        if self.is_secure() {
            if let Some(token) = self.own_token()?.or(session.token.clone()) {
                request = request.bearer_auth(token);
            } else if let Some(name) = given(&user.username) {
                request = request.basic_auth(name, given(&user.password));
            }
        }
        let one = [("User", &user.as_user), ("Uid", &user.as_uid)];
        let one = (one.into_iter()).filter_map(|(key, it)| Some((key.to_owned(), given(it)?)));
        let groups = user.as_groups.iter().flatten();
        let groups = groups.map(|group| ("Group".to_owned(), group.as_str()));
        let extra = user.as_user_extra.iter().flatten().flat_map(|(key, all)| {
            (all.iter()).map(move |it| (format!("Extra-{}", escape(key)), it.as_str()))
        });
        for (key, value) in one.chain(groups).chain(extra) {
            request = request.header(format!("Impersonate-{key}"), value);
        }
        Ok(request)
    }

    fn attempt(&self, call: &Call, is_refused: bool) -> Result<(u16, String)> {
        let Call::Api {
            method,
            path,
            content_type,
            body,
        } = call
        else {
            bail!("a kubeconfig leads to the API alone");
        };
        let session = self.session(is_refused)?;
        let mut url = Url::parse(&format!("{}{path}", self.address()))?;
        if let Some(name) = self.server_name() {
            (url.set_host(Some(name))).context("`tls-server-name` is no host name")?;
        }
        let mut request = (session.http.request(method.parse()?, url))
            .header(ACCEPT, "application/json")
            .header(HOST, self.url.authority());
        if let Some(content_type) = content_type {
            request = request
                .header(CONTENT_TYPE, content_type)
                .body(body.clone());
        }
        let response = self.sign(request, &session)?.send();
        let response = response.map_err(|error| self.unreached(error))?;
        let status = response.status().as_u16();
        let (mut limited, mut text) = (response.take(REPLY_LIMIT), String::new());
        (limited.read_to_string(&mut text)).context("cannot read the API server's answer")?;
        ensure!(limited.limit() > 0, "the server's answer passes 128 MiB");
        Ok((status, text))
    }
}

impl Transport for Client {
    fn send(&self, call: &Call) -> Result<(u16, String)> {
        match self.attempt(call, false)? {
            (401, _) if self.chosen.user.value.exec.is_some() => self.attempt(call, true),
            answer => Ok(answer),
        }
    }
}
