//! What follows a verb's own work: starting machines, and saying where they stand and what is left.

use anyhow::Result;
use serde_json::json;
use time::OffsetDateTime;

use crate::cli::machines::{power, print};
use crate::cli::plan::secrets;
use crate::cli::project::Project;
use crate::cli::{Context, Exit, output, reapply};
use crate::metal::record::{self, Order, Record};
use crate::metal::redfish::Device;
use crate::metal::verbs::Listed;
use crate::plan::{Goal, Selection};

pub struct Outcome<'a> {
    context: &'a Context,
    /// As it was before the verb.
    project: &'a Project,
    action: &'static str,
    machines: Vec<Listed<'a>>,
    /// Each command, and what it is for.
    next: Vec<(String, String)>,
    has_failed: bool,
}

impl<'a> Outcome<'a> {
    pub fn new(
        context: &'a Context,
        project: &'a Project,
        action: &'static str,
        machines: &[Listed<'a>],
    ) -> Self {
        Self {
            context,
            project,
            action,
            machines: machines.to_vec(),
            next: Vec::new(),
            has_failed: false,
        }
    }

    pub fn then(&mut self, command: impl Into<String>, purpose: impl Into<String>) {
        self.next.push((command.into(), purpose.into()));
    }

    /// The other machines are still seen to.
    fn note_failure(&mut self, result: Result<()>) -> bool {
        let failure = result.inspect_err(|error| output::error(&format!("{error:#}")));
        self.has_failed |= failure.is_err();
        failure.is_ok()
    }

    fn reaches_bmc(&self, machine: Listed) -> bool {
        machine.host.metal.bmc.is_some() && self.project.places.reaches_cloud
    }

    fn record(&self) -> Result<Record> {
        Record::read(&self.project.places.record_dir)
    }

    /// Has it boot from the network, if it has an order. Without `restarts`, that is left to the user.
    pub fn start_installer(&mut self, machine: Listed, restarts: bool) -> Result<()> {
        let name = machine.name();
        if self.record()?.of(name).order.is_none() {
            return Ok(());
        }
        let is_started = restarts && self.reaches_bmc(machine) && {
            output::note(&format!("{name}: restarting from the network"));
            let started = power::with_bmc(self.context, self.project, machine, |system| {
                system.boot_next_from(Device::Network)?;
                system.restart(true).map(drop)
            });
            self.note_failure(started)
        };
        let purpose = match is_started {
            true => format!(
                "unless it runs. If {name} has booted by then, `kbuild machines boot {name} network` and restart it"
            ),
            false => format!("and then boot {name} from the network yourself"),
        };
        self.then("kbuild serve", purpose);
        Ok(())
    }

    /// Gives a machine that is to count its config, or else does what can be done to start it.
    pub fn bring_in(&mut self, machine: Listed<'a>, answers: bool, is_pinned: bool) -> Result<()> {
        let (name, entry) = (machine.name(), self.record()?.of(machine.name()));
        if self.machines.iter().all(|it| it.name() != name) {
            self.machines.push(machine);
        }
        let apply = format!("kbuild reapply --host {name}");
        if answers && entry.order.is_none() {
            if !self.note_failure(reapply::one_host(self.context, name)) {
                self.then(apply, "once the cause is mended");
            }
            return Ok(());
        }
        let is_new = machine.check_installable().is_ok() && entry.stage.is_none() && !is_pinned;
        let is_installed = !is_new && entry.order.is_none();
        let mut is_woken = false;
        if self.reaches_bmc(machine) {
            let woken = power::with_bmc(self.context, self.project, machine, |system| {
                if system.power()? == "off" {
                    if !is_installed {
                        system.boot_next_from(Device::Network)?;
                    }
                    is_woken = system.turn_on()?;
                    output::note(&format!("{name}: turning it on"));
                }
                Ok(())
            });
            self.note_failure(woken);
        }
        if is_installed && self.project.places.is_trial() {
            self.then("kbuild try up", format!("to start {name}"));
        }
        match (is_installed, is_woken) {
            (true, _) if self.action == "restore" => self.then(
                format!("kbuild machines restore {name}"),
                "again, once it is up",
            ),
            (true, _) => self.then(apply, "once it is up"),
            (false, true) => self.then(
                "kbuild serve",
                format!("unless it runs: it installs {name}"),
            ),
            (false, false) => self.then(
                "kbuild serve",
                format!("and then boot {name} from the network yourself"),
            ),
        }
        Ok(())
    }

    /// Whether a host that counted before, and does now, is to hold something else.
    fn concerns_others(&self, now: &Project) -> Result<bool> {
        let (secrets, all) = (secrets(now)?, Selection::default());
        let at = OffsetDateTime::now_utc();
        let before = Goal::all(&self.project.cluster, &secrets, &all, at)?;
        let before = before.iter().map(|it| (it.name, it.ids()));
        let before = std::collections::BTreeMap::from_iter(before);
        let differs = |goal: &Goal| before.get(goal.name).is_some_and(|it| *it != goal.ids());
        Ok(Goal::all(&now.cluster, &secrets, &all, at)?
            .iter()
            .any(differs))
    }

    pub fn conclude(mut self) -> Result<()> {
        let (now, record) = (Project::load(self.context)?, self.record()?);
        // After an interruption, the record has changed in an earlier run.
        let is_known_to_all =
            self.machines.iter().any(Listed::is_server) || !now.cluster.dns.is_empty();
        if self.action != "install"
            && (is_known_to_all || self.concerns_others(&now).unwrap_or(true))
        {
            self.then(
                "kbuild reapply",
                "to bring the rest of the cluster up to date",
            );
        }
        self.next.dedup();
        let (mut rows, mut lines) = (Vec::new(), Vec::new());
        for machine in &self.machines {
            let (name, order) = (machine.name(), record.of(machine.name()).order);
            let idle = record.idle(name, machine.host.metal.spare);
            let state = idle.map_or("counted", |it| it.name());
            rows.push(
                json!({ "name": name, "pool": machine.pool.name, "state": state, "order": order }),
            );
            let order = order.map_or("", |order| match order {
                Order::Install => ", and is to be installed",
                Order::Overwrite => ", and is to be installed over whatever its disk holds",
                Order::Wipe => ", and is to be wiped",
            });
            lines.push(format!("{name} is {state}{order}."));
        }
        let mut commands = Vec::from_iter(self.next.iter().map(|(command, _)| command));
        commands.dedup();
        let report = json!({ "action": self.action, "machines": rows, "next": commands });
        let printed = print(self.context, report, &lines.join("\n"));
        if !now.places.is_trial() {
            output::note(&format!(
                "Commit {}, so that every checkout knows.",
                record::NAME
            ));
        }
        for (command, purpose) in &self.next {
            output::note(&format!("Next: {command}  # {purpose}"));
        }
        match self.has_failed {
            true => Err(Exit::Failed.into()),
            false => printed,
        }
    }
}
