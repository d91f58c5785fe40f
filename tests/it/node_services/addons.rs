//! Add-ons, against a real API server.

use std::fs;

use kbuild_agent::kubernetes::CONTROL_HEALTH;
use serde_json::json;

use super::server::{HEALTHY, Process, Server, health};
use crate::support::eventually;

const WIDGETS: &str = "
apiVersion: example.com/v1
kind: Widget
metadata: {name: one, namespace: tools}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
---
{apiVersion: v1, kind: Namespace, metadata: {name: tools}}
";
const MAPS: &str = "/api/v1/namespaces/default/configmaps";
const WIDGET: &str = "/apis/example.com/v1/namespaces/tools/widgets/one";

fn map(name: &str, value: &str) -> String {
    format!(
        "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}}}, data: {{key: {value}}}}}"
    )
}

#[test]
#[ignore = "needs tests/run"]
fn addons_are_applied_changed_and_pruned() {
    let mut server = Server::without_api();
    let host = server.control_plane();
    let put = |file: &str, text: &str| host.write(&format!("etc/kubernetes/addons/{file}"), text);
    let remove =
        |file: &str| fs::remove_file(host.root.join("etc/kubernetes/addons").join(file)).unwrap();
    let says = |part: &str| eventually(part, || health(CONTROL_HEALTH).contains(part));
    let list = format!(
        "\u{feff}---\r\n# none\r\n---\r\nkind: List\r\nitems:\r\n- {}\r\n- {}\r\n---\r\n",
        map("a", "old"),
        map("b", "old")
    );
    put("list.yaml", &list);
    put("widgets.yaml", WIDGETS);
    put("empty.yaml", "");
    let daemon = Process::start(&mut host.agent("control"));
    says("cannot reach");
    server.start_api();
    says(HEALTHY);
    let value = |name: &str| {
        server
            .get(&format!("{MAPS}/{name}"))
            .map(|map| map["data"]["key"].clone())
    };
    assert_eq!(
        [value("a"), value("b")],
        [Some(json!("old")), Some(json!("old"))]
    );
    assert!(server.get(WIDGET).is_some());

    // Bad files are named, the good ones are applied, and nothing is pruned.
    assert_eq!(
        server
            .request("POST", MAPS, &json!({ "metadata": { "name": "theirs" } }))
            .0,
        201
    );
    put("list.yaml", &map("a", "new"));
    put("theirs.yaml", &map("theirs", "set"));
    put("syntax.yaml", "a: 1\nb: [\n");
    put("field.yaml", &map("c", "x").replace(" data", " dtaa"));
    put("kind.yaml", &map("d", "x").replace("ConfigMap", "Nothing"));
    put("twice.yaml", &map("a", "other"));
    put(
        "secret.yaml",
        "{apiVersion: v1, kind: Secret, metadata: {name: s}, stringData: {pin: 73519}}",
    );
    for part in [
        "syntax.yaml is not valid YAML",
        "dtaa",
        "no kind Nothing",
        "also in list.yaml",
        "Secret default/s",
    ] {
        says(part);
    }
    assert!(!(health(CONTROL_HEALTH) + &daemon.output()).contains("73519"));
    assert_eq!(
        [value("a"), value("b")],
        [Some(json!("new")), Some(json!("old"))]
    );
    assert_eq!(value("theirs"), Some(json!("set")));

    // What left while the daemon was stopped goes too.
    drop(daemon);
    for file in [
        "syntax", "field", "kind", "twice", "secret", "theirs", "widgets",
    ] {
        remove(&format!("{file}.yaml"));
    }
    let _daemon = Process::start(&mut host.agent("control"));
    says(HEALTHY);
    assert_eq!(
        [value("a"), value("b"), server.get(WIDGET)],
        [Some(json!("new")), None, None]
    );
    assert!(value("theirs").is_some());
    assert_eq!(
        server.get("/api/v1/namespaces/tools").unwrap()["status"]["phase"],
        "Active"
    );
}
