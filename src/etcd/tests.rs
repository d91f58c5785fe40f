use std::collections::BTreeSet;
use std::io::Write;

use aws_lc_rs::digest::{SHA256, digest};
use salsa20::XSalsa20;
use salsa20::cipher::{KeyIvInit, StreamCipher};

use super::membership::{Change, Listed, Member, changes, refusal, strands};
use super::snapshot::{self, CHUNK_BYTES, Sealed};

fn url(name: char) -> String {
    format!("https://{name}:2380")
}

fn member(name: char) -> Member {
    Member {
        id: name.into(),
        name: name.into(),
        peer_urls: vec![url(name)],
        client_urls: vec![format!("https://{name}:2379")],
        is_learner: false,
        is_healthy: true,
    }
}

/// One for each letter. A capital is down.
fn members(letters: &str) -> Vec<Member> {
    let one = |letter: char| Member {
        is_healthy: letter.is_lowercase(),
        ..member(letter.to_ascii_lowercase())
    };
    letters.chars().map(one).collect()
}

/// One for each letter. A capital has no data.
fn hosts(letters: &str) -> Vec<Listed> {
    let one = |letter: char| Listed {
        name: letter.to_lowercase().to_string().parse().unwrap(),
        peer_url: url(letter.to_ascii_lowercase()),
        has_data: Some(letter.is_lowercase()),
    };
    letters.chars().map(one).collect()
}

fn urls(letters: &str) -> BTreeSet<String> {
    letters.chars().map(url).collect()
}

/// The changes in short, or why they are refused.
fn plan(hosts: &[Listed], members: &[Member], former: &str) -> String {
    let changes = changes(hosts, members, &urls(former));
    let short = changes.iter().map(|change| match change {
        Change::Remove { name, .. } => format!("-{name}"),
        Change::Join { host, .. } => format!("+{host}"),
    });
    refusal(hosts, members, &changes).unwrap_or(short.collect())
}

#[test]
fn the_dead_go_first_and_the_living_last() {
    for (listed, running, former, expected) in [
        ("abc", "abc", "abc", ""),
        ("abc", "abC", "abc", ""),
        ("aBC", "a", "a", "+b+c"),
        ("abD", "abc", "abc", "+d-c"),
        ("abD", "abC", "abc", "-c+d"),
        ("abC", "abC", "abc", "-c+c"),
        ("a", "abc", "abc", "-b-c"),
        ("ab", "abc", "ab", ""),
    ] {
        assert_eq!(plan(&hosts(listed), &members(running), former), expected);
    }
    assert!(plan(&hosts("ab"), &members("aBc"), "abc").contains("lose its quorum"));
    assert!(plan(&hosts("abcD"), &members("aBc"), "abc").contains("bring back b"));
}

#[test]
fn what_an_interrupted_run_left_is_taken_up() {
    let with = |name: &str, is_learner| {
        let mut all = members("abC");
        (all[2].name, all[2].is_learner) = (name.into(), is_learner);
        all[2].client_urls.clear();
        all
    };
    assert_eq!(plan(&hosts("abc"), &with("c", true), "ab"), "+c");
    assert_eq!(plan(&hosts("abC"), &with("", true), "ab"), "-63+c");
    assert_eq!(plan(&hosts("abD"), &with("", true), "ab"), "-63+d");
    assert!(plan(&hosts("abD"), &with("c", true), "ab").contains("c is a learner"));
    // A founder that has yet to start needs no change.
    assert_eq!(plan(&hosts("abC"), &with("c", false), "abc"), "");
}

#[test]
fn an_api_server_keeps_a_member_that_it_knows() {
    for (known, running, is_stranded) in [
        ("a", "abc", true),
        ("ab", "abc", false),
        ("ab", "aBcd", true),
        ("a", "Abc", false),
        ("", "abc", false),
    ] {
        let members = members(running);
        let changes = changes(&hosts("bcd"), &members, &urls("a"));
        let known = Vec::from_iter(known.chars().flat_map(|it| member(it).client_urls));
        assert_eq!(strands(&known.join(","), &members, &changes), is_stranded);
    }
}

#[test]
fn a_name_may_move_to_another_machine() {
    let mut moved = hosts("abC");
    moved[2].peer_url = url('z');
    assert_eq!(plan(&moved, &members("abc"), "abc"), "+c-c");
    moved[2].has_data = Some(true);
    assert_eq!(plan(&moved, &members("abC"), "abc"), "-c+c");
}

#[test]
fn no_change_that_is_allowed_loses_the_quorum_or_a_stranger() {
    let mut random = fastrand::Rng::with_seed(9);
    let mut some = |capitals| {
        let mut letters = String::new();
        for letter in "abcdefg".chars() {
            match random.u8(..12) {
                n if n < capitals => letters.push(letter.to_ascii_uppercase()),
                n if n < 8 => letters.push(letter),
                _ => {}
            }
        }
        letters
    };
    let mut allowed = 0;
    for _ in 0..5000 {
        let (hosts, mut members, former) = (hosts(&some(2)), members(&some(1)), urls(&some(0)));
        let changes = changes(&hosts, &members, &former);
        if refusal(&hosts, &members, &changes).is_some() {
            continue;
        }
        allowed += changes.len();
        let is_ours = |it: &Member| {
            (hosts.iter().map(|host| &host.peer_url).chain(&former)).any(|url| it.is_at(url))
        };
        let strangers = Vec::from_iter(members.iter().filter(|it| !is_ours(it)).cloned());
        for change in changes {
            change.foresee(&mut members);
            assert!(2 * members.iter().filter(|it| it.is_healthy).count() > members.len());
        }
        assert!(strangers.iter().all(|it| members.contains(it)));
        assert!((hosts.iter()).all(|host| members.iter().any(|it| it.is_at(&host.peer_url))));
    }
    assert!(allowed > 1000);
}

#[test]
fn a_secret_is_found_wherever_it_lies() {
    let (key, nonce) = ([7; 32], [9; 24]);
    let mut text = [&[0; 32][..], b"k8s\0"].concat();
    XSalsa20::new(&key.into(), &nonce.into()).apply_keystream(&mut text);
    let value = [b"k8s:enc:secretbox:v1:key1:", &nonce[..], &text[16..]].concat();
    let chunk = CHUNK_BYTES as usize;
    for at in [100, chunk - 10, chunk - 60, chunk + 512 - value.len()] {
        let mut bytes = vec![0; chunk + 512];
        bytes[16..20].copy_from_slice(&[0xED, 0xDA, 0x0C, 0xED]);
        bytes[at..][..value.len()].copy_from_slice(&value);
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&bytes).unwrap();
        file.write_all(digest(&SHA256, &bytes).as_ref()).unwrap();
        let sealed = |key| snapshot::check(&file, Some(&key)).unwrap();
        assert_eq!(sealed(key), Sealed::ToThisKey);
        assert_eq!(sealed([8; 32]), Sealed::ToAnotherKey);
    }
}
