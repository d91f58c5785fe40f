//! YAML that readers of both 1.1 and 1.2 take as the JSON that it was made from.

use serde_json::Value;

/// Each value as a document of its own.
pub fn documents(values: &[Value]) -> String {
    Vec::from_iter(values.iter().map(document)).join("---\n")
}

pub fn document(value: &Value) -> String {
    let mut out = String::new();
    match is_block(value) {
        true => block(&mut out, value, 0),
        false => out = format!("{}\n", flow(value)),
    }
    out
}

fn is_block(value: &Value) -> bool {
    match value {
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => false,
    }
}

/// The first line is indented already.
fn block(out: &mut String, value: &Value, depth: usize) {
    let margin = "  ".repeat(depth);
    let items = value.as_array().into_iter().flatten().map(|it| (None, it));
    let entries = value.as_object().into_iter().flatten();
    for (index, (key, item)) in (items.chain(entries.map(|(key, it)| (Some(key), it)))).enumerate()
    {
        if index > 0 {
            out.push_str(&margin);
        }
        match key.map(|key| text(key)) {
            // A reader looks no further than 1,024 characters for a key's colon.
            Some(key) if key.len() > 1000 => out.push_str(&format!("? {key}\n{margin}:")),
            Some(key) => out.push_str(&format!("{key}:")),
            None => out.push('-'),
        }
        match item {
            _ if is_block(item) => {
                // A list stands level with its key, as kubectl writes it.
                let depth = depth + usize::from(key.is_none() || item.is_object());
                out.push_str(&key.map_or(" ".into(), |_| format!("\n{}", "  ".repeat(depth))));
                block(out, item, depth);
            }
            Value::String(lines) if is_literal(lines) => {
                out.push_str(if lines.ends_with('\n') {
                    " |\n"
                } else {
                    " |-\n"
                });
                for line in lines.lines() {
                    let margin = if line.is_empty() {
                        ""
                    } else {
                        &format!("{margin}  ")
                    };
                    out.extend([margin, line, "\n"]);
                }
            }
            _ => out.extend([" ", &flow(item), "\n"]),
        }
    }
}

fn flow(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), text)
}

fn is_literal(text: &str) -> bool {
    text.contains('\n')
        && text.starts_with(|c: char| c.is_ascii_graphic())
        && !text.ends_with("\n\n")
        && text.chars().all(|c| matches!(c, '\n' | ' '..='~'))
        && !text.lines().any(|line| line.ends_with(' '))
}

fn text(text: &str) -> String {
    const OTHER_TYPES: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
        && !OTHER_TYPES.contains(&text.to_ascii_lowercase().as_str());
    if is_plain {
        text.to_owned()
    } else {
        quoted(text)
    }
}

/// A YAML string in ASCII. JSON's quoting would not do: YAML 1.1 takes more characters for line
/// breaks, and refuses others.
pub fn quoted(text: &str) -> String {
    let escaped = text.chars().map(|character| match character {
        '"' | '\\' => format!("\\{character}"),
        '\n' => "\\n".to_owned(),
        ' '..='~' => character.to_string(),
        ..='\u{ffff}' => format!("\\u{:04x}", u32::from(character)),
        _ => format!("\\U{:08x}", u32::from(character)),
    });
    format!("\"{}\"", escaped.collect::<String>())
}
