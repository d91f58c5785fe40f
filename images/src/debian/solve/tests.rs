use super::*;
use crate::debian::{Package, Standing, parse_index};

/// An index from lines of `NAME VERSION; Field: value; …`.
fn index(lines: &[impl AsRef<str>]) -> String {
    let stanza = |line: &str| {
        let line = line.replacen(' ', "\nVersion: ", 1).replace("; ", "\n");
        format!("Architecture: all\nPackage: {line}\n\n")
    };
    lines.iter().map(|line| stanza(line.as_ref())).collect()
}

/// The tests put a package's standing in its `Filename`.
fn candidates<'a>(packages: &'a [Package<'a>]) -> Vec<Candidate<'a>> {
    let standing = |package: &Package| match package.filename {
        "locked" => Standing::Locked,
        "backports" => Standing::NotAutomatic,
        _ => Standing::Normal,
    };
    let candidate = |package| Candidate {
        package,
        standing: standing(package),
    };
    packages.iter().map(candidate).collect()
}

fn outcome(lines: &[impl AsRef<str>], requested: &str) -> String {
    let text = index(lines);
    let packages: Vec<_> = parse_index(&text, Arch::Amd64).collect();
    let requested: Vec<_> = clauses(requested).flat_map(Result::unwrap).collect();
    match solve(&candidates(&packages), Arch::Amd64, &requested) {
        Ok(ids) => {
            let label = |id: usize| format!("{} {}", packages[id].name, packages[id].version);
            ids.into_iter().map(label).collect::<Vec<_>>().join(", ")
        }
        Err(error) => error.to_string(),
    }
}

#[test]
fn debians_rules_hold_in_either_index_order() {
    #[rustfmt::skip]
    let table: &[(&[&str], &str, &str)] = &[
        (&["a 1", "max 1; Provides: a"], "a", "a 1"),
        (&["a 1", "max 1; Provides: a; Filename: locked"], "a, max", "a 1, max 1"),
        (&["a 1; Depends: z", "z 1", "b 1; Provides: z"], "a", "a 1, z 1"),
        (&["a 4.1-2~bpo1", "a 4.1-2"], "a", "a 4.1-2"),
        (&["a 1", "a 2"], "a=1", "a 1"),
        (&["a 1; Recommends: b", "b 1", "e 1; Essential: yes; Pre-Depends: f", "f 1"], "a", "a 1, e 1, f 1"),
        (&["a 1; Depends: b | c", "b 1", "c 1"], "a", "a 1, b 1"),
        (&["a 1; Depends: b | c", "b 1", "c 1"], "a, c", "a 1, c 1"),
        (&["a 1; Depends: b | c", "b 1", "c 1; Filename: locked"], "a", "a 1, c 1"),
        (&["a 1; Depends: v", "b 1; Provides: v", "c 1; Provides: v; Priority: required"], "a", "a 1, c 1"),
        (&["a 1; Depends: v (>= 2)", "b 9; Provides: v", "c 9; Provides: v (= 1)", "d 1; Provides: v (= 2)"], "a", "a 1, d 1"),
        (&["b 1; Provides: v", "c 1; Provides: v"], "v, c", "c 1"),
        (&["a 1; Depends: b:any | c:i386 | d:any", "b 1", "c 1", "d 1; Multi-Arch: allowed"], "a", "a 1, d 1"),
        (&["a 1; Provides: mta; Conflicts: mta, a"], "a", "a 1"),
        (&["a 1; Breaks: v (<< 2)", "b 1; Provides: v"], "a, b", "a 1, b 1"),
        (&["a 1; Depends: b | c, d", "b 1", "c 1", "d 1; Breaks: b:any"], "a", "a 1, c 1, d 1"),
        (&["a 2; Depends: gone", "a 1; Depends: b", "b 1; Depends: a"], "a", "a 1, b 1"),
        (&["a 1", "a 2; Filename: backports"], "a", "a 1"),
        (&["a 1", "a 2; Filename: backports", "b 1; Depends: a (>> 1)"], "a, b", "a 2, b 1"),
        (&["a 1; Filename: locked", "a 2"], "a", "a 1"),
    ];
    for &(lines, requested, expected) in table {
        let mut lines = lines.to_vec();
        assert_eq!(outcome(&lines, requested), expected, "{lines:?}");
        lines.reverse();
        assert_eq!(outcome(&lines, requested), expected, "{lines:?}");
    }
}

#[test]
fn failures_show_their_chains() {
    let lines = [
        "app 1; Depends: lib",
        "lib 1; Depends: gadget (>= 4.1-2)",
        "gadget 4.1-2~bpo1",
        "web 1; Depends: exim",
        "exim 4; Provides: mta",
        "postfix 3; Provides: mta; Conflicts: mta",
        "odd 1; Depends: a b",
    ];
    assert_eq!(
        outcome(&lines, "app"),
        "nothing meets gadget (>= 4.1-2); there is only gadget 4.1-2~bpo1\n  \
         the image needs app; app 1 depends on lib; lib 1 depends on gadget (>= 4.1-2)"
    );
    assert_eq!(
        outcome(&lines, "postfix, web"),
        "postfix 3 conflicts with mta, so it cannot be installed with exim 4\n  \
         the image needs postfix\n  the image needs web; web 1 depends on exim"
    );
    assert_eq!(outcome(&lines, "ap"), "there is no package ap");
    assert!(outcome(&lines, "odd").starts_with("odd 1: \"a b\" is not"));
}

#[test]
fn choices_with_no_part_in_a_conflict_are_not_revisited() {
    let mut lines = vec!["z 1; Depends: gone".to_owned()];
    lines.extend((0..120).map(|n| format!("p{} {}", n / 2, n % 2)));
    let requested: String = (0..60).map(|n| format!("p{n}, ")).collect();
    assert!(outcome(&lines, &(requested + "z")).starts_with("there is no package gone"));
}

#[test]
fn a_hopeless_search_ends() {
    // Twelve pigeons and eleven holes.
    let seat = |n| format!("p{} {1}; Provides: h{1}; Conflicts: h{1}", n / 11, n % 11);
    let lines: Vec<_> = (0..12 * 11).map(seat).collect();
    let requested: String = (0..12).map(|n| format!("p{n}, ")).collect();
    assert!(outcome(&lines, &requested).starts_with("too many combinations"));
}

#[test]
fn a_solution_is_found_exactly_when_trying_every_set_finds_one() {
    let mut random = fastrand::Rng::with_seed(2);
    let mut solved = 0;
    for _ in 0..300 {
        let mut relation = || {
            let bound = ["", "", " (= 0)", " (>= 1)"][random.usize(..4)];
            format!("p{}{bound}", random.usize(..7))
        };
        let line = |n: usize| {
            let [a, b, c, d] = std::array::from_fn(|_| relation());
            let provides = ["", "p5", "p6 (= 1)"][n % 3];
            let (name, version) = (n / 2, n % 2);
            format!("p{name} {version}; Depends: {a} | {b}, {c}; Breaks: {d}; Provides: {provides}")
        };
        let text = index(&(0..10).map(line).collect::<Vec<_>>());
        let packages: Vec<_> = parse_index(&text, Arch::Amd64).collect();
        let candidates = candidates(&packages);
        let universe = Universe::new(&candidates, Arch::Amd64);
        let masks = |field| -> Vec<u32> {
            let mask = |clause: Vec<_>| universe.options(&clause).iter().map(|id| 1 << id).sum();
            clauses(field).map(Result::unwrap).map(mask).collect()
        };
        let rules = packages
            .iter()
            .map(|p| (masks(p.depends), masks(p.breaks)[0]));
        let rules: Vec<_> = rules.collect();
        let is_sound = |set: u32| {
            let fits = |id: usize| {
                let (depends, breaks) = &rules[id];
                let rivals = (breaks | 1 << (id ^ 1)) & !(1 << id);
                set & rivals == 0 && depends.iter().all(|options| set & options != 0)
            };
            set & 0b11 != 0 && (0..10).filter(|id| set >> id & 1 == 1).all(fits)
        };
        match solve(&candidates, Arch::Amd64, &[Relation::parse("p0").unwrap()]) {
            Ok(ids) => {
                assert!(is_sound(ids.iter().map(|id| 1 << id).sum()), "{text}");
                solved += 1;
            }
            Err(_) => assert!(!(0..1 << 10).any(is_sound), "{text}"),
        }
    }
    assert!((30..270).contains(&solved), "{solved}");
}
