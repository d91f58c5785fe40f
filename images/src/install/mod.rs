use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The numbers of system accounts, which the lock pins.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AccountIds {
    #[serde(default)]
    pub users: BTreeMap<String, u32>,
    #[serde(default)]
    pub groups: BTreeMap<String, u32>,
}
