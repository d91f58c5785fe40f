//! Reading a file of Kubernetes objects as kubectl does: YAML 1.1 or JSON, any number of
//! documents, with Lists opened. No error quotes the file, which may hold a Secret.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const MAX_FILE_BYTES: u64 = 32 << 20;

/// What makes two objects the same one, in whichever API version.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Identity {
    pub group: String,
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
}

impl std::fmt::Display for Identity {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(out, "{} {namespace}/{}", self.kind, self.name),
            None => write!(out, "{} {}", self.kind, self.name),
        }
    }
}

#[derive(Debug)]
pub struct Manifest {
    /// File and document.
    pub place: String,
    /// As written: only the API knows whether the kind has namespaces.
    pub identity: Identity,
    pub version: String,
    pub body: Value,
}

pub fn parse(file: &str, bytes: &[u8]) -> Result<Vec<Manifest>> {
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "{file} is larger than {} MiB; split it",
        MAX_FILE_BYTES >> 20
    );
    let text =
        str::from_utf8(bytes).map_err(|_| anyhow!("{file} is not UTF-8 text; save it as that"))?;
    let options = serde_saphyr::options! {
        with_snippet: false,
        legacy_octal_numbers: true,
        budget: serde_saphyr::budget! {
            max_documents: 10_000,
            max_nodes: 1_500_000,
            max_events: 4_000_000,
            max_depth: 100,
        },
    };
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(text.trim_start_matches('\u{feff}'), options)
            .map_err(|error| anyhow!("{file} is not valid YAML: {error}"))?;
    let mut manifests = Vec::new();
    for (index, document) in documents
        .into_iter()
        .filter(|one| !one.is_null())
        .enumerate()
    {
        collect(
            format!("{file}, document {}", index + 1),
            document,
            &mut manifests,
        )?;
    }
    Ok(manifests)
}

fn collect(place: String, mut body: Value, manifests: &mut Vec<Manifest>) -> Result<()> {
    let is_list = body["kind"]
        .as_str()
        .is_some_and(|kind| kind.ends_with("List"));
    match body.get_mut("items").filter(|_| is_list).map(Value::take) {
        Some(Value::Array(items)) => {
            for (index, item) in items.into_iter().enumerate() {
                collect(format!("{place}, item {}", index + 1), item, manifests)?;
            }
        }
        Some(Value::Null) => {}
        Some(_) => bail!("{place}: `items` must be a list"),
        None => {
            let (identity, version) = identify(&body).with_context(|| place.clone())?;
            manifests.push(Manifest {
                place,
                identity,
                version,
                body,
            });
        }
    }
    Ok(())
}

fn identify(body: &Value) -> Result<(Identity, String)> {
    let text = |key: &str| -> Result<Option<&str>> {
        match key.split('.').fold(body, |value, part| &value[part]) {
            Value::Null => Ok(None),
            // Each becomes part of a URL.
            Value::String(text) if text.split('/').any(|part| part == "." || part == "..") => {
                bail!("`{key}` is not a name")
            }
            Value::String(text) => Ok(Some(text.as_str()).filter(|text| !text.is_empty())),
            _ => bail!("`{key}` must be text; put it in quotes"),
        }
    };
    let required = |key: &str| text(key)?.with_context(|| format!("`{key}` is missing"));
    let api_version = required("apiVersion")?;
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let identity = Identity {
        group: group.to_owned(),
        kind: required("kind")?.to_owned(),
        namespace: text("metadata.namespace")?.map(str::to_owned),
        name: required("metadata.name")?.to_owned(),
    };
    let annotations = &body["metadata"]["annotations"];
    ensure!(
        annotations.is_null() || annotations.is_object(),
        "`metadata.annotations` must be a mapping"
    );
    Ok((identity, version.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAP: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n";

    #[test]
    fn files_read_as_people_save_them() {
        let list = r#"{"kind": "List", "items": [{"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "b", "namespace": "n"}}]}"#;
        let text = format!(
            "\u{feff}---\n# nothing\n---\n{MAP}mode: 0644\nid: \"0644\"\ntext: |\n  x\n  y\n---\n---\n{list}\n---\nkind: List\nitems:\n"
        );
        let read = parse("f", text.replace('\n', "\r\n").as_bytes()).unwrap();
        let names: Vec<_> = read.iter().map(|one| one.identity.to_string()).collect();
        assert_eq!(names, ["ConfigMap a", "Deployment n/b"]);
        assert_eq!(read[0].body["mode"], 0o644);
        assert_eq!(read[0].body["id"], "0644");
        assert_eq!(read[0].body["text"], "x\ny\n");
        assert!(parse("f", b"").unwrap().is_empty());
    }

    #[test]
    fn a_bad_file_is_named_and_not_quoted() {
        for (text, cause) in [
            (
                format!("{MAP}---\nkind: Secret\n"),
                "f, document 2: `apiVersion` is missing",
            ),
            (format!("{MAP}password: \"hunter2\n"), "line 4"),
            (MAP.replace("name: a", "name: 1"), "put it in quotes"),
            (MAP.replace("name: a", "name: .."), "not a name"),
            (
                MAP.replace("name: a", "name: a, annotations: x"),
                "must be a mapping",
            ),
            ("hunter2".into(), "`apiVersion` is missing"),
            ("[".repeat(100_000), "not valid YAML"),
        ] {
            let said = format!("{:#}", parse("f", text.as_bytes()).unwrap_err());
            assert!(said.contains(cause) && !said.contains("hunter2"), "{said}");
        }
        assert!(
            parse("f", b"\xff\xfea\0")
                .unwrap_err()
                .to_string()
                .contains("UTF-8")
        );
    }
}
