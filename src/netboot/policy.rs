//! Which machines get the installer, and in what order they join. Pure.

use super::dhcp::Firmware;
use crate::cluster::{Arch, Idle, Name, Role};
use crate::metal::record::{Entry, Order, Stage};

/// Why a listed machine gets no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unanswered {
    Entrusted,
    Installed,
    Wiped,
    Pinned,
    OtherHardware,
    Idle(Idle),
}

impl Unanswered {
    pub fn explain(self, host: &str) -> String {
        let why = match self {
            Self::Entrusted => "it has had its secrets, and has not reported since".into(),
            Self::Installed => "it is installed, and boots from its disk".into(),
            Self::Wiped => "it has been wiped".into(),
            Self::Pinned => "kbuild.known_hosts has its key, so it has a system".into(),
            Self::OtherHardware => "its order was given for another `mac` or `disk`".into(),
            Self::Idle(why) => format!("it is {why}"),
        };
        format!("{why}. To install it anyway: kbuild machines install {host}")
    }
}

/// The order that the machine's installer gets, if it gets one.
pub fn due(
    entry: &Entry,
    idle: Option<Idle>,
    is_pinned: bool,
) -> Result<Option<Order>, Unanswered> {
    match (entry.order, entry.stage, idle) {
        (Some(Order::Wipe), ..) => Ok(entry.order),
        // Its order is used up: the installer would erase a system, and then get no secrets.
        (_, Some(Stage::Entrusted), _) => Err(Unanswered::Entrusted),
        (Some(_), ..) => Ok(entry.order),
        (_, Some(Stage::Installed), _) => Err(Unanswered::Installed),
        (_, Some(Stage::Wiped), _) => Err(Unanswered::Wiped),
        (_, _, Some(why)) => Err(Unanswered::Idle(why)),
        _ if is_pinned => Err(Unanswered::Pinned),
        _ => Ok(None),
    }
}

/// Why this firmware cannot start an image for `arch`, with the remedy.
pub fn misfit(firmware: Firmware, arch: Arch) -> Option<String> {
    match firmware {
        Firmware::Uefi(own) if own == arch => None,
        Firmware::Uefi(own) => Some(format!(
            "it is an {own} machine, and its image is for {arch}; move it to a pool whose image has `arch = \"{own}\"`"
        )),
        Firmware::Bios => Some(
            "it boots in legacy BIOS mode; in its firmware's set-up, choose UEFI and turn off CSM"
                .into(),
        ),
        Firmware::Other(number) => Some(format!(
            "its firmware is of type {number}, and its image needs 64-bit UEFI for {arch}; check its boot mode and its MAC"
        )),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    Absent,
    /// It answers, and has never had a config.
    New,
    SetUp,
}

#[derive(Clone, Debug)]
pub struct Joiner {
    pub name: Name,
    pub role: Role,
    pub found: Found,
    /// Whether it was installed over the network, and waits to join.
    pub is_awaited: bool,
}

impl Joiner {
    fn is_ready(&self) -> bool {
        self.is_awaited && self.found == Found::New
    }
}

pub fn is_server(role: Role) -> bool {
    matches!(role, Role::Etcd | Role::ControlPlane)
}

/// The hosts of the next rollout. `all` has the awaited hosts, and every one of etcd and the control plane.
pub fn next_to_join(all: &[Joiner]) -> Vec<&Name> {
    let servers = || all.iter().filter(|it| is_server(it.role));
    // A new etcd has no quorum until most of its members run, so they begin together.
    if servers().any(Joiner::is_ready) && servers().all(|it| it.found == Found::New) {
        return servers().map(|it| &it.name).collect();
    }
    let runs = |role| {
        let mut hosts = all.iter().filter(|it| it.role == role).peekable();
        hosts.peek().is_none() || hosts.any(|it| it.found == Found::SetUp)
    };
    let is_begun = servers().any(|it| it.found == Found::SetUp);
    let rank = |host: &Joiner| match host.role {
        Role::Etcd => is_begun.then_some(0),
        Role::ControlPlane => (is_begun && runs(Role::Etcd)).then_some(1),
        Role::Worker => runs(Role::ControlPlane).then_some(2),
        Role::Bastion | Role::Plain => Some(3),
    };
    let ready = all.iter().filter(|it| it.is_ready());
    let first = ready.filter_map(|it| Some((rank(it)?, &it.name))).min();
    Vec::from_iter(first.map(|(_, name)| name))
}
