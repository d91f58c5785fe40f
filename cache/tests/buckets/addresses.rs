//! Where the clouds' own tools would send a request. Nothing here sends one.

use kbuild_cache::bucket::aws::{Service, Signer, host};
use kbuild_cache::bucket::azure::authority;

use crate::user::User;

#[test]
fn aws_is_asked_at_its_fips_addresses_where_the_settings_say_so() {
    let endpoint = |user: &User, region: &str, service| {
        let mut options = user.options();
        options.region = Some(region.into());
        Signer::new(options).unwrap().endpoint(service).unwrap()
    };
    let mut user = User::new();
    user.write(".aws/config", "[default]\nuse_fips_endpoint = true\n");
    for (region, service, start) in [
        ("us-east-2", Service::Ec2, "ec2-fips.us-east-2"),
        ("us-east-1", Service::Route53, "route53-fips"),
        ("us-gov-east-1", Service::Ssm, "ssm.us-gov-east-1"),
        ("us-gov-east-1", Service::Ebs, "ebs-fips.us-gov-east-1"),
        ("us-gov-west-1", Service::Route53, "route53.us-gov"),
    ] {
        let expected = format!("https://{start}.amazonaws.com");
        assert_eq!(endpoint(&user, region, service), expected);
    }
    user.set("AWS_USE_FIPS_ENDPOINT", "false");
    let usual = endpoint(&user, "us-east-2", Service::Ec2);
    assert_eq!(usual, "https://ec2.us-east-2.amazonaws.com");
    let s3 = host("s3", "us-gov-west-1", true);
    assert_eq!(s3, "s3-fips.us-gov-west-1.amazonaws.com");
}

#[test]
fn each_of_azures_clouds_signs_in_at_its_own_service() {
    let mut user = User::new();
    for (endpoint, service) in [
        ("a.blob.core.windows.net", "microsoftonline.com"),
        ("a.blob.core.usgovcloudapi.net", "microsoftonline.us"),
        ("a.blob.core.chinacloudapi.cn", "chinacloudapi.cn"),
        ("management.usgovcloudapi.net", "microsoftonline.us"),
        ("example.org", "microsoftonline.com"),
    ] {
        let found = authority(&user.options(), &format!("https://{endpoint}"));
        assert_eq!(found, format!("https://login.{service}"));
    }
    // Azure's libraries name their authorities so.
    user.set("AZURE_AUTHORITY_HOST", "login.example.org/");
    let found = authority(&user.options(), "https://management.azure.com");
    assert_eq!(found, "https://login.example.org");
}
