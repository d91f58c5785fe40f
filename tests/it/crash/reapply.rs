//! `reapply`, to a host behind a real sshd and to a pool that pulls.

use super::kill::{self, Moments};
use super::project::{KUBERNETES, assert_kept, secrets};
use super::*;
use crate::reapply::sshd::{self, PORT, Sshd};
use crate::support::{AGENT, eventually};

/// The control plane's host is only asked whether it has a CA, but its certificates are issued too.
const POOLS: &str = "--pool web --pool edge";

struct Lab {
    start: Project,
    host: Sshd,
    _control: Sshd,
}

impl Lab {
    fn new() -> Self {
        let start = Project::empty();
        let key = sshd::keygen(&start.path("id"));
        let [host, control] = [(); 2].map(|()| Sshd::start(&key));
        for host in [&host, &control] {
            fs::copy(AGENT, host.path("/usr/bin/kbuild-agent")).unwrap();
        }
        let files = "files.'/srv/app/a'.source = 'text'\nfiles.'/srv/app/b/c'.source = 'text'";
        let (web, cp) = (host.address, control.address);
        let spec = format!(
            "cluster = {{ name = 'shop', kubernetes = '1.34', endpoint = 'https://{cp}:6443' }}\n\
             ssh = {{ identity = 'id', port = {PORT} }}\npull.url = '/proc/self/cwd/pool'\n\
             [pools.web]\nrole = 'plain'\nhosts.web = '{web}'\n{files}\n\
             [pools.edge]\nrole = 'plain'\ncount = {{ min = 0, max = 1 }}\n{files}\n\
             {KUBERNETES}hosts.cp = '{cp}'\n"
        );
        start.write("kbuild.toml", spec);
        start.write("text", "first");
        Self {
            start,
            host,
            _control: control,
        }
    }

    /// What the host's files say, which must be one thing, and the config that its agent has.
    fn found(&self) -> (String, Value) {
        // An agent goes on with what it has been asked.
        eventually("the sessions to end", || self.host.sessions().is_empty());
        let status = self.host.sh("kbuild-agent status --json").json();
        assert_eq!(status["drift"], serde_json::json!([]));
        let [one, other] = ["/srv/app/a", "/srv/app/b/c"]
            .map(|path| fs::read_to_string(self.host.path(path)).unwrap_or_default());
        assert_eq!(one, other);
        (one, status)
    }

    /// Kills a run, and has the next one finish. Gives whether the first had changed the host.
    fn round(&self, project: &Project, killer: &mut kill::Killer) -> bool {
        let (reapply, text) = (format!("reapply {POOLS}"), project.read("text"));
        let (old, _) = self.found();
        killer.run(command(project, &reapply));
        let ((found, _), issued) = (self.found(), secrets(project));
        assert!(found == old || found == text, "{found}");

        kbuild(project, &reapply).ok();
        kbuild(project, &format!("plan --exit-code {POOLS}")).ok();
        let (now, status) = self.found();
        assert_eq!((now, &status["pending"]), (text.clone(), &Value::Null));
        let built = kbuild(project, "build --json config/web").ok().json();
        assert_eq!(status["current"]["config"], built["artifacts"][0]["id"]);
        assert_kept(&issued, &secrets(project));
        // A run with nothing left to do does not write the claim, and so clears nothing beside it.
        let mut litter = litter(&project.outside(""));
        if let Some(at) = litter.iter().position(|it| it.contains("clusters/shop/.")) {
            litter.remove(at);
        }
        assert_eq!(litter, [""; 0]);
        found == text
    }
}

/// Each round has a new cluster, with no key, no secret and no pinned host key.
fn kill_first_run(moments: Moments) -> Vec<String> {
    let (lab, mut all) = (Lab::new(), None);
    kill::at(moments, |killer| {
        lab.host.sh("rm -rf /var/lib/kbuild /run/kbuild /srv/app");
        let project = twin_of(&lab.start);
        let is_applied = lab.round(&project, killer);
        // This opens the CAs' keys, if anything is left to sign.
        kbuild(&project, "build cert/").ok();
        let found = names(&project.path("kbuild.secrets"));
        assert_eq!(*all.get_or_insert(found.clone()), found);
        if is_applied { "new" } else { "old" }.into()
    })
}

fn kill_change(moments: Moments) -> Vec<String> {
    let (lab, mut number) = (Lab::new(), 0);
    kbuild(&lab.start, &format!("reapply {POOLS}")).ok();
    kill::at(moments, |killer| {
        number += 1;
        lab.start.write("text", number.to_string());
        if lab.round(&lab.start, killer) {
            "new"
        } else {
            "old"
        }
        .into()
    })
}

#[test]
#[ignore = "needs tests/run"]
fn a_first_reapply_is_killed() {
    kill_first_run(Moments::Random(2));
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn reapply_is_killed_a_hundred_times() {
        assert_eq!(kill_first_run(Moments::Random(40)), ["new", "old"]);
        assert_eq!(kill_change(Moments::Random(60)), ["new", "old"]);
    }
}
