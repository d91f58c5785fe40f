//! Where certificates lie. Config owns the seeds and keys; the agent writes only the live copies.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rcgen::KeyPair;
use time::OffsetDateTime;

use super::x509::{Certificate, Signer};
use crate::kubernetes::{LIVE_DIR, SEED_DIR, under};

pub struct Pki {
    seeds: PathBuf,
    live: PathBuf,
}

/// PEM for a TLS client.
#[derive(PartialEq, Eq)]
pub struct Credentials {
    pub trusted: Vec<u8>,
    /// The certificate and its private key.
    pub identity: Option<String>,
}

impl Pki {
    pub fn new(root: &Path) -> Self {
        Self {
            seeds: under(root, SEED_DIR),
            live: under(root, LIVE_DIR),
        }
    }

    /// The name of every delivered certificate, sorted.
    pub fn names(&self) -> Result<Vec<String>> {
        let entries = match fs_err::read_dir(&self.seeds) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut names = Vec::new();
        for entry in entries {
            let file = entry?.file_name();
            names.extend(
                file.to_string_lossy()
                    .strip_suffix(".crt")
                    .map(str::to_owned),
            );
        }
        names.sort();
        Ok(names)
    }

    fn seed_path(&self, name: &str, extension: &str) -> PathBuf {
        self.seeds.join(format!("{name}.{extension}"))
    }

    fn read<T>(
        &self,
        name: &str,
        extension: &str,
        parse: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<T> {
        let path = self.seed_path(name, extension);
        parse(&fs_err::read(&path)?).with_context(|| {
            format!(
                "{} is damaged; `kbuild reapply` restores it",
                path.display()
            )
        })
    }

    pub fn bundle(&self, name: &str) -> Result<Vec<Certificate>> {
        self.read(name, "crt", Certificate::bundle)
    }

    pub fn has_key(&self, name: &str) -> bool {
        self.seed_path(name, "key").exists()
    }

    pub fn key(&self, name: &str) -> Result<KeyPair> {
        self.read(name, "key", |pem| {
            Ok(KeyPair::from_pem(str::from_utf8(pem)?)?)
        })
    }

    pub fn signer(&self, ca: &str) -> Result<Signer> {
        Signer::new(&self.bundle(ca)?, self.key(ca)?).with_context(|| format!("{ca} cannot sign"))
    }

    /// A damaged live certificate is as good as none.
    pub fn live(&self, name: &str) -> Option<Certificate> {
        self.kept(&format!("{name}.crt"))
    }

    fn kept(&self, file: &str) -> Option<Certificate> {
        Certificate::first(&fs_err::read(self.live.join(file)).ok()?).ok()
    }

    /// The seed or the live certificate, whichever should be in use.
    pub fn current(&self, name: &str) -> Result<Certificate> {
        let seed = self.read(name, "crt", Certificate::first)?;
        let now = OffsetDateTime::now_utc();
        let mut renewals = self
            .live(name)
            .into_iter()
            .chain(self.kept(&format!("{name}.previous")));
        let live = renewals.find(|live| super::stands_for(live, &seed, now));
        Ok(live.unwrap_or(seed))
    }

    /// Keeps other writers of live certificates out until the result is dropped.
    pub fn lock(&self) -> Result<std::fs::File> {
        fs_err::create_dir_all(&self.live)?;
        let (directory, _) = fs_err::File::open(&self.live)?.into_parts();
        directory.lock()?;
        Ok(directory)
    }

    pub fn install(&self, name: &str, certificate: &Certificate) -> Result<()> {
        let write = |ending: &str, certificate: &Certificate| {
            let path = self.live.join(format!("{name}.{ending}"));
            kbuild_store::atomic::write(&path, certificate.pem().as_bytes(), 0o644)
        };
        // Going back brings the old key again, whose seed may long have expired.
        if let Some(old) = self.live(name).filter(|old| old.key != certificate.key) {
            write("previous", &old)?;
        }
        Ok(write("crt", certificate)?)
    }

    pub fn credentials(&self, ca: &str, user: Option<&str>) -> Result<Credentials> {
        let identity = |user| {
            let key = fs_err::read_to_string(self.seed_path(user, "key"))?;
            anyhow::Ok(self.current(user)?.pem() + &key)
        };
        Ok(Credentials {
            trusted: fs_err::read(self.seed_path(ca, "crt"))?,
            identity: user.map(identity).transpose()?,
        })
    }
}
