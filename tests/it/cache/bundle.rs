//! `cache export` and `cache import`.

use std::fs;

use super::PLAIN_IMAGE;
use crate::servers::{Kind, Server};
use crate::support::{KBUILD, run, shell};

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn a_bundle_builds_the_same_ids_with_no_network() {
        let unused = Server::start(Kind::Folder);
        let builder = PLAIN_IMAGE.builder(&unused);
        builder.kbuild("cache export whole.tar").ok();
        builder.kbuild("cache export --inputs-only inputs.tar").ok();
        let listed = shell(&builder.project, "tar tf inputs.tar").ok().text();
        assert!(listed.contains("lock/") && !listed.contains("results/"));

        for (name, is_cached) in [("whole.tar", true), ("inputs.tar", false)] {
            let site = PLAIN_IMAGE.reader(&unused);
            fs::remove_file(site.project.path("kbuild.lock")).unwrap();
            let cut_off = |args: &[&str]| {
                let mut command = site.project.command("unshare");
                run((command.args(["--net", KBUILD]).args(args)).envs(&site.environment)).ok()
            };
            cut_off(&[
                "cache",
                "import",
                builder.project.path(name).to_str().unwrap(),
            ]);
            let built = cut_off(&["images", "--json", "--locked", "--ids-only"]).json();
            assert_eq!(built["images"][0]["id"], PLAIN_IMAGE.id);
            assert_eq!(built["images"][0]["cached"], is_cached);
        }

        let site = PLAIN_IMAGE.reader(&unused);
        let mut bytes = fs::read(builder.project.path("inputs.tar")).unwrap();
        let middle = bytes.len() / 2;
        site.project.write("cut.tar", &bytes[..middle]);
        bytes[middle] ^= 1;
        site.project.write("flipped.tar", bytes);
        // The inputs are whole in these two, and only the image is not.
        let whole = fs::read(builder.project.path("whole.tar")).unwrap();
        let entries = shell(&builder.project, "tar tf whole.tar").ok().text();
        for (name, folder) in [("result.tar", "results/"), ("disk.tar", "packs/")] {
            let is_of_image = |entry: &&str| entry.starts_with(folder) && !listed.contains(entry);
            let entry = entries.lines().find(is_of_image).unwrap().as_bytes();
            let mut headers = whole.chunks(512);
            let header = headers.position(|block| block.starts_with(entry)).unwrap();
            let mut bytes = whole.clone();
            bytes[(header + 1) * 512 + 100] ^= 0xff;
            site.project.write(name, bytes);
        }
        for (name, cause) in [
            ("result.tar", "copy it again"),
            ("disk.tar", "copy it again"),
            ("cut.tar", "cut short"),
            ("flipped.tar", "damaged"),
            ("kbuild.toml", "not a bundle"),
        ] {
            // What an earlier import left would not be read again.
            let _ = fs::remove_dir_all(site.project.outside("store"));
            (site.kbuild(&format!("cache import {name}")).exits(1)).says(&[name, cause]);
        }
    }
}
