//! Debian's control format, deb822(5): stanzas of `Name: value` fields, parted by blank lines.

/// A stanza's fields. A value keeps its continuation lines.
pub struct Stanza<'a> {
    pub(super) fields: Vec<(&'a str, &'a str)>,
}

impl<'a> Stanza<'a> {
    /// A field's value, or nothing. Names match in any letter case.
    pub fn get(&self, name: &str) -> &'a str {
        let mut fields = self.fields.iter();
        let found = fields.find(|(key, _)| key.eq_ignore_ascii_case(name));
        found.map_or("", |(_, value)| value)
    }

    pub fn is_yes(&self, name: &str) -> bool {
        self.get(name).eq_ignore_ascii_case("yes")
    }
}

/// Lines that are no field are passed over; a caller notices what it then lacks.
pub fn stanzas(text: &str) -> impl Iterator<Item = Stanza<'_>> {
    let mut ends = memchr::memchr_iter(b'\n', text.as_bytes()).chain([text.len()]);
    let mut next_start = 0;
    std::iter::from_fn(move || {
        let mut fields: Vec<(&str, &str)> = Vec::with_capacity(24);
        let mut value_start = 0;
        for end in ends.by_ref() {
            let start = std::mem::replace(&mut next_start, end + 1);
            let line = text[start..end].trim_ascii_end();
            match line.as_bytes().first() {
                None if fields.is_empty() => {}
                None => break,
                Some(b'#') => {}
                Some(b' ' | b'\t') => {
                    if let Some((_, value)) = fields.last_mut() {
                        *value = text[value_start..end].trim_ascii();
                    }
                }
                Some(_) => {
                    if let Some(colon) = memchr::memchr(b':', line.as_bytes()) {
                        value_start = start + colon + 1;
                        fields.push((&line[..colon], line[colon + 1..].trim_ascii_start()));
                    }
                }
            }
        }
        (!fields.is_empty()).then_some(Stanza { fields })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folding_comments_case_and_line_endings() {
        let text = "\n# c: d\r\nA: 1\r\nb:\r\n 2\r\n\t3\r\n \r\n\nA:é";
        let parsed: Vec<_> = stanzas(text).collect();
        assert_eq!(parsed.len(), 2);
        assert_eq!(parsed[0].fields, [("A", "1"), ("b", "2\r\n\t3")]);
        assert_eq!((parsed[1].get("a"), parsed[1].get("b")), ("é", ""));
    }
}
