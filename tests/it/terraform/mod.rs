//! `render terraform` on AWS.

mod full;
mod refused;
mod rendered;
mod rights;

const EXAMPLE: &str = include_str!("../../../examples/aws/kbuild.toml");
const PUBLIC: &str = include_str!("public.toml");
const SHARED: &str = include_str!("shared.toml");
