//! One hosted zone of Route 53: its record sets, and changing several at once.

use anyhow::{Context, Result, bail, ensure};
use kbuild_cache::bucket::aws::{Partition, Service, usual_region};
use reqwest::Method;
use roxmltree::{Document, Node};

use super::api::Api;
use crate::Session;

const VERSION: &str = "2013-04-01";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecordSet {
    /// In lower case, with no final dot.
    pub name: String,
    pub kind: String,
    pub ttl: u32,
    /// As a zone file has them.
    pub values: Vec<String>,
    /// An alias, or one of several sets that a routing policy chooses from.
    pub is_routed: bool,
}

pub struct HostedZone {
    api: Api,
    id: String,
}

impl HostedZone {
    /// The zone with this `id`, or else the only public or private one of that name.
    pub fn find(name: &str, id: Option<&str>, is_private: bool, session: Session) -> Result<Self> {
        // Each partition has one Route 53, whose requests are signed for one region.
        let region = usual_region(&session.options)?.unwrap_or_default();
        let region = Partition::of(&region).home_region;
        let mut api = Api::new(region, None, session)?;
        api.rights = "docs/dns.md";
        let path = format!("hostedzonesbyname?dnsname={name}.");
        let listed = ask(&api, "ListHostedZonesByName", &path, None)?;
        let listed = Document::parse(&listed)?;
        let named = all(listed.root(), "HostedZone").filter(|it| name_of(*it) == name);
        let ids = Vec::from_iter(named.filter_map(|zone| {
            let own = last_part(text(zone, "Id"));
            let is_meant = match id {
                Some(id) => last_part(id) == own,
                None => text(zone, "PrivateZone").eq_ignore_ascii_case("true") == is_private,
            };
            is_meant.then(|| own.to_owned())
        }));
        let id = match &ids[..] {
            [id] => id.clone(),
            [] => bail!(
                "this account has no such hosted zone; check `zone`, `zone_id` and `private` under `[dns]`"
            ),
            _ => bail!(
                "several hosted zones have that name: {}; choose one with `dns.zone_id`",
                ids.join(", ")
            ),
        };
        Ok(Self { api, id })
    }

    pub fn record_sets(&self) -> Result<Vec<RecordSet>> {
        let (mut sets, mut from) = (Vec::new(), String::new());
        loop {
            let path = format!("hostedzone/{}/rrset{from}", self.id);
            let page = ask(&self.api, "ListResourceRecordSets", &path, None)?;
            let page = Document::parse(&page)?;
            let page = page.root();
            sets.extend(all(page, "ResourceRecordSet").map(record_set));
            if !text(page, "IsTruncated").eq_ignore_ascii_case("true") {
                return Ok(sets);
            }
            let next = [
                ("name", text(page, "NextRecordName")),
                ("type", text(page, "NextRecordType")),
                ("identifier", text(page, "NextRecordIdentifier")),
            ];
            let next = url::form_urlencoded::Serializer::new(String::new())
                .extend_pairs(next.iter().filter(|(_, value)| !value.is_empty()))
                .finish();
            let next = format!("?{next}");
            ensure!(next != from, "Route 53 gives one page forever");
            from = next;
        }
    }

    /// All or nothing: each of `deleted` must be exactly so, and each of `created` absent after
    /// that. Gives the change's ID.
    pub fn change(&self, deleted: &[RecordSet], created: &[RecordSet]) -> Result<String> {
        let deleted = deleted.iter().map(|set| change("DELETE", set));
        let created = created.iter().map(|set| change("CREATE", set));
        let body = format!(
            "<ChangeResourceRecordSetsRequest xmlns=\"https://route53.amazonaws.com/doc/{VERSION}/\">\
             <ChangeBatch><Changes>{}</Changes></ChangeBatch></ChangeResourceRecordSetsRequest>",
            String::from_iter(deleted.chain(created))
        );
        let path = format!("hostedzone/{}/rrset/", self.id);
        let reply = ask(&self.api, "ChangeResourceRecordSets", &path, Some(&body))?;
        Ok(last_part(text(Document::parse(&reply)?.root(), "Id")).to_owned())
    }

    /// Returns when all of Route 53's servers have that change.
    pub fn await_change(&self, id: &str) -> Result<()> {
        self.api.session.wait("Route 53's servers", || {
            let reply = ask(&self.api, "GetChange", &format!("change/{id}"), None)?;
            let is_done = text(Document::parse(&reply)?.root(), "Status") == "INSYNC";
            Ok(is_done.then_some(()))
        })
    }
}

fn ask(api: &Api, action: &str, path: &str, body: Option<&str>) -> Result<String> {
    let method = body.map_or(Method::GET, |_| Method::POST);
    let path = format!("/{VERSION}/{path}");
    let reply = api.call(Service::Route53, action, method, &path, |it| match body {
        Some(body) => it.header("content-type", "text/xml").body(body.to_owned()),
        None => it,
    })?;
    // Some other server's page must not pass for an empty zone.
    let root = format!("{action}Response");
    (Document::parse(&reply.text).ok())
        .filter(|it| it.root_element().tag_name().name() == root)
        .with_context(|| format!("the reply to {action} is not AWS's; check the endpoint"))?;
    Ok(reply.text)
}

fn all<'a, 'x>(node: Node<'a, 'x>, tag: &'static str) -> impl Iterator<Item = Node<'a, 'x>> {
    (node.descendants()).filter(move |it| it.tag_name().name() == tag)
}

fn text<'a>(node: Node<'a, '_>, tag: &'static str) -> &'a str {
    let found = all(node, tag).next().and_then(|it| it.text());
    found.unwrap_or("").trim()
}

fn name_of(node: Node) -> String {
    (text(node, "Name").trim_end_matches('.')).to_ascii_lowercase()
}

fn last_part(id: &str) -> &str {
    id.rsplit('/').next().unwrap_or(id)
}

fn record_set(node: Node) -> RecordSet {
    let values = all(node, "ResourceRecord").map(|it| text(it, "Value").to_owned());
    let marks = ["AliasTarget", "SetIdentifier", "TrafficPolicyInstanceId"];
    RecordSet {
        name: name_of(node),
        kind: text(node, "Type").to_owned(),
        ttl: text(node, "TTL").parse().unwrap_or(0),
        values: values.collect(),
        is_routed: marks.into_iter().any(|it| all(node, it).next().is_some()),
    }
}

fn change(action: &str, set: &RecordSet) -> String {
    let escape = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;");
    let values = (set.values.iter().map(|it| escape(it)))
        .map(|it| format!("<ResourceRecord><Value>{it}</Value></ResourceRecord>"));
    format!(
        "<Change><Action>{action}</Action><ResourceRecordSet><Name>{}.</Name><Type>{}</Type>\
         <TTL>{}</TTL><ResourceRecords>{}</ResourceRecords></ResourceRecordSet></Change>",
        escape(&set.name),
        set.kind,
        set.ttl,
        String::from_iter(values)
    )
}
