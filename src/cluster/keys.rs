//! Public keys. What is refused here may be a private key, so no message repeats it.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::text::{Invalid, checked_text};

checked_text! {
    /// One line of `authorized_keys`: type, key and perhaps a comment, with no options.
    SshKey, check_ssh_key
}

checked_text! {
    /// An age public key, or an ssh one that age can encrypt to.
    Recipient, check_recipient
}

checked_text! {
    /// The public half of a key that signs build results: one word.
    CacheKey, check_cache_key
}

/// Each type of key, with the number of fields that follow the type in its encoding.
const SSH_TYPES: [(&str, usize); 7] = [
    ("ssh-ed25519", 1),
    ("ssh-rsa", 2),
    ("ecdsa-sha2-nistp256", 2),
    ("ecdsa-sha2-nistp384", 2),
    ("ecdsa-sha2-nistp521", 2),
    ("sk-ssh-ed25519@openssh.com", 2),
    ("sk-ecdsa-sha2-nistp256@openssh.com", 3),
];

pub fn holds_private_key(text: &str) -> bool {
    let marks = ["PRIVATE KEY", "AGE-SECRET-KEY-", "PuTTY-User-Key"];
    marks.iter().any(|mark| text.contains(mark))
}

fn refuse_private(text: &str) -> Result<(), Invalid> {
    if holds_private_key(text) {
        let remedy = "give its public half, and replace the key if it was ever shared";
        return Err(Invalid::new("this is a private key", remedy));
    }
    Ok(())
}

fn length_prefixed_fields(mut bytes: &[u8]) -> Option<Vec<&[u8]>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let (length, rest) = bytes.split_first_chunk()?;
        let (field, rest) = rest.split_at_checked(u32::from_be_bytes(*length).try_into().ok()?)?;
        fields.push(field);
        bytes = rest;
    }
    Some(fields)
}

fn check_ssh_key(text: &str) -> Result<String, Invalid> {
    refuse_private(text)?;
    let refuse = |cause| {
        let remedy = "paste the one line of a .pub file, as in \"ssh-ed25519 AAAA… me@laptop\"";
        Err(Invalid::new(cause, remedy))
    };
    if text.trim().contains(|c: char| c.is_control() && c != '\t') {
        return refuse("an ssh public key is a single line");
    }
    let words: Vec<_> = text.split_whitespace().collect();
    let Some((kind, count)) = SSH_TYPES
        .iter()
        .find(|(kind, _)| words.first() == Some(kind))
    else {
        return refuse("this is not an ssh public key");
    };
    let blob = words
        .get(1)
        .and_then(|word| BASE64_STANDARD.decode(word).ok());
    let fields = blob
        .as_deref()
        .and_then(length_prefixed_fields)
        .unwrap_or_default();
    if fields.len() != count + 1 || fields.first() != Some(&kind.as_bytes()) {
        return refuse("this ssh public key is damaged or cut short");
    }
    Ok(words.join(" "))
}

fn check_recipient(text: &str) -> Result<String, Invalid> {
    refuse_private(text)?;
    let remedy = "give an \"age1…\" key, or an ssh-ed25519 or ssh-rsa one of 2048 to 4096 bits";
    if let Ok(key) = text.trim().parse::<age::x25519::Recipient>() {
        return Ok(key.to_string());
    }
    match check_ssh_key(text) {
        Ok(key) if key.parse::<age::ssh::Recipient>().is_ok() => Ok(key),
        Ok(_) => Err(Invalid::new(
            "secrets cannot be encrypted to this ssh key",
            remedy,
        )),
        Err(_) => Err(Invalid::new(
            "this is not a whole age or ssh public key",
            remedy,
        )),
    }
}

fn check_cache_key(text: &str) -> Result<&str, Invalid> {
    refuse_private(text)?;
    if text.len() >= 32 && text.chars().all(|c| c.is_ascii_graphic()) {
        return Ok(text);
    }
    let remedy = "give the public half of a signing key: one word of 32 characters or more";
    Err(Invalid::new("this is not a cache's public key", remedy))
}
