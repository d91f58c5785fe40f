//! A pool's keys on how its machines come by a new image.

use super::reader::{At, Table};
use crate::cluster::{MaxSurge, Replacing, Role, Span, Update};

/// `Some` for a group of the spec's cloud.
pub fn read(table: &mut Table, role: Option<Role>, is_group: bool) -> Option<Replacing> {
    let surge = table.optional::<At<MaxSurge>>("max_surge");
    let timeout = table.optional::<At<Span>>("start_timeout");
    if !is_group {
        let places = [surge.map(|it| it.place), timeout.map(|it| it.place)];
        for place in places.into_iter().flatten() {
            place.refuse(
                "this key is for a pool that the spec's `[cloud]` runs in a scaling group",
                "remove it; a controller's pool has `machines.max_surge`",
            );
        }
        return None;
    }
    let is_server = matches!(role, Some(Role::ControlPlane | Role::Etcd));
    if let Some(surge) = surge.as_ref().filter(|it| is_server && it.value.of(1) > 0) {
        let cause = "control-plane and etcd machines are replaced with no spare beside them";
        surge.place.warn(cause, "remove it");
    }
    let surge = surge.map_or(MaxSurge::Count(1), |it| it.value);
    Some(Replacing {
        max_surge: if is_server { MaxSurge::Count(0) } else { surge },
        start_timeout: timeout.map_or(Span::minutes(15), |it| it.value),
    })
}

/// Whether it is a pool that pulls, and takes its images that way too.
pub fn is_in_place(
    table: &mut Table,
    role: Option<Role>,
    is_group: bool,
    is_managed: bool,
) -> bool {
    let Some(At { value, place }) = table.optional::<At<Update>>("update") else {
        return false;
    };
    let replace = "write `update = \"replace\"`; configs are changed in place either way";
    let (cause, remedy) = match (value, table.has("count") || is_group) {
        (Update::Replace, true) | (Update::InPlace, false) => return false,
        (Update::Replace, false) => (
            "kbuild cannot replace a host that the spec lists",
            "remove it",
        ),
        _ if is_managed => (
            "a controller replaces these machines for a new image",
            replace,
        ),
        _ if matches!(role, Some(Role::ControlPlane | Role::Etcd)) => (
            "control-plane and etcd machines that pull cannot take an image in place",
            replace,
        ),
        _ if !table.has("image") => (
            "only a kbuild image is updated in place, and this pool has none",
            "give the pool an `image`, or remove this key",
        ),
        _ => return true,
    };
    place.refuse(cause, remedy);
    false
}
