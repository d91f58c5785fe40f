//! The fields that relate packages: commas mean "and", and bars mean "or".

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::fmt;

use anyhow::{Context, Result};

use super::Version;

/// Longest first. A lone `<` or `>` is an old way to write `<=` or `>=`.
const OPERATORS: [(&str, &[Ordering]); 7] = [
    ("<<", &[Less]),
    ("<=", &[Less, Equal]),
    (">=", &[Greater, Equal]),
    (">>", &[Greater]),
    ("=", &[Equal]),
    ("<", &[Less, Equal]),
    (">", &[Greater, Equal]),
];

/// `name[:qualifier] [(operator version)]`
#[derive(Clone, Copy, Debug)]
pub struct Relation<'a> {
    pub name: &'a str,
    /// `any`, `native` or an architecture.
    pub(super) qualifier: Option<&'a str>,
    bound: Option<Bound<'a>>,
}

#[derive(Clone, Copy, Debug)]
struct Bound<'a> {
    operator: &'static str,
    admitted: &'static [Ordering],
    version: Version<'a>,
}

impl<'a> Relation<'a> {
    /// Also takes `name=version`, as apt's command line does.
    pub fn parse(text: &'a str) -> Result<Self> {
        let text = text.trim();
        Self::try_parse(text).with_context(|| format!("{text:?} is not a valid package relation"))
    }

    fn try_parse(text: &'a str) -> Option<Self> {
        let (name, rest) = text.split_at(text.find(['(', '=']).unwrap_or(text.len()));
        let bound = match rest.strip_prefix('(') {
            Some(inner) => Some(Bound::parse(inner.strip_suffix(')')?)?),
            None if rest.is_empty() => None,
            None => Some(Bound::parse(rest)?),
        };
        let name = Some(name.trim_end()).filter(|name| is_word(name))?;
        let qualified = name.split_once(':');
        Some(Self {
            name: qualified.map_or(name, |(name, _)| name),
            qualifier: qualified.map(|(_, qualifier)| qualifier),
            bound,
        })
    }

    pub(super) fn version(&self) -> Option<Version<'a>> {
        self.bound.map(|bound| bound.version)
    }

    /// `None` is what an unversioned `Provides` offers; it meets no bound.
    pub(super) fn admits(&self, version: Option<Version>) -> bool {
        self.bound.is_none_or(|bound| {
            version.is_some_and(|version| bound.admitted.contains(&version.cmp(&bound.version)))
        })
    }
}

impl<'a> Bound<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (operator, admitted, version) =
            OPERATORS.iter().find_map(|&(operator, admitted)| {
                Some((operator, admitted, text.trim().strip_prefix(operator)?))
            })?;
        let version = Version(Some(version.trim()).filter(|version| is_word(version))?);
        Some(Self {
            operator,
            admitted,
            version,
        })
    }
}

pub(super) fn is_word(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"+-.:~_".contains(&byte);
    !text.is_empty() && text.bytes().all(is_allowed)
}

impl fmt::Display for Relation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        if let Some(qualifier) = self.qualifier {
            write!(f, ":{qualifier}")?;
        }
        match self.bound {
            Some(bound) => write!(f, " ({} {})", bound.operator, bound.version.0),
            None => Ok(()),
        }
    }
}

/// A field's clauses, each a list of alternatives.
pub fn clauses(field: &str) -> impl Iterator<Item = Result<Vec<Relation<'_>>>> {
    let texts = field.split(',').filter(|text| !text.trim().is_empty());
    texts.map(|text| text.split('|').map(Relation::parse).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spacing_does_not_matter_and_nonsense_is_refused() {
        let parsed = clauses("a(>=1:2~)|b:any ,\n c ( << 3 ), d=4,").map(Result::unwrap);
        let texts: Vec<_> = parsed.flatten().map(|r| r.to_string()).collect();
        assert_eq!(texts, ["a (>= 1:2~)", "b:any", "c (<< 3)", "d (= 4)"]);
        for bad in ["a b", "a (1)", "a (>= 1", "a (>=)", "(= 1)", "a |", "é"] {
            assert!(clauses(bad).any(|clause| clause.is_err()), "{bad}");
        }
    }

    #[test]
    fn each_operator_admits_what_policy_says() {
        let table = [
            ("<<", "1"),
            ("<=", "12"),
            ("=", "2"),
            (">=", "23"),
            (">>", "3"),
        ];
        for (operator, expected) in table {
            let text = format!("a ({operator} 2)");
            let relation = Relation::parse(&text).unwrap();
            let admitted = ["1", "2", "3"].into_iter();
            let admitted = admitted.filter(|v| relation.admits(Some(Version(v))));
            assert_eq!(admitted.collect::<String>(), expected);
            assert!(!relation.admits(None));
        }
    }
}
