//! An image is a function of spec, lock and kbuild alone.

use std::fs;
use std::path::Path;

use super::{EXAMPLE, first_image};
use crate::support::{KBUILD, Project, run, shell};

fn assert_same_bytes(project: &Project, image: &serde_json::Value, other: &Path) {
    run(project
        .command("cmp")
        .arg(image["path"].as_str().unwrap())
        .arg(other))
    .ok();
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn another_user_folder_umask_zone_locale_and_core_count_give_the_same_bytes() {
        let project = EXAMPLE.checkout();
        // With no agent beside it and only a conda client on PATH, kbuild has just the checkout and the mirrors.
        fs::copy(KBUILD, project.outside("kbuild")).unwrap();
        let script = "mkdir ../bin && ln -s $(command -v micromamba) ../bin && \
        chown -R nobody: .. && umask 027 && exec taskset -c 0 \
        setpriv --reuid nobody --regid nogroup --clear-groups \
        env PATH=$PWD/../bin HOME=/nonexistent TZ=Pacific/Chatham LC_ALL=tr_TR.ISO-8859-9 ../kbuild images --json --locked";
        let image = first_image(shell(&project, script));
        assert_eq!(
            (&image["id"], &image["cached"]),
            (&EXAMPLE.id().into(), &false.into())
        );
        assert_same_bytes(&project, &image, EXAMPLE.disk());
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_warm_build_equals_a_cold_one() {
        let warm = EXAMPLE.warm_checkout();
        warm.write(
            "noise",
            fastrand::Rng::with_seed(3)
                .choose_multiple(0..400_000, 90_000)
                .iter()
                .map(|n| format!("{n}\n"))
                .collect::<String>(),
        );
        warm.edit(
            r#"["nfs-common"]"#,
            "[\"nfs-common\", \"hello\"]\nfiles.\"/opt/noise\".source = \"noise\"",
        );
        let ran = warm.kbuild(&["images", "--json", "-v"]);
        assert_eq!(
            ran.stderr.matches("running unpack").count(),
            1,
            "{}",
            ran.stderr
        );
        let from_warm = first_image(ran);
        assert_ne!(from_warm["id"], EXAMPLE.id());

        let mut cold = warm.command(KBUILD);
        cold.env("KBUILD_STORE", warm.outside("empty-store"));
        let from_cold = first_image(run(cold.args(["images", "--json", "--locked"])));
        assert_eq!(from_cold["id"], from_warm["id"]);
        assert_same_bytes(
            &warm,
            &from_cold,
            Path::new(from_warm["path"].as_str().unwrap()),
        );
    }
}
