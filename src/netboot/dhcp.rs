//! DHCP as firmware speaks it (RFC 2131, RFC 4578, and UEFI's chapter on network boot).
//!
//! | | As the only server | Beside another |
//! |---|---|---|
//! | PXE | A lease with a file and no vendor class, which would send the firmware to port 4011 | An offer of no address with the class; then the file, on port 4011 |
//! | HTTP | A lease with the class and a URL | An offer of no address with both |

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};

use ipnet::Ipv4Net;

use super::BOOT_FILE;
use crate::cluster::{Arch, Mac};

pub const SERVER_PORT: u16 = 67;
pub const CLIENT_PORT: u16 = 68;
pub const PROXY_PORT: u16 = 4011;

const COOKIE: [u8; 4] = [99, 130, 83, 99];
const HEAD: usize = 240;
/// BOOTP's size, below which some firmware drops a packet.
const LEAST: usize = 300;
const LEASE_SECONDS: u32 = 3600;

const DISCOVER: u8 = 1;
const OFFER: u8 = 2;
const REQUEST: u8 = 3;
const ACK: u8 = 5;
const NAK: u8 = 6;

mod option {
    pub const PAD: u8 = 0;
    pub const MASK: u8 = 1;
    pub const ROUTER: u8 = 3;
    pub const WANTED_ADDRESS: u8 = 50;
    pub const LEASE_TIME: u8 = 51;
    pub const TYPE: u8 = 53;
    pub const SERVER: u8 = 54;
    pub const CLASS: u8 = 60;
    pub const FILE: u8 = 67;
    pub const ARCH: u8 = 93;
    pub const UUID: u8 = 97;
    pub const END: u8 = 255;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Pxe,
    Http,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Firmware {
    Uefi(Arch),
    Bios,
    /// By its number in IANA's list.
    Other(u16),
}

/// A discovery or request by firmware on this very link.
#[derive(Debug)]
pub struct Request {
    pub mac: Mac,
    pub way: Way,
    pub firmware: Firmware,
    head: [u8; HEAD],
    options: BTreeMap<u8, Vec<u8>>,
}

pub struct Offer {
    pub server: Ipv4Addr,
    pub http_port: u16,
    /// Absent beside another server.
    pub lease: Option<Lease>,
}

pub struct Lease {
    pub address: Ipv4Net,
    pub router: Option<Ipv4Addr>,
}

impl Way {
    fn class(self) -> &'static [u8] {
        match self {
            Self::Pxe => b"PXEClient",
            Self::Http => b"HTTPClient",
        }
    }
}

impl Firmware {
    fn of(number: u16) -> Self {
        match number {
            0 | 20 => Self::Bios,
            // RFC 4578 had 7 and 9 the wrong way round, so both are in use.
            7 | 9 | 16 => Self::Uefi(Arch::Amd64),
            11 | 19 => Self::Uefi(Arch::Arm64),
            _ => Self::Other(number),
        }
    }
}

impl Request {
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let (head, rest) = packet.split_first_chunk::<HEAD>()?;
        // A request, over Ethernet, that has made no hop and names no relay.
        if head[..4] != [1, 1, 6, 0] || head[24..28] != [0; 4] || head[236..] != COOKIE {
            return None;
        }
        let options = options(rest)?;
        matches!(options.get(&option::TYPE)?[..], [DISCOVER | REQUEST]).then_some(())?;
        let class = options.get(&option::CLASS)?;
        let way = [Way::Pxe, Way::Http]
            .into_iter()
            .find(|it| class.starts_with(it.class()))?;
        let in_class = || {
            let digits = class
                .strip_prefix(way.class())?
                .strip_prefix(b":Arch:")?
                .get(..5)?;
            str::from_utf8(digits).ok()?.parse().ok()
        };
        let number = options.get(&option::ARCH).and_then(|it| it.first_chunk());
        let number = number.map(|it| u16::from_be_bytes(*it)).or_else(in_class);
        Some(Self {
            mac: Mac(*head[28..].first_chunk()?),
            way,
            firmware: Firmware::of(number.unwrap_or(0)),
            head: *head,
            options,
        })
    }

    /// The answer to a packet that came `from` there to our `port`, and where it goes.
    pub fn answer(
        &self,
        offer: &Offer,
        from: SocketAddrV4,
        port: u16,
    ) -> Option<(Vec<u8>, SocketAddrV4)> {
        let is_discovery = self.options.get(&option::TYPE)?[..] == [DISCOVER];
        let kind = match &offer.lease {
            _ if port == PROXY_PORT => (self.way == Way::Pxe).then_some(ACK)?,
            _ if is_discovery => OFFER,
            // It is for the server that leases.
            None => return None,
            Some(_)
                if self
                    .address(option::SERVER)
                    .is_some_and(|it| it != offer.server) =>
            {
                return None;
            }
            Some(lease) => match self.address(option::WANTED_ADDRESS).unwrap_or(*from.ip()) {
                wanted if wanted == lease.address.addr() => ACK,
                _ => NAK,
            },
        };
        let to = match port {
            PROXY_PORT => from,
            _ if kind == ACK && !from.ip().is_unspecified() => from,
            _ => SocketAddrV4::new(Ipv4Addr::BROADCAST, CLIENT_PORT),
        };
        Some((self.reply(kind, offer), to))
    }

    fn address(&self, option: u8) -> Option<Ipv4Addr> {
        <[u8; 4]>::try_from(&self.options.get(&option)?[..])
            .ok()
            .map(Into::into)
    }

    fn reply(&self, kind: u8, offer: &Offer) -> Vec<u8> {
        let mut packet = vec![0; HEAD];
        // The transaction, the flags and the client's addresses.
        for kept in [1..8, 10..16, 28..44, 236..HEAD] {
            packet[kept.clone()].copy_from_slice(&self.head[kept]);
        }
        packet[0] = 2;
        let server = offer.server.octets();
        let mut options = vec![(option::TYPE, vec![kind]), (option::SERVER, server.into())];
        if kind != NAK {
            let file = match self.way {
                Way::Pxe => format!("{BOOT_FILE}\0"),
                Way::Http => format!("http://{}:{}/{BOOT_FILE}\0", offer.server, offer.http_port),
            };
            packet[20..24].copy_from_slice(&server);
            packet[108..][..file.len()].copy_from_slice(file.as_bytes());
            options.push((option::FILE, file.into()));
            if self.way == Way::Http || offer.lease.is_none() {
                options.push((option::CLASS, self.way.class().into()));
            }
            let uuid = self.options.get(&option::UUID).filter(|it| it.len() == 17);
            options.extend(uuid.map(|it| (option::UUID, it.clone())));
        }
        if let Some(Lease { address, router }) = offer.lease.as_ref().filter(|_| kind != NAK) {
            packet[16..20].copy_from_slice(&address.addr().octets());
            options.push((option::LEASE_TIME, LEASE_SECONDS.to_be_bytes().into()));
            options.push((option::MASK, address.netmask().octets().into()));
            options.extend(router.map(|it| (option::ROUTER, it.octets().into())));
        }
        for (code, value) in options {
            packet.extend([code, value.len() as u8].into_iter().chain(value));
        }
        packet.push(option::END);
        packet.resize(packet.len().max(LEAST), option::PAD);
        packet
    }
}

/// An option that comes in several parts is their sum (RFC 3396).
fn options(mut rest: &[u8]) -> Option<BTreeMap<u8, Vec<u8>>> {
    let mut all = BTreeMap::<_, Vec<u8>>::new();
    loop {
        rest = match rest {
            [] | [option::END, ..] => return Some(all),
            [option::PAD, rest @ ..] => rest,
            [code, length, rest @ ..] => {
                let (value, rest) = rest.split_at_checked((*length).into())?;
                all.entry(*code).or_default().extend(value);
                rest
            }
            [_] => return None,
        };
    }
}
