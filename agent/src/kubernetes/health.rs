//! A daemon's `/healthz`.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

const PATIENCE: Duration = Duration::from_secs(2);

pub struct Health {
    listener: TcpListener,
    problem: Mutex<Option<String>>,
}

impl Health {
    pub fn listen(address: SocketAddr, first_problem: &str) -> Result<Self> {
        ensure!(
            address.ip().is_loopback(),
            "the health address {address} is not on loopback"
        );
        let listener =
            TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        let problem = Mutex::new(Some(first_problem.to_owned()));
        Ok(Self { listener, problem })
    }

    pub fn set(&self, outcome: &Result<()>) {
        let problem = outcome.as_ref().err().map(|error| format!("{error:#}"));
        *self.problem.lock().unwrap_or_else(PoisonError::into_inner) = problem;
    }

    /// `unseen` may name a problem that the daemon has yet to notice.
    pub fn serve(&self, unseen: impl Fn() -> Option<String>) -> ! {
        let problem = || {
            unseen().or_else(|| {
                self.problem
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .clone()
            })
        };
        loop {
            match self.listener.accept() {
                Ok((stream, _)) => drop(respond(&stream, problem)),
                Err(_) => std::thread::sleep(PATIENCE),
            }
        }
    }
}

fn respond(mut stream: &TcpStream, problem: impl Fn() -> Option<String>) -> io::Result<()> {
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    let mut lines = BufReader::new(stream.take(8192)).lines();
    let request = lines.next().transpose()?.unwrap_or_default();
    // Closing with headers unread would reset the connection.
    while lines
        .next()
        .transpose()?
        .is_some_and(|line| !line.is_empty())
    {}
    let (status, text) = match request.split(' ').nth(1).map(|path| (path, problem())) {
        Some(("/healthz", None)) => ("200 OK", "ok".into()),
        Some(("/healthz", Some(problem))) => ("503 Service Unavailable", problem),
        _ => ("404 Not Found", "only /healthz is here".into()),
    };
    let length = text.len() + 1;
    let head = format!("Content-Type: text/plain\r\nContent-Length: {length}\r\nConnection: close");
    stream.write_all(format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{text}\n").as_bytes())
}
