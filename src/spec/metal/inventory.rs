//! A pool's `inventory`: its hosts, from a CSV file.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::MetalKeys;
use super::csv::{self, Row};
use crate::cluster::{Host, Invalid, Mac, Metal, Origin};
use crate::spec::hosts::{HostKeys, Spot};
use crate::spec::reader::{Field, Text};
use crate::spec::recipes::Library;

/// Starts the key of each diagnostic here.
pub const KEY: &str = "inventory";

pub fn read<'d>(
    field: &Field<'d>,
    port: Option<u16>,
    library: &Library,
) -> Option<Vec<HostKeys<'d>>> {
    let path: PathBuf = field.read()?;
    let mut bytes = field.place.check(library.files.read(&path))?;
    // Excel's "CSV (Macintosh)" ends its lines in CR alone.
    if !bytes.contains(&b'\n') {
        let as_lf = |byte: &u8| if *byte == b'\r' { b'\n' } else { *byte };
        bytes = bytes.iter().map(as_lf).collect();
    }
    let (text, undecodable) = Text::decode(&bytes);
    let file = File {
        name: library.name_of(&path).into(),
        text,
        library,
    };
    (library.findings).add_document(file.name.to_string(), bytes, Vec::new());
    if let Some((offset, invalid)) = undecodable {
        return file.check(KEY, offset..offset, Err(invalid));
    }
    let sheet = csv::read(file.text.as_str());
    for (span, invalid) in sheet.errors {
        library.findings.refuse(&file.origin(KEY, span), invalid);
    }
    for (span, invalid) in sheet.warnings {
        library.findings.warn(&file.origin(KEY, span), invalid);
    }
    let rows = sheet.rows.iter();
    Some(rows.map(|(row, span)| file.host(row, span, port)).collect())
}

struct File<'a> {
    name: Arc<str>,
    text: Text,
    library: &'a Library<'a>,
}

impl File<'_> {
    fn origin(&self, key: &str, span: Range<usize>) -> Origin {
        Origin {
            key: key.to_owned(),
            line: self.text.line_of(span.start),
            file: self.name.clone(),
            span,
        }
    }

    fn check<T>(&self, key: &str, span: Range<usize>, result: Result<T, Invalid>) -> Option<T> {
        let refuse = |invalid| (self.library.findings).refuse(&self.origin(key, span), invalid);
        result.map_err(refuse).ok()
    }

    fn cell<T>(
        &self,
        row: &Row,
        column: &str,
        parse: impl Fn(&str) -> Result<T, Invalid>,
    ) -> Option<T> {
        let is_blank = |text: &str| ["-", "n/a", "none"].contains(&&*text.to_lowercase());
        let is_optional = !csv::NEEDED.contains(&column);
        let cell = (row.get(column)).filter(|it| !(is_optional && is_blank(&it.text)))?;
        let key = format!("{KEY}.{column}");
        self.check(&key, cell.span.clone(), parse(&cell.text))
    }

    fn host<'d>(&self, row: &Row, start: &Range<usize>, port: Option<u16>) -> HostKeys<'d> {
        let spot = |column: &str| {
            let span = row.get(column).map_or(start, |it| &it.span);
            Spot::Cell(self.origin(&format!("{KEY}.{column}"), span.clone()))
        };
        if let Some(column) = csv::NEEDED.iter().find(|it| !row.contains_key(*it)) {
            let cause = format!("this row has no `{column}`");
            let invalid = Invalid::new(cause, "fill it in, or begin the row with `#`");
            self.check::<()>(KEY, start.clone(), Err(invalid));
        }
        let name = self.cell(row, "name", |it| it.to_lowercase().parse());
        let address = self.cell(row, "address", str::parse);
        let metal = Metal {
            macs: self.cell(row, "mac", Mac::list).unwrap_or_default(),
            disk: self.cell(row, "disk", str::parse),
            bmc: self.cell(row, "bmc", str::parse),
            spare: self.cell(row, "spare", yes_or_no).unwrap_or_default(),
            ..Metal::default()
        };
        HostKeys {
            host: name.zip(address).map(|(name, address)| Host {
                name,
                address,
                port,
                metal,
                config: None,
                layer: None,
            }),
            name: spot("name"),
            address: spot("address"),
            mac: spot("mac"),
            bmc: spot("bmc"),
            metal: MetalKeys::default(),
            layer: None,
        }
    }
}

fn yes_or_no(text: &str) -> Result<bool, Invalid> {
    match &*text.to_lowercase() {
        "yes" | "y" | "true" | "1" | "x" | "spare" => Ok(true),
        "no" | "n" | "false" | "0" => Ok(false),
        _ => Err(Invalid::not(
            text,
            "yes or no",
            "write `yes`, `no` or nothing",
        )),
    }
}
