//! A failure or a crash at every write that a run makes.

use std::cell::Cell;
use std::io;
use std::ops::Range;

use super::entries::{directory, link};
use super::*;

thread_local! {
    static WRITES: Cell<usize> = const { Cell::new(0) };
    static FAILING: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

pub fn check() -> io::Result<()> {
    let (write, (from, to)) = (WRITES.replace(WRITES.get() + 1), FAILING.get());
    match (from..to).contains(&write) {
        true => Err(rustix::io::Errno::NOSPC.into()),
        false => Ok(()),
    }
}

/// Runs `work` with those of its writes failing, and counts the writes that it tried.
pub fn failing<T>(writes: Range<usize>, work: impl FnOnce() -> T) -> (T, usize) {
    WRITES.set(0);
    FAILING.set((writes.start, writes.end));
    let result = work();
    FAILING.set((0, 0));
    (result, WRITES.get())
}

/// A host at generation 1, from which [`new`] takes every kind of step.
fn old() -> Host {
    let host = Host::new();
    host.write("etc/restored", "theirs");
    host.write("etc/taken", "also theirs");
    host.link("etc/linked", "taken");
    host.apply(&[
        ("/etc/changed", "1"),
        ("/etc/linked", "1"),
        ("/etc/removed", "1"),
        ("/etc/restored", "1"),
        ("/gone/deep/file", "1"),
        ("/to-directory", "1"),
        ("/to-file/deep/file", "1"),
    ]);
    host
}

fn new() -> Config {
    let files = plain(&[
        ("/etc/added", "2"),
        ("/etc/changed", "2"),
        ("/etc/taken", "2"),
        ("/made/deep/file", "2"),
        ("/to-directory/file", "2"),
        ("/to-file", "2"),
    ]);
    let others = [
        directory("/etc", 0o750),
        directory("/made", 0o700),
        link("/link", "etc"),
    ];
    config(files.layer().entries.clone().into_iter().chain(others))
}

/// What the host holds at each generation, and the writes between them.
fn outcomes() -> ([Snapshot; 2], usize) {
    let host = old();
    let before = host.snapshot();
    let (result, writes) = failing(0..0, || host.try_apply(&new()));
    result.unwrap();
    ([before, host.snapshot()], writes)
}

#[track_caller]
fn whole_generation(host: &Host, outcomes: &[Snapshot; 2], step: usize) -> u64 {
    let status = host.node.status().unwrap();
    let number = status.current.unwrap().number;
    assert_eq!(host.snapshot(), outcomes[number as usize - 1], "at {step}");
    assert!(!status.was_interrupted && status.drift.is_empty());
    number
}

#[test]
fn a_failure_at_any_write_goes_back_at_once() {
    let (outcomes, writes) = outcomes();
    let mut went_back = 0;
    for step in 0..writes {
        let host = old();
        let said = match failing(step..step + 1, || host.try_apply(&new())).0 {
            Ok(_) => String::new(),
            Err(error) => format!("{error:#}"),
        };
        if said.contains("stays at generation 1") {
            assert!(said.contains("No space left"), "{said}");
            assert_eq!(whole_generation(&host, &outcomes, step), 1);
            went_back += 1;
        } else {
            assert!(said.is_empty() || said.contains("is applied"), "{said}");
        }
        host.try_apply(&new()).unwrap();
        assert_eq!(whole_generation(&host, &outcomes, step), 2);
    }
    assert!(went_back > writes / 2);
}

#[test]
fn a_crash_at_any_write_and_in_recovery_ends_in_one_generation() {
    let (outcomes, writes) = outcomes();
    let mut ends = Vec::new();
    for step in 0..writes {
        let host = old();
        let (crashed, _) = failing(step..usize::MAX, || host.try_apply(&new()));
        assert!(crashed.is_err());
        // Recovery alone must do it: writing the current generation again would hide its faults.
        let recover = || Run::begin(&host.node)?.recover();
        (0..).find(|&again| failing(again..usize::MAX, recover).0.is_ok());
        ends.push(whole_generation(&host, &outcomes, step));

        host.apply(&[]);
        assert_eq!(host.read("etc/taken"), "also theirs");
        assert_eq!(host.read("etc/restored"), "theirs");
    }
    assert!(ends.is_sorted() && ends.contains(&1) && ends.contains(&2));
}

#[test]
fn a_crash_in_the_first_run_is_settled_by_boot() {
    let first = plain(&[("/etc/motd", "ours"), ("/opt/new", "ours")]);
    for step in 0.. {
        let host = Host::new();
        host.write("etc/motd", "theirs");
        let before = host.snapshot();
        if failing(step..usize::MAX, || host.try_apply(&first))
            .0
            .is_ok()
        {
            break;
        }
        if host.node.boot().unwrap().is_some() {
            assert_eq!(host.read("etc/motd"), "ours");
            host.apply(&[]);
        }
        assert_eq!(host.snapshot(), before, "at {step}");
    }
}
