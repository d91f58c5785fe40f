//! Choosing a driver and a disk for each of a trial's machines, and booting them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context as _, Result, bail};
use kbuild_store::Silent;
use time::OffsetDateTime;

use crate::artifact::Catalogue;
use crate::cache::Want;
use crate::cli::context::Globals;
use crate::cli::project::Project;
use crate::cli::{Context, Exit, images};
use crate::cluster::{Arch, Cluster, Invalid};
use crate::trial::{Disk, Driver, Layout, Machines, Member, Trial, Wanted, is_native};

/// Which drivers the user asked for.
#[derive(Default)]
pub(super) struct Wish<'a> {
    pub driver: Option<Driver>,
    /// Hosts that run in QEMU whatever runs the others.
    pub vm: &'a [String],
}

/// Machines that are ready to be booted.
pub(super) struct Launch<'a> {
    layout: Layout,
    pub members: Vec<(Member<'a>, Driver)>,
    /// By their images' names. The plain one has none.
    disks: BTreeMap<Option<String>, Disk>,
}

impl<'a> Launch<'a> {
    /// Of `all` that the trial should have, those from the index `first` on.
    pub fn prepare(
        context: &Context,
        project: &Project,
        trial: &Trial,
        (mut all, first): (Vec<Member<'a>>, usize),
        wish: &Wish,
    ) -> Result<Self> {
        let (cluster, former) = (&project.cluster, trial.machines()?);
        let addresses = former.iter().map(|(name, one)| (name.clone(), one.address));
        let layout = Layout::of(cluster, &all, addresses)?;
        let members = all.split_off(first);
        let drivers = drivers(cluster, &members, &former, wish)?;
        let used = members.iter().filter_map(|one| one.pool.image.as_deref());
        let used = Vec::from_iter(BTreeSet::from_iter(used));
        let mut disks = build_disks(context, project, &used)?;
        if members.iter().any(|one| one.pool.image.is_none()) {
            let _turn = trial.take_turn()?;
            disks.extend(plain_disk(context, project, trial)?.map(|disk| (None, disk)));
        }
        Ok(Self {
            layout,
            members: members.into_iter().zip(drivers).collect(),
            disks,
        })
    }

    /// Listed hosts come first, so that `try run` can set a secret that the others' user data lacks.
    pub fn boot(&self, context: &Context, project: &Project, trial: &Trial) -> Result<()> {
        let cluster = &project.cluster;
        let catalogue = Catalogue::of(cluster)?;
        for is_listed in [true, false] {
            let mut wanted = Vec::new();
            let members = self.members.iter();
            for (member, driver) in members.filter(|(one, _)| one.host.is_some() == is_listed) {
                let host = member.host.map_or("".into(), |it| format!("/{}", it.name));
                let artifact = || catalogue.find(&format!("cloud-init/{}{host}", member.pool.name));
                let image = member.pool.image.as_ref().map(ToString::to_string);
                let now = OffsetDateTime::now_utc();
                let user_data = match trial.own_user_data(&member.name)? {
                    Some(own) => own,
                    None if member.is_empty => Vec::new(),
                    None => catalogue.reveal(artifact()?, project.access(), now, &Silent)?,
                };
                wanted.push(Wanted {
                    member,
                    driver: *driver,
                    disk: (self.disks.get(&image)).context("a pool's image was not built")?,
                    user_data,
                });
            }
            trial.converge(cluster, &self.layout, &wanted, context.progress())?;
        }
        Ok(())
    }
}

/// One for each host, in order, that this machine can run. A host keeps the driver that it has.
fn drivers(
    cluster: &Cluster,
    members: &[Member],
    former: &Machines,
    wish: &Wish,
) -> Result<Vec<Driver>> {
    let names = Vec::from_iter(members.iter().map(|one| one.name.as_str()));
    if let Some(name) = wish.vm.iter().find(|name| !names.contains(&name.as_str())) {
        let unknown = Invalid::unknown(name, "among the spec's hosts", &names);
        bail!(Exit::WrongCall(unknown.to_string()));
    }
    let has_namespaces = former.values().any(|one| one.driver == Driver::Namespace);
    let usual = (former.values().find(|one| one.empty.is_none())).map(|one| match has_namespaces {
        true => Driver::Namespace,
        false => one.driver,
    });
    let choose = |Member {
                      name,
                      pool,
                      is_empty,
                      ..
                  }: &Member| {
        let image = pool
            .image
            .as_ref()
            .and_then(|name| cluster.images.get(name));
        let arch = image.map_or_else(|| plain_arch(cluster), |image| image.arch);
        let is_vm = *is_empty || wish.vm.contains(name);
        let asked = is_vm.then_some(Driver::Qemu).or(wish.driver);
        let had = former.get(name).map(|one| one.driver);
        if let Some(had) = had.filter(|had| asked.is_some_and(|asked| asked != *had)) {
            bail!(Exit::WrongCall(format!(
                "{name} already runs on the {} driver; to change that, run `kbuild try down` first",
                had.name()
            )));
        }
        let driver = had.or(asked).or(usual);
        let driver = driver.unwrap_or_else(|| Driver::default_for(arch));
        driver.check(arch).map(|()| driver)
    };
    members.iter().map(choose).collect()
}

fn build_disks(
    context: &Context,
    project: &Project,
    names: &[&str],
) -> Result<BTreeMap<Option<String>, Disk>> {
    let built = images::build(context, project, &context.graph()?, names, Want::File)?;
    let disks = built.into_iter().filter_map(|built| {
        let mut images = project.cluster.images.values();
        let arch = images.find(|image| *image.name == built.name)?.arch;
        let (id, path) = (built.id, built.path?);
        Some((Some(built.name), Disk { id, path, arch }))
    });
    Ok(disks.collect())
}

/// That of this machine, unless the spec's agent is for another alone.
fn plain_arch(cluster: &Cluster) -> Arch {
    let agents = &cluster.sources.agent;
    let native = Arch::ALL.into_iter().find(|arch| is_native(*arch));
    (native.filter(|arch| agents.is_empty() || agents.contains_key(arch)))
        .or(agents.keys().next().copied())
        .unwrap_or(Arch::Amd64)
}

/// Stands in for the system that hosts without an image bring along. It has a lock of its own in
/// the trial's folder, so that the spec's is left alone.
fn plain_disk(context: &Context, project: &Project, trial: &Trial) -> Result<Option<Disk>> {
    let cluster = &project.cluster;
    let arch = plain_arch(cluster);
    let spec = format!("cluster.name = 'trial'\nimages.plain.arch = '{arch}'");
    let no_files = |_: &Path| unreachable!("this spec names no file");
    let parsed = crate::spec::parse("plain", spec.as_bytes(), &no_files).value;
    let mut plain = parsed.context("the plain image's spec is invalid")?;
    plain.sources = cluster.sources.clone();
    for path in plain.sources.agent.values_mut() {
        *path = project.dir.join(&path);
    }
    let plain = Project {
        dir: trial.dir().join("plain"),
        spec_path: project.spec_path.clone(),
        cluster: plain,
        places: project.places.clone(),
    };
    fs_err::create_dir_all(&plain.dir)?;
    let unlocked = Context::new(Globals {
        file: None,
        locked: false,
        ..context.globals
    });
    let built = build_disks(&unlocked, &plain, &["plain"])?;
    Ok(built.into_values().next())
}

pub(super) fn no_stock_image(pool: &str) -> String {
    format!(
        "a trial has no stock image, so it starts no machine of pool {pool}; \
         to try its config, give it an `image` in place of `bootstrap`"
    )
}
