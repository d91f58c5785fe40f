//! Terms, exit statuses and environment variables.

/// Names, and what each means.
pub type Table = &'static [(&'static str, &'static str)];

pub const TERMS: Table = &[
    ("spec", "kbuild.toml, the one file that describes a cluster"),
    ("pool", "Machines that share a role, an image and a config"),
    (
        "listed host",
        "A machine that the spec or its inventory names. kbuild reaches it over ssh",
    ),
    (
        "pool that pulls",
        "One whose machines come and go, and take their config from an object store",
    ),
    (
        "seat",
        "A name, an address and etcd's volumes in a cloud, which outlast the machine that has them",
    ),
    (
        "artifact",
        "Anything that is built from the spec, such as image/node or config/workers. Its ID is its hash",
    ),
    ("config", "A pool's files, units, sysctls and users"),
    (
        "generation",
        "A config as one host has applied it. The host keeps earlier ones to go back to",
    ),
    (
        "lock",
        "kbuild.lock, which pins the version and hash of every input",
    ),
    (
        "store",
        "This machine's folder of downloads and built artifacts. Deleting it loses only time",
    ),
    (
        "cache",
        "The images and inputs that a team shares, in a bucket, a registry or a folder",
    ),
    (
        "trial",
        "The spec's cluster, run on this machine by `kbuild try`",
    ),
];

pub const STATUSES: Table = &[
    ("0", "Done"),
    (
        "1",
        "Failed or interrupted, or the result could not be written",
    ),
    ("2", "A wrong call, or an invalid spec"),
    (
        "3",
        "There are changes, and --exit-code was given to `plan` or `dns plan`",
    ),
    (
        "any",
        "`ssh` and `try run` end with the status of what they ran",
    ),
];

pub const VARIABLES: Table = &[
    ("KBUILD_FILE", "The spec, where -f is not given"),
    (
        "KBUILD_STORE",
        "The store [default: $XDG_CACHE_HOME/kbuild, or ~/.cache/kbuild]",
    ),
    (
        "KBUILD_KEY_FILE",
        "The age or ssh key that opens the secrets [default: $XDG_CONFIG_HOME/kbuild/key.txt, or ~/.config/kbuild/key.txt]",
    ),
    NO_COLOR,
];

pub const RARER_VARIABLES: Table = &[
    (
        "KBUILD_SIGNING_KEY_FILE",
        "A key from `kbuild cache keygen`, which signs what is built and pushed",
    ),
    (
        "KBUILD_SECURE_BOOT_KEY_FILE",
        "The private key of an image's `secure_boot.certificate`",
    ),
    (
        "KBUILD_DEBIAN_MIRROR, KBUILD_DEBIAN_SECURITY_MIRROR",
        "Debian's mirrors, where the spec names none [default: from this machine's apt sources]",
    ),
    (
        "KBUILD_DEBIAN_SNAPSHOT",
        "The archive that serves locked packages which the mirrors have dropped",
    ),
    (
        "KBUILD_KUBERNETES_MIRROR, KBUILD_COREDNS_MIRROR, KBUILD_CRICTL_MIRROR, KBUILD_ETCD_MIRROR",
        "Mirrors of these projects' release sites",
    ),
    (
        "KBUILD_REGISTRY_MIRRORS",
        "Mirrors for container images, as REGISTRY=MIRROR, with commas between",
    ),
    (
        "KBUILD_HTTP_TOKEN, KBUILD_HTTP_USER, KBUILD_HTTP_PASSWORD",
        "The login for publishing images to an HTTP server",
    ),
    (
        "KBUILD_CLAIM_SECONDS",
        "How long a rollout's claim on the cluster lasts after its last renewal [default: 30]",
    ),
    (
        "KBUILD_TRIALS",
        "Where trials are kept [default: $XDG_STATE_HOME/kbuild/trials, or ~/.local/state/kbuild/trials]",
    ),
    (
        "KBUILD_TRIAL",
        "Set by `kbuild try run`: the trial whose keys stand in for the real cluster's",
    ),
    (
        "KUBECONFIG",
        "The way to the cluster where the machines' controller runs, or that `import --live` reads",
    ),
    (
        "HTTPS_PROXY, HTTP_PROXY, NO_PROXY",
        "The proxy for downloads, and the hosts that need none",
    ),
    CREDENTIALS,
];

pub const AGENT_STATUSES: Table = &[
    ("0", "Done"),
    (
        "1",
        "Failed; or the config was undone, or is in place and unhealthy",
    ),
    ("2", "A wrong call"),
];

pub const AGENT_VARIABLES: Table = &[
    (
        "SUDO_USER, USER, LOGNAME",
        "The first that is set is recorded as who applied a generation",
    ),
    NO_COLOR,
    CREDENTIALS,
];

const NO_COLOR: (&str, &str) = (
    "NO_COLOR",
    "Any value but an empty one turns colour off, and so does TERM=dumb",
);

const CREDENTIALS: (&str, &str) = (
    "AWS_PROFILE, GOOGLE_APPLICATION_CREDENTIALS, AZURE_CLIENT_ID",
    "With these and their like, each cloud's credentials are found as its own tools find them",
);
