//! Plans that compare two versions of a project.

use super::*;

#[test]
fn added_and_removed_hosts_and_pools_are_named() {
    let old = World::new(SPEC);
    let new = old.edited("w-2 = \"192.0.2.22\"", "w-3 = \"192.0.2.23\"");
    let new =
        new.with("max_unavailable = 2\n[pools.jump]\nrole = \"plain\"\nhosts.j = \"192.0.2.5\"");
    let plan = new.against(&old);
    let said = [
        "j (pool jump): write\n  new in pools.jump",
        "new in pools.workers",
        "w-1 (pool workers): none",
        "pool/jump:\n  pools.jump is new",
        "pools.workers.max_unavailable 1 → 2",
        "Host w-2 has left the spec. To remove it:\n  kubectl drain w-2",
    ];
    assert_holds(&text(&plan), &said);
    assert_holds(&text(&old.against(&new)), &["pools.jump has left the spec"]);
    assert!(
        old.edited(", w-2 = \"192.0.2.22\"", "")
            .against(&old)
            .has_changes()
    );
    assert!(!old.against(&old).has_changes());
}

#[test]
fn an_images_changed_inputs_are_named() {
    let old = World::new(SPEC);
    let new = old.edited(
        "[\"nfs-common\"]",
        "[\"htop\"]\nfiles.\"/etc/issue\" = { text = \"hi\" }",
    );
    let plan = new.against(&old);
    assert!(plan.has_changes());
    assert_eq!(actions(&plan), ["none"; 3]);
    let said = "image/node:\n  images.node.packages htop added, nfs-common removed\n  \
                add images.node.files.\"/etc/issue\"";
    assert_holds(&text(&plan), &[said]);
}

#[test]
fn units_start_restart_and_stop() {
    let none = World::new(PLAIN);
    let unit = r#"units."app.service" = { text = "[Service]\nExecStart=/bin/a\n[Install]\nWantedBy=multi-user.target\n" }"#;
    let one = none.with(unit);
    let two = one.edited("/bin/a", "/bin/b");
    for (plan, said) in [
        (one.against(&none), "app starts"),
        (
            two.against(&one),
            "app restarts: pools.web.units.\"app.service\"",
        ),
        (
            none.against(&two),
            "app stops: pools.web.units.\"app.service\" has left the spec",
        ),
    ] {
        assert_eq!(actions(&plan), ["restart"; 2]);
        assert_holds(&text(&plan), &[said]);
    }
}

#[test]
fn a_hosts_override_changes_that_host_alone() {
    let old = World::new(PLAIN);
    let own = r#"b = { address = "192.0.2.2", files."/etc/motd" = { text = "mine\n" } }"#;
    let plan = old.edited("b = \"192.0.2.2\"", own).against(&old);
    assert_eq!(actions(&plan), ["none", "write"]);
    assert_holds(
        &text(&plan),
        &["pools.web.hosts.b.files.\"/etc/motd\"", "+mine"],
    );
}

#[test]
fn a_table_that_leaves_a_pool_is_a_change() {
    let without = World::new(PLAIN);
    let plan = without.against(&without.with("hetzner.image = \"debian-13\""));
    assert!(plan.has_changes());
    assert_holds(&text(&plan), &["debian-13", "→ (unset)"]);
}
