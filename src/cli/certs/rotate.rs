//! `kbuild certs rotate`

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail};
use serde_json::json;
use time::OffsetDateTime;

use super::{check_issued, choose, short};
use crate::cli::plan::{Reach, secrets};
use crate::cli::project::Project;
use crate::cli::{Context, output, reapply};
use crate::cluster::Pool;
use crate::pki::rotation::{self, Journal, Rotation, Stage, can_rotate};
use crate::pki::{ENCRYPTION_KEY, Wanted};
use crate::secrets::Name;

/// Replace CAs and keys in three stages, each rolled out to the whole cluster before the next
#[derive(clap::Args)]
pub struct Args {
    /// ca, etcd-ca, etcd-client-ca, front-proxy-ca, sa, key/encryption, join-token[/POOL] or
    /// pull/deploy [default: those under way, or else all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Run only this stage
    #[arg(long, value_enum)]
    stage: Option<Stage>,
    /// Restart no pod: you have done that, or they need none
    #[arg(long)]
    keep_pods: bool,
    /// Apply even a config that has failed on a host before
    #[arg(long)]
    retry: bool,
    #[command(flatten)]
    reach: Reach,
}

struct Run<'a> {
    context: &'a Context,
    project: &'a Project,
    wanted: &'a [Wanted],
    args: &'a Args,
    journal: Journal,
    done: Vec<Stage>,
}

pub fn run(context: &Context, project: &Project, wanted: &[Wanted], args: &Args) -> Result<()> {
    let among = wanted.iter().filter(|one| can_rotate(one));
    let among = Vec::from_iter(among.map(|one| &one.name));
    let names = choose(&args.names, &among, "a CA or key that can be rotated")?;
    let names = BTreeSet::from_iter(names.into_iter().cloned());
    check_issued(project)?;
    let mut run = Run {
        context,
        project,
        wanted,
        args,
        journal: Journal::of(&secrets(project)?)?,
        done: Vec::new(),
    };
    let mut rotation = match run.journal.under_way.clone() {
        Some(rotation) => run.resume(rotation, &names)?,
        None => run.begin(&names)?,
    };
    while let Some(next) = rotation.stage.next()
        && args.stage.is_none_or(|only| only == next)
    {
        run.prepare(&rotation, next)?;
        rotation.stage = next;
        run.enter(&rotation)?;
    }
    let next = rotation.stage.next();
    if next.is_none() {
        (run.journal).advance(None, project.access(), context.progress())?;
    }
    if rotation.covers("cert/ca") {
        output::note("Make new kubeconfigs with `kbuild kubeconfig`.");
    }
    output::note("Commit all of kbuild.secrets, new files too.");
    if context.globals.json {
        let names = Vec::from_iter(rotation.replaces.keys());
        return output::json(&json!({ "names": names, "stages": run.done, "next": next }));
    }
    let names = listed(&rotation);
    output::line(&match next {
        Some(next) => format!("{names}: {} is done, and {next} is next", rotation.stage),
        None => format!("rotated {names}"),
    })
}

fn listed(rotation: &Rotation) -> String {
    Vec::from_iter(rotation.replaces.keys().map(short)).join(", ")
}

impl Run<'_> {
    fn begin(&mut self, names: &BTreeSet<Name>) -> Result<Rotation> {
        if let Some(stage) = self.args.stage.filter(|stage| *stage != Stage::Trust) {
            bail!("no rotation is under way, and one starts with trust, not {stage}");
        }
        let secrets = secrets(self.project)?;
        if let Some(name) = names.iter().find(|name| secrets.get(name).is_none()) {
            bail!("{name} is not issued yet; run `kbuild reapply`");
        }
        let rotation = Rotation::of(names, &secrets)?;
        self.check(
            &rotation,
            "nothing was rotated, as the cluster is not settled",
        )?;
        self.confirm(&rotation)?;
        self.enter(&rotation)?;
        Ok(rotation)
    }

    fn resume(&mut self, rotation: Rotation, names: &BTreeSet<Name>) -> Result<Rotation> {
        let (stage, under_way) = (rotation.stage, listed(&rotation));
        if !self.args.names.is_empty() && !names.iter().eq(rotation.replaces.keys()) {
            bail!(
                "a rotation of {under_way} is under way, at {stage}; finish that first, with \
                 `kbuild certs rotate`"
            );
        }
        match self.args.stage {
            Some(asked) if stage.next() == Some(asked) => {
                self.enact()?;
                let refusal = format!("{asked} must wait until all have taken {stage}");
                self.check(&rotation, &refusal)?;
                self.confirm(&rotation)?;
            }
            Some(asked) if asked != stage => {
                bail!("the rotation of {under_way} is at {stage}, which {asked} does not follow")
            }
            _ => {
                self.confirm(&rotation)?;
                // The spec may have changed since, so its plan is shown.
                self.roll_out(&rotation, false)?;
            }
        }
        Ok(rotation)
    }

    fn confirm(&self, rotation: &Rotation) -> Result<()> {
        if !output::can_ask() || self.context.globals.yes {
            return Ok(());
        }
        let names = listed(rotation);
        output::ask(&format!(
            "Rotate {names}? What uses them restarts, a few at a time."
        ))
    }

    fn enter(&mut self, rotation: &Rotation) -> Result<()> {
        let (access, progress) = (self.project.access(), self.context.progress());
        (self.journal).advance(Some(rotation.clone()), access, progress)?;
        // Said now, since a run that fails or is killed says nothing at its end.
        if rotation.stage == Stage::Trust {
            output::note(
                "The new keys will be only in kbuild.secrets. Keep and commit all of it, even if \
                 this run stops.",
            );
        }
        self.roll_out(rotation, true)
    }

    fn enact(&self) -> Result<()> {
        let (access, now) = (self.project.access(), OffsetDateTime::now_utc());
        rotation::enact(self.wanted, access, now, self.context.progress())
    }

    fn roll_out(&mut self, rotation: &Rotation, is_agreed: bool) -> Result<()> {
        let stage = rotation.stage;
        output::note(&format!("Stage {stage}: {}", listed(rotation)));
        self.enact()?;
        reapply::as_step(
            self.context,
            self.project,
            self.args.reach,
            self.args.retry,
            is_agreed,
        )?;
        let refusal = format!("not all have taken {stage}; mend this, and run it again to go on");
        self.check(rotation, &refusal)?;
        self.done.push(stage);
        Ok(())
    }

    fn check(&self, rotation: &Rotation, refusal: &str) -> Result<()> {
        let fleet = self.args.reach.fleet(self.context, self.project)?;
        (fleet.check_settled(rotation)).map_err(|error| anyhow!("{refusal}: {error:#}"))
    }

    /// What the cluster's pods and Secrets need before `next` can begin.
    fn prepare(&self, rotation: &Rotation, next: Stage) -> Result<()> {
        // Pods must know the new CA before servers use it, and hold new tokens before the old key goes.
        let pods_need = match next {
            Stage::Promote => "cert/ca",
            _ => "cert/sa",
        };
        let restarts = !self.args.keep_pods && rotation.covers(pods_need);
        let rewrites = next == Stage::Distrust && rotation.covers(ENCRYPTION_KEY);
        let pools = || self.project.cluster.pools.values();
        if !pools().any(Pool::runs_control_plane) || !(restarts || rewrites) {
            return Ok(());
        }
        let fleet = self.args.reach.fleet(self.context, self.project)?;
        if rewrites {
            output::note(&format!("Rewriting Secrets, before {next}"));
            (fleet.rewrite_secrets()).with_context(|| format!("{next} was not begun"))?;
        }
        if restarts {
            output::note(&format!("Restarting pods, before {next}"));
            let patience = pools().map(|pool| pool.drain_timeout.duration()).max();
            (fleet.restart_pods(patience.unwrap_or(Duration::ZERO))).with_context(|| {
                format!(
                    "{next} was not begun; mend this, or restart pods yourself and pass --keep-pods"
                )
            })?;
        }
        // That took time, in which machines may have come or gone.
        let refusal = format!("{next} must wait until all have taken {}", rotation.stage);
        self.check(rotation, &refusal)
    }
}
