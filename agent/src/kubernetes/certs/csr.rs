//! A kubelet's renewal through the CSR API. The request carries the certificate to be renewed in
//! an annotation, so that the approver needs no list of hosts.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rcgen::KeyPair;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::x509::{Certificate, LEAF_LIFE};
use super::{decode, encode};
use crate::kubernetes::api::{Api, escape};
use crate::kubernetes::retry::jitter;

pub const PATH: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const RENEWS: &str = "kbuild/renews";
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Client,
    Serving,
}

impl Purpose {
    pub fn of_certificate(name: &str) -> Option<Self> {
        match name {
            "kubelet-client" => Some(Self::Client),
            "kubelet-server" => Some(Self::Serving),
            _ => None,
        }
    }

    fn signer(self) -> &'static str {
        match self {
            Self::Client => "kubernetes.io/kube-apiserver-client-kubelet",
            Self::Serving => "kubernetes.io/kubelet-serving",
        }
    }

    pub fn usages(self) -> [&'static str; 2] {
        match self {
            Self::Client => ["digital signature", "client auth"],
            Self::Serving => ["digital signature", "server auth"],
        }
    }
}

/// A CertificateSigningRequest, kept whole because updates send it back.
#[derive(Clone, Deserialize)]
pub struct Csr(pub Value);

impl Csr {
    pub fn new(purpose: Purpose, current: &Certificate, request: &str) -> Self {
        Self(json!({
            "apiVersion": "certificates.k8s.io/v1",
            "kind": "CertificateSigningRequest",
            "metadata": { "generateName": "kbuild-", "annotations": { RENEWS: current.pem() } },
            "spec": {
                "request": encode(request.as_bytes()),
                "signerName": purpose.signer(),
                "usages": purpose.usages(),
                "expirationSeconds": LEAF_LIFE.whole_seconds(),
            },
        }))
    }

    pub fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn path(&self) -> String {
        format!("{PATH}/{}", escape(self.name()))
    }

    pub fn purpose(&self) -> Option<Purpose> {
        let mut all = [Purpose::Client, Purpose::Serving].into_iter();
        all.find(|purpose| self.0["spec"]["signerName"] == purpose.signer())
    }

    pub fn attached(&self) -> Option<&str> {
        self.0["metadata"]["annotations"][RENEWS].as_str()
    }

    pub fn issued(&self) -> Option<&str> {
        self.0["status"]["certificate"].as_str()
    }

    /// `None` while it is pending; else approval, or why not.
    pub fn decision(&self) -> Option<Result<(), &str>> {
        let conditions = self.0["status"]["conditions"].as_array()?;
        let find = |kind: &str| conditions.iter().find(|one| one["type"] == kind);
        match find("Denied").or_else(|| find("Failed")) {
            Some(refusal) => Some(Err(refusal["message"]
                .as_str()
                .unwrap_or("no reason given"))),
            None => find("Approved").map(|_| Ok(())),
        }
    }
}

pub fn renew(
    api: &Api,
    purpose: Purpose,
    current: &Certificate,
    key: &KeyPair,
) -> Result<Certificate> {
    let request = Csr::new(purpose, current, &current.claims()?.request(key)?);
    let mut csr: Csr = api.write(Method::POST, PATH, &request.0)?.json()?;
    let (started, name) = (Instant::now(), csr.name().to_owned());
    loop {
        match (csr.decision(), csr.issued()) {
            (Some(Err(why)), _) => bail!("request {name} was refused: {why}"),
            (Some(Ok(())), Some(issued)) => return Certificate::first(&decode(issued)?),
            _ if started.elapsed() > PATIENCE => {
                bail!(
                    "nothing answered request {name} in {PATIENCE:?}; look at `kbuild-agent control` on the control plane"
                )
            }
            _ => std::thread::sleep(jitter(Duration::from_millis(100) + started.elapsed() / 2)),
        }
        let read = api.fetch(&csr.path()).and_then(|reply| reply.json());
        csr = read.with_context(|| format!("cannot follow request {name}"))?;
    }
}
