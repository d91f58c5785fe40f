//! A zone's primary server, asked and updated (RFC 2136) over TCP. Every message is signed.

mod tsig;
pub mod wire;

use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};

pub use tsig::Key;

use super::{Found, Kind, Server, Set, Swap, Value};
use crate::cluster::ServerAddress;
use wire::{IN, NONE, Reader, Record, Reply};

const PATIENCE: Duration = Duration::from_secs(15);
const QUERY: u16 = 0;
const UPDATE: u16 = 5;
const CNAME: u16 = 5;
const SOA: u16 = 6;
const DNAME: u16 = 39;

const NO_ERROR: u16 = 0;
const NO_SUCH_NAME: u16 = 3;
const REFUSED: u16 = 5;
const SET_EXISTS: u16 = 7;
const SET_DIFFERS: u16 = 8;
const NOT_AUTHORITATIVE: u16 = 9;

pub struct NameServer {
    address: ServerAddress,
    zone: String,
    key: Key,
    stream: Option<TcpStream>,
}

impl NameServer {
    /// Contacts nothing yet.
    pub fn new(address: &ServerAddress, zone: &str, key: Key) -> Self {
        Self {
            address: address.clone(),
            zone: zone.to_owned(),
            key,
            stream: None,
        }
    }

    fn connect(&self) -> io::Result<TcpStream> {
        let mut result = Err(io::ErrorKind::NotFound.into());
        for address in self.address.to_string().to_socket_addrs()? {
            result = result.or_else(|_| TcpStream::connect_timeout(&address, PATIENCE));
        }
        let stream = result?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(stream)
    }

    fn send(&mut self, message: &[u8]) -> io::Result<Vec<u8>> {
        // A server may close a connection that it has answered on.
        if let Some(Ok(reply)) = self.stream.as_mut().map(|it| exchange(it, message)) {
            return Ok(reply);
        }
        let stream = self.connect()?;
        exchange(self.stream.insert(stream), message)
    }

    fn ask(&mut self, opcode: u16, about: (&str, u16), sections: [&[Record]; 2]) -> Result<Reply> {
        let id = u16::from_be_bytes(crate::secrets::random()?);
        let mut message = wire::message(id, opcode, about, sections);
        let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
        let mac = self.key.sign(&mut message, now);
        ensure!(
            message.len() <= usize::from(u16::MAX),
            "the update is too large for DNS; use shorter names"
        );
        let reply = self.send(&message).with_context(|| {
            let address = &self.address;
            format!("no answer from {address} over TCP; check `dns.server`")
        })?;
        self.key.verify(&reply, &mac)
    }
}

fn exchange(stream: &mut TcpStream, message: &[u8]) -> io::Result<Vec<u8>> {
    stream.write_all(&wire::sized(message))?;
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut reply = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut reply)?;
    Ok(reply)
}

impl Server for NameServer {
    fn read(&mut self, name: &str, kind: Kind) -> Result<Found> {
        let reply = self.ask(QUERY, (name, number(kind)), [&[], &[]])?;
        let is_moved = reply.answers.iter().any(|it| it.kind == DNAME);
        ensure!(
            reply.is_authoritative && [NO_ERROR, NO_SUCH_NAME].contains(&reply.code) && !is_moved,
            "the server does not answer for {name}; `dns.server` must be the primary server of \
             `dns.zone`, allow the key to query it, and not delegate that name"
        );
        let mut found = Found::default();
        for record in reply.answers.iter().filter(|it| it.name == name) {
            found.is_alias |= record.kind == CNAME;
            if record.kind == number(kind) {
                found.set.ttl = record.ttl;
                found.set.values.insert(value(kind, &record.data)?);
            }
        }
        Ok(found)
    }

    /// An answer does not say so, but a name beside it that nobody has gets the same. If the
    /// records are real after all, the update's prerequisites fail.
    fn is_from_wildcard(&mut self, name: &str, kind: Kind, found: &Found) -> Result<bool> {
        match name.split_once('.').filter(|_| name != self.zone) {
            Some((_, parent)) => Ok(self.read(&format!("_.{parent}"), kind)? == *found),
            None => Ok(false),
        }
    }

    fn swap(&mut self, swaps: &[Swap]) -> Result<()> {
        let (mut prerequisites, mut updates) = (Vec::new(), Vec::new());
        for swap in swaps {
            let (kind, Swap { old, new, .. }) = (number(swap.kind), swap);
            let record = |kind, class, ttl, value: Option<&Value>| Record {
                name: swap.name.clone(),
                kind,
                class,
                ttl,
                data: value.map(data).unwrap_or_default(),
            };
            prerequisites.extend(old.values.iter().map(|it| record(kind, IN, 0, Some(it))));
            if old.values.is_empty() {
                // Beside a CNAME, a server drops a new record without a word.
                prerequisites.extend([kind, CNAME].map(|kind| record(kind, NONE, 0, None)));
            }
            updates.extend(only_in(old, new).map(|it| record(kind, NONE, 0, Some(it))));
            updates.extend(only_in(new, old).map(|it| record(kind, IN, new.ttl, Some(it))));
        }
        // On a new connection it is sent only once.
        self.stream = None;
        let zone = self.zone.clone();
        let reply = self.ask(UPDATE, (&zone, SOA), [&prerequisites, &updates])?;
        match reply.code {
            NO_ERROR => Ok(()),
            SET_EXISTS | SET_DIFFERS => bail!(
                "the zone changed since it was read, or a wanted name has records that equal a \
                 wildcard's; those were left alone, so run this again, or delete them"
            ),
            REFUSED => bail!(
                "the server refused the update; let the key change A, AAAA and TXT records, as \
                 docs/dns.md shows"
            ),
            NOT_AUTHORITATIVE => bail!("{zone} is not a zone of that server; correct `dns.zone`"),
            code => bail!("the update failed with response code {code}; see the server's log"),
        }
    }
}

/// Records with another TTL are other records.
fn only_in<'a>(one: &'a Set, other: &'a Set) -> impl Iterator<Item = &'a Value> {
    (one.values.iter()).filter(move |it| one.ttl != other.ttl || !other.values.contains(*it))
}

fn number(kind: Kind) -> u16 {
    match kind {
        Kind::A => 1,
        Kind::Txt => 16,
        Kind::Aaaa => 28,
    }
}

fn data(value: &Value) -> Vec<u8> {
    match value {
        Value::Ip(IpAddr::V4(ip)) => ip.octets().into(),
        Value::Ip(IpAddr::V6(ip)) => ip.octets().into(),
        Value::Text(words) => wire::strings(words.iter().map(String::as_str)),
    }
}

fn value(kind: Kind, data: &[u8]) -> Result<Value> {
    Ok(match kind {
        Kind::A => Value::Ip(<[u8; 4]>::try_from(data)?.into()),
        Kind::Aaaa => Value::Ip(<[u8; 16]>::try_from(data)?.into()),
        Kind::Txt => {
            let (mut reader, mut words) = (Reader::new(data), Vec::new());
            while !reader.is_done() {
                words.push(reader.string()?);
            }
            Value::Text(words)
        }
    })
}
