//! Debian's archive formats and rules, as pure functions over text.
//!
//! Trust runs from a [`Keyring`] to a [`Release`], from its checksums to an index of [`Package`]s,
//! and from theirs to each `.deb`. [`solve`] chooses among the packages.

mod index;
mod keyring;
mod program;
mod relation;
mod release;
mod solve;
mod stanza;
mod timestamp;
mod universe;
mod version;

pub use index::{Package, parse_index, trim_index};
pub use keyring::Keyring;
pub use program::Program;
pub use relation::{Relation, clauses};
pub use release::Release;
pub use solve::{Unsolvable, solve};
pub use stanza::{Stanza, stanzas};
pub use timestamp::Timestamp;
pub use universe::{Candidate, Standing};
pub use version::Version;
