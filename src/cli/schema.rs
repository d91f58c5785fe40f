//! `kbuild schema`

use anyhow::Result;

use super::output;
use crate::spec::schema::Document;

/// Print a JSON Schema, for editors to check and complete keys
///
/// Save it beside the spec, and start the spec with the line `#:schema ./kbuild.schema.json`. Taplo,
/// Even Better TOML and Tombi read that line.
#[derive(clap::Args)]
pub struct Args {
    /// The kind of file that it describes
    #[arg(value_enum, default_value = "spec")]
    kind: Kind,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    /// kbuild.toml
    Spec,
    /// kbuild.environment.toml
    Environment,
    /// recipes/NAME.toml
    Recipe,
}

pub fn run(args: &Args) -> Result<()> {
    let document = match args.kind {
        Kind::Spec => Document::Spec,
        Kind::Environment => Document::Environment,
        Kind::Recipe => Document::Recipe,
    };
    output::json(&document.json_schema())
}
