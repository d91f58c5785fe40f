//! The ways in which credentials are got: from files, programs and token services.
//! No error here quotes what was read.

use std::io::{ErrorKind, Read, Seek, Write};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kbuild_store::download::root_cause;
use reqwest::blocking::{Client, ClientBuilder, RequestBuilder, Response};
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::Options;
use super::patience::{Download, Failure, excerpt, persist};

pub const LIMIT: u64 = 1 << 20;
pub const USER_AGENT: &str = concat!("kbuild/", env!("CARGO_PKG_VERSION"));

pub fn read(path: &Path) -> Result<String> {
    let mut text = String::new();
    (fs_err::File::open(path)?.take(LIMIT + 1)).read_to_string(&mut text)?;
    ensure!(
        text.len() as u64 <= LIMIT,
        "{} is larger than {LIMIT} bytes",
        path.display()
    );
    Ok(text)
}

pub fn json(text: &str) -> Result<Value> {
    serde_json::from_str(text).map_err(|error| anyhow!("line {}: it is not JSON", error.line()))
}

pub fn field<'a>(value: &'a Value, name: &str) -> Result<&'a str> {
    let found = value[name].as_str().filter(|text| !text.is_empty());
    found.with_context(|| format!("it has no `{name}`"))
}

pub fn date(text: &str) -> Result<SystemTime> {
    let date = OffsetDateTime::parse(text, &Rfc3339).context("it holds a malformed date")?;
    Ok(date.into())
}

/// The text of the first such element. Replies that are read this way are flat.
pub fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = xml.split_once(&format!("<{name}>"))?;
    Some(rest.split_once('<')?.0)
}

/// What a service said when it refused. The rest of such a reply may echo the request's token.
pub fn reason(body: &str) -> String {
    let value = json(body).unwrap_or_default();
    let said = [
        element(body, "Code"),
        element(body, "Message"),
        value["errors"][0]["code"].as_str(),
        value["errors"][0]["message"].as_str(),
        value["error"].as_str(),
        value["error"]["message"].as_str(),
        value["error_description"].as_str(),
    ];
    let said = said.into_iter().flatten();
    said.map(|text| format!(": {}", excerpt(text))).collect()
}

pub struct Printed {
    pub succeeded: bool,
    pub output: String,
    pub complaint: String,
}

/// Runs a credential helper. It gets longer than a server does, as some ask a person.
pub fn run(options: &Options, command: &[&str], input: &str) -> Result<Printed> {
    let (program, arguments) = command.split_first().context("the command is empty")?;
    // Files, as a pipe would stay open for as long as any child of the program lives.
    let [mut stdin, stdout, stderr] = [memory_file()?, memory_file()?, memory_file()?];
    stdin.write_all(input.as_bytes())?;
    stdin.rewind()?;
    let mut child = (Command::new(program).args(arguments))
        .env_clear()
        .envs(&options.environment)
        .stdin(stdin)
        .stdout(stdout.try_clone()?)
        .stderr(stderr.try_clone()?)
        .spawn()
        .with_context(|| format!("cannot run {program}"))?;
    let (start, allowed) = (Instant::now(), options.patience * 3);
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if start.elapsed() > allowed {
            child.kill()?;
            child.wait()?;
            bail!("{program} did not finish in {allowed:?}");
        }
        std::thread::sleep(Duration::from_millis(5));
    };
    let text = |mut file: std::fs::File| {
        let mut bytes = Vec::new();
        file.rewind()?;
        file.take(LIMIT).read_to_end(&mut bytes)?;
        anyhow::Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    Ok(Printed {
        succeeded: status.success(),
        output: text(stdout)?,
        complaint: excerpt(&text(stderr)?),
    })
}

pub fn output_of(options: &Options, command: &[&str]) -> Result<String> {
    let printed = run(options, command, "")?;
    let program = command.first().unwrap_or(&"");
    ensure!(printed.succeeded, "{program} failed: {}", printed.complaint);
    Ok(printed.output)
}

fn memory_file() -> Result<std::fs::File> {
    Ok(rustix::fs::memfd_create("helper", rustix::fs::MemfdFlags::CLOEXEC)?.into())
}

/// The time-out holds for the reply's head, and then for each read.
pub fn client_builder(patience: Duration) -> ClientBuilder {
    Client::builder().user_agent(USER_AGENT).timeout(patience)
}

pub fn form(request: RequestBuilder, pairs: &[(&str, &str)]) -> RequestBuilder {
    let mut body = url::form_urlencoded::Serializer::new(String::new());
    (request.header(CONTENT_TYPE, "application/x-www-form-urlencoded"))
        .body(body.extend_pairs(pairs).finish())
}

pub fn send(request: RequestBuilder, patience: Duration) -> Result<Response, Failure> {
    request.send().map_err(|error| {
        let error = error.without_url();
        if error.is_timeout() {
            Failure::silence(patience)
        } else if error.is_connect() {
            Failure::Down(root_cause(&error))
        } else if error.is_builder() || error.is_redirect() {
            Failure::Lasting(anyhow!(root_cause(&error)))
        } else {
            Failure::Passing(root_cause(&error), Duration::ZERO)
        }
    })
}

pub fn body(mut reply: impl Read, patience: Duration, limit: u64) -> Result<Vec<u8>, Failure> {
    let (mut download, mut buffer) = (Download::new(patience, limit), vec![0; 64 << 10]);
    loop {
        match reply.read(&mut buffer) {
            Ok(0) => return Ok(download.bytes),
            Ok(count) => download.add(&buffer[..count])?,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(Failure::Passing(root_cause(&error), Duration::ZERO)),
        }
    }
}

/// Passes a reply that says yes.
pub fn accepted(reply: Response, patience: Duration) -> Result<Response, Failure> {
    let status = reply.status();
    if status.is_success() {
        return Ok(reply);
    }
    let asked = reply.headers().get(RETRY_AFTER);
    let seconds = asked.and_then(|value| value.to_str().ok()?.parse().ok());
    let said = body(reply, patience, LIMIT).unwrap_or_default();
    let cause = format!(
        "the server answered {status}{}",
        reason(&String::from_utf8_lossy(&said))
    );
    let asked = Duration::from_secs(seconds.unwrap_or(0));
    Err(Failure::of_status(status.as_u16(), cause, asked))
}

pub fn text(request: RequestBuilder, patience: Duration) -> Result<String, Failure> {
    let reply = accepted(send(request, patience)?, patience)?;
    Ok(String::from_utf8_lossy(&body(reply, patience, LIMIT)?).into_owned())
}

/// Asks a token service.
pub fn ask(options: &Options, request: impl Fn(&Client) -> RequestBuilder) -> Result<String> {
    let client = client_builder(options.patience).build()?;
    persist(options.patience, || {
        text(request(&client), options.patience)
    })
}
