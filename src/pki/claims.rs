//! What a certificate says of its holder.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, bail};
use x509_parser::prelude::{AttributeTypeAndValue, GeneralName, X509Certificate};

use crate::cluster::Address;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claims {
    pub common_name: String,
    pub organization: Option<String>,
    pub usage: Usage,
    pub names: BTreeSet<Address>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Server,
    Client,
    Both,
}

impl Claims {
    pub(super) fn of(certificate: &X509Certificate) -> Result<Self> {
        let text = |value: &AttributeTypeAndValue| value.as_str().map(str::to_owned);
        let subject = certificate.subject();
        let common_name = subject.iter_common_name().next().map(text).transpose()?;
        let organization = subject.iter_organization().next().map(text).transpose()?;
        let usage = certificate.extended_key_usage()?;
        let usage = match usage.map(|usage| (usage.value.server_auth, usage.value.client_auth)) {
            Some((true, false)) => Usage::Server,
            Some((false, true)) => Usage::Client,
            Some((true, true)) | None => Usage::Both,
            Some((false, false)) => bail!("it is for neither servers nor clients"),
        };
        let extension = certificate.subject_alternative_name()?;
        let names = extension.iter().flat_map(|all| &all.value.general_names);
        let names = names.filter_map(|name| match *name {
            GeneralName::DNSName(name) => name.parse().ok().map(Address::Dns),
            GeneralName::IPAddress(bytes) => <[u8; 4]>::try_from(bytes)
                .map(IpAddr::from)
                .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
                .ok()
                .map(Address::Ip),
            _ => None,
        });
        Ok(Self {
            common_name: common_name.unwrap_or_default(),
            organization,
            usage,
            names: names.collect(),
        })
    }
}
