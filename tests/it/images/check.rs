//! `kbuild images --check`

mod full {
    use super::super::first_image;
    use super::super::sandbox::plain;
    use crate::support::shell;

    #[test]
    #[ignore = "needs tests/run"]
    fn an_image_is_built_again_from_its_inputs_alone_and_the_store_keeps_no_trace() {
        let project = plain("");
        let built = first_image(project.kbuild(&["images", "--json", "--ids-only"]));
        let entries = || {
            shell(
                &project,
                "cd ../store && find objects steps tmp -type f | sort",
            )
            .ok()
            .text()
        };
        let before = entries();
        let args = [
            "images",
            "--check",
            "--ids-only",
            "--offline",
            "--json",
            "-v",
        ];
        let checked = project
            .kbuild(&args)
            .says(&["is the same when built from nothing"]);
        assert!(checked.stderr.matches("running unpack").count() > 100);
        assert_eq!(first_image(checked)["id"], built["id"]);
        assert_eq!(entries(), before);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn the_first_file_that_differs_is_named() {
        let project = plain(
            "commands = ['echo same >/opt/a; for it in b c; do head -c 16 /dev/urandom >/opt/$it; done']",
        );
        let checked = project.kbuild(&["images", "--check", "--json"]).exits(1);
        let checked = checked.says(&["image/node differs", ": /opt/b (content), and 1 more file"]);
        let files = &checked.json()["differences"][0]["files"];
        let paths = files.as_array().unwrap().iter().map(|file| &file["path"]);
        assert_eq!(Vec::from_iter(paths), ["/opt/b", "/opt/c"]);
    }
}
