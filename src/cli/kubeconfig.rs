//! `kbuild kubeconfig`

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use kbuild_store::atomic;
use time::format_description::well_known::Rfc3339;
use time::{Duration, OffsetDateTime};

use super::project::Project;
use super::tunnel::DEFAULT_PORT;
use super::{Context, Exit, output};
use crate::cluster::Endpoint;
use crate::remote::kubeconfig::{self, ADMIN, ADMINS, Grant, Kubeconfig, Server};

/// Print a kubeconfig with a new, short-lived certificate
#[derive(clap::Args)]
pub struct Args {
    /// How long it works, such as 30m, 8h or 7d. It cannot be revoked sooner
    #[arg(long, value_name = "TIME", default_value = "8h", value_parser = parse_ttl)]
    ttl: Duration,
    /// Who the holder is to Kubernetes
    #[arg(long, default_value = ADMIN, value_parser = parse_user)]
    user: String,
    /// The holder's group; the default may do anything, and "" is none
    #[arg(long, default_value = ADMINS, value_parser = parse_name)]
    group: String,
    /// Go through `kbuild tunnel`, on its default port or this one
    #[arg(long, value_name = "PORT", num_args = 0..=1, default_missing_value = DEFAULT_PORT)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    tunnel: Option<u16>,
    /// Go to this address in place of the spec's endpoint
    #[arg(long, value_name = "URL", conflicts_with = "tunnel", value_parser = parse_server)]
    server: Option<Endpoint>,
    /// Write it to this file, which only you can read
    #[arg(short, long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let project = Project::load(context)?;
    let mut pools = project.cluster.pools.values();
    let has_own = pools.any(|pool| pool.runs_control_plane());
    if project.cluster.machines.is_some() && !has_own {
        let why = "kbuild does not run this cluster's control plane, and holds none of its keys; \
                   get a kubeconfig from what does, as with `clusterctl get kubeconfig`";
        return Err(Exit::WrongCall(why.into()).into());
    }
    let server = (args.tunnel.map(Server::Tunnel)).or(args.server.clone().map(Server::At));
    let grant = Grant {
        user: args.user.clone(),
        group: Some(args.group.clone()).filter(|group| !group.is_empty()),
        ttl: args.ttl,
        server: server.unwrap_or(Server::Endpoint),
    };
    let (cluster, now) = (&project.cluster, OffsetDateTime::now_utc());
    let made = Kubeconfig::issue(cluster, project.access(), &grant, now, context.progress())?;
    let expires = made.expires.replace_nanosecond(0)?.format(&Rfc3339)?;
    let Some(path) = &args.out else {
        return match context.globals.json {
            true => output::json(&made.document),
            false => output::bytes(made.yaml()?.as_bytes()),
        };
    };

    let text = made.yaml()?;
    if !is_replaceable(path, &cluster.name)? {
        return Err(Exit::WrongCall(format!(
            "{} holds something other than a kubeconfig for {} alone; name another file, or \
             remove that one",
            path.display(),
            cluster.name
        ))
        .into());
    }
    let dir = super::project::folder_of(path);
    let made_dir = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    made_dir.with_context(|| format!("cannot make {}", dir.display()))?;
    atomic::write(path, text.as_bytes(), 0o600)?;
    if context.globals.json {
        let path = path.to_string_lossy();
        return output::json(&serde_json::json!({ "path": path, "expires": expires }));
    }
    let (path, user) = (path.display(), &grant.user);
    output::note(&format!("Wrote {path}, for {user} until {expires}."));
    Ok(())
}

/// `~/.kube/config` often holds the only keys to other clusters.
fn is_replaceable(path: &Path, cluster: &str) -> Result<bool> {
    const MAX_BYTES: u64 = 1 << 20;
    let Ok(found) = path.metadata() else {
        return Ok(true);
    };
    if !found.is_file() || found.len() > MAX_BYTES {
        return Ok(false);
    }
    let old = fs_err::read(path)?;
    Ok(old.trim_ascii().is_empty() || kubeconfig::is_only_for(&old, cluster))
}

fn parse_ttl(text: &str) -> Result<Duration, &'static str> {
    let mut seconds = 0_i64;
    for part in text.split_inclusive(|c: char| !c.is_ascii_digit()) {
        let mut units = [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400)].into_iter();
        let value = units.find_map(|(unit, size)| {
            Some(i64::from(part.strip_suffix(unit)?.parse::<u32>().ok()?) * size)
        });
        let value = value.ok_or("write a number and s, m, h or d, as in 8h or 1h30m")?;
        seconds = seconds.saturating_add(value);
    }
    let ttl = Duration::seconds(seconds);
    let is_allowed = (Duration::MINUTE..=Duration::days(365)).contains(&ttl);
    is_allowed.then_some(ttl).ok_or("give between 1m and 365d")
}

/// X.509 allows a common name or an organization no more.
fn parse_name(text: &str) -> Result<String, &'static str> {
    let fits = text.chars().count() <= 64 && !text.contains(char::is_control);
    (fits.then(|| text.into())).ok_or("use at most 64 characters, on one line")
}

fn parse_user(text: &str) -> Result<String, &'static str> {
    match text {
        "" => Err("give a name"),
        _ => parse_name(text),
    }
}

fn parse_server(text: &str) -> Result<Endpoint, &'static str> {
    (text.parse()).map_err(|_| "write https://HOST:PORT, with an IPv6 address in brackets")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_life_needs_a_unit_and_has_bounds() {
        assert_eq!(parse_ttl("1h30m"), Ok(Duration::minutes(90)));
        assert_eq!(parse_ttl("365d"), Ok(Duration::days(365)));
        for bad in [
            "",
            "8",
            "h",
            "-1h",
            "1.5h",
            "59s",
            "366d",
            "9999999999d",
            "1é",
        ] {
            assert!(parse_ttl(bad).is_err(), "{bad}");
        }
    }
}
