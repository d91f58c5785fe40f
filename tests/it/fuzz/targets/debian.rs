//! Debian's indexes, versions and relations, and the signed files above them.

use std::collections::BTreeSet;

use anyhow::Context;
use kbuild_images::Arch;
use kbuild_images::debian::{
    Candidate, Keyring, Relation, Release, Standing, Timestamp, Version, clauses, parse_index,
    solve, trim_index,
};

use super::{Target, joined, parts};

const IN_RELEASE: &str = include_str!("seeds/InRelease");
const KEY: &str = include_str!("seeds/key.asc");

pub const INDEX: Target = Target {
    name: "index",
    rounds: 1000,
    seeds: || {
        let stanzas = [
            "a\nVersion: 1:1.0~rc1-2\nDepends: v (>= 2) | c,\n b:any (<< 3)\nTag: x\n y",
            "b\nVersion: 2.0+b1\nMulti-Arch: allowed\nBreaks: d (= 1)\nEssential: yes",
            "b\nVersion: 02.0\n# note\nPre-Depends: c\nPriority: required",
            "c\nVersion: 9\nConflicts: v\nFilename: pool/c.deb\nSize: 1\nSHA256: 00",
            "d\nVersion: 1\nProvides: v (= 2), w",
        ];
        let stanzas = stanzas.map(|it| format!("Package: {it}\nArchitecture: all\n"));
        vec![stanzas.join("\n").into()]
    },
    run: |input| {
        let mut trimmed = Vec::new();
        trim_index(input, |line| {
            trimmed.extend_from_slice(line);
            Ok(())
        })?;
        let text = String::from_utf8_lossy(&trimmed);
        let packages = Vec::from_iter(parse_index(&text, Arch::Amd64));
        let mut versions = Vec::from_iter(packages.iter().map(|it| Version(it.version)));
        versions.sort();
        for (at, lower) in versions.iter().enumerate() {
            let mut higher = versions[at..].iter().take(8);
            assert!(higher.all(|it| lower <= it && it.cmp(lower) == lower.cmp(it).reverse()));
        }
        for package in &packages {
            assert!(package.checksum().is_err() || !package.filename.contains("/../"));
            for relation in clauses(package.depends).flatten().flatten() {
                let written = relation.to_string();
                assert_eq!(Relation::parse(&written).unwrap().to_string(), written);
            }
        }
        let standing = Standing::Normal;
        let candidates = packages
            .iter()
            .map(|package| Candidate { package, standing });
        let candidates = Vec::from_iter(candidates);
        let first = Relation::parse(packages.first().context("it is empty")?.name)?;
        let chosen = solve(&candidates, Arch::Amd64, &[first])?;
        let chosen = Vec::from_iter(chosen.into_iter().map(|at| &packages[at]));
        let mut names = BTreeSet::from_iter(chosen.iter().map(|it| it.name));
        assert_eq!(names.len(), chosen.len());
        let provided = chosen.iter().flat_map(|it| it.provides.split(','));
        names.extend(provided.flat_map(Relation::parse).map(|it| it.name));
        for clause in chosen.iter().flat_map(|it| clauses(it.depends)) {
            assert!(clause.unwrap().iter().any(|it| names.contains(it.name)));
        }
        Ok(())
    },
};

pub const RELEASE: Target = Target {
    name: "release",
    rounds: 500,
    seeds: || vec![IN_RELEASE.into()],
    run: |input| {
        let release = Release::untrusted(input)?;
        for folder in release.folders("main", Arch::Amd64) {
            assert!(!release.indexes(&folder).is_empty());
        }
        // The lock keeps the date, and must open again.
        if let Some(date) = release.date {
            assert_eq!(Timestamp::try_from(date.to_string()), Ok(date));
        }
        Ok(())
    },
};

/// A signed file, and then a key.
pub const SIGNATURE: Target = Target {
    name: "signature",
    rounds: 60,
    seeds: || {
        use base64::prelude::{BASE64_STANDARD, Engine};
        let lines = KEY.lines().filter(|it| !it.starts_with(['-', '=']));
        let binary = BASE64_STANDARD.decode(String::from_iter(lines)).unwrap();
        let keys = [KEY.as_bytes(), &binary];
        keys.map(|key| joined(&[IN_RELEASE.as_bytes(), key])).into()
    },
    run: |input| {
        let [file, key] = parts(input);
        let now = Timestamp(1_754_800_000);
        let release = Release::verify(file, &Keyring::parse(key)?, Some("trixie"), now)?;
        let signed = Release::untrusted(IN_RELEASE.as_bytes()).unwrap();
        assert_eq!(format!("{release:?}"), format!("{signed:?}"));
        Ok(())
    },
};
