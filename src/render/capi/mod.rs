//! The objects of this route.

pub mod config;

use anyhow::{Result, bail};

use super::objects::{Inputs, Object};

pub fn objects(inputs: &Inputs) -> Result<Vec<Object>> {
    bail!("{} has no provider", inputs.machines.controller)
}
