//! What keeps a saved plan good, and what spoils it.

use super::*;

fn saved(world: &World, survey: &Survey) -> PlanFile {
    let (goals, plan) = (world.goals(), world.plan(survey));
    let file = PlanFile::new(&world.cluster, &Selection::default(), &goals, &plan);
    PlanFile::parse(&file.unwrap().to_bytes().unwrap()).unwrap()
}

fn refusal(file: &PlanFile, world: &World, survey: &Survey) -> String {
    let checked = file.check(&world.cluster, &world.goals(), &world.plan(survey));
    checked
        .err()
        .map(|error| error.to_string())
        .unwrap_or_default()
}

#[test]
fn a_saved_plan_holds_until_anything_behind_it_changes() {
    let old = World::new(PLAIN).with("files.\"/etc/db\" = { secret = \"db\" }");
    let old = old.with_secret("db", "hunter2");
    let new = old.edited("hello", "welcome");
    let file = saved(&new, &new.survey(Some(&old)));
    let bytes = String::from_utf8(file.to_bytes().unwrap()).unwrap();
    assert!(!bytes.contains("hunter2") && !bytes.contains("welcome"));

    let after = |world: World| refusal(&file, &world, &world.survey(Some(&old)));
    assert_eq!(after(new.with("# a comment")), "");
    for (world, said) in [
        (new.edited("welcome", "hi"), "a, b: its config has changed"),
        (
            new.with("files.\"/etc/x\" = { text = \"\" }"),
            "not reviewed: add /etc/x",
        ),
        (
            new.with("max_unavailable = 2"),
            "the spec has changed: [pools.web]",
        ),
        (
            new.edited("2.2\"", "2.9\""),
            "b: its pool or address has changed",
        ),
        (new.edited("b = ", "c = "), "b: has left the spec"),
        (new.edited("b = ", "c = "), "c: is new in the spec"),
        (new.with_secret("db", "hunter3"), "a secret has changed: db"),
    ] {
        assert_holds(&after(world), &[said]);
    }

    let mut survey = new.survey(Some(&old));
    reached(&mut survey, "b").1.fingerprint = Digest::of(b"edited by hand");
    assert_holds(&refusal(&file, &new, &survey), &["b: it has changed since"]);
    survey.hosts.pop_first();
    assert_holds(&refusal(&file, &new, &survey), &["there is no plan for a"]);
}

#[test]
fn a_node_that_changed_spoils_a_saved_plan() {
    let world = World::new(SPEC);
    let mut survey = world.survey(Some(&world));
    let file = saved(&world, &survey);
    node(&mut survey, "w-1").resource_version = "later".into();
    assert_eq!(refusal(&file, &world, &survey), "");
    node(&mut survey, "w-1").labels.clear();
    assert_holds(
        &refusal(&file, &world, &survey),
        &["w-1: not reviewed: label changes"],
    );
}

#[test]
fn only_a_plan_of_a_known_version_is_read() {
    let error = |bytes: &[u8]| PlanFile::parse(bytes).unwrap_err().to_string();
    assert_holds(&error(b""), &["not a saved plan"]);
    assert_holds(&error(b"{\"hosts\": []}"), &["not a saved plan"]);
    assert_holds(&error(b"{\"kbuild_plan\": 2}"), &["upgrade kbuild"]);
    assert_holds(&error(b"{\"kbuild_plan\": 1}"), &["damaged"]);

    let world = World::new(PLAIN);
    let file = saved(&world, &world.survey(None));
    let text = String::from_utf8(file.to_bytes().unwrap()).unwrap();
    let from_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(PlanFile::parse(from_windows.as_bytes()).unwrap(), file);
    let other = world.edited("demo", "prod");
    assert_holds(
        &refusal(&file, &other, &other.survey(None)),
        &["for cluster demo"],
    );
}
