//! Mistakes, and where each is reported.

use super::*;
use crate::spec::SIZE_LIMIT;

/// Each row is `old | new | line | words of the message`: one slip, which must give one error.
const EDITS: &str = r#"
[cluster] | [Cluster] | 1 | did you mean `cluster`?
name = | nmae = | 2 | did you mean `name`?
name = "demo" | # | 1 | `name` is missing
"demo" | "My Demo" | 2 | "my-demo"
"demo" | "a-very-long-name-for-a-cluster-that-goes-on-and-on-and-on-a-bit" | 2 | at most 40
"demo" | “demo” | 2 | curly quotes
name = | name: | 2 | not YAML
kubernetes = "1.34" | kubernets = "1.34" | 3 | did you mean `kubernetes`?
"1.34" | 1.30 | 3 | put it in quotes: "1.30"
"1.34" | "latest" | 3 | not a Kubernetes version
https://192.0.2.10:6443 | 192.0.2.10:6443 | 4 | https://HOST:PORT
https://192.0.2.10:6443 | https://10.96.0.1 | 4 | inside 10.96.0.0/12
"conda-forge" | "conda_forge" | 7 | did you mean "conda-forge"?
["conda-forge", "release"] | [] | 7 | empty
192.0.2.0/24 | 192.0.2.1/24 | 10 | "192.0.2.0/24"
10.244.0.0/16 | 192.0.0.0/16 | 11 | 192.0.0.0/16 overlaps 192.0.2.0/24
10.244.0.0/16 | 10.244.0.0/23 | 11 | too small for 3 nodes
10.96.0.0/12 | 10.244.128.0/20 | 12 | overlaps 10.244.0.0/16
10.96.0.0/12 | 10.96.0.0/30 | 12 | too small
10.96.0.0/12 | fd00::/112 | 12 | another IP version
user = "root" | user = "-oProxyCommand=x" | 15 | not a user
user = "root" | bastion = "-J x" | 15 | not a bastion
user = "root" | port = 65536 | 15 | 1 to 65535
authorized_keys | authorized-keys | 16 | did you mean `authorized_keys`?
keys = [] | keys = ["ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIA=="] | 16 | cut short
keys = [] | keys = "x" | 16 | expected a list
[cache] | ```toml | 18 | Markdown code fence
[images.node] | [image.node] | 20 | did you mean `images`?
debian:trixie | ubuntu:noble | 21 | use `debian:trixie`
["kubernetes"] | ["kuberentes"] | 22 | did you mean "kubernetes"?
recipes = | recipe = | 22 | did you mean `recipes`?
"nfs-common" | "nfs-common curl" | 23 | not a Debian package
"nfs-common" | "curl", "curl=8" | 23 | also listed
"amd64" | "AMD64" | 24 | did you mean "amd64"?
arch = "amd64" | repositories = ["own"] | 24 | not among the spec's repositories
arch = "amd64" | slot_size = "2GB" | 24 | "2GiB"
arch = "amd64" | disk_size = "4200MiB" | 24 | raise images.node.disk_size
arch = "amd64" | slot_size = "2TiB" | 24 | to 1 TiB
arch = "amd64" | kernel_args = ["quiet splash"] | 24 | item of its own
/etc/issue | /etc/machine-id | 25 | same on every machine
/etc/issue | /etc/ssh/ssh_host_rsa_key | 25 | same on every machine
/etc/issue | /dev/null | 25 | each boot
"control-plane" | "ControlPlane" | 28 | did you mean "control-plane"?
"control-plane" | "worker" | 28 | needs a control plane
image = "node" | image = "nodes" | 29 | did you mean "node"?
w-2 = | w-1 = | 35 | `w-1` is given twice
w-2 = | cp-1 = | 35 | also as `pools.control.hosts.cp-1` (line 30)
192.0.2.22 | 192.0.2.10 | 35 | also for `pools.control.hosts.cp-1` (line 30)
192.0.2.22 | 198.51.100.1 | 35 | outside the node range 192.0.2.0/24
192.0.2.22 | 192.0.2.256 | 35 | not an address
192.0.2.22 | w2.example.com | 35 | needs an IP address
"192.0.2.22" | { adress = "192.0.2.22" } | 35 | did you mean `address`?
tier = | "a b" = | 36 | label's or taint's key
"general" | "a b" | 36 | label's or taint's value
"general" | true | 36 | put it in quotes
taints | tiants | 37 | did you mean `taints`?
:NoSchedule | :noschedule | 37 | did you mean "NoSchedule"?
:NoSchedule | =x | 37 | not a taint
NoSchedule" | NoSchedule", "dedicated=web:NoSchedule" | 37 | same key and effect
262144 | "1\nkernel.panic=1" | 38 | one line
"0644" | 644 | 39 | in octal and in quotes
"0644" | 420 | 39 | in octal and in quotes
"0644" | "0999" | 39 | not a file mode
mode = | mdoe = | 39 | did you mean `mode`?
mode = "0644" | owner = "root" | 39 | both user and group
mode = "0644" | source = "motd" | 39 | both `text` and `source`
text = "hello\n" | txet = "" | 39 | did you mean `text`?
text = "hello\n" | owner = "a:b" | 39 | no content
text = "hello\n" | source = "missing" | 39 | no such file
/etc/motd | etc/motd | 39 | start it with `/`
/etc/motd | /etc/../usr/motd | 39 | without `..`
/etc/motd | /usr/bin/motd | 39 | read-only root
/etc/motd | /var/lib/kbuild/x | 39 | kbuild's own
/etc/motd | /var/lib | 39 | is a folder
/etc/motd | /run/motd | 39 | each boot
"#;

#[test]
fn one_slip_gives_one_error_at_its_line() {
    let failures: Vec<_> = EDITS
        .trim()
        .lines()
        .filter_map(|row| {
            let [old, new, line, words] = row.split(" | ").collect::<Vec<_>>()[..] else {
                panic!("{row}")
            };
            let Checked { value, diagnostics } = check(edited(old, new));
            let text: String = diagnostics
                .iter()
                .map(|found| found.render(false))
                .collect();
            let is_right = text.contains(&format!("kbuild.toml:{line}:")) && text.contains(words);
            (value.is_some() || diagnostics.len() != 1 || !is_right)
                .then(|| format!("{row}\n{text}"))
        })
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn added_lines_are_checked_against_the_rest() {
    let (file, inner) = (
        "files.'/opt/kit'.text = ''",
        "files.'/opt/kit/run.conf'.text = ''",
    );
    for (lines, words) in [
        (
            format!("{file}\n{inner}"),
            "\"/opt/kit\"` (line 40) makes it a file",
        ),
        (
            format!("{inner}\n{file}"),
            "\"/opt/kit\"` (line 41) makes it a file",
        ),
        (
            format!("{file}\nfiles.'/opt//kit'.text = ''"),
            "also written by",
        ),
        (
            "units.'a.timer'.text = ''\nfiles.'/etc/systemd/system/a.timer'.text = ''".into(),
            "also written by",
        ),
        ("units.a.service.text = ''".into(), "put the name in quotes"),
        (
            "[images.bare]\n[pools.w]\nrole = 'worker'\nimage = 'bare'".into(),
            "the image bare lacks",
        ),
        (
            format!("[pools.{}]\nrole = 'plain'", "a".repeat(64)),
            "at most 63",
        ),
        (
            "[secrets]\nrecipients = ['age1short']".into(),
            "not a whole age or ssh public key",
        ),
        (
            "[ignition]\nversion = '2.2'".into(),
            "not an Ignition version",
        ),
        (
            "[repositories.a]\nurl = 'ftp://a'\nsuite = 'a'\nkey = 'a'".into(),
            "`https://`",
        ),
        (
            "[repositories.a]\nurl = 'http://a'\nsuite = './'\nkey = 'a'\ncomponents = ['main']"
                .into(),
            "flat",
        ),
    ] {
        let text = only_error(with(&lines)).render(false);
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn what_is_left_out_is_checked_too() {
    let control = "pools.c = { role = 'control-plane', hosts = { a = '10.100.0.1' } }";
    let three = control.replace("a = '10.100.0.1'", "a = '::1', b = '::2', c = '::3'");
    let head = "cluster = { name = 'a', kubernetes = '1.34' }";
    for (spec, words) in [
        (
            format!("cluster.name = 'a'\n{control}"),
            "needs `cluster.kubernetes`",
        ),
        (
            "cluster.name = 'a'\nimages.a.recipes = ['kubernetes']".into(),
            "needs `cluster.kubernetes`",
        ),
        (
            format!("{head}\n{control}"),
            "the default of `network.services`",
        ),
        (
            format!("{head}\nnetwork.nodes = '10.244.1.0/24'"),
            "the default of `network.pods`",
        ),
        (format!("{head}\n{three}"), "`endpoint` is missing"),
    ] {
        let found = only_error(spec);
        assert!(found.cause.contains(words), "{found:#?}");
    }
}

#[test]
fn all_errors_come_at_once_in_order() {
    let spec = edited("\"1.34\"", "1.30")
        .replace("taints", "tiants")
        .replace("2.22", "3.22")
        .replace("w-1", "'é'");
    let places: Vec<_> = check(spec)
        .diagnostics
        .iter()
        .map(|found| (found.line, found.column))
        .collect();
    assert_eq!(places, [(3, 14), (35, 11), (35, 37), (37, 1)]);
}

#[test]
fn each_repeated_key_is_named_and_the_rest_is_still_read() {
    let spec = with("sysctl = { a = 1, a = 2, b = 1, b = 2 }");
    let causes: Vec<_> = check(spec)
        .diagnostics
        .into_iter()
        .map(|found| found.cause)
        .collect();
    assert_eq!(
        causes,
        ["unknown key", "`a` is given twice", "`b` is given twice"]
    );
}

#[test]
fn secrets_are_never_repeated() {
    let pem = "-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2\n-----END OPENSSH PRIVATE KEY-----";
    for spec in [
        edited("keys = []", &format!("keys = [{pem:?}]")),
        edited("keys = []", &format!("keys = [\"{pem}\"]")),
        edited("\"root\"", &format!("{pem:?}")),
        with("[secrets]\nrecipients = ['AGE-SECRET-KEY-1hunter2']"),
        with("[providers.aws]\nsecret_access_key = 'hunter2'"),
        with("[providers.vsphere]\nPassword = 'hunter2'"),
        with("[providers.vsphere]\nendpoint = 'me:hunter2@example.com'"),
        with("[providers.http]\nurl = 'https://example.com/a?sig=hunter2'"),
        edited(
            "[sources]",
            "[sources]\ndebian = 'htp://me:hunter2@example.com'",
        ),
    ] {
        let Checked {
            value: None,
            diagnostics,
        } = check(&spec)
        else {
            panic!("{spec}")
        };
        let text: String = diagnostics
            .iter()
            .map(|found| found.render(false))
            .collect();
        assert!(
            text.contains("kbuild.toml:") && !text.contains("hunter2"),
            "{text}"
        );
    }
}

#[test]
fn a_file_that_cannot_be_read_names_the_cause() {
    let utf16 = |text: &str, order: fn(u16) -> [u8; 2]| {
        text.encode_utf16().flat_map(order).collect::<Vec<_>>()
    };
    for (bytes, line, words) in [
        (
            utf16(&format!("\u{feff}{DEMO}"), u16::to_le_bytes),
            1,
            "UTF-16",
        ),
        (utf16(DEMO, u16::to_be_bytes), 1, "UTF-16"),
        (b"[cluster]\n# Gr\xfc\xdfe".to_vec(), 2, "not UTF-8"),
        (DEMO.replace('\n', "\r").into(), 1, "CR alone"),
        (Vec::new(), 1, "empty"),
        ("\u{feff}# Nothing yet.\n".into(), 1, "empty"),
        (vec![b'#'; SIZE_LIMIT + 1], 1, "larger than 8 MiB"),
        (
            format!("a = {}{}", "[".repeat(50_000), "]".repeat(50_000)).into(),
            1,
            "nested too deeply",
        ),
        (
            format!("{}a = 1", "a.".repeat(50_000)).into(),
            1,
            "nested too deeply",
        ),
    ] {
        let found = only_error(bytes);
        assert!(
            found.line == line && found.render(false).contains(words),
            "{found:#?}"
        );
    }
}

#[test]
fn a_mangled_spec_is_valid_or_says_why_not() {
    let pieces = [
        "", "\"", "'''", "[", "]", "{", "}", ".", "=", "\n", "\r", "é", "\\", "0", "-", "\0", "/",
    ];
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..500 {
        let mut spec = DEMO.to_owned();
        for _ in 0..random.usize(1..4) {
            let start = spec.floor_char_boundary(random.usize(..spec.len()));
            let end = spec.floor_char_boundary(start + random.usize(..6));
            spec.replace_range(start..end, pieces[random.usize(..pieces.len())]);
        }
        let Checked { value, diagnostics } = check(&spec);
        let has_error = diagnostics
            .iter()
            .any(|found| found.render(false).starts_with("error"));
        assert_eq!(value.is_none(), has_error, "{spec}");
    }
}
