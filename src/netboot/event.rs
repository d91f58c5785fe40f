//! What an operator is told.

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Event {
    pub event: Kind,
    pub host: Option<String>,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Listening,
    Reloaded,
    Waiting,
    Unlisted,
    Unanswered,
    Offered,
    Booting,
    Progress,
    Entrusted,
    Denied,
    Installed,
    Kept,
    Wiped,
    Refused,
    Failed,
    Up,
    Joining,
    Joined,
    Warning,
    Ended,
}

impl Event {
    pub fn new(event: Kind, host: Option<&str>, text: impl Into<String>) -> Self {
        Self {
            event,
            host: host.map(Into::into),
            text: text.into(),
        }
    }
}
