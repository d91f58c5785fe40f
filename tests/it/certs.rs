//! `kbuild certs`, as far as it goes without a cluster.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use age::secrecy::ExposeSecret;
use age::x25519::Identity;
use kbuild::pki::rotation::{self, Journal, Rotation, Stage};
use kbuild::pki::{self, Claims, Kind, Reason, Usage, Wanted};
use kbuild::plan::Checkout;
use kbuild::secrets::{Access, Editor, Name, NewSecret, Secret, Secrets};
use kbuild_agent::Origin;
use kbuild_store::Silent;
use serde_json::Value;
use time::{Duration, OffsetDateTime};

use crate::artifacts::{SPEC, changed, files_under};
use crate::support::{Project, Ran, shell};

fn issued() -> Project {
    let project = Project::new(SPEC);
    project.kbuild(&["build", "cert/"]).ok();
    project
}

fn row(project: &Project, name: &str) -> Value {
    let list = project.kbuild(&["certs", "list", "--json"]).ok().json();
    let mut rows = list["certificates"].as_array().unwrap().iter();
    rows.find(|row| row["name"] == name).unwrap().clone()
}

fn access<'a>(dir: &'a Path, key_file: &'a Path) -> Access<'a> {
    Access {
        dir,
        cluster: "demo",
        recipients: &[],
        key_file: Some(key_file),
    }
}

/// A CA, a certificate of it, the service account key and a join token.
fn wanted() -> [Wanted; 4] {
    let claims = Claims {
        common_name: "a".into(),
        organization: None,
        usage: Usage::Client,
        names: BTreeSet::new(),
    };
    let ca = rotation::cluster_ca();
    [
        ("cert/ca", Kind::Ca { common_name: "ca" }),
        ("cert/a", Kind::Leaf { ca, claims }),
        ("cert/sa", Kind::KeyPair),
        ("join-token/web", Kind::JoinToken),
    ]
    .map(|(name, kind)| Wanted {
        name: name.parse().unwrap(),
        kind,
    })
}

fn checkout(secrets: &Secrets) -> Checkout {
    let journal = Journal::of(secrets).unwrap();
    Checkout {
        ca: journal.fingerprint(secrets),
        earlier_cas: journal.earlier,
        ..Checkout::default()
    }
}

fn is_behind(checkout: &Checkout, applied: &Checkout) -> bool {
    let origin = Origin {
        ca: applied.ca.clone(),
        ..Origin::default()
    };
    checkout.staleness(&origin).is_some()
}

/// A rotation in a project's secrets, with no cluster to roll it out to.
struct Rotating {
    dir: PathBuf,
    key: PathBuf,
    wanted: Vec<Wanted>,
    rotation: Rotation,
}

impl Rotating {
    fn new(project: &Project, wanted: &[Wanted], names: &[&str]) -> Self {
        let (dir, key) = (project.path("kbuild.secrets"), project.outside("key.txt"));
        let now = OffsetDateTime::now_utc();
        let secrets = pki::issue(wanted, access(&dir, &key), now, &Silent).unwrap();
        let names = names.iter().map(|name| name.parse().unwrap()).collect();
        Self {
            rotation: Rotation::of(&names, &secrets).unwrap(),
            wanted: wanted.to_vec(),
            dir,
            key,
        }
    }

    fn secrets(&self) -> Secrets {
        Secrets::read(&self.dir, "demo").unwrap()
    }

    /// Only notes the stage, as a run that is killed right then.
    fn begin(&self, stage: Stage) {
        let mut next = self.rotation.clone();
        next.stage = stage;
        let mut journal = Journal::of(&self.secrets()).unwrap();
        (journal.advance(Some(next), access(&self.dir, &self.key), &Silent)).unwrap();
    }

    fn enact(&self) {
        let (access, now) = (access(&self.dir, &self.key), OffsetDateTime::now_utc());
        rotation::enact(&self.wanted, access, now, &Silent).unwrap();
    }

    fn run(&self, stages: &[Stage]) {
        for stage in stages {
            self.begin(*stage);
            self.enact();
        }
    }
}

/// Puts the public halves of `keys` in the spec.
fn list_recipients(project: &Project, spec: &str, keys: &[&Identity]) {
    let keys = Vec::from_iter(keys.iter().map(|key| key.to_public().to_string()));
    let table = format!("[secrets]\nrecipients = {keys:?}\n");
    project.write("kbuild.toml", format!("{spec}\n{table}"));
}

fn act_as(project: &Project, key: &Identity) {
    project.write("../key.txt", key.to_string().expose_secret());
}

fn set_secret(project: &Project, name: &str, value: &str) -> Ran {
    project.write("value", value);
    project.kbuild(&["secret", "set", name, "--from-file", "value"])
}

#[test]
fn renewing_touches_only_what_is_named_and_never_starts_a_folder() {
    let new = Project::new(SPEC);
    assert_eq!(row(&new, "cert/ca")["due"], "not issued yet");
    for command in ["renew", "rotate"] {
        (new.kbuild(&["certs", command]).exits(1)).says(&["holds no secrets"]);
    }
    assert!(!new.path("kbuild.secrets").exists());

    let project = issued();
    let files = || files_under(&project.path("kbuild.secrets"));
    let before = files();
    (project.kbuild(&["certs", "renew", "ca"]).exits(2)).says(&["certs rotate"]);
    project.kbuild(&["certs", "rotate", "admin"]).exits(2);
    let names = ["certs", "renew", "apiserver", "cert/kubelet-client/w-1"];
    project.kbuild(&names).ok();
    assert_eq!(
        changed(&before, &files()),
        ["cert/apiserver/cp-1.toml", "cert/kubelet-client/w-1.toml"]
    );

    std::fs::remove_file(project.outside("key.txt")).unwrap();
    let admin = row(&project, "cert/admin");
    let left = admin["expires_at"].as_i64().unwrap() - OffsetDateTime::now_utc().unix_timestamp();
    assert_eq!(
        ((left + 3600) / 86_400, &admin["ca"]),
        (365, &"cert/ca".into())
    );
    let table = project.kbuild(&["certs", "list"]).ok().text();
    assert!(table.contains("cert/kubelet-server/w-2"), "{table}");
}

#[test]
fn a_renewal_is_due_ninety_days_ahead_unless_the_ca_ends_as_soon() {
    let project = Project::empty();
    let (dir, key) = (project.path("secrets"), project.outside("key.txt"));
    let (access, wanted) = (access(&dir, &key), &wanted()[..2]);
    let day = |days| OffsetDateTime::now_utc() + Duration::days(days);
    let renewals = |secrets: &Secrets, days| {
        let due = pki::due(wanted, secrets, day(days)).unwrap().into_iter();
        due.filter(|it| matches!(it.reason, Reason::Renewal(_)))
            .count()
    };
    let first = pki::issue(wanted, access, day(0), &Silent).unwrap();
    assert_eq!(
        [270, 280, 400].map(|days| renewals(&first, days)),
        [0, 1, 1]
    );
    for days in [400, 3600] {
        let renewed = pki::renew(wanted, &BTreeSet::new(), access, day(days), &Silent).unwrap();
        assert_eq!(renewals(&renewed, days), 0);
        assert!(pki::end_of(&renewed, &wanted[1].name).unwrap() > day(days));
    }
}

#[test]
fn each_stage_can_be_repeated_and_makes_earlier_checkouts_stale() {
    let project = Project::empty();
    let (dir, key) = (project.path("secrets"), project.outside("key.txt"));
    let (access, wanted, now) = (access(&dir, &key), wanted(), OffsetDateTime::now_utc());
    let first = pki::issue(&wanted, access, now, &Silent).unwrap();
    // What hosts have on record from before there were rotations.
    let certificate = &first.get(&wanted[0].name).unwrap().current().public;
    let text = String::from_iter(certificate.split_whitespace());
    let recorded = kbuild_store::Digest::of(text.as_bytes()).to_string();
    assert_eq!(checkout(&first).ca, Some(recorded));

    let rotated = wanted.iter().filter(|one| rotation::can_rotate(one));
    let names: BTreeSet<Name> = rotated.map(|one| one.name.clone()).collect();
    let mut rotation = Rotation::of(&names, &first).unwrap();
    let (mut journal, mut checkouts) = (Journal::default(), vec![checkout(&first)]);
    for (stage, generations, is_new) in [
        (Stage::Trust, [2, 1, 2, 1], false),
        (Stage::Promote, [2, 1, 2, 1], true),
        (Stage::Distrust, [1, 1, 1, 1], true),
    ] {
        rotation.stage = stage;
        let (mut rival, next) = (journal.clone(), Some(rotation.clone()));
        journal.advance(next.clone(), access, &Silent).unwrap();
        assert!(rival.advance(next, access, &Silent).is_err());
        rotation::enact(&wanted, access, now, &Silent).unwrap();
        let once = files_under(&dir);
        rotation::enact(&wanted, access, now, &Silent).unwrap();
        assert_eq!(files_under(&dir), once);

        let secrets = Secrets::read(&dir, "demo").unwrap();
        assert!(pki::compare(&wanted, &secrets, now).unwrap().is_empty());
        for (Wanted { name, .. }, count) in wanted.iter().zip(generations) {
            let [old, new] = [&first, &secrets].map(|it| it.get(name).unwrap());
            let has_changed = old.current().version != new.current().version;
            assert_eq!(
                (new.versions().count(), has_changed),
                (count, is_new),
                "{name}"
            );
        }
        checkouts.push(checkout(&secrets));
    }
    for (ours, checkout) in checkouts.iter().enumerate() {
        for (theirs, applied) in checkouts.iter().enumerate() {
            assert_eq!(is_behind(checkout, applied), ours < theirs);
        }
    }
}

#[test]
fn what_a_removed_recipient_knows_is_listed_until_it_is_replaced() {
    let project = Project::new(SPEC);
    let [own, other] = [(); 2].map(|()| Identity::generate());
    act_as(&project, &own);
    let share = |keys: &[&Identity]| {
        list_recipients(&project, SPEC, keys);
        project.kbuild(&["build", "cert/"]).ok()
    };
    let set = |value: &str| set_secret(&project, "db", value).ok();
    share(&[&own]);
    set("hunter2");
    share(&[&own, &other]);
    assert_eq!(row(&project, "cert/ca")["exposed"], Value::Null);

    share(&[&own]).says(&["kbuild certs list"]);
    assert_eq!(
        row(&project, "cert/ca")["exposed"],
        "`kbuild certs rotate ca`"
    );
    assert!(row(&project, "user/db")["exposed"].is_string());
    set("hunter3");
    let table = project.kbuild(&["certs", "list"]).ok().text();
    assert!(
        table.contains("rotate sa") && !table.contains("user/db"),
        "{table}"
    );

    act_as(&project, &other);
    (project.kbuild(&["certs", "renew"]).exits(1)).says(&["not encrypted to the key"]);
}

#[test]
fn a_reapply_in_the_middle_of_a_promotion_leaves_the_checkout_current() {
    let project = Project::empty();
    let rotating = Rotating::new(&project, &wanted(), &["cert/ca", "join-token/web"]);
    rotating.run(&[Stage::Trust]);
    // Its pool may have left the spec.
    std::fs::remove_file(rotating.dir.join("join-token/web.toml")).unwrap();
    rotating.begin(Stage::Promote);
    let between = checkout(&rotating.secrets());
    rotating.enact();
    let after = checkout(&rotating.secrets());
    assert!(!is_behind(&after, &between) && is_behind(&between, &after));
}

#[test]
fn a_key_file_from_before_its_rotation_makes_the_checkout_stale() {
    let project = Project::empty();
    let rotating = Rotating::new(&project, &wanted(), &["cert/sa"]);
    let path = "kbuild.secrets/cert/sa.toml";
    let old = project.read(path);
    rotating.run(&[Stage::Trust]);
    for stage in [Stage::Promote, Stage::Distrust] {
        rotating.run(&[stage]);
        let (applied, new) = (checkout(&rotating.secrets()), project.read(path));
        // As `git restore` does, which leaves the journal since that is a new file.
        project.write(path, &old);
        assert!(is_behind(&checkout(&rotating.secrets()), &applied));
        project.write(path, new);
    }
}

#[test]
fn a_journal_of_version_1_still_opens() {
    let project = Project::empty();
    let (dir, key) = (project.path("secrets"), project.outside("key.txt"));
    let content = r#"{"mark": "ab", "earlier": ["cd"], "under_way": null}"#;
    let mut editor = Editor::open(access(&dir, &key), &Silent).unwrap();
    let journal = NewSecret {
        name: "record/rotation".parse().unwrap(),
        public: format!(r#"{{"version": 1, "content": {content}}}"#),
        value: Secret::new(""),
    };
    editor.put(journal).unwrap();
    assert!(
        Journal::of(editor.secrets())
            .unwrap()
            .earlier
            .contains("cd")
    );
}

#[test]
fn a_cas_end_and_an_unfinished_rotation_are_warned_of() {
    let project = Project::empty();
    let rotating = Rotating::new(&project, &wanted(), &["cert/ca"]);
    let warnings = |days| {
        let then = OffsetDateTime::now_utc() + Duration::days(days);
        let warnings = pki::warnings(&wanted(), &rotating.secrets(), &[], then);
        warnings.unwrap().join("\n")
    };
    assert_eq!(warnings(3280), "");
    assert!(warnings(3290).starts_with("cert/ca expires on"));
    rotating.run(&[Stage::Trust]);
    assert!(warnings(0).contains("under way, at trust"));
}

#[test]
fn a_new_encryption_key_reads_before_it_writes_and_none_is_dropped() {
    let project = Project::new(SPEC);
    let [own, other] = [(); 2].map(|()| Identity::generate());
    act_as(&project, &own);
    for keys in [&[&own, &other][..], &[&own]] {
        list_recipients(&project, SPEC, keys);
        project.kbuild(&["build", "cert/"]).ok();
    }
    let exposed = || row(&project, pki::ENCRYPTION_KEY)["exposed"].clone();
    assert_eq!(exposed(), "`kbuild certs rotate key/encryption`");
    // Each key's name, and the secret that is its value.
    let delivered = || {
        let shown = project.kbuild(&["show", "config/control/cp-1"]).ok();
        let layer = kbuild::node::Layer::unpack(shown.stdout).unwrap();
        let entry = &layer.bundle.entries["/etc/kubernetes/encryption.json"];
        let body = entry.content.body().unwrap();
        let mut text = String::from_utf8(body.bytes.to_vec()).unwrap();
        for (at, name) in body.secrets.iter().rev() {
            text.insert_str(*at, name.as_str());
        }
        let config: Value = serde_json::from_str(&text).unwrap();
        let keys = config["resources"][0]["providers"][0]["secretbox"]["keys"].clone();
        let pair = |key: &Value| ["name", "secret"].map(|it| key[it].as_str().unwrap().to_owned());
        Vec::from_iter(keys.as_array().unwrap().iter().map(|it| pair(it).join("=")))
    };
    let [one, two, three] = [
        "key1=key/encryption",
        "key2=key/encryption-2",
        "key3=key/encryption-3",
    ];
    assert_eq!(delivered(), [one]);
    let wanted = [Wanted {
        name: pki::ENCRYPTION_KEY.parse().unwrap(),
        kind: Kind::Key,
    }];
    let rotating = Rotating::new(&project, &wanted, &[pki::ENCRYPTION_KEY]);
    for (stage, keys, is_exposed) in [
        (Stage::Trust, &[one, two][..], true),
        (Stage::Promote, &[two, one], false),
        (Stage::Distrust, &[two, one], false),
        (Stage::Trust, &[two, three, one], false),
        (Stage::Promote, &[three, two, one], false),
    ] {
        rotating.run(&[stage]);
        let once = files_under(&rotating.dir);
        rotating.enact();
        assert_eq!(files_under(&rotating.dir), once);
        assert_eq!(delivered(), keys);
        assert_eq!(exposed().is_string(), is_exposed);
    }
    std::fs::remove_file(rotating.dir.join("key/encryption-3.toml")).unwrap();
    (project.kbuild(&["certs", "list"]).exits(1)).says(&["encryption-3.toml is missing"]);
}

/// It has no certificate to build.
const PLAIN: &str = r#"
[cluster]
name = "demo"

[ssh]
authorized_keys = []

[pools.plain]
role = "plain"
hosts = { a = "192.0.2.10" }
"#;

#[test]
fn the_secrets_change_hands_in_two_steps_and_never_in_one() {
    let project = Project::new(PLAIN);
    let [old, new] = [(); 2].map(|()| Identity::generate());
    let reencrypt = || project.kbuild(&["secret", "reencrypt", "--json"]);
    reencrypt().exits(1).says(&["holds no secrets"]);
    act_as(&project, &old);
    set_secret(&project, "db", "hunter2").ok();
    let files = || files_under(&project.path("kbuild.secrets"));
    let before = files();

    list_recipients(&project, PLAIN, &[&new]);
    reencrypt().exits(1).says(&["lock everybody out"]);
    (set_secret(&project, "db", "hunter3").exits(1)).says(&["lock everybody out"]);
    assert_eq!(files(), before);

    list_recipients(&project, PLAIN, &[&old, &new]);
    assert_eq!(reencrypt().ok().json()["changed"], true);
    assert_eq!(reencrypt().ok().json()["changed"], false);
    act_as(&project, &new);
    list_recipients(&project, PLAIN, &[&new]);
    reencrypt().ok().says(&["kbuild certs list"]);

    let (dir, key) = (project.path("kbuild.secrets"), project.outside("key.txt"));
    for (who, opens) in [(&old, false), (&new, true)] {
        act_as(&project, who);
        let editor = Editor::open(access(&dir, &key), &Silent).unwrap();
        for file in files().keys().filter(|it| *it != "index.toml") {
            let name = file.strip_suffix(".toml").unwrap().parse().unwrap();
            assert_eq!(editor.reveal(&name).is_ok(), opens, "{file}");
        }
    }
}

#[test]
fn a_secret_from_a_branch_that_still_had_the_removed_recipient_is_exposed() {
    let project = Project::new(PLAIN);
    let [own, other] = [(); 2].map(|()| Identity::generate());
    act_as(&project, &own);
    list_recipients(&project, PLAIN, &[&own, &other]);
    for name in ["db", "branch"] {
        set_secret(&project, name, "hunter2").ok();
    }
    let path = "kbuild.secrets/user/branch.toml";
    let of_branch = project.read(path);
    project.kbuild(&["secret", "remove", "branch"]).ok();
    list_recipients(&project, PLAIN, &[&own]);
    project.kbuild(&["secret", "reencrypt"]).ok();

    project.write(path, of_branch);
    (project.kbuild(&["secret", "reencrypt"]).ok()).says(&["who was removed"]);
    assert!(row(&project, "user/branch")["exposed"].is_string());
}

#[test]
#[ignore = "needs tests/run"]
fn kubeadms_keys_are_adopted_and_sign_what_openssl_accepts() {
    let project = Project::new(SPEC);
    let script = r#"mkdir -p pki/etcd; cd pki
        openssl genrsa -traditional -out ca.key 2048
        openssl genrsa -traditional -out sa.key 2048
        openssl ecparam -name prime256v1 -genkey -out etcd/ca.key
        openssl req -x509 -key ca.key -subj /CN=kubernetes -days 900 -out ca.crt
        openssl req -x509 -key etcd/ca.key -subj /O=Example/CN=etcd-ca -days 900 -out etcd/ca.crt
        sed -i 's/$/\r/; 1s/^/\xef\xbb\xbf/' sa.key"#;
    shell(&project, script).ok();
    let adopt = |folder| project.kbuild(&["certs", "adopt", folder]);
    for (damage, cause) in [
        ("cp sa.key ca.key", "another certificate's"),
        ("rm etcd/ca.key", "etcd/ca.key"),
        ("cat etcd/ca.crt >>ca.crt", "more than one"),
        ("cp etcd/ca.key sa.key", "RSA only"),
        ("ln -s gone front-proxy-ca.key", "front-proxy-ca.key"),
        ("iconv -t UTF-16 ../pki/ca.crt >ca.crt", "UTF-16"),
        (
            "openssl req -x509 -key ca.key -subj /CN=c -addext keyUsage=cRLSign -out ca.crt",
            "key usage",
        ),
        (
            "openssl pkey -in etcd/ca.key -aes128 -passout pass:test -out ca.key",
            "passphrase",
        ),
        (
            "openssl req -x509 -key ca.key -subj /OU=a/OU=b/CN=c -out ca.crt",
            "no field twice",
        ),
    ] {
        shell(
            &project,
            &format!("rm -rf bad; cp -r pki bad; cd bad; {damage}"),
        )
        .ok();
        adopt("bad").exits(2).says(&[cause]);
        assert!(!project.path("kbuild.secrets").exists());
    }

    shell(
        &project,
        "cp -r pki pasted; sed -i 's/.*/  & /' pasted/ca.*",
    )
    .ok();
    adopt("pasted").ok().says(&["no cert/front-proxy-ca"]);
    project.kbuild(&["build", "cert/"]).ok();
    adopt("pki").ok();
    for (name, file) in [("admin", "a"), ("etcd-peer/cp-1", "b"), ("sa", "sa.pub")] {
        let shown = project.kbuild(&["show", &format!("cert/{name}")]).ok();
        project.write(file, shown.stdout);
    }
    let verify = "openssl verify -CAfile pki/ca.crt a; openssl verify -CAfile pki/etcd/ca.crt b
        tail -c +4 pki/sa.key | openssl pkey -pubout | cmp - sa.pub";
    shell(&project, verify).ok();

    let pki = project.path("pki");
    let refused = issued().kbuild(&["certs", "adopt", pki.to_str().unwrap()]);
    refused.exits(1).says(&["already holds another key"]);
}
