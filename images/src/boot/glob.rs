//! Shell patterns with `*`, `?` and `[a-z]`, as module aliases use them.

pub fn matches(pattern: &str, text: &str) -> bool {
    let (mut pattern, mut text) = (pattern.as_bytes(), text.as_bytes());
    // Where to go on from, if the last star has to take one more character.
    let mut retry = None;
    while let [byte, rest @ ..] = text {
        if let [b'*', after @ ..] = pattern {
            retry = Some((after, rest));
            pattern = after;
        } else if let Some(after) = match_one(pattern, *byte) {
            (pattern, text) = (after, rest);
        } else if let Some((after, from)) = retry {
            (pattern, text) = (after, from);
            retry = from.get(1..).map(|next| (after, next));
        } else {
            return false;
        }
    }
    pattern.iter().all(|&byte| byte == b'*')
}

/// The rest of `pattern`, if its first item accepts `byte`.
fn match_one(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (&first, rest) = pattern.split_first()?;
    let end = (first == b'[')
        .then(|| memchr::memchr(b']', rest))
        .flatten();
    let Some(end) = end else {
        return (first == b'?' || first == byte).then_some(rest);
    };
    let (negated, mut set) = match &rest[..end] {
        [b'!' | b'^', set @ ..] => (true, set),
        set => (false, set),
    };
    let mut found = false;
    while let [low, b'-', high, more @ ..] | [low @ high, more @ ..] = set {
        found |= (*low..=*high).contains(&byte);
        set = more;
    }
    (found != negated).then(|| &rest[end + 1..])
}

#[test]
fn patterns_match_as_in_a_shell() {
    for (pattern, text, expected) in [
        ("lib*.so.*", "libz.so.1", true),
        ("lib*.so.*", "libz.so", false),
        ("*ab", "aaab", true),
        ("*a", "ab", false),
        ("a**", "a", true),
        ("d0[1-3x]?", "d02z", true),
        ("d0[1-3x]?", "d0xz", true),
        ("d0[!1-3]", "d02", false),
        ("[", "[", true),
    ] {
        assert_eq!(matches(pattern, text), expected, "{pattern} {text}");
    }
}
