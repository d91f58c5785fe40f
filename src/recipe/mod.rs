/// The recipes that a spec may name.
pub fn names() -> Vec<&'static str> {
    vec!["kubernetes"]
}
