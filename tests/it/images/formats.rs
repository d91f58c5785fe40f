//! Each format's own tool judges the disk.

use super::{EXAMPLE, split_disk};
use crate::support::{Project, run, shell};

#[test]
#[ignore = "needs tests/run"]
fn every_layer_of_the_disk_passes_its_own_tool() {
    let project = Project::empty();
    let table = run(project
        .command("sfdisk")
        .arg("--verify")
        .arg(EXAMPLE.disk()))
    .ok();
    assert!(
        table.text().contains("No errors detected"),
        "{}",
        table.text()
    );
    let partitions = split_disk(&project, EXAMPLE.disk());
    shell(&project, "fsck.fat -n esp && fsck.erofs --extract root").ok();

    let uuid = |index: usize| partitions[index]["uuid"].as_str().unwrap().replace('-', "");
    let root_hash = (uuid(1) + &uuid(2)).to_lowercase();
    shell(
        &project,
        &format!("veritysetup verify root verity {root_hash}"),
    )
    .ok();
    let uki = shell(
        &project,
        "mcopy -i esp '::EFI/Linux/*.efi' uki.efi && ukify inspect uki.efi",
    );
    assert!(uki.ok().text().contains(&format!("roothash={root_hash} ")));

    shell(
        &project,
        "printf tampered | dd of=root bs=1 seek=9000000 conv=notrunc",
    )
    .ok();
    let tampered = shell(
        &project,
        &format!("veritysetup verify root verity {root_hash}"),
    );
    assert_ne!(tampered.code, Some(0));
}
