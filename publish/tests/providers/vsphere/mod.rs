//! Publishing to vSphere, against a mock.

mod mock;

use std::io::Read;

use anyhow::Result;
use kbuild_formats::Format;
use kbuild_publish::Provider;
use kbuild_publish::vsphere::{Settings, open};

use crate::fixture::{Sample, session};
use crate::servers::api::StandIn;
use crate::servers::http::{Listener, reply};
use crate::suite::Platform;
use crate::troubles::{self, Cloud, assert_publishes, assert_says};
use mock::{Vcenter, Vm};

const LOGIN: [(&str, &str); 2] = [("GOVC_USERNAME", "ci@lab"), ("GOVC_PASSWORD", "hush")];

fn settings(url: &str) -> Settings {
    Settings {
        endpoint: Some(url.into()),
        folder: Some("templates".into()),
        datastore: Some("fast".into()),
        ..Settings::default()
    }
}

fn template<'a>(vcenter: &'a Vcenter, id: &str) -> &'a Vm {
    let name = id.strip_prefix("/Paris/vm/templates/").unwrap();
    vcenter.vms.values().find(|it| it.name == name).unwrap()
}

/// A full clone, which inherits the notes.
fn clone_of<'a>(vcenter: &'a mut Vcenter, id: &str, name: &str) -> &'a mut Vm {
    let vm = Vm {
        name: name.into(),
        folder: "Folder-vm".into(),
        is_template: false,
        files: vec![format!("[fast] {name}/disk.vmdk")],
        ..template(vcenter, id).clone()
    };
    vcenter
        .vms
        .entry(format!("VirtualMachine-{name}"))
        .or_insert(vm)
}

impl Cloud for Vcenter {
    const MORE_ROOM: &str = "choose another `datastore`";

    fn open(url: &str, owner: &str, variables: &[(&str, &str)]) -> Result<Box<dyn Provider>> {
        open(&settings(url), session(owner, variables))
    }

    fn sign_in(url: &str, owner: &str, secret: &str) -> Box<dyn Provider> {
        Self::open(url, owner, &[LOGIN[0], (LOGIN[1].0, secret)]).unwrap()
    }

    fn assert_holds(&self, id: &str, sample: &Sample) {
        let vm = template(self, id);
        assert!(vm.is_template && vm.has_snapshot);
        assert_eq!(vm.firmware, "efi");
        let (ova, mut disk) = (sample.bytes_as(Format::Ova), Vec::new());
        let mut archive = tar::Archive::new(&ova[..]);
        archive
            .entries()
            .unwrap()
            .nth(2)
            .unwrap()
            .unwrap()
            .read_to_end(&mut disk)
            .unwrap();
        assert!(vm.bytes == disk);
    }

    fn start_machine(&mut self, id: &str) {
        clone_of(self, id, "w-1");
    }
}

troubles::common_tests!(Vcenter, without tokens);

#[test]
fn names_bad_credentials() {
    troubles::names_bad_credentials::<Vcenter>(
        &["no credentials", "GOVC_USERNAME"],
        &["InvalidLogin", "GOVC_PASSWORD"],
    );
}

#[test]
fn a_failed_task_is_named_and_its_draft_removed() {
    troubles::fails_and_recovers::<Vcenter>(
        |it| &mut it.fails_tasks,
        &["snapshot", "SnapshotFault"],
    );
}

fn lives_through_ended_sessions(step: usize) {
    let sample = Sample::new(1);
    for number in (3..).step_by(step) {
        let vcenter = StandIn::<Vcenter>::start();
        vcenter.state().api.ends_session_at = Some(number);
        assert_publishes(&vcenter, &*vcenter.client("demo"), &sample);
        let state = vcenter.state();
        assert!(state.api.sessions.is_empty(), "it did not log out");
        if state.api.calls < number {
            return;
        }
        // The last two calls only tidy up.
        assert!(
            state.front.sign_ins == 2 || number + 2 > state.api.calls,
            "call {number}"
        );
    }
}

#[test]
fn logs_in_again_when_the_session_ends() {
    lives_through_ended_sessions(13);
}

mod full {
    #[test]
    fn the_session_may_end_at_any_call() {
        super::lives_through_ended_sessions(1);
    }
}

#[test]
fn a_damaged_upload_leaves_nothing() {
    let vcenter = StandIn::<Vcenter>::start();
    vcenter.state().api.corrupts = true;
    let client = vcenter.client("demo");
    assert_says(
        client.publish(&Sample::new(1).upload("demo")),
        &["checksum"],
    );
    assert!(vcenter.state().api.vms.is_empty());
}

#[test]
fn names_a_missing_privilege_and_prunes_the_draft() {
    let vcenter = StandIn::<Vcenter>::start();
    let client = vcenter.client("demo");
    vcenter.refuse_writes_from(Some(3));
    assert_says(
        client.publish(&Sample::new(1).upload("demo")),
        &["needs VApp.Import"],
    );
    vcenter.refuse_writes_from(None);
    let left = client.list().unwrap();
    assert!(left.len() == 1 && !left[0].is_ready);
    client.delete(&left[0]).unwrap();
    assert!(vcenter.state().api.vms.is_empty());
}

#[test]
fn clones_are_users_and_never_images() {
    let vcenter = StandIn::<Vcenter>::start();
    let client = vcenter.client("demo");
    let id = assert_publishes(&vcenter, &*client, &Sample::new(1));
    {
        let api = &mut vcenter.state().api;
        let base = template(api, &id).files.clone();
        let linked = clone_of(api, &id, "linked");
        linked.notes.clear();
        linked.files.extend(base);
        let copy = clone_of(api, &id, "copy");
        (copy.is_template, copy.folder) = (true, "Folder-templates".into());
        clone_of(api, &id, "stranger").notes.clear();
    }
    let listed = client.list().unwrap();
    assert_eq!(listed.len(), 1);
    let mut users = client.users(&listed).unwrap().remove(&id).unwrap();
    users.sort();
    assert_eq!(users, ["VM linked", "template copy"]);

    clone_of(&mut vcenter.state().api, &id, "unreadable").is_hidden = true;
    assert_says(client.users(&listed), &["NoPermission"]);
}

#[test]
fn leaves_alone_what_has_the_name_without_the_marks() {
    let (vcenter, sample) = (StandIn::<Vcenter>::start(), Sample::new(1));
    let client = vcenter.client("demo");
    assert_publishes(&vcenter, &*client, &sample);
    vcenter
        .state()
        .api
        .vms
        .values_mut()
        .for_each(|it| it.notes.clear());
    let writes = vcenter.writes();
    assert_says(client.publish(&sample.upload("demo")), &["rename it"]);
    assert_eq!(vcenter.writes(), writes);
}

#[test]
fn settings_take_names_or_paths_and_errors_list_the_choices() {
    let (vcenter, sample) = (StandIn::<Vcenter>::start(), Sample::new(1));
    let client = |change: fn(&mut Settings)| {
        let mut settings = settings(&vcenter.url());
        change(&mut settings);
        open(&settings, session("demo", &LOGIN)).unwrap()
    };
    let publish = |change: fn(&mut Settings)| client(change).publish(&sample.upload("demo"));
    assert_says(
        publish(|it| it.datastore = None),
        &["set `datastore`", "/Paris/datastore/slow"],
    );
    assert_says(
        publish(|it| it.folder = Some("nope".into())),
        &["`folder`", "/Paris/vm/templates"],
    );
    assert_says(
        publish(|it| it.resource_pool = Some("esx-1".into())),
        &["no working host"],
    );
    let id = publish(|it| {
        it.resource_pool = Some("Resources/builds".into());
        it.datastore = Some("/Paris/datastore/slow".into());
    });
    let vm = template(&vcenter.state().api, &id.unwrap()).clone();
    assert_eq!(vm.pool, "ResourcePool-2");
    assert!(vm.files[0].starts_with("[Datastore-2]"));
}

#[test]
fn a_login_in_govc_s_url_is_for_that_server_only() {
    let [vcenter, other] = [(); 2].map(|()| StandIn::<Vcenter>::start());
    let url = vcenter.url().replace("://", "://ci%40lab:hush@") + "/sdk";
    let list = |endpoint| {
        open(
            &Settings {
                endpoint,
                ..settings("")
            },
            session("demo", &[("GOVC_URL", &url)]),
        )?
        .list()
    };
    assert_eq!(list(None).unwrap(), []);
    assert_says(list(Some(other.url())), &["no credentials"]);
}

#[test]
fn an_answer_that_nests_without_end_is_refused() {
    let deep = ["<a>", "</a>"].map(|tag| tag.repeat(50_000)).concat();
    let server = Listener::answering(move |_| reply(200, &[], &deep));
    let listed = Vcenter::sign_in(&server.url(), "demo", "hush").list();
    assert_says(listed, &["check that `endpoint` is vCenter"]);
}
