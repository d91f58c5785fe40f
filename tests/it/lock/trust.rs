//! Which signatures count, with GnuPG as signer and as second opinion.

use std::fs;
use std::process::Command;

use kbuild_images::debian::{Keyring, Release, Timestamp};

use crate::repository::Key;
use crate::support::run;

const SOON_AFTER: &str = "--faked-system-time=20200101T010000!";
const TEXT: &str = "Codename: trixie\nSHA256:\n \
    e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855 0 Packages\n";

fn verdict(public: &[u8], signed: &[u8]) -> String {
    let now = Timestamp(std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64);
    match Release::verify(
        signed,
        &Keyring::parse(public).unwrap(),
        Some("trixie"),
        now,
    ) {
        Ok(_) => "accepted".to_owned(),
        Err(error) => format!("{error:#}"),
    }
}

/// Checks our verdict, and that gpgv, read as apt reads it, agrees.
#[track_caller]
fn assert_verdict(public: &[u8], signed: &[u8], expected: &str) {
    let ours = verdict(public, signed);
    assert!(ours.contains(expected), "{ours}");
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("keys.gpg"), public).unwrap();
    fs::write(dir.path().join("signed"), signed).unwrap();
    let mut gpgv = Command::new("gpgv");
    gpgv.current_dir(&dir).env("GNUPGHOME", dir.path());
    gpgv.args([
        "--status-fd=1",
        "--weak-digest=SHA1",
        "--keyring=./keys.gpg",
        "signed",
    ]);
    let status = run(&mut gpgv).text();
    // gpgv never looks at a key's expiry or revocation, so gpg is asked about those.
    let mut gpg = Command::new("gpg");
    gpg.current_dir(&dir).env("GNUPGHOME", dir.path());
    let keys = run(gpg.args(["--no-autostart", "--with-colons", "--show-keys", "keys.gpg"])).text();
    let is_spent = ["pub:e", "pub:r", "sub:e", "sub:r"]
        .iter()
        .any(|mark| keys.contains(mark));
    let is_good = status.contains("GOODSIG") && status.contains("VALIDSIG") && !is_spent;
    assert_eq!(is_good, expected == "accepted", "{status}{keys}");
}

fn with_subkey(lifetime: &str) -> Key {
    let key = Key::with("ed25519", "cert", "never");
    key.gpg(&[
        Key::BORN,
        "--quick-add-key",
        &key.fingerprint,
        "ed25519",
        "sign",
        lifetime,
    ]);
    key
}

#[test]
#[ignore = "needs tests/run"]
fn only_an_intact_strong_signature_by_a_trusted_key_counts() {
    let (key, stranger) = (Key::with("rsa2048", "sign", "never"), Key::new());
    let (public, signed) = (key.public(), key.sign(TEXT, &[]));
    assert_verdict(&public, &signed, "accepted");
    assert_verdict(&stranger.public(), &signed, "not signed by a trusted key");
    assert_verdict(
        &public,
        &key.sign(TEXT, &["--digest-algo=SHA1"]),
        "weak hash",
    );
    let brief = key.sign(TEXT, &[SOON_AFTER, "--default-sig-expire=1d"]);
    assert_verdict(&public, &brief, "the signature has expired");

    let signed = String::from_utf8(signed).unwrap();
    let edited = signed.replace("e3b0", "0000");
    assert_verdict(&public, edited.as_bytes(), "changed after it was signed");
    for wrapped in [
        format!("{TEXT}\n{signed}"),
        format!("{signed}\n{TEXT}"),
        TEXT.into(),
    ] {
        assert!(verdict(&public, wrapped.as_bytes()).contains("not one clear-signed"));
    }

    let armoured = [&stranger, &key].map(|key| key.gpg(&["--export", "--armor"]).text());
    let saved = format!("\u{feff}{}", armoured.concat().replace('\n', "\r\n"));
    assert_eq!(verdict(saved.as_bytes(), signed.as_bytes()), "accepted");
    assert!(Keyring::parse(b"<html>").is_err());
}

#[test]
#[ignore = "needs tests/run"]
fn a_signed_file_must_be_the_right_suites_and_still_valid() {
    let key = Key::new();
    for (text, expected) in [
        (TEXT.replace("trixie", "sid"), "it describes \"sid\""),
        (
            format!("{TEXT}Valid-Until: Sat, 09 Aug 2025 10:24:33 UTC\n"),
            "it expired at",
        ),
        (
            format!("{TEXT}Valid-Until: Fri, 09 Aug 2999 10:24:33 UTC\n"),
            "accepted",
        ),
        (format!("{TEXT}Valid-Until: soon\n"), "is no date"),
    ] {
        let found = verdict(&key.public(), &key.sign(&text, &[]));
        assert!(found.contains(expected), "{found}");
    }
}

#[test]
#[ignore = "needs tests/run"]
fn expired_and_revoked_keys_do_not_count() {
    for key in [Key::with("ed25519", "sign", "1y"), with_subkey("1y")] {
        let signed = key.sign(TEXT, &[SOON_AFTER]);
        assert_verdict(&key.public(), &signed, "the key has expired");
    }
    for (answers, expected) in [
        ("revkey\ny\n0\n\ny\nsave\n", "the key is revoked"),
        ("key 1\nrevkey\ny\n0\n\ny\nsave\n", "the subkey is revoked"),
    ] {
        let key = with_subkey("never");
        let signed = key.sign(TEXT, &[]);
        assert_verdict(&key.public(), &signed, "accepted");
        let script = key.home().join("answers");
        fs::write(&script, answers).unwrap();
        key.gpg(&[
            "--command-file",
            script.to_str().unwrap(),
            "--edit-key",
            &key.fingerprint,
        ]);
        assert_verdict(&key.public(), &signed, expected);
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_strangers_subkey_appended_to_a_trusted_key_does_not_count() {
    let stranger = Key::with("ed25519", "cert", "never");
    let primary_only = stranger.public().len();
    stranger.gpg(&["--quick-add-key", &stranger.fingerprint, "ed25519", "sign"]);
    let grafted = [&Key::new().public(), &stranger.public()[primary_only..]].concat();
    assert_verdict(&grafted, &stranger.sign(TEXT, &[]), "not bound");
}
