//! The least that everybody must be allowed in the discovery store: to read two objects.

use anyhow::{Result, bail};
use kbuild_cache::bucket::aws::Partition;
use reqwest::Url;
use serde_json::{Value, json};

use super::Document;

/// In the form that the store's own tools take. `store` is a URL that the spec's checks have passed.
pub fn of(store: &str) -> Result<Value> {
    let Some(url) = Url::parse(store).ok().filter(|_| store.contains("://")) else {
        bail!(
            "{store} is a folder, which takes no policy; serve it over HTTPS at the issuer's URL"
        );
    };
    let bucket = url.host_str().unwrap_or_default();
    match url.scheme() {
        "s3" => {
            let region = url.query_pairs().find(|(name, _)| name == "region");
            let partition = Partition::of(&region.unwrap_or_default().1).name;
            let arn = |document: Document| {
                let key = format!("{}/{}", url.path().trim_matches('/'), document.path());
                let key = key.trim_start_matches('/');
                format!("arn:{partition}:s3:::{bucket}/{key}")
            };
            Ok(json!({
                "Version": "2012-10-17",
                "Statement": [{
                    "Effect": "Allow",
                    "Principal": { "AWS": ["*"] },
                    "Action": ["s3:GetObject"],
                    "Resource": Document::ALL.map(arn),
                }],
            }))
        }
        // A binding for everybody takes no condition. This role at least lists nothing.
        "gs" => Ok(json!({
            "bindings": [{ "role": "roles/storage.legacyObjectReader", "members": ["allUsers"] }],
        })),
        _ => bail!(
            "Azure has no policy for this; run \
             `az storage container set-permission --name {bucket} --public-access blob`"
        ),
    }
}
