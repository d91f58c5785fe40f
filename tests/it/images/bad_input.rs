//! Whatever goes wrong is named, and the next run succeeds.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use super::{EXAMPLE, first_image};
use crate::support::{KBUILD, Project, run, shell};

fn builds_the_example(project: &Project) -> String {
    let ran = project.kbuild(&["images", "--json", "--locked", "--ids-only"]);
    let stderr = ran.stderr.clone();
    assert_eq!(first_image(ran)["id"], EXAMPLE.id());
    stderr
}

/// A checkout whose store has all but the last step.
fn nearly_built() -> Project {
    let project = EXAMPLE.warm_checkout();
    shell(
        &project,
        r#"grep -l '"kind":"image"' ../store/steps/* | xargs rm; rm ../store/files/*.raw"#,
    )
    .ok();
    project
}

#[test]
#[ignore = "needs tests/run"]
fn eight_builds_share_one_store() {
    let project = nearly_built();
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert!(!builds_the_example(&project).contains("damaged")));
        }
    });
}

#[test]
#[ignore = "needs tests/run"]
fn a_disk_written_while_it_is_verified_holds_no_rot_and_an_edit_that_keeps_its_time() {
    let project = EXAMPLE.warm_checkout();
    project.write("issue", "Built by Kbuild\n");
    project.edit(r#"text = "Built by kbuild\n""#, "source = 'issue'");
    let other = first_image(project.kbuild(&["images", "--json", "--ids-only"]));
    assert_ne!(other["id"], EXAMPLE.id());

    let edit_and_damage = r#"
        touch -r issue before; echo 'Built by kbuild' >issue; touch -r before issue
        cd ../store
        records=$(grep -l '"kind":"image"' steps/*)
        object=$(cat $records | grep -oE '[0-9a-f]{64}","size":[0-9]{7}\}' | cut -c-64 | sort | uniq -d | sed -n 1p)
        cp "objects/$object" flipped && printf 'rot' | dd of=flipped bs=1 seek=70000 conv=notrunc
        mv flipped "objects/$object"
        rm $records files/*.raw
    "#;
    shell(&project, edit_and_damage).ok();
    let image = first_image(project.kbuild(&["images", "--json"]).says(&["is damaged"]));
    assert_eq!(image["id"], EXAMPLE.id());
    let disk = image["path"].as_str().unwrap();
    run((project.command("qemu-img").args(["compare", disk])).arg(EXAMPLE.disk())).ok();
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn a_full_disk_is_named_and_leaves_the_store_usable() {
        let project = EXAMPLE.checkout();
        let lock = project.read("kbuild.lock");
        let script = format!(
            "mkdir ../store && unshare --mount bash -euc '
            mount -t tmpfs -o size=260M small ../store
            if {KBUILD} images; then exit 9; fi
            mount -o remount,size=3G ../store
            {KBUILD} images --json'"
        );
        let ran = shell(&project, &script).says(&["is full", "KBUILD_STORE"]);
        assert_eq!(first_image(ran)["id"], EXAMPLE.id());
        assert_eq!(project.read("kbuild.lock"), lock);
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn ctrl_c_is_named_and_leaves_the_store_usable() {
        let project = nearly_built();
        shell(
            &project,
            r#"grep -l '"kind":"unpack"' ../store/steps/* | sed -n 1,40p | xargs rm"#,
        )
        .ok();
        let mut command = project.command(KBUILD);
        let mut child = command
            .arg("images")
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut stderr = BufReader::new(child.stderr.take().unwrap());
        let mut said = String::new();
        while !said.contains("Unpacking") {
            assert_ne!(stderr.read_line(&mut said).unwrap(), 0, "{said}");
        }
        let pid = rustix::process::Pid::from_child(&child);
        rustix::process::kill_process(pid, rustix::process::Signal::INT).unwrap();
        stderr.read_to_string(&mut said).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(1), "{said}");
        assert!(said.contains("interrupted"), "{said}");

        assert!(!builds_the_example(&project).contains("damaged"));
        assert_eq!(
            fs::read_dir(project.outside("store/tmp")).unwrap().count(),
            0
        );
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn damaged_store_entries_are_reported_and_replaced() {
        let project = EXAMPLE.warm_checkout();
        let damage = r#"
        rm ../store/files/*.raw
        record=$(grep -l '"kind":"image"' ../store/steps/*)
        object() { grep -oE '[0-9a-f]{64}","size":[0-9]{7}\}' "$record" | cut -c-64 | sed -n "$1p"; }
        cd ../store/objects
        record=../${record#*store/}
        cp "$(object 1)" flipped && printf 'rot' | dd of=flipped bs=1 seek=70000 conv=notrunc
        mv flipped "$(object 1)"
    "#;
        shell(&project, damage).ok();
        let repaired = project.kbuild(&["images", "--json"]).says(&["is damaged"]);
        let image = first_image(repaired);
        run(project
            .command("cmp")
            .arg(image["path"].as_str().unwrap())
            .arg(EXAMPLE.disk()))
        .ok();
    }
}
