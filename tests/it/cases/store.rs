//! A store's half-written entries are never used. <https://github.com/chainguard-dev/apko/issues/2268>

use std::fs;

use super::PLAIN;
use crate::support::Project;

/// A new file, since the store's are read-only and may be links.
fn cut_to_nothing(path: &std::path::Path) {
    fs::remove_file(path).unwrap();
    fs::write(path, "").unwrap();
}

#[test]
fn eight_builds_on_an_empty_store_match_a_clean_one_and_so_does_one_after_a_cut() {
    let spec = format!("{PLAIN}files.'/etc/motd'.text = 'hello'");
    let show = |project: &Project| project.kbuild(&["show", "config/web"]).ok().stdout;
    let (clean, project) = (show(&Project::new(&spec)), Project::new(&spec));
    let build = || project.kbuild(&["build", "--json", "config/"]).ok();
    let object = project
        .outside("store/objects")
        .join(kbuild_store::Digest::of(&clean).to_string());
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                build();
                assert!(fs::read(&object).unwrap() == clean);
            });
        }
    });
    cut_to_nothing(&object);
    assert_eq!(build().json()["artifacts"][0]["cached"], false);
    assert!(fs::read(&object).unwrap() == clean);
}

mod full {
    use super::*;
    use crate::images::EXAMPLE;
    use crate::support::run;
    use crate::support::shell;

    #[test]
    #[ignore = "needs tests/run"]
    fn an_images_object_that_is_cut_to_nothing_is_reported_and_made_again() {
        let project = EXAMPLE.warm_checkout();
        let find = r#"cd ../store; rm files/*.raw
            grep -l '"kind":"image"' steps/* | xargs grep -hoE '[0-9a-f]{64}","size":[0-9]{7}\}' | sed -n 1p"#;
        let found = shell(&project, find).ok().text();
        cut_to_nothing(&project.outside("store/objects").join(&found[..64]));
        let built = project
            .kbuild(&["images", "--json"])
            .ok()
            .says(&["is damaged"])
            .json();
        let disk = built["images"][0]["path"].as_str().unwrap();
        run(project.command("cmp").arg(disk).arg(EXAMPLE.disk())).ok();
    }
}
