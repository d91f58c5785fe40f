//! `kbuild images --check`

use std::io::Read;

use anyhow::{Context as _, Result, bail};
use kbuild_images::disk::compare;
use kbuild_images::image::Image as Disk;
use kbuild_images::listing::Listing;
use kbuild_store::{Error, Graph, Store};
use serde_json::json;

use super::Builder;
use crate::cache::{Supply, Want};
use crate::cli::project::Project;
use crate::cli::{Context, lock, output};
use crate::cluster::Image;
use crate::diff::{self, Change, Difference};
use crate::lock::Input;
use crate::words::count;

/// Builds each image again in an empty store, and fails unless it comes out as the store or the
/// cache has it.
pub fn run(context: &Context, project: &Project, graph: &Graph, names: &[&str]) -> Result<()> {
    let supply = context.supply(project, graph)?;
    let builder = Builder {
        context,
        dir: &project.dir,
        cluster: &project.cluster,
        supply: &supply,
        lock: &lock::settle(context, project, &supply)?,
    };
    let (mut lines, mut found) = (Vec::new(), Vec::new());
    let images = project.cluster.images.values();
    for image in images.filter(|image| names.contains(&image.name.as_str())) {
        let name = &image.name;
        let checked = graph.repairing(|| check(&builder, project, image));
        match checked.with_context(|| format!("cannot check image/{name}"))? {
            None => output::note(&format!("image/{name} is the same when built from nothing")),
            Some(Mismatch { first, files }) => {
                let more = match files.files.len() {
                    0 | 1 => String::new(),
                    all => format!(", and {}", count(all - 1, "more file")),
                };
                lines.push(format!(
                    "image/{name} differs when built from nothing: {first}{more}"
                ));
                found.push(json!({ "name": name, "first": first, "files": files.files }));
            }
        }
    }
    if found.is_empty() {
        return Ok(());
    }
    if context.globals.json {
        // A failure to print must not hide this one.
        let _ = output::json(&json!({ "differences": found }));
    }
    bail!(
        "{}\nif a command or a package's script writes that, make it write the same each time; \
         otherwise the store or the cache holds a wrong result, and is not to be trusted",
        lines.join("\n")
    )
}

struct Mismatch {
    /// The first file that differs, or else the place on the disk.
    first: String,
    files: Difference,
}

fn check(builder: &Builder, project: &Project, image: &Image) -> Result<Option<Mismatch>> {
    let (context, graph) = (builder.context, builder.supply.graph());
    let known = builder.build(image, Want::Objects)?.1.value;
    let inputs = builder
        .lock
        .inputs_of(&image.name, crate::lock::Product::of(image))?;
    builder.supply.inputs(&inputs)?;

    let scratch = graph.store().scratch_dir()?;
    let empty = context.graph_at(scratch.path())?;
    copy(&inputs, graph, &empty)?;
    let with_no_cache = Builder {
        supply: &Supply::new(&empty, context.trust_for(project)?, None, None),
        ..*builder
    };
    let rebuilt = with_no_cache.build(image, Want::Objects)?.1.value;
    // Keeps what only the second build had to download.
    copy(&inputs, &empty, graph)?;
    mismatch((graph.store(), &known), (empty.store(), &rebuilt))
}

/// Each copy is held against the lock's hash.
fn copy(inputs: &[Input], from: &Graph, to: &Graph) -> Result<()> {
    kbuild_store::map_in_order(inputs, |input| {
        let (Some(blob), None) = (input.lookup(from)?, input.lookup(to)?) else {
            return anyhow::Ok(());
        };
        let mut file = match from.store().open_object(blob) {
            Err(Error::Damaged(_)) => return Ok(()),
            opened => opened?,
        };
        let (mut copy, mut buffer) = (to.store().writer()?, vec![0; 256 << 10]);
        while let length @ 1.. = file.read(&mut buffer)? {
            copy.append(&buffer[..length])?;
        }
        input.adopt(to, copy.finish()?).map(drop)
    })
    .map(drop)
}

/// The bytes decide, since a wrong record may claim the right ID. The listings only give a name.
fn mismatch(
    (store, known): (&Store, &Disk),
    (scratch, rebuilt): (&Store, &Disk),
) -> Result<Option<Mismatch>> {
    let is_record_right = || {
        let root = compare::first_byte((store, &known.root), (scratch, &rebuilt.root), 0)?;
        let facts = |it: &Disk| (it.id, it.root_hash.clone(), it.inventory.clone());
        anyhow::Ok(root.is_none() && facts(known) == facts(rebuilt))
    };
    let place = match compare::first_place((store, &known.disk), (scratch, &rebuilt.disk))? {
        Some(place) => place,
        None if is_record_right()? => return Ok(None),
        None => "its record, though not its disk".to_owned(),
    };
    let files = diff::images::between(
        &Listing::read(store, known.id)?,
        &Listing::read(scratch, rebuilt.id)?,
    );
    let first = files.files.first().map_or(place, |file| {
        let how = match file.change {
            Change::Added => "only in the new build".to_owned(),
            Change::Removed => "not in the new build".to_owned(),
            Change::Changed => file.details.join(", "),
        };
        format!("{} ({how})", file.path).replace(char::is_control, "\u{fffd}")
    });
    Ok(Some(Mismatch { first, files }))
}
