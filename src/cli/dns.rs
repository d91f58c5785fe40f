//! `kbuild dns`, `render zone`, and the records' part in `plan` and `reapply`.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::json;

use super::project::Project;
use super::{Context, Exit, output};
use crate::cluster::{SecretName, Updates};
use crate::dns::changes::Changes;
use crate::dns::wanted::Wanted;
use crate::dns::{Key, Kind, NameServer, PLAN_NAME, Route53, Server, zone_file};
use crate::plan::{Other, Plan, Selection};
use crate::secrets::{Editor, Name};

/// Keep the cluster's names in DNS
///
/// These are the records of the API, etcd's members and the hosts. It contacts the name server, and no
/// host.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show which records would change
    Plan {
        /// Exit with status 3 if there are changes
        #[arg(long)]
        exit_code: bool,
    },
    /// Bring the records to what the spec says
    Apply,
    /// Remove every record that kbuild made for this cluster
    Destroy,
}

#[derive(clap::Args)]
pub struct ZoneArgs {
    /// Leave out the SOA and NS records, for $INCLUDE in a zone of your own
    #[arg(long)]
    records_only: bool,
    /// The zone's serial number, which must grow for secondary servers to take a change [default: 1]
    #[arg(long, value_name = "N", conflicts_with = "records_only")]
    serial: Option<u32>,
}

fn wrong_call(error: impl ToString) -> Exit {
    Exit::WrongCall(error.to_string())
}

pub fn render_zone(context: &Context, project: &Project, args: &ZoneArgs) -> Result<()> {
    let wanted = Wanted::of(&project.cluster).map_err(wrong_call)?;
    let servers = &project.cluster.dns.settings.name_servers;
    let text = match args.records_only {
        true => zone_file::records(&wanted),
        false => {
            zone_file::whole(&wanted, servers, args.serial.unwrap_or(1)).map_err(wrong_call)?
        }
    };
    if servers.len() > 1 && !args.records_only && args.serial.is_none() {
        output::warning("secondary servers see a change only if you give a higher --serial");
    }
    if !context.globals.json {
        return output::bytes(text.as_bytes());
    }
    let mut records = Vec::new();
    for (name, addresses) in &wanted.names {
        records.extend(addresses.iter().map(
            |it| json!({ "name": name, "type": Kind::of(*it).name(), "ttl": wanted.ttl, "value": it }),
        ));
    }
    output::json(&json!({ "zone": wanted.zone, "records": records, "text": text }))
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let mut wanted = Wanted::of(&project.cluster).map_err(wrong_call)?;
    let Some(updates) = &project.cluster.dns.settings.updates else {
        bail!(wrong_call(
            "the spec asks for no updates; set `dns.updates`, or use `kbuild render zone`"
        ));
    };
    if !project.places.reaches_cloud {
        bail!(wrong_call(
            "no name server is reached with --offline or inside `kbuild try`"
        ));
    }
    let destroys = matches!(args.action, Action::Destroy);
    if destroys {
        wanted.names.clear();
    }
    let mut pending = Pending::find(context, &project, updates, &wanted, &|_| true)?;
    let lines = pending.changes.lines();
    if !matches!(args.action, Action::Plan { .. }) {
        pending.changes.check()?;
        if !lines.is_empty() && !context.globals.yes {
            if output::can_ask() {
                output::note(&lines.join("\n"));
                output::ask("Apply these changes?")?;
            } else if destroys {
                bail!(wrong_call("this removes the cluster's records; add --yes"));
            }
        }
        pending.carry_out()?;
    }
    let printed = match context.globals.json {
        true => output::json(&pending.changes),
        false if lines.is_empty() => output::line("No record needs to change."),
        false => output::line(&lines.join("\n")),
    };
    pending.changes.check()?;
    match args.action {
        Action::Plan { exit_code: true } if !lines.is_empty() => Err(Exit::Changes.into()),
        _ => printed,
    }
}

struct Pending {
    zone: String,
    server: Box<dyn Server>,
    changes: Changes,
}

impl Pending {
    fn find(
        context: &Context,
        project: &Project,
        updates: &Updates,
        wanted: &Wanted,
        is_selected: &dyn Fn(&str) -> bool,
    ) -> Result<Self> {
        let zone = &wanted.zone;
        let find = || {
            let mut server: Box<dyn Server> = match updates {
                Updates::Rfc2136 { server, key } => Box::new(NameServer::new(
                    server,
                    zone,
                    tsig_key(context, project, key)?,
                )),
                Updates::Route53 => Box::new(Route53::open(&project.cluster, zone)?),
            };
            anyhow::Ok(Self {
                zone: zone.clone(),
                changes: Changes::find(&mut *server, wanted, is_selected)?,
                server,
            })
        };
        find().with_context(|| format!("cannot read the zone {zone}"))
    }

    fn carry_out(&mut self) -> Result<()> {
        let done = self.changes.carry_out(&mut *self.server);
        done.with_context(|| format!("cannot update the zone {}", self.zone))
    }
}

fn tsig_key(context: &Context, project: &Project, short: &SecretName) -> Result<Key> {
    let name = Name::of_user(short);
    ensure!(
        super::plan::secrets(project)?.get(&name).is_some(),
        "the secret {short} is not set; run `kbuild secret set {short} --from-file KEYFILE`"
    );
    let value = Editor::open(project.access(), context.progress())?.reveal(&name)?;
    Key::parse(value.expose()).with_context(|| format!("cannot use the secret {short}"))
}

/// The records' share of a `plan` or `reapply`.
#[derive(Default)]
pub struct Step {
    pending: Option<Pending>,
    /// Whether a failure stops the run.
    is_needed: bool,
    /// The API's name moves to a floating address, which no host may hold yet.
    is_late: bool,
}

impl Step {
    /// With a selection, only those hosts' names are looked at, and the API's if it has no record.
    pub fn find(
        context: &Context,
        project: &Project,
        selection: &Selection,
        is_needed: bool,
    ) -> Result<Self> {
        let (cluster, places) = (&project.cluster, &project.places);
        let Some(updates) = (cluster.dns.settings.updates.as_ref()).filter(|_| !places.is_trial())
        else {
            return Ok(Self::default());
        };
        if !places.reaches_cloud {
            output::warning("with --offline, DNS records are left out");
            return Ok(Self::default());
        }
        let hosts = selection.hosts(cluster).into_iter();
        let hosts = BTreeSet::from_iter(hosts.map(|(_, host)| host.name.as_str()));
        let floating = cluster
            .kubernetes
            .as_ref()
            .and_then(|it| it.floating_address);
        let mut is_late = false;
        let found = Wanted::of(cluster).and_then(|wanted| {
            let is_api =
                |name: &str| wanted.names.contains_key(name) && !wanted.hosts.contains_key(name);
            let find = |with_api: bool| {
                let is_selected = |name: &str| match wanted.hosts.get(name) {
                    _ if selection.is_everything() => true,
                    Some(host) => hosts.contains(host.as_str()),
                    None => with_api && is_api(name),
                };
                Pending::find(context, project, updates, &wanted, &is_selected)
            };
            let pending = find(true)?;
            let mut changes = pending.changes.changes.iter();
            match changes.find(|it| is_api(&it.name) && !it.from.is_empty()) {
                Some(_) if !selection.is_everything() => return find(false),
                Some(api) => {
                    is_late =
                        floating.is_some_and(|ip| api.to.contains(&ip) && !api.from.contains(&ip))
                }
                None => {}
            }
            Ok(pending)
        });
        let mut step = Self {
            pending: None,
            is_needed,
            is_late,
        };
        match found {
            Ok(pending) => step.pending = Some(pending),
            Err(error) => step.fail(error)?,
        }
        Ok(step)
    }

    /// In place of what `plan` says of records.
    pub fn show(&self, plan: &mut Plan) {
        plan.others.retain(|it| it.name != PLAN_NAME);
        let lines = self.pending.as_ref().map(|it| it.changes.lines());
        plan.others
            .extend(lines.filter(|it| !it.is_empty()).map(|causes| Other {
                name: PLAN_NAME.into(),
                causes,
            }));
    }

    pub fn after_hosts(&mut self, are_all_done: bool) -> Result<()> {
        match self.pending.as_mut().filter(|_| self.is_late) {
            Some(pending) if are_all_done => return pending.carry_out(),
            Some(_) => output::warning(
                "DNS records stay as they are until the hosts hold the floating address",
            ),
            None => return Ok(()),
        }
        self.pending = None;
        Ok(())
    }

    pub fn before_hosts(&mut self) -> Result<()> {
        if self.is_late {
            return Ok(());
        }
        match self.pending.as_mut().map(Pending::carry_out) {
            Some(Err(error)) => self.fail(error),
            _ => Ok(()),
        }
    }

    fn fail(&mut self, error: anyhow::Error) -> Result<()> {
        ensure!(
            !self.is_needed,
            "{error:#}\nNo host was changed. With --pool or --host, a run goes on without DNS."
        );
        output::warning(&format!("DNS records are left out: {error:#}"));
        self.pending = None;
        Ok(())
    }
}
