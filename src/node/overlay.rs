//! Lays a user's config over what the role brings.

use std::collections::BTreeMap;

use super::{Bundle, Entry, UnitState};
use crate::cluster::{self, Config, Content, Setting, UnitChoice};

const MODULE_LOADER: &str = "systemd-modules-load.service";

impl Bundle {
    pub(super) fn overlay(&mut self, config: &Config) {
        for (path, entry) in &config.files {
            self.replace(path, entry);
        }
        for (name, choice) in &config.units {
            let is_installable = || {
                let file = config.files.get(&name.path());
                let body = file.and_then(|file| file.content.body());
                !name.is_template() && body.is_some_and(|body| has_install_section(&body.bytes))
            };
            let state = match choice.value {
                UnitChoice::Enabled => UnitState::Enabled,
                UnitChoice::AsInstalled if is_installable() => UnitState::Enabled,
                UnitChoice::AsInstalled | UnitChoice::NotEnabled => UnitState::Present,
                UnitChoice::Masked => {
                    self.entries.remove(name.path().as_str());
                    UnitState::Masked
                }
            };
            self.units.insert(name.to_string(), state);
        }
        self.users.extend(values(&config.users));
        self.checks.extend(values(&config.checks));
        self.kernel_settings(config);
    }

    /// What a change to the replaced file called for, a change to its replacement calls for too.
    fn replace(&mut self, path: &str, given: &cluster::Entry) {
        let replaced = self.entries.remove(path);
        let entry = self
            .add(path, given.content.clone())
            .origin(&given.origin.key);
        entry.mode = given.mode;
        entry.owner = given.owner.clone();
        entry.drain = given.drain;
        entry
            .restart
            .extend(given.restart.iter().map(ToString::to_string));
        entry
            .reload
            .extend(given.reload.iter().map(ToString::to_string));
        // Otherwise a config that locks kbuild out would be confirmed, and strike at the next boot.
        let is_sshd_config =
            path == "/etc/ssh/sshd_config" || path.starts_with("/etc/ssh/sshd_config.d/");
        if is_sshd_config && entry.restart.is_empty() && entry.reload.is_empty() {
            entry.restart("ssh.service");
        }
        for (name, read) in &given.reads {
            entry.input(name, &read.value, &read.origin.key);
        }
        if let Content::Link(target) = &given.content {
            entry.input("link", target, &format!("{}.link", given.origin.key));
        }
        if let Some(replaced) = replaced {
            entry.restart.extend(replaced.restart);
            entry.reload.extend(replaced.reload);
            entry.drain |= replaced.drain;
            entry.one_way = replaced.one_way;
        }
    }

    fn kernel_settings(&mut self, config: &Config) {
        let sysctl = |name: &str, value: &str| format!("{name} = {value}\n");
        if let Some(entry) = self.list(Config::SYSCTL_PATH, &config.sysctls, sysctl) {
            entry.restart("systemd-sysctl.service");
        }
        let load = |name: &str, _: &str| format!("{name}\n");
        if let Some(entry) = self.list(Config::MODULES_PATH, &config.modules, load) {
            entry.restart(MODULE_LOADER);
            (entry.inputs.values_mut()).for_each(|input| input.value = "loaded".to_owned());
        }
        let mut with_options = config.modules.clone();
        with_options.retain(|_, options| !options.value.is_empty());
        let options = |name: &str, options: &str| format!("options {name} {options}\n");
        if let Some(entry) = self.list(Config::MODULE_OPTIONS_PATH, &with_options, options) {
            entry.restart(MODULE_LOADER);
        }
    }

    /// A file with a line for each setting, if there is any.
    fn list<K: Ord + std::ops::Deref<Target = str>>(
        &mut self,
        path: &str,
        settings: &BTreeMap<K, Setting<String>>,
        line: impl Fn(&str, &str) -> String,
    ) -> Option<&mut Entry> {
        let (name, last) = settings.last_key_value()?;
        let lines = settings.iter().map(|(name, one)| line(name, &one.value));
        let entry = self.file(path, lines.collect::<String>());
        let key = last.origin.key.trim_end_matches('"');
        let table = key.strip_suffix(&**name).unwrap_or(key);
        entry.origin(table.trim_end_matches(['"', '.']));
        for (name, setting) in settings {
            entry.input(name, &setting.value, &setting.origin.key);
        }
        Some(entry)
    }
}

fn values<K: ToString, V: Clone>(
    settings: &BTreeMap<K, Setting<V>>,
) -> impl Iterator<Item = (String, V)> {
    (settings.iter()).map(|(name, setting)| (name.to_string(), setting.value.clone()))
}

fn has_install_section(unit: &[u8]) -> bool {
    let text = unit.strip_prefix("\u{feff}".as_bytes()).unwrap_or(unit);
    (text.split(|byte| *byte == b'\n')).any(|line| line.trim_ascii() == b"[Install]")
}
