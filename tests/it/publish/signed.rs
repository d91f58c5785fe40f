//! Publishing an image that has `secure_boot`.

mod full {
    use std::path::Path;

    use super::super::mock::{self, Mock};
    use super::super::{REGION, assert_is, at, example, on_aws};
    use crate::images::EXAMPLE;
    use crate::images::secure_boot::{KEY_VARIABLE, make_key, with_key};
    use crate::support::{KBUILD, run, shell};

    #[test]
    #[ignore = "needs tests/run"]
    fn the_signed_disk_is_uploaded_with_its_certificate_and_only_that_needs_the_key() {
        let (aws, project) = (Mock::start(REGION), with_key(example(&on_aws())));
        let without_key = || {
            at(
                &aws.url(),
                &project,
                &["images", "--publish", "--ids-only", "--json"],
            )
        };
        // A pipe gives the key once.
        let publish = |options: &str| {
            let script = format!(
                "cat db.key | {KEY_VARIABLE}=/dev/stdin {KBUILD} images --publish --json {options}"
            );
            let mut command = project.command("sh");
            run(command
                .envs(mock::environment(&aws.url()))
                .args(["-c", &script]))
            .ok()
            .json()
        };
        without_key().exits(1).says(&[KEY_VARIABLE]);
        assert!(aws.region().writes.is_empty());

        let first = publish("--sign");
        let (id, image) = (
            first["pools"]["cloud"].as_str().unwrap(),
            &first["images"][0],
        );
        assert_eq!(image["unsigned_id"], EXAMPLE.id());
        assert_is(
            &aws.region().snapshot_of(id).blocks,
            Path::new(image["path"].as_str().unwrap()),
        );
        project.write("variables", &aws.region().images[id].parameters["UefiData"]);
        let enrolled = "uefivars -i aws -o json -I variables -O variables.json
        grep -q $(openssl x509 -in db.crt -outform DER | od -An -v -tx1 | tr -d ' \\n') variables.json";
        shell(&project, enrolled).ok();

        let (writes, record) = (aws.region().writes.len(), project.read("kbuild.published"));
        assert_eq!(without_key().ok().json()["pools"]["cloud"], id);
        std::fs::remove_file(project.path("kbuild.published")).unwrap();
        assert_eq!(publish("--ids-only")["pools"]["cloud"], id);
        assert_eq!(aws.region().writes.len(), writes);
        assert_eq!(project.read("kbuild.published"), record);

        make_key(&project, "db");
        let offline = project.kbuild(&["images", "--ids-only", "--offline", "--json"]);
        assert_eq!(offline.ok().json()["unpublished"]["cloud"], "aws/eu-west-1");
    }
}
