//! The nodes' name server. It knows the spec's names, and says at once that no other exists.

use std::collections::BTreeMap;
use std::net::{IpAddr, UdpSocket};

const HEADER: usize = 12;
const NO_SUCH_NAME: u8 = 3;

pub fn serve(socket: &UdpSocket, names: &BTreeMap<String, IpAddr>) {
    let mut query = [0; 1500];
    loop {
        if let Ok((size, client)) = socket.recv_from(&mut query)
            && let Some(reply) = answer(&query[..size], names)
        {
            // The client asks again if this is lost.
            let _ = socket.send_to(&reply, client);
        }
    }
}

pub fn answer(query: &[u8], names: &BTreeMap<String, IpAddr>) -> Option<Vec<u8>> {
    let (header, question) = query.split_first_chunk::<HEADER>()?;
    let (mut labels, mut rest) = (Vec::new(), question);
    while let (&length @ 1.., tail) = rest.split_first()? {
        let (label, tail) = tail.split_at_checked(length.into())?;
        labels.push(String::from_utf8_lossy(label).to_lowercase());
        rest = tail;
    }
    let (&[_, kind @ .., _, _], extra) = rest.split_first_chunk::<5>()?;
    let known = names.get(&labels.join("."));
    let address = match (known, u16::from_be_bytes(kind)) {
        (Some(IpAddr::V4(ip)), 1) => Some(ip.octets().to_vec()),
        (Some(IpAddr::V6(ip)), 28) => Some(ip.octets().to_vec()),
        _ => None,
    };

    let status = known.map_or(NO_SUCH_NAME, |_| 0);
    // An authoritative reply, with recursion as asked for and available.
    let mut reply = vec![header[0], header[1], 0x84 | header[2] & 1, 0x80 | status];
    reply.extend([0, 1, 0, address.is_some().into(), 0, 0, 0, 0]);
    reply.extend(question.strip_suffix(extra)?);
    if let Some(address) = address {
        // The question's name and type, class IN, and five seconds to live.
        reply.extend([0xc0, HEADER as u8, kind[0], kind[1], 0, 1, 0, 0, 0, 5]);
        reply.extend([0, address.len() as u8]);
        reply.extend(address);
    }
    Some(reply)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_questions_are_answered() {
        let query = b"ab\x01\0\0\x01\0\0\0\0\0\0\x03API\x01x\0\0\x01\0\x01";
        let names = [("api.x".to_owned(), IpAddr::from([192, 0, 2, 1]))].into();
        assert!(answer(query, &names).unwrap().ends_with(&[4, 192, 0, 2, 1]));
        let unknown = answer(query, &BTreeMap::new()).unwrap();
        assert_eq!(unknown[3] & 15, NO_SUCH_NAME);
        for end in 0..query.len() {
            assert_eq!(answer(&query[..end], &names), None);
        }
    }
}
