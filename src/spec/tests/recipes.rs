//! Users' own recipes.

use super::*;

const WEB: &str = r#"needs = ["tools"]
[parameters]
port = { type = "integer", default = 80, description = "Where it listens" }
mode = { type = "string", choices = ["fast", "safe"] }
[config]
files."/etc/web" = { source = "web.j2", template = true }
sysctls."a.b" = 1
"#;
const SPEC: &str = "cluster.name = 'a'\nimages.i.recipes = ['web']\n\
    [pools.p]\nrole = 'plain'\nimage = 'i'\nparameters.web.mode = 'safe'\n";

fn read(spec: &str, web: &str) -> Checked<Cluster> {
    let files = |path: &Path| {
        let text = match path.to_str().unwrap() {
            "recipes/web.toml" => web,
            "recipes/tools.toml" => "image.packages = ['jq']",
            "recipes/web.j2" => "{{ parameters.mode }}:{{ parameters.port }}\n",
            _ => return Err(Invalid::new("no such file", "make it")),
        };
        Ok(Arc::from(text.as_bytes()))
    };
    parse("prod/kbuild.toml", spec.as_bytes(), &files)
}

#[test]
fn a_recipe_reaches_the_image_and_its_pools_below_every_other_layer() {
    let spec = format!("{SPEC}sysctls.'a.b' = 2\n[pools.q]\nrole = 'plain'");
    let cluster = read(&spec, WEB).value.unwrap();
    let config = &cluster.pools["p"].config;
    assert_eq!(text(config, "/etc/web"), "safe:80\n");
    assert_eq!(config.sysctls["a.b"].value, "2");
    assert_eq!(cluster.pools["q"].config, Config::default());
    let needs = crate::image::needs(&cluster).unwrap();
    assert!(needs.images["i"].packages.contains(&"jq".to_owned()));
    let saved_on_windows = format!("\u{feff}{}", WEB.replace('\n', "\r\n"));
    assert_eq!(read(&spec, &saved_on_windows).value, Some(cluster));
}

#[test]
fn a_pool_that_names_a_recipe_is_warned_of_its_image_part() {
    let spec = SPEC.replace("image = 'i'", "recipes = ['web']");
    let Checked { value, diagnostics } = read(&spec, WEB);
    assert_eq!(
        text(&value.unwrap().pools["p"].config, "/etc/web"),
        "safe:80\n"
    );
    assert!(
        diagnostics[0]
            .cause
            .contains("config of tools, but not its `[image]`")
    );
}

#[test]
fn mistakes_are_told_in_the_file_that_has_them() {
    let (spec, web) = ("prod/kbuild.toml", "prod/recipes/web.toml");
    for (old, new, file, line, words) in [
        ("'safe'", "'sane'", spec, 6, "not among the choices"),
        (
            "'safe'",
            "'safe'\nparameters.web.port = '80'",
            spec,
            7,
            "a whole number",
        ),
        (
            "'safe'",
            "'safe'\nparameters.web.prot = 1",
            spec,
            7,
            "did you mean \"port\"",
        ),
        (
            "parameters.web.mode = 'safe'",
            "",
            web,
            4,
            "pool p gives it no value",
        ),
        ("['web']", "['web', '../x']", spec, 2, "not a recipe"),
        ("[\"tools\"]", "[\"web\"]", web, 1, "needs itself"),
        ("\"integer\"", "\"int\"", web, 3, "a parameter's type"),
        ("= 80", "= true", web, 3, "a whole number"),
        ("/etc/web", "/usr/web", web, 6, "read-only root"),
        ("sysctls", "sysctl", web, 7, "did you mean `sysctls`"),
        ("[config]", "[config", web, 5, "not valid TOML"),
    ] {
        let checked = read(&SPEC.replace(old, new), &WEB.replace(old, new));
        let first = &checked.diagnostics[0];
        let told = format!("{}; {}", first.cause, first.remedy);
        assert!(
            checked.value.is_none() && told.contains(words),
            "{new}: {told}"
        );
        assert_eq!((first.file.as_str(), first.line), (file, line), "{told}");
    }
}
