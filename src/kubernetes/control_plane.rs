//! The API server, the controllers, and what is applied to the cluster.

use kbuild_agent::kubernetes::{ADDONS_DIR, CONTROL_HEALTH, Etcd, JOIN_GROUP, SEED_DIR};
use serde_json::{Value, json};

use super::service::{RENEW_FIRST, Service};
use super::{
    AGENT, Member, add_check, api_port, certificate, etcd, joining, key, kubeconfig, runtime,
    seats, trusted,
};
use crate::cluster::{Component, Kubernetes, Options, Pool, Probe, STOCK_BIN};
use crate::issuer::{self, Document};
use crate::node::Bundle;

pub const ENCRYPTION_CONFIG: &str = "/etc/kubernetes/encryption.json";
/// The one certificate of the cluster's CA that signs; `ca.crt` may hold several.
pub const SIGNING_CA: &str = "/etc/kubernetes/signing-ca.pem";
const ADMISSION: &str = "enable-admission-plugins";
const NODE_RESTRICTION: &str = "NodeRestriction";
const RBAC: &str = "rbac.authorization.k8s.io";
pub const OIDC_CA: &str = "/etc/kubernetes/oidc-ca.pem";

pub fn service_account_keys() -> String {
    format!("{SEED_DIR}/sa.pub")
}

pub fn add(member: &Member, bundle: &mut Bundle) {
    add_apiserver(member, bundle);
    if member.runs(Component::ControllerManager) {
        add_controllers(member, bundle);
    }
    add_addons(member, bundle);
    Service::running("kbuild-control", format!("{AGENT} control")).add_to(bundle);
    add_check(
        bundle,
        "addons",
        Probe::Http(format!("http://{CONTROL_HEALTH}/healthz")),
    );
}

fn add_apiserver(member: &Member, bundle: &mut Bundle) {
    let kubernetes = member.kubernetes;
    let etcd_servers = etcd::urls(member.cluster, etcd::CLIENT_PORT);
    let mut service = Service::new("kube-apiserver")
        .after("etcd")
        .with(&[RENEW_FIRST])
        // It says when it serves, so that the controllers can wait.
        .with(&["Type=notify", "TimeoutStartSec=5min", "LimitNOFILE=1048576"])
        // It calls itself with a certificate that only a restart renews.
        .with(&["RuntimeMaxSec=300d", "RuntimeRandomizedExtraSec=30d"])
        .host_flag("advertise-address", "${NODE_IP}")
        .flag_from(
            "secure-port",
            api_port(member.cluster, member.config),
            "cluster.endpoint",
        )
        .flag_from(
            "service-cluster-ip-range",
            kubernetes.services,
            "network.services",
        )
        .flag("allow-privileged", true)
        .flag("authorization-mode", "Node,RBAC")
        .flag(ADMISSION, NODE_RESTRICTION)
        .flag("encryption-provider-config", ENCRYPTION_CONFIG)
        .flag("profiling", false)
        // Without it, open watches hold a restart up for a whole minute.
        .flag("shutdown-watch-termination-grace-period", "2s")
        .flag("client-ca-file", trusted("ca"))
        .flag("tls-cert-file", certificate("apiserver"))
        .flag("tls-private-key-file", key("apiserver"))
        .flag_from("etcd-servers", etcd_servers.join(","), "pools")
        .flag("etcd-cafile", trusted("etcd-ca"))
        .flag("etcd-certfile", certificate("apiserver-etcd-client"))
        .flag("etcd-keyfile", key("apiserver-etcd-client"))
        .flag("kubelet-certificate-authority", trusted("ca"))
        .flag(
            "kubelet-client-certificate",
            certificate("apiserver-kubelet-client"),
        )
        .flag("kubelet-client-key", key("apiserver-kubelet-client"))
        .flag("kubelet-preferred-address-types", "InternalIP")
        .flag("service-account-key-file", service_account_keys())
        .flag("service-account-signing-key-file", key("sa"))
        .flag("proxy-client-cert-file", certificate("front-proxy-client"))
        .flag("proxy-client-key-file", key("front-proxy-client"))
        .flag("requestheader-client-ca-file", trusted("front-proxy-ca"))
        .flag("requestheader-allowed-names", "front-proxy-client")
        .flag("requestheader-extra-headers-prefix", "X-Remote-Extra-")
        .flag("requestheader-group-headers", "X-Remote-Group")
        .flag("requestheader-username-headers", "X-Remote-User");
    service = with_issuers(service, kubernetes);
    if let Some(oidc) = &kubernetes.options.oidc {
        for (flag, key, value) in &oidc.flags {
            service = service.flag_from(flag, value, &format!("kubernetes.oidc.{key}"));
        }
        if let Some(ca) = &oidc.ca {
            service = service.flag("oidc-ca-file", OIDC_CA);
            (bundle.file(OIDC_CA, ca).origin("kubernetes.oidc.ca"))
                .restart("kube-apiserver.service");
        }
        // The issuer is the one thing that the API server fetches from outside.
        runtime::add_proxy(member, bundle, "kube-apiserver");
    }
    if joining::pools(member.cluster).next().is_some() {
        service = service.flag_from("enable-bootstrap-token-auth", true, "pools");
    }
    let flags = &member.config.apiserver;
    if !flags.contains_key("etcd-servers") {
        service = service.with(&[&wait_for_etcd(member, &etcd_servers)]);
    }
    let mut etcds = seats::etcds(member.cluster).into_iter();
    if let Some(events) = etcds.find(|etcd| etcd.name == Etcd::EVENTS) {
        let servers = etcd::urls(member.cluster, events.client_port);
        let overrides = format!("/events#{}", servers.join(";"));
        service = (service.after(Etcd::EVENTS))
            .with(&[&wait_for_etcd(member, &servers)])
            .flag_from("etcd-servers-overrides", overrides, "cloud.etcd.events");
    }
    service = service.user_flags(member, "apiserver", flags);
    // It is what keeps one node from passing for another, so only naming it turns it off.
    let names_it = |flag| {
        flags
            .get(flag)
            .is_some_and(|list| list.value.to_string().contains(NODE_RESTRICTION))
    };
    if names_it("disable-admission-plugins") && !flags.contains_key(ADMISSION) {
        service = service.flag(ADMISSION, "");
    } else if let Some(own) = flags.get(ADMISSION)
        && !names_it(ADMISSION)
        && !names_it("disable-admission-plugins")
    {
        service = service.flag(
            ADMISSION,
            format!("{NODE_RESTRICTION},{}", own.value).trim_end_matches(','),
        );
    }
    service.add_to(bundle);

    member.kubeconfig(bundle, "super-admin", &[]);
    let ready = format!(
        "/usr/bin/kubectl --kubeconfig={} get --raw=/readyz",
        kubeconfig("super-admin")
    );
    add_check(
        bundle,
        "kube-apiserver",
        Probe::Command(ready.split(' ').map(String::from).collect()),
    );
}

fn with_issuers(service: Service, kubernetes: &Kubernetes) -> Service {
    let issuers = issuer::accepted(kubernetes);
    let Some(own) = &kubernetes.options.service_accounts else {
        return service.repeated_from(issuer::FLAG, &issuers, "cluster.domain");
    };
    // A token's usual audience is the issuer of its day, so each must stay one.
    let service = service
        .repeated_from(issuer::FLAG, &issuers, issuer::TABLE)
        .flag_from("api-audiences", issuers.join(","), issuer::TABLE);
    match own.issuer.as_deref().map(|url| Document::Keys.url(url)) {
        Some(keys) => service.flag_from("service-account-jwks-uri", keys, issuer::TABLE),
        None => service,
    }
}

/// The API server would exit after twenty seconds without a quorum, which counts as a crash.
fn wait_for_etcd(member: &Member, servers: &[String]) -> String {
    let etcdctl = match member.pool.bootstrap {
        Some(_) => format!("{STOCK_BIN}/etcdctl"),
        None => "etcdctl".into(),
    };
    format!(
        "ExecStartPre=/bin/sh -c 'until {etcdctl} --endpoints={} --cacert={} --cert={} --key={} get /; do sleep 1; done'",
        servers.join(","),
        trusted("etcd-ca"),
        certificate("apiserver-etcd-client"),
        key("apiserver-etcd-client"),
    )
}

/// The API server serves before it is healthy, and kube-controller-manager exits after ten seconds
/// of that, which counts as a crash. If this wait runs out, it starts anyway and says what is wrong.
fn wait_for_health(client: &str) -> String {
    format!(
        "ExecStartPre=-timeout 120 sh -c 'until /usr/bin/kubectl --kubeconfig={} get --raw=/healthz; do sleep 1; done'",
        kubeconfig(client)
    )
}

fn add_controllers(member: &Member, bundle: &mut Bundle) {
    let mut controller = |unit, client| {
        member.kubeconfig(bundle, client, &[unit]);
        Service::new(unit)
            .after("kube-apiserver")
            .flag("bind-address", "127.0.0.1")
            .flag("profiling", false)
            .flag("kubeconfig", kubeconfig(client))
            .flag("authentication-kubeconfig", kubeconfig(client))
            .flag("authorization-kubeconfig", kubeconfig(client))
            .flag("authentication-skip-lookup", true)
            .flag("client-ca-file", trusted("ca"))
    };
    let scheduler = controller("kube-scheduler", "scheduler");
    let manager = controller("kube-controller-manager", "controller-manager")
        .with(&["TimeoutStartSec=5min"])
        .with(&[&wait_for_health("controller-manager")])
        .flag("allocate-node-cidrs", true)
        .flag_from("cluster-cidr", member.kubernetes.pods, "network.pods")
        .flag_from(
            "service-cluster-ip-range",
            member.kubernetes.services,
            "network.services",
        )
        .flag_from("cluster-name", &member.cluster.name, "cluster.name")
        .flag("cluster-signing-cert-file", SIGNING_CA)
        .flag("cluster-signing-key-file", key("ca"))
        .flag("flex-volume-plugin-dir", super::node::VOLUME_PLUGINS)
        .flag("root-ca-file", trusted("ca"))
        .flag("service-account-private-key-file", key("sa"))
        .flag("use-service-account-credentials", true);
    scheduler
        .user_flags(member, "scheduler", &member.config.scheduler)
        .add_to(bundle);
    manager
        .user_flags(
            member,
            "controller_manager",
            &member.config.controller_manager,
        )
        .add_to(bundle);
}

/// `kbuild-agent control` applies these in the order of their names.
fn add_addons(member: &Member, bundle: &mut Bundle) {
    let options = &member.kubernetes.options;
    let items = [access_rules(options), joining_access_rules(member)].concat();
    let rules = json!({"apiVersion": "v1", "kind": "List", "items": items});
    bundle.file(
        format!("{ADDONS_DIR}/000-kbuild.json"),
        format!("{rules:#}\n"),
    );
    for (index, manifest) in options.manifests.iter().enumerate() {
        let name = manifest.path.rsplit('/').next().unwrap_or_default();
        let path = format!("{ADDONS_DIR}/{:03}-{name}", index + 1);
        bundle
            .file(path, &manifest.bytes)
            .origin("kubernetes.manifests");
    }
}

/// A node's own services use the kubelet's certificate, and write nothing but events.
fn access_rules(options: &Options) -> Vec<Value> {
    let Options {
        pod_network,
        kube_proxy,
        dns,
        ..
    } = *options;
    let readable = [
        (pod_network || kube_proxy, "", "nodes"),
        (kube_proxy || dns, "", "services"),
        (kube_proxy || dns, "discovery.k8s.io", "endpointslices"),
        (kube_proxy, "networking.k8s.io", "servicecidrs"),
        (dns, "", "namespaces"),
    ];
    let mut rules: Vec<Value> = (readable.iter().filter(|(is_needed, ..)| *is_needed))
        .map(|(_, group, resource)| {
            json!({"apiGroups": [group], "resources": [resource], "verbs": ["get", "list", "watch"]})
        })
        .collect();
    if kube_proxy {
        let verbs = ["create", "patch"];
        rules
            .push(json!({"apiGroups": ["events.k8s.io"], "resources": ["events"], "verbs": verbs}));
    }
    let name = "kbuild:node-services";
    vec![
        binding(
            "kubeadm:cluster-admins",
            "cluster-admin",
            "kubeadm:cluster-admins",
        ),
        role(name, &rules),
        binding(name, name, "system:nodes"),
    ]
}

/// A join token can ask for certificates and read the answers, and no more.
fn joining_access_rules(member: &Member) -> Vec<Value> {
    let name = "kbuild:join";
    let bind = |(pool, _): (&Pool, _)| {
        binding(
            &format!("{name}:{}", pool.name),
            name,
            &format!("{JOIN_GROUP}{}", pool.name),
        )
    };
    let mut all: Vec<_> = joining::pools(member.cluster).map(bind).collect();
    if !all.is_empty() {
        let rule = json!({
            "apiGroups": ["certificates.k8s.io"], "resources": ["certificatesigningrequests"], "verbs": ["create", "get"],
        });
        all.push(role(name, &[rule]));
    }
    all
}

fn role(name: &str, rules: &[Value]) -> Value {
    json!({
        "apiVersion": format!("{RBAC}/v1"), "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules,
    })
}

fn binding(name: &str, role: &str, group: &str) -> Value {
    json!({
        "apiVersion": format!("{RBAC}/v1"), "kind": "ClusterRoleBinding", "metadata": {"name": name},
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role},
        "subjects": [{"apiGroup": RBAC, "kind": "Group", "name": group}],
    })
}
