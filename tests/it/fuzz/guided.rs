//! The targets as libFuzzer calls them. `tests/fuzz` builds and runs this.

#![no_main]
#![allow(clippy::unwrap_used, unsafe_code)]

mod targets;

use std::ffi::c_int;
use std::path::Path;
use std::sync::OnceLock;
use std::{env, fs, process};

use targets::Target;

static CHOSEN: OnceLock<&Target> = OnceLock::new();

/// Writes the seeds of the target that `KBUILD_FUZZ` names, or else lists the targets.
#[unsafe(no_mangle)]
extern "C" fn LLVMFuzzerInitialize() -> c_int {
    let name = env::var("KBUILD_FUZZ").unwrap_or_default();
    let Some(target) = targets::ALL.iter().find(|target| target.name == name) else {
        targets::ALL.iter().for_each(|it| println!("{}", it.name));
        process::exit(0);
    };
    // Other threads would make coverage differ from run to run.
    let alone = rayon::ThreadPoolBuilder::new().num_threads(1);
    alone.use_current_thread().build_global().unwrap();
    let corpus = env::var_os("KBUILD_CORPUS_DIR").unwrap();
    for (number, seed) in (target.seeds)().iter().enumerate() {
        (target.run)(seed).expect("a seed is valid");
        fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed).unwrap();
    }
    CHOSEN.get_or_init(|| target);
    0
}

/// A panic cannot leave this function, so it aborts, which libFuzzer reports.
#[unsafe(no_mangle)]
unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, size: usize) -> c_int {
    // SAFETY: libFuzzer passes an allocation of `size` bytes, which outlives the call.
    let input = unsafe { std::slice::from_raw_parts(data, size) };
    CHOSEN.get().unwrap().feed(input);
    0
}
