//! Starts `kbuild-agent watch` where neither the end of a session nor a reboot gets rid of it.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::super::root::if_present;
use super::{process, systemd};

/// On kbuild's images, this unit sees to a reboot.
const BOOT_UNIT: &str = "/usr/lib/systemd/system/kbuild-agent-boot.service";
const UNIT: &str = "/etc/systemd/system/kbuild-watchdog.service";
const WANTS: &str = "/etc/systemd/system/multi-user.target.wants";
const LINK: &str = "/etc/systemd/system/multi-user.target.wants/kbuild-watchdog.service";
const DESCRIPTION: &str = "Description=Undo a kbuild generation unless it is confirmed";

pub fn start_as_process(root: &Path) -> Result<()> {
    let mut child = Command::new(std::env::current_exe()?)
        .args(["watch", "--root"])
        .arg(std::path::absolute(root)?)
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()?;
    std::thread::spawn(move || child.wait());
    Ok(())
}

pub fn start_as_unit() -> Result<()> {
    let agent = std::env::current_exe()?;
    let agent = agent.to_str().context("the agent's path is not UTF-8")?;
    if !Path::new(BOOT_UNIT).exists() {
        install(agent)?;
    }
    let unit = format!("--unit=kbuild-watchdog-{:08x}", fastrand::u32(..));
    let mut words = vec!["systemd-run", "--quiet", "--collect", &unit];
    for property in [DESCRIPTION, "Type=exec", "DefaultDependencies=no"] {
        words.extend(["--property", property]);
    }
    words.extend([agent, "watch"]);
    match process::run(&words, systemd::LIMIT) {
        Ok(_) => Ok(()),
        // An old systemd, or a policy that keeps it from running a program from there.
        Err(_) => start_as_process(Path::new("/")),
    }
}

fn install(agent: &str) -> Result<()> {
    let quoted = serde_json::to_string(agent)?.replace('%', "%%");
    let text = format!("[Unit]\n{DESCRIPTION}\n\n[Service]\nExecStart={quoted} watch\n");
    fs_err::create_dir_all(WANTS)?;
    kbuild_store::atomic::write(Path::new(UNIT), text.as_bytes(), 0o644)?;
    if !Path::new(LINK).is_symlink() {
        fs_err::os::unix::fs::symlink(UNIT, LINK)?;
    }
    Ok(fs_err::File::open(WANTS)?.sync_all()?)
}

pub fn uninstall() -> Result<()> {
    for path in [LINK, UNIT] {
        if if_present(std::fs::symlink_metadata(path))?.is_some() {
            fs_err::remove_file(path)?;
        }
    }
    Ok(())
}
