//! The least that a pool's nodes must be allowed in the store: to read their pointer and objects,
//! and to write their status. They list and delete nothing, and see no other pool. Seats also
//! keep the record of their first start.

use anyhow::{Context, Result, bail, ensure};
use kbuild_agent::pull::Layout;
use kbuild_cache::bucket::aws::Partition;
use serde_json::{Value, json};

use crate::cluster::{Cluster, Pool, Pull};
use crate::kubernetes::seats;

const AZURE_BLOBS: &str = "Microsoft.Storage/storageAccounts/blobServices/containers/blobs";

/// Whole keys in a bucket. The folders end in `/`.
struct Places<'a> {
    bucket: &'a str,
    pointer: String,
    objects: String,
    statuses: String,
    /// Only for a pool with seats.
    seats: Option<String>,
}

/// In the form that the store's own tools take. `member` is who gets the rights, on GCS.
pub fn of_pool(cluster: &Cluster, pool: &Pool, member: Option<&str>) -> Result<Value> {
    let pull = cluster.pull.as_ref().context("the spec has no [pull]")?;
    let has_seats = !seats::of(cluster, pool).is_empty();
    of(
        pull,
        &Layout::new(&cluster.name, &pool.name),
        has_seats,
        member,
    )
}

fn of(pull: &Pull, layout: &Layout, has_seats: bool, member: Option<&str>) -> Result<Value> {
    let Some((scheme, rest)) = pull.url.split_once("://") else {
        bail!(
            "{} is a folder, which takes no policy; let nodes write only {} in it",
            pull.url,
            layout.statuses()
        );
    };
    let (rest, settings) = rest.split_once('?').unwrap_or((rest, ""));
    let setting = |name| settings.split('&').find_map(|one| one.strip_prefix(name));
    // Each policy language has marks of its own, such as `*` and `$`, that would widen the rights.
    ensure!(
        (rest.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte)),
        "a policy cannot name this store; keep its URL to letters, digits and `/._-`"
    );
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    let parts = prefix.split('/').filter(|part| !part.is_empty());
    let prefix = String::from_iter(parts.flat_map(|part| [part, "/"]));
    let places = Places {
        bucket,
        pointer: format!("{prefix}{}", layout.pointer()),
        objects: format!("{prefix}{}/", layout.objects()),
        statuses: format!("{prefix}{}/", layout.statuses()),
        seats: has_seats.then(|| format!("{prefix}{}/", layout.seats())),
    };
    let title = format!("kbuild-{}-{}", layout.cluster, layout.pool);
    match scheme {
        "s3" => {
            let region = pull.region.as_deref().or(setting("region="));
            Ok(s3(&places, region.unwrap_or_default()))
        }
        "gs" => Ok(gcs(&places, member.unwrap_or("serviceAccount:EMAIL"))),
        "az" => Ok(azure(
            &places,
            &title,
            setting("account=").unwrap_or("ACCOUNT"),
        )),
        _ => bail!("{scheme}:// stores cannot serve pull mode"),
    }
}

fn s3(places: &Places, region: &str) -> Value {
    let partition = Partition::of(region).name;
    let arn = |key: &str, rest| format!("arn:{partition}:s3:::{}/{key}{rest}", places.bucket);
    let with_seats = |mut own: Vec<String>| {
        own.extend(places.seats.iter().map(|folder| arn(folder, "*")));
        own
    };
    json!({
        "Version": "2012-10-17",
        "Statement": [
            {
                "Sid": "ReadConfig",
                "Effect": "Allow",
                "Action": ["s3:GetObject"],
                "Resource": with_seats(vec![arn(&places.pointer, ""), arn(&places.objects, "*")]),
            },
            {
                "Sid": "WriteStatus",
                "Effect": "Allow",
                "Action": ["s3:PutObject"],
                "Resource": with_seats(vec![arn(&places.statuses, "*")]),
            },
        ],
    })
}

fn gcs(places: &Places, member: &str) -> Value {
    let name = |key: &str| format!("\"projects/_/buckets/{}/objects/{key}\"", places.bucket);
    let below = |folder| format!("resource.name.startsWith({})", name(folder));
    let binding = |role: &str, title: &str, expression: String| {
        let condition = json!({ "title": title, "expression": expression });
        json!({ "role": role, "members": [member], "condition": condition })
    };
    let readable = format!(
        "resource.name == {} || {}",
        name(&places.pointer),
        below(&places.objects)
    );
    let writable = std::iter::once(&places.statuses).chain(&places.seats);
    let writable = Vec::from_iter(writable.map(|it| below(it))).join(" || ");
    json!({
        "version": 3,
        "bindings": [
            binding("roles/storage.objectViewer", "Read config", readable),
            // Replacing an object there takes the right to delete it.
            binding("roles/storage.objectUser", "Write status", writable),
        ],
    })
}

/// A role of its own, because the built-in ones that write blobs may also delete the container,
/// which no condition restrains.
fn azure(places: &Places, title: &str, account: &str) -> Value {
    let path = |test: &str, key: &str| format!("@Resource[{AZURE_BLOBS}:path] {test} '{key}'");
    let only = |action: &str, paths: String| {
        format!("((!(ActionMatches{{'{AZURE_BLOBS}/{action}'}})) OR ({paths}))")
    };
    let readable = [
        path("StringEquals", &places.pointer),
        path("StringStartsWith", &places.objects),
    ];
    let or_seats = |own: &[String]| {
        let seats = places.seats.iter().map(|it| path("StringStartsWith", it));
        Vec::from_iter(own.iter().cloned().chain(seats)).join(" OR ")
    };
    let condition = [
        only("read", or_seats(&readable)),
        only(
            "write",
            or_seats(&[path("StringStartsWith", &places.statuses)]),
        ),
    ];
    let account = format!(
        "/subscriptions/SUBSCRIPTION/resourceGroups/GROUP\
                   /providers/Microsoft.Storage/storageAccounts/{account}"
    );
    json!({
        "roleDefinition": {
            "Name": title,
            "Description": "Read config and write status",
            "Actions": [],
            "DataActions": [format!("{AZURE_BLOBS}/read"), format!("{AZURE_BLOBS}/write")],
            "AssignableScopes": [account],
        },
        "roleAssignment": {
            "role": title,
            "scope": format!("{account}/blobServices/default/containers/{}", places.bucket),
            "condition": condition.join(" AND "),
            "conditionVersion": "2.0",
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Span;

    fn policy(url: &str, region: &str) -> Result<String> {
        let pull = Pull {
            url: url.parse().unwrap(),
            endpoint: None,
            region: region.parse().ok(),
            interval: Span::minutes(1),
            trial_folder: None,
        };
        Ok(of(&pull, &Layout::new("c", "web"), false, None)?.to_string())
    }

    #[test]
    fn each_store_is_told_the_pools_own_keys() {
        let folder = "clusters/c/pools/web";
        let s3 = policy("s3://b", "cn-north-1").unwrap();
        assert!(s3.contains(&format!("\"arn:aws-cn:s3:::b/{folder}/status/*\"")));
        let gcs = policy("gs://b/x/y/", "").unwrap();
        let name = format!("projects/_/buckets/b/objects/x/y/{folder}");
        assert!(gcs.contains(&format!(r#"resource.name == \"{name}/pointer\" || "#)));
        assert!(gcs.contains(&format!(r#"startsWith(\"{name}/status/\")"#)));
        let azure = policy("az://b/x?account=ours", "").unwrap();
        let write = format!("write'}})) OR (@Resource[{AZURE_BLOBS}:path] StringStartsWith");
        assert!(azure.contains(&format!("{write} 'x/{folder}/status/'))\"")));
        assert!(azure.contains("/ours/blobServices/default/containers/b\""));
    }

    #[test]
    fn a_url_cannot_widen_the_rights() {
        for url in ["s3://b/*", "gs://b/\")||true", "az://b/'", "/mnt/store"] {
            assert!(policy(url, "").is_err(), "{url}");
        }
    }
}
