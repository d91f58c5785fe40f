//! Machines listed in the spec, or in a CSV file.

use serde_json::json;

use crate::support::Project;

const SPEC: &str = r#"
cluster.name = "demo"
network.nodes = "192.0.2.0/24"
metal.gateway = "192.0.2.1"

[pools.rack]
role = "plain"
inventory = "hosts.csv"
hosts.one = { address = "192.0.2.10", mac = "52:54:00:00:00:10", bmc = "198.51.100.10" }
"#;

const HEADER: &str = "name,mac,address,disk,bmc,spare\n";

fn with_rows(rows: &str) -> Project {
    let project = Project::new(SPEC);
    project.write("hosts.csv", format!("{HEADER}{rows}"));
    project
}

/// The hosts that count.
fn configs(project: &Project) -> Vec<String> {
    let built = project.kbuild(&["build", "config/rack/", "--json"]);
    let built = built.ok().json();
    let names = built["artifacts"].as_array().unwrap().iter();
    let name = |it: &serde_json::Value| it["name"].as_str().unwrap().replace("config/rack/", "");
    names.map(name).collect()
}

#[test]
fn an_export_reads_like_a_clean_file() {
    let project =
        with_rows("two,52:54:00:00:00:2a,192.0.2.20,,,\nold,52:54:00:00:00:30,192.0.2.30,,,yes\n");
    let hosts = || project.kbuild(&["hosts", "--json"]).ok().json();
    let clean = hosts();
    assert_eq!(clean["hosts"][1]["mac"], json!(["52:54:00:00:00:2a"]));
    assert_eq!(configs(&project), ["one", "two"]);
    for export in [
        "\u{feff}Rack 4, row B;;\r\n;;\r\nSPARE;Host Name;IP Address;Notes;MAC\r\nNo; TWO ;192.0.2.20;\"a;\r\nb\";52-54-00-00-00-2A\r\n;;;\r\nTRUE;old;192.0.2.30;;525400000030\r\n",
        "```\rname,mac,address,spare\rtwo,52540000002a,192.0.2.20\rold,525400000030,192.0.2.30,1\r```\r",
        "No,name,mac,address,spare,bmc\n#1,two,52540000002a,192.0.2.20,-,n/a\n#2,old,525400000030,192.0.2.30,1,N/A\n",
        "sep=\t\nname\tmac\taddress\tspare\n# gone\n\ntwo\t5254.0000.002a\t192.0.2.20\nname\tmac\taddress\tspare\nold\t52:54:0:0:0:30\t192.0.2.30\tx",
    ] {
        project.write("hosts.csv", export);
        assert_eq!(hosts(), clean, "{export}");
    }
}

#[test]
fn a_bad_row_is_refused_at_its_line() {
    let good = "two,52:54:00:00:00:20,192.0.2.20\n\n";
    for (row, cause) in [
        (
            "x,52-54-00-00-00-20,192.0.2.30",
            "also for line 2 of hosts.csv",
        ),
        (
            "x,52:54:00:00:00:10,192.0.2.30",
            "the MAC 52:54:00:00:00:10 is listed twice",
        ),
        (
            "x,52:54:00:00:00:30,192.0.2.20",
            "192.0.2.20 is listed twice",
        ),
        (
            "TWO,52:54:00:00:00:30,192.0.2.30",
            "the host two is listed twice",
        ),
        (
            "x,52:54:00:00:00:30,192.0.2.30,,https://198.51.100.10/",
            "the BMC",
        ),
        (
            "x,52:54:00:00:00:30,192.0.2.30,,root:hunter2@198.51.100.3",
            "no login",
        ),
        ("name,mac,address,spare", "differs from the first"),
        (
            "x,525400000030,192.0.2.30,\"sda\ny,525400000040,192.0.2.40",
            "a quote that opens here",
        ),
        ("x,5.254E+11,192.0.2.30", "not a MAC address"),
        ("x,,192.0.2.30", "has no `mac`"),
        ("x,52:54:00:00:00:30,192.0.3.30", "outside the node range"),
        ("x,52:54:00:00:00:30,192.0.2.1", "the gateway's address"),
        ("x,52:54:00:00:00:30,192.0.2.255", "first or last address"),
        ("x,52:54:00:00:00:30,192.0.2.30,,,maybe", "not yes or no"),
        ("x,52:54:00:00:00:30,192.0.2.30,,,,hunter2", "more cells"),
    ] {
        let project = with_rows(&format!("{good}{row}\n"));
        let ran = project.kbuild(&["validate", "--json"]).exits(2);
        let ran = ran.says(&[cause]);
        let found = &ran.json()["diagnostics"][0];
        assert_eq!(
            (&found["file"], &found["line"]),
            (&json!("hosts.csv"), &json!(4)),
            "{row}"
        );
        assert!(!(ran.text() + &ran.stderr).contains("hunter2"));
    }
}

#[test]
fn a_file_with_no_usable_header_says_why() {
    let project = Project::new(SPEC);
    for (bytes, cause) in [
        (&b""[..], "is empty"),
        (b"name;mac;adress\n", "no column `address`"),
        (b"name,mac,address,IP\n", "two columns are `address`"),
        (b"\xff\xfen\0a\0", "UTF-16"),
    ] {
        project.write("hosts.csv", bytes);
        (project.kbuild(&["validate"]).exits(2)).says(&["hosts.csv", cause]);
    }
    for (title, meant) in [
        ("spares", "spare"),
        ("Spare (y/n)", "spare"),
        ("MAC 2", "mac"),
    ] {
        project.write("hosts.csv", format!("name,mac,address,{title}\n"));
        (project.kbuild(&["validate"]).ok()).says(&[&format!("did you mean `{meant}`")]);
    }
}

#[test]
fn the_record_says_which_machines_count() {
    let project = with_rows("two,52:54:00:00:00:20,192.0.2.20,,,yes\n");
    assert_eq!(configs(&project), ["one"]);
    let record =
        "version = 1\n[machines.one]\nduty = 'detached'\n[machines.two]\nduty = 'serving'\n";
    project.write("kbuild.machines", record);
    assert_eq!(configs(&project), ["two"]);
    project.write("kbuild.machines", "version = 2");
    (project.kbuild(&["validate"]).exits(2)).says(&["kbuild.machines has version 2", "upgrade"]);
}
