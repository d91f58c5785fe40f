//! The objects of this route.

use anyhow::{Result, bail};

use super::objects::{Inputs, Object};

pub fn objects(inputs: &Inputs) -> Result<Vec<Object>> {
    bail!("{} has no provider", inputs.machines.controller)
}
