//! Changes to objects, as text and as JSON.

use anyhow::Result;
use serde_json::json;

use super::access::Session;
use crate::cli::output;
use crate::machines::changes::{Action, Change};
use crate::words::printable;

const MOST_LINES: usize = 60;

fn describe(change: &Change, is_full: bool) -> Vec<String> {
    let mut heading = format!("{} {}", change.action.name(), change.id);
    if change.replaces {
        heading += ", which replaces its machines";
    }
    heading.extend(change.note.iter().map(|note| format!(": {note}")));
    let mut lines = vec![heading];
    for field in &change.fields {
        lines.push(format!("  {field}"));
        lines.extend(
            field
                .changed_lines()
                .iter()
                .map(|line| format!("    {line}")),
        );
    }
    if !is_full && lines.len() > MOST_LINES {
        let more = lines.split_off(MOST_LINES).len();
        lines.push(format!("  … {more} more lines, which -v shows"));
    }
    lines
}

/// With `--json` the text goes to standard error, where it is needed only for a question.
pub fn show(session: &Session, changes: &[Change]) -> Result<()> {
    let globals = &session.context.globals;
    let shown = changes.iter().filter(|it| it.action != Action::None);
    let lines = shown.flat_map(|change| describe(change, globals.verbose > 0));
    let text = String::from_iter(lines.map(|line| printable(&line) + "\n"));
    if !globals.json {
        return output::bytes(text.as_bytes());
    }
    if output::can_ask() && !globals.yes {
        output::note(text.trim_end());
    }
    Ok(())
}

pub fn conclude(
    session: &Session,
    changes: &[Change],
    is_dry: bool,
    warnings: &[String],
) -> Result<()> {
    for warning in warnings {
        output::warning(&printable(warning));
    }
    if session.context.globals.json {
        return output::json(&json!({
            "server": session.server.name,
            "dry_run": is_dry,
            "objects": changes,
            "warnings": warnings,
        }));
    }
    let words = [
        (Action::Create, "created", "to create"),
        (Action::Update, "updated", "to update"),
        (Action::Recreate, "recreated", "to recreate"),
        (Action::Delete, "deleted", "to delete"),
        (Action::Keep, "kept", "kept"),
        (Action::None, "up to date", "up to date"),
    ];
    let counts = words.iter().filter_map(|(action, done, due)| {
        let count = changes.iter().filter(|it| it.action == *action).count();
        (count > 0).then(|| format!("{count} {}", if is_dry { due } else { done }))
    });
    match Vec::from_iter(counts).join(", ").as_str() {
        "" => output::line("Objects: none."),
        counts => output::line(&format!("Objects: {counts}.")),
    }
}
