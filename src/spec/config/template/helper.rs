//! A second kbuild process, which fills in templates under the kernel's limits.
//!
//! Jinja counts steps, but one step can double a text, walk a list of any length, or follow a value
//! that holds itself. That would end or hang the process that it happens in.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use minijinja::Value;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::flat::Flat;
use super::jinja::{Fault, Program, Reads};

const FLAG: &str = "--fill-templates";
const MOST_MEMORY: u64 = 512 << 20;
const MOST_SECONDS: u64 = 30;
const STACK_BYTES: usize = 16 << 20;

/// Whether this program can be its own helper. A test's binary cannot.
static CAN_SERVE: AtomicBool = AtomicBool::new(false);

#[derive(Serialize, Deserialize)]
enum Request {
    Compile(String),
    /// The world comes only once.
    Render {
        program: usize,
        world: Option<Flat>,
        scope: Flat,
    },
}

pub struct Helper {
    child: Child,
    line: Line,
    has_world: bool,
    /// Why it has ended, if it has.
    ended: Option<Fault>,
}

impl Helper {
    /// `None` where no process can be started.
    pub fn start() -> Option<Self> {
        CAN_SERVE.load(Relaxed).then_some(())?;
        let (ours, theirs) = UnixStream::pair().ok()?;
        // In a group of its own, so that a Ctrl-C which kbuild outlives does not end it.
        let child = (Command::new("/proc/self/exe").arg(FLAG).process_group(0))
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        let mut helper = Self {
            child: child.ok()?,
            line: Line(BufReader::new(ours)),
            has_world: false,
            ended: None,
        };
        helper.line.receive::<()>().ok().map(|()| helper)
    }

    /// Gives the program's number too.
    pub fn compile(&mut self, text: String) -> Result<(usize, Reads), Fault> {
        self.ask(&Request::Compile(text))
    }

    pub fn render(&mut self, program: usize, world: &Value, scope: Flat) -> Result<String, Fault> {
        let has_world = std::mem::replace(&mut self.has_world, true);
        self.ask(&Request::Render {
            program,
            world: (!has_world).then(|| Flat::of(world)),
            scope,
        })
    }

    /// Once a template has ended the helper, all fail: the first fault may have gone unreported.
    fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, Fault> {
        if let Some(Fault { what, remedy, .. }) = &self.ended {
            let what = format!("this or an earlier template passed a limit: {what}");
            return Err(Fault::new(what, remedy));
        }
        let answer = self.line.send(request).and_then(|()| self.line.receive());
        answer.unwrap_or_else(|_| {
            let fault = self.end();
            Err(self.ended.insert(fault).clone())
        })
    }

    fn end(&mut self) -> Fault {
        let _ = self.line.0.get_ref().shutdown(std::net::Shutdown::Both);
        let signal = self.child.wait().ok().and_then(|it| it.signal());
        let for_time = [Signal::XCPU, Signal::KILL].map(|it| Some(it.as_raw()));
        match for_time.contains(&signal) {
            true => Fault::new(
                format!("the templates take more than {MOST_SECONDS} seconds of processor time"),
                "shorten their loops",
            ),
            false => Fault::new(
                format!(
                    "it takes more than {} MiB of memory, or is nested too deeply",
                    MOST_MEMORY >> 20
                ),
                "look for a value that multiplies or holds itself, and split long expressions",
            ),
        }
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Call this first in `main`. It gives a status if this process was started as a helper.
pub fn serve_if_asked() -> Option<ExitCode> {
    CAN_SERVE.store(true, Relaxed);
    std::env::args_os().nth(1).filter(|it| it == FLAG)?;
    let limits = [
        (Resource::Core, 0),
        (Resource::Data, MOST_MEMORY),
        (Resource::Cpu, MOST_SECONDS),
    ];
    for (resource, most) in limits {
        let Rlimit { current, maximum } = getrlimit(resource);
        let current = Some(current.map_or(most, |it| it.min(most)));
        let _ = setrlimit(resource, Rlimit { current, maximum });
    }
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    let _ = thread.spawn(serve).map(|it| it.join());
    Some(ExitCode::SUCCESS)
}

/// Until the other side hangs up.
fn serve() -> io::Result<()> {
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    let mut line = Line(BufReader::new(socket.into()));
    let (mut programs, mut shared) = (Vec::new(), Value::UNDEFINED);
    line.send(&())?;
    loop {
        match line.receive()? {
            Request::Compile(text) => {
                let answer = Program::compile(text).map(|(program, reads)| {
                    programs.push(program);
                    (programs.len() - 1, reads)
                });
                line.send(&answer)?;
            }
            Request::Render {
                program,
                world,
                scope,
            } => {
                shared = world.map_or(shared, Flat::into_value);
                let program = programs.get(program).ok_or(io::ErrorKind::InvalidData)?;
                line.send(&program.render(&shared, &scope.into_value()))?;
            }
        }
    }
}

/// Each message is one line of JSON.
struct Line(BufReader<UnixStream>);

impl Line {
    fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut bytes = serde_json::to_vec(message)?;
        bytes.push(b'\n');
        self.0.get_mut().write_all(&bytes)
    }

    fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut text = String::new();
        self.0.read_line(&mut text)?;
        Ok(serde_json::from_str(&text)?)
    }
}
