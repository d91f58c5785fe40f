//! What to do, and to which disk.

use kbuild_store::Digest;

use super::drive::Drive;
use super::mark::{Holds, Mark};
use super::{Choice, Machine, Order, Ticket};

/// A disk that could be written to. What it holds is unknown if it cannot be read.
pub struct Candidate {
    pub drive: Drive,
    pub holds: Result<Holds, String>,
}

pub enum Action<'a> {
    /// With the mark of this host's that the disk has.
    Install(&'a Drive, Option<&'a Mark>),
    Keep(&'a Drive),
    Wipe(Vec<(&'a Drive, &'a Mark)>),
    /// There is nothing left to wipe.
    Leave(&'a Drive),
}

pub fn is_meant(choice: Option<&Choice>, drive: &Drive) -> bool {
    choice.map_or(drive.is_fixed, |choice| choice.matches(drive))
}

/// `stamp` tells this ticket from others. An error says why nothing may be done.
pub fn decide<'a>(
    ticket: &Ticket,
    machine: &Machine,
    choice: Option<&Choice>,
    stamp: Digest,
    all: &'a [Candidate],
) -> Result<Action<'a>, String> {
    let host = &machine.host;
    let own = |it: &'a Candidate| it.holds.as_ref().ok()?.own(&ticket.cluster, machine);
    let is_system = |it: &Candidate| matches!(it.holds, Ok(Holds::System(_)));
    let owned = Vec::from_iter(all.iter().filter_map(|it| Some((it, own(it)?))));

    // These go by the mark, since the kernel may name disks otherwise at each boot.
    let is_done = |mark: &Mark| machine.order.is_none() || mark.ticket == Some(stamp);
    if machine.order == Some(Order::Wipe) && !owned.is_empty() {
        let drives = owned.iter().map(|&(it, mark)| (&it.drive, mark));
        return Ok(Action::Wipe(drives.collect()));
    }
    if let Some(&(it, _)) = (owned.iter()).find(|(it, mark)| is_system(it) && is_done(mark)) {
        return Ok(Action::Keep(&it.drive));
    }

    let meant = Vec::from_iter(all.iter().filter(|it| is_meant(choice, &it.drive)));
    let remedy = format!("set the `disk` of {host} to one of these");
    let chosen = match (&meant[..], &machine.disk) {
        _ if all.is_empty() => {
            return Err("the image's kernel finds no disk; give it the `metal` recipe".into());
        }
        (&[only], _) => only,
        ([], None) => return Err(format!("there is no fixed disk; {remedy}")),
        (_, None) => return Err(format!("there are {} fixed disks; {remedy}", meant.len())),
        ([], Some(disk)) => return Err(format!("no disk is {disk:?}; {remedy}")),
        (_, Some(disk)) => return Err(format!("{} disks are {disk:?}; {remedy}", meant.len())),
    };
    let (drive, device) = (&chosen.drive, chosen.drive.device());
    let holds = chosen.holds.as_ref();
    let holds = holds.map_err(|cause| format!("{device} cannot be read: {cause}"))?;
    let is_empty = matches!(holds, Holds::Nothing);
    let mut beside = all.iter().filter(|it| it.drive.name != drive.name);
    let is_by_name = matches!(choice, Some(Choice::Device(_)));
    if machine.order == Some(Order::Wipe) {
        let may_be_meant = |it: &Candidate| match it.holds {
            Ok(Holds::Nothing) => false,
            Ok(_) => is_by_name && it.drive.is_fixed,
            Err(_) => true,
        };
        let is_wiped = is_empty && !beside.any(may_be_meant);
        let why =
            || format!("no disk is known to hold the system of {host}, and nothing else is wiped");
        return is_wiped.then_some(Action::Leave(drive)).ok_or_else(why);
    }
    let mut others = owned.iter().filter(|(it, _)| it.drive.name != drive.name);
    if let Some((other, _)) = others.find(|(it, _)| is_system(it)) {
        return Err(format!(
            "{} holds the system of {host}, which would start in place of one on {device}; \
             wipe it first, or set the `disk` of {host} to it",
            other.drive.device()
        ));
    }
    let destroys = !is_empty && own(chosen).is_none();
    if destroys && machine.order != Some(Order::Overwrite) {
        let order = match ticket.server {
            Some(_) => format!("run `kbuild machines install {host} --overwrite`"),
            None => format!("make the installer with `--overwrite {host}`"),
        };
        return Err(format!("{device} {holds}; to destroy that, {order}"));
    }
    let has_id = !(drive.serial.is_empty() && drive.wwn.is_empty());
    if destroys && is_by_name && beside.any(|it| it.drive.is_fixed) && (has_id || !owned.is_empty())
    {
        return Err(format!(
            "{device} {holds}, and which disk gets that name differs from boot to boot; \
             to overwrite it, set the `disk` of {host} to its `serial=` or `wwn=`"
        ));
    }
    if drive.sector != 512 {
        let sector = drive.sector;
        return Err(format!(
            "{device} has sectors of {sector} bytes, and images need 512; \
             format it so, or choose another disk"
        ));
    }
    if drive.size < ticket.image.size {
        return Err(format!(
            "{device} has {} MiB, and the image needs {}; lower its `disk_size`, or choose another disk",
            drive.size >> 20,
            ticket.image.size >> 20
        ));
    }
    Ok(Action::Install(drive, own(chosen)))
}
