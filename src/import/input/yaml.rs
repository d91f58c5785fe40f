//! From YAML's events to trees, with aliases and merges spelt out. JSON is YAML too.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, StrInput};

use super::{Flaw, marks};

const DEEPEST: usize = 100;
const MOST_VALUES: usize = 2_000_000;
/// How much all aliases of a file may stand for: each value counts 32, and each byte of text 1.
const ALIAS_ALLOWANCE: usize = 4 << 20;

pub struct Item {
    pub line: usize,
    pub body: Body,
    pub usage: Cell<Usage>,
    /// What to do about the fields below it that stay unread.
    pub advice: OnceCell<String>,
    /// The keys that were asked of it in vain.
    pub missed: RefCell<Vec<String>>,
    /// What its text holds, once that has been parsed.
    pub embedded: OnceCell<Rc<Item>>,
}

pub enum Body {
    Null,
    /// Only a plain one can be a number or a boolean.
    Scalar {
        text: String,
        is_plain: bool,
    },
    List(Vec<Rc<Item>>),
    Map(Vec<(String, Rc<Item>)>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    Unread,
    Read,
    /// It is not to be carried over, and all that is due has been said.
    Settled,
}

impl Item {
    fn new(line: usize, body: Body) -> Rc<Self> {
        Rc::new(Self {
            line,
            body,
            usage: Cell::new(Usage::Unread),
            advice: OnceCell::new(),
            missed: RefCell::default(),
            embedded: OnceCell::new(),
        })
    }

    pub fn any_child(&self, mut test: impl FnMut(&Self) -> bool) -> bool {
        match &self.body {
            Body::List(items) => items.iter().any(|item| test(item)),
            Body::Map(entries) => entries.iter().any(|(_, item)| test(item)),
            _ => false,
        }
    }

    pub fn is_empty(&self) -> bool {
        match &self.body {
            Body::Scalar { text, .. } => text.is_empty(),
            _ => !self.any_child(|child| !child.is_empty()),
        }
    }

    pub fn is_touched(&self) -> bool {
        self.usage.get() != Usage::Unread || self.any_child(Self::is_touched)
    }

    pub fn same_as(&self, other: &Self) -> bool {
        match (&self.body, &other.body) {
            (Body::Null, Body::Null) => true,
            (Body::Scalar { text: a, .. }, Body::Scalar { text: b, .. }) => a == b,
            (Body::List(a), Body::List(b)) => {
                a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.same_as(b))
            }
            (Body::Map(a), Body::Map(b)) => {
                let b: HashMap<_, _> = b.iter().map(|(key, item)| (key, item)).collect();
                a.len() == b.len()
                    && (a.iter()).all(|(key, a)| b.get(key).is_some_and(|b| a.same_as(b)))
            }
            _ => false,
        }
    }
}

#[derive(Default)]
pub struct Parsed {
    pub documents: Vec<Rc<Item>>,
    /// Values whose key is given again with another.
    pub overridden: Vec<Flaw>,
}

/// `offset` is the number of lines in the file before `text`.
pub fn parse(text: &str, offset: usize) -> Result<Parsed, Flaw> {
    let mut reader = Reader {
        text,
        offset,
        events: Parser::new_from_str(text),
        anchors: HashMap::new(),
        allowance: ALIAS_ALLOWANCE,
        count: 0,
        parsed: Parsed::default(),
    };
    while let Some((event, line)) = reader.next()? {
        let document = reader.item(event, line, 0)?;
        reader.parsed.documents.push(document);
    }
    Ok(reader.parsed)
}

fn too_deep() -> String {
    format!("this is nested more than {DEEPEST} levels deep")
}

struct Reader<'t> {
    text: &'t str,
    offset: usize,
    events: Parser<'t, StrInput<'t>>,
    anchors: HashMap<usize, Rc<Item>>,
    allowance: usize,
    count: usize,
    parsed: Parsed,
}

impl<'t> Reader<'t> {
    /// The event that starts the next value, or `None` at the end of a list, a map or the text.
    fn next(&mut self) -> Result<Option<(Event<'t>, usize)>, Flaw> {
        while let Some(next) = self.events.next() {
            let (event, span) =
                next.map_err(|it| self.slip(it.marker().line() + self.offset, &it.info()))?;
            if matches!(event, Event::SequenceEnd { .. } | Event::MappingEnd { .. }) {
                break;
            } else if event.is_node() {
                return Ok(Some((event, span.start.line() + self.offset)));
            }
        }
        Ok(None)
    }

    fn slip(&self, line: usize, message: &str) -> Flaw {
        // The parser looks ahead through brackets, and may meet its own limit first.
        if message.contains("recursion limit") {
            return Flaw::new(line, too_deep(), "give only one cluster's objects");
        }
        let text_of = |line: usize| {
            let text = self.text.lines().nth(line.saturating_sub(self.offset + 1));
            text.unwrap_or_default()
        };
        // A key with no plain space after it reads as text, and the next line takes the blame.
        let above = line.saturating_sub(1).max(self.offset + 1);
        let is_above = text_of(above).contains(":\u{a0}");
        let line = if is_above { above } else { line };
        let text = text_of(line);
        let starts = |starts: &[&str]| {
            self.text
                .lines()
                .any(|it| starts.iter().any(|start| it.starts_with(start)))
        };
        let remedy = if let Some(mark) = marks::find(text, false).filter(|it| it.starts_with("{{"))
        {
            let invalid = marks::refusal(&mark);
            return Flaw { line, invalid };
        } else if starts(&["<<<<<<< "]) {
            "resolve the merge conflict"
        } else if starts(&["```"]) {
            "remove the Markdown code fence"
        } else if starts(&["{{"]) {
            "this is a template, so fill it in first"
        } else if text.trim_start_matches(' ').starts_with('\t') {
            "indent with spaces, not tabs"
        } else if starts(&["//", "/*"]) {
            "remove the comment, which neither JSON nor YAML takes"
        } else if self.text.contains(['“', '”', '\u{a0}', '\u{200b}']) {
            "look here and just above for curly quotes, a no-break space or an invisible character"
        } else {
            "check the indentation, quotes and brackets here and just above"
        };
        Flaw::new(line, format!("not valid YAML or JSON: {message}"), remedy)
    }

    fn item(&mut self, event: Event<'t>, line: usize, depth: usize) -> Result<Rc<Item>, Flaw> {
        self.admit(line, depth)?;
        let anchor = event.anchor_id();
        let body = match event {
            Event::Alias { anchor_id, .. } => {
                let circle = || Flaw::new(line, "this alias is inside its own anchor", "remove it");
                let original = self.anchors.get(&anchor_id).cloned().ok_or_else(circle)?;
                return self.copy(&original, line, depth);
            }
            Event::Scalar {
                value, style, tag, ..
            } => {
                let is_text = tag.is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                let is_plain = matches!(style, ScalarStyle::Plain { .. }) && !is_text;
                match &*value {
                    "" | "~" | "null" | "Null" | "NULL" if is_plain => Body::Null,
                    _ => Body::Scalar {
                        text: value.into_owned(),
                        is_plain,
                    },
                }
            }
            Event::SequenceStart { .. } => {
                let mut items = Vec::new();
                while let Some((event, line)) = self.next()? {
                    items.push(self.item(event, line, depth + 1)?);
                }
                Body::List(items)
            }
            _ => self.map(depth + 1)?,
        };
        let item = Item::new(line, body);
        self.anchors.extend(anchor.map(|id| (id, item.clone())));
        Ok(item)
    }

    fn admit(&mut self, line: usize, depth: usize) -> Result<(), Flaw> {
        self.count += 1;
        let cause = if depth > DEEPEST {
            too_deep()
        } else if self.count > MOST_VALUES {
            format!("the file has more than {MOST_VALUES} values")
        } else {
            return Ok(());
        };
        Err(Flaw::new(line, cause, "give only one cluster's objects"))
    }

    fn map(&mut self, depth: usize) -> Result<Body, Flaw> {
        let mut entries: Vec<(String, Rc<Item>)> = Vec::new();
        let (mut places, mut merged) = (HashMap::new(), Vec::new());
        while let Some((event, line)) = self.next()? {
            let key = self.item(event, line, depth)?;
            let Some((event, _)) = self.next()? else {
                break;
            };
            // A value is placed at its key.
            let value = self.item(event, line, depth)?;
            let key = match &key.body {
                Body::Scalar {
                    text,
                    is_plain: true,
                } if text == "<<" => {
                    merged.push(value);
                    continue;
                }
                Body::Scalar { text, .. } => text.clone(),
                Body::Null => "null".to_owned(),
                _ => return Err(self.slip(line, "a key is a list or a map")),
            };
            let place = *places.entry(key.clone()).or_insert(entries.len());
            match entries.get_mut(place) {
                Some((_, earlier)) => {
                    if !earlier.is_empty() && !earlier.same_as(&value) {
                        let cause = format!("`{key}` is given again on line {line}, which counts");
                        let remedy = "remove one of the two, or put `---` between two objects";
                        // Two objects that ran together would give a cluster that is neither.
                        let flaw = Flaw::new(earlier.line, cause, remedy);
                        if key == "kind" && depth == 1 {
                            return Err(flaw);
                        }
                        self.parsed.overridden.push(flaw);
                    }
                    *earlier = value;
                }
                None => entries.push((key, value)),
            }
        }
        for value in &merged {
            let maps = match &value.body {
                Body::List(items) => &items[..],
                _ => std::slice::from_ref(value),
            };
            for map in maps {
                let Body::Map(more) = &map.body else {
                    let remedy = "give it an alias of a map, or a list of those";
                    return Err(Flaw::new(value.line, "`<<` can merge only maps", remedy));
                };
                let more = more
                    .iter()
                    .filter(|(key, _)| places.insert(key.clone(), 0).is_none());
                entries.extend(more.cloned());
            }
        }
        Ok(Body::Map(entries))
    }

    /// Each use of an anchor is read, or left unread, on its own.
    fn copy(&mut self, original: &Item, line: usize, depth: usize) -> Result<Rc<Item>, Flaw> {
        self.admit(line, depth)?;
        let bytes = match &original.body {
            Body::Scalar { text, .. } => text.len(),
            Body::Map(entries) => entries.iter().map(|(key, _)| key.len()).sum(),
            _ => 0,
        };
        self.allowance = self.allowance.checked_sub(32 + bytes).ok_or_else(|| {
            let cause = format!(
                "the aliases stand for more than {} MiB",
                ALIAS_ALLOWANCE >> 20
            );
            Flaw::new(line, cause, "use fewer aliases of aliases")
        })?;
        let mut copy = |item: &Rc<Item>| self.copy(item, line, depth + 1);
        let body = match &original.body {
            Body::Null => Body::Null,
            Body::Scalar { text, is_plain } => Body::Scalar {
                text: text.clone(),
                is_plain: *is_plain,
            },
            Body::List(items) => Body::List(items.iter().map(copy).collect::<Result<_, _>>()?),
            Body::Map(entries) => {
                let entries = entries
                    .iter()
                    .map(|(key, item)| Ok((key.clone(), copy(item)?)));
                Body::Map(entries.collect::<Result<_, Flaw>>()?)
            }
        };
        Ok(Item::new(original.line, body))
    }
}
