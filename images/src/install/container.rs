//! A container image of one static program, as an OCI archive that needs no registry.

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};

use crate::debian::Program;
use kbuild_store::download::Sha256;

#[derive(Clone, Debug, Serialize)]
pub struct Container {
    /// Such as `localhost/NAME:TAG`.
    pub reference: String,
    /// The program's path in the tree.
    pub program: String,
    pub args: Vec<String>,
}

impl Container {
    /// The archive, for the architecture of `program`. Equal inputs give equal bytes.
    pub(super) fn archive(&self, program: &[u8]) -> Result<Vec<u8>> {
        let parsed = Program::parse(program)?;
        ensure!(parsed.is_static(), "{} is not static", self.program);
        let name = crate::tree::split(&self.program).1;
        let layer = tar_of([(name.to_owned(), program)], 0o755)?;
        let command = [vec![format!("/{name}")], self.args.clone()].concat();
        let config = serde_json::to_vec(&json!({
            "architecture": parsed.arch,
            "config": { "Entrypoint": command, "User": "65535:65535" },
            "os": "linux",
            "rootfs": { "diff_ids": [digest(&layer)], "type": "layers" },
        }))?;
        let manifest = serde_json::to_vec(&json!({
            "config": descriptor("config.v1+json", &config),
            "layers": [descriptor("layer.v1.tar", &layer)],
            "mediaType": media_type("manifest.v1+json"),
            "schemaVersion": 2,
        }))?;
        let mut entry = descriptor("manifest.v1+json", &manifest);
        entry["annotations"] = json!({
            "io.containerd.image.name": self.reference,
            "org.opencontainers.image.ref.name": self.reference,
        });
        entry["platform"] = json!({ "architecture": parsed.arch, "os": "linux" });
        let index = serde_json::to_vec(&json!({ "manifests": [entry], "schemaVersion": 2 }))?;

        let layout: &[u8] = br#"{"imageLayoutVersion":"1.0.0"}"#;
        let head = [("oci-layout", layout), ("index.json", &index)];
        let blobs = [&manifest, &config, &layer]
            .map(|blob| (format!("blobs/sha256/{}", Sha256::of(blob)), &blob[..]));
        let head = head.map(|(name, bytes)| (name.to_owned(), bytes));
        tar_of(head.into_iter().chain(blobs), 0o644)
    }
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", Sha256::of(bytes))
}

fn descriptor(kind: &str, bytes: &[u8]) -> Value {
    json!({ "digest": digest(bytes), "mediaType": media_type(kind), "size": bytes.len() })
}

fn tar_of<'a>(files: impl IntoIterator<Item = (String, &'a [u8])>, mode: u32) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, bytes) in files {
        let mut header = tar::Header::new_ustar();
        header.set_size(bytes.len() as u64);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_entry_type(tar::EntryType::Regular);
        archive.append_data(&mut header, path, bytes)?;
    }
    Ok(archive.into_inner()?)
}
