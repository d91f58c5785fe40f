//! A file's bytes and mode, on each way that it takes to a machine. `kubeadm::config` has cloud-init's.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::json;

use super::PLAIN;
use crate::stock::as_cloud_init_reads;
use crate::support::{AGENT, KBUILD, Project, run};

/// What other tools have refused, given other line ends, or taken for YAML.
pub const CONTENTS: [&[u8]; 12] = [
    "Grüße ✓\n".as_bytes(),
    b"a\nb\n",
    b"a\r\nb",
    b"",
    b" space first\n",
    b"\xef\xbb\xbfmark first\n",
    b"three ends\n\n\n",
    b"\x00\xff\x80",
    b"#cloud-config\n---\na: b\n...\n",
    b"off",
    b"~",
    b"12:30",
];

/// Writes the sources of [`CONTENTS`], and gives the keys for them and for one setuid file.
fn file_keys(project: &Project) -> String {
    let mut keys =
        "files.'/etc/probe' = { text = 'x', owner = 'root:root', mode = '4750' }\n".to_owned();
    for (n, bytes) in CONTENTS.iter().enumerate() {
        project.write(&format!("sources/{n}"), bytes);
        keys += &format!("files.'/etc/team/{n}'.source = 'sources/{n}'\n");
    }
    keys
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o7777
}

#[track_caller]
fn assert_has_the_files(root: &Path) {
    for (n, bytes) in CONTENTS.iter().enumerate() {
        let path = root.join(format!("etc/team/{n}"));
        assert_eq!(
            (&fs::read(&path).unwrap()[..], mode(&path)),
            (*bytes, 0o644)
        );
    }
    assert_eq!(mode(&root.join("etc/probe")), 0o4750);
}

/// <https://github.com/coreos/butane/issues/131>
#[test]
fn each_spelling_of_a_mode_gives_the_same_config() {
    let show = |mode: &str| {
        let file = format!("files.'/etc/motd' = {{ text = 'hello', mode = {mode} }}");
        Project::new(&format!("{PLAIN}{file}")).kbuild(&["show", "config/web"])
    };
    let tarball = show("0o644").ok().stdout;
    let mut archive = tar::Archive::new(&tarball[..]);
    let last = archive.entries().unwrap().last().unwrap().unwrap();
    assert_eq!(last.header().mode().unwrap(), 0o644);
    for same in ["'644'", "'0644'"] {
        assert!(show(same).ok().stdout == tarball, "{same}");
    }
}

/// <https://github.com/canonical/cloud-init/issues/6225>, <https://github.com/canonical/cloud-init/issues/2574>
#[test]
#[ignore = "needs tests/run"]
fn bytes_and_special_bits_reach_the_tarball_and_the_node_in_any_locale_and_umask() {
    let project = Project::empty();
    let folders = "files.'/srv/team' = { directory = true, mode = '2775' }\n\
                   files.'/srv/drop' = { directory = true, mode = '1777' }\n";
    project.write(
        "kbuild.toml",
        [PLAIN, &file_keys(&project), folders].concat(),
    );
    let script = r#"umask 027; export LC_ALL=C; mkdir tar root
        "$0" show config/web >config.tar; tar -xpf config.tar -C tar; "$1" apply --root root config.tar"#;
    run(project.command("sh").args(["-ec", script, KBUILD, AGENT])).ok();
    assert_has_the_files(&project.path("tar/files"));
    assert_has_the_files(&project.path("root"));
    let modes = ["srv/team", "srv/drop", "etc/team"].map(|it| mode(&project.path("root").join(it)));
    assert_eq!(modes, [0o2775, 0o1777, 0o755]);
}

#[test]
fn an_ignition_part_is_warned_of_a_mode_that_its_version_would_cut() {
    let project = Project::new(&format!(
        "ignition.version = '3.6'\n{PLAIN}user_data.ignition = ['part']"
    ));
    let validate = |version: &str, kind: &str, mode: u32| {
        let storage = json!({ kind: [{ "path": "/opt/a", "mode": mode }] });
        let part = json!({ "ignition": { "version": version }, "storage": storage });
        project.write("part", part.to_string());
        project.kbuild(&["validate"])
    };
    (validate("3.3.0", "files", 644).ok()).says(&["/opt/a", "1204", "420"]);
    (validate("3.5.0", "directories", 0o2775).ok()).says(&["2775", "3.6"]);
    for (version, mode) in [("3.3.0", 0o644), ("3.6.0", 0o4750)] {
        assert!(
            !validate(version, "files", mode)
                .ok()
                .stderr
                .contains("/opt/a")
        );
    }
}

/// <https://github.com/canonical/cloud-init/issues/3929>
#[test]
#[ignore = "needs tests/run"]
fn a_cloud_config_keeps_its_settings_after_a_document_marker_and_with_any_line_end() {
    let project = Project::new(&format!("{PLAIN}user_data.cloud_init = ['a', 'b']"));
    project.write("a", "---\n#cloud-config\ntimezone: UTC\n");
    project.write("b", "#cloud-config\rlocale: C\r");
    let shown = project.kbuild(&["show", "cloud-init/web"]).ok();
    let config = &as_cloud_init_reads(&project, &shown.stdout)["config"];
    assert_eq!([&config["timezone"], &config["locale"]], ["UTC", "C"]);
}

/// <https://github.com/kubernetes/kops/issues/10202>
#[test]
fn a_large_file_goes_into_the_config_and_adds_nothing_to_user_data() {
    let project = Project::new(&format!("{PLAIN}aws.region = 'eu-west-1'\n"));
    let show = |name: &str| project.kbuild(&["show", name]).ok().stdout;
    let before = ["cloud-init/web", "ignition/web"].map(show);
    let mut noise = vec![0; 20_000];
    fastrand::Rng::with_seed(6).fill(&mut noise);
    project.write("noise", &noise);
    project.edit("aws.", "files.'/opt/noise'.source = 'noise'\naws.");
    assert_eq!(["cloud-init/web", "ignition/web"].map(show), before);
    assert!(before.iter().all(|it| it.len() <= 16_384));
    assert!(
        show("config/web")
            .windows(noise.len())
            .any(|it| it == noise)
    );
}

/// <https://github.com/coreos/ignition/issues/1457>
#[test]
fn one_path_is_not_taken_twice_by_any_two_kinds_of_entry() {
    let file = "files.'/opt/a'.text = ''";
    for (other, words) in [
        (file, "given twice"),
        ("files.'/opt/a'.link = 'b'", "both `text` and `link`"),
        ("files.'/opt//a'.link = 'b'", "also written by"),
        ("files.'/opt//a'.directory = true", "also written by"),
        ("files.'/opt/a/b'.link = 'b'", "makes it a file"),
    ] {
        for lines in [[file, other], [other, file]] {
            let project = Project::new(&format!("{PLAIN}{}", lines.join("\n")));
            (project.kbuild(&["build"]).exits(2)).says(&["/opt/", words]);
            assert!(!project.outside("store").exists());
        }
    }
}

mod full {
    use super::*;
    use crate::images::EXAMPLE;
    use crate::support::shell;

    /// <https://github.com/systemd/mkosi/pull/4443>
    #[test]
    #[ignore = "needs tests/run"]
    fn bytes_and_modes_reach_the_image_whatever_the_umask_and_the_sources_times() {
        let build = |umask: &str, time: u32| {
            let project = EXAMPLE.warm_checkout();
            project.edit("packages = [", &(file_keys(&project) + "packages = ["));
            let script = format!(
                "umask {umask}; cp -r sources new; rm -r sources; mv new sources
                 touch -d @{time} sources/*; LC_ALL=C '{KBUILD}' images --json"
            );
            let image = shell(&project, &script).ok().json()["images"][0].take();
            (project, image)
        };
        let ((_, usual), (project, strict)) = (build("022", 9), build("027", 99));
        assert_eq!(usual["id"], strict["id"]);
        let copy_out = r#"
            start=$(sfdisk --json "$0" | jq '.partitiontable.partitions[1].start * 512')
            mkdir -p lower root/etc; mount -t erofs -o "loop,ro,offset=$start" "$0" lower
            cp -a lower/etc/team lower/etc/probe root/etc"#;
        let disk = strict["path"].as_str().unwrap();
        run(project
            .command("unshare")
            .args(["--mount", "sh", "-ec", copy_out, disk]))
        .ok();
        assert_has_the_files(&project.path("root"));
        assert_eq!(mode(&project.path("root/etc/team")), 0o755);
    }
}
