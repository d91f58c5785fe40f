//! The agent on loop devices, as the machine of a seat.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use kbuild_agent::cloud::{VOLUMES_FILE, VolumeSettings};
use kbuild_store::Digest;

use super::{AWS, GCE, config_of, mocks};
use crate::node_services::server::{Entered, Namespace, Process, shell};
use crate::support::{AGENT, Project, Ran, eventually, run};

/// A machine at the first seat's address, with a disk that reads as zeros. The calling thread is on
/// its network.
struct Machine {
    project: Project,
    settings: VolumeSettings,
    device: String,
    _inside: Entered,
    _network: Namespace,
}

impl Machine {
    fn new(spec: &str) -> Self {
        let (project, network) = (Project::empty(), Namespace::create());
        let text = config_of(spec, "control").remove(VOLUMES_FILE).unwrap();
        project.write(&VOLUMES_FILE[1..], &text);
        let settings: VolumeSettings = serde_json::from_str(&text).unwrap();
        let inside = network.enter();
        let (address, dir) = (settings.seats[0].address, project.dir.display());
        let device = shell(&format!(
            "ip link add eth0 type veth peer eth1; ip address add {address}/32 dev eth0
             truncate -s 48M {dir}/disk; losetup --find --show {dir}/disk"
        ));
        Self {
            device: device.ok().text().trim().into(),
            project,
            settings,
            _inside: inside,
            _network: network,
        }
    }

    fn on_gce() -> Self {
        let machine = Self::new(GCE);
        let name = &machine.settings.seats[0].volumes[0].name;
        let link = format!("dev/disk/by-id/scsi-0Google_PersistentDisk_{name}");
        machine.sh(&format!("mkdir -p dev/disk/by-id; ln -s $DISK {link}"));
        machine
    }

    fn data(&self) -> PathBuf {
        let point = &self.settings.seats[0].volumes[0].mount_point;
        self.project.path(&point[1..])
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let mut command = self.project.command("sh");
        command.env("DISK", &self.device).env("DATA", self.data());
        run(command.args(["-ec", script])).ok().text()
    }

    fn agent(&self, words: &str) -> Command {
        let path = self.project.path("bin").display().to_string();
        let mut agent = self.project.command(AGENT);
        agent.env("PATH", path + ":" + &std::env::var("PATH").unwrap());
        agent.args(["--root", ".", "cloud"]).args(words.split(' '));
        agent
    }

    fn mount(&self) -> Ran {
        run(&mut self.agent("volumes --wait 0"))
    }

    fn hash(&self) -> Digest {
        Digest::of(&fs::read(&self.device).unwrap())
    }

    #[track_caller]
    fn refuses(&self, agent: &mut Command, cause: &str) {
        let before = self.hash();
        run(agent).exits(1).says(&[cause]);
        assert_eq!(self.hash(), before, "{cause}");
        self.sh("! mountpoint -q $DATA");
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let (data, device) = (self.data(), &self.device);
        shell(&format!(
            "umount {} || true; losetup -d {device}",
            data.display()
        ));
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_volume_that_holds_data_is_mounted_and_never_formatted() {
    let machine = Machine::on_gce();
    machine.mount().ok().says(&["formatted", "mounted at"]);
    let identity = "blkid -p -s UUID -o value $DISK; cat $DATA/member";
    let before = machine.sh(&format!("echo ours >$DATA/member; {identity}"));
    assert_eq!(machine.mount().ok().stderr, "");

    // The next machine gets it as a crash left it, and larger.
    machine.sh(
        "sync -f $DATA; cp disk crashed; umount $DATA; cp crashed $DISK
                dumpe2fs -h $DISK 2>&1 | grep -q needs_recovery
                truncate -s 200M disk; losetup -c $DISK",
    );
    let said = machine.mount().ok().says(&["grown"]).stderr;
    assert!(!said.contains("format"), "{said}");
    assert_eq!(machine.sh(identity), before);
    machine.sh("dumpe2fs -h $DISK 2>&1 | grep -Eq '^Block count: +51200$'");
    assert_eq!(run(&mut machine.agent("grow")).ok().stderr, "");

    // With its superblock lost, it still holds data.
    machine.sh("umount $DATA; truncate -s 48M disk; losetup -c $DISK
                dd if=/dev/zero of=$DISK bs=64K count=1 conv=fsync");
    machine.refuses(
        &mut machine.agent("volumes"),
        "has no file system, but data at byte",
    );
}

#[test]
#[ignore = "needs tests/run"]
fn whatever_else_a_volume_holds_is_left_as_it_is() {
    let machine = Machine::on_gce();
    #[rustfmt::skip]
    let cases = [
        ("printf x | dd of=$DISK bs=1 seek=50331647", "data at byte 50327552"),
        ("head -c 48M /dev/urandom >$DISK", "data at byte 0"),
        ("echo , | sfdisk -q --no-reread --no-tell-kernel $DISK", "a dos partition table"),
        ("mkswap $DISK", "swap with no label"),
        ("mkfs.ext4 -qL kbuild-events $DISK", "ext4 labelled kbuild-events"),
        ("mkdir old; echo theirs >old/member; mkfs.ext4 -qd old $DISK", "ext4 with no label"),
    ];
    for (fill, cause) in cases {
        machine.sh(&format!("blkdiscard -fz $DISK; {fill}"));
        machine.refuses(&mut machine.agent("volumes"), cause);
    }
    let said = machine.mount().stderr;
    machine.sh(said.split_once("run: ").unwrap().1);
    machine.mount().ok();
    assert_eq!(machine.sh("cat $DATA/member"), "theirs\n");

    machine.sh("umount $DATA; mount -t tmpfs other $DATA");
    machine.mount().exits(1).says(&["other is mounted at"]);
    machine.sh("umount $DATA; rm dev/disk/by-id/*");
    machine.mount().exits(1).says(&["not attached"]);
    machine.sh("ip address flush dev eth0");
    machine.mount().exits(1).says(&["its pool's seats are"]);
}

#[test]
#[ignore = "needs tests/run"]
fn a_format_that_was_cut_short_starts_again() {
    let machine = Machine::on_gce();
    let unfinished = "dd if=/dev/zero of=$DISK bs=1K seek=1 count=1 conv=fsync";
    for (ending, is_redone) in [(unfinished, true), ("", false)] {
        let script = format!("#!/bin/sh\n/usr/sbin/mkfs.ext4 \"$@\"\n{ending}\nkill -KILL $$\n");
        (machine.project).write("bin/mkfs.ext4", script.replace("$DISK", &machine.device));
        machine.sh("chmod +x bin/*; blkdiscard -fz $DISK");
        machine.mount().exits(1).says(&["mkfs.ext4 failed"]);
        machine.sh("rm -r bin run");
        assert_eq!(machine.mount().ok().stderr.contains("cut short"), is_redone);

        // Once it has been in use, the same damage is not taken for an unfinished format.
        machine.sh(&format!(
            "echo ours >$DATA/member; umount $DATA; {unfinished}"
        ));
        machine.refuses(
            &mut machine.agent("volumes"),
            "has no file system, but data",
        );
    }
}

mod full {
    use kbuild_cache::bucket::credentials::element;

    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn on_aws_a_new_machine_waits_for_the_old_one_and_attaches_its_volume() {
        let (machine, aws) = (Machine::new(AWS), mocks::Aws::start());
        let zone = mocks::ZONE;
        let made = |query: &str, id| element(&aws.ec2(query), id).unwrap().to_owned();
        let start = format!(
            "RunInstances&ImageId=ami-1&MinCount=1&MaxCount=1&Placement.AvailabilityZone={zone}"
        );
        let [old, new] = [(); 2].map(|()| made(&start, "instanceId"));
        let create = |seat: usize| {
            let tags = machine.settings.seats[seat].volumes[0].tags.iter().zip(1..);
            let tags = String::from_iter(tags.map(|((key, value), n)| {
                let tag = format!("&TagSpecification.1.Tag.{n}");
                format!("{tag}.Key={key}{tag}.Value={value}")
            }));
            let query = format!(
                "CreateVolume&Size=1&Encrypted=true&AvailabilityZone={zone}\
                 &TagSpecification.1.ResourceType=volume{tags}"
            );
            made(&query, "volumeId")
        };
        let metadata = mocks::ec2_metadata(&new);
        let agent = |words: &str| {
            let mut agent = machine.agent(words);
            agent.env("AWS_ENDPOINT_URL", aws.url());
            agent.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.url());
            agent.env_remove("AWS_EC2_METADATA_DISABLED");
            agent
        };
        let another_seats = create(1);
        machine.refuses(&mut agent("volumes --wait 0"), "no volume in eu-west-1a");
        let (volume, twin) = (create(0), create(0));
        machine.refuses(&mut agent("volumes --wait 0"), "all have the tags");
        aws.ec2(&format!("DeleteVolume&VolumeId={twin}"));

        // Never written, an encrypted volume reads as noise.
        machine.sh("head -c 48M /dev/urandom >$DISK");
        let held = format!("Volume&VolumeId={volume}&InstanceId={old}&Device=/dev/xvdu");
        aws.ec2(&format!("Attach{held}"));
        let waiting = Process::start(&mut agent("volumes"));
        let says = |part: &str| eventually(part, || waiting.output().contains(part));
        says(&format!("{volume} is still held by {old}"));
        assert_eq!(aws.count("AttachVolume"), 0);
        aws.ec2(&format!("Detach{held}"));
        says("has no device yet");
        for (name, id, device) in [
            ("nvme1n1", &another_seats, "/dev/null"),
            ("nvme2n1", &volume, "$DISK"),
        ] {
            let serial = format!("{:20}\n", id.replace('-', ""));
            (machine.project).write(&format!("sys/block/{name}/device/serial"), serial);
            machine.sh(&format!("mkdir -p dev; ln -s {device} dev/{name}"));
        }
        says("mounted at");
        let described = format!("DescribeVolumes&VolumeId.1={volume}");
        assert_eq!(made(&described, "instanceId"), new);

        // After a reboot, on a machine from before NVMe.
        machine.sh("echo ours >$DATA/member; umount $DATA; rm -r sys dev/*; ln -s $DISK dev/xvdu");
        run(&mut agent("volumes --wait 0")).ok();
        assert_eq!(machine.sh("cat $DATA/member"), "ours\n");
        assert_eq!(aws.count("AttachVolume"), 1);
        machine.sh("umount $DATA; head -c 1M /dev/urandom >$DISK");
        machine.refuses(
            &mut agent("volumes --wait 0"),
            "has no file system, but data",
        );
    }
}
