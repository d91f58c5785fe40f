//! Chooses the packages of a system.
//!
//! Choices are made in apt's order, so that the result is apt's: first every requested package,
//! then their dependencies depth first, each met by what is already chosen or else by its best
//! option. Where apt would give up, the search jumps back to the latest choice that had a part in
//! the dead end and tries its next option. It finds a solution if there is one, within a bound.

mod explain;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};

use super::universe::{Id, Universe, provided_by};
use super::{Candidate, Relation, clauses};
use crate::Arch;

/// Real systems take a few steps for each package.
const MAX_DEAD_ENDS: usize = 20_000;

#[derive(Debug, thiserror::Error)]
#[error("{explanation}")]
pub struct Unsolvable {
    explanation: String,
    /// A requested name that no package has or provides.
    pub unknown: Option<String>,
}

impl From<String> for Unsolvable {
    fn from(explanation: String) -> Self {
        Self {
            explanation,
            unknown: None,
        }
    }
}

/// The positions in `candidates` of a consistent system that has the essential packages and
/// `requested`, sorted by name. Of two requests that compete, the earlier gets its best version.
pub fn solve<'a>(
    candidates: &'a [Candidate<'a>],
    arch: Arch,
    requested: &[Relation<'a>],
) -> Result<Vec<usize>, Unsolvable> {
    let universe = Universe::new(candidates, arch);
    let essential: BTreeSet<_> = universe.essential().collect();
    let essential = essential.into_iter().flat_map(Relation::parse);
    let roots: Vec<_> = requested.iter().copied().chain(essential).collect();
    // A virtual name comes last, because another request may well provide it.
    let (real, virtual_names): (Vec<_>, Vec<_>) =
        (roots.into_iter()).partition(|root| !universe.versions(root.name).is_empty());
    let search = Search {
        roots: real
            .into_iter()
            .chain(virtual_names)
            .map(|root| vec![root])
            .collect(),
        universe,
        choices: Vec::new(),
        offered: HashMap::new(),
        barred: HashMap::new(),
    };
    search.run()
}

/// A position in the list of choices.
type Level = usize;

/// One clause to be met: a root, or a dependency of a chosen package.
#[derive(Clone, Copy)]
struct Goal {
    owner: Option<Level>,
    clause: usize,
}

/// A goal, and how far the search for its package has got.
struct Attempt {
    goal: Goal,
    untried: std::vec::IntoIter<Id>,
    /// The earlier choices that brought the goal about, or ruled out an option.
    culprits: BTreeSet<Level>,
    /// Why the best option failed.
    failure: Option<Unsolvable>,
}

struct Choice<'a> {
    id: Id,
    attempt: Attempt,
    depends: Vec<Vec<Relation<'a>>>,
    /// Its `Conflicts` and `Breaks`. An image is never half installed, so the two are alike.
    bars: Vec<Bar<'a>>,
}

#[derive(Clone, Copy)]
struct Bar<'a> {
    verb: &'static str,
    relation: Relation<'a>,
}

/// Why an option cannot join an earlier choice.
enum Clash<'a> {
    OtherVersion,
    BarredByIt(Bar<'a>),
    BarsIt(Bar<'a>),
}

struct Search<'a> {
    universe: Universe<'a>,
    roots: Vec<Vec<Relation<'a>>>,
    /// Those made for roots come first.
    choices: Vec<Choice<'a>>,
    /// The choices that have or provide each name.
    offered: HashMap<&'a str, Vec<Level>>,
    barred: HashMap<&'a str, Vec<(Level, Bar<'a>)>>,
}

impl<'a> Search<'a> {
    fn run(mut self) -> Result<Vec<Id>, Unsolvable> {
        let mut dead_ends = 0;
        let mut from = Goal {
            owner: None,
            clause: 0,
        };
        while let Some(mut attempt) = self.next_unmet(from) {
            while let Some(mut failed) = self.choose(attempt)? {
                let failure = failed
                    .failure
                    .unwrap_or_else(|| self.explain_absence(failed.goal));
                dead_ends += 1;
                if dead_ends > MAX_DEAD_ENDS {
                    return Err(explain::giving_up(&failure));
                }
                let Some(undone) = failed.culprits.pop_last().and_then(|to| self.undo(to)) else {
                    return Err(failure);
                };
                attempt = undone;
                attempt.culprits.append(&mut failed.culprits);
                attempt.failure.get_or_insert(failure);
            }
            let level = self.choices.len() - 1;
            from = match self.choices[level].attempt.goal {
                root @ Goal { owner: None, .. } => root.next(),
                _ => Goal::first_of(level),
            };
        }
        let mut ids: Vec<_> = self.choices.iter().map(|choice| choice.id).collect();
        ids.sort_by_key(|&id| self.universe.package(id).name);
        Ok(ids)
    }

    fn clause(&self, goal: Goal) -> Option<&[Relation<'a>]> {
        let clauses = goal
            .owner
            .map_or(&self.roots, |level| &self.choices[level].depends);
        clauses.get(goal.clause).map(Vec::as_slice)
    }

    /// The first goal from `goal` on that no choice meets.
    fn next_unmet(&self, mut goal: Goal) -> Option<Attempt> {
        loop {
            let Some(clause) = self.clause(goal) else {
                goal = self.after_last_clause(goal.owner)?;
                continue;
            };
            let mut options = self.universe.options(clause);
            if goal.owner.is_none() && !self.universe.versions(clause[0].name).is_empty() {
                // Who asks for a real package does not want a stand-in.
                options.retain(|&id| self.universe.package(id).name == clause[0].name);
            }
            if !options.iter().any(|&id| self.is_chosen(id)) {
                return Some(Attempt {
                    goal,
                    untried: options.into_iter(),
                    culprits: goal.owner.into_iter().collect(),
                    failure: None,
                });
            }
            goal = goal.next();
        }
    }

    fn after_last_clause(&self, owner: Option<Level>) -> Option<Goal> {
        let reason = owner.map(|level| self.choices[level].attempt.goal);
        if let Some(dependency) = reason.filter(|goal| goal.owner.is_some()) {
            return Some(dependency.next());
        }
        let level = owner.map_or(0, |level| level + 1);
        let is_root = self.choices.get(level)?.attempt.goal.owner.is_none();
        is_root.then_some(Goal::first_of(level))
    }

    fn is_chosen(&self, id: Id) -> bool {
        let levels = self.offered.get(self.universe.package(id).name);
        levels.is_some_and(|levels| levels.iter().any(|&level| self.choices[level].id == id))
    }

    /// Takes the next option that fits, or hands the attempt back if none is left.
    fn choose(&mut self, mut attempt: Attempt) -> Result<Option<Attempt>, Unsolvable> {
        while let Some(id) = attempt.untried.next() {
            let package = self.universe.package(id);
            let parse = |field| {
                let parsed: anyhow::Result<Vec<_>> = clauses(field).collect();
                parsed.map_err(|error| format!("{}: {error}", self.label(id)))
            };
            let mut bars = Vec::new();
            for (verb, field) in [
                ("conflicts with", package.conflicts),
                ("breaks", package.breaks),
            ] {
                let relations = parse(field)?.into_iter().flatten();
                bars.extend(relations.map(|relation| Bar { verb, relation }));
            }
            if let Some((level, clash)) = self.clash(id, &bars) {
                attempt.culprits.insert(level);
                let explain = || self.explain_clash(attempt.goal, id, level, &clash);
                attempt.failure.get_or_insert_with(explain);
                continue;
            }
            let depends = [parse(package.pre_depends)?, parse(package.depends)?].concat();
            let level = self.choices.len();
            for name in self.names(id) {
                self.offered.entry(name).or_default().push(level);
            }
            for &bar in &bars {
                self.barred
                    .entry(bar.relation.name)
                    .or_default()
                    .push((level, bar));
            }
            self.choices.push(Choice {
                id,
                attempt,
                depends,
                bars,
            });
            return Ok(None);
        }
        Ok(Some(attempt))
    }

    fn names(&self, id: Id) -> impl Iterator<Item = &'a str> + use<'a> {
        let package = self.universe.package(id);
        let provided = provided_by(package).map(|relation| relation.name);
        provided.chain([package.name])
    }

    /// A package is not yet chosen when it is checked, so it never bars itself.
    fn clash(&self, id: Id, bars: &[Bar<'a>]) -> Option<(Level, Clash<'a>)> {
        let package = self.universe.package(id);
        let chosen = |level: Level| self.universe.package(self.choices[level].id);
        let offering = |name: &str| self.offered.get(name).into_iter().flatten().copied();

        let twin = offering(package.name).find(|&level| chosen(level).name == package.name);
        let twin = twin.map(|level| (level, Clash::OtherVersion));
        let barring = (self
            .names(id)
            .filter_map(|name| self.barred.get(name))
            .flatten())
        .filter(|(_, bar)| self.universe.matches(package, &bar.relation))
        .map(|&(level, bar)| (level, Clash::BarredByIt(bar)));
        let barred = bars.iter().filter_map(|&bar| {
            let is_meant = |&level: &Level| self.universe.matches(chosen(level), &bar.relation);
            Some((
                offering(bar.relation.name).find(is_meant)?,
                Clash::BarsIt(bar),
            ))
        });
        let clashes = twin.into_iter().chain(barring).chain(barred);
        clashes.min_by_key(|(level, _)| *level)
    }

    /// Takes back the choice at `level` and all after it, and gives that choice's attempt.
    fn undo(&mut self, level: Level) -> Option<Attempt> {
        let undone = self.choices.split_off(level);
        for choice in &undone {
            for name in self.names(choice.id) {
                self.offered.get_mut(name).and_then(Vec::pop);
            }
            for bar in &choice.bars {
                self.barred.get_mut(bar.relation.name).and_then(Vec::pop);
            }
        }
        undone.into_iter().next().map(|choice| choice.attempt)
    }
}

impl Goal {
    fn first_of(level: Level) -> Self {
        Self {
            owner: Some(level),
            clause: 0,
        }
    }

    fn next(self) -> Self {
        Self {
            clause: self.clause + 1,
            ..self
        }
    }
}
