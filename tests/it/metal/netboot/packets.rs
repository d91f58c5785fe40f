//! The protocols and the decisions, with no network.

use std::net::{Ipv4Addr, SocketAddrV4};

use kbuild::cluster::{Arch, Idle, Role};
use kbuild::metal::record::{Entry, Order, Stage};
use kbuild::netboot::dhcp::{self, Firmware, Lease, Offer};
use kbuild::netboot::http;
use kbuild::netboot::policy::{self, Found, Joiner, Unanswered};
use kbuild::netboot::tftp::{self, Step, Transfer};

pub const DISCOVER: u8 = 1;
pub const REQUEST: u8 = 3;
const OPTIONS: &[u8] = b"\0\x01kbuild.efi\0octet\0tsize\x000\0BLKSIZE\x008\0windowsize\x004\0";

/// From 52:54:00:00:00:`mac`, as firmware of the type `arch` sends it.
pub fn packet(kind: u8, mac: u8, class: &str, arch: u8, more: &[u8]) -> Vec<u8> {
    let mut packet = vec![0; 236];
    packet[..8].copy_from_slice(&[1, 1, 6, 0, 7, 7, kind, mac]);
    packet[28..34].copy_from_slice(&[0x52, 0x54, 0, 0, 0, mac]);
    packet.extend([
        99,
        130,
        83,
        99,
        53,
        1,
        kind,
        93,
        2,
        0,
        arch,
        60,
        class.len() as u8,
    ]);
    [&packet[..], class.as_bytes(), more, &[255]].concat()
}

pub fn option(reply: &[u8], wanted: u8) -> Option<&[u8]> {
    let mut rest = &reply[240..];
    while rest[0] != 255 {
        let (value, after) = rest[2..].split_at(rest[1].into());
        if rest[0] == wanted {
            return Some(value);
        }
        rest = after;
    }
    None
}

fn answer(packet: &[u8], leases: bool, port: u16) -> Option<Vec<u8>> {
    let lease = Lease {
        address: "192.0.2.21/24".parse().unwrap(),
        router: None,
    };
    let offer = Offer {
        server: [192, 0, 2, 1].into(),
        http_port: 65535,
        lease: leases.then_some(lease),
    };
    let from = SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 68);
    Some(dhcp::Request::parse(packet)?.answer(&offer, from, port)?.0)
}

#[test]
fn only_its_own_address_is_leased_and_another_servers_lease_is_left_alone() {
    let kind = |more: &[u8], leases| {
        let reply = answer(&packet(REQUEST, 1, "PXEClient", 7, more), leases, 67)?;
        Some(option(&reply, 53).unwrap()[0])
    };
    assert_eq!(
        kind(&[50, 4, 192, 0, 2, 21, 54, 4, 192, 0, 2, 1], true),
        Some(5)
    );
    assert_eq!(
        kind(&[50, 4, 192, 0, 2, 22, 54, 4, 192, 0, 2, 1], true),
        Some(6)
    );
    assert_eq!(
        kind(&[50, 4, 192, 0, 2, 22, 54, 4, 192, 0, 2, 2], true),
        None
    );
    assert_eq!(kind(&[50, 4, 192, 0, 2, 21], false), None);

    let mut discovery = packet(DISCOVER, 1, "PXEClient", 7, &[]);
    assert!(answer(&discovery, true, 67).is_some());
    discovery[24] = 10;
    assert!(answer(&discovery, true, 67).is_none(), "it was relayed");
    assert!(answer(&packet(DISCOVER, 1, "MSFT 5.0", 7, &[]), true, 67).is_none());
}

#[test]
fn firmware_is_known_by_its_number() {
    let (amd64, arm64) = (Firmware::Uefi(Arch::Amd64), Firmware::Uefi(Arch::Arm64));
    let (bios, ia32) = (Firmware::Bios, Firmware::Other(6));
    for (number, firmware) in [
        (0, bios),
        (6, ia32),
        (7, amd64),
        (9, amd64),
        (11, arm64),
        (16, amd64),
        (19, arm64),
    ] {
        let request = dhcp::Request::parse(&packet(DISCOVER, 1, "PXEClient", number, &[]));
        assert_eq!(request.unwrap().firmware, firmware);
        assert_eq!(
            policy::misfit(firmware, Arch::Arm64).is_none(),
            firmware == arm64
        );
    }
}

#[test]
fn a_file_arrives_whole_past_the_last_block_number_while_packets_are_lost() {
    let mut random = fastrand::Rng::with_seed(1);
    for size in [0, 7, 8, 8 * 65535, 8 * 65536 + 100] {
        let file = Vec::from_iter((0..size).map(|_| random.u8(..)));
        let request = tftp::request(OPTIONS).unwrap().unwrap();
        let mut transfer = Transfer::new(&request, size, 1468);
        let agreed = format!("\0\x06tsize\0{size}\0blksize\x008\0windowsize\x004\0");
        assert_eq!(transfer.packet(0, |_, _| ()), agreed.as_bytes());
        let (mut got, mut last, mut step) = (Vec::new(), 0u16, transfer.on_packet(&[0, 4, 0, 0]));
        while step == Step::Send {
            for block in transfer.window().filter(|_| random.u8(..) > 8) {
                let read =
                    |at, part: &mut [u8]| part.copy_from_slice(&file[at as usize..][..part.len()]);
                let packet = transfer.packet(block, read);
                if packet[2..4] == last.wrapping_add(1).to_be_bytes() {
                    last = last.wrapping_add(1);
                    got.extend_from_slice(&packet[4..]);
                }
            }
            let ack = [[0, 4], last.to_be_bytes()].concat();
            step = match (random.u8(..) > 8).then(|| transfer.on_packet(&ack)) {
                None | Some(Step::Wait) => transfer.on_silence(),
                Some(step) => step,
            };
        }
        assert!(step == Step::Done && got == file, "{size}: {step:?}");
    }
}

#[test]
fn a_repeated_acknowledgement_sends_nothing_and_silence_ends_a_transfer() {
    let request = tftp::request(b"\0\x01x\0octet\0").unwrap().unwrap();
    let mut transfer = Transfer::new(&request, 5000, 1468);
    assert_eq!(transfer.packet(1, |_, _| ()).len(), 516);
    assert_eq!(
        [(); 2].map(|()| transfer.on_packet(&[0, 4, 0, 1])),
        [Step::Send, Step::Wait]
    );
    assert_eq!(
        (0..99).position(|_| transfer.on_silence() == Step::TimedOut),
        Some(10)
    );
}

#[test]
fn a_request_past_a_limit_is_refused() {
    let long = format!("GET /{} HTTP/1.1\r\n\r\n", "x".repeat(9000));
    for text in [
        &long,
        "POST / HTTP/1.1\r\nContent-Length: 65537\r\n\r\n",
        "hello\r\n\r\n",
    ] {
        assert!(http::request(&mut text.as_bytes()).unwrap().is_err());
    }
}

#[test]
fn no_bytes_cause_a_panic() {
    let mut random = fastrand::Rng::with_seed(10);
    let uuid = [[97, 17].as_slice(), &[0; 17]].concat();
    let samples = [
        packet(DISCOVER, 1, "HTTPClient:Arch:00016", 16, &uuid),
        packet(
            REQUEST,
            1,
            "PXEClient:Arch:00007",
            7,
            &[50, 4, 192, 0, 2, 21],
        ),
        OPTIONS.to_vec(),
        b"\0\x01/x\0octet\0blksize\x0018446744073709551615\0timeout\x000\0windowsize\x0065535\0"
            .to_vec(),
        b"POST http://a/b HTTP/1.1\r\nContent-Length: 2\r\n\r\nab".to_vec(),
    ];
    let mut understood = [0; 3];
    for round in 0..20_000 {
        let mut bytes = samples[round % samples.len()].clone();
        for _ in 0..random.usize(..4) {
            // The options, at the end, are what is parsed.
            let at = random.usize(bytes.len().saturating_sub(70)..=bytes.len());
            match random.u8(..8) {
                0 => bytes.truncate(at),
                1 => bytes.insert(at, random.u8(..)),
                _ => bytes
                    .get_mut(at)
                    .into_iter()
                    .for_each(|it| *it = random.u8(..)),
            }
        }
        let port = [67, 4011][random.usize(..2)];
        understood[0] += answer(&bytes, random.bool(), port).iter().count();
        if let Some(Ok(request)) = tftp::request(&bytes) {
            let mut transfer = Transfer::new(&request, random.u64(..9999), 1468);
            for number in 0..3 {
                assert!(
                    transfer
                        .window()
                        .all(|it| transfer.packet(it, |_, _| ()).len() <= 1472)
                );
                transfer.on_packet(&[0, random.u8(3..6), 0, number][..random.usize(2..5)]);
            }
            understood[1] += 1;
        }
        understood[2] += http::request(&mut &bytes[..]).iter().flatten().count();
    }
    assert!(understood.iter().all(|it| *it > 1000), "{understood:?}");
}

#[test]
fn a_machine_is_due_only_if_it_is_new_or_has_an_order_that_is_not_used_up() {
    let due = |order, stage, idle, is_pinned| {
        policy::due(
            &Entry {
                order,
                stage,
                ..Entry::default()
            },
            idle,
            is_pinned,
        )
    };
    let (install, wipe, spare) = (Some(Order::Install), Some(Order::Wipe), Some(Idle::Spare));
    assert_eq!(due(None, None, None, false), Ok(None));
    assert_eq!(due(None, None, None, true), Err(Unanswered::Pinned));
    assert_eq!(
        due(None, None, spare, false),
        Err(Unanswered::Idle(Idle::Spare))
    );
    for stage in [Stage::Entrusted, Stage::Installed, Stage::Wiped] {
        assert!(due(None, Some(stage), None, false).is_err());
        assert_eq!(due(wipe, Some(stage), spare, true), Ok(wipe));
        assert_eq!(
            due(install, Some(stage), spare, true).is_ok(),
            stage != Stage::Entrusted
        );
    }
}

#[test]
fn a_new_control_plane_begins_together_and_the_rest_join_one_by_one() {
    // Each host's name begins with its role, and ends in `-` if absent, `+` if new, `=` if set up.
    let next = |hosts: &str| {
        let all = Vec::from_iter(hosts.split(' ').map(|word| Joiner {
            name: word[..2].parse().unwrap(),
            role: match &word[..1] {
                "e" => Role::Etcd,
                "c" => Role::ControlPlane,
                "w" => Role::Worker,
                _ => Role::Plain,
            },
            found: match &word[2..] {
                "-" => Found::Absent,
                "=" => Found::SetUp,
                _ => Found::New,
            },
            is_awaited: word.ends_with('+'),
        }));
        Vec::from_iter(policy::next_to_join(&all).iter().map(|it| it.as_str())).join(" ")
    };
    for (hosts, expected) in [
        ("w1+ c1+ c2+ c3-", ""),
        ("w1+ c1+ c2+ e1+", "c1 c2 e1"),
        ("w1+ c1= c2+ c3+", "c2"),
        ("w2+ w1+ c1= c2-", "w1"),
        ("w1+ c1+ e1= e2+", "e2"),
        ("w1+ c1- e1=", ""),
        ("w1+ p1+ c1-", "p1"),
        // It is new, and none of serve's.
        ("w1+ c1?", ""),
    ] {
        assert_eq!(next(hosts), expected, "{hosts}");
    }
}
