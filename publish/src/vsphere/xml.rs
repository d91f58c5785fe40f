//! The XML of vSphere's SOAP messages, as a tree that can be read, changed and sent back.
//!
//! The server holds children to its schema's order, so they are always built in that order.

use std::fmt;

use anyhow::{Context, Result, ensure};

const SCHEMA_INSTANCE: &str = "http://www.w3.org/2001/XMLSchema-instance";
/// Elements are built, written and dropped by recursion.
const DEEPEST: usize = 100;

#[derive(Clone, Debug, Default)]
pub struct Element {
    pub name: String,
    /// The `type` attribute, which a reference has.
    pub kind: Option<String>,
    /// `xsi:type`.
    pub class: Option<String>,
    pub text: String,
    pub children: Vec<Element>,
}

/// Names a managed object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reference {
    pub kind: String,
    pub id: String,
}

impl Reference {
    pub fn named(&self, name: &str) -> Element {
        Element {
            kind: Some(self.kind.clone()),
            ..leaf(name, &self.id)
        }
    }
}

pub fn leaf(name: &str, text: impl ToString) -> Element {
    Element {
        name: name.to_owned(),
        text: text.to_string(),
        ..Element::default()
    }
}

pub fn branch(name: &str, children: impl IntoIterator<Item = Element>) -> Element {
    Element {
        children: children.into_iter().collect(),
        ..leaf(name, "")
    }
}

impl Element {
    pub fn parse(xml: &str) -> Result<Self> {
        let document = roxmltree::Document::parse(xml)?;
        let is_shallow = |node: roxmltree::Node| node.ancestors().nth(DEEPEST).is_none();
        ensure!(document.descendants().all(is_shallow), "it nests too deep");
        Ok(Self::of(document.root_element()))
    }

    fn of(node: roxmltree::Node) -> Self {
        let kind = |namespace| {
            let mut all = node.attributes();
            let found = all.find(|it| it.name() == "type" && it.namespace() == namespace);
            found.map(|it| it.value().to_owned())
        };
        let children = Vec::from_iter(node.children().filter(|it| it.is_element()).map(Self::of));
        let text = node.text().filter(|_| children.is_empty());
        Self {
            name: node.tag_name().name().to_owned(),
            kind: kind(None),
            class: kind(Some(SCHEMA_INSTANCE)),
            text: text.unwrap_or_default().to_owned(),
            children,
        }
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Self> {
        self.children.iter().filter(move |it| it.name == name)
    }

    /// By names with `/` between them.
    pub fn get(&self, path: &str) -> Option<&Self> {
        (path.split('/')).try_fold(self, |at, name| {
            at.children.iter().find(|it| it.name == name)
        })
    }

    pub fn need(&self, path: &str) -> Result<&Self> {
        (self.get(path)).with_context(|| format!("vCenter's reply has no `{path}`"))
    }

    pub fn text_at(&self, path: &str) -> &str {
        self.get(path).map_or("", |it| &it.text)
    }

    pub fn reference(&self) -> Reference {
        Reference {
            kind: self.kind.clone().unwrap_or_default(),
            id: self.text.clone(),
        }
    }

    /// The text of every such element, at any depth.
    pub fn texts(&self, name: &str) -> Vec<&str> {
        let own = (self.name == name).then_some(self.text.as_str());
        let below = self.children.iter().flat_map(|it| it.texts(name));
        own.into_iter().chain(below).collect()
    }

    pub fn envelope(&self) -> String {
        format!(
            r#"<?xml version="1.0" encoding="UTF-8"?><soap:Envelope xmlns:soap="http://schemas.xmlsoap.org/soap/envelope/" xmlns:xsd="http://www.w3.org/2001/XMLSchema" xmlns:xsi="{SCHEMA_INSTANCE}"><soap:Body><{0} xmlns="urn:vim25">{1}</{0}></soap:Body></soap:Envelope>"#,
            self.name,
            String::from_iter(self.children.iter().map(Self::to_string)),
        )
    }
}

fn escaped(text: &str) -> String {
    let pairs = [
        ('&', "&amp;"),
        ('<', "&lt;"),
        ('>', "&gt;"),
        ('"', "&quot;"),
        ('\r', "&#13;"),
    ];
    (pairs.iter()).fold(text.to_owned(), |text, (from, to)| text.replace(*from, to))
}

impl fmt::Display for Element {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "<{}", self.name)?;
        for (name, value) in [("type", &self.kind), ("xsi:type", &self.class)] {
            if let Some(value) = value {
                write!(out, r#" {name}="{}""#, escaped(value))?;
            }
        }
        write!(out, ">{}", escaped(&self.text))?;
        self.children.iter().try_for_each(|it| it.fmt(out))?;
        write!(out, "</{}>", self.name)
    }
}
