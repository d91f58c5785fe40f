//! The template language, as kbuild sets it up.

use std::collections::BTreeSet;
use std::fmt;
use std::io;
use std::sync::Arc;

use minijinja::value::{Object, ObjectRepr};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, UndefinedBehavior, Value};
use serde::{Deserialize, Serialize};

use crate::cluster::{Body, Invalid, SecretName};
use crate::secrets;

const NAME: &str = "template";
pub const MOST_BYTES: usize = 16 << 20;
const MOST_STEPS: u64 = 5_000_000;

/// What a secret looks like as text. Filters leave digits alone, so one that was changed is noticed.
const MARK: &str = "73109465281703946501928374";

/// What a template reads, such as `host.name` or `vars.port`.
pub type Reads = BTreeSet<String>;

pub struct Program(Environment<'static>);

#[derive(Clone, Serialize, Deserialize)]
pub struct Fault {
    pub line: Option<usize>,
    pub what: String,
    pub remedy: String,
}

impl Fault {
    pub fn new(what: String, remedy: &str) -> Self {
        Self {
            line: None,
            what,
            remedy: remedy.to_owned(),
        }
    }
}

impl Program {
    pub fn compile(text: String) -> Result<(Self, Reads), Fault> {
        let mut environment = environment();
        let reads = (environment.add_template_owned(NAME, text))
            .and_then(|()| Ok(environment.get_template(NAME)?.undeclared_variables(true)))
            .map_err(|error| explain(&error))?;
        Ok((Self(environment), reads.into_iter().collect()))
    }

    /// `world` has `cluster` and `pools`. `scope` has the rest, with `pool` by its name.
    pub fn render(&self, world: &Value, scope: &Value) -> Result<String, Fault> {
        let get = |table: &Value, key: &str| table.get_attr(key).unwrap_or_default();
        let pools = get(world, "pools");
        let pool = pools.get_item(&get(scope, "pool")).unwrap_or_default();
        let context = Value::from_iter([
            ("cluster", get(world, "cluster")),
            ("pools", pools),
            ("pool", pool),
            ("host", get(scope, "host")),
            ("vars", get(scope, "vars")),
            ("parameters", get(scope, "parameters")),
        ]);
        let mut output = Bounded(Vec::new());
        let template = self.0.get_template(NAME);
        let written = template.and_then(|it| it.render_captured_to(context, &mut output).map(drop));
        written.map_err(|error| explain(&error))?;
        Ok(String::from_utf8_lossy(&output.0).into_owned())
    }
}

/// Whether all that it does is put values in, as `{{ host.name }}` does.
pub fn only_substitutes(text: &str) -> bool {
    const LONGEST: usize = 100;
    let is_name = |name: &str| {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._ ".contains(&byte);
        name.len() <= LONGEST && name.bytes().all(is_allowed)
    };
    let mut openings = text.split("{{").skip(1);
    text.len() <= 1 << 20
        && !text.contains("{%")
        && openings.all(|rest| rest.split_once("}}").is_some_and(|it| is_name(it.0)))
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_keep_trailing_newline(true);
    environment.set_fuel(Some(MOST_STEPS));
    environment.set_debug(true);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.add_function("secret", |name: &str| {
        let refuse =
            |invalid: Invalid| Error::new(ErrorKind::InvalidOperation, invalid.to_string());
        Ok(Value::from_object(Reference(name.parse().map_err(refuse)?)))
    });
    environment.set_formatter(|output, state, value| {
        if let Some(Reference(name)) = value.downcast_object_ref() {
            Ok(write!(output, "\0{MARK}{name}\0")?)
        } else if value.kind() == minijinja::value::ValueKind::Bool {
            Ok(write!(output, "{}", value.is_true())?)
        } else {
            minijinja::escape_formatter(output, state, value)
        }
    });
    environment
}

#[derive(Debug)]
struct Reference(SecretName);

impl Object for Reference {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(MARK)
    }
}

/// `None` if a secret was written by any way but straight out.
pub fn split_at_secrets(text: &str) -> Option<Body> {
    let opening = format!("\0{MARK}");
    let mut pieces = text.split(&opening);
    let (mut literal, mut references) = (pieces.next()?.to_owned(), Vec::new());
    for piece in pieces {
        let (name, rest) = piece.split_once('\0')?;
        references.push((literal.len(), secrets::Name::of_user(&name.parse().ok()?)));
        literal.push_str(rest);
    }
    (!literal.contains(MARK)).then(|| Body {
        bytes: literal.into_bytes().into(),
        secrets: references,
    })
}

fn explain(error: &Error) -> Fault {
    let marked = (error.template_source().zip(error.range())).and_then(|(text, at)| text.get(at));
    let detail = error
        .detail()
        .map_or(error.kind().to_string(), String::from);
    let (what, remedy) = match error.kind() {
        ErrorKind::UndefinedError => (
            match marked.filter(|marked| marked.len() < 80) {
                Some(marked) => format!("`{marked}` is not defined"),
                None => "a value is not defined".to_owned(),
            },
            "templates see `cluster`, `pool`, `host`, `pools`, `vars` and a recipe's `parameters`; \
             set the value, or add `| default(…)`",
        ),
        ErrorKind::OutOfFuel => (
            format!("it takes more than {MOST_STEPS} steps"),
            "shorten its loops",
        ),
        ErrorKind::WriteFailure => (
            format!("it gives more than {} MiB", MOST_BYTES >> 20),
            "shorten its loops",
        ),
        ErrorKind::SyntaxError => (
            detail,
            "close each `{{` and `{%`, and put literal ones in `{% raw %}…{% endraw %}`",
        ),
        _ => (detail, "correct the template"),
    };
    Fault {
        line: error.line(),
        ..Fault::new(what, remedy)
    }
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MOST_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
