//! Stands in for the load balancer in front of the API servers: TCP, taking them in turn.

use std::collections::BTreeMap;
use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::sockopt;

/// A node's kernel answers in far less, however busy its programs are.
const CONNECT: Duration = Duration::from_millis(500);
/// For this long, a server that failed is tried last.
const SHUNNED: Duration = Duration::from_secs(5);
/// A connection to a server that has lost power is dropped after this long.
const SILENCE_MS: u32 = 4000;

type Failures = Mutex<BTreeMap<SocketAddr, Instant>>;

pub fn serve(listener: &TcpListener, backends: &[SocketAddr]) {
    let failures = &Failures::default();
    thread::scope(|scope| {
        for (turn, client) in listener.incoming().flatten().enumerate() {
            scope.spawn(move || relay(&client, &connect(backends, turn, failures)?).ok());
        }
    });
}

fn connect(backends: &[SocketAddr], turn: usize, failures: &Failures) -> Option<TcpStream> {
    let failures = || failures.lock().unwrap_or_else(PoisonError::into_inner);
    let mut order = backends.to_vec();
    order.rotate_left(turn.checked_rem(backends.len())?);
    order.sort_by_cached_key(|one| failures().get(one).is_some_and(|at| at.elapsed() < SHUNNED));
    order.into_iter().find_map(|backend| {
        let connected = TcpStream::connect_timeout(&backend, CONNECT);
        match connected {
            Ok(_) => failures().remove(&backend),
            Err(_) => failures().insert(backend, Instant::now()),
        };
        connected.ok()
    })
}

fn relay(client: &TcpStream, server: &TcpStream) -> io::Result<()> {
    for stream in [client, server] {
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(stream, true)?;
        sockopt::set_tcp_keepidle(stream, Duration::from_secs(1))?;
        sockopt::set_tcp_keepintvl(stream, Duration::from_secs(1))?;
    }
    sockopt::set_tcp_user_timeout(server, SILENCE_MS)?;
    let pass = |mut from: &TcpStream, mut to: &TcpStream| match io::copy(&mut from, &mut to) {
        Ok(_) => to.shutdown(Shutdown::Write),
        Err(_) => to
            .shutdown(Shutdown::Both)
            .and(from.shutdown(Shutdown::Both)),
    };
    thread::scope(|scope| {
        scope.spawn(|| pass(client, server));
        pass(server, client)
    })
}
