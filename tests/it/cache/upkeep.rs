//! `cache gc` and `cache verify`.

use std::fs;

use super::{PLAIN_IMAGE, disk_of};
use crate::servers::{Kind, Server};
use crate::support::shell;

#[test]
#[ignore = "needs tests/run"]
fn verify_removes_a_disk_and_an_object_that_have_rotted() {
    let builder = PLAIN_IMAGE.builder(&Server::start(Kind::Folder));
    let disk = disk_of(&builder.gets("", &PLAIN_IMAGE.id, true));
    let rot = format!(
        "chmod u+w {disk}; echo x | dd of={disk} conv=notrunc; touch -d @1 {disk}
         echo rotten > ../store/objects/{}",
        "0".repeat(64)
    );
    shell(&builder.project, &rot).ok();
    let verified = builder.kbuild("cache verify --json").exits(1).json();
    assert_eq!(verified["damaged"].as_array().unwrap().len(), 2);
    assert!(!fs::exists(disk).unwrap());
    builder.kbuild("cache verify").ok();
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn gc_leaves_the_present_image_the_one_before_and_the_lock() {
        let server = Server::start(Kind::Folder);
        let builder = PLAIN_IMAGE.builder(&server);
        let mut ids = Vec::new();
        for (old, new) in [("first", "first"), ("first", "second"), ("second", "third")] {
            builder.project.edit(old, new);
            builder.kbuild("cache push").ok();
            ids.push(builder.id());
        }
        let disk = disk_of(&builder.gets("", &ids[2], true));
        let gc = |flags: &str| builder.kbuild(&format!("cache gc --json {flags}")).ok();
        assert_eq!(gc("--remote").json()["removed"], 0);
        let foreseen = gc("--remote --max-age 0s --dry-run").json();
        assert_eq!(gc("--remote --max-age 0s").json(), foreseen);
        builder.kbuild("cache verify --remote").ok();
        gc("--max-size 1MiB").says(&["more than --max-size"]);
        assert!(fs::exists(&disk).unwrap());

        for (text, is_kept) in [("third", true), ("second", true), ("first", false)] {
            let reader = PLAIN_IMAGE.reader(&server);
            reader.project.edit("first", text);
            let pulled = reader.kbuild("cache pull --json").ok().json();
            assert_eq!(pulled["images"][0]["present"], is_kept, "{text}");
            assert_eq!(pulled["inputs"]["present"], pulled["inputs"]["locked"]);
        }
        builder.project.edit(&format!("url = {:?}", server.url), "");
        builder.kbuild("fetch --offline").ok();
        builder.project.edit("third", "second");
        builder.gets("--offline", &ids[1], true);
        let in_store = |id: &serde_json::Value| {
            let listing = format!("store/files/{}.listing", id.as_str().unwrap());
            builder.project.outside(&listing).exists()
        };
        assert!(in_store(&ids[1]) && !in_store(&ids[0]));
        (builder.kbuild("cache gc --forget shpo").exits(1)).says(&["shpo", "[shop]"]);
        assert_eq!(gc("--max-age 0s --forget shop").json()["kept_bytes"], 0);
    }
}
