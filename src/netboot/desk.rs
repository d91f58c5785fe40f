//! Each machine's boot, from the offer to its last report, and what the record says of it.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail};
use aws_lc_rs::constant_time::verify_slices_are_equal;
use ipnet::Ipv4Net;
use kbuild_agent::install::{Report, Server};
use kbuild_store::Store;

use super::dhcp::{self, Lease, Offer, Way};
use super::http::Refusal;
use super::{Event, Kind, Link, Listed, Roll, policy};
use crate::cluster::{Host, Mac, Name};
use crate::metal::installer::{self, Installer, Program};
use crate::metal::record::{Order, Record, Stage};
use crate::metal::seed::{self, HostKey};
use crate::remote::{Pinned, repin};
use crate::secrets;

pub(super) const SESSIONS: &str = "install";

/// How far a machine has come in this run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Installing,
    /// It starts from its disk, and has yet to join.
    Starting,
    Done,
    Failed,
}

pub struct Desk {
    pub(super) link: Link,
    pub(super) store: Store,
    pub(super) http_port: u16,
    leases: bool,
    roll: Mutex<Arc<Roll>>,
    state: Mutex<State>,
    tell: Box<dyn Fn(Event) + Send + Sync>,
}

#[derive(Default)]
struct State {
    boots: BTreeMap<Name, Boot>,
    phases: BTreeMap<Name, Phase>,
    is_stale: bool,
}

/// A listed machine's interface, at the address that it has for now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Client {
    pub mac: Mac,
    pub ip: Ipv4Addr,
}

/// A machine has one at a time, so a new token ends the last.
struct Boot {
    token: String,
    client: Client,
    order: Option<Order>,
    installer: Arc<Installer>,
    /// Until the installer is heard from, since firmware asks for it more than once.
    program: Option<Program>,
    is_entrusted: bool,
    is_over: bool,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Desk {
    pub fn new(
        link: Link,
        store: Store,
        http_port: u16,
        leases: bool,
        roll: Roll,
        tell: impl Fn(Event) + Send + Sync + 'static,
    ) -> Self {
        Self {
            link,
            store,
            http_port,
            leases,
            roll: Mutex::new(roll.into()),
            state: Mutex::default(),
            tell: Box::new(tell),
        }
    }

    pub fn roll(&self) -> Arc<Roll> {
        lock(&self.roll).clone()
    }

    pub fn set_roll(&self, roll: Roll) {
        let mut state = lock(&self.state);
        *lock(&self.roll) = roll.into();
        state.boots.values_mut().for_each(|it| it.program = None);
        state.is_stale = false;
    }

    /// Says whether the roll lags behind the spec. No order goes out then: it may be meant for another disk.
    pub fn set_stale(&self, is_stale: bool) {
        lock(&self.state).is_stale = is_stale;
    }

    pub fn phases(&self) -> BTreeMap<Name, Phase> {
        lock(&self.state).phases.clone()
    }

    /// Moves a machine on, unless it has begun another installation meanwhile.
    pub fn advance(&self, host: &Name, to: Phase) {
        let mut state = lock(&self.state);
        let phase = state.phases.entry(host.clone()).or_insert(to);
        if *phase != Phase::Installing {
            *phase = to;
        }
    }

    /// Waits for any change to the record, and lets no other begin while the result lives.
    pub fn close(&self) -> impl Sized {
        lock(&self.state)
    }

    pub fn tell(&self, kind: Kind, host: Option<&str>, text: impl Into<String>) {
        (self.tell)(Event::new(kind, host, text));
    }

    /// Why the machine cannot be leased its own address here, if that is asked for.
    pub fn lease(&self, one: Listed) -> Result<Option<Lease>> {
        if !self.leases {
            return Ok(None);
        }
        let (address, link) = (&one.host.address, &self.link.name);
        let Some((ip, net)) = one.ipv4().and_then(|ip| Some((ip, self.link.near(ip)?))) else {
            bail!(
                "{address} is in no IPv4 subnet of {link}, so it cannot be leased; give {link} an address there, or serve beside a DHCP server"
            );
        };
        if self.link.is_own(ip) {
            bail!("{ip} is the address of {link} itself; change one of them");
        }
        let router = one.host.metal.gateway.and_then(|it| match it {
            std::net::IpAddr::V4(it) => Some(it),
            std::net::IpAddr::V6(_) => None,
        });
        let address = Ipv4Net::new(ip, net.prefix_len())?;
        Ok(Some(Lease {
            address,
            router: router.filter(|it| net.contains(it)),
        }))
    }

    /// Fails with the reason that the machine gets no answer.
    fn order(roll: &Roll, host: &Host) -> Result<Option<Order>> {
        roll.dues()?(host).map_err(|why| anyhow::Error::msg(why.explain(&host.name)))
    }

    fn or_unanswered<T>(&self, host: &Host, result: Result<T>) -> Option<T> {
        let tell = |error: &anyhow::Error| {
            self.tell(
                Kind::Unanswered,
                Some(&host.name),
                format!("gets no answer: {error:#}"),
            )
        };
        result.inspect_err(tell).ok()
    }

    pub(super) fn offer(&self, request: &dhcp::Request) -> Option<Offer> {
        let (roll, mac) = (self.roll(), request.mac);
        let Some(one) = roll.find(mac) else {
            let text = format!(
                "{mac} gets no answer: it is no selected host's `mac`, in a pool with an image"
            );
            self.tell(Kind::Unlisted, None, text);
            return None;
        };
        let lease = Self::order(&roll, one.host).and_then(|_| {
            policy::misfit(request.firmware, one.installer.arch())
                .map_or_else(|| self.lease(one), |why| bail!(why))
        });
        let lease = self.or_unanswered(one.host, lease)?;
        let way = if request.way == Way::Pxe {
            "PXE"
        } else {
            "HTTP boot"
        };
        self.tell(
            Kind::Offered,
            Some(&one.host.name),
            format!("asks by {way} from {mac}"),
        );
        let near = one.ipv4().and_then(|ip| self.link.near(ip));
        let server = near.unwrap_or(self.link.first()).addr();
        Some(Offer {
            server,
            http_port: self.http_port,
            lease,
        })
    }

    /// The listed machine that is at `ip`, and its name.
    pub(super) fn client(&self, ip: Ipv4Addr) -> Option<(Client, Name)> {
        let mac = self.link.neighbour(ip)?;
        Some((Client { mac, ip }, self.roll().find(mac)?.host.name.clone()))
    }

    /// The machine's own installer, if it is due for one.
    pub(super) fn program(&self, client: Client) -> Option<Program> {
        let roll = self.roll();
        let one = roll.find(client.mac)?;
        self.or_unanswered(one.host, self.begin(&roll, one, client))
    }

    fn begin(&self, roll: &Roll, one: Listed, client: Client) -> Result<Program> {
        let (mut state, name) = (lock(&self.state), &one.host.name);
        let order = Self::order(roll, one.host)?;
        if order.is_some() && state.is_stale {
            bail!("its order waits until the changed spec has been read, and its images are built");
        }
        let is_same = |it: &&Boot| {
            (it.client, it.order) == (client, order) && Arc::ptr_eq(&it.installer, one.installer)
        };
        if let Some(program) = state
            .boots
            .get(name)
            .filter(is_same)
            .and_then(|it| it.program.clone())
        {
            return Ok(program);
        }
        let own = self.link.near(client.ip).with_context(|| {
            format!(
                "{} is in no subnet of {}; give that an address there",
                client.ip, self.link.name
            )
        })?;
        let token = hex::encode(secrets::random::<24>()?);
        let server = Server {
            url: format!(
                "http://{}:{}/{SESSIONS}/{token}",
                own.addr(),
                self.http_port
            ),
            mac: client.mac.to_string(),
            address: Ipv4Net::new(client.ip, own.prefix_len())?.into(),
            gateway: None,
        };
        let mut machine = installer::machine(one.host, order, None);
        machine.order_id = Record::read(&roll.places.record_dir)?.of(name).order_id;
        let program = one.installer.program(&roll.cluster, machine, server)?;
        let boot = Boot {
            token,
            client,
            order,
            installer: one.installer.clone(),
            program: Some(program.clone()),
            is_entrusted: false,
            is_over: false,
        };
        state.boots.insert(name.clone(), boot);
        state.phases.insert(name.clone(), Phase::Installing);
        Ok(program)
    }

    /// Runs `act` for the installer that was given `token`, if that is who asks.
    fn attend<T>(
        &self,
        client: Client,
        token: &str,
        act: impl FnOnce(&Roll, Listed, &mut Boot, &mut Phase) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let roll = self.roll();
        let unknown = || {
            Refusal::forbidden(
                "its token is not that of this machine's latest boot; restart the machine",
            )
        };
        let one = roll.find(client.mac).ok_or_else(unknown)?;
        let (mut state, name) = (lock(&self.state), &one.host.name);
        let State { boots, phases, .. } = &mut *state;
        let is_its = |boot: &&mut Boot| {
            boot.client == client
                && verify_slices_are_equal(boot.token.as_bytes(), token.as_bytes()).is_ok()
        };
        let boot = boots.get_mut(name).filter(is_its).ok_or_else(unknown)?;
        boot.program = None;
        act(
            &roll,
            one,
            boot,
            phases.entry(name.clone()).or_insert(Phase::Installing),
        )
    }

    pub(super) fn image(
        &self,
        client: Client,
        token: &str,
        id: &str,
    ) -> Result<Arc<Installer>, Refusal> {
        self.attend(client, token, |roll, one, boot, _| {
            let order = Self::order(roll, one.host).map_err(forbidden)?;
            boot.check(order).map_err(forbidden)?;
            let is_its = boot.installer.id().to_string() == id;
            is_its
                .then(|| boot.installer.clone())
                .ok_or_else(Refusal::not_found)
        })
    }

    /// Sealed to `key`. The record says so before they leave.
    pub(super) fn secrets(
        &self,
        client: Client,
        token: &str,
        key: &[u8],
    ) -> Result<Vec<u8>, Refusal> {
        self.attend(client, token, |roll, Listed { pool, host, .. }, boot, _| {
            if boot.is_entrusted || boot.order == Some(Order::Wipe) {
                return Err(Refusal::forbidden(
                    "secrets are handed out once, for an installation",
                ));
            }
            let places = &roll.places;
            let host_key = HostKey::generate().map_err(trouble)?;
            let seed = seed::of(&roll.cluster, pool, host, Some(&host_key)).map_err(trouble)?;
            let sealed = seed
                .seal(key)
                .map_err(|error| Refusal::bad(format!("{error:#}")))?;
            let entrust = |record: &mut Record| {
                let due = roll.due(record, &Pinned::read(&places.known_hosts)?, host);
                boot.check(due.map_err(|why| anyhow::Error::msg(why.explain(&host.name)))?)?;
                let entry = record.entry(&host.name);
                (entry.stage, entry.image) = (Some(Stage::Entrusted), Some(boot.installer.id()));
                Ok(())
            };
            Record::update(&places.record_dir, entrust).map_err(forbidden)?;
            boot.is_entrusted = true;
            repin(
                &places.known_hosts,
                &roll.alias(host),
                Some(&host_key.public),
            )
            .map_err(trouble)?;
            self.tell(
                Kind::Entrusted,
                Some(&host.name),
                "gets its secrets; its host key is pinned",
            );
            Ok(sealed)
        })
    }

    pub(super) fn report(&self, client: Client, token: &str, body: &[u8]) -> Result<(), Refusal> {
        self.attend(client, token, |roll, Listed { host, .. }, boot, phase| {
            let report = Report::parse(body).map_err(|_| Refusal::bad("this is no report"))?;
            // The last report comes again if our answer was lost.
            if boot.is_over {
                return Ok(());
            }
            let (kind, next) = match (&report, boot.order) {
                (Report::Progress { .. }, _) => (Kind::Progress, Phase::Installing),
                (Report::Installed { .. }, _) if boot.is_entrusted => {
                    (Kind::Installed, Phase::Starting)
                }
                (Report::Kept { .. }, _) => (Kind::Kept, Phase::Starting),
                (Report::Wiped { .. }, Some(Order::Wipe)) => (Kind::Wiped, Phase::Done),
                (Report::Refused { .. }, _) => (Kind::Refused, Phase::Failed),
                (Report::Failed { .. }, _) => (Kind::Failed, Phase::Failed),
                _ => {
                    return Err(Refusal::bad(
                        "the report does not fit what this machine was given",
                    ));
                }
            };
            record_outcome(roll, host, kind).map_err(trouble)?;
            (*phase, boot.is_over) = (next, next != Phase::Installing);
            // An error of the installer's may quote its URL.
            self.tell(
                kind,
                Some(&host.name),
                report.to_string().replace(&boot.token, "TOKEN"),
            );
            Ok(())
        })
    }

    /// For a machine that has logged us in with its new key, in case its last report was lost.
    pub fn confirm(&self, roll: &Roll, host: &Host) -> Result<()> {
        let mut state = lock(&self.state);
        record_outcome(roll, host, Kind::Installed)?;
        if let Some(boot) = state
            .boots
            .get_mut(&host.name)
            .filter(|it| it.is_entrusted && !it.is_over)
        {
            boot.is_over = true;
            state.phases.insert(host.name.clone(), Phase::Starting);
        }
        Ok(())
    }

    /// Whether its installer has had its secrets, and so may have finished without a word.
    pub fn is_entrusted(&self, host: &Name) -> bool {
        lock(&self.state)
            .boots
            .get(host)
            .is_some_and(|it| it.is_entrusted)
    }
}

impl Boot {
    fn check(&self, order: Option<Order>) -> Result<()> {
        match self.is_over || order != self.order {
            true => bail!("its order has changed, or has been carried out; restart the machine"),
            false => Ok(()),
        }
    }
}

/// An order that was given meanwhile stays.
fn record_outcome(roll: &Roll, host: &Host, outcome: Kind) -> Result<()> {
    if outcome == Kind::Wiped {
        repin(&roll.places.known_hosts, &roll.alias(host), None)?;
    }
    Record::update(&roll.places.record_dir, |record| {
        let entry = record.entry(&host.name);
        match outcome {
            Kind::Installed if entry.stage == Some(Stage::Entrusted) => {
                entry.stage = Some(Stage::Installed);
                entry.order.take_if(|it| *it != Order::Wipe);
            }
            Kind::Kept => entry.stage = Some(Stage::Installed),
            Kind::Wiped => {
                (entry.stage, entry.image) = (Some(Stage::Wiped), None);
                entry.order.take_if(|it| *it == Order::Wipe);
            }
            _ => {}
        }
        Ok(())
    })
}

fn forbidden(error: anyhow::Error) -> Refusal {
    Refusal::forbidden(format!("{error:#}"))
}

fn trouble(error: anyhow::Error) -> Refusal {
    Refusal("500 Internal Server Error", format!("{error:#}"))
}
