//! Patterns in which `*` stands for any run of characters, slashes included.

pub fn matches(pattern: &str, text: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else {
        return pattern == text;
    };
    let (middle, end) = tail.rsplit_once('*').unwrap_or(("", tail));
    let between = text
        .strip_prefix(head)
        .and_then(|rest| rest.strip_suffix(end));
    between
        .and_then(|text| {
            middle
                .split('*')
                .try_fold(text, |rest, part| Some(rest.split_once(part)?.1))
        })
        .is_some()
}

#[test]
fn stars_match_any_run() {
    assert!(matches(
        "/doc/*/changelog*.gz",
        "/doc/a/b/changelog.Debian.gz"
    ));
    assert!(matches("linux-image-*", "linux-image-"));
    assert!(!matches("/doc/*/changelog*.gz", "/doc/changelog.gz"));
    assert!(!matches("a*a", "a"));
    assert!(!matches("sudo", "sudo-ldap"));
}
