use anyhow::Result;

use super::output;
use crate::spec::schema::Document;

/// Print a JSON Schema, for editors to check and complete keys
///
/// Save it, and name that file in the first line of yours: `#:schema ./kbuild.schema.json`.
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
