use super::*;

pub type Placed = (NodePath, Entry);

pub fn file(path: &str, content: &str, mode: u32) -> Placed {
    (path.parse().unwrap(), Entry::file(content, mode))
}

pub fn owned(path: &str, content: &str, owner: &str) -> Placed {
    let mut placed = file(path, content, 0o640);
    if let Kind::File { access, .. } = &mut placed.1.kind {
        access.owner = owner.parse().unwrap();
    }
    placed
}

pub fn layer(entries: impl IntoIterator<Item = Placed>) -> Layer {
    Layer {
        entries: entries.into_iter().collect(),
        ..Layer::default()
    }
}

pub fn config(files: impl IntoIterator<Item = Placed>) -> Config {
    Config::parse(layer(files).pack().unwrap()).unwrap()
}

fn refusal(members: &[(&str, &str)]) -> String {
    let mut tar = tar::Builder::new(Vec::new());
    for (name, text) in members {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        tar.append_data(&mut header, name, text.as_bytes()).unwrap();
    }
    let error = Config::parse(tar.into_inner().unwrap()).unwrap_err();
    format!("{error:#}")
}

#[test]
fn the_bytes_are_pinned_and_ignore_order() {
    let long = format!("/opt/{}/grüße", "d".repeat(120));
    let files = || [file("/etc/motd", "hello\n", 0o644), file(&long, "", 0o4750)];
    let packed = config(files());
    assert_eq!(packed.id(), config(files().into_iter().rev()).id());
    assert_eq!(packed.id().short(), "2306657c929f");
    assert_eq!(*packed.layer(), layer(files()));
}

#[test]
fn clashing_paths_are_refused() {
    let pack = |paths: [&str; 2]| layer(paths.map(|path| file(path, "", 0o644))).pack();
    assert!(pack(["/opt/kit/run.conf", "/opt/kit"]).is_err());
    assert!(pack(["/opt/kit", "/opt/kit2/run.conf"]).is_ok());
}

#[test]
fn what_is_not_understood_or_does_not_match_is_refused() {
    let digest = Digest::of(b"x");
    let good = format!(
        r#"{{"version":1,"entries":{{"/a":{{"type":"file","digest":"{digest}","size":1,"mode":"0644"}}}}}}"#
    );
    for (old, new, why) in [
        ("\"version\":1", "\"version\":2", "upgrade the agent"),
        ("\"entries\"", "\"mounts\":[],\"entries\"", "newer agent"),
        ("\"file\"", "\"symlink\"", "newer agent"),
        ("\"size\"", "\"restarts\":[],\"size\"", "newer agent"),
        ("\"/a\"", "\"/../a\"", "must have no"),
        ("\"/a\"", "\"a\"", "must start with /"),
        ("\"/a\"", "\"/b\"", "not in the manifest"),
        ("\"size\":1", "\"size\":2", "size and digest"),
        ("0644", "0600", "mode that the manifest"),
        ("0644", "0999", "octal"),
    ] {
        let manifest = good.replace(old, new);
        let said = refusal(&[("manifest.json", &manifest), ("files/a", "x")]);
        assert!(said.contains(why), "{new}: {said}");
    }
    let (manifest, a) = (("manifest.json", good.as_str()), ("files/a", "x"));
    assert!(refusal(&[manifest]).contains("not in the tarball"));
    assert!(refusal(&[manifest, a, a]).contains("twice"));
    assert!(refusal(&[manifest, ("files/a", "y")]).contains("digest"));
    assert!(refusal(&[]).contains("manifest.json"));
}

#[test]
fn damage_never_panics_or_changes_a_file() {
    let layer = layer([file("/etc/motd", "hello\n", 0o644)]);
    let good = layer.pack().unwrap();
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..2000 {
        let mut bytes = good.clone();
        let at = random.usize(..bytes.len());
        if random.bool() {
            bytes.truncate(at);
        } else {
            bytes[at] = random.u8(..);
        }
        if let Ok(parsed) = Config::parse(bytes) {
            assert_eq!(*parsed.layer(), layer);
        }
    }
}
