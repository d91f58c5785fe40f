//! The keys that are each platform's own in `[providers.PLATFORM]`.

use std::collections::BTreeMap;

use kbuild_formats::Format;
use kbuild_publish::{Api, aws, azure, cloudstack, gce, http, nutanix, oci, openstack, vsphere};

use crate::cluster::{CacheUrl, ForeignName, Invalid, Platform, StoreEndpoint};
use crate::spec::reader::{At, Field, Table};

/// Gives the settings for one region, or for a platform that has none.
pub type Account<'d> = Box<dyn Fn(Option<&str>) -> Api + 'd>;

/// Whether its table has a key with no default.
pub fn needs_table(platform: Platform) -> bool {
    use Platform::*;
    matches!(platform, Azure | Gce | Http | Oci)
}

/// `None` if the platform has no API, or a key was refused.
pub fn read<'d>(platform: Platform, table: &mut Table<'d>) -> Option<Account<'d>> {
    let everywhere = |api: Api| -> Account<'d> { Box::new(move |_| api.clone()) };
    match platform {
        Platform::Aws => Some(aws(table)),
        Platform::Azure => azure(table),
        Platform::Cloudstack => Some(cloudstack(table)),
        Platform::Gce => gce(table).map(everywhere),
        Platform::Http => http(table).map(everywhere),
        Platform::Nutanix => Some(everywhere(nutanix(table))),
        Platform::Oci => oci(table).map(everywhere),
        Platform::Openstack => Some(openstack(table)),
        Platform::Vsphere => Some(everywhere(vsphere(table))),
        _ => None,
    }
}

fn aws<'d>(table: &mut Table<'d>) -> Account<'d> {
    let (endpoint, tags) = (url(table, "endpoint"), texts(table, "tags"));
    let keys = table.field("kms_key");
    let arns: Vec<ForeignName> = match &keys {
        Some(field) if field.value.is_array() => field.read().unwrap_or_default(),
        field => Vec::from_iter(field.as_ref().and_then(Field::read)),
    };
    Box::new(move |region| {
        let key = arns.iter().find(|arn| arn.split(':').nth(3) == region);
        let region = region.unwrap_or_default().to_owned();
        if let Some(field) = keys.as_ref().filter(|_| key.is_none() && !arns.is_empty()) {
            field.place.refuse(
                format!("no key is given for {region}"),
                format!("list one ARN per region, as in [\"arn:aws:kms:{region}:ACCOUNT:key/ID\"]"),
            );
        }
        Api::Aws(aws::Settings {
            region,
            endpoint: endpoint.clone(),
            kms_key: key.map(ToString::to_string),
            tags: tags.clone(),
        })
    })
}

fn azure<'d>(table: &mut Table) -> Option<Account<'d>> {
    let settings = azure::Settings {
        subscription: name(table, "subscription"),
        gallery: name(table, "gallery"),
        endpoint: url(table, "endpoint"),
        resource_group: required(table, "resource_group", "\"images\"")?,
        location: String::new(),
    };
    Some(Box::new(move |location| {
        Api::Azure(azure::Settings {
            location: location.unwrap_or_default().to_owned(),
            ..settings.clone()
        })
    }))
}

fn cloudstack<'d>(table: &mut Table) -> Account<'d> {
    let settings = cloudstack::Settings {
        endpoint: url(table, "endpoint"),
        ca_file: table.optional("ca_file"),
        profile: name(table, "profile"),
        project: name(table, "project"),
        hypervisor: word(table, "hypervisor", &["kvm", "vmware", "xenserver"]).map(Into::into),
        os_type: name(table, "os_type"),
        zone: String::new(),
    };
    Box::new(move |zone| {
        Api::Cloudstack(cloudstack::Settings {
            zone: zone.unwrap_or_default().to_owned(),
            ..settings.clone()
        })
    })
}

fn gce(table: &mut Table) -> Option<Api> {
    let project = required(table, "project", "\"my-project\"");
    Some(Api::Gce(gce::Settings {
        storage_location: name(table, "storage_location"),
        endpoint: url(table, "endpoint"),
        bucket: required(table, "bucket", "\"my-images\"")?,
        project: project?,
    }))
}

fn http(table: &mut Table) -> Option<Api> {
    let upload = table.field("upload").and_then(|field| {
        match field.read::<&str>()?.starts_with("http") && field.as_written().contains("://") {
            true => field.read::<StoreEndpoint>().map(|url| url.to_string()),
            false => field.read::<CacheUrl>().map(|url| url.to_string()),
        }
    });
    let format = format(table, |format| format != Format::Oci);
    let url: StoreEndpoint = table.required("url", "\"https://images.example.com\"")?;
    Some(Api::Http(http::Settings {
        url: url.to_string(),
        upload,
        format,
    }))
}

fn nutanix(table: &mut Table) -> Api {
    let clusters: Vec<ForeignName> = table.or_default("clusters");
    Api::Nutanix(nutanix::Settings {
        endpoint: server(table),
        ca_file: table.optional("ca_file"),
        clusters: clusters.iter().map(ToString::to_string).collect(),
    })
}

fn oci(table: &mut Table) -> Option<Api> {
    let (endpoint, container_disk) = (url(table, "endpoint"), table.or("container_disk", false));
    let format = format(table, |format| {
        !container_disk || matches!(format, Format::Raw | Format::Qcow2)
    });
    let given: At<&str> = table.required("repository", "\"registry.example.com/nodes\"")?;
    let repository = given.value.trim_start_matches("oci://");
    let path = repository.split_once('/').map_or("", |(_, path)| path);
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "._-/".contains(c);
    if path.is_empty() || !path.chars().all(is_plain) || parse_host(repository).is_err() {
        let remedy = "write \"HOST/NAME\" in lower case, with no scheme, user or tag";
        given.place.refuse("this is not a repository", remedy);
    }
    Some(Api::Oci(oci::Settings {
        repository: repository.to_owned(),
        endpoint,
        format,
        container_disk,
    }))
}

fn openstack<'d>(table: &mut Table) -> Account<'d> {
    let settings = openstack::Settings {
        cloud: name(table, "cloud"),
        endpoint: url(table, "endpoint"),
        format: word(table, "format", &["qcow2", "raw"]).map(Into::into),
        properties: texts(table, "properties"),
        region: None,
    };
    Box::new(move |region| {
        Api::Openstack(openstack::Settings {
            region: region.map(Into::into),
            ..settings.clone()
        })
    })
}

fn vsphere(table: &mut Table) -> Api {
    Api::Vsphere(vsphere::Settings {
        endpoint: server(table),
        ca_file: table.optional("ca_file"),
        datacenter: name(table, "datacenter"),
        folder: name(table, "folder"),
        resource_pool: name(table, "resource_pool"),
        datastore: name(table, "datastore"),
        network: name(table, "network"),
    })
}

fn name(table: &mut Table, key: &'static str) -> Option<String> {
    table.optional::<ForeignName>(key).map(|it| it.to_string())
}

fn required(table: &mut Table, key: &'static str, example: &str) -> Option<String> {
    let name: ForeignName = table.required(key, example)?;
    Some(name.to_string())
}

fn url(table: &mut Table, key: &'static str) -> Option<String> {
    let url: StoreEndpoint = table.optional(key)?;
    Some(url.to_string())
}

/// A URL, or a host alone.
fn server(table: &mut Table) -> Option<String> {
    let At { value, place }: At<&str> = table.optional("endpoint")?;
    place.check(match value.contains("://") {
        true => value.parse(),
        false => parse_host(value),
    })?;
    Some(value.trim_end_matches('/').to_owned())
}

fn parse_host(text: &str) -> Result<StoreEndpoint, Invalid> {
    format!("https://{text}").parse()
}

fn word<'w>(table: &mut Table, key: &'static str, known: &[&'w str]) -> Option<&'w str> {
    let At { value, place }: At<&str> = table.optional(key)?;
    let found = known.iter().find(|it| it.eq_ignore_ascii_case(value));
    let unknown = || Invalid::unknown(value, &format!("a usable {key}"), known);
    place.check(found.copied().ok_or_else(unknown))
}

fn format(table: &mut Table, fits: impl Fn(Format) -> bool) -> Format {
    let fitting = Format::ALL.into_iter().filter(|format| fits(*format));
    let names = Vec::from_iter(fitting.map(Format::name));
    let chosen = word(table, "format", &names);
    let found = Format::ALL.into_iter().find(|it| Some(it.name()) == chosen);
    found.unwrap_or(Format::Qcow2)
}

fn texts(table: &mut Table, key: &'static str) -> BTreeMap<String, String> {
    let all: BTreeMap<ForeignName, &str> = table.map(key, Field::read);
    (all.iter()
        .map(|(name, text)| (name.to_string(), text.to_string())))
    .collect()
}
