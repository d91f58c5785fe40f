//! `kbuild images --prune`

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use kbuild_publish::{Owned, Provider};
use kbuild_store::Digest;
use serde::Serialize;
use serde_json::json;

use super::{known, sites};
use crate::cli::project::Project;
use crate::cli::{Context, Exit, cache, output};
use crate::cluster::{Cluster, Site, Target};
use crate::publish::ids::Editions;
use crate::publish::prune::{Facts, Policy, judge, reconcile};
use crate::publish::record::{self, Record};
use crate::words::count;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// With --prune: show what would be deleted, and delete nothing
    #[arg(long, requires = "prune")]
    dry_run: bool,
    /// With --prune: how many earlier versions of each image stay, for rollbacks
    #[arg(long, requires = "prune", value_name = "N", default_value_t = 1)]
    keep: usize,
    /// With --prune: how old an image or a leftover that is not recorded must be to go
    #[arg(long, requires = "prune", value_name = "AGE", default_value = "1d", value_parser = cache::age)]
    min_age: Duration,
}

struct Place<'a> {
    target: &'a Target,
    site: &'a Site,
    provider: Box<dyn Provider>,
}

#[derive(Serialize)]
struct Verdict<'a> {
    target: &'a Target,
    id: String,
    hash: Digest,
    unfinished: bool,
    /// Why it stays.
    kept: Option<String>,
    deleted: bool,
    #[serde(skip)]
    of: (&'a Place<'a>, Owned),
}

/// What is known without asking a platform.
struct Judge<'a> {
    cluster: &'a Cluster,
    record: &'a Record,
    editions: Editions<'a>,
    roots: BTreeSet<String>,
    policy: Policy,
}

pub fn run(context: &Context, project: &Project, args: &Args) -> Result<()> {
    sites::check_reach(context, project, "--prune")?;
    let must_ask = !args.dry_run && !context.globals.yes;
    if must_ask && !output::can_ask() {
        let message = "--prune deletes images; look first with --dry-run, then add --yes";
        bail!(Exit::WrongCall(message.to_owned()));
    }
    let (cluster, record) = (&project.cluster, Record::read(&project.dir)?);
    let mut names = Vec::from_iter(cluster.images.keys().map(|name| name.as_str()));
    names.retain(|name| cluster.sites_of(name).next().is_some());
    let images = known::find(context, project, &context.graph()?, &record, &names)?;
    let judge = Judge {
        cluster,
        record: &record,
        editions: known::editions(cluster, &images),
        roots: cache::pinned_by_nodes(context, project)?,
        policy: Policy {
            keep: args.keep,
            min_age: args.min_age,
            now: SystemTime::now(),
        },
    };
    warn_of_dropped_targets(cluster, &record);

    let (mut places, mut failures) = (Vec::new(), Vec::new());
    for (target, site) in &cluster.sites {
        match (site.api.as_ref()).map(|api| sites::open(context, project, site, api)) {
            Some(Ok(provider)) => places.push(Place {
                target,
                site,
                provider,
            }),
            Some(Err(error)) => failures.push(error.context(format!("cannot prune {target}"))),
            None => (),
        }
    }
    let mut verdicts = judge.all(&places, &mut failures);
    let doomed = verdicts.iter().filter(|it| it.kept.is_none());
    let doomed = BTreeSet::from_iter(doomed.map(|it| (it.target, it.id.clone())));
    if must_ask && !doomed.is_empty() {
        (doomed.iter()).for_each(|(target, id)| output::note(&format!("{target}  {id}")));
        output::ask(&format!("Delete {}?", count(doomed.len(), "image")))?;
        // A machine may have started while the question stood.
        verdicts = judge.all(&places, &mut failures);
        verdicts.retain(|it| it.kept.is_some() || doomed.contains(&(it.target, it.id.clone())));
    }
    for verdict in (verdicts.iter_mut()).filter(|it| it.kept.is_none() && !args.dry_run) {
        let (
            Place {
                target,
                site,
                provider,
            },
            image,
        ) = &verdict.of;
        match provider.delete(image) {
            Ok(()) => {
                verdict.deleted = true;
                Record::update(&project.dir, |record| {
                    record.forget(|it| it.id == image.id && it.is_at(target, site));
                })?;
            }
            Err(error) => {
                failures.push(error.context(format!("cannot delete {} on {target}", image.id)))
            }
        }
    }
    let printed = print(context, &verdicts, args.dry_run);
    super::end_with(failures).and(printed)
}

impl Judge<'_> {
    fn all<'p>(&self, places: &'p [Place], failures: &mut Vec<anyhow::Error>) -> Vec<Verdict<'p>> {
        let mut verdicts = Vec::new();
        for (place, judged) in places
            .iter()
            .zip(sites::side_by_side(places, |it| self.one(it)))
        {
            match judged {
                Ok(judged) => verdicts.extend(judged.into_iter().map(|(image, kept)| Verdict {
                    target: place.target,
                    id: image.id.clone(),
                    hash: image.hash,
                    unfinished: !image.is_ready,
                    kept,
                    deleted: false,
                    of: (place, image),
                })),
                Err(error) => {
                    failures.push(error.context(format!("cannot prune {}", place.target)))
                }
            }
        }
        let all = verdicts.iter_mut();
        reconcile(all.map(|it| (it.target, &*it.id, &mut it.kept)).collect());
        verdicts
    }

    fn one(&self, place: &Place) -> Result<Vec<(Owned, Option<String>)>> {
        let mut listed = place.provider.list()?;
        listed.sort_by(|a, b| (a.created, &a.id).cmp(&(b.created, &b.id)));
        let mut wanted = self.editions.clone();
        wanted.retain(|name, _| place.site.images.contains(*name));
        let stock = self.cluster.pools.values().filter_map(|pool| {
            let stock = pool.placement.as_ref()?.stock.as_ref()?;
            Some((stock.as_str(), pool.name.as_str()))
        });
        let entries = self.record.entries().iter();
        let facts = Facts {
            listed: &listed,
            entries: entries
                .filter(|it| it.is_at(place.target, place.site))
                .collect(),
            wanted,
            stock: stock.collect(),
            roots: &self.roots,
            users: &place.provider.users(&listed)?,
        };
        let reasons = judge(&facts, self.policy);
        Ok(listed.into_iter().zip(reasons).collect())
    }
}

fn warn_of_dropped_targets(cluster: &Cluster, record: &Record) {
    let dropped = (record.entries().iter()).filter(|entry| {
        let mut sites = cluster.sites.iter();
        !entry.manual && !sites.any(|(target, site)| entry.is_at(target, site))
    });
    for (target, scope) in BTreeSet::from_iter(dropped.map(|it| (&it.target, &it.scope))) {
        output::warning(&format!(
            "{} has images on {target} ({scope}), which the spec no longer names; \
             to prune them, put its `[providers]` table back",
            record::NAME
        ));
    }
}

fn print(context: &Context, verdicts: &[Verdict], is_dry_run: bool) -> Result<()> {
    if context.globals.json {
        return output::json(&json!({ "images": verdicts }));
    }
    if verdicts.is_empty() {
        output::note("No image of this owner's was found.");
        return Ok(());
    }
    let mut rows = vec![["TARGET", "IMAGE ID", "HASH", "RESULT"].map(String::from)];
    for it in verdicts {
        let result = match &it.kept {
            Some(reason) => format!("kept: {reason}"),
            None if it.deleted => "deleted".to_owned(),
            None if is_dry_run => "would be deleted".to_owned(),
            None => "not deleted".to_owned(),
        };
        let id = format!(
            "{}{}",
            it.id,
            if it.unfinished { " (unfinished)" } else { "" }
        );
        rows.push([it.target.to_string(), id, it.hash.short(), result]);
    }
    output::table(&rows)
}
