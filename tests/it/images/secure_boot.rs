//! `kbuild images --sign`

use std::fs;

use rcgen::{CertificateParams, KeyPair};

use super::{EXAMPLE, first_image};
use crate::support::{KBUILD, Project, run, shell};

pub const KEY_VARIABLE: &str = "KBUILD_SECURE_BOOT_KEY_FILE";
const SETTING: &str = "[images.node]\nsecure_boot.certificate = 'db.crt'";

/// Writes `NAME.key` and `NAME.crt`.
pub fn make_key(project: &Project, name: &str) {
    let pair = KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap();
    let certificate = CertificateParams::default().self_signed(&pair).unwrap();
    project.write(&format!("{name}.key"), pair.serialize_pem());
    project.write(&format!("{name}.crt"), certificate.pem());
}

/// Gives the image `node` a new certificate, whose key is `db.key`.
pub fn with_key(project: Project) -> Project {
    make_key(&project, "db");
    project.edit("[images.node]", SETTING);
    project
}

#[test]
fn a_certificate_is_read_however_it_was_saved_or_refused_with_the_cause() {
    let project = with_key(Project::new("cluster.name = 'demo'\n[images.node]"));
    let (certificate, key) = (project.read("db.crt"), project.read("db.key"));
    let pem = x509_parser::pem::parse_x509_pem(certificate.as_bytes());
    let windows = format!("\u{feff}{}", certificate.replace('\n', "\r\n"));
    let with_text = format!("subject=CN = db\n{certificate}\n");
    for saved in [pem.unwrap().1.contents, windows.into(), with_text.into()] {
        project.write("db.crt", saved);
        project.kbuild(&["validate"]).ok();
    }
    let elliptic = CertificateParams::default().self_signed(&KeyPair::generate().unwrap());
    for (saved, cause) in [
        (String::new(), "not a certificate"),
        (certificate[..300].to_owned(), "not a certificate"),
        (certificate.repeat(2), "several certificates"),
        (format!("{certificate}{key}"), "holds a private key"),
        (elliptic.unwrap().pem(), "only RSA keys"),
    ] {
        project.write("db.crt", saved);
        let refused = project.kbuild(&["validate"]).exits(2);
        refused.says(&["kbuild.toml:3", cause]);
    }
    project.edit(".certificate = 'db.crt'", " = true");
    (project.kbuild(&["validate"]).exits(2)).says(&["secure_boot.certificate = "]);
}

#[test]
fn a_key_that_cannot_sign_is_refused_before_any_build() {
    let project = Project::new("cluster.name = 'demo'\n[images.node]");
    (project.kbuild(&["images", "--sign"]).exits(2)).says(&["nothing to sign", "[images.node]"]);
    let project = with_key(project);
    make_key(&project, "other");
    let key = project.read("db.key");
    project.write("locked.key", key.replace("PRIVATE", "ENCRYPTED PRIVATE"));
    for (value, cause) in [
        ("", "set KBUILD_SECURE_BOOT_KEY_FILE"),
        ("absent.key", "absent.key"),
        ("db.crt", "not an RSA private key"),
        ("other.key", "not the key of the certificate"),
        ("locked.key", "has a passphrase"),
        (&key, "holds a key"),
    ] {
        let mut command = project.command(KBUILD);
        let refused = run(command.env(KEY_VARIABLE, value).args(["images", "--sign"]));
        let refused = refused.exits(1).says(&[cause]);
        assert!(!refused.stderr.contains(key.lines().nth(3).unwrap()));
        assert!(!project.path("kbuild.lock").exists());
    }
}

#[test]
#[ignore = "needs tests/run"]
fn signing_changes_only_the_boot_programs_and_sbverify_accepts_them() {
    let project = with_key(EXAMPLE.warm_checkout());
    make_key(&project, "other");
    let unsigned = first_image(project.kbuild(&["images", "--json", "--ids-only"]));
    assert_eq!(unsigned["id"], EXAMPLE.id());
    assert!(unsigned.get("unsigned_id").is_none());

    let through_a_pipe = format!("{KEY_VARIABLE}=<(cat db.key) {KBUILD} images --sign --json");
    let result = shell(&project, &through_a_pipe).ok().json();
    let signed = &result["images"][0];
    assert_ne!(signed["id"], EXAMPLE.id());
    assert_eq!(signed["unsigned_id"], EXAMPLE.id());
    assert_eq!(result["pools"]["workers"], signed["id"]);

    let (disk, plain) = (signed["path"].as_str().unwrap(), EXAMPLE.disk().display());
    let script = format!(
        r#"read -r start size < <(sfdisk --json {disk} | jq -r '.partitiontable.partitions[0] | "\(.start) \(.size)"')
        cmp -n $((start * 512)) {disk} {plain}
        cmp -i $(((start + size) * 512)) -n 64M {disk} {plain}
        mcopy -s -i {disk}@@$((start * 512)) ::EFI .
        for program in EFI/*/*; do
          sbverify --cert db.crt $program
          if sbverify --cert other.crt $program >&2; then exit 1; fi
        done"#
    );
    let verdicts = shell(&project, &script).ok().text();
    assert_eq!(verdicts.matches("verification OK").count(), 3);

    // Another store, and the key in another form, give the same disk.
    let other = EXAMPLE.warm_checkout();
    for name in ["kbuild.toml", "db.crt", "db.key"] {
        fs::copy(project.path(name), other.path(name)).unwrap();
    }
    let key = "<(openssl rsa -in db.key -traditional -outform DER)";
    let again = format!("{KEY_VARIABLE}={key} {KBUILD} images --sign --json --ids-only");
    let again = first_image(shell(&other, &again));
    assert_eq!(
        (&again["id"], &again["cached"]),
        (&signed["id"], &false.into())
    );

    let ids = ["diff", EXAMPLE.id(), signed["id"].as_str().unwrap()];
    let difference = project.kbuild(&ids).ok().text();
    assert!(
        difference.lines().count() == 1 && difference.contains("secure_boot"),
        "{difference}"
    );
}

mod full {
    use std::io::Read;
    use std::os::unix::fs::FileExt;
    use std::process::Stdio;

    use super::super::sandbox::plain;
    use super::*;
    use crate::support::assert_holds;

    const STARTED: &str = "Multi-User System";
    const FIRMWARE_REFUSED: &str = "Access Denied";
    const KERNEL_STOPPED: &str = "Kernel panic";

    /// Boots `disk.raw` with only `db.crt` trusted. Gives the console up to how that ends.
    fn boot(project: &Project) -> String {
        let qemu = "600 qemu-system-x86_64 -machine q35,smm=on -accel tcg -cpu Nehalem -smp 2 -m 1024 \
            -nodefaults -display none -no-reboot -serial stdio -device virtio-rng-pci \
            -global driver=cfi.pflash01,property=secure,value=on \
            -drive if=pflash,format=raw,readonly=on,file=/usr/share/OVMF/OVMF_CODE_4M.secboot.fd \
            -drive if=pflash,format=raw,snapshot=on,file=variables.fd \
            -drive if=none,id=disk,format=raw,cache=unsafe,file=disk.raw \
            -device virtio-blk-pci,drive=disk,bootindex=0";
        let mut command = project.command("timeout");
        let command = command.args(qemu.split(' ')).stdout(Stdio::piped());
        let mut machine = command.spawn().unwrap();
        let (mut serial, mut buffer) = (machine.stdout.take().unwrap(), [0; 4096]);
        let mut console = String::new();
        let ends = [STARTED, FIRMWARE_REFUSED, KERNEL_STOPPED];
        while !ends.iter().any(|end| console.contains(end))
            && let length @ 1.. = serial.read(&mut buffer).unwrap()
        {
            console += &String::from_utf8_lossy(&buffer[..length]);
        }
        // `timeout` passes this signal on, which it cannot do with the one that `Child::kill` sends.
        run(project.command("kill").arg(machine.id().to_string()));
        machine.wait().unwrap();
        console
    }

    #[test]
    #[ignore = "needs tests/run"]
    fn the_signed_image_boots_with_secure_boot_on_and_a_tampered_one_does_not() {
        let project = with_key(plain("kernel_args = ['cloud-init=disabled']"));
        let enrol = "owner=11111111-2222-3333-4444-555555555555
            virt-fw-vars --input /usr/share/OVMF/OVMF_VARS_4M.fd --output variables.fd --secure-boot \
              --set-pk $owner db.crt --add-kek $owner db.crt --add-db $owner db.crt";
        shell(&project, enrol).ok();
        let copy_of = |options: &str| {
            let script = format!(
                "disk=$({KEY_VARIABLE}=db.key {KBUILD} images --json {options} | jq -r '.images[0].path')
                 cp --sparse=always --no-preserve=mode $disk disk.raw"
            );
            shell(&project, &script).ok();
            let mut options = fs::File::options();
            options
                .read(true)
                .write(true)
                .open(project.path("disk.raw"))
                .unwrap()
        };
        let number = |script: &str| {
            shell(&project, script)
                .ok()
                .text()
                .trim()
                .parse::<u64>()
                .unwrap()
        };
        let change = |disk: &fs::File, at: u64| {
            let mut byte = [0];
            disk.read_exact_at(&mut byte, at).unwrap();
            let other = if byte == *b"0" { b"1" } else { b"0" };
            disk.write_all_at(other, at).unwrap();
        };

        copy_of("--sign");
        assert_holds(&boot(&project), &["Secure boot enabled", STARTED]);

        // EROFS does not use its first byte, so only dm-verity can object.
        let disk = copy_of("--sign");
        let root =
            number("sfdisk --json disk.raw | jq '.partitiontable.partitions[1].start * 512'");
        change(&disk, root);
        assert_holds(
            &boot(&project),
            &["data block 0 is corrupted", KERNEL_STOPPED],
        );

        // A root that was made anew needs another hash on the kernel's command line.
        let disk = copy_of("--sign");
        let hash = number(
            "{ head -c 128M disk.raw || :; } | tr '\\0' '\\n' | LC_ALL=C grep -abo 'roothash=[0-9a-f]\\{64\\}' | cut -d: -f1",
        );
        change(&disk, hash + "roothash=".len() as u64);
        let console = boot(&project);
        assert_holds(&console, &["Error loading", FIRMWARE_REFUSED]);
        assert!(!console.contains("Linux version"));

        copy_of("");
        assert_holds(
            &boot(&project),
            &["failed to load Boot0001", FIRMWARE_REFUSED],
        );
    }
}
