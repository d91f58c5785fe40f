//! `kbuild certs list`

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use time::OffsetDateTime;

use super::short;
use crate::cli::plan::secrets;
use crate::cli::project::Project;
use crate::cli::{Context, output};
use crate::pki::rotation::{Journal, can_rotate};
use crate::pki::{self, Kind, Wanted, encryption};
use crate::secrets::{Name, REENCRYPT};

#[derive(Serialize)]
struct Row<'a> {
    name: &'a Name,
    kind: &'static str,
    ca: Option<&'a Name>,
    /// Seconds since 1970.
    expires_at: Option<i64>,
    due: Option<String>,
    /// What to do, if a recipient who was removed could open it.
    exposed: Option<String>,
}

pub fn run(context: &Context, project: &Project, wanted: &[Wanted]) -> Result<()> {
    let secrets = secrets(project)?;
    let due = pki::due(wanted, &secrets, OffsetDateTime::now_utc())?.into_iter();
    let due = BTreeMap::from_iter(due.map(|one| (&one.wanted.name, one.reason)));
    let (exposed, rotation) = (secrets.exposed()?, Journal::of(&secrets)?.under_way);
    let mut rows = Vec::new();
    for one @ Wanted { name, kind } in wanted {
        let in_use = match kind {
            Kind::Key => &encryption::name(encryption::in_use(&secrets)?)?,
            _ => name,
        };
        let (kind, ca, expires) = match kind {
            Kind::Ca { .. } => ("ca", None, true),
            Kind::Leaf { ca, .. } => ("certificate", Some(ca), true),
            Kind::JoinToken => ("token", None, false),
            _ => ("key", None, false),
        };
        let end = (expires && secrets.get(name).is_some()).then(|| pki::end_of(&secrets, name));
        rows.push(Row {
            name,
            kind,
            ca,
            expires_at: end.transpose()?.map(OffsetDateTime::unix_timestamp),
            due: due.get(name).map(ToString::to_string),
            // A certificate cannot be revoked, so only its CA's row tells.
            exposed: (ca.is_none() && exposed.contains(in_use)).then(|| remedy(one)),
        });
    }
    rows.extend(exposed.iter().filter_map(|&name| {
        let set = format!("change it, and `kbuild secret set {}`", name.for_user()?);
        Some(Row {
            name,
            kind: "secret",
            ca: None,
            expires_at: None,
            due: None,
            exposed: Some(set),
        })
    }));
    if !secrets.is_sealed_to(project.access().recipients)? {
        output::warning(REENCRYPT);
    }
    if context.globals.json {
        let rotation = (rotation.as_ref())
            .map(|it| json!({ "stage": it.stage, "names": Vec::from_iter(it.replaces.keys()) }));
        return output::json(&json!({ "certificates": rows, "rotation": rotation }));
    }
    let cells = rows.into_iter().map(|row| {
        let end = (row.expires_at).and_then(|at| OffsetDateTime::from_unix_timestamp(at).ok());
        let rotating = rotation.as_ref().filter(|it| it.covers(row.name.as_str()));
        let notes = [
            rotating.map(|it| format!("rotating, at {}", it.stage)),
            row.due,
            (row.exposed).map(|remedy| format!("known to a removed recipient: {remedy}")),
        ];
        [
            row.name.to_string(),
            row.kind.into(),
            row.ca.map_or("-", short).into(),
            end.map_or("-".into(), |end| end.date().to_string()),
            Vec::from_iter(notes.into_iter().flatten()).join("; "),
        ]
    });
    let header = ["NAME", "KIND", "CA", "EXPIRES", "NOTE"].map(String::from);
    output::table(&Vec::from_iter([header].into_iter().chain(cells)))
}

fn remedy(wanted: &Wanted) -> String {
    match wanted.kind {
        _ if can_rotate(wanted) => format!("`kbuild certs rotate {}`", short(&wanted.name)),
        Kind::PoolKey => "move to a pool of a new name".into(),
        Kind::RootKey => "take away their right to write to the store".into(),
        _ => "kbuild cannot replace it".into(),
    }
}
