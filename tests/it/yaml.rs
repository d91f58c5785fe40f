//! kbuild's YAML, as an independent reader of YAML 1.1 takes it.

use serde_json::{Value, json};

use crate::support::{Project, run};

#[rustfmt::skip]
const PIECES: [&str; 32] = [
    "no", "On", "~", "null", "0644", "1.30", "1e3", "12:30", "2026-01-01", "<<", "=", "a", "/b", "é🔑",
    "\u{2028}", "\u{85}", "\n", "\n", "\n", "\r", "\t", " ", "---", "...", "#", ": ", "- ", "|", "\"", "\\", "*a", "{{",
];

fn text(random: &mut fastrand::Rng) -> String {
    let long = if random.u8(..) == 0 { 1100 } else { 0 };
    let pieces = (0..random.usize(..5)).map(|_| PIECES[random.usize(..PIECES.len())]);
    pieces.collect::<String>() + &"x".repeat(long)
}

fn value(random: &mut fastrand::Rng, depth: u8) -> Value {
    let items = 0..random.usize(..4);
    match random.u8(..if depth == 0 { 4 } else { 8 }) {
        0 => [json!(true), json!(-7), Value::Null][random.usize(..3)].clone(),
        1..4 => text(random).into(),
        4..6 => items.map(|_| value(random, depth - 1)).collect(),
        _ => items
            .map(|_| (text(random), value(random, depth - 1)))
            .collect(),
    }
}

#[test]
#[ignore = "needs tests/run"]
fn any_value_reads_back_the_same() {
    let mut random = fastrand::Rng::with_seed(7);
    let values = Vec::from_iter((0..1500).map(|_| value(&mut random, 4)));
    let project = Project::empty();
    project.write("all.yaml", kbuild::render::yaml::documents(&values));
    let script = "import json, yaml; print(json.dumps(list(yaml.safe_load_all(open('all.yaml')))))";
    let read = run(project.command("/usr/bin/python3").args(["-c", script]))
        .ok()
        .json();
    assert_eq!(read.as_array().unwrap().len(), values.len());
    for (found, wanted) in read.as_array().unwrap().iter().zip(&values) {
        assert_eq!(found, wanted);
    }
}
