//! The Debian mirrors that this machine's apt uses.
//!
//! A wrong guess costs only time: whatever a mirror serves must bear Debian's signature.

use std::fs;
use std::path::Path;

use kbuild_images::debian::stanzas;
use kbuild_store::download::Address;

const RELEASES: [&str; 11] = [
    "bullseye",
    "bookworm",
    "trixie",
    "forky",
    "duke",
    "sid",
    "oldoldstable",
    "oldstable",
    "stable",
    "testing",
    "unstable",
];

#[derive(Default)]
pub struct HostMirrors {
    pub main: Vec<Address>,
    pub security: Vec<Address>,
}

impl HostMirrors {
    /// Reads a folder such as `/etc/apt`. What cannot be read or understood is passed over.
    pub fn read(etc_apt: &Path) -> Self {
        let parts = fs::read_dir(etc_apt.join("sources.list.d")).into_iter();
        let mut paths: Vec<_> = parts.flatten().flatten().map(|e| e.path()).collect();
        paths.sort();
        paths.insert(0, etc_apt.join("sources.list"));
        let mut mirrors = Self::default();
        for path in paths {
            let text = fs::read_to_string(&path).unwrap_or_default();
            match path.extension().and_then(|ending| ending.to_str()) {
                Some("list") => text.lines().for_each(|line| mirrors.add_line(line)),
                Some("sources") => mirrors.add_stanzas(&text),
                _ => {}
            }
        }
        mirrors
    }

    /// `deb [options] URI SUITE COMPONENT…`
    fn add_line(&mut self, line: &str) {
        let line = line.split('#').next().unwrap_or("").trim();
        let Some(("deb", rest)) = line.split_once([' ', '\t']) else {
            return;
        };
        let bracketed = rest.trim_start().strip_prefix('[');
        let (options, rest) = bracketed
            .and_then(|r| r.split_once(']'))
            .unwrap_or(("", rest));
        let key = options
            .split_whitespace()
            .find_map(|o| o.strip_prefix("signed-by="));
        if let [uri, suite, components @ ..] = &rest.split_whitespace().collect::<Vec<_>>()[..] {
            self.add(uri, suite, components, key.unwrap_or(""));
        }
    }

    fn add_stanzas(&mut self, text: &str) {
        for stanza in stanzas(text) {
            let words = |field| stanza.get(field).split_whitespace().collect::<Vec<_>>();
            if !words("Types").contains(&"deb") || stanza.get("Enabled").eq_ignore_ascii_case("no")
            {
                continue;
            }
            for uri in words("URIs") {
                for suite in words("Suites") {
                    self.add(uri, suite, &words("Components"), stanza.get("Signed-By"));
                }
            }
        }
    }

    fn add(&mut self, uri: &str, suite: &str, components: &[&str], key: &str) {
        let (release, mirrors) = match suite.strip_suffix("-security") {
            Some(release) => (release, &mut self.security),
            None => (suite, &mut self.main),
        };
        // Other vendors name their suites after Debian's too, but bring their own key.
        let has_debians_key =
            key.contains("debian-archive-") || key.is_empty() && uri.contains("debian");
        if !(has_debians_key && RELEASES.contains(&release) && components.contains(&"main")) {
            return;
        }
        // Debian's cloud images name a file that lists mirrors.
        let uris = match uri.strip_prefix("mirror+file:") {
            Some(list) => fs::read_to_string(list).unwrap_or_default(),
            None => uri.to_owned(),
        };
        let uris = uris
            .lines()
            .filter_map(|line| line.split_whitespace().next());
        for address in uris.flat_map(str::parse) {
            if !mirrors.contains(&address) {
                mirrors.push(address);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_debians_own_archives_are_taken_from_either_format() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(dir.path().join(name), text).unwrap();
        fs::create_dir(dir.path().join("sources.list.d")).unwrap();
        write(
            "sources.list",
            "# deb http://off.test/debian trixie main
             deb-src http://source.test/debian trixie main
             deb cdrom:[debian 13]/ trixie main
             deb http://ubuntu.test/ubuntu noble main
             deb http://vendor.test/debian trixie stable
             deb [ arch=amd64 signed-by=/vendor.gpg ] http://vendor.test/debian trixie main
             deb [arch=amd64] http://one.test/debian bookworm contrib main # home
             deb http://one.test/debian trixie main",
        );
        write("mirrors", "# near first\nhttp://two.test/d\tpriority:1\n");
        let key = "Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg";
        let stanza = |uri: &str, suites, more| {
            format!(
                "Types: deb deb-src\nURIs: {uri}\nSuites: {suites}\nComponents: main\n{more}\n\n"
            )
        };
        let list = format!("mirror+file://{}/mirrors", dir.path().display());
        let stanzas = [
            stanza("http://off.test/debian", "trixie", "Enabled: no"),
            stanza(&list, "trixie trixie-updates", key),
            stanza("http://safe.test/s", "trixie-security", key),
        ];
        write("sources.list.d/debian.sources", &stanzas.concat());
        write(
            "sources.list.d/a.list.bak",
            "deb http://off.test/debian sid main",
        );

        let HostMirrors { main, security } = HostMirrors::read(dir.path());
        assert_eq!(
            format!("{main:?}"),
            "[http://one.test/debian, http://two.test/d]"
        );
        assert_eq!(format!("{security:?}"), "[http://safe.test/s]");
    }
}
