//! The platforms' recipes, beside users' own.

use kbuild_images::install::Source;

use super::*;
use crate::recipe::{self, PLATFORMS, choice};

/// With `recipes/NAME.toml` as the only file.
fn read(spec: &str, name: &str, own: &str) -> Checked<Cluster> {
    let files = |path: &Path| match path == Path::new(&format!("recipes/{name}.toml")) {
        true => Ok(Arc::from(own.as_bytes())),
        false => Err(Invalid::new("no such file", "make it")),
    };
    let spec = format!("cluster.name = 'a'\n{spec}");
    parse("kbuild.toml", spec.as_bytes(), &files)
}

fn names_of(cluster: &Cluster) -> Vec<&str> {
    let named = recipe::named(&cluster.images["i"]).unwrap();
    named.into_iter().map(|(name, _)| name).collect()
}

#[test]
fn a_users_own_recipe_of_a_platforms_name_wins_wherever_it_is_named() {
    let own = "parameters.zone.type = 'string'\n\
        config.files.'/etc/zone' = { text = '{{ parameters.zone }}', template = true }";
    for name in PLATFORMS.into_iter().chain([recipe::KUBEADM]) {
        let spec = format!(
            "images.i.recipes = ['{name}']\ncluster.parameters.{name}.zone = 'b'\n\
             pools.p = {{ role = 'plain', image = 'i' }}\n\
             pools.q = {{ role = 'plain', recipes = ['{name}'] }}"
        );
        let Checked { value, diagnostics } = read(&spec, name, own);
        let cluster = value.unwrap_or_else(|| panic!("{diagnostics:?}"));
        assert_eq!(names_of(&cluster), ["debian-scripts", "base", name]);
        assert!(!cluster.images["i"].has_kubeadm());
        for pool in ["p", "q"] {
            assert_eq!(text(&cluster.pools[pool].config, "/etc/zone"), "b");
        }
    }
}

#[test]
fn a_recipe_builds_on_platforms_and_their_data_sources_add_up() {
    let own = "needs = ['openstack', 'nutanix']\nimage.data_sources = ['None', 'MAAS']";
    let cluster = read("images.i.recipes = ['site']", "site", own);
    let cluster = cluster.value.unwrap();
    let recipes = recipe::of(&cluster.images["i"]).unwrap();
    let (_, entry) = (choice::data_sources(&recipes).unwrap().entries.pop_first()).unwrap();
    let Source::Bytes(bytes) = entry.source else {
        panic!("{entry:?}");
    };
    assert_eq!(
        str::from_utf8(&bytes).unwrap(),
        "datasource_list: [\"NoCloud\", \"ConfigDrive\", \"OpenStack\", \"MAAS\", \"None\"]\n"
    );
    assert!(choice::data_sources(&recipes[..2]).is_none());
}

#[test]
fn mistakes_about_platforms_are_told_with_a_remedy() {
    let (image, pool) = (
        "images.i.recipes = ['aws']",
        "pools.p = { role = 'plain', recipes = ['gce'] }",
    );
    for (spec, own, words) in [
        (pool, "", "move it to an image's `recipes`"),
        ("images.i.recipes = ['vspere']", "", "mean \"vsphere\""),
        ("cluster.parameters.gce.a = 1", "", "has no parameters"),
        (image, "needs = ['aws']", "give yours another name"),
        (image, "image.components = ['nonfree']", "mean \"non-free\""),
        (image, "image.data_sources = ['ec2']", "as cloud-init does"),
        (image, "image.data_sources = ['A]']", "as cloud-init does"),
    ] {
        let Checked { value, diagnostics } = read(spec, "aws", own);
        let told = format!("{}; {}", diagnostics[0].cause, diagnostics[0].remedy);
        assert!(value.is_none() && told.contains(words), "{told}");
    }
}
