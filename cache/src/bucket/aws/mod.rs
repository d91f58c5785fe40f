//! Finds S3's address and credentials as AWS's own tools do.

mod signer;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use object_store::Certificate;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, resolve_bucket_region};

use super::cloud::{Session, client_options, no_retries, wait};
use super::credentials::{ask, date, element, field, form, json, output_of, read};
use super::location::{self, is_within};
use super::{Options, Remote};
pub use signer::{Service, Signer};

const DOMAIN: &str = "amazonaws.com";
/// The partitions with another domain, by how their regions' names start.
const DOMAINS: [(&str, &str); 6] = [
    ("cn-", "amazonaws.com.cn"),
    ("eusc-", "amazonaws.eu"),
    ("us-iso-", "c2s.ic.gov"),
    ("us-isob-", "sc2s.sgov.gov"),
    ("us-isof-", "csp.hci.ic.gov"),
    ("eu-isoe-", "cloud.adc-e.uk"),
];

pub(super) fn connect(remote: &Remote, options: &Options) -> Result<Session> {
    let profile = Profile::load(options)?;
    let endpoint = (remote.endpoint.as_deref())
        .or(options.variable(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]))
        .or(profile.get("s3.endpoint_url"))
        .or(profile.get("endpoint_url"));
    let endpoint = endpoint.map(location::endpoint).transpose()?;
    let is_plain = (endpoint.as_ref()).is_some_and(|endpoint| endpoint.starts_with("http:"));

    // Loading the system's certificates takes longer than most requests.
    let mut client = client_options(endpoint.as_deref()).with_no_system_certificates(is_plain);
    if let Some(path) = profile.ca_bundle(options) {
        let bundle = Certificate::from_pem_bundle(read(Path::new(path))?.as_bytes());
        for certificate in bundle.with_context(|| format!("{path} holds no certificates"))? {
            client = client.with_root_certificate(certificate);
        }
    }
    let region = (remote.region.as_deref())
        .or(options.variable(&["AWS_REGION", "AWS_DEFAULT_REGION"]))
        .or(profile.get("region"));
    let region = match (region, &endpoint) {
        (Some(region), _) => region.to_owned(),
        (None, Some(_)) => "us-east-1".into(),
        (None, None) => wait(options, resolve_bucket_region(&remote.host, &client))
            .context("cannot find the bucket's region; add ?region=NAME to its URL")?,
    };
    ensure!(
        (region.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)),
        "{region:?} is not a region"
    );

    let builder = AmazonS3Builder::new()
        .with_bucket_name(&remote.host)
        .with_region(&region)
        .with_client_options(client)
        .with_retry(no_retries())
        .with_config(Key::DisableBulkDelete, "true");
    let builder = match &endpoint {
        Some(endpoint) => builder.with_endpoint(endpoint),
        None if domain(&region) != DOMAIN => {
            builder.with_endpoint(format!("https://s3.{region}.{}", domain(&region)))
        }
        // The wildcard certificate does not cover a name with dots.
        None => builder.with_virtual_hosted_style_request(!remote.host.contains('.')),
    };
    let session = |builder: AmazonS3Builder, source, expires| {
        Ok(Session {
            store: Box::new(builder.build()?),
            source,
            expires,
            deleter: None,
        })
    };

    if let Some((source, keys)) = find_keys(options, &profile, &region)? {
        let mut builder = (builder.with_access_key_id(keys.id)).with_secret_access_key(keys.secret);
        if let Some(token) = keys.token {
            builder = builder.with_token(token);
        }
        return session(builder, Some(source), keys.expires);
    }
    if let Some((source, builder)) = with_role(builder.clone(), options, endpoint.as_deref()) {
        let store = builder.build()?;
        if wait(options, store.credentials().get_credential()).is_ok() {
            return Ok(Session {
                store: Box::new(store),
                source: Some(source.into()),
                expires: None,
                deleter: None,
            });
        }
    }
    session(builder.with_skip_signature(true), None, None)
}

pub(super) fn domain(region: &str) -> &'static str {
    let other = DOMAINS.iter().find(|(start, _)| region.starts_with(start));
    other.map_or(DOMAIN, |(_, domain)| domain)
}

fn is_within_aws(endpoint: Option<&str>) -> bool {
    let mut domains = DOMAINS.iter().map(|it| it.1).chain([DOMAIN]);
    domains.any(|domain| is_within(endpoint, &[&format!(".{domain}")]))
}

/// The role of the container or machine that this runs in, if it may have one.
fn with_role(
    builder: AmazonS3Builder,
    options: &Options,
    endpoint: Option<&str>,
) -> Option<(&'static str, AmazonS3Builder)> {
    if let Some(uri) = options.variable(&["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"]) {
        let builder = builder.with_config(Key::ContainerCredentialsRelativeUri, uri);
        return Some(("the container's role", builder));
    }
    if let Some(uri) = options.variable(&["AWS_CONTAINER_CREDENTIALS_FULL_URI"])
        && let Some(file) = options.variable(&["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"])
    {
        let builder = (builder.with_config(Key::ContainerCredentialsFullUri, uri))
            .with_config(Key::ContainerAuthorizationTokenFile, file);
        return Some(("the pod's role", builder));
    }
    let builder = match options.variable(&["AWS_EC2_METADATA_SERVICE_ENDPOINT"]) {
        _ if options.is_on("AWS_EC2_METADATA_DISABLED") => return None,
        Some(service) => builder.with_metadata_endpoint(service.trim_end_matches('/')),
        None if is_within_aws(endpoint) => builder,
        None => return None,
    };
    Some(("the instance's role", builder))
}

struct Keys {
    id: String,
    secret: String,
    token: Option<String>,
    expires: Option<SystemTime>,
}

impl Keys {
    fn new(id: &str, secret: &str, token: Option<&str>, expires: Option<&str>) -> Result<Self> {
        ensure!(
            (id.bytes().chain(token.unwrap_or("").bytes())).all(|byte| byte.is_ascii_graphic()),
            "the access key ID or session token holds a space or a line break"
        );
        Ok(Self {
            id: id.into(),
            secret: secret.into(),
            token: token.map(String::from),
            expires: expires.map(date).transpose()?,
        })
    }

    fn printed_by(options: &Options, command: &[&str]) -> Result<Self> {
        let reply = json(&output_of(options, command)?)?;
        Self::new(
            field(&reply, "AccessKeyId")?,
            field(&reply, "SecretAccessKey")?,
            reply["SessionToken"].as_str(),
            reply["Expiration"].as_str(),
        )
    }
}

fn find_keys(options: &Options, profile: &Profile, region: &str) -> Result<Option<(String, Keys)>> {
    let variable = |name| options.variable(&[name]);
    match (
        variable("AWS_ACCESS_KEY_ID"),
        variable("AWS_SECRET_ACCESS_KEY"),
    ) {
        (Some(id), Some(secret)) => {
            let keys = Keys::new(id, secret, variable("AWS_SESSION_TOKEN"), None)?;
            return Ok(Some(("AWS_ACCESS_KEY_ID".into(), keys)));
        }
        (None, None) => {}
        _ => bail!("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither"),
    }
    let (source, keys) = match variable("AWS_WEB_IDENTITY_TOKEN_FILE") {
        Some(file) => {
            let role = variable("AWS_ROLE_ARN");
            let role = role.context("AWS_WEB_IDENTITY_TOKEN_FILE needs AWS_ROLE_ARN")?;
            let keys = assume_role(
                options,
                region,
                role,
                file,
                variable("AWS_ROLE_SESSION_NAME"),
            );
            ("AWS_WEB_IDENTITY_TOKEN_FILE".into(), keys.map(Some))
        }
        None => (
            format!("the AWS profile {}", profile.name),
            profile.keys(options, region),
        ),
    };
    let keys = keys.with_context(|| format!("cannot get credentials from {source}"))?;
    Ok(keys.map(|keys| (source, keys)))
}

fn assume_role(
    options: &Options,
    region: &str,
    role: &str,
    token_file: &str,
    session: Option<&str>,
) -> Result<Keys> {
    let service = match options.variable(&["AWS_ENDPOINT_URL_STS", "AWS_ENDPOINT_URL"]) {
        Some(service) => location::endpoint(service)?,
        None => format!("https://sts.{region}.{}", domain(region)),
    };
    let token = read(Path::new(token_file))?;
    let pairs = [
        ("Action", "AssumeRoleWithWebIdentity"),
        ("Version", "2011-06-15"),
        ("RoleArn", role),
        ("RoleSessionName", session.unwrap_or("kbuild")),
        ("WebIdentityToken", token.trim()),
    ];
    let reply = ask(options, |client| form(client.post(&service), &pairs))?;
    let part = |name| element(&reply, name).with_context(|| format!("the reply has no {name}"));
    Keys::new(
        part("AccessKeyId")?,
        part("SecretAccessKey")?,
        Some(part("SessionToken")?),
        Some(part("Expiration")?),
    )
}

struct Profile {
    name: String,
    settings: BTreeMap<String, String>,
}

impl Profile {
    fn load(options: &Options) -> Result<Self> {
        let chosen = options.variable(&["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]);
        let name = chosen.unwrap_or("default");
        let text = |variable, in_home| match options.path(variable, in_home) {
            Some(path) if path.exists() => read(&path),
            _ => Ok(String::new()),
        };
        let config = text("AWS_CONFIG_FILE", ".aws/config")?;
        let credentials = text("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")?;
        let sections = [
            section(&config, &["default"]).filter(|_| name == "default"),
            section(&config, &["profile", name]),
            section(&credentials, &name.split_whitespace().collect::<Vec<_>>()),
        ];
        ensure!(
            name == "default" || sections.iter().any(Option::is_some),
            "AWS_PROFILE names {name:?}, which is in neither ~/.aws/config nor ~/.aws/credentials"
        );
        let mut profile = Self {
            name: name.into(),
            settings: sections.into_iter().flatten().flatten().collect(),
        };
        let services = (profile.get("services")).and_then(|it| section(&config, &["services", it]));
        profile.settings.extend(services.into_iter().flatten());
        Ok(profile)
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.settings.get(name).map(String::as_str)
    }

    fn ca_bundle<'a>(&'a self, options: &'a Options) -> Option<&'a str> {
        (options.variable(&["AWS_CA_BUNDLE"])).or(self.get("ca_bundle"))
    }

    fn keys(&self, options: &Options, region: &str) -> Result<Option<Keys>> {
        let is_for_aws = ["role_arn", "sso_session", "sso_start_url", "login_session"];
        let keys = if let Some(role) = self.get("role_arn")
            && let Some(file) = self.get("web_identity_token_file")
        {
            assume_role(options, region, role, file, self.get("role_session_name"))?
        } else if is_for_aws.iter().any(|name| self.get(name).is_some()) {
            // Sign-ins and chains of roles keep state that only AWS's own program knows.
            let export = ["aws", "configure", "export-credentials", "--format=process"];
            Keys::printed_by(options, &[&export[..], &["--profile", &self.name]].concat())?
        } else if let Some(id) = self.get("aws_access_key_id") {
            let secret = self.get("aws_secret_access_key");
            let secret = secret.context("it has no aws_secret_access_key")?;
            Keys::new(id, secret, self.get("aws_session_token"), None)?
        } else if let Some(command) = self.get("credential_process") {
            Keys::printed_by(options, &["/bin/sh", "-c", command])?
        } else {
            return Ok(None);
        };
        Ok(Some(keys))
    }
}

/// The settings under the heading with these words. One indented below `s3 =` is named `s3.NAME`.
pub fn section(text: &str, heading: &[&str]) -> Option<Vec<(String, String)>> {
    let (mut settings, mut is_inside, mut parent) = (None, false, None);
    for line in text.lines() {
        let trimmed = line.trim();
        if let Some((words, _)) = trimmed.strip_prefix('[').and_then(|it| it.split_once(']')) {
            is_inside = words.split_whitespace().eq(heading.iter().copied());
            parent = None;
            if is_inside {
                settings.get_or_insert_with(Vec::new);
            }
        } else if is_inside
            && !trimmed.starts_with(['#', ';'])
            && let Some((name, value)) = trimmed.split_once('=')
        {
            let (name, value) = (name.trim().to_lowercase(), value.trim().to_owned());
            parent.take_if(|_| !line.starts_with([' ', '\t']));
            match &parent {
                Some(parent) => settings.as_mut()?.push((format!("{parent}.{name}"), value)),
                None if value.is_empty() => parent = Some(name),
                None => settings.as_mut()?.push((name, value)),
            }
        }
    }
    settings
}
