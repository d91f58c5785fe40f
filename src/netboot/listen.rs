//! The sockets, and a thread for each of them and for each transfer.

use std::collections::BTreeMap;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use kbuild_agent::install::{IMAGE, REPORT, SECRETS};

use super::desk::{Client, SESSIONS, lock};
use super::http::{self, Refusal};
use super::tftp::{self, Step, Transfer};
use super::{BOOT_FILE, Desk, Kind, Link, dhcp};
use crate::cluster::Name;

const LARGEST_PACKET: usize = 1500;
/// Of TFTP transfers and HTTP connections together.
const MOST_FOR_ONE: usize = 8;
const MOST_IN_ALL: usize = 512;
/// For a whole request.
const READ_PATIENCE: Duration = Duration::from_secs(30);
/// For any progress. An installer reads no faster than its disk writes.
const WRITE_PATIENCE: Duration = Duration::from_secs(120);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(200);

pub struct Sockets {
    dhcp: Vec<(u16, UdpSocket)>,
    tftp: UdpSocket,
    http: TcpListener,
}

/// How many transfers each machine has under way.
#[derive(Default)]
pub struct Load(Mutex<BTreeMap<Name, usize>>);

struct Slot(Arc<Load>, Name);

impl Load {
    pub fn is_idle(&self) -> bool {
        lock(&self.0).is_empty()
    }

    /// Past a limit the work is dropped, and the client tries again.
    fn spawn(self: &Arc<Self>, host: Name, work: impl FnOnce(&Name) + Send + 'static) {
        let mut all = lock(&self.0);
        if all.get(&host) >= Some(&MOST_FOR_ONE) || all.values().sum::<usize>() >= MOST_IN_ALL {
            return;
        }
        *all.entry(host.clone()).or_default() += 1;
        drop(all);
        let slot = Slot(self.clone(), host);
        let _ = thread::Builder::new().spawn(move || {
            let slot = slot;
            work(&slot.1);
        });
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut all = lock(&self.0.0);
        if let Some(count @ 2..) = all.remove(&self.1) {
            all.insert(self.1.clone(), count - 1);
        }
    }
}

impl Sockets {
    pub fn open(link: &Link, http_port: u16, leases: bool) -> Result<Self> {
        let any = |port| SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port);
        let udp = |port| {
            let remedy = "stop it on this interface, or serve from another machine";
            (link.udp(any(port)))
                .map_err(|error| link.explain(&error, &format!("UDP port {port}"), remedy))
        };
        let ports = [dhcp::SERVER_PORT]
            .into_iter()
            .chain((!leases).then_some(dhcp::PROXY_PORT));
        let taken = |error| {
            link.explain(
                &error,
                &format!("TCP port {http_port}"),
                "choose another with --http-port",
            )
        };
        Ok(Self {
            dhcp: ports
                .map(|port| Ok((port, udp(port)?)))
                .collect::<Result<_>>()?,
            tftp: udp(tftp::PORT)?,
            http: link.tcp(any(http_port)).map_err(taken)?,
        })
    }

    /// Answers from now on, until the process ends.
    pub fn serve(self, desk: &Arc<Desk>) -> Arc<Load> {
        let Self { dhcp, tftp, http } = self;
        let load = Arc::<Load>::default();
        for (port, socket) in dhcp {
            let desk = desk.clone();
            thread::spawn(move || {
                each_packet(&socket, |packet, from| {
                    let request = dhcp::Request::parse(packet)?;
                    let (reply, to) = request.answer(&desk.offer(&request)?, from, port)?;
                    if let Err(error) = socket.send_to(&reply, to) {
                        desk.tell(
                            Kind::Warning,
                            None,
                            format!("cannot answer {}: {error}", request.mac),
                        );
                    }
                    Some(())
                })
            });
        }
        let (own, shared) = (desk.clone(), load.clone());
        thread::spawn(move || {
            each_packet(&tftp, |packet, from| {
                let request = tftp::request(packet)?;
                let ((client, name), desk) = (own.client(*from.ip())?, own.clone());
                shared.spawn(name, move |name| {
                    warn(
                        &desk,
                        name,
                        "TFTP",
                        send_file(&desk, name, client, from, request),
                    )
                });
                Some(())
            })
        });
        let (own, shared) = (desk.clone(), load.clone());
        thread::spawn(move || {
            loop {
                let Ok((stream, SocketAddr::V4(from))) = http.accept() else {
                    thread::sleep(PAUSE_AFTER_ERROR);
                    continue;
                };
                if let Some((client, name)) = own.client(*from.ip()) {
                    let desk = own.clone();
                    shared.spawn(name, move |name| {
                        warn(&desk, name, "HTTP", converse(&desk, name, client, &stream))
                    });
                }
            }
        });
        load
    }
}

fn each_packet(socket: &UdpSocket, take: impl Fn(&[u8], SocketAddrV4) -> Option<()>) {
    let mut buffer = [0; LARGEST_PACKET + 1];
    loop {
        match socket.recv_from(&mut buffer) {
            Ok((length @ ..=LARGEST_PACKET, SocketAddr::V4(from))) => {
                _ = take(&buffer[..length], from)
            }
            Ok(_) => {}
            Err(_) => thread::sleep(PAUSE_AFTER_ERROR),
        }
    }
}

fn warn(desk: &Desk, host: &Name, protocol: &str, outcome: Result<()>) {
    if let Err(error) = outcome {
        desk.tell(
            Kind::Warning,
            Some(host),
            format!("a transfer by {protocol} broke off: {error:#}"),
        );
    }
}

fn tell_booting(desk: &Desk, host: &Name, client: Client, protocol: &str, size: u64) {
    let text = format!(
        "has fetched its installer, {} MiB, by {protocol} at {}",
        size >> 20,
        client.ip
    );
    desk.tell(Kind::Booting, Some(host), text);
}

fn send_file(
    desk: &Desk,
    host: &Name,
    client: Client,
    to: SocketAddrV4,
    request: Result<tftp::Request, Vec<u8>>,
) -> Result<()> {
    let Some((program, own)) = desk.program(client).zip(desk.link.near(client.ip)) else {
        return Ok(());
    };
    let socket = desk.link.udp(SocketAddrV4::new(own.addr(), 0))?;
    socket.connect(to)?;
    let request = request.and_then(|it| match it.file == BOOT_FILE.as_bytes() {
        true => Ok(it),
        false => Err(tftp::error(1, "there is no such file")),
    });
    let mut transfer = match request {
        Ok(request) => Transfer::new(
            &request,
            program.size(),
            desk.link.mtu.saturating_sub(tftp::HEADERS),
        ),
        Err(refusal) => return Ok(socket.send(&refusal).map(drop)?),
    };
    let (mut step, mut sent, mut buffer) = (Step::Send, Instant::now(), [0; 4]);
    loop {
        match step {
            Step::Send => {
                for block in transfer.window() {
                    socket
                        .send(&transfer.packet(block, |at, part| _ = program.read_at(at, part)))?;
                }
                sent = Instant::now();
            }
            Step::Wait => {}
            Step::Done => break,
            Step::Declined => return Ok(()),
            Step::TimedOut => bail!("the machine fell silent"),
        }
        let left = transfer.patience.saturating_sub(sent.elapsed());
        let heard = socket
            .set_read_timeout(Some(left))
            .and_then(|()| socket.recv(&mut buffer));
        step = match heard {
            _ if left.is_zero() => transfer.on_silence(),
            Ok(length) => transfer.on_packet(&buffer[..length]),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                Step::Wait
            }
            Err(error) => return Err(error.into()),
        };
    }
    tell_booting(desk, host, client, "TFTP", program.size());
    Ok(())
}

/// Reads until a deadline, however the bytes trickle in.
struct Hurried<'a>(&'a TcpStream, Instant);

impl Read for Hurried<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // A timeout of zero is an error, as is right here.
        (self.0).set_read_timeout(Some(READ_PATIENCE.saturating_sub(self.1.elapsed())))?;
        self.0.read(buffer)
    }
}

fn converse(desk: &Desk, host: &Name, client: Client, stream: &TcpStream) -> Result<()> {
    stream.set_write_timeout(Some(WRITE_PATIENCE))?;
    stream.set_nodelay(true)?;
    let mut from = BufReader::new(Hurried(stream, Instant::now()));
    let mut to = BufWriter::new(stream);
    while let Some(request) = http::request(&mut from) {
        let keeps_alive = request.as_ref().is_ok_and(|it| it.keeps_alive);
        let outcome = match request {
            Ok(request) => respond(desk, host, client, &request, &mut to)?,
            Err(refusal) => Err(Some(refusal)),
        };
        if let Err(Some(Refusal(status, why))) = &outcome {
            desk.tell(
                Kind::Denied,
                Some(host),
                format!("is denied a request: {why}"),
            );
            writeln!(
                to,
                "{}{why}",
                http::head(status, "text/plain", why.len() as u64 + 1)
            )?;
        }
        to.flush()?;
        if outcome.is_err() || !keeps_alive {
            break;
        }
        from.get_mut().1 = Instant::now();
    }
    Ok(())
}

/// The inner error is a refusal to send, or none where the machine gets no answer at all.
fn respond(
    desk: &Desk,
    host: &Name,
    client: Client,
    request: &http::Request,
    to: &mut impl Write,
) -> Result<Result<(), Option<Refusal>>> {
    const BYTES: &str = "application/octet-stream";
    let (method, body) = (request.method.as_str(), &request.body);
    let mut begin =
        |media_type, size| to.write_all(http::head("200 OK", media_type, size).as_bytes());
    let small = match (method, &Vec::from_iter(request.path.split('/'))[..]) {
        ("GET" | "HEAD", ["", BOOT_FILE]) => {
            let Some(program) = desk.program(client) else {
                return Ok(Err(None));
            };
            begin("application/efi", program.size())?;
            if method == "GET" {
                program
                    .parts()
                    .iter()
                    .try_for_each(|part| to.write_all(part))?;
                tell_booting(desk, host, client, "HTTP", program.size());
            }
            return Ok(Ok(()));
        }
        ("GET", ["", SESSIONS, token, IMAGE, id]) => match desk.image(client, token, id) {
            Ok(installer) => {
                begin(BYTES, installer.stream_size())?;
                return installer
                    .write_stream(&desk.store, to)
                    .context("the image")
                    .map(Ok);
            }
            Err(refusal) => Err(refusal),
        },
        ("POST", ["", SESSIONS, token, SECRETS]) => desk.secrets(client, token, body),
        ("POST", ["", SESSIONS, token, REPORT]) => {
            desk.report(client, token, body).map(|()| Vec::new())
        }
        _ => Err(Refusal::not_found()),
    };
    if let Ok(bytes) = &small {
        begin(BYTES, bytes.len() as u64)?;
        to.write_all(bytes)?;
    }
    Ok(small.map(drop).map_err(Some))
}
