//! The machine that the agent runs on.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};

use super::super::users::UserStep;
use super::{Patience, System, Units, process, systemd, watchdog};
use crate::UnitAction;
use crate::config::{Probe, UnitName};

const SYSCTLS: &str = "/proc/sys";
/// One request that hangs must not use up the whole of a check's time.
const HTTP_LIMIT: Duration = Duration::from_secs(5);

pub struct Local {
    root: PathBuf,
    is_managed: bool,
}

impl Local {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            is_managed: root == Path::new("/") && Path::new("/run/systemd/system").is_dir(),
        }
    }
}

impl System for Local {
    fn is_managed(&self) -> bool {
        self.is_managed
    }

    fn units(&self, names: &BTreeSet<UnitName>) -> Result<Units> {
        systemd::units(names, self.uptime())
    }

    fn reload_unit_files(&self) -> Result<()> {
        systemd::reload_unit_files()
    }

    fn command(&self, action: UnitAction, units: &[&UnitName], patience: Patience) -> Result<()> {
        systemd::command(action, units, patience)
    }

    fn last_lines(&self, unit: &UnitName) -> String {
        systemd::last_lines(unit)
    }

    fn change_users(&self, step: &UserStep) -> Result<()> {
        process::run(&user_command(step), Duration::from_secs(60)).map(drop)
    }

    fn sysctl(&self, key: &str) -> Option<String> {
        std::fs::read_to_string(Path::new(SYSCTLS).join(key)).ok()
    }

    fn set_sysctl(&self, key: &str, value: &str) -> Result<()> {
        Ok(fs_err::write(Path::new(SYSCTLS).join(key), value)?)
    }

    fn probe(&self, probe: &Probe, limit: Duration) -> Result<()> {
        match probe {
            Probe::Command(words) => process::run(words, limit).map(drop),
            Probe::Http(url) => get(url, limit.min(HTTP_LIMIT)),
        }
    }

    fn start_watchdog(&self) -> Result<()> {
        let started = match self.is_managed {
            true => watchdog::start_as_unit(),
            false => watchdog::start_as_process(&self.root),
        };
        started.context("cannot start the watchdog that would undo a bad config")
    }

    fn release_watchdog(&self) -> Result<()> {
        match self.is_managed {
            true => watchdog::uninstall(),
            false => Ok(()),
        }
    }

    fn boot_id(&self) -> String {
        self.sysctl("kernel/random/boot_id").unwrap_or_default()
    }

    fn uptime(&self) -> Duration {
        let read = || {
            let text = std::fs::read_to_string("/proc/uptime").ok()?;
            Duration::try_from_secs_f64(text.split(' ').next()?.parse().ok()?).ok()
        };
        read().unwrap_or_else(|| SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
    }

    fn sleep(&self, time: Duration) {
        std::thread::sleep(time);
    }
}

fn get(url: &str, limit: Duration) -> Result<()> {
    let client = reqwest::blocking::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        // It is on loopback, nothing is sent to it, and only its status is believed.
        .tls_danger_accept_invalid_certs(true)
        .timeout(limit)
        .build()?;
    let response = client.get(url).send().map_err(|error| {
        let error = anyhow!(error);
        anyhow!("{url} does not answer: {}", error.root_cause())
    })?;
    let (status, mut body) = (response.status(), Vec::new());
    let _ = response.take(64 << 10).read_to_end(&mut body);
    let body = String::from_utf8_lossy(&body);
    ensure!(status.is_success(), "{url} gives {status}: {}", body.trim());
    Ok(())
}

fn user_command(step: &UserStep) -> Vec<String> {
    fn option(name: &str, value: Option<impl ToString>) -> Vec<String> {
        value.map_or(Vec::new(), |value| vec![name.into(), value.to_string()])
    }
    let flag = |name: &str, is_on: bool| Vec::from_iter(is_on.then(|| name.to_owned()));
    let (program, options, name) = match step {
        UserStep::AddGroup { name, gid, system } => {
            let options = vec![option("--gid", *gid), flag("--system", *system)];
            ("groupadd", options, name)
        }
        UserStep::Add { name, user } => {
            let shell = match &user.shell {
                Some(shell) => Some(shell.as_str()),
                None if user.system => Some("/usr/sbin/nologin"),
                None => Some("/bin/bash").filter(|bash| Path::new(bash).exists()),
            };
            let home = user.home.as_ref().map(|home| home.as_str());
            let options = vec![
                option("--uid", user.uid),
                option("--gid", Some(name.as_str())),
                option("--home-dir", home.or(user.system.then_some("/nonexistent"))),
                option("--shell", shell),
                // No password, but not locked, which would make sshd refuse keys too.
                option("--password", (!user.system).then_some("*")),
                flag("--system", user.system),
                flag("--create-home", home.is_some() || !user.system),
            ];
            ("useradd", options, name)
        }
        UserStep::Set { name, login } => {
            let home = option("--home", Some(&login.home));
            let options = vec![home, option("--shell", Some(&login.shell))];
            ("usermod", options, name)
        }
        UserStep::Join { name, group } => {
            ("gpasswd", vec![option("--add", Some(name.as_str()))], group)
        }
        UserStep::Leave { name, group } => {
            let options = vec![option("--delete", Some(name.as_str()))];
            ("gpasswd", options, group)
        }
        // Even one who is logged in must lose the account.
        UserStep::Remove { name } => ("userdel", vec![flag("--force", true)], name),
    };
    let last = vec!["--".into(), name.as_str().into()];
    [vec![program.into()], options.concat(), last].concat()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};

    use super::*;

    #[test]
    fn an_http_check_wants_success_and_says_what_it_got() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/healthz", listener.local_addr().unwrap());
        let server = std::thread::spawn(move || {
            for status in ["200 OK", "503 Busy"] {
                let (mut stream, _) = listener.accept().unwrap();
                (BufReader::new(&stream).lines()).find(|line| line.as_ref().unwrap().is_empty());
                write!(stream, "HTTP/1.1 {status}\r\nContent-Length: 3\r\n\r\nwhy").unwrap();
            }
        });
        let ask = || get(&url, Duration::from_secs(60));
        ask().unwrap();
        let said = ask().unwrap_err().to_string();
        assert!(said.contains("503") && said.ends_with("why"), "{said}");
        server.join().unwrap();
    }
}
