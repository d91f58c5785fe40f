use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, PublicKeyData};
use time::Duration;

use super::x509::{Claims, Name, Signer};
use super::*;
use crate::kubernetes::{LIVE_DIR, SEED_DIR, under};

pub struct Ca {
    pub certificate: Certificate,
    key: String,
}

impl Ca {
    pub fn new(days: i64) -> Self {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = days_from_now(days);
        let pem = params.self_signed(&key).unwrap().pem();
        Self {
            certificate: Certificate::first(pem.as_bytes()).unwrap(),
            key: key.serialize_pem(),
        }
    }

    pub fn issue(&self, claims: &Claims, key: &KeyPair, days_ago: i64) -> Certificate {
        let own_key = KeyPair::from_pem(&self.key).unwrap();
        let signer = Signer::new(std::slice::from_ref(&self.certificate), own_key).unwrap();
        signer
            .sign(
                claims,
                &key.subject_public_key_info(),
                days_from_now(-days_ago),
            )
            .unwrap()
    }
}

pub fn days_from_now(days: i64) -> OffsetDateTime {
    OffsetDateTime::now_utc() + Duration::days(days)
}

pub fn serving(node: &str, address: &str) -> Claims {
    Claims {
        common_name: Some(format!("system:node:{node}")),
        organization: Some("system:nodes".into()),
        names: [Name::Dns(node.into()), Name::Ip(address.parse().unwrap())].into(),
        is_server: true,
        is_client: false,
    }
}

#[test]
fn only_a_renewal_stands_for_its_seed() {
    let (ca, key, claims) = (
        Ca::new(3650),
        KeyPair::generate().unwrap(),
        serving("a", "192.0.2.1"),
    );
    let seed = ca.issue(&claims, &key, 100);
    let by_successor = Ca::new(3650).issue(&claims, &key, 0);
    for (live, expected) in [
        (seed.clone(), true),
        (ca.issue(&claims, &key, 0), true),
        (ca.issue(&claims, &key, 200), false),
        (ca.issue(&claims, &key, -300), false),
        (ca.issue(&claims, &KeyPair::generate().unwrap(), 0), false),
        (ca.issue(&serving("a", "192.0.2.2"), &key, 0), false),
        (by_successor.clone(), false),
    ] {
        assert_eq!(stands_for(&live, &seed, days_from_now(0)), expected);
    }
    assert!(stands_for(&by_successor, &seed, days_from_now(300)));
}

#[test]
fn renewal_is_due_in_the_last_third() {
    let leaf = Ca::new(3650).issue(&serving("a", "192.0.2.1"), &KeyPair::generate().unwrap(), 0);
    let due = [-10, 0, 242, 244, 400].map(|days| is_due(&leaf, days_from_now(days)));
    assert_eq!(due, [false, false, false, true, true]);
}

/// A host with the CA's key second in its bundle, and a leaf of this age.
fn host(ca: &Ca, days_ago: i64) -> (tempfile::TempDir, Certificate) {
    let root = tempfile::tempdir().unwrap();
    let seeds = under(root.path(), SEED_DIR);
    fs_err::create_dir_all(&seeds).unwrap();
    let key = KeyPair::generate().unwrap();
    let seed = ca.issue(&serving("a", "2001:db8::1"), &key, days_ago);
    for (file, text) in [
        (
            "ca.crt",
            Ca::new(3650).certificate.pem() + &ca.certificate.pem(),
        ),
        ("ca.key", ca.key.clone()),
        (
            "leaf.crt",
            format!("\u{feff}{}", seed.pem().replace('\n', "\r\n")),
        ),
        ("leaf.key", key.serialize_pem()),
        ("stray.crt", "not a certificate".into()),
    ] {
        fs_err::write(seeds.join(file), text).unwrap();
    }
    (root, seed)
}

#[test]
fn a_host_with_the_ca_key_renews_by_itself() {
    let (root, seed) = host(&Ca::new(3650), 300);
    let (root, pki) = (root.path(), Pki::new(root.path()));
    sync(root, &|_| ()).unwrap();
    assert_eq!(
        (pki.live("leaf"), pki.live("ca")),
        (Some(seed.clone()), None)
    );

    renew(root, false, &|_| ()).unwrap();
    let renewed = pki.live("leaf").unwrap();
    assert!(renewed.not_before <= days_from_now(-1) && renewed.not_after > days_from_now(364));
    let expiry = certificate_expiry(root).unwrap();
    assert_eq!(Vec::from_iter(expiry.keys()), ["ca", "leaf"]);
    assert_eq!(expiry["leaf"], renewed.not_after.unix_timestamp());

    sync(root, &|_| ()).unwrap();
    renew(root, false, &|_| ()).unwrap();
    assert_eq!(pki.live("leaf").unwrap(), renewed);
    renew(root, true, &|_| ()).unwrap();
    assert_ne!(pki.live("leaf").unwrap(), renewed);

    fs_err::write(under(root, LIVE_DIR).join("leaf.crt"), "").unwrap();
    sync(root, &|_| ()).unwrap();
    assert_eq!(pki.live("leaf").unwrap(), seed);
}

#[test]
fn nothing_outlives_its_ca() {
    let ca = Ca::new(100);
    let (root, _) = host(&ca, 300);
    renew(root.path(), false, &|_| ()).unwrap();
    assert_eq!(
        Pki::new(root.path()).live("leaf").unwrap().not_after,
        ca.certificate.not_after
    );
}

#[test]
fn a_failed_renewal_names_its_cause() {
    let cause = |root: &Path| format!("{:#}", renew(root, false, &|_| ()).unwrap_err());
    let (root, _) = host(&Ca::new(10), 300);
    assert!(cause(root.path()).contains("leaf: it cannot outlive ca"));

    let (root, _) = host(&Ca::new(3650), 300);
    fs_err::remove_file(under(root.path(), SEED_DIR).join("ca.key")).unwrap();
    assert!(cause(root.path()).contains("leaf: this host lacks the key of ca"));
}

#[test]
fn going_back_to_an_old_key_finds_its_renewal() {
    let ca = Ca::new(3650);
    let (root, expired) = host(&ca, 400);
    let (root, pki) = (root.path(), Pki::new(root.path()));
    renew(root, false, &|_| ()).unwrap();
    let renewed = pki.live("leaf").unwrap();

    let reissued = ca.issue(
        &serving("a", "2001:db8::2"),
        &KeyPair::generate().unwrap(),
        0,
    );
    for (seed, in_use) in [(&reissued, &reissued), (&expired, &renewed)] {
        fs_err::write(under(root, SEED_DIR).join("leaf.crt"), seed.pem()).unwrap();
        sync(root, &|_| ()).unwrap();
        assert_eq!(pki.live("leaf").as_ref(), Some(in_use));
    }
}
