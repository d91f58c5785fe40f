//! Directories, links, secrets and layers; reviewed plans and rollbacks.

use super::*;
use crate::config::tests::{Placed, layer};
use crate::config::{Access, Kind, Layer, SecretRef, Splice};

pub fn directory(path: &str, mode: u32) -> Placed {
    (
        path.parse().unwrap(),
        Kind::Directory(Access::root(mode)).into(),
    )
}

pub fn link(path: &str, target: &str) -> Placed {
    (
        path.parse().unwrap(),
        Kind::Symlink {
            target: target.into(),
        }
        .into(),
    )
}

fn plan(host: &Host, layer: &Layer) -> Report {
    host.node.plan(&packed(layer), &Origin::default()).unwrap()
}

#[test]
fn any_kind_of_entry_becomes_any_other() {
    let shapes = [
        layer([]),
        layer([file("/a", "x", 0o644)]),
        layer([link("/a", "theirs")]),
        layer([directory("/a", 0o700)]),
        layer([directory("/a", 0o750), file("/a/b", "", 0o600)]),
        layer([directory("/a/b", 0o711)]),
        layer([directory("/theirs", 0o700), link("/a/b", "/nowhere")]),
    ];
    let after = |steps: &[&Layer]| {
        let host = Host::new();
        host.write("theirs/file", "");
        for step in steps {
            host.put(step);
            assert!(host.put(step).is_idle(), "{steps:?}");
        }
        host.snapshot()
    };
    for (from, to) in shapes
        .iter()
        .flat_map(|from| shapes.iter().map(move |to| (from, to)))
    {
        assert_eq!(after(&[from, to]), after(&[to]), "{from:?} → {to:?}");
    }
}

#[test]
fn the_hosts_layer_wins() {
    let host = Host::new();
    let mut own = layer([file("/a", "host", 0o644)]);
    own.omit.entries.insert("/b".parse().unwrap());
    let pool = plain(&[("/a", "pool"), ("/b", "pool"), ("/c", "pool")]);
    let layers = Layers {
        pool,
        host: Some(packed(&own).pool),
    };
    host.node.apply(&layers, &ApplyOptions::default()).unwrap();
    assert_eq!(host.read("a") + &host.read("c"), "hostpool");
    assert!(!host.path("b").exists());
    assert!(host.node.boot().unwrap().unwrap().is_idle());
}

#[test]
fn a_secret_is_asked_for_once_and_never_shown() {
    let host = Host::new();
    let secret = SecretRef {
        name: "user/key".into(),
        version: "1".into(),
    };
    let mut wanted = layer([file("/a", "key=;", 0o644)]);
    if let Kind::File { secrets, .. } = &mut wanted.entries.get_mut("/a").unwrap().kind {
        secrets.push(Splice {
            at: 4,
            secret: secret.clone(),
        });
    }
    let mut options = ApplyOptions {
        expect: Some(plan(&host, &wanted).fingerprint),
        ..ApplyOptions::default()
    };
    let lacking = host.put_with(&wanted, &options).unwrap_err();
    assert_eq!(
        lacking.downcast::<SecretsNeeded>().unwrap().0,
        std::slice::from_ref(&secret)
    );
    options.secrets.insert(secret, b"hunter2".into());
    host.put_with(&wanted, &options).unwrap();

    let open = layer([file("/a", "open", 0o644)]);
    assert_eq!(plan(&host, &open).changes[0].old_text, None);
    host.put(&open);
    host.node
        .rollback(&Origin::default(), None, None, false)
        .unwrap();
    assert_eq!(host.read("a"), "key=hunter2;");
    assert!(host.put(&wanted).is_idle());
}

#[test]
fn a_plan_gives_public_texts_and_inputs_and_binds_the_apply() {
    let host = Host::new();
    let files = |text| {
        layer([
            file("/a", text, 0o644),
            file("/b", text, 0o640),
            directory("/c", 0o700),
            file("/c/d", text, 0o644),
        ])
    };
    let inputs = serde_json::json!({"max-pods": 110});
    let options = ApplyOptions {
        inputs: inputs.clone(),
        ..ApplyOptions::default()
    };
    host.put_with(&files("old"), &options).unwrap();
    let mut new = files("new");
    assert!(!plan(&host, &new).needs_drain);
    new.entries.get_mut("/b").unwrap().effects.drain = true;
    let report = plan(&host, &new);
    let texts: Vec<_> = report
        .changes
        .iter()
        .map(|c| c.old_text.as_deref())
        .collect();
    assert_eq!(texts, [Some("old"), None, None]);
    assert_eq!((report.recorded_inputs, report.needs_drain), (inputs, true));

    let reviewed = ApplyOptions {
        expect: Some(report.fingerprint),
        ..ApplyOptions::default()
    };
    host.write("a", "edited");
    assert!(host.put_with(&new, &reviewed).is_err());
    host.write("a", "old");
    host.put_with(&new, &reviewed).unwrap();
}

#[test]
fn rollback_walks_back_and_leaves_one_way_changes() {
    let host = Host::new();
    for text in ["1", "2", "3"] {
        let mut key = file("/key", text, 0o600);
        key.1.effects.one_way = true;
        host.put(&layer([file("/a", text, 0o644), key]));
    }
    let back = |from, dry_run| host.node.rollback(&Origin::default(), from, None, dry_run);
    assert_eq!(back(None, true).unwrap().generation, Some(2));
    assert_eq!(back(Some(3), false).unwrap().generation, Some(2));
    assert!(back(Some(3), false).is_err());
    back(None, false).unwrap();
    assert!(
        back(None, false)
            .unwrap_err()
            .to_string()
            .contains("oldest")
    );
    fs::remove_file(host.path("key")).unwrap();
    host.node.boot().unwrap();
    assert_eq!(host.read("a") + &host.read("key"), "13");
}
