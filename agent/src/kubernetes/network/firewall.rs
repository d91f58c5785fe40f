//! Two iptables chains: one masquerades what leaves the pod range, and one lets pods' traffic be
//! forwarded where the policy is to drop. Their jumps go last, so that others' rules come first.

use anyhow::Result;
use ipnet::IpNet;

use super::tool::run;

/// `own` is this node's part of `pods`.
pub fn ensure(own: IpNet, pods: IpNet) -> Result<()> {
    let (tool, multicast) = match own {
        IpNet::V4(_) => ("iptables", "224.0.0.0/4"),
        IpNet::V6(_) => ("ip6tables", "ff00::/8"),
    };
    let pods = pods.trunc();
    let masquerade = [
        format!("-d {multicast} -j RETURN"),
        format!("-s {own} ! -d {pods} -j MASQUERADE --random-fully"),
    ];
    ensure_chain(tool, "nat", "POSTROUTING", &masquerade)?;
    let forward = [
        format!("-s {pods} -j ACCEPT"),
        format!("-d {pods} -j ACCEPT"),
    ];
    ensure_chain(tool, "filter", "FORWARD", &forward)
}

/// `rules` are spelt as iptables prints them. A repair is one transaction.
fn ensure_chain(tool: &str, table: &str, hook: &str, rules: &[String]) -> Result<()> {
    let chain = format!("KBUILD-{hook}");
    let rules: String = rules
        .iter()
        .map(|rule| format!("-A {chain} {rule}\n"))
        .collect();
    let ask = |question: String| run(&format!("{tool} -w 5 -t {table} {question}"), "");
    let is_whole =
        ask(format!("-S {chain}")).is_ok_and(|held| held == format!("-N {chain}\n{rules}"));
    let jump = match ask(format!("-C {hook} -j {chain}")) {
        Ok(_) if is_whole => return Ok(()),
        Ok(_) => String::new(),
        Err(_) => format!("-A {hook} -j {chain}\n"),
    };
    let input = format!("*{table}\n:{chain} - [0:0]\n{rules}{jump}COMMIT\n");
    run(&format!("{tool}-restore -w 5 --noflush"), &input).map(drop)
}
