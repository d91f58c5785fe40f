//! `certs rotate` where the nodes pull.

use serde_json::json;

use super::fixture::Pool;
use crate::servers::{Kind, Server};

#[test]
fn a_deploy_key_is_rotated_once_all_is_settled_and_stages_keep_their_order() {
    let store = Server::start(Kind::Folder);
    let pool = Pool::running(&store, &["a"]);
    let rotate = |more: &[&str]| pool.kbuild(&[&["certs", "rotate", "--json"], more].concat());
    let before = pool.pointer().voucher;

    (rotate(&["--stage", "promote"]).exits(1)).says(&["starts with trust"]);
    let first = rotate(&["--stage", "trust"]).ok();
    assert_eq!(
        first.says(&["even if this run stops"]).json()["next"],
        "promote"
    );
    (pool.kbuild(&["plan"]).ok()).says(&["a rotation is under way, at trust"]);
    (rotate(&["--stage", "distrust"]).exits(1)).says(&["is at trust"]);

    pool.project.edit("'one'", "'two'");
    (rotate(&["--stage", "promote"]).exits(1)).says(&["must wait", "a: it has changes to take"]);
    assert_eq!(pool.pointer().voucher, before);

    let rest = rotate(&[]).ok().json();
    assert_eq!(rest["stages"], json!(["trust", "promote", "distrust"]));
    assert_ne!(pool.pointer().voucher.deploy_key, before.deploy_key);
    pool.project.edit("'two'", "'three'");
    (rotate(&[]).exits(1)).says(&["nothing was rotated"]);
    pool.kbuild(&["reapply"]).ok();
    assert_eq!(pool.motds(), ["three"]);

    let other = age::x25519::Identity::generate().to_public();
    let spec = pool.project.read("kbuild.toml");
    let shared = format!("{spec}\n[secrets]\nrecipients = ['{other}']\n");
    pool.project.write("kbuild.toml", shared);
    (pool.kbuild(&["plan"]).ok()).says(&["kbuild secret reencrypt"]);
}
