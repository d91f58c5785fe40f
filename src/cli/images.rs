use std::path::PathBuf;

use anyhow::{Result, bail};
use kbuild_store::Digest;
use serde::Serialize;

use super::Context;

#[derive(clap::Args)]
pub struct Args {}

#[derive(Serialize)]
pub(super) struct BuiltImage {
    pub name: String,
    pub id: Digest,
    pub path: PathBuf,
    pub size: u64,
    pub cached: bool,
}

pub fn run(_: &Context, _: &Args) -> Result<()> {
    bail!("kbuild images is not built yet")
}
