//! What firmware sends to `kbuild serve`, and DNS. No socket is opened.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Context, anyhow};
use kbuild::dns::Key;
use kbuild::dns::wire::{self, Reader, Record, Reply};
use kbuild::netboot::tftp::{Step, Transfer};
use kbuild::netboot::{dhcp, http, tftp};

use super::Target;

pub const DHCP: Target = Target {
    name: "dhcp",
    rounds: 3000,
    seeds: || {
        let head = [&[1, 1, 6, 0][..], &[0; 232], &[99, 130, 83, 99]].concat();
        let options: [&[u8]; 2] = [
            b"\x35\x01\x01\x3c\x14PXEClient:Arch:00007\x61\x110123456789abcdefg\xff",
            b"\x35\x01\x03\0\x3c\x04HTTP\x3c\x06Client\x5d\x02\0\x10\x32\x04\xc0\0\x02\x09",
        ];
        options.map(|it| [&head, it].concat()).into()
    },
    run: |input| {
        let request = dhcp::Request::parse(input).context("it is no request")?;
        let lease = dhcp::Lease {
            address: "192.0.2.9/24".parse()?,
            router: None,
        };
        for lease in [None, Some(lease)] {
            let offer = dhcp::Offer {
                server: Ipv4Addr::new(192, 0, 2, 1),
                http_port: 65535,
                lease,
            };
            let from = SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, dhcp::CLIENT_PORT);
            for port in [dhcp::SERVER_PORT, dhcp::PROXY_PORT] {
                if let Some((reply, _)) = request.answer(&offer, from, port) {
                    assert!((300..=548).contains(&reply.len()) && reply[4..8] == input[4..8]);
                    assert!(dhcp::Request::parse(&reply).is_none());
                }
            }
        }
        Ok(())
    },
};

/// A request, and after a byte of 255, packets of four bytes from the client.
pub const TFTP: Target = Target {
    name: "tftp",
    rounds: 1000,
    seeds: || {
        let options = ["", "blksize", "800", "windowsize", "2", "tsize", "0"].join("\0");
        let request = [b"\0\x01/kbuild.efi\0octet", options.as_bytes(), b"\0"].concat();
        vec![[&request[..], b"\xff\0\x04\0\0\0\x04\0\x01\0\x04\0\x01"].concat()]
    },
    run: |input| {
        const SIZE: u64 = 3000;
        let mut parts = input.splitn(2, |byte| *byte == 0xff);
        let request = parts.next().and_then(tftp::request).and_then(Result::ok);
        let mut transfer = Transfer::new(&request.context("it is refused")?, SIZE, 1468);
        let (mut packets, mut sent) = (parts.next().unwrap_or_default().chunks(4), BTreeMap::new());
        // Once the input is used up, the client acknowledges whatever comes.
        loop {
            for block in transfer.window() {
                let packet = transfer.packet(block, |at, bytes| {
                    assert!(at + bytes.len() as u64 <= SIZE);
                    sent.insert(at, bytes.len() as u64);
                });
                assert!(packet.len() <= 1472);
            }
            let all = [[0, 4], (*transfer.window().end() as u16).to_be_bytes()].concat();
            match transfer.on_packet(packets.next().unwrap_or(&all)) {
                Step::Done => break,
                Step::Declined => return Ok(()),
                _ => {}
            }
        }
        assert_eq!(sent.values().sum::<u64>(), SIZE);
        Ok(())
    },
};

pub const HTTP: Target = Target {
    name: "http",
    rounds: 3000,
    seeds: || {
        let get = "HEAD http://192.0.2.1:80/kbuild.efi HTTP/1.1\r\nConnection: close\r\n\r\n";
        let post = "POST /token/report HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}";
        vec![get.into(), post.into()]
    },
    run: |input| {
        let mut rest = input;
        let request = http::request(&mut rest).context("the client has gone")?;
        let request = request.map_err(|refusal| anyhow!("{refusal:?}"))?;
        let taken = &input[..input.len() - rest.len()];
        assert!(taken.ends_with(&request.body) && taken.len() <= (8 + 64) << 10);
        assert!(!request.path.contains([' ', '\n']));
        Ok(())
    },
};

/// As a name server's reply, and as a query to that of `kbuild try`.
pub const DNS: Target = Target {
    name: "dns",
    rounds: 3000,
    seeds: || {
        let record = |kind, data: &[u8]| Record {
            name: "a.example".into(),
            kind,
            class: wire::IN,
            ttl: 1,
            data: data.into(),
        };
        let texts = [record(16, b"\x01a\x02bc")];
        let mut reply = wire::message(1, 0, ("a.example", 1), [&texts, &[]]);
        (reply[2], reply[7], reply[11]) = (0x84, 2, 1);
        reply.extend(b"\x01b\xc0\x0c\0\x01\0\x01\0\0\0\x01\0\x04\xc0\0\x02\x01");
        let signature = [&wire::name("hmac-sha256")[..], &[0; 16]].concat();
        reply.extend(record(250, &signature).bytes());
        vec![reply]
    },
    run: |input| {
        let names = [("a.example".to_owned(), [192, 0, 2, 1].into())].into();
        if let Some(answer) = kbuild::trial::dns::answer(input, &names) {
            assert!(answer[..2] == input[..2] && answer.len() <= input.len() + 28);
        }
        let key = Key::parse(b"key a { algorithm hmac-sha256; secret \"YQ==\"; };")?;
        assert!(key.verify(input, b"").is_err());
        for record in Reply::parse(input)?.answers {
            assert!(record.name.chars().count() <= 255);
            let mut reader = Reader::new(&record.data);
            while !reader.is_done() && reader.string().is_ok() {}
        }
        Ok(())
    },
};
