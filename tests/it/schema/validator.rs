//! The schemas, as a JSON Schema validator judges them and the files that it is given.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use kbuild::import::{self, Source};
use kbuild::spec::schema::Document;
use serde_json::{Value, json};

use super::shown::{blocks, document_of, examples};
use super::{ROOT, assert_none, files_under, name_of};
use crate::api_server::corpus;
use crate::support::{Project, run};

/// Takes names and texts. Gives what the validator says of each that it refuses.
fn refused(files: &[(String, String)]) -> BTreeMap<String, String> {
    let (project, mut all) = (Project::empty(), BTreeMap::<_, String>::new());
    for document in Document::ALL {
        let mut names = Vec::new();
        for (number, (_, text)) in files.iter().enumerate() {
            if document_of(&toml::from_str(text).unwrap()) == document {
                project.write(&format!("{number}.toml"), text);
                names.push(format!("{number}.toml"));
            }
        }
        if names.is_empty() {
            continue;
        }
        // It holds the schema against the one for schemas first.
        project.write("schema.json", document.json_schema().to_string());
        let options = ["--output-format=json", "--schemafile=schema.json"];
        let ran = run(project
            .command("check-jsonschema")
            .args(options)
            .args(names));
        assert!(
            !ran.stdout.is_empty(),
            "{}: {}",
            name_of(document),
            ran.stderr
        );
        let report = ran.json();
        let errors = report["errors"].as_array().unwrap();
        assert_eq!(ran.code == Some(0), errors.is_empty(), "{report}");
        for error in errors {
            let [file, path, message] =
                ["filename", "path", "message"].map(|it| error[it].as_str().unwrap());
            let number: usize = file.trim_end_matches(".toml").parse().unwrap();
            *all.entry(files[number].0.clone()).or_default() += &format!("{path}: {message}; ");
        }
    }
    all
}

#[track_caller]
fn assert_accepted(files: &[(String, String)]) {
    assert_none((refused(files).iter()).map(|(name, why)| format!("{name}: {why}")));
}

fn named(path: &Path) -> (String, String) {
    let text = fs::read_to_string(path).unwrap();
    (path.display().to_string(), text)
}

#[test]
#[ignore = "needs tests/run"]
fn examples_built_in_recipes_and_the_manuals_blocks_are_accepted() {
    let mut recipes = files_under(&Path::new(ROOT).join("recipes"), ".toml");
    recipes.retain(|it| !it.ends_with("archives.toml"));
    let mut files = Vec::from_iter(examples().iter().chain(&recipes).map(|it| named(it)));
    for mut block in blocks() {
        // A part lacks required keys, as a spec may that has an environment.
        if document_of(&block.file) == Document::Spec && !block.is_whole_spec() {
            block.file["cluster"]["environment"] = json!("a");
        }
        files.push((block.place, toml::to_string(&block.file).unwrap()));
    }
    assert_accepted(&files);
}

#[test]
#[ignore = "needs tests/run"]
fn imported_specs_are_accepted() {
    let Some(corpus) = corpus() else {
        return;
    };
    let mut folders = ["eksa", "kops", "kubeone"]
        .map(|it| corpus.join(it))
        .to_vec();
    folders.push(Path::new(ROOT).join("tests/it/import"));
    let mut files = Vec::new();
    for folder in folders {
        let before = files.len();
        for (input, text) in files_under(&folder, ".yaml").iter().map(|it| named(it)) {
            let (_, made) = import::files(&[Source::new("in.yaml", text)], None);
            let made = made.into_iter().filter(|(name, _)| name.ends_with(".toml"));
            files.extend(made.map(|(name, text)| (format!("{name} from {input}"), text)));
        }
        eprintln!("{} files from {folder:?}", files.len() - before);
        assert!(files.len() > before, "{folder:?}");
    }
    assert_accepted(&files);
}

#[test]
#[ignore = "needs tests/run"]
fn mistakes_are_refused_at_their_keys_and_rare_forms_are_not() {
    let whole = |lines: &str| format!("cluster.name = 'a'\n{lines}");
    let pool = |lines: &str| whole(&format!("[pools.a]\nrole = 'worker'\n{lines}"));
    let member = |lines: &str| whole(&format!("cluster.environment = 'a'\n{lines}"));
    let capi = |lines: &str| pool(&format!("{lines}\n[machines]\ncontroller = 'capi'"));
    let other = |lines: &str| capi(lines).replace("capi", "machine-controller");
    let aws = |lines: &str| whole(&format!("[cloud]\nplatform = 'aws'\n{lines}"));
    let environment = |lines: &str| format!("environment.name = 'a'\n{lines}");
    #[rustfmt::skip]
    let cases = [
        (whole("netwrok = {}"), "'netwrok'"),
        (pool("lables = {}"), "$.pools.a: Additional properties are not allowed ('lables'"),
        (pool("hosts.b = { address = 'b', prot = 22 }"), "$.pools.a.hosts.b: Additional properties are not allowed ('prot'"),
        (pool("files.'/a' = { txet = '' }"), "'txet'"),
        (pool("taints = 'a:NoSchedule'"), "$.pools.a.taints: 'a:NoSchedule' is not of type"),
        (pool("count = { min = 1 }"), "'max' is a required property"),
        (pool("sysctls.a.remove = false"), "$.pools.a.sysctls.a.remove"),
        (whole("cluster.kubernetes = 1.34"), "$.cluster.kubernetes: 1.34 is not of type"),
        (whole("ssh.port = 65536"), "$.ssh.port: 65536 is greater"),
        (whole("pools.a.role = 'Worker'"), "$.pools.a.role"),
        (whole("pools.a.image = 'a'"), "'role' is a required property"),
        ("ssh.port = 22".to_owned(), "'cluster' is a required property"),
        (pool("vsphere.cpus = 2"), "$.pools.a.vsphere: 'cpus'"),
        (capi("vsphere.vm_group = 'a'"), "$.pools.a.vsphere: 'vm_group'"),
        (capi("vsphere.data_disks = [{ name = 'a' }]"), "'size_gib' is a required property"),
        (other("hetzner.token = 'hunter2'"), "$.pools.a.hetzner.token"),
        (aws("gce.project = 'a'"), "$.cloud: 'gce'"),
        (aws("topology = 'secret'"), "$.cloud.topology"),
        (member("pools.a.cuont = 1"), "'cuont'"),
        (environment("cluster.name = 'a'"), "'name'"),
        ("environment.hub = 'a'".to_owned(), "'name' is a required property"),
        ("image.pakcages = []".to_owned(), "'pakcages'"),
        ("config.recipes = []".to_owned(), "'recipes'"),
        (pool("files.'/a' = { text = '', mode = 0o4750 }\nunits.'a.service'.remove = true"), ""),
        (pool("labels.remove = 'a'\nvars.a = 1979-05-27\nkubelet.a = [1.5, true]"), ""),
        (capi("vsphere.clone_mode = 'FULLCLONE'"), ""),
        (other("machines.ip_family = 'ipv4+ipv6'\nvsphere.vm_group.config_map = { name = 'a', key = 'b' }"), ""),
        (aws("topology = 'Private'\naws.key_pair = false"), ""),
        (member("pools.a.count.max = 2\nssh.port.remove = true\ncloud.remove = true"), ""),
        (member("pools.a = { role.remove = true, labels.remove = true, taints.remove = true }"), ""),
        (member("machines = { controller = 'capi', os.remove = true }"), ""),
        (environment("pools.a.count = 1\ncloud.region = 'a'"), ""),
    ];
    let refused = refused(&cases.clone().map(|(text, _)| (text.clone(), text)));
    assert_none(cases.iter().filter_map(|(text, wanted)| {
        let said = refused.get(text).map_or("", |it| it);
        let fits = said.is_empty() == wanted.is_empty() && said.contains(wanted);
        (!fits).then(|| format!("{text:?}: wanted {wanted:?}, but got {said:?}"))
    }));
}

#[test]
fn every_reference_in_a_schema_leads_somewhere() {
    for schema in Document::ALL.map(Document::json_schema) {
        let text = schema.to_string();
        for rest in text.split("\"$ref\":\"#").skip(1) {
            let pointer = rest.split('"').next().unwrap();
            assert!(
                schema.pointer(pointer).is_some_and(Value::is_object),
                "{pointer}"
            );
        }
    }
}
