//! The one interface that is served: its addresses, its neighbours, and sockets that hear no other.

use std::ffi::{c_int, c_void};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4, TcpListener, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnet::Ipv4Net;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use serde::Deserialize;

use crate::cluster::{Invalid, Mac};

pub struct Link {
    pub name: String,
    pub(super) mtu: u16,
    /// Never empty.
    addresses: Vec<Ipv4Net>,
}

#[derive(Deserialize)]
struct Interface {
    ifname: String,
    mtu: u32,
    flags: Vec<String>,
    master: Option<String>,
    addr_info: Vec<Assigned>,
}

#[derive(Deserialize)]
struct Assigned {
    local: IpAddr,
    prefixlen: u8,
}

impl Link {
    /// Fails with [`Invalid`] if there is none of that name.
    pub fn find(name: &str) -> Result<Self> {
        let mut outputs = ["ip", "/sbin/ip"]
            .into_iter()
            .map(|ip| Command::new(ip).args(["-json", "address"]).output());
        let output = outputs
            .find_map(Result::ok)
            .context("cannot run ip; install iproute2")?;
        let all: Vec<Interface> =
            serde_json::from_slice(&output.stdout).context("`ip -json address` failed")?;
        let Some(found) = all.iter().find(|it| it.ifname == name) else {
            let names = Vec::from_iter(all.iter().map(|it| it.ifname.as_str()));
            bail!(Invalid::unknown(
                name,
                "an interface of this machine",
                &names
            ));
        };
        let addresses = Vec::from_iter(found.addr_info.iter().filter_map(|it| match it.local {
            IpAddr::V4(ip) => Ipv4Net::new(ip, it.prefixlen).ok(),
            IpAddr::V6(_) => None,
        }));
        if let Some(master) = found.master.as_ref().filter(|_| addresses.is_empty()) {
            bail!("{name} is a port of {master}; serve that instead");
        }
        let has = |flag: &str| found.flags.iter().any(|it| it == flag);
        ensure!(
            has("BROADCAST"),
            "{name} carries no broadcasts; name the interface that the machines are plugged into"
        );
        ensure!(
            has("UP"),
            "{name} is down; bring it up with `ip link set {name} up`"
        );
        ensure!(
            !addresses.is_empty(),
            "{name} has no IPv4 address; give it one on the machines' network"
        );
        Ok(Self {
            name: name.into(),
            // Firmware takes no jumbo frames.
            mtu: found.mtu.min(1500) as u16,
            addresses,
        })
    }

    /// Our own address in the subnet of `ip`.
    pub fn near(&self, ip: Ipv4Addr) -> Option<Ipv4Net> {
        self.addresses.iter().find(|it| it.contains(&ip)).copied()
    }

    pub fn first(&self) -> Ipv4Net {
        self.addresses[0]
    }

    pub(super) fn is_own(&self, ip: Ipv4Addr) -> bool {
        self.addresses.iter().any(|it| it.addr() == ip)
    }

    /// Who gets what is sent to `ip`. A client that is behind a router has none.
    pub(super) fn neighbour(&self, ip: Ipv4Addr) -> Option<Mac> {
        let (table, ip) = (
            std::fs::read_to_string("/proc/net/arp").ok()?,
            ip.to_string(),
        );
        table
            .lines()
            .find_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
                [at, _, flags, mac, _, link] if at == ip && link == self.name && flags != "0x0" => {
                    mac.parse().ok()
                }
                _ => None,
            })
    }

    pub(super) fn udp(&self, at: SocketAddrV4) -> io::Result<UdpSocket> {
        let socket = self.socket(SocketType::DGRAM)?;
        sockopt::set_socket_broadcast(&socket, true)?;
        net::bind(&socket, &at)?;
        Ok(socket.into())
    }

    pub(super) fn tcp(&self, at: SocketAddrV4) -> io::Result<TcpListener> {
        let socket = self.socket(SocketType::STREAM)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        net::bind(&socket, &at)?;
        net::listen(&socket, 128)?;
        Ok(socket.into())
    }

    #[allow(unsafe_code)]
    fn socket(&self, kind: SocketType) -> io::Result<OwnedFd> {
        // rustix lacks this option.
        unsafe extern "C" {
            fn setsockopt(
                socket: c_int,
                level: c_int,
                name: c_int,
                value: *const c_void,
                length: u32,
            ) -> c_int;
        }
        const SOL_SOCKET: c_int = 1;
        const SO_BINDTODEVICE: c_int = 25;
        let socket = net::socket_with(AddressFamily::INET, kind, SocketFlags::CLOEXEC, None)?;
        let (name, length) = (self.name.as_ptr().cast(), self.name.len() as u32);
        // SAFETY: the socket is open, and the kernel only reads the name's bytes, during the call.
        match unsafe {
            setsockopt(
                socket.as_raw_fd(),
                SOL_SOCKET,
                SO_BINDTODEVICE,
                name,
                length,
            )
        } {
            0 => Ok(socket),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// `remedy` is for a port that is taken.
    pub(super) fn explain(&self, error: &io::Error, port: &str, remedy: &str) -> anyhow::Error {
        let cause = match error.kind() {
            ErrorKind::PermissionDenied => "that takes privilege; run this as root, or with the capabilities CAP_NET_BIND_SERVICE and CAP_NET_RAW".into(),
            ErrorKind::AddrInUse => format!("another program has it, which `ss -tulpn` names; {remedy}"),
            _ => error.to_string(),
        };
        anyhow!("cannot listen on {port} of {}: {cause}", self.name)
    }
}
