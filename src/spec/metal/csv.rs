//! An inventory as people export one: any title rows, then a header, with any usual separator.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::cluster::{Invalid, Mac, nearest};
use crate::document;
use crate::spec::hosts::MOST_HOSTS;

pub const NEEDED: [&str; 3] = ["name", "mac", "address"];
const COLUMNS: [&str; 6] = ["name", "mac", "address", "disk", "bmc", "spare"];
const SEPARATORS: [u8; 4] = *b",;\t|";
const MAX_TITLE_ROWS: usize = 100;
const LONGEST_LINE: usize = 64 << 10;
/// How far a cell is looked for, beyond its own length.
const REACH: usize = 1024;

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
    if let Some(error) = flaw(text) {
        sheet.errors.push(error);
        return sheet;
    }
    let Some((separator, skipped, header)) = header(text) else {
        sheet.errors.push((0..0, no_header(text)));
        return sheet;
    };
    let columns = sheet.columns(&header);
    if !sheet.errors.is_empty() {
        return sheet;
    }
    for cells in records(text, separator).skip(skipped + 1) {
        if let Err(error) = sheet.add(cells, &columns, separator as char) {
            sheet.errors.push(error);
        }
        if sheet.rows.len() + sheet.errors.len() > MOST_HOSTS {
            let cause = format!("the inventory has more than {MOST_HOSTS} rows");
            let errors = vec![(0..0, Invalid::new(cause, "list only this pool's hosts"))];
            return Sheet {
                errors,
                ..Sheet::default()
            };
        }
    }
    if sheet.rows.is_empty() && sheet.errors.is_empty() {
        let invalid = Invalid::new(
            "the inventory lists no host",
            "check that the export is whole",
        );
        sheet.warnings.push((0..0, invalid));
    }
    sheet
}

/// What keeps the whole file from being read.
fn flaw(text: &str) -> Option<(Range<usize>, Invalid)> {
    let (conflict, mut start) = (document::conflict(text), 0);
    for (line, number) in text.split_inclusive('\n').zip(1..) {
        if line.len() > LONGEST_LINE {
            let cause = format!("this line is longer than {} KiB", LONGEST_LINE >> 10);
            return Some((start..start, Invalid::new(cause, "give each host a line")));
        } else if Some(number) == conflict {
            return Some((
                start..start,
                Invalid::new("a merge conflict starts here", "resolve it"),
            ));
        }
        start += line.len();
    }
    None
}

impl Sheet {
    /// No host may go missing unnoticed, since `reapply` would take it to have left.
    fn add(
        &mut self,
        cells: Vec<Cell>,
        columns: &[Option<&'static str>],
        separator: char,
    ) -> Result<(), (Range<usize>, Invalid)> {
        let refuse = |cell: &Cell, cause: &str, remedy: &str| {
            Err((cell.span.clone(), Invalid::new(cause, remedy)))
        };
        let is_mac = |text: &str| Mac::list(text.trim_matches(['"', ' '])).is_ok();
        let holds_rows = |cell: &&Cell| {
            let mut later = cell.text.lines().skip(1);
            later.any(|line| line.contains(separator) && line.split(separator).any(is_mac))
        };
        if let Some(cell) = cells.iter().find(holds_rows) {
            let cause = "a quote that opens here runs on over other hosts' rows";
            return refuse(cell, cause, "close it, or remove it");
        }
        let mut filled = cells.iter().enumerate().filter(|it| !it.1.text.is_empty());
        let Some((index, first)) = filled.next() else {
            return Ok(());
        };
        // A rank such as "#2" is no comment.
        let mut after_hash = first.text.chars().skip(1);
        let is_rank = columns.get(index) == Some(&None)
            && after_hash.next().is_some_and(|it| it.is_ascii_digit());
        if first.text.starts_with(['#', '`']) && !is_rank {
            return Ok(());
        }
        // A listing of several pages repeats its header.
        if missing(&cells).is_empty() {
            let named = |all: &[Option<&'static str>]| {
                Vec::from_iter((0..).zip(all.to_vec()).filter(|it| it.1.is_some()))
            };
            let own = Vec::from_iter(cells.iter().map(|it| column(&it.text)));
            let cause = "this header differs from the first";
            return match named(&own) == named(columns) {
                true => Ok(()),
                false => refuse(first, cause, "give all rows the same columns"),
            };
        }
        if let Some((_, extra)) = filled.find(|(index, _)| *index >= columns.len()) {
            let remedy = format!("put quotes around a cell that holds {separator:?}");
            return refuse(extra, "this row has more cells than the header", &remedy);
        }
        let span = first.span.clone();
        let named = columns.iter().zip(cells);
        let named = named.filter_map(|(name, it)| Some(((*name)?, it)));
        let row = named.filter(|(_, cell)| !cell.text.is_empty()).collect();
        self.rows.push((row, span));
        Ok(())
    }

    /// Columns with other names are the user's own.
    fn columns(&mut self, header: &[Cell]) -> Vec<Option<&'static str>> {
        let columns = Vec::from_iter(header.iter().map(|it| column(&it.text)));
        let mut seen = Vec::new();
        for (Cell { text, span }, name) in header.iter().zip(&columns) {
            match (name, meant(text, &columns)) {
                (Some(name), _) if seen.contains(name) => {
                    let cause = format!("two columns are `{name}`");
                    let invalid = Invalid::new(cause, "rename or remove one");
                    self.errors.push((span.clone(), invalid));
                }
                (Some(name), _) => seen.push(name),
                (None, Some(meant)) => {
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

/// The column that one which is not read may have been meant as.
fn meant(title: &str, columns: &[Option<&str>]) -> Option<&'static str> {
    let title = title.to_lowercase();
    let mut words = title
        .split(|it: char| !it.is_alphabetic())
        .filter(|it| !it.is_empty());
    // Such as "MAC 2", beside "MAC".
    if words.clone().eq(["mac"]) {
        return Some("mac");
    }
    let is_absent = |name: &&str| !columns.contains(&Some(*name));
    let in_words = words.find_map(|word| column(word).filter(is_absent));
    in_words.or(nearest(&title, &COLUMNS).filter(is_absent))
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
            let near = text.get(at..text.floor_char_boundary(at + cell.len() + REACH));
            let cell = cell.trim();
            // Up to any quote, which the file has doubled.
            let written = cell.split('"').next().unwrap_or_default();
            let start = at + near.and_then(|it| it.find(written)).unwrap_or(0);
            at = start + written.len();
            Cell {
                text: cell.to_owned(),
                span: start..at,
            }
        });
        cells.collect()
    })
}
