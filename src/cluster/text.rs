//! Checked text: names, the macros that make such types, and what they say when they refuse.

/// Why a value was refused, and what to write instead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}; {remedy}")]
pub struct Invalid {
    pub cause: String,
    pub remedy: String,
}

impl Invalid {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            remedy: remedy.into(),
        }
    }

    /// `text` is not `what`, which should be written as `form` says.
    pub fn not(text: &str, what: &str, form: impl Into<String>) -> Self {
        if super::holds_private_key(text) {
            return Self::new(format!("a private key is not {what}"), form);
        }
        let shown: String = text.chars().take(80).collect();
        let cut = if shown.len() < text.len() { "…" } else { "" };
        Self::new(format!("{shown:?}{cut} is not {what}"), form)
    }

    /// Refuses `text`, as [`Self::not`] does, unless it is good.
    pub fn unless(is_good: bool, text: &str, what: &str, form: &str) -> Result<(), Self> {
        (is_good.then_some(())).ok_or_else(|| Self::not(text, what, form))
    }

    /// `text` is none of the `known` names of `what`.
    pub fn unknown(text: &str, what: &str, known: &[&str]) -> Self {
        let remedy = match nearest(text, known) {
            Some(meant) => format!("did you mean {meant:?}?"),
            None if known.is_empty() => "there is none; define it first".to_owned(),
            None => format!("use {}", one_of(known)),
        };
        Self::not(text, what, remedy)
    }
}

/// The one of `known` that `text` is most likely a slip for.
pub fn nearest<'a>(text: &str, known: &[&'a str]) -> Option<&'a str> {
    let fold = |text: &str| text.to_lowercase().replace(['-', '_', ' '], "");
    // Past these sizes, many slips among many names would take quadratic time.
    if text.len() > 128 || known.len() > 256 {
        return None;
    }
    let text = fold(text);
    let scored = known
        .iter()
        .map(|name| (strsim::osa_distance(&text, &fold(name)), *name));
    let (distance, name) = scored.min_by_key(|(distance, _)| *distance)?;
    (distance <= text.len().max(3) / 3).then_some(name)
}

/// "`a`, `b` or `c`", cut short if the list is long.
pub fn one_of(names: &[&str]) -> String {
    const MOST: usize = 24;
    let mut quoted: Vec<_> = names
        .iter()
        .take(MOST)
        .map(|name| format!("`{name}`"))
        .collect();
    if names.len() > MOST {
        quoted.push(format!("{} more", names.len() - MOST));
    }
    match quoted.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} or {last}", rest.join(", ")),
        _ => quoted.concat(),
    }
}

/// Whether `text` is not empty, and holds only ASCII letters, digits and `others`.
pub fn is_word(text: &str, others: &str) -> bool {
    !text.is_empty()
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

pub(super) fn is_dns_label(text: &str) -> bool {
    is_word(text, "-")
        && text.len() <= 63
        && !text.contains(char::is_uppercase)
        && text.trim_matches('-') == text
}

/// Defines a string that `$check` has accepted, in the form that it returned.
macro_rules! checked_text {
    ($(#[$doc:meta])* $name:ident, $check:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::str::FromStr for $name {
            type Err = Invalid;
            fn from_str(text: &str) -> Result<Self, Invalid> {
                $check(text).map(|text| Self(text.into()))
            }
        }

        impl std::ops::Deref for $name {
            type Target = str;
            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl std::borrow::Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

/// Defines an enum whose variants the spec writes as words.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident, $what:literal,
     { $($(#[$more:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
        pub enum $name {
            $($(#[$more])* #[serde(rename = $word)] $variant,)+
        }

        impl $name {
            pub const NAMES: &[&str] = &[$($word),+];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }
        }

        impl std::str::FromStr for $name {
            type Err = Invalid;
            fn from_str(text: &str) -> Result<Self, Invalid> {
                match text {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(Invalid::unknown(text, $what, Self::NAMES)),
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

pub(crate) use {checked_text, choice};

checked_text! {
    /// The name of a cluster, image, pool, host or repository: a DNS label.
    Name, check_name
}

impl Name {
    /// Shorter than other names, since names in clouds and DNS are made by adding to it.
    pub const CLUSTER_LIMIT: usize = 40;

    /// The closest name to free text such as a folder's name, if any.
    pub fn like(text: &str, limit: usize) -> Option<Self> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric());
        let mut name = words
            .filter(|word| !word.is_empty())
            .collect::<Vec<_>>()
            .join("-");
        name.truncate(limit);
        let name = name.trim_end_matches('-').to_ascii_lowercase();
        is_dns_label(&name).then_some(Self(name))
    }

    /// A node that pulls names itself, and may have dots in its name.
    pub fn for_node(text: &str) -> Option<Self> {
        kbuild_agent::pull::is_node_name(text).then(|| Self(text.into()))
    }

    pub fn for_cluster(text: &str) -> Result<Self, Invalid> {
        check_length(text, Self::CLUSTER_LIMIT)?;
        text.parse()
    }
}

fn check_length(name: &str, limit: usize) -> Result<(), Invalid> {
    match name.chars().count() {
        length if length > limit => Err(Invalid::new(
            format!("this name is {length} characters long"),
            format!("shorten it to at most {limit}"),
        )),
        _ => Ok(()),
    }
}

fn check_name(text: &str) -> Result<&str, Invalid> {
    check_length(text, 63)?;
    if is_dns_label(text) {
        return Ok(text);
    }
    let example = Name::like(text, 63).map_or("node-1".to_owned(), |name| name.0);
    let form = format!("use lower-case letters, digits and inner hyphens, as in {example:?}");
    Err(Invalid::not(text, "a valid name", form))
}

checked_text! {
    /// A user or group on a node, by name or number.
    Account, check_account
}

impl Account {
    pub fn root() -> Self {
        Self("root".to_owned())
    }
}

fn check_account(text: &str) -> Result<&str, Invalid> {
    if is_word(text, "._-") && text.len() <= 32 && !text.starts_with(['-', '.']) {
        return Ok(text);
    }
    let form = "use up to 32 letters, digits and `._-`, as in \"root\"";
    Err(Invalid::not(text, "a user or group", form))
}
