//! The system calls that have no safe form elsewhere.

#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{c_long, sock_filter};
use rustix::io::Errno;
use rustix::process::{self, WaitOptions};
use rustix::thread::{CapabilitySet, UnshareFlags};

/// Where a call's result is among the registers, and seccomp's name for the architecture.
const RESULT_REGISTER: usize = if cfg!(target_arch = "x86_64") { 10 } else { 0 };
pub const AUDIT_ARCH: u32 = if cfg!(target_arch = "x86_64") {
    0xc000_003e
} else {
    0xc000_00b7
};

const TRACE_ME: c_long = 0;
const CONTINUE: c_long = 7;
const CONTINUE_TO_RESULT: c_long = 24;
const SET_OPTIONS: c_long = 0x4200;
const GET_REGISTERS: c_long = 0x4204;
const SET_REGISTERS: c_long = 0x4205;
const GET_CALL: c_long = 0x420e;
const GENERAL_REGISTERS: usize = 1;

fn checked(result: c_long) -> io::Result<()> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

pub fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the table of open files is unsafe, and that is left out.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

/// Closes what kbuild's own caller left open. To be called before any file is opened.
pub fn close_inherited_files() -> io::Result<()> {
    // SAFETY: nothing in this process owns a descriptor above the standard three yet.
    checked(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) })
}

/// Programs started from now on cannot mount, trace, change their root or set up a network.
pub fn limit_capabilities() -> io::Result<()> {
    let kept = CapabilitySet::CHOWN
        | CapabilitySet::DAC_OVERRIDE
        | CapabilitySet::FOWNER
        | CapabilitySet::FSETID
        | CapabilitySet::KILL
        | CapabilitySet::NET_BIND_SERVICE
        | CapabilitySet::NET_RAW
        | CapabilitySet::SETFCAP
        | CapabilitySet::SETGID
        | CapabilitySet::SETUID;
    let all = (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
    for capability in all.filter(|it| !kept.contains(*it)) {
        match rustix::thread::remove_capability_from_bounding_set(capability) {
            // Past the last one that this kernel has.
            Err(rustix::io::Errno::INVAL) => break,
            removed => removed?,
        }
    }
    Ok(())
}

/// Has `command` stop for this process once it is loaded, and run under the seccomp `filter`.
pub fn trace_from_start(command: &mut Command, mut filter: Vec<sock_filter>) {
    let prepare = move || {
        let program = libc::sock_fprog {
            len: filter.len() as u16,
            filter: filter.as_mut_ptr(),
        };
        Tracee(0).request(TRACE_ME, 0)?;
        let mode = libc::SECCOMP_SET_MODE_FILTER;
        // SAFETY: `program` describes `filter`, and the kernel copies both.
        checked(unsafe { libc::syscall(libc::SYS_seccomp, mode, 0, &raw const program) })
    };
    // SAFETY: the closure only makes system calls, so it takes no lock and no memory.
    unsafe { command.pre_exec(prepare) };
}

/// The next traced thread or child that stops or ends, with its status. `None` once all are gone.
pub fn wait() -> io::Result<Option<(Tracee, i32)>> {
    match process::wait(WaitOptions::from_bits_retain(libc::__WALL as u32)) {
        Err(Errno::CHILD) => Ok(None),
        waited => Ok(waited?.map(|(id, status)| (Tracee(id.as_raw_pid()), status.as_raw()))),
    }
}

/// A system call as it was made.
pub struct Call {
    pub number: c_long,
    pub arguments: [u64; 6],
}

/// A stopped thread, by its ID.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tracee(pub i32);

impl Tracee {
    /// Follows its children too, and marks stops at calls apart from those for signals.
    pub fn follow(self) -> io::Result<()> {
        let options = libc::PTRACE_O_TRACEFORK
            | libc::PTRACE_O_TRACEVFORK
            | libc::PTRACE_O_TRACECLONE
            | libc::PTRACE_O_TRACEEXEC
            | libc::PTRACE_O_TRACESECCOMP
            | libc::PTRACE_O_TRACESYSGOOD;
        self.request(SET_OPTIONS, options.into())
    }

    /// Lets it go on, with `signal` unless that is zero.
    pub fn resume(self, signal: i32) -> io::Result<()> {
        self.request(CONTINUE, signal.into())
    }

    /// Lets it make the call at which the filter stopped it, and stops it again with the result.
    pub fn finish_call(self) -> io::Result<()> {
        self.request(CONTINUE_TO_RESULT, 0)
    }

    pub fn call(self) -> io::Result<Call> {
        // `struct ptrace_syscall_info`, in words.
        let mut info = [0_u64; 11];
        let (id, size) = (c_long::from(self.0), size_of_val(&info));
        // SAFETY: the kernel writes at most `size` bytes.
        checked(unsafe { libc::syscall(libc::SYS_ptrace, GET_CALL, id, size, &raw mut info) })?;
        let [_, _, _, number, arguments @ .., _] = info;
        let number = number as c_long;
        Ok(Call { number, arguments })
    }

    /// Gives `change` the result of the call just made: a value, or an error's number negated.
    pub fn change_result(self, change: impl FnOnce(i64) -> io::Result<i64>) -> io::Result<()> {
        let mut registers = [0_i64; 34];
        let length = self.move_registers(GET_REGISTERS, &mut registers)?;
        let old = registers[RESULT_REGISTER];
        registers[RESULT_REGISTER] = change(old)?;
        if registers[RESULT_REGISTER] != old {
            self.move_registers(SET_REGISTERS, &mut registers[..length])?;
        }
        Ok(())
    }

    /// Gives their number.
    fn move_registers(self, request: c_long, registers: &mut [i64]) -> io::Result<usize> {
        let mut place = libc::iovec {
            iov_len: size_of_val(registers),
            iov_base: registers.as_mut_ptr().cast(),
        };
        let (id, kind) = (c_long::from(self.0), GENERAL_REGISTERS);
        // SAFETY: `place` describes `registers`, and the kernel stays within it.
        checked(unsafe { libc::syscall(libc::SYS_ptrace, request, id, kind, &raw mut place) })?;
        Ok(place.iov_len / size_of::<i64>())
    }

    fn request(self, request: c_long, value: c_long) -> io::Result<()> {
        let id = c_long::from(self.0);
        // SAFETY: the requests that come this way take a number, not an address.
        checked(unsafe { libc::syscall(libc::SYS_ptrace, request, id, 0_usize, value) })
    }
}
