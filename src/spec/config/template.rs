//! Templates. They are filled in while the spec is read, and so without any secret's value:
//! `secret("NAME")` leaves a reference that the node resolves.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io;
use std::sync::Arc;

use kbuild_store::Digest;
use minijinja::value::{Object, ObjectRepr};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, UndefinedBehavior, Value, context};

use crate::cluster::{Body, Cluster, Host, Invalid, Pool, SecretName};
use crate::secrets;

const NAME: &str = "template";
const MOST_BYTES: usize = 16 << 20;
const MOST_STEPS: u64 = 5_000_000;

/// What a secret looks like as text. Filters leave digits alone, so one that was changed is noticed.
const MARK: &str = "73109465281703946501928374";

pub struct Template {
    environment: Environment<'static>,
    /// The `source` that it came from.
    source: Option<String>,
    /// What it reads, such as `host.name` or `vars.port`.
    reads: BTreeSet<String>,
    pub digest: Digest,
    /// The recipe whose `parameters` it sees.
    pub recipe: Option<String>,
    /// Whether its file's mode is given, and so does not depend on what it holds.
    pub has_mode: bool,
    /// Once it has been reported, it is not tried for thousands more hosts.
    pub has_failed: Cell<bool>,
}

/// What all templates see of the cluster. It is made once, and shared.
pub struct World {
    cluster: Value,
    pools: Value,
}

/// What one rendering sees besides.
pub struct Scope<'a> {
    pub pool: &'a Pool,
    pub host: Option<&'a Host>,
    pub vars: Value,
    pub parameters: Value,
}

impl World {
    pub fn of(cluster: &Cluster) -> Self {
        let text = |value: &dyn fmt::Display| value.to_string();
        let mut keys = BTreeMap::from([("name", text(&cluster.name))]);
        keys.extend(cluster.network.nodes.map(|nodes| ("nodes", text(&nodes))));
        if let Some(kubernetes) = &cluster.kubernetes {
            keys.extend([
                ("kubernetes", text(&kubernetes.version)),
                ("domain", text(&kubernetes.domain)),
                ("pods", text(&kubernetes.pods)),
                ("services", text(&kubernetes.services)),
            ]);
            keys.extend((kubernetes.endpoint.as_ref()).map(|url| ("endpoint", text(url))));
        }
        let pool = |pool: &Pool| {
            let hosts = Value::from_iter(pool.hosts.values().map(host));
            let keys =
                context! { name => pool.name, role => pool.role, labels => pool.labels, hosts };
            (pool.name.to_string(), keys)
        };
        Self {
            cluster: Value::from(keys),
            pools: Value::from(BTreeMap::from_iter(cluster.pools.values().map(pool))),
        }
    }
}

fn host(host: &Host) -> Value {
    context! { name => host.name, address => host.address.to_string() }
}

impl Template {
    pub fn compile(
        bytes: &[u8],
        source: Option<&str>,
        recipe: Option<&str>,
        has_mode: bool,
    ) -> Result<Self, Invalid> {
        if bytes.len() > MOST_BYTES {
            let cause = format!("the template is larger than {} MiB", MOST_BYTES >> 20);
            return Err(Invalid::new(
                cause,
                "move what does not vary to a plain file",
            ));
        }
        let text = (str::from_utf8(bytes)
            .ok()
            .filter(|text| !text.contains('\0')))
        .ok_or_else(|| Invalid::new("the template is not UTF-8 text", "save it as UTF-8"))?;
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let digest = Digest::of(text.as_bytes());
        let mut environment = environment();
        let reads = (environment.add_template_owned(NAME, text))
            .and_then(|()| Ok(environment.get_template(NAME)?.undeclared_variables(true)))
            .map_err(|error| explain(&error, source, "as written"))?;
        Ok(Self {
            environment,
            source: source.map(String::from),
            reads: reads.into_iter().collect(),
            digest,
            recipe: recipe.map(String::from),
            has_mode,
            has_failed: Cell::new(false),
        })
    }

    /// Whether it may read anything of `table`.
    pub fn uses(&self, table: &str) -> bool {
        (self.reads.iter()).any(|read| read.split('.').next() == Some(table))
    }

    /// Whether it may read `table.key`.
    pub fn reads(&self, table: &str, key: &str) -> bool {
        self.reads.iter().any(|read| {
            let mut parts = read.split('.');
            parts.next() == Some(table) && parts.next().is_none_or(|part| part == key)
        })
    }

    pub fn render(&self, world: &World, scope: Scope) -> Result<Body, Invalid> {
        let context = Value::from_iter([
            ("cluster", world.cluster.clone()),
            ("pools", world.pools.clone()),
            (
                "pool",
                world.pools.get_attr(&scope.pool.name).unwrap_or_default(),
            ),
            ("host", scope.host.map(host).unwrap_or_default()),
            ("vars", scope.vars),
            ("parameters", scope.parameters),
        ]);
        let mut output = Bounded(Vec::new());
        let template = self.environment.get_template(NAME);
        let written = template.and_then(|it| it.render_captured_to(context, &mut output).map(drop));
        written.map_err(|error| {
            let whom = match scope.host {
                Some(host) => format!("for host {}", host.name),
                None => format!("for pool {}", scope.pool.name),
            };
            explain(&error, self.source.as_deref(), &whom)
        })?;
        split_at_secrets(&String::from_utf8_lossy(&output.0)).ok_or_else(|| {
            Invalid::new(
                "the template changes a secret, whose value only the node knows",
                "write `{{ secret(\"NAME\") }}` alone, and set the value as the file needs it",
            )
        })
    }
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
fn split_at_secrets(text: &str) -> Option<Body> {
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

fn explain(error: &Error, source: Option<&str>, whom: &str) -> Invalid {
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
    let line = error
        .line()
        .map_or(String::new(), |line| format!("line {line} of "));
    let source = source.unwrap_or("the template");
    Invalid::new(format!("{line}{source} fails {whom}: {what}"), remedy)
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
