//! Finds Azure's credentials and a storage account, in the variables that Azure's tools read.

use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use object_store::azure::{
    AzureAuthorizer, AzureConfigKey as Key, AzureCredentialProvider, MicrosoftAzureBuilder,
};
use object_store::client::{HttpRequest, HttpRequestBody};
use object_store::path::Path;
use reqwest::blocking::Client;
use reqwest::{Method, StatusCode};

use super::cloud::{Session, client_options, no_retries, wait};
use super::credentials::{
    LIMIT, accepted, ask, body, client_builder, field, form, json, output_of, read, send,
};
use super::location::{self, is_within};
use super::patience::{Failure, persist};
use super::token::Token;
use super::{Options, Remote};

const TOKEN_FILE: &str = "AZURE_FEDERATED_TOKEN_FILE";
const CONNECTION: &str = "AZURE_STORAGE_CONNECTION_STRING";
/// Each of Azure's clouds: how its hosts' names end, and where it signs in.
const CLOUDS: [(&[&str], &str); 3] = [
    (
        &[".windows.net", "management.azure.com"],
        "login.microsoftonline.com",
    ),
    (&[".usgovcloudapi.net"], "login.microsoftonline.us"),
    (&[".chinacloudapi.cn"], "login.chinacloudapi.cn"),
];

pub(super) fn connect(remote: &Remote, options: &Options) -> Result<Session> {
    let variable = |name| options.variable(&[name]);
    let part = |wanted: &str| {
        let parts = variable(CONNECTION)?.split(';');
        let mut parts = parts.filter_map(|part| part.trim().split_once('='));
        Some(parts.find(|(name, _)| name.eq_ignore_ascii_case(wanted))?.1)
    };
    let endpoint = (remote.endpoint.as_deref())
        .or(part("BlobEndpoint"))
        .or(variable("AZURE_STORAGE_SERVICE_ENDPOINT"));
    let account = (remote.account.as_deref())
        .or(part("AccountName"))
        .or(options.variable(&["AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"]))
        .or_else(|| account_in(endpoint?))
        .context("no storage account is named; add ?account=NAME to the URL")?;
    ensure!(
        account.bytes().all(|byte| byte.is_ascii_alphanumeric()),
        "a storage account's name has only letters and digits"
    );
    let suffix = part("EndpointSuffix").unwrap_or("core.windows.net");
    let usual = format!("https://{account}.blob.{suffix}");
    let endpoint = location::endpoint(endpoint.unwrap_or(&usual))?;
    let builder = MicrosoftAzureBuilder::new()
        .with_account(account)
        .with_container_name(&remote.host)
        .with_endpoint(endpoint.clone())
        .with_client_options(client_options(Some(&endpoint)))
        .with_retry(no_retries());
    let session = |builder: MicrosoftAzureBuilder, source: Option<&str>, expires| {
        // The cause could quote a key.
        let store = builder
            .build()
            .ok()
            .with_context(|| format!("{} is malformed", source.unwrap_or("the store's address")))?;
        anyhow::Ok(Session {
            deleter: Some(Deleter {
                container: format!("{endpoint}/{}", remote.host),
                account: account.into(),
                credentials: source.map(|_| store.credentials().clone()),
                client: OnceLock::new(),
            }),
            store: Box::new(store),
            source: source.map(String::from),
            expires,
        })
    };

    let named = |name| (name, variable(name));
    let secrets = [
        (Key::AccessKey, (CONNECTION, part("AccountKey"))),
        (Key::SasKey, (CONNECTION, part("SharedAccessSignature"))),
        (Key::AccessKey, named("AZURE_STORAGE_KEY")),
        (Key::AccessKey, named("AZURE_STORAGE_ACCOUNT_KEY")),
        (Key::SasKey, named("AZURE_STORAGE_SAS_TOKEN")),
    ];
    for (key, (source, secret)) in secrets {
        if let Some(secret) = secret {
            return session(builder.with_config(key, secret.trim()), Some(source), None);
        }
    }

    match sign_in(options, "https://storage.azure.com", &endpoint)? {
        Some(token) => {
            let builder = builder.with_bearer_token_authorization(token.bearer);
            session(builder, Some(token.source.as_str()), token.expires)
        }
        None => session(builder.with_skip_signature(true), None, None),
    }
}

fn own_authority(endpoint: &str) -> Option<&'static str> {
    let cloud = CLOUDS.iter().find(|it| is_within(Some(endpoint), it.0));
    Some(cloud?.1)
}

/// The URL of the service that gives out tokens for the one at `endpoint`.
pub fn authority(options: &Options, endpoint: &str) -> String {
    let given = options.variable(&["AZURE_AUTHORITY_HOST"]);
    let host = given.or(own_authority(endpoint)).unwrap_or(CLOUDS[0].1);
    let scheme = if host.contains("://") { "" } else { "https://" };
    format!("{scheme}{}", host.trim_end_matches([' ', '/']))
}

/// A token for the service that `resource` names, if there are credentials. The machine's own
/// identity is looked for only if `endpoint` is in Azure.
pub fn sign_in(options: &Options, resource: &str, endpoint: &str) -> Result<Option<Token>> {
    let authority = &authority(options, endpoint);
    for source in [TOKEN_FILE, "AZURE_CLIENT_SECRET"] {
        if let Some(value) = options.variable(&[source]) {
            let token = application_token(options, resource, authority, source, value)?;
            return Ok(Some(token.with_source(source)));
        }
    }
    // The directory outlives a sign-in, so a failure here only means that there is none.
    if (options.path("AZURE_CONFIG_DIR", ".azure")).is_some_and(|directory| directory.exists())
        && let Ok(token) = token_from_az(options, resource)
    {
        return Ok(Some(token.with_source("az login")));
    }
    let token = machine_token(options, resource, own_authority(endpoint).is_some());
    Ok(token.map(|token| token.with_source("the machine's managed identity")))
}

fn application_token(
    options: &Options,
    resource: &str,
    authority: &str,
    source: &str,
    value: &str,
) -> Result<Token> {
    let variable = |name| options.variable(&[name]);
    let (client, tenant) = (variable("AZURE_CLIENT_ID").zip(variable("AZURE_TENANT_ID")))
        .with_context(|| format!("{source} needs AZURE_CLIENT_ID and AZURE_TENANT_ID"))?;
    let service = format!("{authority}/{tenant}/oauth2/v2.0/token");
    let (scope, assertion) = (format!("{resource}/.default"), source == TOKEN_FILE);
    let assertion = assertion.then(|| read(value.as_ref())).transpose()?;
    let mut pairs = vec![
        ("grant_type", "client_credentials"),
        ("client_id", client),
        ("scope", scope.as_str()),
    ];
    match &assertion {
        Some(assertion) => pairs.extend([
            (
                "client_assertion_type",
                "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
            ),
            ("client_assertion", assertion.trim()),
        ]),
        None => pairs.push(("client_secret", value)),
    }
    let reply = ask(options, |client| form(client.post(&service), &pairs));
    (reply.and_then(|reply| Token::from_oauth(&reply)))
        .with_context(|| format!("cannot sign in to Azure with {source}"))
}

fn token_from_az(options: &Options, resource: &str) -> Result<Token> {
    let resource = format!("--resource={resource}/");
    let command = [
        "az",
        "account",
        "get-access-token",
        &resource,
        "--output=json",
    ];
    let reply = json(&output_of(options, &command)?)?;
    let soon = SystemTime::now() + Duration::from_secs(300);
    Token::new(field(&reply, "accessToken")?, Some(soon))
}

fn machine_token(options: &Options, resource: &str, is_in_azure: bool) -> Option<Token> {
    let usual = is_in_azure.then_some("http://169.254.169.254/metadata/identity/oauth2/token");
    let service = options.variable(&["IDENTITY_ENDPOINT"]).or(usual)?;
    let mut query = vec![("api-version", "2019-08-01"), ("resource", resource)];
    query.extend((options.variable(&["AZURE_CLIENT_ID"])).map(|id| ("client_id", id)));
    let url = url::Url::parse_with_params(service, query).ok()?;
    let client = client_builder(options.patience).no_proxy();
    let client = client
        .connect_timeout(Duration::from_secs(1))
        .build()
        .ok()?;
    let patience = options.patience;
    let reply = persist(patience, || {
        let mut request = client.get(url.clone()).header("Metadata", "true");
        if let Some(secret) = options.variable(&["IDENTITY_HEADER"]) {
            request = request.header("X-Identity-Header", secret);
        }
        // Outside Azure nothing answers, and asking again would only delay a public store.
        let reply = send(request, patience).ok().context("nothing answers")?;
        if reply.status() == StatusCode::GONE {
            let cause = "the service is being updated";
            return Err(Failure::Passing(cause.into(), Duration::ZERO));
        }
        body(accepted(reply, patience)?, patience, LIMIT)
    });
    Token::from_oauth(&String::from_utf8_lossy(&reply.ok()?)).ok()
}

fn account_in(endpoint: &str) -> Option<&str> {
    let (_, host) = endpoint.split_once("://")?;
    Some(host.split_once(".blob.")?.0)
}

/// `object_store` deletes only in batches, which fail with a shared access signature.
pub struct Deleter {
    container: String,
    account: String,
    credentials: Option<AzureCredentialProvider>,
    client: OnceLock<reqwest::Result<Client>>,
}

impl Deleter {
    pub fn delete(&self, options: &Options, path: &Path) -> Result<(), Failure> {
        let mut signed = HttpRequest::new(HttpRequestBody::empty());
        *signed.method_mut() = Method::DELETE;
        let url = format!("{}/{path}", self.container);
        *signed.uri_mut() = url.parse().context("its address is malformed")?;
        if let Some(credentials) = &self.credentials {
            let credential = wait(options, credentials.get_credential())?;
            let authorizer = AzureAuthorizer::new(&credential, &self.account);
            authorizer
                .try_authorize(&mut signed)
                .context("cannot sign the request")?;
        }
        let client = (self.client).get_or_init(|| client_builder(options.patience).build());
        let client = client.as_ref().ok().context("cannot set up HTTP")?;
        let request = client.delete(signed.uri().to_string());
        let reply = send(request.headers(signed.headers().clone()), options.patience)?;
        match reply.status() {
            StatusCode::NOT_FOUND => Ok(()),
            _ => accepted(reply, options.patience).map(drop),
        }
    }
}
