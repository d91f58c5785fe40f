//! The marks that a template leaves where a value was never filled in.

use super::Node;
use crate::cluster::Invalid;
use crate::import::Severity;

/// What starts the `{{ … }}` that a machine or a controller fills in, and that so must stay.
const FILLED_LATER: [&str; 22] = [
    // cloud-init
    "ds.",
    "v1.",
    "local_hostname",
    "instance_id",
    // Tinkerbell
    ".device_",
    ".Hardware",
    "index ",
    "formatPartition",
    ".BaseRegistry",
    ".OSDistro",
    ".OSVersion",
    ".KubernetesVersion",
    // Nutanix's image look-up
    ".BaseOS",
    ".K8sVersion",
    // Cluster API's names
    ".cluster.name",
    ".machineSet.",
    ".kubeadmControlPlane.",
    ".random",
    // AWS IAM Authenticator
    "AccountID",
    "AccessKeyID",
    "SessionName",
    "EC2PrivateDNSName",
];

/// The first mark in `text`. In a script, `${X}` and `{{ X }}` are its own.
pub fn find(text: &str, is_script: bool) -> Option<String> {
    let is_name = |name: &str| {
        let is_part = |c: char| c.is_ascii_alphanumeric() || "_- .".contains(c);
        !name.trim().is_empty() && name.chars().all(is_part)
    };
    let inside = |open: &'static str, close: &'static str| {
        let after = text.split(open).skip(1);
        after.filter_map(move |rest| Some(rest.split_once(close)?.0))
    };
    if text.contains("<no value>") {
        return Some("<no value>".to_owned());
    }
    if let Some(name) = inside("<<", ">>").find(|name| is_name(name)) {
        return Some(format!("<<{name}>>"));
    }
    if is_script {
        return None;
    }
    let bracketed = text.strip_prefix('<').and_then(|it| it.strip_suffix('>'));
    let variable = (text.strip_prefix('$')).filter(|it| !it.contains(char::is_lowercase));
    if bracketed.or(variable).is_some_and(is_name) {
        return Some(text.to_owned());
    }
    // A default after the name may be a password.
    let mut variables = inside("${", "}").filter_map(|it| it.split([':', '=', '-']).next());
    if let Some(name) = variables.find(|name| is_name(name)) {
        return Some(format!("${{{name}}}"));
    }
    let is_later = |it: &str| FILLED_LATER.iter().any(|start| it.starts_with(start));
    let action = inside("{{", "}}").find(|it| !is_later(it.trim_start_matches(['-', ' '])))?;
    Some(format!(
        "{{{{{}}}}}",
        if is_name(action) { action } else { " … " }
    ))
}

pub fn refusal(mark: &str) -> Invalid {
    let cause = format!("the template mark `{mark}` was never filled in");
    Invalid::new(cause, "put the value in its place, or remove the field")
}

impl Node {
    /// Names and settles each mark in it, for fields that a spec can do without.
    pub fn drop_marks(&self) {
        if self.is_settled() {
            return;
        }
        if let Some(mark) = self.unfilled_mark() {
            let cause = format!("left out, as {}", refusal(&mark).cause);
            self.note(
                Severity::Loss,
                cause,
                "if it is needed, put the value in its place and import again",
            );
            self.skip();
        }
        let values = self.entries().into_iter().map(|(_, value)| value);
        values.chain(self.items()).for_each(|it| it.drop_marks());
    }
}
