//! A plan as text. What hosts share is said once, so its length follows the edits, not the hosts.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Action, HostPlan, Plan, StrayKind};
use crate::words::{printable, quoted_lines, some_of};

/// Starts a cause that is no change, and that is never abridged away.
pub(super) const CAUTION: &str = "caution: ";
const MOST_NAMES: usize = 8;
const MOST_SUBSETS: usize = 10;
const MOST_CAUSES_AFTERWARDS: usize = 25;
const MOST_DIFF_LINES: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Item<'a> {
    Stale(&'a str),
    FailedBefore(&'a str),
    Cause(&'a str),
    Diff(&'a str),
}

struct Page {
    lines: Vec<String>,
    is_full: bool,
}

impl Plan {
    /// `changed` is what to say of the hosts that differ. Unless `is_full`, long lists are cut.
    pub fn describe(&self, changed: &str, is_full: bool) -> String {
        let mut page = Page {
            lines: Vec::new(),
            is_full,
        };
        let mut groups: BTreeMap<_, Vec<&HostPlan>> = BTreeMap::new();
        for host in &self.hosts {
            let key = (&host.pool, host.action, heading(host));
            groups.entry(key).or_default().push(host);
        }
        for ((pool, _, heading), hosts) in &groups {
            let names = page.names(hosts.iter().map(|host| host.name.as_str()));
            page.add(0, &format!("{names} (pool {pool}): {heading}"));
            page.group(hosts);
        }
        for pool in &self.pools {
            page.add(
                0,
                &format!("Pool {}, which pulls: {}", pool.name, heading(pool)),
            );
            let nodes = self.hosts.iter().filter(|host| host.pool == pool.pool);
            let told: HashSet<_> = nodes.flat_map(items).collect();
            let untold = items(pool).filter(|item| !told.contains(item));
            untold.for_each(|item| page.item(2, item));
        }
        for other in &self.others {
            page.add(0, &format!("{}:", other.name));
            other.causes.iter().for_each(|cause| page.add(2, cause));
        }
        self.describe_removed(&mut page);
        let is_managed =
            |host: &HostPlan| host.action == Action::Replace && !self.scaling.replaces(&host.name);
        if self.hosts.iter().any(is_managed) {
            page.add(0, "Machines are replaced by `kbuild machines apply`.");
        }
        page.add(0, &self.summary(changed));
        page.lines.join("\n")
    }

    fn describe_removed(&self, page: &mut Page) {
        let (shown, rest) = self
            .removed
            .split_at(page.most(MOST_SUBSETS, self.removed.len()));
        for stray in shown {
            let kind = match stray.kind {
                StrayKind::Node => "Node",
                StrayKind::EtcdMember => "etcd member",
                StrayKind::Host => "Host",
            };
            let name = &stray.name;
            page.add(
                0,
                &format!("{kind} {name} has left the spec. To remove it:"),
            );
            stray.how.iter().for_each(|step| page.add(2, step));
        }
        if !rest.is_empty() {
            let names = page.names(rest.iter().map(|stray| stray.name.as_str()));
            page.add(0, &format!("So have {names}; -v says how to remove each."));
        }
    }

    pub(super) fn summary(&self, changed: &str) -> String {
        let mut counts = [changed, "up to date", "failed", "not reached"].map(|label| (label, 0));
        for host in &self.hosts {
            let (_, count) = match (host.action, &host.error) {
                (Action::Unreachable, _) => &mut counts[3],
                (_, Some(_)) => &mut counts[2],
                (Action::None, None) => &mut counts[1],
                (_, None) => &mut counts[0],
            };
            *count += 1;
        }
        let counts = counts.iter().filter(|(_, count)| *count > 0);
        let counts: Vec<_> = counts.map(|(label, n)| format!("{n} {label}")).collect();
        match counts.is_empty() {
            true if self.pools.is_empty() => "The spec lists no hosts.".into(),
            true => "Hosts: none.".into(),
            false => format!("Hosts: {}.", counts.join(", ")),
        }
    }
}

impl HostPlan {
    /// Diffs and long lists are for deciding; afterwards they would bury the outcome.
    pub fn abridge(&mut self) {
        self.diffs.clear();
        let is_change = |cause: &mut String| !cause.starts_with(CAUTION);
        if self.causes.len() > MOST_CAUSES_AFTERWARDS {
            let changes = self.causes.extract_if(.., is_change).count();
            self.causes.insert(0, format!("{changes} changes"));
        }
    }
}

fn heading(host: &HostPlan) -> String {
    match host.action {
        Action::Unreachable => host.action.name().into(),
        _ if host.error.is_some() => "failed".into(),
        action if host.drains => format!("{}, with a drain", action.name()),
        action => action.name().into(),
    }
}

/// Errors are not among them: those go to standard error.
fn items(host: &HostPlan) -> impl Iterator<Item = Item<'_>> {
    let stale = host.stale.as_deref().map(Item::Stale);
    let failed = host.failed_before.as_deref().map(Item::FailedBefore);
    let causes = host.causes.iter().map(|cause| Item::Cause(cause));
    let diffs = host.diffs.iter().map(|diff| Item::Diff(diff));
    let all = stale.into_iter().chain(failed).chain(causes).chain(diffs);
    all.filter(|_| host.error.is_none())
}

impl Page {
    fn add(&mut self, indent: usize, text: &str) {
        self.lines
            .push(format!("{:indent$}{}", "", printable(text)));
    }

    fn most(&self, limit: usize, count: usize) -> usize {
        if self.is_full {
            count
        } else {
            count.min(limit)
        }
    }

    fn names<'a>(&self, names: impl ExactSizeIterator<Item = &'a str>) -> String {
        let shown = self.most(MOST_NAMES, names.len());
        some_of(names, shown)
    }

    /// First what all of `hosts` share, then what only some have.
    fn group(&mut self, hosts: &[&HostPlan]) {
        let mut order = Vec::new();
        let mut holders: HashMap<Item, Vec<&str>> = HashMap::new();
        for host in hosts {
            for item in items(host) {
                let names = holders.entry(item).or_insert_with(|| {
                    order.push(item);
                    Vec::new()
                });
                if names.last() != Some(&host.name.as_str()) {
                    names.push(&host.name);
                }
            }
        }
        order.sort_by_key(|item| matches!(item, Item::Diff(_)));
        let mut subsets: BTreeMap<_, Vec<Item>> = BTreeMap::new();
        for item in order {
            let names = &holders[&item];
            let missing = hosts.len().saturating_sub(names.len());
            subsets.entry((missing, names)).or_default().push(item);
        }
        let shown = self.most(MOST_SUBSETS, subsets.len());
        let mut subsets = subsets.into_iter();
        for ((missing, names), items) in subsets.by_ref().take(shown) {
            if missing > 0 {
                let names = self.names(names.iter().copied());
                self.add(2, &format!("only on {names}:"));
            }
            let indent = if missing > 0 { 4 } else { 2 };
            items.into_iter().for_each(|item| self.item(indent, item));
        }
        let mut rest: Vec<&str> = subsets.flat_map(|((_, names), _)| names.clone()).collect();
        rest.sort_unstable();
        rest.dedup();
        if !rest.is_empty() {
            let names = self.names(rest.into_iter());
            self.add(2, &format!("more on {names}; see them with --host or -v"));
        }
    }

    fn item(&mut self, indent: usize, item: Item) {
        match item {
            Item::Cause(cause) => self.add(indent, cause),
            Item::Stale(why) => self.add(indent, &format!("refused without --force: {why}")),
            Item::FailedBefore(why) => {
                let text = "not applied again without --retry, since this config failed here";
                let text = quoted_lines(&format!("{text}: {why}"));
                text.lines().for_each(|line| self.add(indent, line));
            }
            Item::Diff(diff) => {
                let count = diff.lines().count();
                let shown = self.most(MOST_DIFF_LINES, count);
                for line in diff.lines().take(shown) {
                    self.add(indent + 2, line);
                }
                if shown < count {
                    let more = count - shown;
                    self.add(indent + 2, &format!("… {more} more lines, which -v shows"));
                }
            }
        }
    }
}
