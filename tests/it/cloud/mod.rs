//! The model of a `[cloud]`, and its Terraform off AWS.

mod gce;
mod model;
pub mod refused;
mod volumes;

use std::path::Path;
use std::sync::Arc;

use kbuild::cloud::Cloud;
use kbuild::cluster::{Cluster, Invalid};
use kbuild::render::terraform::{self, Inputs};
use kbuild::spec::{Checked, parse};

/// Three seats and workers in three zones. More lines go to `[cloud]`.
pub const AWS: &str = r#"[cluster]
name = "demo"
kubernetes = "1.34"
[network]
nodes = "10.99.0.0/16"
services = "10.254.0.0/16"
[pull]
url = "s3://fleet"
[pools.control]
role = "control-plane"
count = 3
bootstrap = {}
aws = { image = "ami-0123456789abcdef0" }
[pools.workers]
role = "worker"
count = { min = 1, max = 5 }
bootstrap = {}
aws = { image = "ami-0123456789abcdef1" }
[cloud]
platform = "aws"
region = "eu-west-1"
zones = ["eu-west-1a", "eu-west-1b", "eu-west-1c"]
aws = { instance_type = "t3.medium" }
"#;

pub fn check(spec: &str) -> Checked<Cluster> {
    let files = |_: &Path| Err::<Arc<[u8]>, _>(Invalid::new("no such file", "make it"));
    parse("kbuild.toml", spec.as_bytes(), &files)
}

#[track_caller]
fn valid(spec: &str) -> (Cluster, Cloud) {
    let Checked { value, diagnostics } = check(spec);
    let cluster = value.unwrap_or_else(|| panic!("{spec}\n{diagnostics:#?}"));
    let cloud = cluster.cloud.clone().unwrap();
    (cluster, cloud)
}

/// With each pool's name for its image and its user data.
pub fn rendered(spec: &str) -> String {
    let (cluster, cloud) = valid(spec);
    let names = || (cloud.groups.keys().map(|it| (it.clone(), it.to_string()))).collect();
    let inputs = Inputs {
        images: names(),
        user_data: names(),
    };
    let stack = terraform::whole(&cluster, &cloud, &inputs).unwrap();
    stack.text().unwrap()
}

/// The block that starts with `head`, with each run of white space as one space.
#[track_caller]
pub fn block(text: &str, head: &str) -> String {
    let start = text
        .find(head)
        .unwrap_or_else(|| panic!("no {head}\n{text}"));
    let (block, _) = text[start..].split_once("\n}\n").unwrap();
    Vec::from_iter(block.split_whitespace()).join(" ")
}
