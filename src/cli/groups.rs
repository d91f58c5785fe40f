//! What the commands share about a `[cloud]`'s scaling groups.

use anyhow::Result;

use super::project::Project;
use super::{Context, Exit, output};
use crate::cluster::{Cluster, Platform, Pool, Role};
use crate::groups::logins::{self, Login};
use crate::groups::{self, Scaler};
use crate::plan::Survey;
use crate::publish::record::{Edition, Record};
use crate::remote::Places;
use crate::remote::route::Hop;
use crate::words::printable;

const RENDER: &str = "run `kbuild render terraform`, and apply that";

/// `--offline` leaves a cloud's cluster with nothing to ask, unless its store is a folder.
pub fn check_offline(context: &Context, project: &Project) -> Result<(), Exit> {
    let cluster = &project.cluster;
    let pull = cluster.pull.as_ref().filter(|_| cluster.cloud.is_some());
    let is_remote = |url: &str| url.contains("://") && !url.starts_with("file://");
    match pull.is_some_and(|it| is_remote(&it.url) && it.trial_folder.is_none()) {
        true if context.globals.offline => Err(Exit::WrongCall(
            "this cluster is known only through its cloud, which --offline forbids; `kbuild plan \
             --against GIT-REF` contacts nothing"
                .into(),
        )),
        _ => Ok(()),
    }
}

/// Says what was not seen, and where Terraform has yet to follow the spec.
pub fn remark(context: &Context, project: &Project, survey: &Survey) {
    let cluster = &project.cluster;
    let has = |platform| {
        let mut pools = groups::pools(cluster, platform);
        !project.places.is_trial() && pools.any(|it| survey.pools.contains_key(&it.name))
    };
    if has(Platform::Gce) {
        output::note(
            "On GCE, kbuild changes configs, but does not see or replace out-of-date instances; \
             `gcloud compute instance-groups managed update-instances` does.",
        );
    }
    if has(Platform::Aws) && context.globals.offline {
        output::warning("the scaling groups are left out, since --offline forbids asking AWS");
    }
    for pool in groups::pools(cluster, Platform::Aws) {
        let groups = survey.roster(&pool.name).into_iter();
        let mut images = groups.flat_map(|it| &it.groups).flat_map(|it| &it.image);
        if let Some(why) = images.find_map(|image| lag(project, pool, image)) {
            output::warning(&printable(&format!("pool {}: {why}", pool.name)));
        }
    }
}

/// How `started`, a launch template's image, is not the spec's. Builds nothing.
fn lag(project: &Project, pool: &Pool, started: &str) -> Option<String> {
    let (cluster, placement) = (&project.cluster, pool.placement.as_ref()?);
    let behind = |wanted: &str| {
        format!("its launch template starts {started}, and the spec's image is {wanted}; {RENDER}")
    };
    if let Some(stock) = &placement.stock {
        // One that is given by name is for Terraform to look up.
        return (stock.starts_with("ami-") && stock.as_str() != started).then(|| behind(stock));
    }
    let (name, site) = (pool.image.as_ref()?, cluster.sites.get(&placement.target)?);
    let (lock, record) = (
        crate::lock::read(&project.dir).ok()??,
        Record::read(&project.dir).ok()?,
    );
    let request = crate::image::request(cluster.images.get(name)?, &lock).ok();
    let inputs = request.and_then(|it| it.key().ok());
    let mut entries = record.entries().iter();
    let built = entries.rfind(|it| Some(it.inputs) == inputs);
    let edition = built.map(|it| Edition::of(&cluster.images[name], it.hash));
    match edition.and_then(|it| record.find(&placement.target, site, it)) {
        Some(entry) => (entry.id != started).then(|| behind(&entry.id)),
        None => Some(format!(
            "its launch template starts {started}, and image/{name} as it stands is not published; \
             {}, {RENDER}",
            placement.target.how_to_publish(name)
        )),
    }
}

/// The store's and AWS's word on `pools`. What cannot be read is warned of, and left out.
pub fn survey<'a>(
    context: &Context,
    (cluster, places): (&Cluster, &Places),
    pools: impl Iterator<Item = &'a Pool>,
) -> Survey {
    let mut survey = Survey::default();
    for pool in pools {
        let found = match context.globals.offline {
            true => Err("--offline keeps the store from being read".into()),
            false => groups::read_store(cluster, places, pool).map_err(|it| format!("{it:#}")),
        };
        survey.pools.insert(pool.name.clone(), found);
    }
    match Scaler::open(cluster, places) {
        Ok(scaler) => scaler.iter().for_each(|it| it.survey(&mut survey)),
        Err(error) => output::warning(&printable(&format!("cannot ask AWS: {error:#}"))),
    }
    for (pool, found) in &survey.pools {
        let warning = match (found, survey.groups.get(pool)) {
            (Err(why), Some(Ok(_))) => format!("the statuses of pool {pool} are not known: {why}"),
            (Err(why), _) => format!("the nodes of pool {pool} are left out: {why}"),
            (_, Some(Err(why))) => format!("pool {pool} is known by its statuses alone: {why}"),
            _ => continue,
        };
        output::warning(&printable(&warning));
    }
    survey
}

/// The machines of a `[cloud]`'s pools that `is_wanted` picks, with the way to each.
pub fn logins<'a>(
    context: &Context,
    project: &'a Project,
    is_wanted: impl Fn(&Pool) -> bool,
) -> (Survey, Vec<Login<'a>>) {
    let cluster = &project.cluster;
    let Some(cloud) = &cluster.cloud else {
        return Default::default();
    };
    let all = || groups::pools(cluster, cloud.platform);
    if !all().any(&is_wanted) {
        return Default::default();
    }
    let pools = all().filter(|pool| is_wanted(pool) || pool.role == Role::Bastion);
    let survey = survey(context, (cluster, &project.places), pools);
    let bastion = logins::bastion(cluster, &survey).or_else(|| hub_bastion(context, project));
    let pools = all().filter(|pool| is_wanted(pool));
    let all = pools.flat_map(|pool| logins::of(cluster, pool, &survey, bastion.as_ref()));
    let all = all.collect();
    (survey, all)
}

fn hub_bastion<'a>(context: &Context, project: &'a Project) -> Option<Hop<'a>> {
    let hub = project.cluster.environment.as_ref()?.hub.as_ref();
    let hub = hub.filter(|_| !project.places.is_trial())?;
    let places = context.places(&project.dir.join(&hub.folder));
    let pools = groups::pools(&hub.cluster, Platform::Aws).filter(|it| it.role == Role::Bastion);
    logins::bastion(
        &hub.cluster,
        &survey(context, (&hub.cluster, &places), pools),
    )
}

/// For a login that must go to a private address with nothing in between.
pub fn remark_on_route(project: &Project, login: &Login) {
    let route = &login.route;
    let is_private = route.bastions.is_empty() && route.last.address == login.private_address;
    if !is_private || project.places.is_trial() {
        return;
    }
    let why = match groups::is_on(&project.cluster, login.pool, Platform::Gce) {
        true => "On GCE, kbuild knows no public address",
        false => "No bastion is running",
    };
    output::note(&format!(
        "{why}, so this goes straight to {}; `[ssh] bastion` names a way there.",
        login.private_address
    ));
}
