//! Finds S3's address and credentials as AWS's own tools do.

mod container;
mod partition;
mod signer;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use object_store::Certificate;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, resolve_bucket_region};
use reqwest::blocking::Client;
use reqwest::redirect::Policy;

use super::cloud::{Session, client_options, no_retries, wait};
use super::credentials::{client_builder, date, element, field, form, json, output_of, read, text};
use super::location::{self, is_within};
use super::patience::persist;
use super::{Options, Remote};
pub use partition::{Partition, host};
pub use signer::{Service, Signer};

const INSTANCE_ROLE: &str = "the instance's role";

pub(super) fn connect(remote: &Remote, options: &Options) -> Result<Session> {
    let profile = Profile::load(options)?;
    let endpoint = (remote.endpoint.as_deref()).or(profile.endpoint(options, "s3"));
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
    let region = remote.region.as_deref().or(profile.region(options));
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
    let (bucket, wants_fips) = (&remote.host, profile.wants_fips(options));
    let server = host("s3", &region, wants_fips);
    let builder = match &endpoint {
        Some(endpoint) => builder.with_endpoint(endpoint),
        // The wildcard certificate does not cover a name with dots.
        None if bucket.contains('.') => builder.with_endpoint(format!("https://{server}")),
        None => (builder.with_endpoint(format!("https://{bucket}.{server}")))
            .with_virtual_hosted_style_request(true),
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
    if let Some(builder) = with_role(builder.clone(), options, endpoint.as_deref()) {
        let store = builder.build()?;
        if wait(options, store.credentials().get_credential()).is_ok() {
            return Ok(Session {
                store: Box::new(store),
                source: Some(INSTANCE_ROLE.into()),
                expires: None,
                deleter: None,
            });
        }
    }
    session(builder.with_skip_signature(true), None, None)
}

/// The one that the environment or the profile names.
pub fn usual_region(options: &Options) -> Result<Option<String>> {
    Ok(Profile::load(options)?.region(options).map(String::from))
}

fn is_within_aws(endpoint: Option<&str>) -> bool {
    (partition::ALL.iter()).any(|it| is_within(endpoint, &[&format!(".{}", it.domain)]))
}

/// With the role of the machine that this runs on, if it may have one.
fn with_role(
    builder: AmazonS3Builder,
    options: &Options,
    endpoint: Option<&str>,
) -> Option<AmazonS3Builder> {
    match options.variable(&["AWS_EC2_METADATA_SERVICE_ENDPOINT"]) {
        _ if options.is_on("AWS_EC2_METADATA_DISABLED") => None,
        Some(service) => Some(builder.with_metadata_endpoint(service.trim_end_matches('/'))),
        None => is_within_aws(endpoint).then_some(builder),
    }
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
                (options, profile),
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
    if let Some(keys) = keys {
        return Ok(Some((source, keys)));
    }
    let source = "the container's role";
    let keys = container::keys(options);
    let keys = keys.with_context(|| format!("cannot get credentials from {source}"))?;
    Ok(keys.map(|keys| (source.into(), keys)))
}

fn assume_role(
    (options, profile): (&Options, &Profile),
    region: &str,
    role: &str,
    token_file: &str,
    session: Option<&str>,
) -> Result<Keys> {
    let own = format!(
        "https://{}",
        host("sts", region, profile.wants_fips(options))
    );
    let service = location::endpoint(profile.endpoint(options, "sts").unwrap_or(&own))?;
    let token = read(Path::new(token_file))?;
    let pairs = [
        ("Action", "AssumeRoleWithWebIdentity"),
        ("Version", "2011-06-15"),
        ("RoleArn", role),
        ("RoleSessionName", session.unwrap_or("kbuild")),
        ("WebIdentityToken", token.trim()),
    ];
    let (client, patience) = (profile.client(options)?, options.patience);
    let reply = persist(patience, || {
        text(form(client.post(&service), &pairs), patience)
    })?;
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

    fn region<'a>(&'a self, options: &'a Options) -> Option<&'a str> {
        (options.variable(&["AWS_REGION", "AWS_DEFAULT_REGION"])).or(self.get("region"))
    }

    /// One that is given for the service with this name in settings, or for all.
    fn endpoint<'a>(&'a self, options: &'a Options, service: &str) -> Option<&'a str> {
        let variable = format!("AWS_ENDPOINT_URL_{}", service.to_uppercase());
        (options.variable(&[&variable, "AWS_ENDPOINT_URL"]))
            .or(self.get(&format!("{service}.endpoint_url")))
            .or(self.get("endpoint_url"))
    }

    fn wants_fips(&self, options: &Options) -> bool {
        let said = (options.variable(&["AWS_USE_FIPS_ENDPOINT"])).or(self.get("use_fips_endpoint"));
        said.is_some_and(|it| it.eq_ignore_ascii_case("true"))
    }

    /// It follows no redirect, which would take a token along.
    fn client(&self, options: &Options) -> Result<Client> {
        let mut builder = client_builder(options.patience).redirect(Policy::none());
        if let Some(path) = self.ca_bundle(options) {
            let bundle = reqwest::Certificate::from_pem_bundle(read(Path::new(path))?.as_bytes());
            let bundle = bundle.with_context(|| format!("{path} holds no certificates"))?;
            builder = builder.tls_certs_merge(bundle);
        }
        builder.build().context("cannot set up HTTP")
    }

    fn keys(&self, options: &Options, region: &str) -> Result<Option<Keys>> {
        let is_for_aws = ["role_arn", "sso_session", "sso_start_url", "login_session"];
        let keys = if let Some(role) = self.get("role_arn")
            && let Some(file) = self.get("web_identity_token_file")
        {
            assume_role(
                (options, self),
                region,
                role,
                file,
                self.get("role_session_name"),
            )?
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
