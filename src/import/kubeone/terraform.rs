//! What `terraform output -json` prints, of which KubeOne reads a few outputs by name.

use crate::import::Node;

const OUTPUTS: [&str; 5] = [
    "kubeone_api",
    "kubeone_hosts",
    "kubeone_static_workers",
    "kubeone_workers",
    "proxy",
];

/// Every field of it is absent where no output was given.
#[derive(Clone)]
pub struct Terraform(Node);

impl Terraform {
    pub fn of(document: &Node) -> Option<Self> {
        let is_kubeones = |(name, _): &(String, Node)| name.starts_with("kubeone_");
        (document.entries().iter().any(is_kubeones)).then(|| Self(document.clone()))
    }

    pub fn none(beside: &Node) -> Self {
        Self(beside.get(""))
    }

    pub fn output(&self, name: &str) -> Node {
        self.0.get(name).get("value")
    }

    pub fn control_plane(&self) -> Node {
        self.output("kubeone_hosts").get("control_plane")
    }

    pub fn name(&self) -> Node {
        self.control_plane().get("cluster_name")
    }

    /// Passes over all that KubeOne does not read either.
    pub fn skip_the_rest(&self) {
        for (name, output) in self.0.entries() {
            if !OUTPUTS.contains(&name.as_str()) {
                output.skip();
            } else if output.get("type").exists() || output.get("value").exists() {
                output.get("type").skip();
                output.get("sensitive").skip();
            } else {
                output.refuse(
                    "this output has no `value`",
                    "give what `terraform output -json` prints",
                );
            }
        }
    }
}

/// Where both give a field, KubeOne takes the first and ignores the second.
pub fn prefer(first: Node, second: Node) -> Node {
    if first.is_empty() && (second.exists() || !first.exists()) {
        return second;
    }
    second.skip();
    first
}
