//! Every key of a spec, an environment's file and a recipe, as data: for editors and for the manual.
//!
//! `keys` describes them as [`Shape`]s, from which `json` writes a JSON Schema and `reference` writes
//! `docs/keys.md`. Providers' keys come from the tables that the spec is read against. The rest is
//! read by hand, so the tests in `tests/it/schema/reader.rs` ask the reader about each key of each
//! table, and fail where the two differ.

mod json;
mod keys;
mod reference;
mod shape;

pub use reference::reference;
pub use shape::{Key, Need, Shape, When};

/// A kind of file that users write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Document {
    Spec,
    Environment,
    Recipe,
}

impl Document {
    pub const ALL: [Self; 3] = [Self::Spec, Self::Environment, Self::Recipe];

    pub fn keys(self) -> Vec<Key> {
        match self {
            Self::Spec => keys::spec(),
            Self::Environment => keys::environment(),
            Self::Recipe => keys::recipe(),
        }
    }

    /// In draft 7. It accepts all that kbuild does, and leaves the rules that span keys to kbuild.
    pub fn json_schema(self) -> serde_json::Value {
        json::schema(self)
    }
}
