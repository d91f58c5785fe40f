//! Publishing to AWS, against a mock.

mod mock;
mod moto;

use std::collections::BTreeMap;
use std::process::Command;

use kbuild_formats::Disk;
use kbuild_publish::{Provider, Upload, aws};

use crate::fixture::{Sample, session};
use crate::servers::SECRET;
use crate::suite::{self, Platform};
use mock::{BLOCK, Mock, environment};

const REGION: &str = "eu-west-1";

fn settings() -> aws::Settings {
    aws::Settings {
        region: REGION.into(),
        endpoint: None,
        kms_key: None,
        tags: [("Cost Centre".into(), "R&D <a=b+c>".into())].into(),
    }
}

fn open(url: &str, owner: &str) -> Box<dyn Provider> {
    aws::open(&settings(), session(owner, &environment(url))).unwrap()
}

/// Holes stay unwritten, and all else is there, zeros too.
fn assert_is(blocks: &BTreeMap<u64, Vec<u8>>, sample: &Sample) {
    assert_eq!(
        Vec::from_iter(blocks.keys().copied()),
        sample.blocks(BLOCK as u64)
    );
    assert!(blocks.len() < sample.bytes.len() / BLOCK / 2);
    for (index, expected) in (0..).zip(sample.bytes.chunks(BLOCK)) {
        assert!(
            blocks.get(&index).unwrap_or(&vec![0; BLOCK]) == expected,
            "block {index}"
        );
    }
}

impl Platform for Mock {
    fn client(&self, owner: &str) -> Box<dyn Provider> {
        open(&self.url(), owner)
    }

    fn writes(&self) -> usize {
        self.region().writes.len()
    }

    fn assert_holds(&self, id: &str, sample: &Sample) {
        let region = self.region();
        let image = &region.images[id];
        let keys = [
            "Architecture",
            "VirtualizationType",
            "BootMode",
            "EnaSupport",
            "ImdsSupport",
        ];
        assert_eq!(
            keys.map(|key| &image.parameters[key]),
            ["x86_64", "hvm", "uefi", "true", "v2.0"]
        );
        assert_eq!(image.tags["Cost Centre"], "R&D <a=b+c>");
        assert_is(&region.snapshot_of(id).blocks, sample);
    }

    fn start_machine(&self, id: &str) -> bool {
        self.region().instances.push((id.into(), "stopped"));
        true
    }

    fn refuse_writes_from(&self, number: Option<usize>) {
        let mut region = self.region();
        region.refuses_from = number.map(|number| region.writes.len() + number);
    }
}

fn publish(mock: &Mock, sample: &Sample) -> Result<String, String> {
    let result = mock.client("demo").publish(&sample.upload("demo"));
    result.map_err(|error| format!("{error:#}"))
}

#[test]
fn publishes_once() {
    suite::publishes_once(&Mock::start(REGION));
}

#[test]
fn knows_its_own_and_their_users() {
    let mock = Mock::start(REGION);
    suite::knows_its_own_and_their_users(&mock);
    assert_eq!(mock.region().snapshots.len(), 3);
}

#[test]
fn recovers_from_every_cut() {
    suite::recovers_from_every_cut(|| Mock::start(REGION));
}

#[test]
fn throttling_and_lost_replies_make_nothing_twice() {
    let (mock, sample) = (Mock::start(REGION), Sample::new(1));
    mock.region().is_rough = true;
    mock.assert_holds(&publish(&mock, &sample).unwrap(), &sample);
    let region = mock.region();
    assert_eq!((region.images.len(), region.snapshots.len()), (1, 1));
}

#[test]
fn a_snapshot_that_is_not_yet_known_everywhere_is_kept() {
    let (mock, sample) = (Mock::start(REGION), Sample::new(1));
    mock.region().mishaps = vec![
        ("StartSnapshot", (400, "ConcurrentLimitExceededException")),
        ("PutSnapshotBlock", (404, "ResourceNotFoundException")),
        (
            "PutSnapshotBlock",
            (400, "ValidationException:WRITE_REQUEST_TIMEOUT"),
        ),
        (
            "PutSnapshotBlock",
            (400, "ValidationException:CONFLICTING_BLOCK_UPDATE"),
        ),
        ("CreateTags", (400, "InvalidSnapshot.NotFound")),
        ("DescribeSnapshots", (400, "InvalidSnapshot.NotFound")),
        ("RegisterImage", (400, "IncorrectState")),
    ];
    mock.assert_holds(&publish(&mock, &sample).unwrap(), &sample);
    let region = mock.region();
    let started = region.writes.iter().filter(|it| *it == "StartSnapshot");
    assert_eq!((started.count(), region.mishaps.len()), (1, 0));
}

#[test]
fn what_a_service_manages_counts_as_use() {
    let mock = Mock::start(REGION);
    let (client, id) = (
        mock.client("demo"),
        publish(&mock, &Sample::new(1)).unwrap(),
    );
    mock.start_machine(&id);
    mock.region().template = vec![id.clone()];
    for is_old in [false, true] {
        mock.region().is_old = is_old;
        mock.region().hides_managed = !is_old;
        let users = client.users(&client.list().unwrap()).unwrap();
        assert_eq!(
            users[&id],
            ["instance i-1", "launch template nodes, version 1"]
        );
    }
}

#[test]
fn runs_that_publish_at_once_agree() {
    let (mock, sample) = (Mock::start(REGION), Sample::new(1));
    let ids = std::thread::scope(|scope| {
        [(); 3]
            .map(|()| scope.spawn(|| publish(&mock, &sample).unwrap()))
            .map(|it| it.join().unwrap())
    });
    assert!(ids.iter().all(|id| *id == ids[0]));
    mock.assert_holds(&ids[0], &sample);
}

#[test]
fn a_refusal_gives_its_cause_and_leaves_no_image() {
    let sample = Sample::new(1);
    for (action, refusal, expected) in [
        (
            "StartSnapshot",
            (402, "ServiceQuotaExceededException"),
            "raise that quota",
        ),
        (
            "RegisterImage",
            (400, "ResourceLimitExceeded"),
            "raise that quota",
        ),
        (
            "CompleteSnapshot",
            (403, "AccessDeniedException"),
            "docs/providers/aws.md",
        ),
        (
            "PutSnapshotBlock",
            (400, "ThrottlingException"),
            "is throttled",
        ),
    ] {
        let mock = Mock::start(REGION);
        mock.region().refusals.insert(action, refusal);
        let mut hasty = session("demo", &environment(&mock.url()));
        hasty.options.patience /= 5;
        let result = aws::open(&settings(), hasty)
            .unwrap()
            .publish(&sample.upload("demo"));
        let said = format!("{:#}", result.unwrap_err());
        assert!(
            [action, refusal.1, expected]
                .iter()
                .all(|it| said.contains(it)),
            "{said}"
        );
        assert!(mock.region().images.is_empty());
    }
}

#[test]
fn a_failed_image_is_removed_with_its_snapshot() {
    let mock = Mock::start(REGION);
    mock.region().fails_images = true;
    assert!(
        publish(&mock, &Sample::new(1))
            .unwrap_err()
            .contains("Bad luck")
    );
    let region = mock.region();
    assert_eq!((region.images.len(), region.snapshots.len()), (0, 0));
}

#[test]
fn missing_and_wrong_credentials_are_named_and_not_shown() {
    let (mock, hash) = (Mock::start(REGION), Sample::new(1).hash);
    let url = mock.url();
    for (secret, expected) in [
        ("", "AWS_SECRET_ACCESS_KEY"),
        ("wrong-secret", "check the credentials"),
    ] {
        let variables =
            environment(&url).map(|it| if it.1 == SECRET { (it.0, secret) } else { it });
        let found =
            aws::open(&settings(), session("demo", &variables)).and_then(|it| it.find(hash));
        let said = format!("{:#}", found.unwrap_err());
        assert!(
            said.contains(expected) && !said.contains("wrong-secret"),
            "{said}"
        );
    }
}

#[test]
fn another_accounts_look_alike_is_never_taken() {
    let (mock, sample) = (Mock::start(REGION), Sample::new(1));
    let first = publish(&mock, &sample).unwrap();
    mock.region().images.get_mut(&first).unwrap().is_foreign = true;
    assert_eq!(mock.client("demo").find(sample.hash).unwrap(), None);
    assert_ne!(publish(&mock, &sample).unwrap(), first);
}

#[test]
fn templates_and_sharing_count_as_use_and_an_ended_machine_does_not() {
    let mock = Mock::start(REGION);
    let ids = [1, 2, 3, 4].map(|seed| publish(&mock, &Sample::new(seed)).unwrap());
    {
        let mut region = mock.region();
        region.template = vec!["ami-a".into(), "ami-b".into(), ids[0].clone()];
        region.configurations = vec![ids[1].clone()];
        region.images.get_mut(&ids[2]).unwrap().is_shared = true;
        region.instances.push((ids[3].clone(), "terminated"));
    }
    let client = mock.client("demo");
    let users = client.users(&client.list().unwrap()).unwrap();
    let expected = [
        "launch template nodes, version 3",
        "launch configuration old",
        "the accounts that it is shared with",
    ];
    assert_eq!(Vec::from_iter(users.into_values().flatten()), expected);
}

#[test]
fn a_key_encrypts_the_snapshot_and_arm64_is_named() {
    let (mock, sample) = (Mock::start(REGION), Sample::new(1));
    let key = "arn:aws:kms:eu-west-1:1:key/a";
    let settings = aws::Settings {
        kms_key: Some(key.into()),
        ..settings()
    };
    let upload = Upload {
        arch: "arm64",
        ..sample.upload("demo")
    };
    let client = aws::open(&settings, session("demo", &environment(&mock.url()))).unwrap();
    let (id, region) = (client.publish(&upload).unwrap(), mock.region());
    assert_eq!(region.snapshot_of(&id).kms_key, key);
    assert_eq!(region.images[&id].parameters["Architecture"], "arm64");
}

#[test]
#[ignore = "needs tests/run"]
fn awss_own_tool_reads_the_secure_boot_variables() {
    let (mock, sample) = (Mock::start(REGION), Sample::new(1));
    let upload = Upload {
        certificate: Some(b"a certificate"),
        ..sample.upload("demo")
    };
    let id = mock.client("demo").publish(&upload).unwrap();
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(
        dir.path().join("in"),
        &mock.region().images[&id].parameters["UefiData"],
    )
    .unwrap();
    let mut command = Command::new("uefivars");
    command.args(["-i", "aws", "-o", "json", "-I", "in", "-O", "out"]);
    assert!(command.current_dir(&dir).output().unwrap().status.success());
    let read: serde_json::Value =
        serde_json::from_slice(&std::fs::read(dir.path().join("out")).unwrap()).unwrap();
    let variables = read["variables"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(variables.iter().map(|it| &it["name"])),
        ["PK", "KEK", "db"]
    );
    assert_eq!(variables[2]["guid"], "d719b2cb-3d3a-4596-a3bc-dad00e67656f");
    assert!(
        variables[2]["data"]
            .as_str()
            .unwrap()
            .ends_with(&hex::encode("a certificate"))
    );
}

#[test]
#[ignore = "needs tests/run"]
fn moto_gets_a_uefi_image_whose_snapshot_is_the_disk() {
    let (moto, sample) = (moto::start(), Sample::new(1));
    let gate = crate::servers::Gate::before(moto.address);
    let client = open(&gate.url(), "demo");
    let id = client.publish(&sample.upload("demo")).unwrap();
    assert_is(
        &moto::blocks(&moto, REGION, &sample.hash.to_string()),
        &sample,
    );
    let registered = gate.writes().into_iter().map(|it| it.parameters());
    let mut registered =
        registered.filter(|it| it.get("Action").is_some_and(|it| it == "RegisterImage"));
    assert_eq!(registered.next().unwrap()["BootMode"], "uefi");

    let writes = gate.writes().len();
    assert_eq!(
        open(&gate.url(), "demo")
            .publish(&sample.upload("demo"))
            .unwrap(),
        id
    );
    assert_eq!(gate.writes().len(), writes);

    moto::ec2(
        &moto,
        REGION,
        &format!("RunInstances&ImageId={id}&MinCount=1&MaxCount=1"),
    );
    let listed = client.list().unwrap();
    assert_eq!(Vec::from_iter(client.users(&listed).unwrap().keys()), [&id]);
    client.delete(&listed[0]).unwrap();
    assert_eq!(client.list().unwrap(), []);
}
