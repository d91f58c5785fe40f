//! Finds an Azure storage account and its credentials, in the variables that Azure's tools read.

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
use super::credentials::{accepted, client_builder, field, json, output_of, send};
use super::location::{self, is_within};
use super::patience::Failure;
use super::{Options, Remote};

const CONNECTION: &str = "AZURE_STORAGE_CONNECTION_STRING";
const DOMAINS: [&str; 3] = [".windows.net", ".usgovcloudapi.net", ".chinacloudapi.cn"];

pub fn connect(remote: &Remote, options: &Options) -> Result<Session> {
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

    let identity = [
        (Key::ClientId, "AZURE_CLIENT_ID"),
        (Key::AuthorityId, "AZURE_TENANT_ID"),
        (Key::AuthorityHost, "AZURE_AUTHORITY_HOST"),
        (Key::ClientSecret, "AZURE_CLIENT_SECRET"),
        (Key::FederatedTokenFile, "AZURE_FEDERATED_TOKEN_FILE"),
        (Key::MsiEndpoint, "IDENTITY_ENDPOINT"),
    ];
    let mut signed_in = builder.clone();
    for (key, name) in identity {
        signed_in = match (variable(name), key) {
            (Some(host), Key::AuthorityHost) => {
                signed_in.with_config(key, host.trim_end_matches('/'))
            }
            (Some(value), _) => signed_in.with_config(key, value),
            (None, _) => signed_in,
        };
    }
    for source in ["AZURE_FEDERATED_TOKEN_FILE", "AZURE_CLIENT_SECRET"] {
        if variable(source).is_some() {
            ensure!(
                variable("AZURE_CLIENT_ID").is_some() && variable("AZURE_TENANT_ID").is_some(),
                "{source} needs AZURE_CLIENT_ID and AZURE_TENANT_ID"
            );
            return session(signed_in, Some(source), None);
        }
    }

    // The directory outlives a sign-in, so a failure here only means that there is none.
    if (options.path("AZURE_CONFIG_DIR", ".azure")).is_some_and(|directory| directory.exists())
        && let Ok(token) = token_from_az(options)
    {
        let soon = SystemTime::now() + Duration::from_secs(300);
        let builder = builder.with_bearer_token_authorization(token);
        return session(builder, Some("az login"), Some(soon));
    }
    if variable("IDENTITY_ENDPOINT").is_some() || is_within(Some(&endpoint), &DOMAINS) {
        let identity = signed_in.build()?.credentials().clone();
        if wait(options, identity.get_credential()).is_ok() {
            let source = Some("the machine's managed identity");
            return session(builder.with_credentials(identity), source, None);
        }
    }
    session(builder.with_skip_signature(true), None, None)
}

fn token_from_az(options: &Options) -> Result<String> {
    let resource = "--resource=https://storage.azure.com/";
    let command = [
        "az",
        "account",
        "get-access-token",
        resource,
        "--output=json",
    ];
    let reply = json(&output_of(options, &command)?)?;
    let token = field(&reply, "accessToken")?;
    ensure!(token.bytes().all(|byte| byte.is_ascii_graphic()));
    Ok(token.into())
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
