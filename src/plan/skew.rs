//! Kubernetes' rules on which minor versions may run side by side.

use std::collections::BTreeMap;

use crate::cluster::KubernetesVersion;

const MOST_LAG: u16 = KubernetesVersion::MOST_LAG;

/// A host, whose programs all have one version. Versions have no patch number here.
pub struct Member<'a> {
    pub name: &'a str,
    pub is_control_plane: bool,
    pub runs: Option<KubernetesVersion>,
    /// From this run, in which the control plane goes up first and down last.
    pub gets: Option<KubernetesVersion>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Forward,
    Back { force: bool },
}

impl Member<'_> {
    pub fn goes_down(&self) -> bool {
        self.gets.is_some() && self.gets < self.runs
    }
}

/// Why each of the members that get a version may not have it.
pub fn refusals<'a>(members: &[Member<'a>], way: Way) -> BTreeMap<&'a str, String> {
    let servers = || members.iter().filter(|it| it.is_control_plane);
    let now = |it: &Member<'a>| Some((it.runs?, it.name));
    let after = |it: &Member<'a>| Some((it.gets.or(it.runs)?, it.name));
    let oldest_server = servers().filter_map(now).min();
    let (oldest_after, newest_after) = (
        servers().filter_map(after).min(),
        servers().filter_map(after).max(),
    );
    let (oldest, newest) = (
        members.iter().filter_map(now).min(),
        members.iter().filter_map(now).max(),
    );

    let for_server = |gets: KubernetesVersion| {
        if let Some((runs, name)) = oldest_server.filter(|it| gets.minor > it.0.minor + 1) {
            let next = KubernetesVersion {
                minor: runs.minor + 1,
                ..runs
            };
            return Some(format!(
                "Kubernetes {gets} would skip a minor version, as {name} runs {runs}; bring the \
                 whole control plane to {next} first"
            ));
        }
        if let Some((runs, name)) = newest.filter(|it| gets < it.0) {
            return Some(format!(
                "the control plane cannot go down to Kubernetes {gets}, as {name} runs {runs}; \
                 `kbuild rollback --force` undoes an upgrade"
            ));
        }
        let (runs, name) = oldest.filter(|it| gets.minor > it.0.minor + MOST_LAG)?;
        Some(format!(
            "Kubernetes {gets} would leave the kubelet of {name}, which runs {runs}, more than \
             {MOST_LAG} minor versions behind; upgrade that first"
        ))
    };
    let for_worker = |gets: KubernetesVersion| {
        if let Some((runs, name)) = oldest_after.filter(|it| gets > it.0) {
            return Some(format!(
                "its kubelet {gets} would be newer than the control plane, where {name} runs \
                 {runs}; upgrade that first"
            ));
        }
        let (runs, name) = newest_after.filter(|it| it.0.minor > gets.minor + MOST_LAG)?;
        Some(format!(
            "its kubelet {gets} would be more than {MOST_LAG} minor versions behind {name}, which \
             runs {runs}; give it a newer one"
        ))
    };
    let for_server_going_back = |gets: KubernetesVersion, force: bool| {
        let workers = members.iter().filter(|it| !it.is_control_plane);
        if let Some((runs, name)) = workers.filter_map(after).max().filter(|it| it.0 > gets) {
            return Some(format!(
                "Kubernetes {gets} would be older than the kubelet of {name}, which runs {runs}; \
                 take that back first, with --pool or --host"
            ));
        }
        (!force).then(|| {
            format!(
                "Kubernetes does not support taking a control plane down to {gets}, which may not \
                 read what the newer version has stored. Pass --force, and be ready to restore the \
                 snapshot of etcd from before the upgrade"
            )
        })
    };
    let refusal = |member: &Member<'a>| {
        let gets = member.gets.filter(|gets| member.runs != Some(*gets))?;
        let why = match (member.is_control_plane, way) {
            (true, Way::Back { force }) if member.goes_down() => for_server_going_back(gets, force),
            (true, _) => for_server(gets),
            (false, _) => for_worker(gets),
        };
        Some((member.name, why?))
    };
    members.iter().filter_map(refusal).collect()
}

#[test]
fn each_rule_refuses_the_host_that_would_break_it() {
    // Each host is NAME:RUNS:GETS, and those named c… are the control plane.
    for (hosts, refused, words) in [
        ("c1:33:34 c2:33:34 w:33:34", "", ""),
        ("c1:33:34 c2:33: w:31:", "", ""),
        ("c1:34: w:31:34", "", ""),
        ("c1::35 w::35", "", ""),
        ("c1:34:34 w:30:", "", ""),
        ("c1:33:35 w:33:35", "c1", "to 1.34 first"),
        ("c1:34:35 c2:33:", "c1", "as c2 runs 1.33"),
        ("c1:34:33 w:33:", "c1", "cannot go down"),
        ("c1:33:34 w:30:34", "c1", "kubelet of w"),
        ("c1:33:34 c2:33: w:33:34", "w", "where c2 runs 1.33"),
        ("c1:34: w:31:30", "w", "behind c1"),
    ] {
        let version = |minor: &str| format!("1.{minor}").parse().ok();
        let members = Vec::from_iter(hosts.split(' ').map(|host| {
            let parts = Vec::from_iter(host.split(':'));
            Member {
                name: parts[0],
                is_control_plane: host.starts_with('c'),
                runs: version(parts[1]),
                gets: version(parts[2]),
            }
        }));
        let found = refusals(&members, Way::Forward);
        assert_eq!(String::from_iter(found.keys().copied()), refused, "{hosts}");
        assert!(found.values().all(|why| why.contains(words)), "{found:?}");
    }
}
