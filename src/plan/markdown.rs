//! A plan as a comment on a pull request.
//!
//! Whatever a spec or a host says stands inside one fenced block, where no markup, link or mention
//! takes effect.

use super::Plan;
use crate::words::printable;

/// In bytes. GitHub takes comments of up to 65,536 characters.
const MOST: usize = 60_000;
const LONGEST_LINE: usize = 1_000;

impl Plan {
    /// Unless `is_full`, it is cut to fit a comment. `errors` are a line each.
    pub fn markdown(&self, cluster: &str, errors: &[String], is_full: bool) -> String {
        let described = self.describe("to change", is_full);
        let labelled = |label: &str, text: &String| format!("{label}: {}", printable(text));
        // These come first, so that they are never what is cut.
        let notes = (errors.iter().map(|error| labelled("error", error)))
            .chain(self.warnings.iter().map(|text| labelled("warning", text)));
        let lines = notes.chain(described.lines().map(marked));
        let verdict = match (errors.is_empty(), self.has_changes()) {
            (false, _) => "incomplete",
            (true, true) => "changes",
            (true, false) => "no changes",
        };
        let summary = self.summary("to change");
        let block = fenced(lines.collect(), is_full);
        format!("### kbuild plan for `{cluster}`: {verdict}\n\n{summary}\n\n{block}")
    }
}

/// Moves the sign of a diff's line to the margin, where it is given a colour.
fn marked(line: &str) -> String {
    let text = line.trim_start_matches(' ');
    match (line.len() - text.len(), text.split_at_checked(1)) {
        (indent @ (4 | 6), Some((sign @ ("+" | "-"), rest)))
            if !rest.starts_with("-- /") && !rest.starts_with("++ /") =>
        {
            format!("{sign}{:indent$}{rest}", "")
        }
        _ => line.to_owned(),
    }
}

fn fenced(lines: Vec<String>, is_full: bool) -> String {
    let (mut body, mut left_out) = (String::new(), 0);
    for mut line in lines {
        if !is_full && line.len() > LONGEST_LINE {
            line.truncate(line.floor_char_boundary(LONGEST_LINE));
            line.push('…');
        }
        if !is_full && (left_out > 0 || body.len() + line.len() > MOST) {
            left_out += 1;
        } else {
            body.extend([&line, "\n"]);
        }
    }
    let longest_run = body.split(|c| c != '`').map(str::len).max();
    let fence = "`".repeat(longest_run.unwrap_or(0).max(2) + 1);
    let mut text = format!("{fence}diff\n{body}{fence}");
    if left_out > 0 {
        text += &format!("\n\n{left_out} more lines are left out; `kbuild plan -v` shows them.");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_plan_fits_a_comment_and_keeps_its_errors() {
        let other = |n| crate::plan::Other {
            name: format!("pool/{n}"),
            causes: vec!["`".repeat(5000), "é".repeat(5000)],
        };
        let plan = Plan {
            others: (0..500).map(other).collect(),
            ..Plan::default()
        };
        let text = plan.markdown("demo", &["w-1: gone".into()], false);
        assert!(text.len() < 65_536 && text.contains("error: w-1: gone"));
        assert!(text.contains("incomplete") && text.ends_with("shows them."));
        assert!(plan.markdown("demo", &[], true).contains("pool/499"));
    }
}
