//! Files as people save them, files with faults, and credentials.

use kbuild::import::{SIZE_LIMIT, Severity};
use serde_json::json;

use super::{VSPHERE, documents, imported, notes, spec_of, with_spec};
use crate::support::{assert_holds, edited};

fn edit(old: &str, new: &str) -> String {
    edited(VSPHERE, old, new)
}

#[test]
fn every_way_to_save_a_file_gives_the_same_spec() {
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        Vec::from_iter(format!("\u{feff}{VSPHERE}").encode_utf16().flat_map(bytes))
    };
    let list = json!({"apiVersion": "v1", "kind": "List", "items": documents(VSPHERE)});
    let anchored = edit(
        "{kind: VSphereMachineConfig, name: small}",
        "&ref {kind: VSphereMachineConfig, name: small}",
    );
    let served = "  name: shop\n  uid: 1f\n  creationTimestamp: null\n  managedFields: [{manager: a}]\nstatus: {ready: true}\n";
    let texts = [
        VSPHERE.replace('\n', "\r\n"),
        format!("\u{feff}{}", VSPHERE.replace("---\n", "---\n\u{feff}")),
        format!("---\n# nothing\n---\n{{}}\n---\n{VSPHERE}...\n---\n"),
        format!("{VSPHERE}---\n{VSPHERE}"),
        serde_json::to_string_pretty(&list)
            .unwrap()
            .replace("  ", "\t"),
        list["items"].to_string(),
        edited(
            &anchored,
            "{kind: VSphereMachineConfig, name: large}",
            "{name: large, <<: *ref}",
        ),
        edit("\"1.30\"", "1.30"),
        edit("insecure: false", "insecure: No"),
        edit(
            "numCPUs: 8",
            "numcpus: \"8\"\n  folder: \"\"\n  tags: []\n  other: {a: null}",
        ),
        edit("count: 3", "count: 3\n    count: 3"),
        edit("  name: shop\n", served),
    ];
    let all = texts.map(String::into_bytes).into_iter();
    for bytes in all.chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]) {
        let (outcome, text) = (imported(&bytes[..]), String::from_utf8_lossy(&bytes));
        assert_eq!(
            notes(&outcome, Severity::Error) + &notes(&outcome, Severity::Loss),
            "",
            "{text}"
        );
        assert_eq!(outcome.spec.unwrap(), spec_of(VSPHERE), "{text}");
    }
}

#[test]
fn text_stays_text() {
    let certificate =
        "-----BEGIN CERTIFICATE-----\n---\nMII\\B'\"\"\"\n-----END CERTIFICATE-----\n";
    let block: String = certificate
        .lines()
        .map(|line| format!("    {line}\n"))
        .collect();
    let config = with_spec(&format!(
        "registryMirrorConfiguration:\n  endpoint: m\n  caCertContent: |\n{block}"
    ));
    let config = edited(
        &config,
        "{tier: web}",
        "{a: off, b: 010, example.com/c: 1.30, d: }",
    );
    let text = spec_of(config.replace('\n', "\r\n"));
    assert_holds(&text, &["\n---\nMII"]);
    let spec: toml::Value = toml::from_str(&text).unwrap();
    assert_eq!(spec["machines"]["mirror_ca"].as_str(), Some(certificate));
    assert_holds(
        &text,
        &[r#"labels = { a = "off", b = "010", d = "", "example.com/c" = "1.30" }"#],
    );
}

#[test]
fn a_fault_is_named_with_its_line() {
    let level = |n| {
        format!(
            "a{n}: &a{n} [{}]\n",
            vec![format!("*a{}", n - 1); 9].join(", ")
        )
    };
    let bomb = format!("a0: &a0 [x]\n{}", (1..12).map(level).collect::<String>());
    let cases = [
        (
            edit("ssd", "<< DATASTORE >>"),
            ":47: VSphereMachineConfig/small spec.datastore: the template mark `<< DATASTORE >>`",
        ),
        (
            edit("count: 3", "count: ${COUNT:=3}"),
            ":15: Cluster/shop spec.controlPlaneConfiguration.count: the template mark `${COUNT}`",
        ),
        (
            edit("10.0.0.10", "{{ .Host }}"),
            ":17: the template mark `{{ .Host }}`",
        ),
        (
            edit("dc1", "\"dc-{{ .Site }}\""),
            ":35: VSphereDatacenterConfig/north spec.datacenter: the template mark `{{ .Site }}`",
        ),
        (
            edit("name: web", "name: <no value>"),
            ":20: Cluster/shop spec.workerNodeGroupConfigurations[0].name: the template mark",
        ),
        (
            edit("numCPUs: 8", "numCPUs: many"),
            ":58: VSphereMachineConfig/large spec.numCPUs: this is not a whole number",
        ),
        (
            edit("[192.168.0.0/16]", "192.168.0.0/16"),
            ":11: Cluster/shop spec.clusterNetwork.pods.cidrBlocks: this is not a list",
        ),
        (
            edit("192.168.0.0/16", "192.168.0.0/99"),
            ":11: Cluster/shop spec.clusterNetwork.pods.cidrBlocks[0]: in the spec's `network.pods`",
        ),
        (
            edit("count: 3", "count: 2"),
            ":15: Cluster/shop spec.controlPlaneConfiguration.count: in the spec's `pools.control-plane.count`",
        ),
        (
            edit("NoSchedule", "Never"),
            ":25: Cluster/shop spec.workerNodeGroupConfigurations[0].taints[0]: \"Never\"",
        ),
        (
            edit(
                "{kind: VSphereDatacenterConfig",
                "{kind: SnowDatacenterConfig",
            ),
            "\"SnowDatacenterConfig\" is not a provider",
        ),
        (edit("    count: 3", "\tcount: 3"), "indent with spaces"),
        (edit("---\n", ""), ":2: `kind` is given again on line 29"),
        (
            edit("{tier: web}", "&a [*a]"),
            ":23: this alias is inside its own anchor",
        ),
        (
            edit("kind: Cluster", "kind:\u{a0}Cluster"),
            "a no-break space",
        ),
        ("just words".to_owned(), ":1: this is plain text"),
        (bomb, "the aliases stand for more than 4 MiB"),
        (
            format!("{}{}", "[".repeat(200), "]".repeat(200)),
            "nested more than 100 levels",
        ),
        (" ".repeat(SIZE_LIMIT + 1), "larger than 32 MiB"),
    ];
    for (text, message) in cases {
        let outcome = imported(text);
        assert_holds(&notes(&outcome, Severity::Error), &[message]);
        assert_eq!(outcome.spec, None);
    }
    let latin = imported(&b"a: b\nc: caf\xe9\n"[..]);
    assert_holds(
        &notes(&latin, Severity::Error),
        &["in.yaml:2: the file is not UTF-8"],
    );
}

#[test]
fn what_is_not_carried_over_is_listed_once() {
    let config = with_spec("future: {a: {b: 1, c: [2, 3]}}\nswitch: false");
    let config = edited(
        &config,
        "numCPUs: 8",
        "numCPUs: 4\n  numCPUs: 8\n  memoryMiBs: 1",
    );
    let config = edited(&config, "{tier: web}", "{tier: web, kubernetes.io/own: x}");
    let outcome =
        imported(config + "---\nkind: Service\nmetadata: {name: db}\nspec: {a: 1, b: 2}\n");
    assert_eq!(outcome.spec.as_ref(), Some(&spec_of(VSPHERE)));
    let losses = notes(&outcome, Severity::Loss);
    let expected = [
        ":23: Cluster/shop spec.workerNodeGroupConfigurations[0].labels[\"kubernetes.io/own\"]: not carried",
        ":27: Cluster/shop spec.future: not carried over",
        ":28: Cluster/shop spec.switch: not carried over",
        ":60: `numCPUs` is given again on line 61",
        ":62: VSphereMachineConfig/large spec.memoryMiBs: not carried over; if `memoryMiB` is meant",
        ":71: Service/db: not carried over",
    ];
    assert_holds(&losses, &expected);
    assert_eq!(losses.lines().count(), expected.len(), "{losses}");
}

#[test]
fn no_credential_is_copied_or_quoted() {
    let config = with_spec(
        "licenseToken: hunter2\n\
         password: hunter2\n\
         proxyConfiguration: {httpProxy: 'me:hunter2@proxy:3128', httpsProxy: 'http://me:hunter2/@x@proxy:3128'}",
    );
    let more = "count: 3\n    \
        apiServerExtraArgs: {oidc-client-secret: hunter2, hook: 'https://h/a?token=hunter2', token-auth-file: /etc/t}\n    \
        auditPolicyContent: \"a: b\\npassword: hunter2\\n\"\n    \
        kubeletConfiguration: {staticPodURLHeader: {Authorization: Bearer hunter2}, maxPods: 9}";
    let config = edited(&config, "count: 3", more);
    let key = "- \"-----BEGIN OPENSSH PRIVATE KEY-----\\nhunter2\"\n        - ssh-ed25519";
    let secret = "---\nkind: Secret\nmetadata: {name: login}\nstringData: {a: hunter2}\n";
    let outcome = imported(edited(&config, "- ssh-ed25519", key) + secret);
    assert!(!format!("{outcome:?}").contains("hunter2"), "{outcome:#?}");
    let kept = [
        "https = \"http://proxy:3128\"",
        "hook = \"https://h/a\"",
        "token-auth-file",
        "maxPods: 9",
    ];
    assert_holds(outcome.spec.as_ref().unwrap(), &kept);
    let losses = notes(&outcome, Severity::Loss);
    assert_eq!(losses.matches("credential").count(), 9, "{losses}");

    for broken in [
        "'https://me:hunter2@h'",
        "[hunter2",
        "${HOST:-hunter2}",
        "{a: hunter2}",
    ] {
        let outcome = imported(edit("192.168.0.0/16", broken));
        assert!(
            outcome.spec.is_none() && !format!("{outcome:?}").contains("hunter2"),
            "{outcome:#?}"
        );
    }
}
