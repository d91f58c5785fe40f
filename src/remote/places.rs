//! Where the keys to a cluster are kept: beside its spec, or in a trial's own folder.

use std::path::{Path, PathBuf};

use crate::cluster::Cluster;
use crate::secrets::{self, Access};

pub const KNOWN_HOSTS: &str = "kbuild.known_hosts";

#[derive(Clone, Debug)]
pub struct Places {
    /// The spec's folder, which holds the lock in a trial too.
    pub dir: PathBuf,
    /// The local store. This and the key file are absent for a user who has no place for them.
    pub store: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub secrets: PathBuf,
    pub known_hosts: PathBuf,
    /// The folder that holds the record of listed machines.
    pub record_dir: PathBuf,
    /// Present exactly in a trial, where it is the only ssh key that is offered.
    pub trial_identity: Option<PathBuf>,
    /// Whether the API of the spec's `[cloud]` may be called: never in a trial, or with `--offline`.
    pub reaches_cloud: bool,
}

impl Places {
    /// Names a trial's folder, to make kbuild see that trial in place of the real cluster.
    pub const TRIAL_VARIABLE: &str = "KBUILD_TRIAL";

    /// The real cluster's, for the spec in `dir`.
    pub fn new(dir: &Path, store: Option<PathBuf>, key_file: Option<PathBuf>) -> Self {
        Self {
            dir: dir.to_owned(),
            store,
            key_file,
            secrets: dir.join(secrets::FOLDER),
            known_hosts: dir.join(KNOWN_HOSTS),
            record_dir: dir.to_owned(),
            trial_identity: None,
            reaches_cloud: false,
        }
    }

    /// Moves every key into the folder `trial`, and takes from `cluster` whatever leads to the
    /// real one's people and servers.
    pub fn enter_trial(&mut self, trial: &Path, cluster: &mut Cluster) {
        *self = Self {
            dir: self.dir.clone(),
            trial_identity: Some(trial.join("id")),
            ..Self::new(trial, self.store.take(), Some(trial.join("key.txt")))
        };
        cluster.ssh.identity = self.trial_identity.clone();
        cluster.ssh.bastion = None;
        cluster.secrets.recipients.clear();
        cluster.cache.url = None;
        (cluster.cloud.iter_mut()).for_each(|cloud| cloud.is_trial = true);
        let kubernetes = cluster.kubernetes.as_mut();
        if let Some(own) = kubernetes.and_then(|it| it.options.service_accounts.as_mut()) {
            own.trial_folder = Some(trial.join("discovery-store"));
        }
        // A trial has no stock image to start them from.
        let stock = (cluster.pools.values_mut()).filter(|pool| pool.bootstrap.is_some());
        (stock.filter_map(|pool| pool.pulling.as_mut())).for_each(|it| it.count.min = 0);
    }

    pub fn is_trial(&self) -> bool {
        self.trial_identity.is_some()
    }

    pub fn access<'a>(&'a self, cluster: &'a Cluster) -> Access<'a> {
        Access {
            dir: &self.secrets,
            cluster: &cluster.name,
            recipients: &cluster.secrets.recipients,
            key_file: self.key_file.as_deref(),
        }
    }
}
