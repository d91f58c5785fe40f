//! `kbuild installer`

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use kbuild_store::atomic::Staged;
use kbuild_store::{Digest, Error, Graph, Pieces, Store};
use serde_json::json;

use super::images::{self, Signing};
use super::project::{Project, folder_of};
use super::{Context, Exit, output};
use crate::cache::Want;
use crate::cluster::{Cluster, Host, Idle, Invalid, Pool, one_of};
use crate::metal::installer::{Installer, SharedSigner, machine};
use crate::metal::record::Order;
use crate::metal::seed;
use crate::secrets;
use crate::words::count;

/// Write an ISO file that installs listed machines
///
/// They boot it from a disc or a USB stick.
#[derive(clap::Args)]
pub struct Args {
    /// The pools whose machines it installs, which must share an image [default: all]
    #[arg(value_name = "POOL")]
    pools: Vec<String>,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    out: PathBuf,
    /// Let it replace this host's own earlier system
    #[arg(long, value_name = "HOST")]
    reinstall: Vec<String>,
    /// Let it destroy whatever this host's disk holds
    #[arg(long, value_name = "HOST")]
    overwrite: Vec<String>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let cluster = &project.cluster;
    let (image, hosts) = select(cluster, args)?;
    // A rename would replace a device, and not write to it.
    if args.out.metadata().is_ok_and(|it| !it.is_file()) || !folder_of(&args.out).is_dir() {
        bail!(Exit::WrongCall(format!(
            "--out must name a plain file in a folder that exists, and {} is none; \
             for a stick, write a file and copy that to it",
            args.out.display()
        )));
    }
    let mut machines = Vec::new();
    for (pool, host) in &hosts {
        let is_among = |names: &[String]| names.iter().any(|name| name == host.name.as_str());
        let order = (is_among(&args.overwrite).then_some(Order::Overwrite))
            .or(is_among(&args.reinstall).then_some(Order::Install));
        let seed = seed::of(cluster, pool, host, None)?;
        let mut machine = machine(host, order, Some(seed));
        if order.is_some() {
            machine.order_id = Some(Digest::of(&secrets::random::<16>()?));
        }
        machines.push(machine);
    }
    let graph = context.graph()?;
    let installer = prepare(context, &project, &graph, image)?;
    let medium = installer.medium(graph.store(), cluster, machines)?;
    write(graph.store(), &medium, &args.out)
        .with_context(|| format!("cannot write {}", args.out.display()))?;

    let names = Vec::from_iter(hosts.iter().map(|(_, host)| host.name.as_str()));
    if context.globals.json {
        return output::json(&json!({
            "path": args.out.to_string_lossy(), "size": medium.size(),
            "image": installer.id(), "hosts": names,
        }));
    }
    output::line(&format!(
        "{} ({} MiB) installs image {} on {}. Start each from it, and then run `kbuild reapply`.",
        args.out.display(),
        medium.size() >> 20,
        installer.id().short(),
        count(names.len(), "machine"),
    ))
}

/// Builds the image, and its installer. With `secure_boot` both are signed, except in a trial.
pub(super) fn prepare(
    context: &Context,
    project: &Project,
    graph: &Graph,
    name: &str,
) -> Result<Installer> {
    let signing = Signing::new(context, project, graph);
    let is_trial = project.places.is_trial();
    graph.repairing(|| {
        let (built, key) = match is_trial {
            true => {
                let built = images::build(context, project, graph, &[name], Want::Objects)?;
                (built, None)
            }
            false => (signing.build(&[name], Want::Objects)?, signing.key(name)?),
        };
        let built = built.first().context("the image is not in the spec")?;
        let request = crate::image::request(&project.cluster.images[name], &built.lock)?;
        let signer = key.map(|key| Box::new(key) as SharedSigner);
        Installer::new(graph, &built.disk, request, signer)
            .with_context(|| format!("cannot make the installer of image/{name}"))
    })
}

type Listed<'a> = (&'a Pool, &'a Host);

/// The image, and the machines to install with it.
fn select<'a>(cluster: &'a Cluster, args: &Args) -> Result<(&'a str, Vec<Listed<'a>>), Exit> {
    let wrong = |text: &str, what, known: &[&str]| {
        Exit::WrongCall(Invalid::unknown(text, what, known).to_string())
    };
    let installable = cluster.listed().filter(|(pool, host, idle)| {
        pool.image.is_some()
            && !host.metal.macs.is_empty()
            && matches!(idle, None | Some(Idle::Spare))
    });
    let mut hosts = Vec::from_iter(installable.map(|(pool, host, _)| (pool, host)));
    let pools = BTreeSet::from_iter(hosts.iter().map(|&(pool, _)| pool.name.as_str()));
    if let Some(name) = args.pools.iter().find(|it| !pools.contains(it.as_str())) {
        let what = "a pool with an `image` and a host with a `mac`";
        return Err(wrong(name, what, &Vec::from_iter(pools)));
    }
    let is_asked = |name: &str| args.pools.is_empty() || args.pools.iter().any(|it| it == name);
    hosts.retain(|(pool, _)| is_asked(&pool.name));

    let images = BTreeSet::from_iter(hosts.iter().filter_map(|&(pool, _)| pool.image.as_deref()));
    let image = match Vec::from_iter(images)[..] {
        [only] => only,
        [] => {
            let message =
                "there is no machine to install; give a host a `mac`, and its pool an `image`";
            return Err(Exit::WrongCall(message.into()));
        }
        _ => {
            return Err(Exit::WrongCall(format!(
                "an installer holds one image, and these pools have several; name {}",
                one_of(&Vec::from_iter(pools.into_iter().filter(|it| is_asked(it))))
            )));
        }
    };
    let names = Vec::from_iter(hosts.iter().map(|(_, host)| host.name.as_str()));
    let mut ordered = args.reinstall.iter().chain(&args.overwrite);
    if let Some(name) = ordered.find(|it| !names.contains(&it.as_str())) {
        return Err(wrong(name, "among this installer's machines", &names));
    }
    Ok((image, hosts))
}

fn write(store: &Store, medium: &Pieces, path: &Path) -> Result<()> {
    let staged = Staged::new(path, 0o644)?;
    match medium.open(store)?.write_to(staged.file(), path) {
        // Its remedy is for the store.
        Err(Error::Full(_)) => bail!("its disk is full; free some space"),
        written => written?,
    }
    Ok(staged.replace()?)
}
