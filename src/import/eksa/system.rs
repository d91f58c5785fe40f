//! What runs on the machines: the control plane's settings, and each system's users and time.

use serde_json::{Value, json};

use super::Config;
use crate::cluster::{Account, Platform, SshKey};
use crate::import::{Draft, Node, Severity};
use crate::render::yaml;

const ENCRYPTION_FILE: &str = "/var/lib/kubeadm/encryption-config.yaml";
const ENCRYPTION_MOUNT: &str = "/etc/kubernetes/enc/encryption-config.yaml";
const KMS_SOCKETS: &str = "/var/run/kmsplugin/";

pub fn control_plane(config: &Config, pool: &Draft) {
    let given = config.spec.get("controlPlaneConfiguration");
    pool.flags("apiserver", &given.get("apiServerExtraArgs"));
    let issuer = config.spec.at("podIamConfig.serviceAccountIssuer");
    if let Some(own) = issuer.text() {
        let name = "service-account-issuer";
        let first = given.get("apiServerExtraArgs").get(name).text();
        let all: Vec<_> = first.into_iter().chain([own]).collect();
        pool.component_flag("apiserver", name, all.join(","), &issuer);
    }
    let mask = config.spec.at("clusterNetwork.nodes.cidrMaskSize");
    pool.component_flag(
        "controller_manager",
        "node-cidr-mask-size",
        mask.number(),
        &mask,
    );
    let policy = given.get("auditPolicyContent");
    config
        .machines()
        .set("audit_policy", policy.verbatim(), &policy);
    let skips = given.get("skipAdmissionForSystemResources");
    if !skips.default_is("false") {
        skips.lose(
            "only EKS Distro's API server has this; exempt system namespaces in your webhooks",
        );
    }
    encryption(config, pool, &config.spec.get("etcdEncryption"));
}

/// At EKS Anywhere's paths, since what it encrypted must stay readable.
fn encryption(config: &Config, pool: &Draft, given: &Node) {
    let provider = |item: &Node| {
        let kms = item.get("kms");
        json!({ "kms": {
            "apiVersion": "v1",
            "name": kms.get("name").required_text().ok(),
            "endpoint": kms.get("socketListenAddress").required_text().ok(),
            "cachesize": kms.get("cachesize").number().unwrap_or(1000),
            "timeout": kms.get("timeout").text().unwrap_or_else(|| "3s".to_owned()),
        }})
    };
    let rule = |item: &Node| {
        let mut providers: Vec<_> = item.get("providers").list().iter().map(provider).collect();
        providers.push(json!({ "identity": {} }));
        json!({ "resources": item.get("resources").texts(), "providers": providers })
    };
    let rules: Vec<_> = given.list().iter().map(rule).collect();
    if rules.is_empty() {
        return;
    }
    let content = yaml::document(&json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": rules,
    }));
    let file = json!({ "path": ENCRYPTION_FILE, "content": content });
    pool.table("machines").push("bootstrap_files", file, given);
    let volumes = json!([
        {
            "name": "encryption-config",
            "host_path": ENCRYPTION_FILE,
            "mount_path": ENCRYPTION_MOUNT,
            "type": "File",
            "read_only": true,
        },
        { "name": "kms-plugin", "host_path": KMS_SOCKETS, "mount_path": KMS_SOCKETS },
    ]);
    config.machines().set("apiserver_volumes", volumes, given);
    pool.component_flag(
        "apiserver",
        "encryption-provider-config",
        ENCRYPTION_MOUNT,
        given,
    );
    // From then on, an API server with such a provider does not start without it.
    let version = config.spec.get("kubernetesVersion");
    let minor = (version.peek()).and_then(|it| it.split('.').nth(1)?.parse::<u32>().ok());
    if minor >= Some(29) {
        pool.extend_flag(
            "apiserver",
            "feature-gates",
            vec!["KMSv1=true".into()],
            given,
        );
    }
}

/// `machine` is a machine config's spec.
pub fn host(config: &Config, pool: &Draft, machine: &Node) {
    let family = machine.get("osFamily");
    let usual = (config.platform == Platform::Vsphere).then(|| "bottlerocket".to_owned());
    if family
        .text()
        .or(usual)
        .is_some_and(|it| it == "bottlerocket")
    {
        let cause =
            "the system is Bottlerocket, which cannot read the cloud-config that kbuild asks for";
        let remedy =
            "before you apply, give the pool an Ubuntu or Red Hat image, or one of kbuild's";
        family.note(Severity::Loss, cause, remedy);
    }
    let host = machine.get("hostOSConfiguration");
    let servers = host.at("ntpConfiguration.servers");
    pool.table("machines")
        .offer("ntp_servers", servers.texts(), &servers);
    let bottlerocket = host.get("bottlerocketConfiguration");
    for (name, value) in bottlerocket.at("kernel.sysctlSettings").map() {
        pool.table("sysctls").offer(&name, value.text(), &value);
    }
    bottlerocket.advise("give it as a `kubelet` flag of the pool, or in an image's `kernel_args`");
    let remedy = "add each under /usr/local/share/ca-certificates in the pool's image";
    host.get("certBundles").lose(remedy);
}

/// One user that all pools share goes in `[ssh]`.
pub fn users(config: &Config, machines: &[(Draft, Node)]) {
    let lists: Vec<_> = machines
        .iter()
        .map(|(_, machine)| user_list(config, machine))
        .collect();
    if let Some([(name, keys)]) = lists.first().map(Vec::as_slice)
        && lists.iter().all(|list| *list == lists[0])
        && name.parse::<Account>().is_ok()
        && name != "root"
        && keys.iter().all(|key| key.parse::<SshKey>().is_ok())
    {
        let (ssh, from) = (config.out.table("ssh"), machines[0].1.get("users"));
        ssh.set("user", name.as_str(), &from);
        return ssh.set("authorized_keys", keys.clone(), &from);
    }
    for ((pool, machine), list) in machines.iter().zip(lists) {
        let list = list
            .into_iter()
            .map(|(name, keys)| json!({ "name": name, "authorized_keys": keys }));
        pool.table("machines")
            .offer("users", list.collect::<Value>(), &machine.get("users"));
    }
}

fn user_list(config: &Config, machine: &Node) -> Vec<(String, Vec<String>)> {
    let usual = match config.platform {
        Platform::Cloudstack => "capc",
        Platform::Nutanix => "eksa",
        Platform::Vsphere
            if machine
                .get("osFamily")
                .peek()
                .is_some_and(|it| it != "bottlerocket") =>
        {
            "capv"
        }
        _ => "ec2-user",
    };
    let user = |item: &Node| {
        let keys: Vec<_> = item
            .get("sshAuthorizedKeys")
            .list()
            .iter()
            .filter_map(ssh_key)
            .collect();
        let name = item.get("name").text().unwrap_or_else(|| usual.to_owned());
        if keys.is_empty() {
            let remedy = "add the key that EKS Anywhere made to `ssh.authorized_keys`";
            item.remark("this user has no ssh key, and is left out", remedy);
        }
        (!keys.is_empty()).then_some((name, keys))
    };
    let users: Vec<_> = machine
        .get("users")
        .list()
        .iter()
        .filter_map(user)
        .collect();
    if users.iter().map(|(_, keys)| keys.len()).sum::<usize>() > 1 {
        let cause = "EKS Anywhere lets in only the first key, and the spec all of them";
        machine
            .get("users")
            .remark(cause, "take out any that should not log in");
    }
    users
}

fn ssh_key(node: &Node) -> Option<String> {
    let text = node.text()?;
    let key = text.trim().parse::<SshKey>().inspect_err(|_| {
        let remedy = "put the line of a `.pub` file in its place";
        node.remark("this is no ssh public key, so it lets nobody in", remedy);
    });
    Some(key.map_or(text, |key| key.to_string()))
}
