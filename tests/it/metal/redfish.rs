//! Power and boot devices, against OpenStack's emulator and a strict mock.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::background::Background;
use crate::support::{Project, Ran, run};
use crate::trial::eventually;

const LOGIN: &str = "admin:hunter2:x";
const SYSTEM: &str = "/redfish/v1/Systems/Self";
const SETTINGS: &str = "/redfish/v1/Systems/Self/SD";
const RESET: &str = "/redfish/v1/Oem/reset";

/// Nothing listens at the hosts' own addresses.
fn project(bmc: &str) -> Project {
    let project = Project::new(&format!(
        "cluster.name = 'demo'\n\
         metal = {{ bmc_credentials = 'bmc', bmc_certificates = 'bmc.pem' }}\n\
         [images.node]\n\
         [pools.rack]\nrole = 'plain'\nimage = 'node'\n\
         hosts.one = {{ address = '127.0.0.1', port = 1, mac = '52:54:00:00:00:01', bmc = '{bmc}' }}\n"
    ));
    project.write("bmc.pem", other_certificate());
    set_login(&project, LOGIN);
    project
}

fn other_certificate() -> String {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]);
    made.unwrap().cert.pem()
}

fn set_login(project: &Project, login: &str) {
    project.write("login", format!("{login}\r\n"));
    (project.kbuild(&["secret", "set", "bmc", "--from-file", "login"])).ok();
}

fn machines(project: &Project, line: &str) -> Ran {
    let words = ["machines", "--yes", "-vv"].into_iter();
    let ran = project.kbuild(&Vec::from_iter(words.chain(line.split(' '))));
    assert!(!(ran.text() + &ran.stderr).contains("hunter2"));
    ran
}

#[test]
#[ignore = "needs tests/run"]
fn the_emulator_is_turned_on_and_told_what_to_boot_from() {
    let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
    let address = free.unwrap();
    let project = project(&address.to_string());
    // As a BMC comes: for a name that is not its address, and with no extensions.
    let make = "req -x509 -config /dev/null -newkey rsa:2048 -nodes -subj /CN=idrac -keyout key.pem -out own.pem";
    run(project.command("openssl").args(make.split(' '))).ok();
    let hash = "$2b$04$5L3iaBn9FafU2Wjf5PeYR.hLpYn/fEeA88/OBvaO7O6u5kKyTWxG2";
    project.write("users", format!("admin:{hash}\n"));
    let config = "SUSHY_EMULATOR_AUTH_FILE = 'users'\nSUSHY_EMULATOR_STATE_DIR = 'state'\n";
    project.write("emulator.conf", config);
    let options = format!(
        "--fake --config emulator.conf -i 127.0.0.1 -p {} --ssl-certificate own.pem --ssl-key key.pem",
        address.port()
    );
    let mut emulator = project.command("sushy-emulator");
    let emulator = Background::start(emulator.args(options.split(' ')));
    eventually("the emulator listens", || {
        assert!(
            !emulator.said().contains("Traceback"),
            "{}",
            emulator.said()
        );
        emulator.said().contains("Running on")
    });

    (machines(&project, "power one").exits(1)).says(&["certificate", "bmc_certificates"]);
    project.write("bmc.pem", other_certificate() + &project.read("own.pem"));
    assert_eq!(machines(&project, "power one").ok().text(), "one is off.\n");
    let on = machines(&project, "power one on --json").ok().json();
    assert_eq!(
        (&on["power"], &on["changed"]),
        (&json!("off"), &json!(true))
    );

    let system =
        format!("https://{address}/redfish/v1/Systems/27946b59-9e44-4fa7-8e91-f3527a1ef094");
    let client = reqwest::blocking::Client::builder().no_proxy();
    let client = client
        .tls_danger_accept_invalid_certs(true)
        .build()
        .unwrap();
    for (device, target) in [("network", "Pxe"), ("cd", "Cd"), ("disk", "Hdd")] {
        machines(&project, &format!("boot one {device}")).ok();
        let found = client.get(&system).basic_auth("admin", Some("hunter2:x"));
        let found: Value = serde_json::from_reader(found.send().unwrap()).unwrap();
        assert_eq!(found["Boot"]["BootSourceOverrideTarget"], target);
    }
    (machines(&project, "boot one usb").exits(1)).says(&["no Usb", "Pxe, Cd, Hdd"]);
    eventually("it is on", || {
        machines(&project, "power one status").ok().text() == "one is on.\n"
    });
    let again = machines(&project, "power one on --json").ok().json();
    assert_eq!(again["changed"], false);
    for line in [
        "power one off",
        "power one off --hard",
        "power one restart --hard",
    ] {
        machines(&project, line).ok();
    }
    set_login(&project, "admin:wrong");
    (machines(&project, "power one").exits(1)).says(&["refuses the login"]);
}

/// A service that refuses whatever DSP0266 lets it refuse.
struct Bmc {
    /// By path.
    resources: Value,
    /// Given in turn, in place of the usual answers to changes and for the task's monitor.
    answers: Vec<Answer>,
    /// Each change that was asked for.
    asked: Vec<(String, Value)>,
    /// What `If-Match` must be.
    etag: &'static str,
}

/// Status, more headers, and body.
type Answer = (u16, String, Value);

impl Bmc {
    fn answer(&mut self, head: &[String], body: Value) -> Answer {
        let plain = |status| (status, String::new(), Value::Null);
        let has = |line: &str| head.iter().any(|it| it == line);
        let words = Vec::from_iter(head[0].split(' '));
        let (method, path) = (words[0], words[1]);
        let login = format!("Authorization: Basic {}", BASE64_STANDARD.encode(LOGIN));
        match method {
            _ if !has(&login) => return plain(401),
            _ if !has("Odata-Version: 4.0") => return plain(412),
            "GET" if path == "/monitor" => return self.answers.remove(0),
            "GET" => {
                let found = self.resources.get(path).cloned();
                return found.map_or(plain(404), |it| (200, "ETag: W/\"7\"\r\n".into(), it));
            }
            _ if !has("Content-Type: application/json") => return plain(415),
            "PATCH" if !head.iter().any(|it| it.starts_with("If-Match")) => return plain(428),
            "PATCH" if !has(&format!("If-Match: {}", self.etag)) => return plain(412),
            "PATCH" => {}
            "POST" if path == RESET => {}
            _ => return plain(405),
        }
        if body["ResetType"] == "ForceOff" {
            self.resources[SYSTEM]["PowerState"] = json!("Off");
        }
        self.asked.push((path.into(), body));
        match self.answers.is_empty() {
            true => plain(204),
            false => self.answers.remove(0),
        }
    }
}

fn serve(bmc: &Mutex<Bmc>, tls: Arc<ServerConfig>, socket: TcpStream) -> std::io::Result<()> {
    let connection = ServerConnection::new(tls).unwrap();
    let mut stream = BufReader::new(StreamOwned::new(connection, socket));
    let lines = stream.by_ref().lines();
    let lines = lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let head = lines.collect::<Result<Vec<_>, _>>()?;
    let size = (head.iter()).find_map(|it| it.strip_prefix("Content-Length: "));
    let mut body = vec![0; size.map_or(0, |it| it.parse().unwrap())];
    stream.read_exact(&mut body)?;
    let body = serde_json::from_slice(&body).unwrap_or_default();
    let (status, headers, body) = bmc.lock().unwrap().answer(&head, body);
    let body = Some(body).filter(|it| !it.is_null());
    let body = body.map(|it| it.to_string()).unwrap_or_default();
    let (stream, size) = (stream.get_mut(), body.len());
    let head = format!("HTTP/1.1 {status} -\r\n{headers}Content-Length: {size}\r\n");
    stream.write_all(format!("{head}Connection: close\r\n\r\n{body}").as_bytes())?;
    stream.flush()
}

struct Mock {
    project: Project,
    bmc: Arc<Mutex<Bmc>>,
}

impl Mock {
    /// Its certificate is from an authority, which the spec has.
    fn start() -> Self {
        Self::vouched_for_by(IsCa::Ca(BasicConstraints::Unconstrained))
    }

    fn vouched_for_by(issuer: IsCa) -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = issuer;
        (authority.distinguished_name).push(rcgen::DnType::CommonName, "authority");
        let (authority_key, key) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
        let pem = authority.self_signed(&authority_key).unwrap().pem();
        let own = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        let own = own.signed_by(&key, &Issuer::new(authority, authority_key));
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls = ServerConfig::builder_with_provider(provider);
        let tls = tls.with_safe_default_protocol_versions().unwrap();
        let tls = (tls.with_no_client_auth()).with_single_cert(vec![own.unwrap().into()], key);
        let tls = Arc::new(tls.unwrap());

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let project = project(&listener.local_addr().unwrap().to_string());
        project.write("bmc.pem", format!("\u{feff}{}", pem.replace('\n', "\r\n")));
        let types = ["On", "ForceOff", "GracefulShutdown", "GracefulRestart"];
        let bmc = Arc::new(Mutex::new(Bmc {
            resources: json!({
                "/redfish/v1/": { "Systems": { "@odata.id": "/redfish/v1/Computers" } },
                "/redfish/v1/Computers": { "Members": [{ "@odata.id": SYSTEM }] },
                "/info": { "Parameters": [{ "Name": "ResetType", "AllowableValues": types }] },
                SYSTEM: {
                    "PowerState": "On",
                    "Boot": { "BootSourceOverrideMode": "UEFI" },
                    "Actions": {
                        "#ComputerSystem.Reset": { "target": RESET, "@Redfish.ActionInfo": "/info" },
                    },
                },
            }),
            answers: Vec::new(),
            asked: Vec::new(),
            etag: "W/\"7\"",
        }));
        let shared = bmc.clone();
        std::thread::spawn(move || {
            (listener.incoming()).for_each(|it| _ = serve(&shared, tls.clone(), it.unwrap()));
        });
        Self { project, bmc }
    }

    fn bmc(&self) -> std::sync::MutexGuard<'_, Bmc> {
        self.bmc.lock().unwrap()
    }

    /// What a command that succeeds asks for.
    fn asks(&self, line: &str) -> Vec<(String, Value)> {
        self.bmc().asked.clear();
        machines(&self.project, line).ok();
        self.bmc().asked.clone()
    }

    fn fails(&self, line: &str, answers: &[Answer], words: &[&str]) {
        self.bmc().answers = answers.to_vec();
        machines(&self.project, line).exits(1).says(words);
    }
}

#[test]
fn one_bmcs_certificate_vouches_for_no_other() {
    let mock = Mock::vouched_for_by(IsCa::ExplicitNoCa);
    mock.fails("power one", &[], &["bmc_certificates"]);
}

fn reset(kind: &str) -> (String, Value) {
    (RESET.into(), json!({ "ResetType": kind }))
}

fn boot(path: &str, target: &str) -> (String, Value) {
    let boot = json!({ "BootSourceOverrideTarget": target, "BootSourceOverrideEnabled": "Once" });
    (path.into(), json!({ "Boot": boot }))
}

#[test]
fn a_strict_bmc_is_asked_in_its_own_terms() {
    let mock = Mock::start();
    assert_eq!(mock.asks("power one on"), []);
    assert_eq!(mock.asks("power one off"), [reset("GracefulShutdown")]);
    assert_eq!(mock.asks("power one restart"), [reset("GracefulRestart")]);
    let cycle = [reset("ForceOff"), reset("On")];
    assert_eq!(mock.asks("power one restart --hard"), cycle);
    assert_eq!(mock.asks("power one restart"), [reset("On")]);
    assert_eq!(mock.asks("power one off --hard"), []);
    assert_eq!(mock.asks("boot one usb"), [boot(SYSTEM, "Usb")]);

    // It takes only the strong form of its weak ETag, and some settings only in a resource apart.
    mock.bmc().etag = "\"7\"";
    mock.bmc().resources[SETTINGS] = boot("", "None").1;
    let settings = json!({ "SettingsObject": { "@odata.id": SETTINGS } });
    mock.bmc().resources[SYSTEM]["@Redfish.Settings"] = settings;
    let old = json!({ "BootSourceOverrideMode": "Legacy", "HttpBootUri": "http://old.test/" });
    mock.bmc().resources[SYSTEM]["Boot"] = old;
    let rest = json!({ "Boot": { "BootSourceOverrideMode": "UEFI", "HttpBootUri": null } });
    let both = [boot(SETTINGS, "UefiHttp"), (SYSTEM.into(), rest)];
    assert_eq!(mock.asks("boot one http"), both);
}

#[test]
fn tasks_are_awaited_and_a_bmcs_reasons_are_told() {
    let mock = Mock::start();
    let answer = |status, body| {
        (
            status,
            "Location: /monitor\r\nRetry-After: 0\r\n".into(),
            body,
        )
    };
    let (accepted, done) = (answer(202, Value::Null), answer(204, Value::Null));
    let running = answer(200, json!({ "TaskState": "Running" }));
    mock.bmc().answers = vec![answer(503, Value::Null), accepted.clone(), running, done];
    assert_eq!(mock.asks("power one off").len(), 2);
    assert!(mock.bmc().answers.is_empty());

    let messages = json!([{ "Message": "In POST, hunter2:x.", "Resolution": "Wait." }]);
    let failed = json!({ "TaskState": "Exception", "Messages": messages });
    let words = ["the BMC of one", "In POST", "Wait."];
    mock.fails("power one off", &[accepted, answer(200, failed)], &words);
    let error = json!({ "error": { "message": "See below.", "@Message.ExtendedInfo": messages } });
    mock.fails("power one off", &[answer(409, error)], &words);
    let partly = json!({ "Boot": { "BootSourceOverrideEnabled@Message.ExtendedInfo": messages } });
    mock.fails("boot one cd", &[answer(200, partly)], &words);

    let members = json!([{ "@odata.id": SYSTEM }, { "@odata.id": "/redfish/v1/Systems/2" }]);
    mock.bmc().resources["/redfish/v1/Computers"]["Members"] = members;
    mock.fails("power one", &[], &["several systems", SYSTEM, "Systems/2"]);
    let spec = mock.project.read("kbuild.toml");
    let (front, _) = spec.rsplit_once('\'').unwrap();
    (mock.project).write("kbuild.toml", format!("{front}{SYSTEM}' }}\n"));
    machines(&mock.project, "power one").ok();
}

#[test]
fn the_login_goes_to_no_other_server() {
    let (mock, other) = (Mock::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let elsewhere = format!("https://{}/x", other.local_addr().unwrap());
    for status in [202, 307] {
        let answer = (status, format!("Location: {elsewhere}\r\n"), Value::Null);
        mock.fails("power one off", &[answer], &["no other address"]);
    }
    mock.bmc().resources["/redfish/v1/"]["Systems"]["@odata.id"] = json!(elsewhere);
    mock.fails("power one", &[], &["no other address"]);
    other.set_nonblocking(true).unwrap();
    assert!(other.accept().is_err());

    // An authority vouches only for the names that it has signed.
    mock.project.edit("bmc = '127.0.0.1", "bmc = 'localhost");
    mock.fails("power one", &[], &["not valid for name"]);
    mock.project.edit(", bmc_certificates = 'bmc.pem'", "");
    mock.project.edit("bmc = 'localhost", "bmc = '127.0.0.1");
    mock.fails("power one", &[], &["bmc_certificates"]);
}

#[test]
#[ignore = "needs tests/run"]
fn an_order_restarts_the_machine_from_the_network() {
    let mock = Mock::start();
    let all = [boot(SYSTEM, "Pxe"), reset("ForceOff"), reset("On")];
    assert_eq!(mock.asks("delete one --wipe"), all);
    assert!(mock.project.read("kbuild.machines").contains("wipe"));
    let refusal = [(500, String::new(), Value::Null)];
    mock.fails("install one", &refusal, &["status 500", "network yourself"]);
    assert!(mock.project.read("kbuild.machines").contains("install"));
}

#[test]
fn the_bmc_of_another_listed_machine_is_left_alone() {
    let mock = Mock::start();
    let two = "hosts.two = { address = '127.0.0.2', mac = '52:54:00:00:00:0b' }\nhosts.one";
    mock.project.edit("hosts.one", two);
    let list = |mac: &str| {
        let resources = &mut mock.bmc().resources;
        resources[SYSTEM]["EthernetInterfaces"] = json!({ "@odata.id": "/ports" });
        resources["/ports"] = json!({ "Members": [{ "@odata.id": "/ports/1" }] });
        resources["/ports/1"] = json!({ "MACAddress": mac });
    };
    list("52-54-00-00-00-0B");
    mock.fails("power one off --hard", &[], &["a MAC of two"]);
    machines(&mock.project, "power one off --offline").exits(2);
    assert!(mock.bmc().asked.is_empty());
    list("52:54:00:00:00:99");
    assert_eq!(mock.asks("power one off --hard"), [reset("ForceOff")]);
}
