//! Templates. They are filled in while the spec is read, and so without any secret's value:
//! `secret("NAME")` leaves a reference that the node resolves.
//!
//! `jinja` is the language. A template that computes runs in the `helper`, where it can do no harm.

mod flat;
mod helper;
mod jinja;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

use kbuild_store::Digest;
use minijinja::{Value, context};

pub use helper::serve_if_asked;

use crate::cluster::{Body, Cluster, Host, Invalid, Pool};
use flat::Flat;
use helper::Helper;
use jinja::{Fault, MOST_BYTES, Program, Reads};

/// One spec's helper, which starts when it is first needed.
#[derive(Default)]
pub struct Engine(OnceCell<Option<Rc<RefCell<Helper>>>>);

enum Compiled {
    Here(Box<Program>),
    /// With its number there.
    Apart(Rc<RefCell<Helper>>, usize),
}

impl Engine {
    fn compile(&self, text: String) -> Result<(Compiled, Reads), Fault> {
        let start = || Some(Rc::new(RefCell::new(Helper::start()?)));
        let helper = (!jinja::only_substitutes(&text)).then(|| self.0.get_or_init(start).clone());
        let Some(helper) = helper.flatten() else {
            let (program, reads) = Program::compile(text)?;
            return Ok((Compiled::Here(program.into()), reads));
        };
        let (number, reads) = helper.borrow_mut().compile(text)?;
        Ok((Compiled::Apart(helper, number), reads))
    }
}

pub struct Template {
    compiled: Compiled,
    /// The `source` that it came from.
    source: Option<String>,
    reads: Reads,
    /// The tables whose names stand anywhere in its text, since `reads` misses some, as in a slice.
    named: Vec<&'static str>,
    /// What it last gave and for what, since a pool's hosts mostly ask the same.
    last: RefCell<Option<(Flat, Body)>>,
    pub digest: Digest,
    /// The recipe whose `parameters` it sees.
    pub recipe: Option<String>,
    /// Whether its file's mode is given, and so does not depend on what it holds.
    pub has_mode: bool,
    /// Once it has been reported, it is not tried for thousands more hosts.
    pub has_failed: Cell<bool>,
}

/// What all templates see of the cluster. It is made once, and shared.
pub struct World(Value);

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
        let pools = Value::from(BTreeMap::from_iter(cluster.pools.values().map(pool)));
        Self(Value::from_iter([
            ("cluster", Value::from(keys)),
            ("pools", pools),
        ]))
    }
}

fn host(host: &Host) -> Value {
    context! { name => host.name, address => host.address.to_string() }
}

impl Template {
    pub fn compile(
        engine: &Engine,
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
        let words = || text.split(|c: char| !c.is_alphanumeric() && c != '_');
        let mut named = vec!["host", "vars", "parameters"];
        named.retain(|table| words().any(|word| word == *table));
        let compiled = engine.compile(text);
        let (compiled, reads) = compiled.map_err(|fault| explain(fault, source, "as written"))?;
        Ok(Self {
            compiled,
            source: source.map(String::from),
            reads,
            named,
            last: RefCell::default(),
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

    /// Whether a failure may be for want of `table`.
    pub fn names(&self, table: &str) -> bool {
        self.named.contains(&table)
    }

    /// Whether it may read `table.key`.
    pub fn reads(&self, table: &str, key: &str) -> bool {
        self.reads.iter().any(|read| {
            let mut parts = read.split('.');
            parts.next() == Some(table) && parts.next().is_none_or(|part| part == key)
        })
    }

    /// Also says how many bytes it has made, which is none where it gives its last body again.
    pub fn render(&self, world: &World, scope: Scope) -> Result<(Body, usize), Invalid> {
        let seen = scope.host.filter(|_| self.uses("host"));
        let may_want_host = seen.is_none() && scope.host.is_some() && self.names("host");
        match self.render_seeing(seen, world, &scope) {
            Err(_) if may_want_host => self.render_seeing(scope.host, world, &scope),
            rendered => rendered,
        }
    }

    fn render_seeing(
        &self,
        seen: Option<&Host>,
        world: &World,
        scope: &Scope,
    ) -> Result<(Body, usize), Invalid> {
        let given = Value::from_iter([
            ("pool", Value::from(scope.pool.name.as_str())),
            ("host", seen.map(host).unwrap_or_default()),
            ("vars", scope.vars.clone()),
            ("parameters", scope.parameters.clone()),
        ]);
        let asked = seen.is_none().then(|| Flat::of(&given));
        if let Some((last, body)) = &*self.last.borrow()
            && Some(last) == asked.as_ref()
        {
            return Ok((body.clone(), 0));
        }
        let text = match &self.compiled {
            Compiled::Here(program) => program.render(&world.0, &given),
            Compiled::Apart(helper, number) => {
                (helper.borrow_mut()).render(*number, &world.0, Flat::of(&given))
            }
        };
        let text = text.map_err(|fault| {
            let whom = match scope.host {
                Some(host) => format!("for host {}", host.name),
                None => format!("for pool {}", scope.pool.name),
            };
            explain(fault, self.source.as_deref(), &whom)
        })?;
        let body = jinja::split_at_secrets(&text).ok_or_else(|| {
            Invalid::new(
                "the template changes a secret, whose value only the node knows",
                "write `{{ secret(\"NAME\") }}` alone, and set the value as the file needs it",
            )
        })?;
        self.last.replace(asked.map(|asked| (asked, body.clone())));
        Ok((body, text.len()))
    }
}

fn explain(Fault { line, what, remedy }: Fault, source: Option<&str>, whom: &str) -> Invalid {
    let line = line.map_or(String::new(), |line| format!("line {line} of "));
    let source = source.unwrap_or("the template");
    Invalid::new(format!("{line}{source} fails {whom}: {what}"), remedy)
}
