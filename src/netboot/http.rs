//! As much of HTTP/1.1 as firmware and the installer speak.

use std::io::{BufRead, Read};

use kbuild_agent::install::MAX_REQUEST;

const LONGEST_HEAD: u64 = 8 << 10;

#[derive(Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub body: Vec<u8>,
    /// Firmware asks for the size and then for the file, and older firmware cannot connect anew between.
    pub keeps_alive: bool,
}

/// A status line's end, and what to tell the client.
#[derive(Debug, PartialEq, Eq)]
pub struct Refusal(pub &'static str, pub String);

impl Refusal {
    pub fn bad(why: impl Into<String>) -> Self {
        Self("400 Bad Request", why.into())
    }

    pub fn forbidden(why: impl Into<String>) -> Self {
        Self("403 Forbidden", why.into())
    }

    pub fn not_found() -> Self {
        Self("404 Not Found", "there is no such file".into())
    }
}

/// `None` if the client has gone, or fallen silent.
pub fn request(from: &mut impl BufRead) -> Option<Result<Request, Refusal>> {
    let (mut lines, mut head) = (Vec::new(), from.by_ref().take(LONGEST_HEAD));
    loop {
        let mut line = Vec::new();
        head.read_until(b'\n', &mut line).ok()?;
        if !line.ends_with(b"\n") {
            return (head.limit() == 0)
                .then(|| Err(Refusal::bad("the request's head is over 8 KiB")));
        }
        match String::from_utf8_lossy(&line).trim_end() {
            "" => break,
            line => lines.push(line.to_owned()),
        }
    }
    let header = |wanted: &str| {
        let mut headers = lines.iter().skip(1).filter_map(|line| line.split_once(':'));
        let found = headers.find(|(name, _)| name.eq_ignore_ascii_case(wanted));
        found.map(|(_, value)| value.trim())
    };
    let [method, target, version] = Vec::from_iter(lines.first()?.split(' '))[..] else {
        return Some(Err(Refusal::bad("this is not HTTP")));
    };
    let length = header("content-length").map_or(Some(0), |it| it.parse().ok());
    let length = length.filter(|it| *it <= MAX_REQUEST && header("transfer-encoding").is_none());
    let Some(length) = length else {
        return Some(Err(Refusal::bad(
            "a body needs a Content-Length, of up to 64 KiB",
        )));
    };
    let mut body = vec![0; length];
    from.read_exact(&mut body).ok()?;
    // Some firmware sends the whole URL.
    let path = match target.strip_prefix("http://") {
        Some(rest) => rest.find('/').map_or("/", |start| &rest[start..]),
        None => target,
    };
    let closes = header("connection").is_some_and(|it| it.eq_ignore_ascii_case("close"));
    Some(Ok(Request {
        method: method.into(),
        path: path.into(),
        body,
        keeps_alive: version == "HTTP/1.1" && !closes,
    }))
}

pub fn head(status: &str, media_type: &str, length: u64) -> String {
    format!(
        "HTTP/1.1 {status}\r\nContent-Type: {media_type}\r\nContent-Length: {length}\r\n\
         Cache-Control: no-store\r\n\r\n"
    )
}
