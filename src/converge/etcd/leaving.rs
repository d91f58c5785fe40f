//! Taking named machines out of etcd, whether the spec still counts them or not.

use anyhow::{Context, Result, bail};

use crate::converge::Fleet;
use crate::etcd::check_flags;
use crate::etcd::membership::{self, Change, Member};
use crate::kubernetes::etcd_peer_url;
use crate::metal::verbs::Listed;

impl Fleet<'_> {
    /// All members, and those of `machines`, the dead first. Asks only if one could be a member.
    pub(in crate::converge) fn members_among(
        &self,
        machines: &[Listed],
    ) -> Result<(Vec<Member>, Vec<Member>)> {
        if self.gateway.etcd_hosts.is_empty() || !machines.iter().any(Listed::is_server) {
            return Ok(Default::default());
        }
        let view = self.view(None);
        let all = view.context("etcd's quorum cannot be checked")?.members;
        let is_theirs = |member: &&Member| {
            let is_own = |it: &Listed| member.is_at(&etcd_peer_url(it.host));
            (machines.iter()).any(|it| is_own(it) || member.name == it.name())
        };
        let mut theirs = Vec::from_iter(all.iter().filter(is_theirs).cloned());
        theirs.sort_by_key(|it| it.is_healthy);
        Ok((all, theirs))
    }

    /// Fails unless all can be made, one after the other.
    pub(in crate::converge) fn removals(&self, leaving: &[Listed]) -> Result<Vec<Change>> {
        let (all, theirs) = self.members_among(leaving)?;
        let changes = Vec::from_iter(theirs.iter().map(|it| it.removal(None)));
        if !changes.is_empty() {
            check_flags(self.cluster, &self.gateway.etcd_hosts)?;
        }
        let refusal = membership::refusal(&[], &all, &changes);
        match refusal.or_else(|| self.stranded_server(&all, &changes, leaving)) {
            Some(why) => bail!(why),
            None => Ok(changes),
        }
    }

    pub(in crate::converge) fn leave_etcd(
        &self,
        leaving: &[Listed],
        say: &dyn Fn(&str),
    ) -> Result<()> {
        for change in self.removals(leaving)? {
            if let Change::Remove { id, name, .. } = &change {
                say(&format!("etcd: removing the member {name}"));
                let removed = self.remove(&change, *id);
                removed.with_context(|| format!("cannot remove {name} from etcd"))?;
            }
        }
        Ok(())
    }
}
