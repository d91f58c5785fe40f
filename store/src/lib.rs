//! Content-addressed objects and the build graph. Knows nothing of clusters or images.
//!
//! Internal to kbuild: the product is the command line and its files, and this API may change
//! in any release.

pub mod atomic;
mod digest;
pub mod download;
mod error;
mod graph;
mod parallel;
mod pieces;
mod progress;
mod record;
mod store;
mod sweep;

pub use digest::{Blob, Digest, ParseDigestError};
pub use error::Error;
pub use graph::{Built, Graph, Output, Step};
pub use parallel::map_in_order;
pub use pieces::{Piece, Pieces, PiecesReader};
pub use progress::{Progress, Silent, Task, Unit};
pub use record::{Notary, Record};
pub use store::{ObjectWriter, Store};
pub use sweep::{Candidate, Keep, Limits, Swept};
