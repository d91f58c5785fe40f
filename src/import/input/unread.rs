//! Reports the fields that no importer read.

use super::Node;
use super::yaml::Usage;
use crate::cluster::nearest;

/// What names an object, and what a server writes in it.
const BOOKKEEPING: [&str; 13] = [
    "apiVersion",
    "kind",
    "status",
    "metadata.name",
    "metadata.namespace",
    "metadata.uid",
    "metadata.resourceVersion",
    "metadata.generation",
    "metadata.creationTimestamp",
    "metadata.managedFields",
    "metadata.ownerReferences",
    "metadata.finalizers",
    "metadata.selfLink",
];
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// With `has_others`, an object of which nothing was read is taken to be another cluster's.
pub fn report_unread(documents: &[Node], has_others: bool) {
    for document in documents {
        if document.is_touched() {
            for path in BOOKKEEPING {
                document.at(path).skip();
            }
            document.at("metadata.annotations").get(LAST_APPLIED).skip();
            let labels = ["labels", "annotations"]
                .map(|key| document.get("metadata").get(key).entries())
                .concat();
            (labels.iter().filter(|(key, _)| key.starts_with("kbuild/")))
                .for_each(|(_, it)| it.skip());
            report(document);
        } else if has_others {
            continue;
        } else if document.kind() == "Secret" {
            document.credential("leave it in the cluster, or apply it with kubectl");
        } else {
            let usual = "if the cluster needs this object, apply it with kubectl";
            document.lose(advice(document).unwrap_or(usual));
        }
    }
}

fn advice(node: &Node) -> Option<&str> {
    (node.lineage().find_map(|node| node.item()?.advice.get())).map(String::as_str)
}

fn report(node: &Node) {
    let Some(item) = node.item().filter(|item| !item.is_empty()) else {
        return;
    };
    match item.usage.get() {
        Usage::Settled => {}
        Usage::Read => report(&node.child("", item.embedded.get())),
        Usage::Unread if !item.is_touched() && !has_advice_inside(node) => node.lose(remedy(node)),
        Usage::Unread => children(node).iter().for_each(report),
    }
}

fn children(node: &Node) -> Vec<Node> {
    let values = node.entries().into_iter().map(|(_, value)| value);
    values.chain(node.items()).collect()
}

fn has_advice_inside(node: &Node) -> bool {
    let has_own = |node: &Node| node.item().is_some_and(|item| item.advice.get().is_some());
    children(node)
        .iter()
        .any(|child| has_own(child) || has_advice_inside(child))
}

fn remedy(node: &Node) -> String {
    let parent = node.lineage().nth(1).and_then(Node::item);
    let missed = parent
        .map(|item| item.missed.borrow().clone())
        .unwrap_or_default();
    let missed: Vec<_> = missed.iter().map(String::as_str).collect();
    // Short names are all near each other.
    let meant = nearest(node.key(), &missed)
        .filter(|it| strsim::osa_distance(it, node.key()) <= it.len() / 5);
    match (advice(node), meant) {
        (Some(advice), _) => advice.to_owned(),
        (None, Some(meant)) => format!("if `{meant}` is meant, correct it and import again"),
        (None, None) => {
            "kbuild has no key for it, so check that the cluster can do without".to_owned()
        }
    }
}
