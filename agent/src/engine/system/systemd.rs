//! Asks and tells systemd, through its own programs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Activity, Patience, Unit, Units, process};
use crate::UnitAction;
use crate::config::UnitName;

const PROPERTIES: &str = "--property=LoadState,ActiveState,SubState,Result,Job,Type,\
    RemainAfterExit,NRestarts,ExecMainStatus,ConditionResult,ConditionTimestampMonotonic,\
    ActiveEnterTimestampMonotonic,InactiveEnterTimestampMonotonic,DefaultDependencies,After";
/// Longer than systemd's own default for stopping a unit.
pub const LIMIT: Duration = Duration::from_secs(200);
/// A unit that crashed more recently than this is not taken to have recovered.
const RECOVERY: Duration = Duration::from_secs(5);

fn systemctl<'a>(
    words: &[&'a str],
    units: impl IntoIterator<Item = &'a UnitName>,
) -> Result<String> {
    let mut all = [&["systemctl", "--no-ask-password"], words, &["--"]].concat();
    all.extend(units.into_iter().map(UnitName::as_str));
    process::run(&all, LIMIT)
}

pub fn units(names: &BTreeSet<UnitName>, uptime: Duration) -> Result<Units> {
    if names.is_empty() {
        return Ok(Units::new());
    }
    let shown = systemctl(&["show", PROPERTIES], names)?;
    let blocks: Vec<_> = shown.trim().split("\n\n").collect();
    ensure!(
        blocks.len() == names.len(),
        "systemctl show does not describe each unit once"
    );
    let units = blocks.into_iter().map(|block| parse(block, uptime));
    Ok(names.iter().cloned().zip(units).collect())
}

fn parse(block: &str, uptime: Duration) -> Unit {
    let properties: BTreeMap<_, _> = block.lines().filter_map(|l| l.split_once('=')).collect();
    let text = |name: &str| properties.get(name).copied().unwrap_or_default();
    let number = |name: &str| text(name).parse::<u64>().unwrap_or(0);
    let is_oneshot = text("Type") == "oneshot";
    let has_run = is_oneshot
        && text("RemainAfterExit") == "no"
        && number("InactiveEnterTimestampMonotonic") > 0;
    let is_excused = text("ConditionResult") == "no" && number("ConditionTimestampMonotonic") > 0;
    let failed = || match number("ExecMainStatus") {
        0 => Activity::Failed(text("Result").into()),
        status => Activity::Failed(format!("{} {status}", text("Result"))),
    };
    let activity = match (text("ActiveState"), text("LoadState")) {
        _ if text("SubState").contains("auto-restart") => failed(),
        _ if number("Job") > 0 => Activity::Changing,
        ("active", _) => Activity::Running,
        ("inactive" | "failed", "not-found") => Activity::Unusable("does not exist"),
        ("inactive" | "failed", "masked") => Activity::Unusable("is masked"),
        ("inactive" | "failed", "bad-setting" | "error") => {
            Activity::Failed("bad unit file".into())
        }
        ("failed", _) => failed(),
        ("inactive", _) if has_run || is_excused => Activity::Finished,
        ("inactive", _) => Activity::Stopped,
        _ => Activity::Changing,
    };
    let since = Duration::from_micros(number("ActiveEnterTimestampMonotonic"));
    let restarts = number("NRestarts").try_into().unwrap_or(u32::MAX);
    Unit {
        activity,
        is_oneshot,
        restarts,
        is_flapping: restarts > 0 && uptime.saturating_sub(since) < RECOVERY,
        is_early: text("DefaultDependencies") == "no",
        after: text("After").split(' ').map(String::from).collect(),
    }
}

pub fn reload_unit_files() -> Result<()> {
    systemctl(&["daemon-reload"], []).map(drop)
}

pub fn command(action: UnitAction, units: &[&UnitName], patience: Patience) -> Result<()> {
    let units = || units.iter().copied();
    // This fails for units that are not loaded, which have nothing to forget.
    let forget_failures = || drop(systemctl(&["reset-failed"], units()));
    let (verb, waits) = match action {
        UnitAction::Stop => ("stop", patience == Patience::Wait),
        UnitAction::Reload => ("reload-or-restart", patience == Patience::Wait),
        UnitAction::Start | UnitAction::Restart => ("restart", false),
    };
    step_out_of(units());
    if action != UnitAction::Stop {
        forget_failures();
    }
    let done = match waits {
        true => systemctl(&[verb], units()),
        false => systemctl(&[verb, "--no-block"], units()),
    };
    if action == UnitAction::Stop {
        forget_failures();
    }
    done.map(drop)
}

/// Stopping a unit may kill all in its control group, and sshd's may hold this very process.
/// If moving to a scope of its own fails and it is killed, the watchdog goes back.
fn step_out_of<'a>(mut units: impl Iterator<Item = &'a UnitName>) {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    if !units.any(|unit| groups.split(['/', '\n']).any(|name| name == unit.as_str())) {
        return;
    }
    let pid = std::process::id();
    let call = format!(
        "busctl call org.freedesktop.systemd1 /org/freedesktop/systemd1 \
         org.freedesktop.systemd1.Manager StartTransientUnit ssa(sv)a(sa(sv)) \
         kbuild-agent-{pid}.scope fail 1 PIDs au 1 {pid} 0"
    );
    if process::run(&call.split(' ').collect::<Vec<_>>(), LIMIT).is_ok() {
        // Joining the scope's job waits until the move is made.
        let scope = format!("kbuild-agent-{pid}.scope");
        let _ = process::run(&["systemctl", "start", &scope], LIMIT);
    }
}

pub fn last_lines(unit: &UnitName) -> String {
    let limit = Duration::from_secs(10);
    let _ = process::run(&["journalctl", "--sync"], limit);
    let unit = format!("--unit={unit}");
    let words = ["journalctl", "-qb", "--lines=12", "--output=cat", &unit];
    process::run(&words, limit).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_work_that_is_done_from_a_unit_that_is_down() {
        let ran = "ActiveState=inactive Type=oneshot InactiveEnterTimestampMonotonic=5";
        for (shown, problem) in [
            ("ActiveState=active Job=", None),
            ("ActiveState=active Job=7", Some("still starting")),
            ("ActiveState=active NRestarts=1", None),
            (
                "ActiveState=active NRestarts=1 ActiveEnterTimestampMonotonic=99000000",
                Some("keeps crashing"),
            ),
            (
                "ActiveState=activating SubState=auto-restart Result=exit-code ExecMainStatus=2",
                Some("failed (exit-code 2)"),
            ),
            (&format!("{ran} RemainAfterExit=no"), None),
            (&format!("{ran} RemainAfterExit=yes"), Some("is stopped")),
            ("ActiveState=inactive ConditionResult=no", Some("stopped")),
            (
                "ActiveState=inactive ConditionResult=no ConditionTimestampMonotonic=5",
                None,
            ),
            ("ActiveState=inactive LoadState=not-found", Some("exist")),
        ] {
            let found = parse(&shown.replace(' ', "\n"), Duration::from_secs(100)).problem();
            assert_eq!(found.is_some(), problem.is_some(), "{shown}");
            assert!(found.unwrap_or_default().contains(problem.unwrap_or("")));
        }
    }
}
