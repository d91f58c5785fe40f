//! The keys of an image, a repository and a recipe.

use super::config::{self, PATH, SOURCE, TEXT, mode, owner};
use crate::cluster::{Arch, Base, Platform};
use crate::spec::schema::Shape::{Anything, Flag, Hinted, Text};
use crate::spec::schema::shape::{either, key, list, map, section, table, texts, word};
use crate::spec::schema::{Key, Shape};

pub fn arch() -> Shape {
    word(&Arch::ALL.map(Arch::name))
}

#[rustfmt::skip]
pub fn image() -> Shape {
    let file = table([content(), vec![mode().or("\"0644\""), owner().or("\"root:root\"")]].concat());
    let secure_boot = table([key("certificate", Text, "The file of the certificate that the image is signed for").required()]);
    let keepers = Vec::from_iter(Platform::ALL.into_iter().filter(|it| it.keeps_images()).map(Platform::name));
    let keys = vec![
        key("base", word(Base::NAMES), "The system that it is made of").or("\"debian:trixie\""),
        key("arch", arch(), "The machines' processor").or("\"amd64\""),
        key("recipes", list(Hinted(crate::recipe::names())),
            "Kubernetes roles need `\"kubernetes\"`, or under Cluster API [`\"kubeadm\"`](kubeadm.md). Also [a platform's](platforms.md), or [your own](recipes.md)")
            .usually("none: a bootable system with ssh and the agent"),
        packages(),
        key("repositories", texts(), "Which of the spec's repositories it draws on").usually("all"),
        key("files", map(PATH, file), "[Files](spec.md#files) built into the image"),
        kernel_args(),
        key("publish", list(word(&keepers)), "[Platforms](publish.md) that get the image though no pool is there"),
        key("kubernetes", Text, "An earlier version, for [workers that lag](updates.md#a-pool-that-lags)").usually("`cluster.kubernetes`"),
        key("slot_size", Text, "The size of each of the two root slots, in whole `MiB`, `GiB` or `TiB`").or("\"2GiB\""),
        key("disk_size", Text, "The size of the disk file, which holds the boot partition, two slots and `/var`").usually("what the layout needs"),
        key("secure_boot", secure_boot, "Has the image [signed](secure-boot.md)"),
    ];
    table(section("`[images.NAME]`", [keys, additions()].concat()))
}

#[rustfmt::skip]
pub fn repository() -> Shape {
    table(section("`[repositories.NAME]`", [
        key("url", Text, "An `http://`, `https://` or `file:///` URL").required(),
        key("suite", Text, "Such as `\"trixie\"`. For a flat repository, its folder with a final slash, such as `\"./\"`").required(),
        key("components", texts(), "The parts of it to use. A flat repository has none").or("[\"main\"]"),
        key("key", Text, "The file of its OpenPGP public key, under [the rules for a `source`](spec.md#files)").required(),
    ]))
}

#[rustfmt::skip]
pub fn recipe() -> Vec<Key> {
    let parameter = table([
        key("type", word(&["string", "integer", "boolean", "list"]), "What its values are").required(),
        key("default", Anything, "Its value unless the spec gives one. Without this, the spec has to"),
        key("choices", list(Anything), "The values allowed; for a list, the items allowed").usually("any"),
        key("description", Text, "For the reader"),
    ]);
    let scripts = table(section("A recipe's edits", edits()));
    section("Recipes", [
        key("description", Text, "For the reader"),
        key("needs", list(Hinted(crate::recipe::names())), "Recipes that come before this one"),
        key("config", table(config::config()), "Config for the pools that use [the recipe](recipes.md)"),
        key("parameters", map("NAME", parameter), "What a spec can set, and the templates in `[config]` read"),
        key("image", recipe_image(), "What goes into an image"),
        key("scripts", map("PACKAGE", scripts), "What to do in place of a package's maintainer scripts"),
    ])
}

#[rustfmt::skip]
fn recipe_image() -> Shape {
    let wants = vec![
        packages(),
        key("packages_unless", map("NAME", texts()), "Packages that each give way to any that matches one of its patterns"),
        kernel_args(),
    ];
    let by_arch = Arch::ALL.map(|arch| key(arch.name(), table(wants.clone()), "For this architecture only"));
    let initrd = table([
        key("paths", texts(), "Paths in the image that the initrd has too"),
        key("libraries", texts(), "Shared libraries to add, by their files' names"),
        key("modules", texts(), "Kernel modules to add"),
        recipe_files(),
    ]);
    let others = vec![
        key("components", list(word(&["contrib", "non-free", "non-free-firmware"])), "Parts of Debian beside `main` that the image may draw on"),
        key("data_sources", texts(), "Where cloud-init looks for user data, by its names").usually("with none in any recipe, everywhere"),
        key("drop", texts(), "Patterns of paths to leave out of packages"),
        key("inert_scripts", texts(), "Packages whose maintainer scripts are not needed"),
        key("initrd", initrd, "What goes into the initrd"),
    ];
    let own = section("A recipe's `[image]`", [wants, by_arch.into(), others, additions()].concat());
    table([own, section("A recipe's edits", edits())].concat())
}

fn edits() -> [Key; 6] {
    [
        recipe_files(),
        key("accounts", texts(), "Lines of sysusers.d"),
        key("remove", texts(), "Paths to delete from the image"),
        key("enable", texts(), "Units to enable"),
        key("disable", texts(), "Units to disable"),
        key("mask", texts(), "Units to mask"),
    ]
}

#[rustfmt::skip]
fn recipe_files() -> Key {
    let file = table(section("A recipe's files", [content(), vec![
        key("copy", Text, "The content is that of this path in the image"),
        key("link", Text, "It is a symbolic link to this target"),
        key("directory", Flag, "With `true`, it is a directory"),
        mode(),
        owner(),
    ]].concat()));
    key("files", map(PATH, file), "Files to add. With no content, an entry changes the mode or owner of a package's file")
}

fn packages() -> Key {
    let about = "Debian packages, each `\"NAME\"` or `\"NAME=VERSION\"`";
    key("packages", texts(), about)
}

fn kernel_args() -> Key {
    let about =
        "For the kernel's command line: one argument per item, and not `root=` or `roothash=`";
    key("kernel_args", texts(), about)
}

#[rustfmt::skip]
fn content() -> Vec<Key> {
    vec![
        key("text", Text, TEXT),
        key("source", Text, SOURCE),
        key("url", Text, "[A file to download](sandbox.md#files-by-url)"),
        sha256(),
    ]
}

fn sha256() -> Key {
    key("sha256", Text, "The hash of what `url` gives").usually("required with `url`")
}

#[rustfmt::skip]
fn additions() -> Vec<Key> {
    let container = table([
        key("name", Text, "The image's name and tag").required(),
        key("archive", Text, "A file that holds it, in place of its registry"),
        key("url", Text, "Where such a file is downloaded"),
        sha256(),
    ]);
    vec![
        key("run_scripts", texts(), "Packages whose own maintainer scripts run, [in a sandbox](sandbox.md)"),
        key("commands", texts(), "Shell commands that change the image, [in a sandbox](sandbox.md)"),
        key("containers", list(either([Text, container])), "[Container images](sandbox.md#container-images) that containerd has from the start"),
    ]
}
