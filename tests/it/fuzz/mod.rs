//! Bytes from outside: a short, seeded round of fuzzing, and the limits. `tests/fuzz` runs the same
//! targets for longer.

mod limits;
mod mutate;
mod targets;

use std::fs;
use std::panic::catch_unwind;
use std::path::Path;

use rayon::prelude::*;

#[test]
fn valid_inputs_are_taken_and_their_mutations_break_nothing() {
    targets::ALL.par_iter().for_each(|target| {
        let (name, seeds) = (target.name, (target.seeds)());
        for (number, seed) in seeds.iter().enumerate() {
            let taken = (target.run)(seed);
            taken.unwrap_or_else(|error| panic!("seed {number} of {name}: {error:#}"));
        }
        let mut rng = fastrand::Rng::with_seed(1);
        for seed in seeds.iter().cycle().take(target.rounds) {
            let input = mutate::mutate(&mut rng, seed);
            if catch_unwind(|| target.feed(&input)).is_err() {
                let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
                fs::write(&kept, input).unwrap();
                panic!("{name} failed on {}", kept.display());
            }
        }
    });
}

/// `findings/TARGET/` holds inputs that once broke that target.
#[test]
fn what_fuzzing_found_stays_mended() {
    let findings = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/fuzz/findings");
    for folder in fs::read_dir(findings).unwrap().map(Result::unwrap) {
        let mut all = targets::ALL.iter();
        let target = all.find(|it| folder.file_name() == it.name).unwrap();
        for file in fs::read_dir(folder.path()).unwrap().map(Result::unwrap) {
            println!("{}", file.path().display());
            target.feed(&fs::read(file.path()).unwrap());
        }
    }
}
