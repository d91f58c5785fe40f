//! One poll after another: read the pointer, take what it gives this node, and report.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kbuild_store::Digest;

use super::memory::{Memory, MemoryFile, keeps_trying};
use super::source::Source;
use super::switch::{self, Switch};
use super::take::{NotTaken, failed, fetch, take};
use super::{FailedRelease, HEARTBEAT, Image, NodeStatus, Pointer};
use crate::kubernetes::{self, EtcdView, Log};
use crate::report::now;
use crate::slots::Slots;
use crate::{Node, Status, machine};

const LONGEST_BACK_OFF: Duration = Duration::from_secs(300);
/// Of each list in a status, so that it stays small however much is wrong.
const MAX_LISTED: usize = 20;

pub struct Puller<'a> {
    node: &'a Node,
    name: String,
    log: Log<'a>,
    source: Source,
    /// The release and attempt that the pointer last gave this node.
    given: Option<(Digest, u64)>,
    reported: Option<Reported>,
    /// Kept until the node changes, since looking mounts the ESP and reads the kernel.
    slots: Option<Slots>,
    is_rebooting: bool,
}

struct Reported {
    /// Without what changes by itself.
    status: NodeStatus,
    given: Option<(Digest, u64)>,
    at: Instant,
}

impl<'a> Puller<'a> {
    pub fn new(node: &'a Node, name: Option<&str>, log: Log<'a>) -> Result<Self> {
        Ok(Self {
            source: Source::open(node.path())?,
            name: machine::name(name)?,
            given: None,
            reported: None,
            slots: None,
            is_rebooting: false,
            node,
            log,
        })
    }

    /// Returns only when another process has taken this one's place.
    pub fn run(&mut self) {
        let (mut troubles, mut last_problem) = (0, None);
        while !has_left_its_unit() {
            let (problem, is_new) = match self.poll() {
                Ok(status) => (status.problem, status.agent.current.is_none()),
                Err(error) => (Some(format!("{error:#}")), false),
            };
            if problem != last_problem {
                (self.log)(problem.as_deref().unwrap_or("following the pointer again"));
            }
            troubles = if problem.is_some() { troubles + 1 } else { 0 };
            last_problem = problem;
            let interval = Duration::from_secs(self.source.settings.interval.max(1));
            std::thread::sleep(pause(interval, troubles, is_new, fastrand::f64()));
        }
    }

    /// What went wrong with the store or the pointer is in the status.
    pub fn poll(&mut self) -> Result<NodeStatus> {
        let file = MemoryFile::lock(self.node.path())?;
        let (mut memory, mut node) = (Memory::default(), Status::default());
        let followed = self.follow(&file, &mut memory, &mut node);
        let followed = followed.and(self.look_at_slots(&memory));
        let mut status = self.status(&memory, &node);
        status.problem = followed.err().map(|error| format!("{error:#}"));
        if let Err(error) = self.report(&status) {
            status.problem.get_or_insert(format!("{error:#}"));
        }
        // Someone may have put its files right meanwhile.
        if status.problem.is_some() {
            self.reopen();
        }
        Ok(status)
    }

    /// Why the node does not hold what the pointer gives it, if it has given up on that.
    pub fn failure<'s>(&self, status: &'s NodeStatus) -> Option<&'s FailedRelease> {
        (status.failed.as_ref()).filter(|one| Some((one.release, one.attempt)) == self.given)
    }

    fn follow(&mut self, file: &MemoryFile, memory: &mut Memory, node: &mut Status) -> Result<()> {
        *node = self.node.status()?;
        *memory = file.load()?;
        let pointer = self.accept_pointer(file, memory)?;
        let (wanted, attempt) = (pointer.release_for(&self.name), pointer.attempt);
        self.given = wanted.map(|wanted| (wanted, attempt));
        if !self.is_rebooting {
            self.resume_switch(file, memory)?;
        }
        let is_due = |id: &Digest| {
            let is_begun = memory.switch.is_some();
            !self.is_rebooting && (is_begun || memory.is_due(*id, &pointer, node, now()))
        };
        let Some(wanted) = wanted.filter(is_due) else {
            return Ok(());
        };

        let mut is_server = false;
        let mut apply = || {
            let goods = fetch(self.node, &self.source, &wanted)?;
            is_server = goods.are_for_a_server();
            // A node that cannot say what it does would leave a rollout blind, so it waits.
            let mut status = self.status(memory, node);
            goods.spare_quorum(self.node, status.etcd.as_ref())?;
            status.is_applying = true;
            self.report(&status)?;
            let image = goods.image.as_ref().filter(|_| node.has_slots);
            if let Some(image) = image {
                self.switch_to(image, (wanted, attempt), file, memory, node)?;
            }
            if self.is_rebooting {
                return Ok(());
            }
            let follows_images = image.is_some();
            let is_asked = memory.begin(goods.layer_ids(), attempt, node);
            file.save(memory)?;
            let retry = is_asked || keeps_trying(&pointer, wanted, node);
            let generation = take(self.node, &self.source, goods, retry, &status)?;
            if let Some(switch) = &memory.switch {
                switch.await_health(self.node).map_err(failed)?;
                switch.confirm(self.node)?;
            }
            (self.log)(&format!("release {} is in force", wanted.short()));
            memory.hold(wanted, attempt, generation);
            (memory.switch, memory.follows_images) = (None, follows_images);
            Ok(())
        };
        let outcome = apply();
        self.slots = None;
        match outcome {
            Ok(()) => {}
            Err(NotTaken::ForNow(error)) => return Err(error),
            Err(NotTaken::Failed(mut why)) => {
                // The units that fail with the join say nothing of the cause.
                if let Some(cause) = kubernetes::take_join_problem(self.node.path()) {
                    why = format!("this node cannot join: {cause}\n{why}");
                }
                if memory.switch.is_some() {
                    // It reports the failure once it is back.
                    return self.leave_image(Some(why));
                }
                self.fail(memory, (wanted, attempt), why);
                if is_server {
                    memory.stay_eager();
                }
            }
        }
        file.save(memory)?;
        self.reopen();
        *node = self.node.status()?;
        Ok(())
    }

    fn fail(&self, memory: &mut Memory, (release, attempt): (Digest, u64), why: String) {
        (self.log)(&format!("release {} failed: {why}", release.short()));
        let failed = FailedRelease {
            release,
            attempt,
            why,
        };
        memory.fail(failed, now());
    }

    /// Reboots into `image`, unless the node runs it or is to stay as it is.
    fn switch_to(
        &mut self,
        image: &Image,
        given: (Digest, u64),
        file: &MemoryFile,
        memory: &mut Memory,
        node: &Status,
    ) -> Result<(), NotTaken> {
        let to = &image.manifest.id;
        if let Some(switch) = &memory.switch {
            // It has reached the store, has nothing to lose, and may have to wait for its cluster.
            if memory.is_new(node) {
                switch.confirm(self.node)?;
                memory.switch = None;
            }
            return Ok(());
        }
        if !memory.may_switch(given, to, node) {
            return Ok(());
        }
        let slots = switch::look(self.node)?;
        if slots.running.is(to) && !slots.is_on_trial {
            return Ok(());
        }
        // Nothing here knows of this trial, so nothing would confirm it.
        if slots.is_on_trial {
            return Ok(self.leave_image(None)?);
        }
        let written = switch::write(self.node, &self.source, image, &slots, self.log)?;
        memory.follows_images = true;
        memory.switch = Some(Switch {
            release: given.0,
            attempt: given.1,
            to: to.clone(),
            boot_id: slots.boot_id,
            known: switch::problems(node),
        });
        file.save(memory)?;
        if let Err(error) = written.start(self.node) {
            memory.switch = None;
            return Err(switch::not_installed(to, &error));
        }
        (self.log)(&format!("rebooting into image {to}"));
        self.is_rebooting = true;
        Ok(())
    }

    /// Forgets a switch, unless its image is on trial and its release is still the one to take.
    fn resume_switch(&mut self, file: &MemoryFile, memory: &mut Memory) -> Result<()> {
        let Some(switch) = memory.switch.clone() else {
            return Ok(());
        };
        let slots = switch::look(self.node)?;
        let is_given = (self.given).is_some_and(|(release, _)| release == switch.release);
        if slots.is_on_trial && is_given {
            return Ok(());
        }
        if slots.boot_id != switch.boot_id && !slots.running.is(&switch.to) {
            let given = (switch.release, switch.attempt);
            self.fail(memory, given, switch.failure(&slots));
        }
        memory.switch = None;
        file.save(memory)?;
        match slots.is_on_trial {
            true => self.leave_image(None),
            false => Ok(()),
        }
    }

    fn leave_image(&mut self, why: Option<String>) -> Result<()> {
        let cause = why.as_deref().unwrap_or("this one is no longer wanted");
        (self.log)(&format!("going back to the old image: {cause}"));
        switch::abandon(self.node, why)?;
        self.is_rebooting = true;
        Ok(())
    }

    fn accept_pointer(&mut self, file: &MemoryFile, memory: &mut Memory) -> Result<Pointer> {
        let bytes = self.source.pointer()?.with_context(|| {
            let key = self.source.layout.pointer();
            format!("the store has no {key} yet; `kbuild reapply` writes it")
        })?;
        let pointer = self.source.verify(&bytes)?;
        // What another root key vouched for says nothing about this one's pointers.
        let root_key = self.source.settings.root_key;
        if let Some(seen) = (memory.pointer.as_ref()).filter(|seen| seen.voucher.is_by(root_key)) {
            pointer.check_follows(seen)?;
        }
        if memory.pointer.as_ref() != Some(&pointer) {
            memory.pointer = Some(pointer.clone());
            file.save(memory)?;
        }
        Ok(pointer)
    }

    fn look_at_slots(&mut self, memory: &Memory) -> Result<()> {
        // An agent that is ended as the node shuts down would leave the ESP mounted.
        if memory.follows_images && self.slots.is_none() && !self.is_rebooting {
            self.slots = Some(switch::look(self.node)?);
        }
        Ok(())
    }

    /// Files that are not usable leave the way to the store as it was.
    fn reopen(&mut self) {
        if let Ok(source) = Source::open(self.node.path()) {
            self.source = source;
        }
    }

    fn status(&self, memory: &Memory, node: &Status) -> NodeStatus {
        let mut agent = node.clone();
        agent.generations.clear();
        agent.drift.truncate(MAX_LISTED);
        agent.unit_drift.truncate(MAX_LISTED);
        agent.user_drift.truncate(MAX_LISTED);
        agent.health.sort_by_key(|health| health.problem.is_none());
        agent.health.truncate(MAX_LISTED);
        NodeStatus {
            cluster: self.source.layout.cluster.clone(),
            pool: self.source.layout.pool.clone(),
            name: self.name.clone(),
            addresses: machine::addresses().into_iter().take(MAX_LISTED).collect(),
            host_key: machine::host_key(self.node.path()),
            serial: memory.pointer.as_ref().map(|pointer| pointer.serial),
            is_applying: self.is_rebooting || memory.switch.is_some(),
            release: memory.release(node),
            failed: memory.failed.clone(),
            problem: None,
            etcd: EtcdView::of(self.node.path()),
            slots: self.slots.clone(),
            agent,
            at: now(),
        }
    }

    /// Writes only news, or a heartbeat.
    fn report(&mut self, status: &NodeStatus) -> Result<()> {
        let news = NodeStatus {
            serial: None,
            at: 0,
            ..status.clone()
        };
        let is_known = self.reported.as_ref().is_some_and(|last| {
            last.status == news && last.given == self.given && last.at.elapsed() < HEARTBEAT
        });
        if !is_known {
            // A write that fails may still have happened.
            self.reported = None;
            self.source.report(status)?;
            self.reported = Some(Reported {
                status: news,
                given: self.given,
                at: Instant::now(),
            });
        }
        Ok(())
    }
}

/// A new machine is eager, since its network or its pool may be seconds away. Others spare a store
/// that is in trouble. `chance` lies between 0 and 1.
pub(super) fn pause(interval: Duration, troubles: u32, is_new: bool, chance: f64) -> Duration {
    let doubled = 1 << troubles.min(16);
    let pause = match troubles {
        0 => interval,
        _ if is_new => interval.min(Duration::from_secs(doubled.into())),
        _ => (interval.saturating_mul(doubled.min(8))).min(interval.max(LONGEST_BACK_OFF)),
    };
    pause
        .min(Duration::from_secs(u32::MAX.into()))
        .mul_f64(0.75 + chance / 2.0)
}

/// A config that restarts this process's unit has the engine step out of it, to finish the run.
fn has_left_its_unit() -> bool {
    let scope = format!("/kbuild-agent-{}.scope", std::process::id());
    std::fs::read_to_string("/proc/self/cgroup").is_ok_and(|groups| groups.contains(&scope))
}
