//! `images --publish`, `--record` and `--prune`, and `render tfvars`.

#[path = "../../../publish/tests/providers/aws/mock/mod.rs"]
mod mock;
#[path = "../../../publish/tests/providers/aws/moto.rs"]
pub mod moto;
mod signed;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde_json::{Value, json};

use crate::images::EXAMPLE;
use crate::support::{KBUILD, Project, Ran, run, shell};
use mock::{BLOCK, Mock};

const REGION: &str = "eu-west-1";

/// The example, warm, with more tables. Its image stays the same, so it has no platform's recipe.
fn example(more: &str) -> Project {
    let project = EXAMPLE.warm_checkout();
    project.write("kbuild.toml", project.read("kbuild.toml") + more);
    project
}

fn pool(name: &str, keys: &str) -> String {
    format!("\n[pools.{name}]\nrole = \"plain\"\n{keys}\n")
}

fn on_aws() -> String {
    pool(
        "cloud",
        &format!("image = \"node\"\naws.region = \"{REGION}\""),
    )
}

fn at(url: &str, project: &Project, args: &[&str]) -> Ran {
    run(project
        .command(KBUILD)
        .envs(mock::environment(url))
        .args(args))
}

/// Every block of the disk is as written, or a hole, and few blocks of zeros were sent.
fn assert_is(blocks: &BTreeMap<u64, Vec<u8>>, disk: &Path) {
    let (disk, zeros) = (File::open(disk).unwrap(), vec![0; BLOCK]);
    let mut block = zeros.clone();
    for index in 0..disk.metadata().unwrap().len() / BLOCK as u64 {
        disk.read_exact_at(&mut block, index * BLOCK as u64)
            .unwrap();
        assert!(
            *blocks.get(&index).unwrap_or(&zeros) == block,
            "block {index}"
        );
    }
    let empty = blocks.values().filter(|block| **block == zeros).count();
    assert!(empty <= 4, "{empty} of {} blocks are empty", blocks.len());
}

#[test]
#[ignore = "needs tests/run"]
fn an_image_is_uploaded_once_and_its_id_is_known_offline() {
    let stock = pool(
        "stock",
        &format!("aws = {{ region = \"{REGION}\", image = \"ami-stock\" }}"),
    );
    let (aws, project) = (Mock::start(REGION), example(&(on_aws() + &stock)));
    let publish = || {
        at(&aws.url(), &project, &["images", "--publish", "--json"])
            .ok()
            .json()
    };

    let before = project
        .kbuild(&["images", "--ids-only", "--json"])
        .ok()
        .json();
    assert_eq!(before["unpublished"], json!({ "cloud": "aws/eu-west-1" }));
    (project.kbuild(&["render", "tfvars"]).exits(1))
        .says(&["pool cloud has no image ID", "--publish"]);

    let first = publish();
    let id = first["pools"]["cloud"].as_str().unwrap();
    assert_is(&aws.region().snapshot_of(id).blocks, EXAMPLE.disk());
    assert_eq!(
        first["images"][0]["published"],
        json!({ "aws/eu-west-1": id })
    );
    assert_eq!(first["pools"]["stock"], "ami-stock");
    assert_eq!(first["pools"]["workers"], EXAMPLE.id());

    let (writes, record) = (aws.region().writes.len(), project.read("kbuild.published"));
    std::fs::remove_file(project.path("kbuild.published")).unwrap();
    assert_eq!(publish(), first);
    assert_eq!(aws.region().writes.len(), writes);
    assert_eq!(project.read("kbuild.published"), record);

    let fresh = EXAMPLE.checkout();
    fresh.write("kbuild.toml", project.read("kbuild.toml"));
    fresh.write("kbuild.published", record);
    let offline = fresh
        .kbuild(&["images", "--ids-only", "--offline", "--json"])
        .ok()
        .json();
    assert_eq!(offline["pools"], first["pools"]);
    let variables = fresh
        .kbuild(&["render", "tfvars", "--offline", "--json"])
        .ok()
        .json();
    assert_eq!(variables["image_ids"], first["pools"]);
    let text = fresh.kbuild(&["render", "tfvars", "--offline"]).ok().text();
    assert!(text.contains(&format!("= \"{id}\"\n")), "{text}");

    // Other inputs are another image, which the record knows nothing of.
    fresh.edit("[images.node]", "[images.node]\nkernel_args = [\"quiet\"]");
    fresh
        .kbuild(&["images", "--ids-only", "--offline"])
        .exits(1);

    // An image that was deleted behind kbuild's back is not given out again.
    aws.region().images.clear();
    aws.region().refuses_from = Some(0);
    let gone = at(&aws.url(), &project, &["images", "--publish"]).exits(1);
    gone.says(&[
        &format!("{id} is no longer image/node"),
        "another account's",
    ]);
    project.kbuild(&["render", "tfvars"]).exits(1);
}

#[test]
#[ignore = "needs tests/run"]
fn a_target_that_fails_stops_no_other_and_hetzner_is_recorded_by_hand() {
    let web = "[providers.http]\nurl = \"https://images.example.com\"\nupload = \"web\"\n";
    let project = example(
        &[
            &on_aws(),
            &pool("rescue", "image = \"node\"\nhetzner = {}"),
            web,
        ]
        .concat(),
    );
    project.edit("[images.node]", "[images.node]\npublish = [\"http\"]");
    let aws = Mock::start(REGION);
    let mut command = project.command(KBUILD);
    command
        .envs(mock::environment(&aws.url()))
        .env_remove("AWS_ACCESS_KEY_ID")
        .env_remove("AWS_SECRET_ACCESS_KEY");
    let ran = run(command.args(["images", "--publish", "--ids-only", "--json"])).exits(1);
    let ran = ran.says(&[
        "to aws/eu-west-1",
        "no AWS credentials",
        "--record hetzner=SNAPSHOT-ID",
    ]);
    let file = format!("demo/{}.qcow2", EXAMPLE.id());
    let url = format!("https://images.example.com/{file}");
    assert_eq!(ran.json()["images"][0]["published"], json!({ "http": url }));
    shell(
        &project,
        &format!("qemu-img compare web/{file} {}", EXAMPLE.disk().display()),
    )
    .ok();

    let recorded = project.kbuild(&["images", "--ids-only", "--record", "hetzner=4711", "--json"]);
    assert_eq!(recorded.ok().json()["pools"]["rescue"], "4711");
    assert!(!run(&mut command).exits(1).stderr.contains("to hetzner"));

    // As if the same inputs had given another disk before.
    let earlier = project
        .read("kbuild.published")
        .replace(EXAMPLE.id(), &"1".repeat(64));
    project.write("kbuild.published", earlier);
    let stale = project.kbuild(&["images", "--ids-only", "--record", "hetzner=4711"]);
    stale.exits(1).says(&["as it was at 1111"]);
    run(&mut command).exits(1).says(&["does not reproduce"]);
}

#[test]
#[ignore = "needs tests/run"]
fn pruning_spares_what_is_in_use_and_what_is_anothers() {
    let (aws, project) = (Mock::start(REGION), example(&on_aws()));
    let kbuild = |args: &[&str]| at(&aws.url(), &project, args);
    let publish = || {
        kbuild(&["images", "--publish", "--ids-only", "--json"])
            .ok()
            .json()["pools"]["cloud"]
            .clone()
    };
    // The same disk under other hashes, as earlier versions and as another owner's.
    let current = publish();
    let record = project.read("kbuild.published");
    let (head, entry) = record.split_at(record.find("[[images]]").unwrap());
    let mut entries = String::new();
    let [unused, used, pinned, previous, theirs] = [1, 2, 3, 4, 5].map(|number| {
        let (hash, id) = (number.to_string().repeat(64), format!("ami-{number}"));
        aws.region().add_twin(
            current.as_str().unwrap(),
            &id,
            if number == 5 { "other" } else { "demo" },
            &hash,
        );
        let entry = entry
            .replace(EXAMPLE.id(), &hash)
            .replace(current.as_str().unwrap(), &id);
        let entry = entry.replace("root_hash = \"", &format!("root_hash = \"{number}\" #"));
        entries += &entry
            .replace("inputs = \"", &format!("inputs = \"{hash}\" #"))
            .repeat((number < 5).into());
        id
    });
    project.write("kbuild.published", [head, &entries, entry].concat());
    aws.region().instances.push((used.clone(), "running"));
    let store = kbuild::cache::pins::in_store(&project.outside("store")).unwrap();
    kbuild_cache::shared::Pins::update(&*store, "demo", kbuild::cache::pins::NODES, |it| {
        it.advance("w-1", "3")
    })
    .unwrap();

    kbuild(&["images", "--prune"])
        .exits(2)
        .says(&["--dry-run", "--yes"]);
    let told = kbuild(&["images", "--prune", "--dry-run"]).ok().text();
    assert!(
        told.contains("would be deleted") && told.contains("used by instance i-1"),
        "{told}"
    );
    assert_eq!(aws.region().images.len(), 6);

    let pruned = kbuild(&["images", "--prune", "--yes", "--json"])
        .ok()
        .json();
    let deleted = pruned["images"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["deleted"] == true);
    assert_eq!(Vec::from_iter(deleted.map(|it| &it["id"])), [&unused]);
    let left = Value::from_iter(aws.region().images.keys().cloned());
    assert_eq!(left, json!([current, used, pinned, previous, theirs]));
    assert_eq!(aws.region().snapshots.len(), 5);
    assert!(!project.read("kbuild.published").contains(&unused));
}

#[test]
fn a_call_that_cannot_work_is_refused_before_any_build() {
    let spec = "cluster.name = \"demo\"\nimages = { node = {}, other = {} }\n";
    let hetzner = |image: &str| pool(image, &format!("image = \"{image}\"\nhetzner = {{}}"));
    let placed = Project::new(&[spec, &hetzner("node"), &hetzner("other")].concat());
    for (project, args, expected) in [
        (&Project::new(spec), "--publish", "the spec names none"),
        (&placed, "--publish --offline", "--offline forbids"),
        (&placed, "--prune --offline --yes", "--offline forbids"),
        (&placed, "--prune node", "cannot be used with"),
        (&placed, "--dry-run", "--prune"),
        (&placed, "--record hetzner", "hetzner=12345"),
        (&placed, "--record hetzer=1", "hetzner"),
        (&placed, "--record hetzner=1", "several images"),
        (&placed, "node --record hetzner=", "a name or ID"),
    ] {
        let args = Vec::from_iter(["images"].into_iter().chain(args.split(' ')));
        project.kbuild(&args).exits(2).says(&[expected]);
        assert!(!project.path("kbuild.lock").exists());
    }
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn moto_gets_the_disk_in_each_region_and_a_second_run_sends_nothing() {
        let regions = [REGION, "us-east-2"];
        let project = example(&format!(
            "{}[providers.aws]\nregions = {regions:?}\n",
            on_aws()
        ));
        let moto = moto::start();
        let gate = crate::servers::Gate::before(moto.address);
        let publish = || {
            at(&gate.url(), &project, &["images", "--publish", "--json"])
                .ok()
                .json()
        };
        let (first, writes) = (publish(), gate.writes().len());
        for region in regions {
            let id = first["images"][0]["published"][format!("aws/{region}")]
                .as_str()
                .unwrap();
            assert!(
                moto::ec2(&moto, region, &format!("DescribeImages&ImageId.1={id}"))
                    .contains("kbuild-demo-")
            );
            assert_is(&moto::blocks(&moto, region, EXAMPLE.id()), EXAMPLE.disk());
        }
        assert_eq!(publish(), first);
        assert_eq!(gate.writes().len(), writes);
    }
}
