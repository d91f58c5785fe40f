//! Secrets as they would be after issuing, for a plan that issues nothing.

use super::format::FORMAT;
use super::{Entry, Generation, Name, Secrets, Version};

impl Entry {
    pub fn is_placeholder(&self) -> bool {
        self.current == Version::placeholder()
    }
}

impl Secrets {
    /// A copy in which each of `names` is a placeholder: the same every time, and with no value.
    pub fn with_placeholders<'a>(&self, names: impl IntoIterator<Item = &'a Name>) -> Self {
        let placeholder = Entry {
            format: FORMAT,
            sealed_to: String::new(),
            current: Version::placeholder(),
            generations: vec![Generation {
                version: Version::placeholder(),
                public: "-----BEGIN NOT ISSUED YET-----\n-----END NOT ISSUED YET-----\n".into(),
                sealed: String::new(),
            }],
        };
        let mut entries = self.entries.clone();
        entries.extend((names.into_iter()).map(|name| (name.clone(), placeholder.clone())));
        Self {
            dir: self.dir.clone(),
            index: self.index.clone(),
            entries,
        }
    }
}
