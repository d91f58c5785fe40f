//! The store that a trial's nodes pull from: a folder, served as an S3 bucket.
//!
//! It does only what [a pool's policy](crate::pull::policy) allows, and takes any credentials.
//! kbuild itself uses the folder.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use kbuild_agent::pull::NodeStatus;
use kbuild_cache::bucket::{Bucket, Object};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc2822;

use crate::cluster::Pull;

pub(super) const NAME: &str = "store.trial.internal";
pub(super) const PORT: u16 = 9000;
pub(super) const FOLDER: &str = "pull-store";
/// While this file is in a trial's folder, the spec's `[pull]` stands.
pub(super) const OWN_STORE: &str = "own-store";

const BUCKET: &str = "trial";
const LONGEST_HEAD: u64 = 64 << 10;

/// Leads `pull` to the store of the trial in `dir`.
pub fn divert(pull: &mut Pull, dir: &Path) -> Result<()> {
    if !dir.join(OWN_STORE).exists() {
        pull.url = format!("s3://{BUCKET}").parse()?;
        pull.endpoint = Some(format!("http://{NAME}:{PORT}").parse()?);
        pull.region = Some("us-east-1".parse()?);
        pull.interval = pull.interval.min(crate::cluster::Span::seconds(2));
        pull.trial_folder = Some(dir.join(FOLDER));
    }
    Ok(())
}

pub(super) fn serve(listener: &TcpListener, bucket: &dyn Bucket) {
    thread::scope(|scope| {
        for stream in listener.incoming().flatten() {
            scope.spawn(move || {
                if let Err(error) = exchange(&stream, bucket) {
                    let _ = writeln!(std::io::stderr(), "the store: {error:#}");
                }
            });
        }
    });
}

/// One request for each connection.
fn exchange(mut stream: &TcpStream, bucket: &dyn Bucket) -> Result<()> {
    stream.set_read_timeout(Some(Duration::from_secs(60)))?;
    let mut reader = BufReader::new(stream);
    let lines = reader.by_ref().take(LONGEST_HEAD).lines();
    let head = Vec::from_iter(lines.map_while(Result::ok).take_while(|it| !it.is_empty()));
    let header = |wanted: &str| {
        let mut headers = head.iter().filter_map(|line| line.split_once(':'));
        let found = headers.find(|(name, _)| name.eq_ignore_ascii_case(wanted));
        found.map(|(_, value)| value.trim())
    };
    let mut words = head.first().context("an empty request")?.split(' ');
    let (method, path) = (words.next(), words.next().unwrap_or_default());
    let key = path
        .strip_prefix(&format!("/{BUCKET}/"))
        .unwrap_or_default();
    let length: u64 = header("content-length").unwrap_or("0").parse()?;
    let mut body = Vec::new();
    (reader.take(length.min(NodeStatus::MAX_BYTES))).read_to_end(&mut body)?;

    let place = match Vec::from_iter(key.split('/'))[..] {
        ["clusters", _, "pools", _, place] | ["clusters", _, "pools", _, place, _] => place,
        ["clusters", _, "seats", _] => "seats",
        _ => "",
    };
    let reply = match (method, place) {
        (Some("GET" | "HEAD"), "pointer" | "objects" | "seats") => {
            match bucket.get(key, u64::MAX)? {
                None => refusal("404 Not Found", "NoSuchKey"),
                Some(object) if header("if-none-match") == Some(&tag(&object)) => {
                    reply("304 Not Modified", &about(&object)?, &[])
                }
                Some(object) => contents(&object, header("range"))?,
            }
        }
        (Some("PUT"), "status") if body.len() as u64 == length => {
            bucket.put(key, body)?;
            let object = bucket.get(key, u64::MAX)?.context("a status has gone")?;
            reply("200 OK", &about(&object)?, &[])
        }
        (Some("PUT"), "seats") if body.len() as u64 == length => {
            match bucket.put_if(key, body, None)? {
                Some(version) => reply("200 OK", &format!("ETag: \"{}\"\r\n", version.0), &[]),
                None => refusal("412 Precondition Failed", "PreconditionFailed"),
            }
        }
        _ => refusal("403 Forbidden", "AccessDenied"),
    };
    Ok(stream.write_all(&reply)?)
}

fn contents(object: &Object, range: Option<&str>) -> Result<Vec<u8>> {
    let (about, size) = (about(object)?, object.bytes.len());
    let Some(range) = range else {
        return Ok(reply("200 OK", &about, &object.bytes));
    };
    let part = || {
        let (first, last) = range.strip_prefix("bytes=")?.split_once('-')?;
        let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
        let last = last.min(size.checked_sub(1)?);
        let headers = format!("{about}Content-Range: bytes {first}-{last}/{size}\r\n");
        let bytes = object.bytes.get(first..=last).filter(|it| !it.is_empty())?;
        Some(reply("206 Partial Content", &headers, bytes))
    };
    Ok(part().unwrap_or_else(|| refusal("416 Range Not Satisfiable", "InvalidRange")))
}

fn tag(object: &Object) -> String {
    format!("\"{}\"", object.version.0)
}

fn about(object: &Object) -> Result<String> {
    let time = OffsetDateTime::from(object.modified).format(&Rfc2822)?;
    let (tag, time) = (tag(object), time.replace("+0000", "GMT"));
    Ok(format!("ETag: {tag}\r\nLast-Modified: {time}\r\n"))
}

fn refusal(status: &str, code: &str) -> Vec<u8> {
    let body = format!("<Error><Code>{code}</Code></Error>");
    reply(status, "", body.as_bytes())
}

fn reply(status: &str, headers: &str, body: &[u8]) -> Vec<u8> {
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status}\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n"
    );
    [head.as_bytes(), body].concat()
}
