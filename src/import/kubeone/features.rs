//! What a KubeOneCluster says of the control plane, the container runtime and add-ons.

use super::terraform::{Terraform, prefer};
use super::{is_on, optional};
use crate::import::{Draft, Node};
use crate::provider::Kind;

const AS_MANIFESTS: &str =
    "it keeps running; to have kbuild apply it, add its objects to `kubernetes.manifests`";
const AS_FILE: &str = "add the file under `files`, and the flags for it under `apiserver`";
const AS_CA: &str =
    "add the certificates under an image's `files`, in /usr/local/share/ca-certificates";
const FROM_IMAGE: &str =
    "a kbuild image holds all its programs; see `[sources]` and `kubernetes.registry_mirrors`";
const FOR_CLOUD: &str =
    "it may hold credentials, and stays in the cluster's Secret for the cloud's own controller";

#[rustfmt::skip]
const LEFT: [(&str, &str); 20] = [
    ("addons", AS_MANIFESTS),
    ("assetConfiguration", FROM_IMAGE),
    ("caBundle", AS_CA),
    ("certificateAuthority.bundle", AS_CA),
    ("certificateAuthority.file", AS_CA),
    ("cloudProvider.cloudConfig", FOR_CLOUD),
    ("cloudProvider.csiConfig", FOR_CLOUD),
    ("controlPlane.nodeSets", "list these machines under a control-plane pool's `hosts`"),
    ("features.coreDNS", "kbuild runs a CoreDNS on each node; to keep yours, set `kubernetes.dns = false`"),
    ("features.dynamicAuditLog", "Kubernetes has dropped this feature"),
    ("features.eventRateLimit", AS_FILE),
    ("features.metricsServer", AS_MANIFESTS),
    ("features.nodeLocalDNS", "kbuild runs a CoreDNS on each node, unless `kubernetes.dns = false`"),
    ("features.podNodeSelector", AS_FILE),
    ("features.podPresets", "Kubernetes has dropped this feature"),
    ("features.podSecurityPolicy", "Kubernetes has dropped this feature; use Pod Security Admission"),
    ("features.staticAuditLog", AS_FILE),
    ("features.webhookAuditLog", AS_FILE),
    ("helmReleases", "the releases keep running; upgrade them with helm"),
    ("registryConfiguration", FROM_IMAGE),
];

/// Settles what kbuild has no key for, and what is switched off.
pub fn leave(manifest: &Node) {
    let features = manifest
        .get("features")
        .entries()
        .into_iter()
        .map(|it| it.1);
    for feature in features.chain([manifest.get("addons")]) {
        let switch = feature.get("enable");
        if switch.exists() && switch.default_is("false") {
            feature.skip();
        }
    }
    let registry = manifest.get("registryConfiguration");
    if registry.get("overwriteRegistry").is_empty() {
        registry.skip();
    }
    for (path, remedy) in LEFT {
        manifest.at(path).lose(remedy);
    }
    // kbuild's control plane always encrypts Secrets, with a key of its own.
    let encryption = manifest.at("features.encryptionProviders");
    encryption.get("enable").skip();
    (encryption.get("customEncryptionConfiguration"))
        .credential("kbuild's control plane makes a key of its own");
    for (_, registry) in manifest
        .at("containerRuntime.containerd.registries")
        .entries()
    {
        registry
            .get("auth")
            .credential("give pods an image pull Secret");
    }
    manifest.get("systemPackages").skip();
    let manager = manifest.get("operatingSystemManager");
    manager.get("deploy").default_is("true");
    manager
        .get("enableNonRootDeviceOwnership")
        .default_is("false");
    manager.advise(
        "kbuild does not install operating-system-manager, which pools on stock images need",
    );
    (manifest.get("certificateAuthority")).advise("kbuild's nodes renew their own certificates");
    (manifest.get("kubeletConfig"))
        .advise("set flags under `kubelet` in the pools that list hosts");
}

pub fn carry(manifest: &Node, output: &Terraform, spec: &Draft) {
    let (cluster, options) = (spec.table("cluster"), spec.table("kubernetes"));
    oidc(&manifest.at("features.openidConnect"), spec);
    proxy(
        &manifest.get("proxy"),
        &output.output("proxy"),
        &options.table("proxy"),
    );
    runtime(
        &manifest.get("containerRuntime"),
        &options.table("registry_mirrors"),
    );
    components(&manifest.get("controlPlaneComponents"), &cluster);
    ciphers(
        &manifest.at("tlsCipherSuites.apiServer"),
        "apiserver",
        &cluster,
    );
    ciphers(&manifest.at("tlsCipherSuites.etcd"), "etcd", &cluster);
    let pull = manifest.at("features.alwaysPullImages.enable");
    if is_on(&pull) {
        cluster.extend_flag(
            "apiserver",
            "enable-admission-plugins",
            vec!["AlwaysPullImages".to_owned()],
            &pull,
        );
    }
}

pub fn ciphers(list: &Node, component: &str, layer: &Draft) {
    let flag = if component == "etcd" {
        "cipher-suites"
    } else {
        "tls-cipher-suites"
    };
    layer.component_flag(component, flag, list.value(&Kind::TEXTS), list);
}

fn components(components: &Node, cluster: &Draft) {
    for (field, component) in [
        ("apiServer", "apiserver"),
        ("controllerManager", "controller_manager"),
        ("scheduler", "scheduler"),
    ] {
        let gates = components.get(field).get("featureGates");
        cluster.flags(component, &components.get(field).get("flags"));
        let pairs = gates
            .map()
            .into_iter()
            .map(|(name, it)| format!("{name}={}", is_on(&it)));
        cluster.extend_flag(component, "feature-gates", pairs.collect(), &gates);
    }
    for (field, flag) in [
        ("quotaBackendBytes", "quota-backend-bytes"),
        ("autoCompactionMode", "auto-compaction-mode"),
        ("autoCompactionRetention", "auto-compaction-retention"),
    ] {
        let node = components.get("etcd").get(field);
        cluster.component_flag("etcd", flag, optional(&node), &node);
    }
}

fn oidc(feature: &Node, spec: &Draft) {
    if !is_on(&feature.get("enable")) {
        return feature.skip();
    }
    let (config, oidc) = (feature.get("config"), spec.at("kubernetes.oidc"));
    oidc.keep(&config);
    oidc.text("issuer", &config.get("issuerUrl"));
    for (key, field, usual) in [
        ("client_id", "clientId", "kubernetes"),
        ("username_claim", "usernameClaim", "sub"),
        ("username_prefix", "usernamePrefix", "oidc:"),
        ("groups_claim", "groupsClaim", "groups"),
        ("groups_prefix", "groupsPrefix", "oidc:"),
    ] {
        let node = config.get(field);
        oidc.set(key, optional(&node).unwrap_or(usual.to_owned()), &node);
    }
    config.get("signingAlgs").default_is("RS256");
    for (field, flag) in [
        ("requiredClaim", "oidc-required-claim"),
        ("signingAlgs", "oidc-signing-algs"),
    ] {
        let node = config.get(field);
        (spec.table("cluster")).component_flag("apiserver", flag, optional(&node), &node);
    }
    config
        .get("caFile")
        .lose("copy the file beside the spec, and name it in `kubernetes.oidc.ca`");
}

fn with_scheme(address: String, scheme: &str) -> String {
    match address.contains("://") {
        true => address,
        false => format!("{scheme}://{address}"),
    }
}

fn proxy(own: &Node, output: &Node, proxy: &Draft) {
    for key in ["http", "https"] {
        let node = prefer(own.get(key), output.get(key));
        proxy.offer(
            key,
            optional(&node).map(|it| with_scheme(it, "http")),
            &node,
        );
    }
    let node = prefer(own.get("noProxy"), output.get("noProxy"));
    let direct = optional(&node).unwrap_or_default();
    let direct = direct.split(',').map(str::trim).filter(|it| !it.is_empty());
    proxy.offer("no_proxy", Vec::from_iter(direct), &node);
}

fn runtime(runtime: &Node, mirrors: &Draft) {
    let add = |registry: &str, list: Node| {
        let urls = list.list().into_iter().filter_map(|it| optional(&it));
        mirrors.offer(
            registry,
            Vec::from_iter(urls.map(|it| with_scheme(it, "https"))),
            &list,
        );
    };
    add("docker.io", runtime.at("docker.registryMirrors"));
    runtime
        .get("docker")
        .lose_choice("kbuild's images run containerd");
    for (name, registry) in runtime.at("containerd.registries").entries() {
        add(&name, registry.get("mirrors"));
        registry.get("overridePath").default_is("false");
        registry
            .at("tlsConfig.insecureSkipVerify")
            .default_is("false");
    }
    runtime.advise("set it in containerd's config, under a pool's `files`");
}
