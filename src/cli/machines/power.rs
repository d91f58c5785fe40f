//! `kbuild machines power` and `boot`

use anyhow::{Context as _, Result, anyhow, bail};
use serde_json::json;

use super::{insist, listed, print};
use crate::cli::plan::{Reach, secrets};
use crate::cli::project::Project;
use crate::cli::{Context, Exit, output};
use crate::cluster::SecretName;
use crate::metal::redfish::{Device, Login, System};
use crate::metal::verbs::Listed;
use crate::secrets::{Editor, Name};

#[derive(clap::Args)]
pub struct Args {
    /// A listed machine that has a `bmc`
    machine: String,
    /// What to do
    #[arg(value_enum, default_value_t)]
    action: Action,
    /// Cut the power or reset it, without asking its system to shut down
    #[arg(long)]
    hard: bool,
    /// Even if etcd or the API stops with it
    #[arg(long)]
    force: bool,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
enum Action {
    #[default]
    Status,
    On,
    Off,
    Restart,
}

#[derive(clap::Args)]
pub struct BootArgs {
    /// A listed machine that has a `bmc`
    machine: String,
    /// The device for its next boot alone
    #[arg(value_enum)]
    device: Device,
}

fn login(context: &Context, project: &Project, secret: &SecretName) -> Result<Login> {
    let name = Name::of_user(secret);
    let shown = name.for_user().unwrap_or(name.as_str());
    let remedy = format!("give USER:PASSWORD to `kbuild secret set {shown}`");
    if secrets(project)?.get(&name).is_none() {
        bail!("secret {shown} is not set; {remedy}");
    }
    let value = Editor::open(project.access(), context.progress())?.reveal(&name)?;
    Login::parse(&value).with_context(|| format!("secret {shown} is no login; {remedy}"))
}

pub fn with_bmc<T>(
    context: &Context,
    project: &Project,
    machine: Listed,
    act: impl FnOnce(&System) -> Result<T>,
) -> Result<T> {
    let (name, metal) = (machine.name(), &machine.host.metal);
    let Some(address) = &metal.bmc else {
        bail!(Exit::WrongCall(format!(
            "{name} has no `bmc`; give it one in the spec or the inventory"
        )));
    };
    if context.globals.offline {
        bail!(Exit::WrongCall("no BMC is reached with --offline".into()));
    }
    let secret = metal.bmc_credentials.as_ref();
    let login = secret.map(|it| login(context, project, it)).transpose()?;
    if login.is_some() && address.starts_with("http:") {
        output::warning(&format!(
            "the login goes to the BMC of {name} unencrypted; use https in `bmc`"
        ));
    }
    let system = System::find(address, login, metal.bmc_certificates.as_deref());
    let system = system.and_then(|it| check_owner(project, machine, &it).map(|()| it));
    (system.and_then(|system| act(&system)))
        .with_context(|| format!("the BMC of {name}, at {}", address.as_str()))
}

/// A BMC may list only some of its machine's ports, so only another's MAC counts against it.
fn check_owner(project: &Project, machine: Listed, system: &System) -> Result<()> {
    let macs = system.macs();
    let has_one = |it: &Listed| it.host.metal.macs.iter().any(|mac| macs.contains(mac));
    match Listed::all(&project.cluster).find(has_one) {
        Some(other) if !has_one(&machine) => bail!(
            "its machine has a MAC of {}; correct `bmc` or `mac` for the two",
            other.name()
        ),
        _ => Ok(()),
    }
}

pub fn run(context: &Context, project: &Project, args: &Args) -> Result<()> {
    let machine = listed::find(project, &args.machine)?;
    let (name, action) = (machine.name(), args.action);
    let stops = matches!(action, Action::Off | Action::Restart);
    if args.hard && !stops {
        bail!(Exit::WrongCall("--hard is for `off` and `restart`".into()));
    }
    let before = with_bmc(context, project, machine, System::power)?;
    if stops && before != "off" {
        let verb = match action {
            Action::Off => "turn off",
            _ => "restart",
        };
        insist(context, &format!("Really {verb} {name}, with no drain?"))?;
        if machine.is_server() && machine.idle.is_none() && !args.force {
            let fleet = Reach::default().fleet(context, project)?;
            (fleet.check_stopping(machine))
                .map_err(|why| anyhow!("{why:#}; pass --force to {verb} it all the same"))?;
        }
    }
    let ask = |act: &dyn Fn(&System) -> Result<bool>| with_bmc(context, project, machine, act);
    let (is_asked, doing) = match action {
        Action::Status => (false, ""),
        Action::On => (ask(&System::turn_on)?, "being turned on"),
        Action::Off => (ask(&|it| it.turn_off(args.hard))?, "being turned off"),
        Action::Restart => (ask(&|it| it.restart(args.hard))?, "being restarted"),
    };
    let report = json!({ "machine": name, "action": action, "power": before, "changed": is_asked });
    let state = if is_asked { doing } else { before };
    print(context, report, &format!("{name} is {state}."))
}

pub fn boot(context: &Context, project: &Project, args: &BootArgs) -> Result<()> {
    let (machine, device) = (listed::find(project, &args.machine)?, args.device);
    with_bmc(context, project, machine, |it| it.boot_next_from(device))?;
    let name = machine.name();
    let said = format!("The next boot of {name} is set; `kbuild machines power` restarts it.");
    print(context, json!({ "machine": name, "device": device }), &said)
}
