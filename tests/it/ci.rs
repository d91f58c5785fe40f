//! The CI examples, and the plan that they post.

use std::path::Path;

use crate::support::{Project, Ran, run};

const SPEC: &str = include_str!("../../examples/ci/kbuild.toml");
const GITHUB: &str = include_str!("../../examples/ci/.github/workflows/kbuild.yml");
const GITLAB: &str = include_str!("../../examples/ci/.gitlab-ci.yml");

fn git(project: &Project, line: &str) -> Ran {
    let mut git = project.command("git");
    git.args(["-c", "user.name=a", "-c", "user.email=a@example.org"]);
    run(git.args(line.split(' '))).ok()
}

fn commit(project: &Project) {
    for line in ["init -q", "add -A", "commit -qm a"] {
        git(project, line);
    }
}

#[test]
#[ignore = "needs tests/run"]
fn each_file_passes_its_systems_checker() {
    let project = Project::new(SPEC);
    project.kbuild(&["validate"]).ok();
    project.write("github.yml", GITHUB);
    project.write("gitlab.yml", GITLAB);
    run(project.command("actionlint").arg("github.yml")).ok();
    let schema = ["--builtin-schema", "vendor.gitlab-ci", "gitlab.yml"];
    run(project.command("check-jsonschema").args(schema)).ok();
}

/// The judge is the renderer that GitHub uses.
#[test]
#[ignore = "needs tests/run"]
fn no_text_in_a_spec_becomes_markup() {
    let project = Project::new(SPEC);
    commit(&project);
    let text = "```\n````\n~~~\r# <img src=x> [a](http://a.example) @team\n</details>\n/merge\n";
    project.write("motd", text);
    project.edit("text = \"hello\\n\"", "source = 'motd'");
    let plan = |args: &[&str]| {
        let all = ["plan", "--against", "HEAD", "--format", "markdown"];
        project.kbuild(&[&all, args].concat())
    };
    let comment = plan(&["--exit-code"]).exits(3).text();
    assert!(comment.contains("\n-    hello\n+    ```\n"), "{comment}");
    project.write("plan.md", &comment);
    let options = ["--unsafe", "-e", "autolink", "-e", "table", "plan.md"];
    let html = run(project.command("cmark-gfm").args(options)).ok().text();
    let tags = html.split('<').filter_map(|it| it.split([' ', '>']).next());
    assert_eq!(
        Vec::from_iter(tags).join(" ").trim(),
        "h3 code /code /h3 p /p pre code /code /pre"
    );
    assert!(html.contains("&lt;img src=x&gt;") && html.contains("2 to change"));
    assert!(!Path::exists(&project.outside("key.txt")));

    plan(&["--json"]).exits(2);
    commit(&project);
    assert!(plan(&["--exit-code"]).ok().text().contains("no changes"));
}

/// Runs the files' own shell lines against MinIO, each job on a new machine. What the CI system
/// does itself is done here: checking out, restoring the kbuild binary, and giving credentials.
mod full {
    use std::collections::BTreeMap;
    use std::fs;
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::sync::mpsc;

    use serde_json::Value;

    use super::*;
    use crate::servers::http::{Listener, reply};
    use crate::servers::{Kind, Proxy, Server};
    use crate::support::KBUILD;

    type Variables = BTreeMap<String, String>;

    struct Repository {
        project: Project,
        cache: Proxy,
        _server: Server,
    }

    impl Repository {
        fn new() -> Self {
            let server = Server::start(Kind::S3);
            let cache = server.proxy();
            let project = Project::new(&SPEC.replace("s3://example-builds/kbuild", &cache.url));
            let public = project.kbuild(&["cache", "keygen", "../signing.key"]).ok();
            project.edit("[]", &format!("['{}']", public.text().trim()));
            run(project.command(KBUILD).arg("lock").envs(&cache.environment)).ok();
            commit(&project);
            Self {
                project,
                cache,
                _server: server,
            }
        }

        /// A checkout on a machine with no store or key. `tool` is where kbuild is restored to.
        fn runner(&self, tool: &str) -> Project {
            let runner = Project::empty();
            git(
                &runner,
                &format!("clone -q {} .", self.project.dir.display()),
            );
            fs::create_dir_all(runner.path(tool).join("bin")).unwrap();
            symlink(KBUILD, runner.path(tool).join("bin/kbuild")).unwrap();
            runner
        }

        fn shell(&self, runner: &Project, script: &str, variables: &Variables) -> String {
            let mut bash = runner.command("bash");
            bash.env_remove("KBUILD_STORE")
                .envs(&self.cache.environment);
            let ran = run(bash.envs(variables).args(["-eo", "pipefail", "-c", script])).ok();
            assert!(!ran.stderr.contains("cache"), "{}", ran.stderr);
            ran.text()
        }

        /// Pushes on main, then proposes a change of config. Each job gives what it printed last.
        fn follow(&self, push: impl Fn() -> String, plan: impl Fn() -> (String, String)) {
            let built = push();
            assert!(self.cache.take_traffic().uploaded > 10 << 20);
            self.project.edit("hello", "goodbye");
            commit(&self.project);
            let (checked, comment) = plan();
            let id = built.split_whitespace().rfind(|word| word.len() == 64);
            assert!(checked.contains(id.unwrap()), "{checked}");
            assert!(comment.starts_with("### ") && comment.contains("\n+    goodbye"));
            let traffic = self.cache.take_traffic();
            let is_read = |one: &String| one.starts_with("GET ") || one.starts_with("HEAD ");
            assert!(traffic.requests.iter().all(is_read), "{traffic:?}");
            assert!((1..1 << 20).contains(&traffic.downloaded), "{traffic:?}");
            assert!(checked.contains("cached"), "{checked}");
        }
    }

    fn variables<const N: usize>(pairs: [(&str, &dyn AsRef<Path>); N]) -> Variables {
        let text = |value: &dyn AsRef<Path>| value.as_ref().display().to_string();
        (pairs.map(|(name, value)| (name.to_owned(), text(value)))).into()
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn github_pushes_on_main_and_plans_with_no_key() {
        let workflow: Value = serde_saphyr::from_str(GITHUB).unwrap();
        let repository = Repository::new();
        let key = fs::read_to_string(repository.project.outside("signing.key")).unwrap();
        let job = |name: &str| {
            let runner = repository.runner("../home/.kbuild-tool");
            let (temp, gh) = (runner.outside("temp"), runner.outside("temp/gh"));
            fs::create_dir(&temp).unwrap();
            fs::write(&gh, "#!/bin/bash\ncp \"${@: -1}\" \"$RUNNER_TEMP/comment\"").unwrap();
            fs::set_permissions(&gh, fs::Permissions::from_mode(0o755)).unwrap();
            let read = |name| fs::read_to_string(temp.join(name)).unwrap_or_default();
            let mut printed = String::new();
            for step in workflow["jobs"][name]["steps"].as_array().unwrap() {
                let (added, usual) = (read("path"), std::env::var("PATH").unwrap());
                let path = format!("{}:{}:{usual}", temp.display(), added.trim());
                let mut variables = variables([
                    ("PATH", &path),
                    ("RUNNER_TEMP", &temp),
                    ("GITHUB_PATH", &temp.join("path")),
                    ("GITHUB_OUTPUT", &temp.join("output")),
                    ("GITHUB_STEP_SUMMARY", &temp.join("summary")),
                ]);
                for (name, value) in step["env"].as_object().into_iter().flatten() {
                    let is_key = value == "${{ secrets.KBUILD_SIGNING_KEY }}";
                    variables.insert(name.clone(), if is_key { &key } else { "1" }.into());
                }
                if let Some(script) = step["run"].as_str() {
                    printed = repository.shell(&runner, script, &variables);
                }
            }
            let store: Value = serde_json::from_str(&read("output")["json=".len()..]).unwrap();
            assert!(store["key"].is_string() && store["restore_keys"][1].is_string());
            let path = runner.outside("home/.cache/kbuild");
            assert_eq!(store["path"].as_str(), path.to_str());
            assert_eq!(read("comment"), read("summary"));
            (printed, read("comment"))
        };
        repository.follow(|| job("push").0, || job("plan"));
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn gitlab_pushes_on_main_and_plans_with_no_key() {
        let pipeline: Value = serde_saphyr::from_str(GITLAB).unwrap();
        let repository = Repository::new();
        let (sender, notes) = mpsc::channel();
        let api = Listener::answering(move |request| {
            sender.send(request.clone()).unwrap();
            reply(201, &[], "{}")
        });
        let job = |name: &str, own: Variables| {
            let runner = repository.runner(".kbuild-tool");
            let mut all = variables([
                ("CI_PROJECT_DIR", &runner.dir),
                ("KBUILD_STORE", &runner.path(".kbuild-store")),
                ("TMPDIR", &runner.outside("home")),
                ("ID_TOKEN", &"unused"),
            ]);
            all.extend(own);
            let lines = [
                &pipeline["default"]["before_script"],
                &pipeline[name]["script"],
            ];
            let lines = lines.into_iter().flat_map(|list| list.as_array().unwrap());
            let script = Vec::from_iter(lines.map(|line| line.as_str().unwrap())).join("\n");
            (repository.shell(&runner, &script, &all), runner)
        };
        let (_, prepared) = job("prepare", Variables::new());
        assert!(
            prepared
                .read("store.env")
                .starts_with("STORE_KEY=kbuild-shop-")
        );
        let key = repository.project.outside("signing.key");
        let push = || job("push", variables([("KBUILD_SIGNING_KEY_FILE", &key)])).0;
        repository.follow(push, || {
            let own = variables([
                ("CI_MERGE_REQUEST_DIFF_BASE_SHA", &"HEAD^"),
                ("CI_MERGE_REQUEST_PROJECT_ID", &"3"),
                ("CI_MERGE_REQUEST_IID", &"7"),
                ("CI_API_V4_URL", &api.url()),
                ("NOTE_TOKEN", &"token"),
            ]);
            let (printed, note) = (job("plan", own).0, notes.try_recv().unwrap());
            assert_eq!(note.target, "/projects/3/merge_requests/7/notes");
            assert_eq!(note.header("private-token"), Some("token"));
            (printed, note.parameters()["body"].clone())
        });
    }
}
