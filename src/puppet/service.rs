//! The files, unit and checks that have a node apply its tarball.
//!
//! Each tarball has a unit instance of its own. To the agent that is a new unit, whose failure it
//! blames on the new generation however the last run ended. The unit counts as started at once, since
//! the agent allows only minutes for that; it is the first check that waits for the run.

use anyhow::Result;

use crate::cluster::{Check, Cluster, Content, Pool, Probe, Span};
use crate::node::{Bundle, UnitState};

pub const NEEDS_SYSTEMD: &str = "it has no systemd, which kbuild needs to run Puppet";

const DIRECTORY: &str = "/var/lib/kbuild-puppet";
/// In `/etc`, so that it goes when a new image takes away what Puppet wrote there.
const STAMP: &str = "/etc/kbuild/puppet-applied";
const UNIT: &str = "kbuild-puppet@";
/// The agent tries checks in the order of their names.
const ENDED: &str = "puppet-ended";
const SUCCEEDED: &str = "puppet-succeeded";
/// For unpacking, and for killing a run that is over its time.
const MARGIN_SECONDS: u32 = 120;

pub fn add_to(bundle: &mut Bundle, cluster: &Cluster, pool: &Pool) -> Result<()> {
    let Some(puppet) = &pool.puppet else {
        return Ok(());
    };
    let packed = puppet.pack(cluster, pool)?;
    let (id, key) = (&packed.id, format!("pools.{}.puppet", pool.name));
    let seconds = u32::try_from(puppet.timeout.duration().as_secs())?;

    (bundle.add(DIRECTORY, Content::Directory).mode(0o700)).origin(&key);
    let tarball = bundle.file(format!("{DIRECTORY}/puppet.tar.gz"), &packed.tarball);
    tarball.mode(0o600).origin(&key).drain = puppet.drain;
    for (name, hash) in &packed.parts {
        tarball.input(name, hash, "");
    }
    let script = format!("{DIRECTORY}/run");
    bundle.file(&script, include_str!("run"));
    let unit = format!(
        "[Unit]\n\
         Description=Apply the Puppet tarball %i\n\
         Wants=network-online.target\n\
         After=network-online.target\n\n\
         [Service]\n\
         RemainAfterExit=yes\n\
         # Programs that a manifest starts outlive the next tarball.\n\
         KillMode=process\n\
         SyslogIdentifier=kbuild-puppet\n\
         Environment=HOME=/root\n\
         ExecStart=/bin/sh {script} apply %i {STAMP} {seconds}\n\n\
         [Install]\n\
         WantedBy=multi-user.target\n"
    );
    (bundle.file(format!("/etc/systemd/system/{UNIT}.service"), unit)).input(
        "timeout",
        puppet.timeout,
        &format!("{key}.timeout"),
    );
    let instance = format!("{UNIT}{id}.service");
    let check = |arguments: &[&str], seconds| {
        let words = ["/bin/sh", script.as_str()].into_iter();
        let words = words.chain(arguments.iter().copied());
        Check {
            probe: Probe::Command(words.map(String::from).collect()),
            timeout: Span::seconds(seconds),
        }
    };
    let ended = check(&["await", &instance], seconds + MARGIN_SECONDS);
    bundle.checks.insert(ENDED.to_owned(), ended);
    (bundle.checks).insert(SUCCEEDED.to_owned(), check(&["result", id, STAMP], 10));
    bundle.units.insert(instance, UnitState::Enabled);
    Ok(())
}

/// Whether the agent calls one of the above so.
pub fn is_named(name: &str) -> bool {
    name.starts_with(UNIT) || name.strip_prefix("check ") == Some(SUCCEEDED)
}
