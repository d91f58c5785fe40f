//! Addresses and signatures for AWS's other services, from the settings and credentials that S3 uses.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use object_store::aws::{AmazonS3Builder, AwsAuthorizer, AwsCredential, AwsCredentialProvider};
use object_store::client::{HttpRequest, HttpRequestBody};
use reqwest::blocking::{Body, Client, RequestBuilder};

use super::{INSTANCE_ROLE, Profile, find_keys, host, with_role};
use crate::bucket::cloud::{MARGIN, no_retries, wait};
use crate::bucket::{Options, location};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Ec2,
    Ebs,
    AutoScaling,
    Ssm,
    Route53,
}

impl Service {
    /// Its name in addresses and signatures, and its name in settings.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Ec2 => ("ec2", "ec2"),
            Self::Ebs => ("ebs", "ebs"),
            Self::AutoScaling => ("autoscaling", "auto_scaling"),
            Self::Ssm => ("ssm", "ssm"),
            Self::Route53 => ("route53", "route_53"),
        }
    }
}

/// For one region, which is the options'.
pub struct Signer {
    options: Options,
    region: String,
    profile: Profile,
    found: Mutex<Option<Found>>,
}

struct Found {
    source: String,
    credentials: Credentials,
    since: Instant,
}

enum Credentials {
    Keys(Arc<AwsCredential>, Option<SystemTime>),
    /// Renews itself.
    Role(AwsCredentialProvider),
}

impl Signer {
    /// Contacts nothing yet.
    pub fn new(options: Options) -> Result<Self> {
        let region = options.region.clone().unwrap_or_default();
        let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        ensure!(
            region.bytes().all(is_allowed) && region.ends_with(|c: char| c.is_ascii_digit()),
            "{region:?} is not a region, such as eu-west-1"
        );
        let signer = Self {
            profile: Profile::load(&options)?,
            options,
            region,
            found: Mutex::default(),
        };
        signer.endpoint(Service::Ec2)?;
        Ok(signer)
    }

    /// With no `/` at its end.
    pub fn endpoint(&self, service: Service) -> Result<String> {
        let (name, setting) = service.names();
        let (options, profile) = (&self.options, &self.profile);
        let given = (options.endpoint.as_deref()).or(profile.endpoint(options, setting));
        let own = host(name, &self.region, profile.wants_fips(options));
        location::endpoint(given.unwrap_or(&format!("https://{own}")))
    }

    pub fn client(&self) -> Result<Client> {
        self.profile.client(&self.options)
    }

    pub fn sign(
        &self,
        service: Service,
        request: RequestBuilder,
        covers_body: bool,
    ) -> Result<RequestBuilder> {
        let (client, request) = request.build_split();
        let mut request = request?;
        let body = (request.body().and_then(Body::as_bytes)).filter(|_| covers_body);
        let mut signed = HttpRequest::new(HttpRequestBody::from(body.unwrap_or(&[]).to_vec()));
        *signed.method_mut() = request.method().clone();
        *signed.uri_mut() = request.url().as_str().parse()?;
        *signed.headers_mut() = request.headers().clone();
        AwsAuthorizer::new(&*self.credential()?, service.names().0, &self.region)
            .with_sign_payload(covers_body)
            .try_authorize(&mut signed, None)?;
        *request.headers_mut() = std::mem::take(signed.headers_mut());
        Ok(RequestBuilder::from_parts(client, request))
    }

    /// Where the credentials in use came from.
    pub fn source(&self) -> Option<String> {
        self.found().as_ref().map(|found| found.source.clone())
    }

    /// Makes the next request look for credentials again, unless they were found after `time`.
    pub fn forget_credentials_before(&self, time: Instant) {
        self.found().take_if(|found| found.since < time);
    }

    fn found(&self) -> MutexGuard<'_, Option<Found>> {
        self.found.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn credential(&self) -> Result<Arc<AwsCredential>> {
        let mut last = self.found();
        last.take_if(|found| match found.credentials {
            Credentials::Keys(_, Some(end)) => {
                found.since.elapsed() > self.options.patience && SystemTime::now() + MARGIN > end
            }
            _ => false,
        });
        let found = match &mut *last {
            Some(found) => found,
            empty => empty.insert(self.find()?),
        };
        match &found.credentials {
            Credentials::Keys(keys, _) => Ok(keys.clone()),
            Credentials::Role(role) => wait(&self.options, role.get_credential())
                .with_context(|| format!("cannot get credentials from {}", found.source)),
        }
    }

    fn find(&self) -> Result<Found> {
        let found = |source, credentials| {
            Ok(Found {
                source,
                credentials,
                since: Instant::now(),
            })
        };
        if let Some((source, keys)) = find_keys(&self.options, &self.profile, &self.region)? {
            let credential = AwsCredential {
                key_id: keys.id,
                secret_key: keys.secret,
                token: keys.token,
            };
            return found(source, Credentials::Keys(credential.into(), keys.expires));
        }
        // Only a store's builder gives out roles.
        let builder = (AmazonS3Builder::new().with_bucket_name("unused"))
            .with_region(&self.region)
            .with_retry(no_retries());
        let endpoint = self.endpoint(Service::Ec2)?;
        if let Some(builder) = with_role(builder, &self.options, Some(&endpoint)) {
            let role = builder.build()?.credentials().clone();
            if wait(&self.options, role.get_credential()).is_ok() {
                return found(INSTANCE_ROLE.into(), Credentials::Role(role));
            }
        }
        bail!(
            "no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, \
             or AWS_PROFILE"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint(region: &str, service: Service, variables: &[(&str, &str)]) -> Result<String> {
        let variables = variables.iter().map(|it| (it.0.into(), it.1.into()));
        let options = Options {
            environment: variables.collect(),
            region: Some(region.into()),
            ..Options::from_environment()
        };
        Signer::new(options)?.endpoint(service)
    }

    #[test]
    fn each_partition_and_service_has_its_address() {
        for (region, service, host) in [
            ("eu-west-1", Service::Ebs, "ebs.eu-west-1.amazonaws.com"),
            (
                "cn-north-1",
                Service::Ec2,
                "ec2.cn-north-1.amazonaws.com.cn",
            ),
            (
                "eusc-de-east-1",
                Service::Ec2,
                "ec2.eusc-de-east-1.amazonaws.eu",
            ),
            (
                "us-gov-west-1",
                Service::AutoScaling,
                "autoscaling.us-gov-west-1.amazonaws.com",
            ),
        ] {
            let found = endpoint(region, service, &[]).unwrap();
            assert_eq!(found, format!("https://{host}"));
        }
        let variables = [
            ("AWS_ENDPOINT_URL", "http://127.0.0.1:1/"),
            ("AWS_ENDPOINT_URL_AUTO_SCALING", "http://127.0.0.1:2"),
        ];
        let found = [Service::Ebs, Service::AutoScaling]
            .map(|service| endpoint("eu-west-1", service, &variables).unwrap());
        assert_eq!(found, ["http://127.0.0.1:1", "http://127.0.0.1:2"]);
        for region in ["", "eu-west-1a", "EU-WEST-1", "example.org/1"] {
            assert!(endpoint(region, Service::Ec2, &[]).is_err(), "{region}");
        }
    }
}
