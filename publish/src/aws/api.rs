//! Signed calls to EC2, Auto Scaling, Route 53 and the EBS direct API, and what their refusals mean.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::OnceLock;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use kbuild_cache::bucket::aws::{Service, Signer};
use kbuild_cache::bucket::credentials::{element, form};
use kbuild_cache::bucket::patience::excerpt;
use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder};
use serde_json::Value;

use crate::Session;
use crate::client::{Failure, Reply};

const THROTTLED: [&str; 7] = [
    "ConcurrentLimitExceededException",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "Throttling",
    "ThrottlingException",
];
/// EBS calls these invalid, but a block that came too slowly, or twice at once, may be sent again.
const MISHAPS: [&str; 2] = ["CONFLICTING_BLOCK_UPDATE", "WRITE_REQUEST_TIMEOUT"];
const EXPIRED: [&str; 3] = ["ExpiredToken", "ExpiredTokenException", "RequestExpired"];
const FORBIDDEN: [&str; 3] = [
    "AccessDenied",
    "AccessDeniedException",
    "UnauthorizedOperation",
];

pub struct Api {
    pub session: Session,
    pub region: String,
    /// The page that lists the rights which the calls need.
    pub rights: &'static str,
    signer: Signer,
    client: OnceLock<Client>,
}

/// AWS's no, which asking again would not change.
#[derive(Debug)]
struct Refusal {
    code: String,
    text: String,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

impl std::error::Error for Refusal {}

/// `None` where AWS refused with one of these codes.
pub fn unless<T>(codes: &[&str], result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if is_refusal(&error, codes) => Ok(None),
        other => other.map(Some),
    }
}

pub fn is_refusal(error: &anyhow::Error, codes: &[&str]) -> bool {
    (error.downcast_ref::<Refusal>()).is_some_and(|refusal| codes.contains(&&*refusal.code))
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or("")
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

impl Api {
    pub fn new(region: &str, endpoint: Option<&str>, session: Session) -> Result<Self> {
        let mut options = session.options.clone();
        (options.region, options.endpoint) = (Some(region.into()), endpoint.map(String::from));
        Ok(Self {
            signer: Signer::new(options)?,
            session,
            region: region.into(),
            rights: "docs/providers/aws.md",
            client: OnceLock::new(),
        })
    }

    pub fn ec2(&self, action: &str, parameters: &[(&str, &str)]) -> Result<Value> {
        self.query(Service::Ec2, action, parameters)
    }

    /// The entries of the list `set`, from every page.
    pub fn all(
        &self,
        service: Service,
        action: &str,
        set: &str,
        parameters: &[(&str, &str)],
    ) -> Result<Vec<Value>> {
        let (size, next) = match service {
            Service::AutoScaling => (("MaxRecords", "100"), "NextToken"),
            _ => (("MaxResults", "200"), "nextToken"),
        };
        let (mut found, mut token, mut seen) = (Vec::new(), String::new(), BTreeSet::new());
        loop {
            let mut asked = [parameters, &[size]].concat();
            asked.extend((!token.is_empty()).then_some(("NextToken", &*token)));
            let page = self.query(service, action, &asked)?;
            found.extend_from_slice(items(&page[set]));
            token = text(&page[next]).into();
            if token.is_empty() {
                return Ok(found);
            }
            ensure!(
                seen.insert(token.clone()),
                "{action} gives one page forever"
            );
        }
    }

    pub fn ebs(
        &self,
        action: &str,
        method: Method,
        path: &str,
        finish: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Reply> {
        self.call(Service::Ebs, action, method, path, finish)
    }

    pub fn query(
        &self,
        service: Service,
        action: &str,
        parameters: &[(&str, &str)],
    ) -> Result<Value> {
        let version = match service {
            Service::AutoScaling => "2011-01-01",
            _ => "2016-11-15",
        };
        let pairs = [&[("Action", action), ("Version", version)], parameters].concat();
        let reply = self.call(service, action, Method::POST, "/", |it| form(it, &pairs))?;
        // Some other server's page must not pass for an empty list.
        let document = roxmltree::Document::parse(&reply.text).ok();
        let root = (document.as_ref().map(roxmltree::Document::root_element))
            .filter(|root| root.tag_name().name() == format!("{action}Response"))
            .with_context(|| format!("the reply to {action} is not AWS's; check the endpoint"))?;
        let mut whole = value_of(root);
        let result = whole.get_mut(format!("{action}Result")).map(Value::take);
        Ok(result.unwrap_or(whole))
    }

    pub fn call(
        &self,
        service: Service,
        action: &str,
        method: Method,
        path: &str,
        finish: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Reply> {
        let url = format!("{}{path}", self.signer.endpoint(service)?);
        let client = match self.client.get() {
            Some(client) => client,
            None => (self.signer.client()).map(|made| self.client.get_or_init(|| made))?,
        };
        let send = || {
            let request = finish(client.request(method.clone(), &url));
            // Only blocks are PUT, and a signed header holds their checksum.
            let request = self.signer.sign(service, request, method != Method::PUT)?;
            self.session.exchange(request)
        };
        let result = self.session.persist(|| {
            let (mut reply, refused) = (send()?, Instant::now());
            if reply.status >= 400 && EXPIRED.contains(&code_of(&reply)) {
                self.signer.forget_credentials_before(refused);
                reply = send()?;
            }
            match reply.status {
                200..300 => Ok(reply),
                _ => Err(self.failure(&reply)),
            }
        });
        result.with_context(|| format!("{action} failed in {}", self.region))
    }

    fn failure(&self, reply: &Reply) -> Failure {
        let (code, status) = (code_of(reply), reply.status);
        let json = reply.json().unwrap_or_default();
        let message = (element(&reply.text, "Message").or(json["Message"].as_str()))
            .or(json["message"].as_str());
        // After its first line, a message may echo the request with its token.
        let said = [Some(code), message].into_iter().flatten().map(excerpt);
        let said = said.filter(|it| !it.is_empty()).map(|it| format!(": {it}"));
        let cause = format!("AWS answered {status}{}", String::from_iter(said));
        let cause = cause.trim_end_matches('.');
        if THROTTLED.contains(&code) {
            let cause =
                format!("{cause}; the account is throttled, so run the command again later");
            return Failure::Passing(cause, reply.retry_after());
        }
        if MISHAPS.contains(&text(&json["Reason"])) {
            return Failure::Passing(cause.into(), reply.retry_after());
        }
        let source = self
            .signer
            .source()
            .unwrap_or_else(|| "AWS's settings".into());
        let text = if code.contains("LimitExceeded") || code.contains("QuotaExceeded") {
            format!("{cause}; raise that quota, or make room with `kbuild images --prune`")
        } else if FORBIDDEN.contains(&code) {
            let rights = self.rights;
            format!("{cause}; give the credentials from {source} the rights in {rights}")
        } else if matches!(status, 401 | 403) || EXPIRED.contains(&code) {
            format!("{cause}; check the credentials from {source}, and this machine's clock")
        } else {
            cause.into()
        };
        match Failure::of_status(status, text.clone(), reply.retry_after()) {
            Failure::Lasting(_) => Failure::Lasting(anyhow!(Refusal {
                code: code.into(),
                text
            })),
            passing => passing,
        }
    }
}

fn code_of(reply: &Reply) -> &str {
    let named = reply.header("x-amzn-errortype");
    let named = named.and_then(|it| it.split(':').next()?.rsplit('#').next());
    named.or(element(&reply.text, "Code")).unwrap_or("")
}

/// A list becomes an array, a structure an object, and all else a string.
fn value_of(node: roxmltree::Node) -> Value {
    let children = node.children().filter(roxmltree::Node::is_element);
    match children.clone().next().map(|first| first.tag_name().name()) {
        None => node.text().unwrap_or("").trim().into(),
        Some("item" | "member") => children.map(value_of).collect(),
        Some(_) => (children.map(|it| (it.tag_name().name(), value_of(it)))).collect(),
    }
}
