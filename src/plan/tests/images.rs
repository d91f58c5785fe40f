//! Plans that move hosts to other images, within the rules on skew.

use kbuild_agent::slots::{ImageId, Slots};

use super::*;

fn world() -> World {
    World::new(SPEC).edited(".10\" }", ".10\", cp-2 = \"192.0.2.11\" }")
}

fn image(version: &str) -> ImageId {
    ImageId {
        root_hash: version.into(),
        boot: None,
    }
}

/// The versions of cp-1, cp-2, w-1 and w-2. One with a `+` is on a host that is not set up.
fn running(world: &World, versions: &str) -> Survey {
    let mut survey = world.survey(Some(world));
    for (goal, given) in world.goals().iter().zip(versions.split(' ')) {
        let version = given.trim_start_matches('+');
        let slots = Slots {
            running: image(version),
            boot_id: String::new(),
            idle_size: 1,
            is_on_trial: false,
            previous: None,
            failure: None,
            kubernetes: Some(version.into()),
            origin: None,
        };
        survey.slots.insert(goal.name.clone(), Ok(slots));
        if version != given {
            reached(&mut survey, goal.name).0.current = None;
        }
    }
    survey
}

fn slots<'a>(survey: &'a mut Survey, host: &str) -> &'a mut Slots {
    survey.slots.get_mut(host).unwrap().as_mut().unwrap()
}

/// With no version, images are left out.
fn towards(world: &World, survey: &Survey, version: Option<&str>) -> Plan {
    let wanted = version.map(|version| WantedImage {
        id: image(version),
        root_size: 1,
        kubernetes: Some(version.into()),
    });
    let images = WantedImages::from_iter(wanted.map(|it| ("node".parse().unwrap(), Ok(it))));
    let mut plan = world.plan(survey);
    plan.add_images(&world.cluster, &world.goals(), survey, &images);
    plan
}

fn refusals(plan: &Plan) -> String {
    String::from_iter(plan.hosts.iter().filter_map(|host| host.refusal.clone()))
}

#[test]
fn an_upgrade_begins_once() {
    let world = world();
    for (versions, shift) in [
        ("1.33.1 1.33.1", Shift::UpgradeBegins),
        ("1.34.1 1.34.1", Shift::UpgradeBegins),
        ("1.34.2 1.33.1", Shift::UpgradeGoesOn),
        ("1.34.2 1.34.1", Shift::UpgradeGoesOn),
        ("1.34.2 1.34.2", Shift::None),
        ("1.34.2 +1.33.1", Shift::None),
        ("+1.33.1 +1.33.1", Shift::None),
    ] {
        let survey = running(&world, &format!("{versions} 1.33.1 1.33.1"));
        let plan = towards(&world, &survey, Some("1.34.2"));
        assert_eq!((plan.shift, &*refusals(&plan)), (shift, ""), "{versions}");
    }
    let refused = towards(&world, &running(&world, "1.32.1 1.32.1"), Some("1.34.2"));
    assert_eq!(refused.shift, Shift::None);
}

#[test]
fn a_new_host_keeps_to_the_skew_rules() {
    let world = world();
    let plan = |versions| towards(&world, &running(&world, versions), None);
    let said = refusals(&plan("1.33.1 +1.35.0 1.33.1 1.33.1"));
    assert_holds(&said, &["skip a minor"]);
    let said = refusals(&plan("1.33.1 1.33.1 1.33.1 +1.34.0"));
    assert_holds(&said, &["newer than the control plane"]);
    let shift = plan("1.33.1 +1.34.0 1.33.1 1.33.1").shift;
    assert_eq!(shift, Shift::UpgradeBegins);
}

#[test]
fn a_rollback_keeps_to_the_skew_rules() {
    let world = world();
    let mut survey = running(&world, "1.34.2 1.34.2 1.34.2 1.34.2");
    let back = |survey: &Survey, hosts: &str, version: &str, force| {
        let mut plan = world.plan(survey);
        let going = plan.hosts.iter_mut();
        for host in going.filter(|host| host.name.starts_with(hosts)) {
            host.switch = Some(Switch {
                to: image(version),
                generation: None,
                kubernetes: Some(version.into()),
            });
        }
        plan.check_way_back(&world.cluster, survey, force);
        (refusals(&plan), plan.takes_workers_first(survey))
    };
    assert_eq!(back(&survey, "", "1.34.1", false), (String::new(), false));
    assert_eq!(back(&survey, "w", "1.33.1", false), (String::new(), false));
    assert_holds(&back(&survey, "", "1.33.1", false).0, &["--force"]);
    assert_eq!(back(&survey, "", "1.33.1", true), (String::new(), true));
    assert_holds(&back(&survey, "cp", "1.33.1", true).0, &["kubelet of w-"]);
    survey.nodes = Nodes::Unknown("it is down".into());
    assert_eq!(back(&survey, "", "1.33.1", true), (String::new(), false));
}

#[test]
fn an_image_on_trial_is_seen_to_first_or_warned_of() {
    let world = world();
    let mut survey = running(&world, "1.34.1 1.34.2 1.34.1 1.34.1");
    slots(&mut survey, "cp-2").is_on_trial = true;
    let plan = towards(&world, &survey, Some("1.34.2"));
    let first = Vec::from_iter(plan.hosts.iter().map(|host| host.ends_trial(&survey)));
    assert_eq!(first, [false, true, false, false]);
    let warnings = towards(&world, &survey, None).warnings;
    assert_holds(&warnings.concat(), &["cp-2 is not confirmed"]);
}
