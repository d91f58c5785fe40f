//! The separate parts of AWS, and where a service is in each.

pub struct Partition {
    /// As ARNs have it.
    pub name: &'static str,
    /// How its regions' names start.
    start: &'static str,
    pub(super) domain: &'static str,
    /// What requests to a service with no region, such as Route 53, are signed for.
    pub home_region: &'static str,
}

#[rustfmt::skip]
pub(super) static ALL: [Partition; 8] = [
    Partition { name: "aws", start: "", domain: "amazonaws.com", home_region: "us-east-1" },
    Partition { name: "aws-cn", start: "cn-", domain: "amazonaws.com.cn", home_region: "cn-northwest-1" },
    Partition { name: "aws-eusc", start: "eusc-", domain: "amazonaws.eu", home_region: "eusc-de-east-1" },
    Partition { name: "aws-iso", start: "us-iso-", domain: "c2s.ic.gov", home_region: "us-iso-east-1" },
    Partition { name: "aws-iso-b", start: "us-isob-", domain: "sc2s.sgov.gov", home_region: "us-isob-east-1" },
    Partition { name: "aws-iso-e", start: "eu-isoe-", domain: "cloud.adc-e.uk", home_region: "eu-isoe-west-1" },
    Partition { name: "aws-iso-f", start: "us-isof-", domain: "csp.hci.ic.gov", home_region: "us-isof-south-1" },
    Partition { name: "aws-us-gov", start: "us-gov-", domain: "amazonaws.com", home_region: "us-gov-west-1" },
];

impl Partition {
    pub fn of(region: &str) -> &'static Self {
        let found = ALL.iter().rfind(|it| region.starts_with(it.start));
        found.unwrap_or(&ALL[0])
    }

    pub fn is_usual(&self) -> bool {
        self.start.is_empty()
    }
}

/// `service` is its name in signatures.
pub fn host(service: &str, region: &str, wants_fips: bool) -> String {
    let Partition { name, domain, .. } = Partition::of(region);
    let is_gov = *name == "aws-us-gov";
    // GovCloud's usual addresses are its FIPS ones, but for these two.
    let has_other = wants_fips && (!is_gov || matches!(service, "ebs" | "s3"));
    let fips = if has_other { "-fips" } else { "" };
    match service {
        "route53" if is_gov => format!("{service}.us-gov.{domain}"),
        "route53" => format!("{service}{fips}.{domain}"),
        _ => format!("{service}{fips}.{region}.{domain}"),
    }
}
