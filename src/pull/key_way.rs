//! How a pool's key gets to its machines.

use kbuild_agent::cloud::SecretStore;

use crate::cloud::names;
use crate::cluster::{Cluster, Platform, Pool, Role};

pub enum KeyWay {
    UserData,
    /// With the store's credentials, if the pool has any.
    Stored(SecretStore),
    /// It opens the CAs' keys, and kbuild knows no secret store in this cloud.
    Brought,
}

impl KeyWay {
    pub fn of(cluster: &Cluster, pool: &Pool) -> Self {
        let cloud = cluster.cloud.as_ref();
        let Some(cloud) = cloud.filter(|it| !it.is_trial && it.groups.contains_key(&pool.name))
        else {
            return Self::UserData;
        };
        match (cloud.platform, pool.role) {
            (Platform::Aws, _) => Self::Stored(SecretStore::Aws {
                region: cloud.region.clone(),
                parameter: names::pool_key_parameter(cloud, &pool.name),
            }),
            (Platform::Gce, _) => Self::Stored(SecretStore::Gce {
                project: cloud.settings.text("project").unwrap_or_default().into(),
                secret: names::pool_key_secret(cloud, &pool.name),
            }),
            (_, Role::ControlPlane | Role::Etcd) => Self::Brought,
            _ => Self::UserData,
        }
    }
}
