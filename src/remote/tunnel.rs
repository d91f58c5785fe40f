//! A port on loopback that leads, through ssh, to a control-plane host's API server.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::Certificate;
use reqwest::blocking::Client;

use super::Remote;
use super::connection::Connection;
use super::kubeconfig::{self, SERVER_NAME};
use super::ssh::Purpose;
use crate::cluster::{Host, Role};
use crate::kubernetes::api_port;

const PATIENCE: Duration = Duration::from_secs(10);

/// Dropping this closes it.
pub struct Tunnel<'a> {
    pub host: &'a Host,
    pub port: u16,
    connection: Connection,
}

impl<'a> Tunnel<'a> {
    /// Takes the first host whose API server is ready. With `port` 0, any free port is taken.
    pub fn open(remote: &Remote<'a>, port: u16) -> Result<Self> {
        let cluster = remote.cluster;
        let hosts = cluster.hosts();
        let hosts = Vec::from_iter(hosts.filter(|(pool, _)| pool.role == Role::ControlPlane));
        ensure!(!hosts.is_empty(), "the spec lists no control-plane host");
        let authority = kubeconfig::authority(remote.places.access(cluster))?;
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).and_then(|at| at.local_addr());
        let local = free.map_err(|error| {
            anyhow!("cannot listen on port {port}: {error}; choose another with --port")
        })?;
        let client = Client::builder()
            .tls_certs_only(Certificate::from_pem_bundle(authority.as_bytes())?)
            .resolve(SERVER_NAME, local)
            .no_proxy()
            .pool_max_idle_per_host(0)
            .timeout(PATIENCE)
            .build()?;

        let mut failures = String::new();
        for (pool, host) in hosts {
            let port = api_port(cluster, host.config.as_deref().unwrap_or(&pool.config));
            match Self::to(remote, host, port, local, &client) {
                Ok(tunnel) => return Ok(tunnel),
                Err(error) => failures += &format!("\n  {}: {error:#}", host.name),
            }
        }
        bail!("no API server is ready; `kbuild status` may say why{failures}")
    }

    fn to(
        remote: &Remote,
        host: &'a Host,
        api_port: u16,
        local: SocketAddr,
        client: &Client,
    ) -> Result<Self> {
        let forward = format!("-L{local}:[{}]:{api_port}", host.address);
        // `cat` ends with our end of the connection, so ssh does not outlive a killed kbuild.
        let command = format!("echo; echo {}; exec cat", super::bootstrap::LOGGED_IN);
        let connection = remote.log_in(host, Purpose::Tunnel, &[forward], &command)?;
        let port = local.port();
        let asked = client.get(format!("https://{SERVER_NAME}:{port}/readyz"));
        let answer = asked.send().map_err(anyhow::Error::from);
        let answer = answer.map_err(|error| anyhow!("{}", error.root_cause()));
        let status = answer.context("cannot reach its API server")?.status();
        // A server that refuses anonymous callers is up all the same.
        ensure!(!status.is_server_error(), "its API server says {status}");
        Ok(Self {
            host,
            port,
            connection,
        })
    }

    pub fn is_open(&mut self) -> bool {
        self.connection.is_open()
    }
}

impl Drop for Tunnel<'_> {
    fn drop(&mut self) {
        // Left to end in good order, ssh would wait for every client that is still connected.
        self.connection.stop();
    }
}
