//! Putting a pool's key in its cloud's secret store.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use kbuild_agent::cloud::{SecretStore, aws, gce};
use kbuild_cache::bucket::Options;
use serde_json::json;

pub fn write_secret(store: &SecretStore, value: &str, options: &Options) -> Result<()> {
    let write = || match store {
        SecretStore::Aws { region, parameter } => {
            let body = json!({
                "Name": parameter, "Type": "SecureString", "Value": value, "Overwrite": true,
            });
            let api = aws::Api::new(options, region)?;
            api.ssm("PutParameter", &body).map(drop)
        }
        SecretStore::Gce { project, secret } => {
            let manager = gce::SecretManager::sign_in(options, project)?;
            let version = json!({ "payload": { "data": BASE64_STANDARD.encode(value) } });
            let path = format!("/{secret}:addVersion");
            let add = |expected: &[&str]| manager.call(&path, Some(&version), expected);
            if add(&["NOT_FOUND"])?.is_none() {
                let new = json!({ "replication": { "automatic": {} } });
                let path = format!("?secretId={secret}");
                manager.call(&path, Some(&new), &["ALREADY_EXISTS"])?;
                add(&[])?;
            }
            Ok(())
        }
    };
    write().with_context(|| format!("cannot write {store}"))
}
