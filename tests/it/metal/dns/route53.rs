//! Updates in Route 53, against moto.

use kbuild_cache::bucket::credentials::element;

use super::{NO_CHANGE, SPEC};
use crate::publish::moto;
use crate::servers::http::{Listener, reply};
use crate::support::{KBUILD, Project, run};

#[test]
fn requests_are_signed_for_the_partition_of_the_profiles_region() {
    let echo = Listener::answering(|request| {
        let scope = request.header("authorization").unwrap().split('/').nth(2);
        reply(
            400,
            &[],
            format!("<Message>for {}</Message>", scope.unwrap()),
        )
    });
    let project = Project::new(&format!("{SPEC}updates = 'route53'"));
    for (region, signed) in [
        ("eu-west-1", "for us-east-1"),
        ("cn-north-1", "for cn-northwest-1"),
        ("eusc-de-east-1", "for eusc-de-east-1"),
    ] {
        project.write("config", format!("[default]\nregion = {region}\n"));
        let mut kbuild = project.command(KBUILD);
        (kbuild.args(["dns", "apply", "--yes"]))
            .env_remove("AWS_REGION")
            .env_remove("AWS_DEFAULT_REGION")
            .env("AWS_CONFIG_FILE", project.path("config"))
            .env("AWS_ENDPOINT_URL", echo.url())
            .envs([("AWS_ACCESS_KEY_ID", "a"), ("AWS_SECRET_ACCESS_KEY", "b")]);
        run(&mut kbuild).exits(1).says(&[signed]);
    }
}

mod full {
    use super::*;

    #[test]
    #[ignore = "needs tests/run"]
    fn records_follow_the_spec_and_foreign_ones_stay() {
        let moto = moto::start();
        let call = |path: &str, body: &str| {
            let client = reqwest::blocking::Client::builder()
                .no_proxy()
                .build()
                .unwrap();
            let url = format!("{}/2013-04-01/{path}", moto.url());
            let request = match body {
                "" => client.get(url),
                _ => client
                    .post(url)
                    .header("content-type", "text/xml")
                    .body(body.to_owned()),
            };
            let scope = "AWS4-HMAC-SHA256 Credential=a/20250101/us-east-1/route53/aws4_request, \
                         SignedHeaders=host, Signature=0";
            let reply = request.header("authorization", scope).send().unwrap();
            reply.error_for_status().unwrap().text().unwrap()
        };
        let project = Project::new(&format!("{SPEC}updates = 'route53'"));
        let dns = |action| {
            run(project
                .command(KBUILD)
                .args(["dns", action, "--yes"])
                .env("AWS_ENDPOINT_URL", moto.url())
                .envs([("AWS_ACCESS_KEY_ID", "a"), ("AWS_SECRET_ACCESS_KEY", "b")]))
        };
        dns("apply").exits(1).says(&["no such hosted zone"]);

        let space = "xmlns=\"https://route53.amazonaws.com/doc/2013-04-01/\"";
        let zone = format!(
            "<CreateHostedZoneRequest {space}><Name>example.com.</Name>\
             <CallerReference>1</CallerReference></CreateHostedZoneRequest>"
        );
        let zone = call("hostedzone", &zone);
        let sets = format!("{}/rrset", &element(&zone, "Id").unwrap()[1..]);
        // More than one page of them, before kbuild's own.
        let foreign = (0..310).map(|n| {
            format!(
                "<Change><Action>CREATE</Action><ResourceRecordSet><Name>a{n}.demo.example.com.</Name>\
                 <Type>A</Type><TTL>60</TTL><ResourceRecords><ResourceRecord><Value>192.0.2.80</Value>\
                 </ResourceRecord></ResourceRecords></ResourceRecordSet></Change>"
            )
        });
        let foreign = format!(
            "<ChangeResourceRecordSetsRequest {space}><ChangeBatch><Changes>{}</Changes>\
             </ChangeBatch></ChangeResourceRecordSetsRequest>",
            String::from_iter(foreign)
        );
        call(&format!("{sets}/"), &foreign);
        let listed = || call(&format!("{sets}?maxitems=1000"), "");
        let before = listed();

        dns("apply").ok();
        let has = |value: &str| listed().contains(&format!("[CDATA[{value}]]"));
        assert!(has("192.0.2.9") && has("192.0.2.21") && has("2001:db8::6"));
        assert_eq!(dns("apply").ok().text(), NO_CHANGE);
        project.edit("w-1 = \"192.0.2.21", "a7 = \"192.0.2.22");
        dns("apply").exits(1).says(&["a7.demo.example.com"]);
        project.edit("a7 = ", "w-2 = ");
        dns("apply").ok();
        assert!(has("192.0.2.22") && !has("192.0.2.21"));
        dns("destroy").ok();
        assert_eq!(listed(), before);

        let delegation = format!(
            "<ChangeResourceRecordSetsRequest {space}><ChangeBatch><Changes><Change>\
             <Action>CREATE</Action><ResourceRecordSet><Name>demo.example.com.</Name><Type>NS</Type>\
             <TTL>60</TTL><ResourceRecords><ResourceRecord><Value>ns.example.net.</Value>\
             </ResourceRecord></ResourceRecords></ResourceRecordSet></Change></Changes>\
             </ChangeBatch></ChangeResourceRecordSetsRequest>"
        );
        call(&format!("{sets}/"), &delegation);
        dns("apply").exits(1).says(&["is delegated"]);
    }
}
