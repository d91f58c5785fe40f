//! containerd's registry mirrors and proxy.

use super::Scope;
use super::bootstrap::Bootstrap;
use crate::kubernetes::{self, REGISTRIES};

pub const MIRROR_CA: &str = "/etc/containerd/certs.d/mirror-ca.pem";
pub const PROXY_FILE: &str = "/etc/systemd/system/containerd.service.d/10-kbuild-proxy.conf";
pub const RESTART: &str = "systemctl daemon-reload && systemctl restart containerd";

pub(super) fn add(scope: &Scope, start: &mut Bootstrap) {
    let mirrors = &scope.kubernetes.options.registry_mirrors;
    let ca = (scope.shared.text("mirror_ca")).filter(|_| !mirrors.is_empty());
    if let Some(ca) = ca {
        start.file(MIRROR_CA, ca);
    }
    for (registry, urls) in mirrors {
        let name = registry.replace('*', "_default");
        let is_insecure = scope.shared.is_on("mirror_insecure");
        let hosts = hosts(urls, ca.is_some(), is_insecure);
        start.file(&format!("{REGISTRIES}/{name}/hosts.toml"), hosts);
    }
    let variables = proxy_variables(scope);
    if !variables.is_empty() {
        start.file(PROXY_FILE, kubernetes::environment(&variables));
        start.before.push(RESTART.to_owned());
    }
}

pub fn hosts(urls: &[String], has_ca: bool, is_insecure: bool) -> String {
    let table = |url: &String| {
        let mut table = kubernetes::mirror_table(url);
        // Else containerd would add a second /v2.
        if url.contains("/v2/") {
            table += "override_path = true\n";
        }
        if has_ca {
            table += &format!("ca = \"{MIRROR_CA}\"\n");
        }
        if is_insecure {
            table += "skip_verify = true\n";
        }
        table
    };
    urls.iter().map(table).collect()
}

pub(super) fn proxy_variables(scope: &Scope) -> Vec<(&'static str, &'static str, String)> {
    let endpoint = scope.kubernetes.endpoint.iter();
    let direct = endpoint.map(|at| at.host.to_string());
    kubernetes::proxy_variables(scope.inputs.cluster, scope.kubernetes, direct)
}
