//! Splits a line into words, as both the shell and sysusers.d do in simple cases.

/// Quotes group and are removed; a word that starts with `#` ends the line.
pub fn split(line: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    for character in line.chars() {
        match (quote, character) {
            (Some(open), _) if open == character => quote = None,
            (None, '"' | '\'') => {
                quote = Some(character);
                word.get_or_insert_default();
            }
            (None, '#') if word.is_none() => break,
            (None, _) if character.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    words
}

#[test]
fn quotes_group_and_comments_end() {
    assert_eq!(
        split(r#" u a#b  "two words" '' # rest"#),
        ["u", "a#b", "two words", ""]
    );
}
