use anyhow::{Result, bail};

use super::Context;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Context, _: &Args) -> Result<()> {
    bail!("this command is not built yet")
}
