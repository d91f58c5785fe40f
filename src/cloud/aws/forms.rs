//! How AWS writes its IDs, names and policies.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use serde_json::Value;

use crate::cluster::{Invalid, Name, is_word};

/// What comes before an ID's hyphen.
pub fn prefix(id: &str) -> &str {
    id.split_once('-').map_or("", |(prefix, _)| prefix)
}

pub fn id(text: &str, prefixes: &[&str]) -> Result<(), Invalid> {
    let is_one = |(prefix, rest)| prefixes.contains(&prefix) && is_word(rest, "-");
    let forms = Vec::from_iter(prefixes.iter().map(|prefix| format!("{prefix}-…")));
    let form = format!("write {}", forms.join(" or "));
    let is_good = text.split_once('-').is_some_and(is_one);
    Invalid::unless(is_good, text, "the ID of such a thing", &form)
}

pub fn arn(text: &str) -> Result<(), Invalid> {
    let parts = Vec::from_iter(text.splitn(6, ':'));
    let is_good = matches!(parts[..], ["arn", partition, service, _, _, resource]
        if partition.starts_with("aws") && !service.is_empty() && !resource.is_empty());
    let is_good = is_good && text.bytes().all(|byte| byte.is_ascii_graphic());
    let form = "write \"arn:aws:SERVICE:REGION:ACCOUNT:RESOURCE\"";
    Invalid::unless(is_good, text, "an ARN", form)
}

pub fn instance_type(text: &str) -> Result<(), Invalid> {
    let is_one = |(family, size)| is_word(family, "-") && is_word(size, "-");
    let is_good = text.split_once('.').is_some_and(is_one) && text == text.to_lowercase();
    Invalid::unless(is_good, text, "an instance type", "write \"t3.medium\"")
}

/// Graviton's families have a `g` right after their generation.
pub fn is_arm(instance_type: &str) -> bool {
    let rest = instance_type.trim_start_matches(|c: char| c.is_ascii_lowercase());
    let rest = rest.trim_start_matches(|c: char| c.is_ascii_digit());
    rest.starts_with('g') || instance_type.starts_with("a1.")
}

pub fn device(text: &str) -> Result<(), Invalid> {
    let letters = (text.strip_prefix("/dev/xvd")).or_else(|| text.strip_prefix("/dev/sd"));
    let is_good = letters.is_some_and(|it| {
        (1..=2).contains(&it.len()) && it != "a" && it.bytes().all(|byte| byte.is_ascii_lowercase())
    });
    let form = "use \"/dev/xvdb\" to \"/dev/xvdz\"";
    Invalid::unless(is_good, text, "a device for a further volume", form)
}

pub fn price(text: &str) -> Result<(), Invalid> {
    let is_plain = text.chars().all(|c| c.is_ascii_digit() || c == '.');
    let is_good = is_plain && text.parse::<f64>().is_ok_and(|it| it > 0.001);
    let form = "write dollars an hour, above 0.001, such as \"0.05\"";
    Invalid::unless(is_good, text, "a spot price", form)
}

pub fn namespace(text: &str) -> Result<(), Invalid> {
    let is_good = text.replace('*', "x").parse::<Name>().is_ok();
    let form = "use lower-case letters, digits, inner hyphens, and `*` for any text";
    Invalid::unless(is_good, text, "a namespace", form)
}

pub fn ports(text: &str) -> Result<RangeInclusive<u16>, Invalid> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = (first.parse().ok().zip(last.parse().ok())).map(|(first, last)| first..=last);
    (range.filter(|it: &RangeInclusive<u16>| *it.start() > 0 && !it.is_empty()))
        .ok_or_else(|| Invalid::not(text, "a range of ports", "write \"8200-8201\""))
}

pub fn egress(text: &str) -> Result<(), Invalid> {
    let is_good = text.eq_ignore_ascii_case("external")
        || text.parse::<Ipv4Addr>().is_ok()
        || id(text, &["nat", "tgw", "i", "eipalloc"]).is_ok();
    let form =
        "give the ID of a NAT gateway, transit gateway, instance or elastic IP, or \"external\"";
    Invalid::unless(is_good, text, "a way out", form)
}

pub fn route_target(text: &str) -> Result<(), Invalid> {
    let prefixes = [
        "pcx", "tgw", "nat", "i", "eni", "igw", "eigw", "vgw", "vpce",
    ];
    id(text, &prefixes)
}

/// Of an instance profile that is given by name or by ARN.
pub fn profile_name(text: &str) -> Result<&str, Invalid> {
    let name = match text.split_once(":instance-profile/") {
        Some((_, path)) => path.rsplit('/').next().unwrap_or_default(),
        None => text,
    };
    let is_good = is_word(name, "+=,.@_-") && name.len() <= 128;
    Invalid::unless(is_good, text, "an instance profile", "give its name or ARN").map(|()| name)
}

/// Of a policy document, or of a bare list of them.
pub fn statements(text: &str) -> Result<Vec<Value>, Invalid> {
    let form = "write a policy document, or a list of statements, as JSON";
    let json: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| Invalid::new(format!("the policy is not JSON: {error}"), form))?;
    let all = match json.get("Statement").unwrap_or(&json) {
        Value::Array(all) => all.clone(),
        one => vec![one.clone()],
    };
    let is_whole = |it: &Value| {
        let has = |key| it.get(key).or(it.get(format!("Not{key}"))).is_some();
        matches!(it["Effect"].as_str(), Some("Allow" | "Deny")) && has("Action") && has("Resource")
    };
    match all.iter().position(|it| !is_whole(it)) {
        Some(index) => Err(Invalid::new(
            format!("statement {} of the policy is not whole", index + 1),
            "give it `Effect` (Allow or Deny), `Action` and `Resource`",
        )),
        None => Ok(all),
    }
}
