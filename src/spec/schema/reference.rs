//! Keys as a page of the manual.

use super::{Document, Key, Need, Shape, When};

const HEAD: &str = "\
# Every key

<!-- Written from src/spec/schema by `KBUILD_BLESS=1 cargo test --test it schema::`. Make changes there. -->

These are the keys of [a spec](#tables), of [an environment's file](#environment), which takes a spec's tables too, and of
[a recipe](#recipes). [The spec](spec.md) has the rules that span keys, and says how an editor can check and complete them.

- `a.b` is the key `b` of the table `a`, and `a[].b` that of each table in the list `a`. Capitals stand for a name that you choose.
- A key with no default is off or empty. Where it stands for a field of another system, that system's default holds.
- The keys that are only for one controller or cloud come last.
- A length of time is text such as `\"90s\"`, `\"10m\"` or `\"1h30m\"`. A path is relative to the folder of the file that has it.
";

pub fn reference() -> String {
    let mut page = Page::default();
    for document in Document::ALL {
        page.add(&document.keys(), "", "");
    }
    page.sections.sort_by_key(|it| it.is_for_some);
    let mut text = HEAD.to_owned();
    for section in &page.sections {
        text += &format!("\n## {}\n\n", section.title);
        if !section.beside.is_empty() {
            text += &format!("In the same table: {}.\n\n", links(&section.beside));
        }
        text += "| Key | Type | Default | Meaning |\n|---|---|---|---|\n";
        text.extend(section.rows.iter().map(|(_, row)| &**row));
    }
    text
}

#[derive(Default)]
struct Page {
    sections: Vec<Section>,
}

struct Section {
    title: String,
    /// Whether its keys are only for one controller or cloud.
    is_for_some: bool,
    /// The titles of those whose keys share a table with these.
    beside: Vec<String>,
    /// Each with its key.
    rows: Vec<(String, String)>,
}

impl Page {
    fn section(&mut self, title: &str) -> &mut Section {
        let found = self.sections.iter().position(|it| it.title == title);
        let at = found.unwrap_or(self.sections.len());
        if found.is_none() {
            self.sections.push(Section {
                title: title.to_owned(),
                is_for_some: false,
                beside: Vec::new(),
                rows: Vec::new(),
            });
        }
        &mut self.sections[at]
    }

    /// Keys with no section of their own go to the one called `outer`, with `prefix` before them.
    fn add(&mut self, keys: &[Key], outer: &str, prefix: &str) {
        let titles = titles(keys);
        for key in keys {
            let (title, mut name) = match &key.section {
                Some(title) => (&**title, key.name.to_owned()),
                None => (outer, format!("{prefix}{}", key.name)),
            };
            let mut shape = &key.shape;
            while let Shape::Map(part, entry) = shape {
                (name, shape) = (format!("{name}.{part}"), &**entry);
            }
            let section = self.section(title);
            section.is_for_some |= key.when != When::Always && section.rows.is_empty();
            for other in titles.iter().filter(|it| *it != title) {
                if !section.beside.contains(other) {
                    section.beside.push(other.clone());
                }
            }
            if section.rows.iter().all(|(other, _)| *other != name) {
                section.rows.push((name.clone(), row(&name, shape, key)));
            }
            self.add_within(shape, title, &name);
        }
    }

    fn add_within(&mut self, shape: &Shape, title: &str, name: &str) {
        for shape in shape.alternatives() {
            match shape {
                Shape::Table(keys) => self.add(keys, title, &format!("{name}.")),
                Shape::List(item) => self.add_within(item, title, &format!("{name}[]")),
                Shape::Map(part, entry) => self.add_within(entry, title, &format!("{name}.{part}")),
                _ => {}
            }
        }
    }
}

fn row(name: &str, shape: &Shape, key: &Key) -> String {
    let default = match key.need {
        Need::Optional => String::new(),
        Need::Required => "required".to_owned(),
        Need::Default(json) => format!("`{json}`"),
        Need::Usually(words) => words.to_owned(),
    };
    format!(
        "| `{name}` | {} | {default} | {} |\n",
        kind(shape),
        key.about
    )
}

fn kind(shape: &Shape) -> String {
    match shape {
        Shape::Text | Shape::Hinted(_) => "text".to_owned(),
        Shape::Word(words) | Shape::LooseWord(words) => {
            Vec::from_iter(words.iter().map(|it| format!("`\"{it}\"`"))).join(", ")
        }
        Shape::Flag => "boolean".to_owned(),
        Shape::Integer(0, 0o7777) => "octal number".to_owned(),
        Shape::Integer(i64::MIN, _) => "integer".to_owned(),
        Shape::Integer(least, most) if *most >= i64::from(i32::MAX) => {
            format!("integer from {least}")
        }
        Shape::Integer(least, most) => format!("{least} to {most}"),
        Shape::Number => "number".to_owned(),
        Shape::Anything => "any".to_owned(),
        Shape::List(item) => format!("list of {}", part(item)),
        Shape::Map(_, entry) => format!("table of {}", part(entry)),
        Shape::Table(keys) => match &titles(keys)[..] {
            [] => "table".to_owned(),
            [only] => format!("[table](#{})", anchor(only)),
            several => format!("table: {}", links(several)),
        },
        Shape::Either(all) => Vec::from_iter(all.iter().map(kind)).join(" or "),
        Shape::Removable(inner) => kind(inner),
    }
}

fn part(shape: &Shape) -> String {
    match shape.alternatives().len() {
        1 => kind(shape),
        _ => format!("({})", kind(shape)),
    }
}

fn titles(keys: &[Key]) -> Vec<String> {
    let mut titles = Vec::from_iter(keys.iter().filter_map(|key| key.section.clone()));
    titles.dedup();
    titles
}

fn links(titles: &[String]) -> String {
    let links = titles.iter().map(|it| format!("[{it}](#{})", anchor(it)));
    Vec::from_iter(links).join(", ")
}

/// As GitHub makes it.
fn anchor(title: &str) -> String {
    let is_kept = |c: &char| c.is_alphanumeric() || " -_".contains(*c);
    let kept = String::from_iter(title.chars().filter(is_kept));
    kept.to_lowercase().replace(' ', "-")
}
