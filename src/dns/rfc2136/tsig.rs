//! Signing requests and verifying replies with a shared key (RFC 8945).

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::wire::{self, ANY, Reader, Record, Reply};

const TSIG: u16 = 250;
/// How many seconds two clocks may differ by.
const FUDGE: u16 = 300;

pub struct Key {
    name: String,
    algorithm: String,
    key: hmac::Key,
}

impl Key {
    /// From a `key` statement of BIND's. No error quotes it.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = String::from_utf8_lossy(bytes);
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let lines = lines.filter(|it| !it.starts_with('#') && !it.starts_with("//"));
        let words = lines.flat_map(|it| it.split([' ', '\t', '\r', '{', '}', ';', '"']));
        let words = Vec::from_iter(words.filter(|it| !it.is_empty()));
        let (["key", name, "algorithm", algorithm, "secret", secret]
        | ["key", name, "secret", secret, "algorithm", algorithm]) = words[..]
        else {
            bail!("it is not one key as `tsig-keygen NAME` writes it");
        };
        let algorithm = algorithm.to_ascii_lowercase();
        let hash = match &*algorithm {
            "hmac-sha1" => hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY,
            "hmac-sha224" => hmac::HMAC_SHA224,
            "hmac-sha256" => hmac::HMAC_SHA256,
            "hmac-sha384" => hmac::HMAC_SHA384,
            "hmac-sha512" => hmac::HMAC_SHA512,
            _ => bail!("kbuild lacks its algorithm; make one with `tsig-keygen -a hmac-sha256`"),
        };
        let name = name.trim_end_matches('.').to_ascii_lowercase();
        ensure!(
            name.len() <= 253 && name.split('.').all(|it| (1..64).contains(&it.len())),
            "its name is no DNS name"
        );
        let secret = (BASE64_STANDARD.decode(secret)).map_err(|_| anyhow!("it is not base64"))?;
        Ok(Self {
            name,
            algorithm,
            key: hmac::Key::new(hash, &secret),
        })
    }

    /// Signs a message with no additional record, and gives the signature. `now` is in seconds.
    pub(super) fn sign(&self, message: &mut Vec<u8>, now: u64) -> Vec<u8> {
        let timers = [&now.to_be_bytes()[2..], &FUDGE.to_be_bytes()].concat();
        let no_error = [0; 4];
        let covered = [&message[..], &self.variables(&timers, &no_error)].concat();
        let mac = hmac::sign(&self.key, &covered).as_ref().to_vec();
        let data = [
            &wire::name(&self.algorithm)[..],
            &timers,
            &wire::sized(&mac),
            &message[..2],
            &no_error,
        ];
        let record = Record {
            name: self.name.clone(),
            kind: TSIG,
            class: ANY,
            ttl: 0,
            data: data.concat(),
        };
        message.extend(record.bytes());
        message[11] = 1;
        mac
    }

    /// The reply to the request that had the signature `asked`, which ties the two together.
    pub fn verify(&self, bytes: &[u8], asked: &[u8]) -> Result<Reply> {
        let reply = Reply::parse(bytes).context("the answer is not DNS")?;
        let name = &self.name;
        let Some((start, record)) = reply.last.as_ref().filter(|it| it.1.kind == TSIG) else {
            bail!("the answer is not signed; give the server the key {name}");
        };
        let mut reader = Reader::new(&record.data);
        reader.name()?;
        let (timers, mac, id) = (reader.take(8)?, reader.sized()?, reader.take(2)?);
        let (error, other) = (reader.u16()?, reader.sized()?);
        match error {
            0 => {}
            16 => bail!("the server has another secret for the key {name}; set the same on both"),
            17 => bail!(
                "the server knows no {} key {name}; add it there",
                self.algorithm
            ),
            18 => bail!("the server's clock and this machine's differ by minutes; set them"),
            _ => bail!("the server refused the key {name} with TSIG error {error}"),
        }
        let additions = u16::from_be_bytes([bytes[10], bytes[11]]) - 1;
        let tail = [&error.to_be_bytes()[..], &wire::sized(other)].concat();
        let covered = [
            &wire::sized(asked)[..],
            id,
            &bytes[2..10],
            &additions.to_be_bytes(),
            &bytes[12..*start],
            &self.variables(timers, &tail),
        ];
        ensure!(
            hmac::verify(&self.key, &covered.concat(), mac).is_ok(),
            "the answer's signature is wrong; something between here and the server changes it"
        );
        Ok(reply)
    }

    fn variables(&self, timers: &[u8], tail: &[u8]) -> Vec<u8> {
        let (name, algorithm) = (wire::name(&self.name), wire::name(&self.algorithm));
        [
            &name[..],
            &ANY.to_be_bytes(),
            &[0; 4],
            &algorithm,
            timers,
            tail,
        ]
        .concat()
    }
}
