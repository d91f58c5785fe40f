//! KubeOne's and machine-controller's own files.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};

use super::{config, differences, imported, refusal};
use crate::api_server::corpus;
use crate::generated::SSH_KEY;
use crate::support::assert_holds;

/// By name, without the extension.
fn files(folder: &str) -> Option<BTreeMap<String, String>> {
    let entries = fs::read_dir(corpus()?.join("kubeone").join(folder)).unwrap();
    let read = entries.map(|entry| {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        (name, fs::read_to_string(path).unwrap())
    });
    Some(read.collect())
}

fn filled(text: &str) -> String {
    let mut parts = text.split("<< ");
    let start = parts.next().unwrap().to_owned();
    parts.fold(start, |text, part| {
        let (mark, rest) = part.split_once(" >>").unwrap();
        let credentials = [
            "PASSWORD",
            "TOKEN",
            "SECRET",
            "_USER",
            "ACCESS_KEY",
            "SERVICE_ACCOUNT",
            "CLIENT_ID",
        ];
        let value = match mark {
            "YOUR_PUBLIC_KEY" => SSH_KEY.to_owned(),
            "NUTANIX_PORT" => "9440".to_owned(),
            _ if credentials.iter().any(|it| mark.contains(it)) => "hunter2".to_owned(),
            _ => mark.to_lowercase(),
        };
        text + &value + rest
    })
}

#[test]
#[ignore = "needs tests/run"]
fn machine_deployments_name_their_unfilled_marks() {
    for (name, text) in files("machinedeployments").into_iter().flatten() {
        if name == "azure" {
            let marks = [
                "<< YOUR_RESOURCE_GROUP >>",
                "<< VNET_NAME >>",
                "<< SUBNET_NAME >>",
            ];
            assert_holds(&refusal(&[&text]), &marks);
            continue;
        }
        let imported = imported(&[&text]);
        assert_holds(
            &imported.notes,
            &["sshPublicKeys[0]: left out", "<< YOUR_PUBLIC_KEY >>"],
        );
        assert!(!imported.spec.contains("<<"), "{}", imported.spec);
    }
}

#[test]
#[ignore = "needs tests/run"]
fn filled_machine_deployments_render_as_they_were() {
    let left_out = [
        // It is `false`, and Go leaves that out too.
        "/spec/paused",
        // Credentials in clear.
        "/cloudProviderSpec/username",
        "/operatingSystemSpec/rhelSubscriptionManagerUser",
        "/operatingSystemSpec/rhelSubscriptionManagerPassword",
        "/operatingSystemSpec/rhsmOfflineToken",
    ];
    for (name, text) in files("machinedeployments").into_iter().flatten() {
        let text = filled(&text);
        let documents: Vec<Value> = serde_saphyr::from_multiple(&text).unwrap();
        let imported = imported(&[&text]);
        let mut found = differences(documents.last().unwrap(), &imported.objects[0]);
        found.retain(|path| !left_out.iter().any(|end| path.ends_with(end)));
        assert_eq!(found, [""; 0], "{name}\n{}", imported.spec);
        let said = imported.spec + &imported.notes;
        assert!(!said.contains("hunter2"), "{said}");
    }
}

#[test]
#[ignore = "needs tests/run"]
fn every_manifest_imports_and_its_pools_are_as_kubeone_makes_them() {
    let Some(files) = files("clusters") else {
        return;
    };
    let mut pools = 0;
    for (name, text) in files {
        let (manifest, imported): (Value, _) =
            (serde_saphyr::from_str(&text).unwrap(), imported(&[&text]));
        assert_holds(&imported.notes, &["is old"]);
        let workers = manifest["dynamicWorkers"]
            .as_array()
            .cloned()
            .unwrap_or_default();
        assert_eq!(imported.objects.len(), workers.len(), "{name}");
        for (worker, rendered) in workers.iter().zip(&imported.objects) {
            let expected = super::kubeone::as_kubeone_makes_it(&manifest, worker);
            assert_eq!(differences(&expected, rendered), [""; 0], "{name}");
            pools += 1;
        }
        if name == "aws-workers-full" {
            let tags = json!({ "kubernetes.io/cluster/test": "shared", "test-1-workers": "" });
            assert_eq!(
                config(&imported.objects[0])["cloudProviderSpec"]["tags"],
                tags
            );
        }
    }
    assert_eq!(pools, 4);
}
