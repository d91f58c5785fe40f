//! An inventory as people export one: any title rows, then a header, with any usual separator.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::cluster::{Invalid, nearest};

const NEEDED: [&str; 3] = ["name", "mac", "address"];
const COLUMNS: [&str; 6] = ["name", "mac", "address", "disk", "bmc", "spare"];
const SEPARATORS: [u8; 4] = *b",;\t|";
const MAX_TITLE_ROWS: usize = 100;

pub struct Cell {
    /// Without the space around it.
    pub text: String,
    pub span: Range<usize>,
}

/// By column. Empty cells are left out.
pub type Row = BTreeMap<&'static str, Cell>;

#[derive(Default)]
pub struct Sheet {
    pub rows: Vec<(Row, Range<usize>)>,
    pub errors: Vec<(Range<usize>, Invalid)>,
    pub warnings: Vec<(Range<usize>, Invalid)>,
}

pub fn read(text: &str) -> Sheet {
    let mut sheet = Sheet::default();
    let Some((separator, skipped, header)) = header(text) else {
        sheet.errors.push((0..0, no_header(text)));
        return sheet;
    };
    let columns = sheet.columns(&header);
    if !sheet.errors.is_empty() {
        return sheet;
    }
    for cells in records(text, separator).skip(skipped + 1) {
        let Some(first) = cells.iter().find(|it| !it.text.is_empty()) else {
            continue;
        };
        // A listing of several pages repeats its header.
        if first.text.starts_with(['#', '`']) || missing(&cells).is_empty() {
            continue;
        }
        let span = first.span.clone();
        let extra = cells.iter().skip(columns.len());
        if let Some(extra) = extra.into_iter().find(|it| !it.text.is_empty()) {
            let remedy = format!(
                "put quotes around a cell that holds {:?}",
                separator as char
            );
            let invalid = Invalid::new("this row has more cells than the header", remedy);
            sheet.errors.push((extra.span.clone(), invalid));
            continue;
        }
        let named = columns
            .iter()
            .zip(cells)
            .filter_map(|(name, it)| Some(((*name)?, it)));
        let row = named.filter(|(_, cell)| !cell.text.is_empty()).collect();
        sheet.rows.push((row, span));
    }
    sheet
}

impl Sheet {
    /// Columns with other names are the user's own.
    fn columns(&mut self, header: &[Cell]) -> Vec<Option<&'static str>> {
        let columns = Vec::from_iter(header.iter().map(|it| column(&it.text)));
        let mut seen = Vec::new();
        for (Cell { text, span }, name) in header.iter().zip(&columns) {
            match (name, nearest(text, &COLUMNS)) {
                (Some(name), _) if seen.contains(name) => {
                    let cause = format!("two columns are `{name}`");
                    let invalid = Invalid::new(cause, "rename or remove one");
                    self.errors.push((span.clone(), invalid));
                }
                (Some(name), _) => seen.push(name),
                (None, Some(meant)) if !columns.contains(&Some(meant)) => {
                    let cause = format!("the column {text:?} is not read");
                    let invalid = Invalid::new(cause, format!("did you mean `{meant}`?"));
                    self.warnings.push((span.clone(), invalid));
                }
                (None, _) => {}
            }
        }
        columns
    }
}

fn column(title: &str) -> Option<&'static str> {
    let letters = title.chars().filter(char::is_ascii_alphanumeric);
    match &*letters.collect::<String>().to_ascii_lowercase() {
        "hostname" => Some("name"),
        "macs" | "macaddress" | "macaddresses" => Some("mac"),
        "ip" | "ipaddress" => Some("address"),
        "bmcaddress" | "bmcip" | "bmcurl" => Some("bmc"),
        other => COLUMNS.into_iter().find(|name| *name == other),
    }
}

fn missing(cells: &[Cell]) -> Vec<&'static str> {
    let is_there = |name| cells.iter().any(|it| column(&it.text) == Some(name));
    NEEDED.into_iter().filter(|name| !is_there(*name)).collect()
}

/// Each row that might be the header, with its separator and the number of rows before it.
fn candidates(text: &str) -> impl Iterator<Item = (u8, usize, Vec<Cell>)> {
    SEPARATORS.into_iter().flat_map(move |separator| {
        let first = records(text, separator).take(MAX_TITLE_ROWS).enumerate();
        first.map(move |(index, cells)| (separator, index, cells))
    })
}

fn header(text: &str) -> Option<(u8, usize, Vec<Cell>)> {
    candidates(text).find(|(.., cells)| missing(cells).is_empty())
}

fn no_header(text: &str) -> Invalid {
    let fewest = candidates(text).map(|(.., cells)| missing(&cells));
    let cause = match fewest.min_by_key(Vec::len).as_deref() {
        None => "the inventory is empty".to_owned(),
        Some([one]) => format!("the header has no column `{one}`"),
        Some(_) => "no row names the columns".to_owned(),
    };
    Invalid::new(cause, "begin with a row such as `name,mac,address`")
}

fn records(text: &str, separator: u8) -> impl Iterator<Item = Vec<Cell>> {
    let mut builder = csv::ReaderBuilder::new();
    (builder.delimiter(separator).has_headers(false)).flexible(true);
    let reader = builder.from_reader(text.as_bytes());
    // With text in memory and rows of any length, the reader has no way to fail.
    reader.into_records().flatten().map(move |record| {
        let mut at = record.position().map_or(0, |it| it.byte() as usize);
        let cells = record.iter().map(|cell| {
            let cell = cell.trim();
            // Up to any quote, which the file has doubled.
            let written = cell.split('"').next().unwrap_or_default();
            let start = at + text.get(at..).and_then(|it| it.find(written)).unwrap_or(0);
            at = start + written.len();
            Cell {
                text: cell.to_owned(),
                span: start..at,
            }
        });
        cells.collect()
    })
}
