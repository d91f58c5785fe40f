//! Which kernel settings a layer makes. Removing their file sets nothing back, so the agent does.

use std::collections::BTreeSet;

use crate::config::Layer;

const DIRECTORY: &str = "/etc/sysctl.d/";

/// As paths below `/proc/sys`.
pub fn keys(layer: &Layer) -> BTreeSet<String> {
    let mut keys = BTreeSet::new();
    for (path, entry) in &layer.entries {
        let is_read = path.as_str().starts_with(DIRECTORY) && path.as_str().ends_with(".conf");
        if let Some((bytes, _)) = entry.content().filter(|_| is_read) {
            keys.extend(String::from_utf8_lossy(bytes).lines().filter_map(key));
        }
    }
    keys
}

fn key(line: &str) -> Option<String> {
    let name = line.split_once('=')?.0.trim().trim_start_matches('-');
    // If a dot comes first, dots and slashes swap their meanings.
    let is_dotted = name.chars().find(|c| matches!(c, '.' | '/')) == Some('.');
    let swap = |c| match c {
        '.' if is_dotted => '/',
        '/' if is_dotted => '.',
        other => other,
    };
    let path: String = name.trim_start_matches('/').chars().map(swap).collect();
    let is_plain = path.split('/').all(|name| !matches!(name, "" | "." | ".."));
    (is_plain && !path.contains(['#', ';', '*'])).then_some(path)
}

#[cfg(test)]
mod tests {
    use super::key;

    #[test]
    fn names_become_paths_that_stay_below_proc_sys() {
        let path = Some("net/ipv4/conf/eth0.5/rp_filter");
        assert_eq!(key("-net.ipv4.conf.eth0/5.rp_filter = 1").as_deref(), path);
        assert_eq!(key("net/ipv4/conf/eth0.5/rp_filter=1").as_deref(), path);
        for line in ["# vm.swappiness = 1", "a/../../b = 1", "net.*.x = 1", ""] {
            assert_eq!(key(line), None);
        }
    }
}
