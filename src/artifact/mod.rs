//! From the cluster model to artifacts: their names, their bytes, and keeping those in the store.
//!
//! No artifact holds a secret. Images are named here, but built by [`crate::image`].

mod agent_source;
mod bootstrap;
mod catalogue;
mod documents;
mod hidden;
mod multipart;
mod pull_files;
mod render;
mod size;
mod user_data;

pub use agent_source::AgentSource;
pub use catalogue::{Artifact, Catalogue, NoMatch, Source};
pub use documents::{Document, Subject};
pub use hidden::in_base64;
pub use pull_files::{Values, paths as pull_paths, stored_secret};
pub use render::{Kept, Rendered, keep};
pub use size::{Oversize, foresee as foresee_size};
pub use user_data::{IDENTITY_PATH, identity, launch_format, listed_cloud_init};
