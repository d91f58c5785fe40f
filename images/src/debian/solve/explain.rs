//! Words for a dead end: what is wrong, and the chain of dependencies that led to each side.

use std::collections::BTreeSet;

use super::{Bar, Clash, Goal, Id, Level, Search, Unsolvable};

const MAX_LISTED: usize = 8;

impl Search<'_> {
    pub(super) fn label(&self, id: Id) -> String {
        let package = self.universe.package(id);
        format!("{} {}", package.name, package.version)
    }

    pub(super) fn explain_absence(&self, goal: Goal) -> Unsolvable {
        let clause = self.clause(goal).unwrap_or_default();
        let near = clause
            .iter()
            .flat_map(|r| self.universe.answering_to(r.name));
        let near: BTreeSet<_> = near.map(|id| self.label(id)).collect();
        let near: Vec<_> = near.into_iter().take(MAX_LISTED).collect();
        let wanted = self.wording(goal);
        let mut explanation = match near.as_slice() {
            [] => format!("there is no package {wanted}"),
            _ => format!("nothing meets {wanted}; there is only {}", near.join(", ")),
        };
        if goal.owner.is_some() {
            explanation += &self.chain(goal);
        }
        let is_unknown = goal.owner.is_none() && near.is_empty();
        Unsolvable {
            explanation,
            unknown: (clause.first().filter(|_| is_unknown)).map(|r| r.name.to_owned()),
        }
    }

    pub(super) fn explain_clash(
        &self,
        goal: Goal,
        id: Id,
        with: Level,
        clash: &Clash,
    ) -> Unsolvable {
        let earlier = &self.choices[with];
        let (new, old) = (self.label(id), self.label(earlier.id));
        let barring = |subject, Bar { verb, relation }: &Bar, object| {
            format!("{subject} {verb} {relation}, so it cannot be installed with {object}")
        };
        let headline = match clash {
            Clash::OtherVersion => format!("{new} and {old} cannot both be installed"),
            Clash::BarredByIt(bar) => barring(old, bar, new),
            Clash::BarsIt(bar) => barring(new, bar, old),
        };
        (headline + &self.chain(earlier.attempt.goal) + &self.chain(goal)).into()
    }

    /// A line such as "the image needs a; a 1 depends on b | c; c 2 depends on d (>= 3)".
    fn chain(&self, mut goal: Goal) -> String {
        let mut links = Vec::new();
        while let Some(level) = goal.owner {
            let owner = &self.choices[level];
            links.push(format!(
                "{} depends on {}",
                self.label(owner.id),
                self.wording(goal)
            ));
            goal = owner.attempt.goal;
        }
        let name = self.wording(goal);
        let best = self.universe.versions(&name).first();
        links.push(match best {
            Some(&id) if self.universe.package(id).essential => format!("{name} is essential"),
            _ => format!("the image needs {name}"),
        });
        links.reverse();
        format!("\n  {}", links.join("; "))
    }

    fn wording(&self, goal: Goal) -> String {
        let alternatives = self.clause(goal).into_iter().flatten();
        let texts: Vec<_> = alternatives.map(ToString::to_string).collect();
        texts.join(" | ")
    }
}

pub(super) fn giving_up(last: &Unsolvable) -> Unsolvable {
    let advice = "too many combinations conflict; name the alternatives that you want";
    format!("{advice}. The last conflict: {last}").into()
}
