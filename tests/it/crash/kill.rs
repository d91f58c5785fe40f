//! Kills a program just before its Nth write, so that the machine's load moves no moment.
//!
//! strace can do that too, but counts each thread and each system call apart.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::c_long;
use rustix::process::{Pid, Signal, kill_process_group};

#[derive(Clone, Copy)]
pub enum Moments {
    /// One at random from each of so many equal parts of the writes.
    Random(usize),
    EveryWrite,
    /// Each of so many writes at the end.
    Last(usize),
    /// Before and after the rename of each file that users keep.
    EverySync,
}

pub struct Killer {
    moments: Moments,
    at: usize,
    /// The calls that a run made, if it ended by itself.
    ended_after: Option<usize>,
    has_killed: bool,
}

/// Has `round` set a scene, give one command to the killer, check what is left, and name the state
/// that it found. A first round is not killed, and gives the number of writes. Gives the states
/// that the kills left.
pub fn at(moments: Moments, mut round: impl FnMut(&mut Killer) -> String) -> Vec<String> {
    let mut play = |at| {
        let mut killer = Killer {
            moments,
            at,
            ended_after: None,
            has_killed: false,
        };
        let state = round(&mut killer);
        assert_ne!(killer.has_killed, killer.ended_after.is_some());
        killer.ended_after.map_or(Ok(state), Err)
    };
    let mut calls = play(usize::MAX).unwrap_err();
    let parts = match moments {
        Moments::Random(parts) | Moments::Last(parts) => parts,
        Moments::EveryWrite | Moments::EverySync => calls,
    };
    let (mut rng, mut states) = (fastrand::Rng::with_seed(11), BTreeMap::new());
    for part in 0..parts {
        // Threads make the number vary a little, and a run that got away does not count.
        let state = loop {
            let at = match moments {
                Moments::Last(_) => calls - 1 - part,
                _ => (part * calls + rng.usize(..calls)) / parts,
            };
            println!("killing at call {at} of {calls}");
            match play(at) {
                Ok(state) => break state,
                Err(fewer) => calls = fewer,
            }
        };
        *states.entry(state).or_insert(0) += 1;
    }
    println!("{parts} kills in {calls} calls left {states:?}");
    states.into_keys().collect()
}

impl Killer {
    /// What it starts dies with it.
    pub fn run(&mut self, mut command: Command) {
        let said = tempfile::NamedTempFile::new().unwrap();
        let sink = || said.as_file().try_clone().unwrap();
        command.stdout(sink()).stderr(sink()).process_group(0);
        // SAFETY: the closure makes one system call, so it takes no lock and no memory.
        unsafe { command.pre_exec(|| request(TRACE_ME, 0, 0)) };
        // On a thread that has no other children to wait for.
        let (status, calls) =
            std::thread::scope(|scope| scope.spawn(|| self.follow(command)).join().unwrap());
        let said = fs::read_to_string(said.path()).unwrap();
        self.has_killed = calls > self.at;
        let wanted = if self.has_killed { libc::SIGKILL } else { 0 };
        assert_eq!(status, wanted, "{said}");
        self.ended_after = (!self.has_killed).then_some(calls);
    }

    /// Gives its wait status, and the calls that it came to.
    fn follow(&self, mut command: Command) -> (i32, usize) {
        let leader = command.spawn().map(|child| Pid::from_child(&child));
        let leader = leader.unwrap();
        let options =
            libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACECLONE | libc::PTRACE_O_EXITKILL;
        let (mut calls, mut is_new) = (0, true);
        loop {
            let (mut status, flags) = (0, libc::__WALL | libc::__WNOTHREAD);
            // SAFETY: `status` outlives the call.
            let thread = unsafe { libc::waitpid(-1, &raw mut status, flags) };
            assert!(thread > 0, "{}", io::Error::last_os_error());
            if !libc::WIFSTOPPED(status) {
                if thread == leader.as_raw_nonzero().get() {
                    return (status, calls);
                }
                continue;
            }
            if std::mem::take(&mut is_new) {
                request(SET_OPTIONS, thread, options).unwrap();
            }
            let signal = match libc::WSTOPSIG(status) {
                AT_CALL => {
                    calls += usize::from(self.counts_call_of(thread));
                    0
                }
                // A new program or thread.
                libc::SIGTRAP | libc::SIGSTOP => 0,
                other => other,
            };
            // Either fails only for one that has just ended.
            let _ = match calls > self.at {
                true => kill_process_group(leader, Signal::KILL).map_err(io::Error::from),
                false => request(CONTINUE_TO_CALL, thread, signal),
            };
        }
    }

    fn counts_call_of(&self, thread: i32) -> bool {
        // `struct ptrace_syscall_info`, in words.
        let mut info = [0_u64; 11];
        let (id, size) = (c_long::from(thread), size_of_val(&info));
        // SAFETY: the kernel writes at most `size` bytes.
        unsafe { libc::syscall(libc::SYS_ptrace, GET_CALL, id, size, &raw mut info) };
        let [stop, _, _, number, _, _, flags, ..] = info;
        let is_entering = stop as u8 == 1;
        is_entering
            && match (self.moments, number as c_long) {
                (Moments::EverySync, number) => number == libc::SYS_fsync,
                (_, libc::SYS_openat) => flags as i32 & libc::O_CREAT != 0,
                (_, number) => WRITES.contains(&number),
            }
    }
}

const TRACE_ME: c_long = 0;
const CONTINUE_TO_CALL: c_long = 24;
const SET_OPTIONS: c_long = 0x4200;
const GET_CALL: c_long = 0x420e;
const AT_CALL: i32 = libc::SIGTRAP | 0x80;

/// Between two of these, a kill finds the same files and has sent the same bytes.
const WRITES: &[c_long] = &[
    libc::SYS_copy_file_range,
    libc::SYS_fchmod,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_fsync,
    libc::SYS_ftruncate,
    libc::SYS_linkat,
    libc::SYS_mkdirat,
    libc::SYS_pwrite64,
    libc::SYS_renameat,
    libc::SYS_renameat2,
    libc::SYS_symlinkat,
    libc::SYS_unlinkat,
    libc::SYS_utimensat,
    libc::SYS_write,
    libc::SYS_writev,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_mkdir,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_rename,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_unlink,
];

fn request(request: c_long, thread: i32, value: i32) -> io::Result<()> {
    let [thread, value] = [thread, value].map(c_long::from);
    // SAFETY: the requests that come this way take a number, not an address.
    match unsafe { libc::syscall(libc::SYS_ptrace, request, thread, 0_usize, value) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
