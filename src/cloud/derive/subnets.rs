//! Zones, and the subnets that are given or cut from the network.

use super::{Step, Written, each, place_name, refusal};
use crate::cloud::{Cloud, Ipv6Range, Subnet, SubnetKind, keys};
use crate::cluster::{Cidr, Invalid, Platform};
use crate::provider::Settings;

/// The network is cut in eight, and the first of those in eight again for utility subnets.
const BLOCKS: usize = 8;
const SMALLEST_PREFIX: u8 = 28;

/// The zone as the platform writes it, if it can be one of the cloud's region.
pub(super) fn zone(cloud: &Cloud, text: &str, at: &[&str]) -> Step<String> {
    let (zone, region) = (place_name(cloud.platform, text), &cloud.region);
    let rest = zone.strip_prefix(region.as_str()).unwrap_or_default();
    let is_letter = |text: &str| text.len() == 1 && text.chars().all(|c| c.is_ascii_lowercase());
    let (fits, example) = match cloud.platform {
        // Local and Wavelength zones go on after a hyphen.
        Platform::Aws => (
            is_letter(rest) || rest.len() > 1 && rest.starts_with('-'),
            "a",
        ),
        Platform::Gce => (rest.strip_prefix('-').is_some_and(is_letter), "-b"),
        Platform::Azure => (["-1", "-2", "-3"].contains(&rest), "-1"),
        _ => (true, ""),
    };
    let cause = format!("{text:?} is not a zone of {region}");
    let remedy = format!("write one such as \"{region}{example}\", or correct `cloud.region`");
    fits.then_some(zone).ok_or(refusal(at, cause, remedy))
}

/// Like [`zone`], and it must be one of `known`, unless there is none.
pub(super) fn known_zone(cloud: &Cloud, known: &[String], text: &str, at: &[&str]) -> Step<String> {
    let zone = zone(cloud, text, at)?;
    if known.is_empty() || known.contains(&zone) {
        return Ok(zone);
    }
    let known = Vec::from_iter(known.iter().map(String::as_str));
    let remedy = format!("use {}", crate::cluster::one_of(&known));
    let cause = format!("{text:?} is not one of the cluster's zones");
    Err(refusal(at, cause, remedy))
}

pub(super) fn note_zone(zones: &mut Vec<String>, zone: &String) {
    if !zones.contains(zone) {
        zones.push(zone.clone());
    }
}

pub(super) fn add(cloud: &mut Cloud, written: &Written) -> Step {
    let region = &cloud.region;
    let is_zone = match cloud.platform {
        Platform::Aws => region.ends_with(|c: char| c.is_ascii_lowercase()),
        Platform::Gce => !region.ends_with(|c: char| c.is_ascii_digit()),
        _ => false,
    };
    if is_zone {
        let cause = format!("{region:?} is not a region of {}", cloud.platform);
        let remedy = "end it in its number, and list zones in `zones`";
        return Err(refusal(&["cloud", "region"], cause, remedy));
    }
    let listed = written.cloud.texts("zones").into_iter();
    for zone in each(listed.map(|text| zone(cloud, text, &["cloud", "zones"])))? {
        note_zone(&mut cloud.zones, &zone);
    }
    let usual = match written.cloud.text("topology") {
        Some("public") => SubnetKind::Public,
        _ => SubnetKind::Private,
    };
    let mut subnets = match &written.subnets[..] {
        [] => usual_ones(cloud, usual)?,
        all => each(all.iter().map(|(name, it)| given(cloud, name, it, usual)))?,
    };
    for zone in subnets.iter().flat_map(|subnet| &subnet.zone) {
        note_zone(&mut cloud.zones, zone);
    }
    check_ranges(cloud, &subnets)?;
    cut(cloud, &mut subnets)?;
    cloud.subnets = (subnets.into_iter().map(|it| (it.name.clone(), it))).collect();
    Ok(())
}

fn usual_ones(cloud: &Cloud, kind: SubnetKind) -> Step<Vec<Subnet>> {
    let subnet = |name: &str, kind, zone: Option<&String>| Subnet {
        name: name.to_lowercase(),
        kind,
        zone: zone.cloned(),
        cidr: None,
        ipv6: None,
        id: None,
        settings: Settings::default(),
    };
    if cloud.platform.has_regional_subnets() {
        let name = Some(&*cloud.region).filter(|it| !it.is_empty());
        return Ok(vec![subnet(name.unwrap_or("nodes"), kind, None)]);
    }
    if cloud.zones.is_empty() {
        let remedy = "list them in `zones` under `[cloud]`, or add `[cloud.subnets.NAME]` tables";
        return Err(refusal(&["cloud"], "the cluster has no zone", remedy));
    }
    let of_zone = |zone: &String| {
        let utility = subnet(&format!("utility-{zone}"), SubnetKind::Utility, Some(zone));
        let utility = (!kind.is_public()).then_some(utility);
        [subnet(zone, kind, Some(zone))].into_iter().chain(utility)
    };
    Ok(cloud.zones.iter().flat_map(of_zone).collect())
}

fn given(cloud: &Cloud, name: &str, keys: &Settings, usual: SubnetKind) -> Step<Subnet> {
    let at = |key| ["cloud", "subnets", name, key];
    let zone = match (keys.text("zone"), cloud.platform.has_regional_subnets()) {
        (Some(_), true) if cloud.platform == Platform::Gce => {
            let cause = "a subnet on GCE spans its region";
            return Err(refusal(&at("zone"), cause, "give the pools `zones`"));
        }
        (Some(text), _) => Some(known_zone(cloud, &cloud.zones, text, &at("zone"))?),
        (None, true) => None,
        (None, false) => {
            let remedy = format!("add it under `[cloud.subnets.{name}]`");
            return Err(refusal(&at("zone"), "`zone` is missing", remedy));
        }
    };
    let id = keys.text("id").map(str::to_owned);
    if id.is_some() && cloud.network.id.is_none() {
        let cause = "a subnet that exists is in a network that exists";
        return Err(refusal(&at("id"), cause, "name that as `cloud.network`"));
    }
    let ipv6 = (keys.text("ipv6_cidr")).and_then(|text| keys::ipv6_range(text).ok());
    let kind = keys.text("type").and_then(|text| text.parse().ok());
    Ok(Subnet {
        name: name.to_owned(),
        kind: kind.unwrap_or(usual),
        zone,
        cidr: keys.text("cidr").and_then(|text| text.parse().ok()),
        ipv6,
        id,
        settings: keys.clone(),
    })
}

fn check_ranges(cloud: &Cloud, subnets: &[Subnet]) -> Step {
    let ranges = Vec::from_iter(cloud.network.ranges());
    for (index, range) in ranges.iter().enumerate() {
        if let Some(other) = ranges[..index].iter().find(|it| it.overlaps(*range)) {
            let cause = format!("{range} overlaps {other}");
            return Err(refusal(&["cloud", "extra_ranges"], cause, "keep one"));
        }
    }
    let check = |(index, subnet): (usize, &Subnet)| {
        let (at, before) = (
            |key| ["cloud", "subnets", &subnet.name, key],
            &subnets[..index],
        );
        let same = |it: &&Subnet| it.ipv6.is_some() && it.ipv6 == subnet.ipv6;
        if let Some(other) = before.iter().find(same) {
            let cause = format!("the subnet {} has this range too", other.name);
            return Err(refusal(&at("ipv6_cidr"), cause, "give each its own"));
        }
        let Some(cidr) = subnet.cidr else {
            return Ok(());
        };
        let overlaps = |it: &&Subnet| it.cidr.is_some_and(|it| it.overlaps(cidr));
        let invalid = if !ranges.iter().any(|it| it.net().contains(&cidr.net())) {
            Invalid::new(
                format!("{cidr} is outside the network, {}", cloud.network.range),
                "correct it, widen `network.nodes`, or add to `cloud.extra_ranges`",
            )
        } else if let Some(other) = before.iter().find(overlaps) {
            let cause = format!("{cidr} overlaps the subnet {}", other.name);
            Invalid::new(cause, "choose ranges that share no address")
        } else if cidr.net().prefix_len() > SMALLEST_PREFIX {
            Invalid::new(format!("{cidr} is too small"), "give it a /28 or more")
        } else {
            return Ok(());
        };
        Err(refusal(&at("cidr"), invalid.cause, invalid.remedy))
    };
    each(subnets.iter().enumerate().map(check)).map(drop)
}

fn eighths(range: Cidr) -> Vec<Cidr> {
    let prefix = range.net().prefix_len() + BLOCKS.ilog2() as u8;
    let parts = range.net().subnets(prefix).into_iter().flatten();
    let parts = parts.filter(|_| prefix <= SMALLEST_PREFIX);
    parts.filter_map(|it| it.to_string().parse().ok()).collect()
}

/// Gives a range to each subnet that needs one. It follows from the zone's place in the list, so a
/// zone that is added at the end moves nothing.
fn cut(cloud: &Cloud, subnets: &mut [Subnet]) -> Step {
    let blocks = eighths(cloud.network.range);
    let (small, large) = (blocks.split_first()).map_or((Vec::new(), &[][..]), |(first, rest)| {
        (eighths(*first), rest)
    });
    let is_alone = subnets.len() == 1 && subnets[0].zone.is_none();
    for index in 0..subnets.len() {
        let subnet = &subnets[index];
        if subnet.id.is_some() {
            continue;
        }
        let place = (cloud.zones.iter()).position(|zone| Some(zone) == subnet.zone.as_ref());
        let (place, is_utility) = (place.unwrap_or(0), subnet.kind == SubnetKind::Utility);
        let is_ipv6_only = subnet.kind == SubnetKind::Private && subnet.ipv6.is_some();
        if subnet.cidr.is_none() && !is_ipv6_only {
            let choices = match (is_alone, is_utility) {
                (true, _) => std::slice::from_ref(&cloud.network.range),
                (false, true) => &small,
                (false, false) => large,
            };
            let taken = Vec::from_iter(subnets.iter().filter_map(|it| it.cidr));
            let mut free = choices.iter().cycle().skip(place).take(choices.len());
            let cidr = free.find(|it| !taken.iter().any(|other| other.overlaps(**it)));
            let cause = format!(
                "{} has no room for the subnet {}",
                cloud.network.range, subnet.name
            );
            let remedy = "use a /22 or more for `network.nodes` and up to seven zones, or give each subnet a `cidr`";
            subnets[index].cidr = Some(*cidr.ok_or(refusal(&["cloud", "zones"], cause, remedy))?);
        }
        if cloud.network.ipv6 && subnets[index].ipv6.is_none() {
            let first = place * 2 + usize::from(is_utility);
            let numbers = (0..=u8::MAX).cycle().skip(first).take(256);
            let is_free = |it: &Ipv6Range| subnets.iter().all(|other| other.ipv6 != Some(*it));
            subnets[index].ipv6 = numbers.map(Ipv6Range::Nth).find(is_free);
        }
    }
    Ok(())
}
