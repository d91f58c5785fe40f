//! `[kubernetes]`.

use super::Files;
use super::reader::Table;
use crate::kubernetes::Options;

pub fn options(table: &mut Table, _: &dyn Files) -> Options {
    Options {
        pod_network: table.or("pod_network", true),
    }
}
