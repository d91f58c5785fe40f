//! Stands before a server, counts what passes, and misbehaves on demand.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::http::{Listener, Request, reply};
use super::{Access, Kind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Hangs up, and the server sees nothing.
    HangUp,
    /// Says nothing until the client leaves, and the server sees nothing.
    Stall,
    /// Answers 503, and the server sees nothing.
    Throttle,
    /// The server acts, but its reply never arrives.
    LoseReply,
    /// The reply lacks its last byte.
    CutReply,
    /// The reply's head comes at once, and its body at 20 bytes a second.
    Trickle,
}

#[derive(Clone, Debug, Default)]
pub struct Traffic {
    /// Such as `GET /bucket/key`.
    pub requests: Vec<String>,
    /// The bytes of requests' bodies.
    pub uploaded: u64,
    /// The bytes of replies' bodies.
    pub downloaded: u64,
}

type Rule = Arc<dyn Fn(&Request) -> Option<Fault> + Send + Sync>;

pub struct Proxy {
    access: Access,
    traffic: Arc<Mutex<Traffic>>,
    rule: Arc<Mutex<Rule>>,
    _listener: Listener,
}

impl Proxy {
    pub(super) fn start(kind: Kind, server: SocketAddr) -> Self {
        let traffic = Arc::<Mutex<Traffic>>::default();
        let rule = Arc::new(Mutex::new(Arc::new(|_: &Request| None) as Rule));
        let (counted, current) = (traffic.clone(), rule.clone());
        let listener = Listener::start(move |request, client| {
            let rule = current.lock().unwrap().clone();
            let _ = relay(&request, client, server, &rule, &counted);
        });
        Self {
            access: Access::new(kind, listener.address),
            traffic,
            rule,
            _listener: listener,
        }
    }

    /// What passed since the last call.
    pub fn take_traffic(&self) -> Traffic {
        std::mem::take(&mut self.traffic.lock().unwrap())
    }

    /// Decides each request's fate. The rule may block, to hold a request back.
    pub fn rule(&self, rule: impl Fn(&Request) -> Option<Fault> + Send + Sync + 'static) {
        *self.rule.lock().unwrap() = Arc::new(rule);
    }

    pub fn fail(&self, fault: Fault) {
        self.rule(move |_| Some(fault));
    }

    pub fn fail_next(&self, count: usize, fault: Fault) {
        let faults = Mutex::new(std::iter::repeat_n(fault, count));
        self.rule(move |_| faults.lock().unwrap().next());
    }

    pub fn heal(&self) {
        self.rule(|_| None);
    }
}

impl Deref for Proxy {
    type Target = Access;

    fn deref(&self) -> &Access {
        &self.access
    }
}

fn relay(
    request: &Request,
    client: &mut TcpStream,
    server: SocketAddr,
    rule: &Rule,
    traffic: &Mutex<Traffic>,
) -> std::io::Result<()> {
    {
        let mut traffic = traffic.lock().unwrap();
        (traffic.requests).push(format!("{} {}", request.method, request.path()));
        traffic.uploaded += request.body.len() as u64;
    }
    let fault = rule(request);
    let answer = match fault {
        Some(Fault::HangUp) => return Ok(()),
        Some(Fault::Stall) => return client.read(&mut [0]).map(drop),
        Some(Fault::Throttle) => reply(503, &[], "<Error><Code>SlowDown</Code></Error>"),
        _ => request.forward(server)?,
    };
    let end = answer.windows(4).position(|it| it == b"\r\n\r\n");
    let (head, body) = answer.split_at(end.map_or(0, |at| at + 4));
    traffic.lock().unwrap().downloaded += body.len() as u64;
    match fault {
        Some(Fault::LoseReply) => Ok(()),
        Some(Fault::CutReply) => client.write_all(&answer[..answer.len() - 1]),
        Some(Fault::Trickle) => {
            client.write_all(head)?;
            body.chunks(1).try_for_each(|byte| {
                std::thread::sleep(Duration::from_millis(50));
                client.write_all(byte)
            })
        }
        _ => client.write_all(&answer),
    }
}
