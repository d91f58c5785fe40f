//! Where the image comes from: a server, or the medium that the machine was started from.

use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use kbuild_store::Digest;
use reqwest::blocking::{Client, RequestBuilder, Response};

use super::drive::{self, Drive};
use super::{IMAGE, Opener, REPORT, Report, SECRETS, Seed, Server, run, wait_for};

/// A medium's ISO 9660 volume ID. Its volume set ID is the image's.
pub const MEDIUM_LABEL: &str = "KBUILD_INSTALLER";
const MAX_SEALED: u64 = 16 << 20;

/// If `drive` is an installer, its image's ID, and where that starts.
pub fn medium_on(drive: &Drive) -> Option<(Digest, u64)> {
    let mut volume = [0; 2048];
    let file = File::open(&drive.path).ok()?;
    file.read_exact_at(&mut volume, 16 * 2048).ok()?;
    let is_ours =
        volume.starts_with(b"\x01CD001") && volume[40..].starts_with(MEDIUM_LABEL.as_bytes());
    let id = str::from_utf8(&volume[190..254]).ok()?.parse().ok()?;
    is_ours.then_some((id, u64::from_le_bytes(*volume[883..].first_chunk()?)))
}

pub fn from_medium(root: &Path, image: Digest, wait: Duration) -> Result<File> {
    let found = wait_for(wait, || {
        let all = Drive::all(root)?.into_iter();
        let mut media = all.filter_map(|drive| Some((medium_on(&drive)?, drive)));
        Ok(media.find(|((id, _), _)| *id == image))
    })?;
    let ((_, offset), drive) = found.context(
        "no drive holds this installer; copy the ISO file to the stick byte for byte, \
         and give the image the `metal` recipe for its drivers",
    )?;
    let mut file = File::open(drive.path)?;
    file.seek(SeekFrom::Start(offset))?;
    Ok(file)
}

pub struct Remote<'a> {
    server: &'a Server,
    client: Client,
    wait: Duration,
}

impl<'a> Remote<'a> {
    /// Gives the interface its address, unless `root` is only a folder.
    pub fn reach(root: &Path, server: &'a Server, wait: Duration) -> Result<Self> {
        let find = || Ok((drive::interfaces(root)?.into_iter()).find(|it| it.1 == server.mac));
        let (link, _) = wait_for(wait, find)?.with_context(|| {
            let mac = &server.mac;
            format!("the image has no driver for the interface {mac}; give it the `metal` recipe")
        })?;
        if root == Path::new("/") {
            let ip = |words: String| run(Command::new("ip").args(words.split(' ')));
            ip(format!("link set {link} up"))?;
            ip(format!("address replace {} dev {link}", server.address))?;
            if let Some(gateway) = server.gateway {
                ip(format!(
                    "route replace default via {gateway} dev {link} onlink"
                ))?;
            }
        }
        // The installer has no certificate authorities.
        let client = (Client::builder().no_proxy().tls_certs_only([]))
            .connect_timeout(Duration::from_secs(10))
            .timeout(Duration::from_secs(120))
            .pool_max_idle_per_host(0)
            .build()?;
        Ok(Self {
            server,
            client,
            wait,
        })
    }

    pub fn image(&self, id: Digest) -> Result<Response> {
        let url = format!("{}/{IMAGE}/{id}", self.server.url);
        (self.send(self.wait, || self.client.get(&url))).context("cannot get the image")
    }

    pub fn secrets(&self) -> Result<Seed> {
        let (opener, mut sealed) = (Opener::new()?, Vec::new());
        let answer = self.send(self.wait, || self.post(SECRETS, opener.request()));
        let answer = answer.context("cannot get this machine's secrets")?;
        answer.take(MAX_SEALED).read_to_end(&mut sealed)?;
        opener.open(&sealed)
    }

    pub fn report(&self, report: &Report) -> Result<()> {
        let body = serde_json::to_vec(report)?;
        let wait = match report {
            Report::Progress { .. } => Duration::ZERO,
            _ => self.wait,
        };
        self.send(wait, || self.post(REPORT, body.clone()))?;
        Ok(())
    }

    fn post(&self, name: &str, body: Vec<u8>) -> RequestBuilder {
        let url = format!("{}/{name}", self.server.url);
        self.client.post(url).body(body)
    }

    /// Tries again only what never arrived. A switch may take a minute to open a port.
    fn send(&self, wait: Duration, request: impl Fn() -> RequestBuilder) -> Result<Response> {
        let end = Instant::now() + wait;
        let answer = loop {
            match request().send() {
                Err(error) if error.is_connect() && Instant::now() < end => {
                    std::thread::sleep(Duration::from_secs(1));
                }
                // The URL holds the token.
                answer => break answer.map_err(reqwest::Error::without_url)?,
            }
        };
        let status = answer.status();
        if !status.is_success() {
            let said = std::io::read_to_string(answer.take(1000)).unwrap_or_default();
            bail!("the server answered {status}: {}", said.trim());
        }
        Ok(answer)
    }
}
