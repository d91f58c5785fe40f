//! Every disk format holds the raw disk's bytes.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use kbuild_formats::{About, Disk, Format, Vhd};

use crate::sample::{ABOUT, GIB, MIB, Sample, shell};

/// Runs `judge` beside the files `raw` and `out`, for disks of several shapes.
fn for_each_sample(format: Format, judge: impl Fn(&Path, &Sample)) {
    for sample in [
        Sample::new(MIB, []),
        Sample::new(18 * MIB + 512, std::iter::once(0..18 * MIB + 512)),
        Sample::scattered(GIB),
        Sample::scattered(9 * GIB + 1536),
    ] {
        let dir = tempfile::tempdir().unwrap();
        sample.write_plainly(dir.path());
        sample.write(format, dir.path());
        let data: usize = sample.runs.iter().map(|(_, run)| run.len()).sum();
        let space = dir.path().join("out").metadata().unwrap().blocks() * 512;
        assert!(space < data as u64 + 7 * MIB, "{space} bytes for {data}");
        judge(dir.path(), &sample);
    }
}

/// Gives what `qemu-img info` says.
fn assert_same(dir: &Path, file: &str, driver: &str, size: u64) -> serde_json::Value {
    shell(
        dir,
        &format!("qemu-img compare -f raw -F {driver} raw {file}"),
    );
    let info = shell(
        dir,
        &format!("qemu-img info --output json -f {driver} {file}"),
    );
    let info: serde_json::Value = serde_json::from_str(&info).unwrap();
    assert_eq!(info["virtual-size"], size);
    info
}

#[test]
#[ignore = "needs tests/run"]
fn raw_is_the_disk() {
    for_each_sample(Format::Raw, |dir, sample| {
        assert_same(dir, "out", "raw", sample.size);
    });
}

#[test]
#[ignore = "needs tests/run"]
fn qcow2_passes_qemu_and_can_be_written_to() {
    for_each_sample(Format::Qcow2, |dir, sample| {
        assert_same(dir, "out", "qcow2", sample.size);
        shell(
            dir,
            "qemu-img check -f qcow2 out
            qemu-io -f qcow2 -t unsafe -c 'write 60k 900k' out
            qemu-io -f raw -t unsafe -c 'write 60k 900k' raw
            qemu-img check -f qcow2 out",
        );
        assert_same(dir, "out", "qcow2", sample.size);
    });
}

#[test]
#[ignore = "needs tests/run"]
fn a_vhd_has_whole_mebibytes_and_a_footer() {
    for_each_sample(Format::Vhd, |dir, sample| {
        let size = sample.size.next_multiple_of(MIB);
        assert_eq!(dir.join("out").metadata().unwrap().len(), size + 512);
        // QEMU checks the footer, but would read all of a fixed VHD's holes.
        let info = shell(dir, "qemu-img info -f vpc out");
        assert!(info.contains(&format!("({size} bytes)")), "{info}");
        if size <= GIB {
            assert_same(dir, "out", "vpc", size);
        }
        shell(dir, "truncate --size -512 out");
        assert_same(dir, "out", "raw", size);
    });
}

#[test]
fn a_vhd_reads_alike_in_any_parts() {
    let sample = Sample::new(MIB, std::iter::once(MIB - 600..MIB));
    let vhd = Vhd::new(&sample, ABOUT.id).unwrap();
    let read = |at, length| {
        let mut bytes = vec![1; length];
        vhd.read_at(at, &mut bytes).unwrap();
        bytes
    };
    let whole = read(MIB - 600, 1400);
    assert_eq!(whole[..600], sample.runs[0].1);
    assert_eq!(&whole[600..608], b"conectix");
    let parts = (0..200).flat_map(|nth| read(MIB - 600 + 7 * nth, 7));
    assert_eq!(Vec::from_iter(parts), whole);
    assert_eq!(vhd.blocks(512), [2046, 2047, 2048]);
}

#[test]
#[ignore = "needs tests/run"]
fn a_vmdk_passes_qemu_as_stream_optimized() {
    for_each_sample(Format::Vmdk, |dir, sample| {
        shell(dir, "qemu-img check -f vmdk out");
        let info = assert_same(dir, "out", "vmdk", sample.size);
        let kind = &info["format-specific"]["data"]["create-type"];
        assert_eq!(kind, "streamOptimized");
    });
}

/// vSphere reads an upload by its markers, while QEMU goes by the tables.
#[test]
fn a_vmdks_markers_lead_through_all_its_data() {
    let (dir, sample) = (tempfile::tempdir().unwrap(), Sample::scattered(GIB));
    sample.write(Format::Vmdk, dir.path());
    let file = std::fs::read(dir.path().join("out")).unwrap();
    let long = |at: usize| u64::from_le_bytes(file[at..at + 8].try_into().unwrap());
    let short = |at: usize| u32::from_le_bytes(file[at..at + 4].try_into().unwrap()) as usize;
    let (mut at, mut grains, mut markers) = (long(64) as usize * 512, Vec::new(), Vec::new());
    while at < file.len() {
        let length = short(at + 8);
        if length == 0 {
            markers.push(short(at + 12));
            at += 512 * (1 + long(at) as usize);
            continue;
        }
        let (mut found, mut wanted) = (Vec::new(), vec![0; 64 << 10]);
        let mut decoder = flate2::read::ZlibDecoder::new(&file[at + 12..][..length]);
        std::io::copy(&mut decoder, &mut found).unwrap();
        sample.read_at(long(at) * 512, &mut wanted).unwrap();
        assert!(found == wanted);
        grains.push(long(at) / 128);
        at += (12 + length).next_multiple_of(512);
    }
    assert_eq!(grains, sample.blocks(64 << 10));
    assert_eq!(markers, [1, 1, 1, 1, 1, 2, 3, 0]);
}

#[test]
#[ignore = "needs tests/run"]
fn an_ova_unpacks_to_its_manifest_and_the_disk() {
    let name = format!("kbuild-{}", "ab".repeat(16));
    for_each_sample(Format::Ova, |dir, sample| {
        let members = shell(dir, "tar -xvf out");
        assert_eq!(members, format!("{name}.ovf\n{name}.mf\n{name}.vmdk\n"));
        let checked = shell(dir, "sha256sum --strict --check *.mf");
        assert_eq!(checked, format!("{name}.ovf: OK\n{name}.vmdk: OK\n"));
        shell(
            dir,
            r#"grep "ovf:size=\"$(stat -c %s *.vmdk)\"" *.ovf && qemu-img check *.vmdk"#,
        );
        assert_same(dir, "*.vmdk", "vmdk", sample.size);
    });
}

/// machine-controller hands user data over on a disc, and destroys a clone that has no drive.
#[test]
fn an_ovas_machine_has_a_cd_drive() {
    let dir = tempfile::tempdir().unwrap();
    Sample::new(MIB, []).write(Format::Ova, dir.path());
    let bytes = std::fs::read(dir.path().join("out")).unwrap();
    assert!(String::from_utf8_lossy(&bytes).contains("<rasd:ResourceType>15<"));
}

#[test]
#[ignore = "needs tests/run"]
fn compute_engines_archive_unpacks_to_whole_gibibytes() {
    for_each_sample(Format::Gce, |dir, sample| {
        assert_eq!(shell(dir, "gzip --test out && tar -xzvf out"), "disk.raw\n");
        assert_same(dir, "disk.raw", "raw", sample.size.next_multiple_of(GIB));
    });
}

#[test]
fn what_a_format_cannot_hold_is_refused_before_anything_is_written() {
    for (format, size, arch, cause) in [
        (Format::Vhd, 2041 * GIB, "amd64", "at most 2040 GiB"),
        (Format::Ova, MIB, "arm64", "use the format vmdk"),
        (Format::Qcow2, MIB + 1, "amd64", "whole sectors"),
        (Format::Oci, MIB, "amd64", "made of files"),
    ] {
        let (file, about) = (tempfile::tempfile().unwrap(), About { arch, ..ABOUT });
        let error =
            kbuild_formats::write(format, &Sample::new(size, []), about, &file).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(file.metadata().unwrap().len(), 0);
    }
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn the_common_ovf_tool_reads_an_ova() {
        let dir = tempfile::tempdir().unwrap();
        Sample::scattered(GIB).write(Format::Ova, dir.path());
        // It takes every sum in the manifest of an OVF 1 for a SHA-1.
        let info = shell(dir.path(), "tar -xf out && rm *.mf && cot info *.ovf");
        for part in [
            "vmx-15",
            "VirtualSCSI",
            "VmxNet3",
            "nic0",
            "1 GiB",
            "SCSI 0:0",
        ] {
            assert!(info.contains(part), "{part}\n{info}");
        }
        assert!(
            !info.contains("WARNING") && !info.contains("ERROR"),
            "{info}"
        );
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn a_qcow2_can_need_several_blocks_of_refcounts() {
        // With the tables, this many clusters fill the first block just before it is counted itself.
        let places = (0..32_761).map(|nth| nth << 16..(nth << 16) + 8);
        let (dir, sample) = (tempfile::tempdir().unwrap(), Sample::new(2 * GIB, places));
        sample.write_plainly(dir.path());
        sample.write(Format::Qcow2, dir.path());
        shell(dir.path(), "qemu-img check -f qcow2 out");
        assert_same(dir.path(), "out", "qcow2", sample.size);
    }
}
