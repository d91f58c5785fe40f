//! A machine's power and next boot device, through its BMC's `ComputerSystem`.

mod service;
mod tls;

use anyhow::{Context, Result, bail, ensure};
use reqwest::Url;
use serde_json::{Value, json};

pub use service::Login;
use service::{Reply, Service, WORKING, items};

use crate::cluster::Mac;
use crate::converge::api::persist;

const ROOT: &str = "/redfish/v1";
const TARGET: &str = "BootSourceOverrideTarget";
const ENABLED: &str = "BootSourceOverrideEnabled";
const MODE: &str = "BootSourceOverrideMode";
const MAX_PORTS: usize = 32;
const HTTP_URI: &str = "HttpBootUri";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Device {
    /// PXE
    Network,
    /// UEFI's HTTP boot, from where DHCP says
    Http,
    Disk,
    Cd,
    Usb,
}

impl Device {
    fn target(self) -> &'static str {
        match self {
            Self::Network => "Pxe",
            Self::Http => "UefiHttp",
            Self::Disk => "Hdd",
            Self::Cd => "Cd",
            Self::Usb => "Usb",
        }
    }
}

pub struct System {
    service: Service,
    url: Url,
}

impl System {
    /// `address` is that of a system, or of a service that has just one.
    pub fn find(address: &str, login: Option<Login>, certificates: Option<&[u8]>) -> Result<Self> {
        let service = Service::new(address, login, certificates)?;
        let given = service.address.clone();
        let url = match given.path().trim_end_matches('/') {
            "" | "/redfish" | ROOT | "/redfish/v1/Systems" => only_system(&service)?,
            _ => given,
        };
        Ok(Self { service, url })
    }

    fn read(&self) -> Result<Reply> {
        self.service.get(&self.url)
    }

    /// Those of its ports that the BMC tells of.
    pub fn macs(&self) -> Vec<Mac> {
        let linked = |from: &Reply, link: &Value| self.service.linked(from, link).ok().flatten();
        let ports = self.read().ok();
        let Some(ports) = ports.and_then(|it| linked(&it, &it.body["EthernetInterfaces"])) else {
            return Vec::new();
        };
        let members = items(&ports.body["Members"]).take(MAX_PORTS);
        let macs = members
            .filter_map(|link| linked(&ports, link))
            .flat_map(|port| {
                ["PermanentMACAddress", "MACAddress"]
                    .map(|key| port.body[key].as_str()?.parse().ok())
            });
        macs.flatten().collect()
    }

    /// `on`, `off`, `powering-on`, `powering-off`, `paused` or `unknown`.
    pub fn power(&self) -> Result<&'static str> {
        Ok(power_of(&self.read()?))
    }

    /// These three say whether there was anything to ask for. Some BMCs refuse what is done already.
    pub fn turn_on(&self) -> Result<bool> {
        let system = self.read()?;
        let types: &[_] = match power_of(&system) {
            "on" | "powering-on" => return Ok(false),
            "off" => &["On", "ForceOn", "PushPowerButton"],
            _ => &["On", "ForceOn"],
        };
        self.reset(&system, types).map(|()| true)
    }

    pub fn turn_off(&self, is_hard: bool) -> Result<bool> {
        let system = self.read()?;
        let types: &[_] = match (power_of(&system), is_hard) {
            ("off", _) | ("powering-off", false) => return Ok(false),
            (_, true) => &["ForceOff"],
            ("on", false) => &["GracefulShutdown", "PushPowerButton"],
            (_, false) => &["GracefulShutdown"],
        };
        self.reset(&system, types).map(|()| true)
    }

    /// One that is off is turned on.
    pub fn restart(&self, is_hard: bool) -> Result<bool> {
        let system = self.read()?;
        let types: &[_] = match is_hard {
            true => &["ForceRestart", "PowerCycle"],
            false => &["GracefulRestart"],
        };
        let can_restart = choose(&self.reset_types(&system)?, types).is_some();
        if can_restart && !matches!(power_of(&system), "off" | "powering-off") {
            return self.reset(&system, types).map(|()| true);
        }
        self.turn_off(is_hard)?;
        persist(WORKING, || match self.power()? {
            "off" => Ok(()),
            power => bail!("it has not gone off, so as to start again; its power is {power}"),
        })?;
        self.turn_on()
    }

    /// Empty if the BMC does not say.
    fn reset_types(&self, system: &Reply) -> Result<Vec<String>> {
        let action = reset_action(system);
        let own = texts(&action["ResetType@Redfish.AllowableValues"]);
        if !own.is_empty() {
            return Ok(own);
        }
        let info = (self.service).linked(system, &action["@Redfish.ActionInfo"])?;
        let mut parameters = info.iter().flat_map(|it| items(&it.body["Parameters"]));
        let parameter = parameters.find(|it| it["Name"] == "ResetType");
        Ok(parameter.map_or(own, |it| texts(&it["AllowableValues"])))
    }

    /// With the first of `types` that the BMC has.
    fn reset(&self, system: &Reply, types: &[&str]) -> Result<()> {
        let target = reset_action(system)["target"].as_str();
        let target = target.context("it has no action that sets the power; check `bmc`")?;
        let chosen = self.require(&self.reset_types(system)?, types)?;
        let url = self.service.follow(&system.url, target)?;
        self.service.post(&url, &json!({ "ResetType": chosen }))
    }

    fn require<'a>(&self, allowed: &[String], wanted: &[&'a str]) -> Result<&'a str> {
        choose(allowed, wanted).with_context(|| {
            let allowed = self.service.quote(&allowed.join(", "));
            format!("it offers no {}, but only {allowed}", wanted.join(" or "))
        })
    }

    /// For one boot. It restarts nothing.
    pub fn boot_next_from(&self, device: Device) -> Result<()> {
        let system = self.read()?;
        let boot = &system.body["Boot"];
        ensure!(boot.is_object(), "it has no boot settings; check `bmc`");
        let mut wanted = vec![(TARGET, device.target()), (ENABLED, "Once")];
        // kbuild's installer is a UEFI program. A mode that is right may well be read-only.
        if matches!(device, Device::Network | Device::Http) && boot[MODE] == "Legacy" {
            wanted.push((MODE, "UEFI"));
        }
        for (name, value) in &wanted {
            let allowed = texts(&boot[format!("{name}@Redfish.AllowableValues")]);
            self.require(&allowed, &[value])?;
        }
        let mut wanted = Vec::from_iter(wanted.into_iter().map(|(name, it)| (name, json!(it))));
        // One that is left from before would win over DHCP's.
        if device == Device::Http && boot[HTTP_URI].as_str().is_some_and(|it| !it.is_empty()) {
            wanted.push((HTTP_URI, Value::Null));
        }
        let link = &system.body["@Redfish.Settings"]["SettingsObject"];
        let settings = self.service.linked(&system, link)?;
        let (deferred, direct): (Vec<_>, Vec<_>) = wanted
            .into_iter()
            .partition(|(name, _)| (settings.iter()).any(|it| it.body["Boot"].get(name).is_some()));
        for (resource, properties) in [(settings.as_ref(), deferred), (Some(&system), direct)] {
            if let Some(resource) = resource.filter(|_| !properties.is_empty()) {
                (self.service).patch(resource, "Boot", &Value::from_iter(properties))?;
            }
        }
        Ok(())
    }
}

fn only_system(service: &Service) -> Result<Url> {
    let root = service.get(&service.follow(&service.address, &format!("{ROOT}/"))?)?;
    let systems = service.linked(&root, &root.body["Systems"])?;
    let systems = systems.context("it has no systems; check `bmc`")?;
    let members = items(&systems.body["Members"]).filter_map(|it| it["@odata.id"].as_str());
    let members = members.map(|link| service.follow(&systems.url, link));
    let members = members.collect::<Result<Vec<_>>>()?;
    let has_more = systems.body["Members@odata.nextLink"].is_string();
    match &members[..] {
        [] => bail!("it has no systems; check `bmc`"),
        [only] if !has_more => Ok(only.clone()),
        several => bail!(
            "it has several systems; set `bmc` to one of {}{}",
            service.quote(&Vec::from_iter(several.iter().map(Url::as_str)).join(", ")),
            if has_more { " and more" } else { "" }
        ),
    }
}

fn reset_action(system: &Reply) -> &Value {
    &system.body["Actions"]["#ComputerSystem.Reset"]
}

fn power_of(system: &Reply) -> &'static str {
    match system.body["PowerState"].as_str() {
        Some("On") => "on",
        Some("Off") => "off",
        Some("PoweringOn") => "powering-on",
        Some("PoweringOff") => "powering-off",
        Some("Paused") => "paused",
        _ => "unknown",
    }
}

fn texts(list: &Value) -> Vec<String> {
    Vec::from_iter(items(list).filter_map(Value::as_str).map(String::from))
}

/// With none `allowed`, the BMC has not said, and the first is tried.
fn choose<'a>(allowed: &[String], wanted: &[&'a str]) -> Option<&'a str> {
    let is_allowed = |one: &&str| allowed.is_empty() || allowed.iter().any(|it| it == one);
    wanted.iter().copied().find(is_allowed)
}
