//! Answers kubelets' requests. A node gets what a certificate of its own already says, and no more;
//! a machine with a join token gets what [`Admission`] allows.
//!
//! It signs before it approves, which keeps the controller manager from signing: that one backdates
//! by five minutes only. All other requests are left for other approvers.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use reqwest::Method;
use serde_json::json;
use time::OffsetDateTime;

use super::admission::Admission;
use crate::kubernetes::api::Api;
use crate::kubernetes::certs::csr::{self, Csr, NODES_GROUP, Purpose};
use crate::kubernetes::certs::x509::{Certificate, Request};
use crate::kubernetes::certs::{Pki, encode};
use crate::kubernetes::retry::Retry;
use crate::kubernetes::watch::{Event, follow};
use crate::kubernetes::{JOIN_GROUP, Log};

pub fn run(root: &Path, api: &Api, admission: &Admission, log: Log) -> ! {
    let pki = Pki::new(root);
    // One request that cannot be settled must not hold up the rest. Its node asks again.
    let settle = |csr: Csr| {
        let name = csr.name().to_owned();
        match settle(api, &pki, admission, csr) {
            Ok(None) => {}
            Ok(Some(outcome)) => log(&format!("request {name}: {outcome}")),
            Err(error) => log(&format!("cannot answer request {name}: {error:#}")),
        }
    };
    follow(
        api,
        csr::PATH,
        Retry::new("certificate requests", log),
        |event| match event {
            Event::Listed(all) => all.into_iter().for_each(settle),
            Event::Changed(csr) => settle(csr),
            Event::Deleted(_) => {}
        },
    )
}

/// Says what it did, if anything.
fn settle(api: &Api, pki: &Pki, admission: &Admission, mut csr: Csr) -> Result<Option<String>> {
    let pool = csr
        .groups()
        .find_map(|group| group.strip_prefix(JOIN_GROUP));
    let is_ours = (pool.is_some() || csr.attached().is_some()) && csr.decision().is_none();
    let Some(purpose) = csr.purpose().filter(|_| is_ours) else {
        return Ok(None);
    };
    let now = OffsetDateTime::now_utc();
    let (judged, reason, grounds) = match pool {
        Some(pool) => (
            admission.judge(&csr, purpose, pool)?,
            "KbuildJoin",
            format!("it fits the pool {pool}"),
        ),
        None => (
            judge(&csr, purpose, &pki.bundle("ca")?, now),
            "KbuildRenewal",
            "it renews the requester's own certificate".into(),
        ),
    };
    let (verdict, message) = match judged {
        Ok(request) => {
            if csr.issued().is_none() && pki.has_key("ca") {
                let signed = pki.signer("ca")?.sign(&request.claims, &request.key, now)?;
                csr.0["status"]["certificate"] = encode(signed.pem().as_bytes()).into();
                match update(api, &csr, "status")? {
                    Some(updated) => csr = updated,
                    None => return Ok(None),
                }
            }
            ("Approved", grounds)
        }
        Err(cause) => ("Denied", format!("{cause:#}")),
    };
    csr.0["status"]["conditions"] =
        json!([{ "type": verdict, "status": "True", "reason": reason, "message": message }]);
    Ok(update(api, &csr, "approval")?.map(|_| format!("{verdict}: {message}")))
}

/// `None` if the request has changed or gone since it was judged.
fn update(api: &Api, csr: &Csr, part: &str) -> Result<Option<Csr>> {
    let reply = api.write(Method::PUT, &format!("{}/{part}", csr.path()), &csr.0)?;
    (![404, 409].contains(&reply.status))
        .then(|| reply.json())
        .transpose()
}

/// What to sign, or why not. The API server, not the requester, fills in `username` and `groups`.
fn judge(csr: &Csr, purpose: Purpose, cas: &[Certificate], now: OffsetDateTime) -> Result<Request> {
    let user = csr.0["spec"]["username"].as_str().unwrap_or_default();
    ensure!(
        user.starts_with("system:node:") && csr.groups().any(|group| group == NODES_GROUP),
        "the requester is not a node"
    );
    let request = csr.request(purpose)?;

    let attached = Certificate::first(csr.attached().unwrap_or_default().as_bytes());
    let attached = attached.context("the attached certificate is unreadable")?;
    ensure!(
        attached.is_signed_by_any(cas),
        "the cluster's CA did not sign the attached certificate"
    );
    ensure!(
        now < attached.not_after,
        "the attached certificate has expired; deliver a new one with `kbuild reapply`"
    );
    let held = attached
        .claims()
        .context("the attached certificate is no kubelet's")?;
    ensure!(
        held.common_name.as_deref() == Some(user)
            && held.organization.as_deref() == Some(NODES_GROUP),
        "the attached certificate is not the requester's"
    );
    let is_serving = purpose == Purpose::Serving;
    ensure!(
        (held.is_server, held.is_client) == (is_serving, !is_serving),
        "the attached certificate has another purpose"
    );

    ensure!(
        request.claims == held,
        "it asks for other names than the attached certificate has"
    );
    Ok(request)
}

#[cfg(test)]
mod tests {
    use rcgen::KeyPair;

    use super::*;
    use crate::kubernetes::certs::tests::{Ca, days_from_now, serving};
    use crate::kubernetes::certs::x509::Claims;

    #[test]
    fn a_node_gets_only_what_it_has() {
        let (ca, key) = (Ca::new(3650), KeyPair::generate().unwrap());
        let (own, other) = (serving("a", "192.0.2.1"), serving("b", "192.0.2.2"));
        let csr = |attached: &Certificate, asked: &Claims| {
            let mut csr = Csr::new(
                Purpose::Serving,
                Some(attached),
                &asked.request(&key).unwrap(),
            );
            csr.0["spec"]["username"] = "system:node:a".into();
            csr.0["spec"]["groups"] = json!([NODES_GROUP]);
            csr
        };
        let held = ca.issue(&own, &key, 0);
        let edited = |field: &str, value| {
            let mut csr = csr(&held, &own);
            csr.0["spec"][field] = value;
            csr
        };
        let cas = [Ca::new(3650).certificate, ca.certificate.clone()];
        let judge = |csr: &Csr| judge(csr, Purpose::Serving, &cas, days_from_now(0));
        assert_eq!(judge(&csr(&held, &own)).unwrap().claims, own);

        let client = Claims {
            is_server: false,
            is_client: true,
            ..own.clone()
        };
        let master = Claims {
            organization: Some("system:masters".into()),
            ..own.clone()
        };
        for (csr, cause) in [
            (csr(&held, &other), "other names"),
            (csr(&held, &serving("a", "192.0.2.2")), "other names"),
            (csr(&held, &master), "other names"),
            (
                csr(&ca.issue(&other, &key, 0), &other),
                "not the requester's",
            ),
            (
                csr(&Ca::new(3650).issue(&own, &key, 0), &own),
                "did not sign",
            ),
            (csr(&ca.issue(&own, &key, 400), &own), "expired"),
            (csr(&ca.issue(&client, &key, 0), &client), "another purpose"),
            (csr(&ca.certificate, &own), "no kubelet's"),
            (edited("username", json!("alice")), "not a node"),
            (edited("groups", json!([])), "not a node"),
            (
                edited("usages", json!(["digital signature", "client auth"])),
                "other usages",
            ),
            (edited("request", json!("AAAA")), "unusable"),
        ] {
            let said = format!("{:#}", judge(&csr).err().unwrap());
            assert!(said.contains(cause), "{said}");
        }
    }
}
