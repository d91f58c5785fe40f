//! A kernel's modules and how they depend on each other.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::module::{Module, name_of, normalize, uncompressed_path};
use crate::boot::glob;

/// Names are unique, and every module that one `needs` is in the table.
#[derive(Serialize, Deserialize)]
pub struct Table {
    /// In the kernel's link order, which decides between modules that share an alias.
    pub modules: Vec<Module>,
    pub builtin: Vec<String>,
    /// Pairs of alias and built-in module.
    pub builtin_aliases: Vec<(String, String)>,
}

impl Table {
    /// Ties each module's imports to the modules that export them.
    pub fn link(
        mut found: Vec<(Module, Vec<String>)>,
        order: &str,
        builtin: &str,
        builtin_info: &str,
    ) -> Self {
        // A module in updates/ replaces the kernel's own of that name.
        found.sort_by_cached_key(|(m, _)| (!m.path.starts_with("updates/"), m.path.clone()));
        let mut names = HashSet::new();
        found.retain(|(module, _)| names.insert(module.name.clone()));
        let ranks: HashMap<&str, usize> = order.lines().map(uncompressed_path).zip(0..).collect();
        found.sort_by_cached_key(|(module, _)| {
            let rank = ranks.get(uncompressed_path(&module.path));
            rank.copied().unwrap_or(usize::MAX)
        });

        let owners: HashMap<&String, &String> = (found.iter())
            .flat_map(|(module, _)| module.exports.iter().map(|symbol| (symbol, &module.name)))
            .collect();
        let modules = found.iter().map(|(module, imports)| {
            let mut seen = HashSet::from([&module.name]);
            let needs = imports
                .iter()
                .filter_map(|symbol| owners.get(symbol).copied());
            Module {
                needs: needs.filter(|name| seen.insert(name)).cloned().collect(),
                ..module.clone()
            }
        });
        let builtin_aliases = builtin_info.split('\0').filter_map(|field| {
            let (module, field) = field.split_once('.')?;
            Some((field.strip_prefix("alias=")?.to_owned(), module.to_owned()))
        });
        Self {
            modules: modules.collect(),
            builtin: builtin.lines().map(name_of).collect(),
            builtin_aliases: builtin_aliases.collect(),
        }
    }

    /// The modules that `wanted` names, with all their dependencies: hard, soft and weak.
    ///
    /// Each is a name, an alias or a directory. One that matches no loadable module is skipped.
    pub fn subset(mut self, wanted: &[String]) -> Self {
        let positions = self.positions();
        let aliases: Vec<(String, usize)> = (self.modules.iter().zip(0..))
            .flat_map(|(module, at)| module.aliases.iter().map(move |a| (normalize(a), at)))
            .collect();
        let look_up = |wanted: &str| -> Vec<usize> {
            let name = normalize(wanted);
            if let Some(&at) = positions.get(name.as_str()) {
                return vec![at];
            }
            let directory = format!("{}/", wanted.trim_end_matches('/'));
            let inside = (self.modules.iter().zip(0..))
                .filter_map(|(module, at)| module.path.starts_with(&directory).then_some(at));
            let aliased = (aliases.iter())
                .filter_map(|(pattern, at)| glob::matches(pattern, &name).then_some(*at));
            inside.chain(aliased).collect()
        };
        let mut chosen = BTreeSet::new();
        let mut ahead: Vec<usize> = wanted.iter().flat_map(|name| look_up(name)).collect();
        while let Some(at) = ahead.pop() {
            if chosen.insert(at) {
                let module = &self.modules[at];
                let lines = (module.needs.iter().chain(&module.softdeps)).chain(&module.weakdeps);
                let names = lines.flat_map(|line| line.split_whitespace());
                ahead.extend(
                    names
                        .filter(|n| !matches!(*n, "pre:" | "post:"))
                        .flat_map(look_up),
                );
            }
        }
        self.modules = chosen.iter().map(|&at| self.modules[at].clone()).collect();
        self
    }

    /// For each module, all that it needs at any depth, in the reverse of their loading order.
    pub fn dependencies(&self) -> Result<Vec<Vec<&Module>>> {
        let positions = self.positions();
        let direct: Vec<Vec<usize>> = (self.modules.iter())
            .map(|module| {
                module
                    .needs
                    .iter()
                    .map(|name| positions[name.as_str()])
                    .collect()
            })
            .collect();
        let mut users = vec![0; direct.len()];
        for &needed in direct.iter().flatten() {
            users[needed] += 1;
        }
        let mut unused: Vec<usize> = (0..direct.len()).filter(|&at| users[at] == 0).collect();
        let mut order = Vec::new();
        while let Some(at) = unused.pop() {
            order.push(at);
            for &needed in &direct[at] {
                users[needed] -= 1;
                if users[needed] == 0 {
                    unused.push(needed);
                }
            }
        }
        let stuck: Vec<&str> = (self.modules.iter().zip(users))
            .filter_map(|(module, users)| (users > 0).then_some(module.name.as_str()))
            .collect();
        ensure!(
            stuck.is_empty(),
            "some of these kernel modules need each other in a cycle: {}",
            stuck.join(", ")
        );

        let mut ranks = vec![0; order.len()];
        let mut closures = vec![BTreeSet::new(); order.len()];
        for (rank, &at) in order.iter().enumerate().rev() {
            ranks[at] = rank;
            closures[at] = (direct[at].iter())
                .flat_map(|&needed| closures[needed].iter().copied().chain([ranks[needed]]))
                .collect();
        }
        let modules =
            |ranks: BTreeSet<usize>| ranks.iter().map(|&r| &self.modules[order[r]]).collect();
        Ok(closures.into_iter().map(modules).collect())
    }

    fn positions(&self) -> HashMap<&str, usize> {
        let names = self.modules.iter().map(|module| module.name.as_str());
        names.zip(0..).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn module(path: &str, export: &str, import: &str) -> (Module, Vec<String>) {
        let module = Module {
            name: name_of(path),
            path: path.into(),
            exports: vec![export.into()],
            ..Module::default()
        };
        (module, vec![import.into()])
    }

    #[test]
    fn a_cycle_is_named() {
        let found = vec![module("a.ko", "x", "y"), module("b.ko", "y", "x")];
        let error = Table::link(found, "", "", "").dependencies().unwrap_err();
        assert!(error.to_string().ends_with("cycle: a, b"), "{error}");
    }

    #[test]
    fn an_update_replaces_the_kernels_module() {
        let found = vec![
            module("kernel/a-b.ko.xz", "x", ""),
            module("updates/a_b.ko", "x", ""),
        ];
        let table = Table::link(found, "kernel/a-b.ko\n", "", "");
        let paths: Vec<_> = table.modules.iter().map(|module| &module.path).collect();
        assert_eq!(paths, ["updates/a_b.ko"]);
    }
}
