use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::*;
use crate::Store;

const GOOD: &str = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 7\r\n\r\ncontent";
const WRONG: &str = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 7\r\n\r\ncOntent";
const CUT: &str = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 7\r\n\r\ncon";
const CUT_WITH_NO_LENGTH: &str = "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\ncon";
const LONG: &str = "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\ncontent and more";
/// Stays open until the client gives up.
const STALLED: &str = "HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nc";
const BUSY: &str = "HTTP/1.1 429 Busy\r\nConnection: close\r\nRetry-After: 0\r\n\r\n";
const BROKEN: &str = "HTTP/1.1 503 Broken\r\nConnection: close\r\n\r\n";
const ABSENT: &str = "HTTP/1.1 404 Absent\r\nConnection: close\r\n\r\n";

/// Gives `answers` in turn, and records the requests.
fn serve(answers: &[&'static str]) -> (Address, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = listener.local_addr().unwrap();
    let requests = Arc::new(Mutex::new(Vec::new()));
    let (answers, seen) = (answers.to_vec(), requests.clone());
    std::thread::spawn(move || {
        for answer in answers {
            let (mut stream, _) = listener.accept().unwrap();
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            seen.lock().unwrap().push(head.join("\n"));
            let _ = stream.write_all(answer.as_bytes());
            if answer == STALLED {
                let _ = stream.read(&mut [0]);
            }
        }
    });
    let url = format!("http://me:hunter2@{host}/file?token=hunter2");
    (url.parse().unwrap(), requests)
}

fn graph() -> (tempfile::TempDir, Graph) {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    (dir, Graph::new(store, Arc::new(Silent)))
}

fn impatient(graph: &Graph) -> Downloader<'_> {
    let mut downloader = Downloader::new(graph, false);
    downloader.transport.pause = Duration::from_millis(1);
    downloader
}

fn wanted(content: &str, addresses: &[Address]) -> Wanted {
    Wanted {
        name: "the file".into(),
        checksum: Checksum {
            sha256: Sha256::of(content.as_bytes()),
            size: content.len() as u64,
        },
        addresses: addresses.to_vec(),
    }
}

#[test]
fn passing_failures_are_retried_and_the_result_is_found_offline() {
    for flaky in [
        &[BUSY, BROKEN, CUT, GOOD][..],
        &["", CUT_WITH_NO_LENGTH, GOOD],
    ] {
        let (_dir, graph) = graph();
        let (address, requests) = serve(flaky);
        let file = wanted("content", &[address]);
        let offline = Downloader::new(&graph, true);
        let refusal = offline.fetch(&file).unwrap_err().to_string();
        assert!(refusal.contains("--offline"), "{refusal}");

        let blob = impatient(&graph).fetch(&file).unwrap();
        assert_eq!(graph.store().read(blob).unwrap(), b"content");
        assert_eq!(offline.fetch(&file).unwrap(), blob);
        let requests = requests.lock().unwrap();
        assert_eq!(requests.len(), flaky.len());
        assert!(requests[0].contains("Basic bWU6aHVudGVyMg=="));
    }
}

#[test]
fn a_stalled_body_is_given_up() {
    let (_dir, graph) = graph();
    let mut downloader = impatient(&graph);
    downloader.transport.stall = Duration::from_millis(500);
    let (address, _) = serve(&[STALLED, GOOD, GOOD, GOOD, GOOD]);
    let blob = downloader.fetch(&wanted("content", &[address])).unwrap();
    assert_eq!(blob, Blob::of(b"content"));
}

#[test]
fn each_address_is_tried_and_named_without_its_secrets() {
    let (dir, graph) = graph();
    let scripts = [&[ABSENT][..], &[WRONG], &[LONG], &[BROKEN; 5], &[""; 5]];
    let addresses = scripts.map(|answers| serve(answers).0);
    let downloader = impatient(&graph);
    let error = downloader
        .fetch(&wanted("content", &addresses))
        .unwrap_err();
    let message = format!("{error:#} {error:?}");
    for part in ["404", "its SHA-256 is", "larger than the 7 bytes", "503"] {
        assert!(message.contains(part), "{message}");
    }
    assert!(!message.contains("hunter2"), "{message}");
    assert_eq!(dir.path().join("objects").read_dir().unwrap().count(), 0);

    let addresses = [serve(&[WRONG]).0, serve(&[GOOD]).0];
    downloader.fetch(&wanted("content", &addresses)).unwrap();
}

#[test]
fn many_local_files_keep_their_order_and_need_no_client() {
    let (dir, graph) = graph();
    let root: Address = dir.path().to_str().unwrap().parse().unwrap();
    let contents: Vec<_> = (0..30)
        .map(|n| format!("a+b %41#{}", "x".repeat(n)))
        .collect();
    let files = contents.iter().map(|content| {
        std::fs::write(dir.path().join(content), content).unwrap();
        wanted(content, &[root.join(content)])
    });
    let files: Vec<_> = files.collect();
    let downloader = impatient(&graph);
    downloader.fetch(&files[7]).unwrap();
    let expected: Vec<_> = contents.iter().map(|c| Blob::of(c.as_bytes())).collect();
    assert_eq!(downloader.fetch_all("file", &files).unwrap(), expected);
    assert!(!downloader.transport.has_client());
}

#[test]
fn a_first_download_gives_the_checksum_that_finds_it_later() {
    let (_dir, graph) = graph();
    let downloader = impatient(&graph);
    let from = [serve(&[GOOD, CUT, GOOD]).0];
    assert!(downloader.discover("it", &from, 6).is_err());
    let (checksum, blob) = downloader.discover("it", &from, 100).unwrap();
    assert_eq!(checksum, wanted("content", &[]).checksum);
    assert_eq!(downloader.lookup(checksum).unwrap(), Some(blob));
}

#[test]
fn a_changing_file_is_read_offline_once_remembered() {
    let (_dir, graph) = graph();
    let (online, offline) = (impatient(&graph), Downloader::new(&graph, true));
    let (address, _) = serve(&[GOOD]);
    let bytes = online.read_latest("it", &address, 100).unwrap();
    assert!(offline.read_latest("it", &address, 100).is_err());
    online.remember(&address, &bytes).unwrap();
    assert_eq!(
        offline.read_latest("it", &address, 100).unwrap(),
        b"content"
    );
}

#[test]
fn addresses_stay_below_their_root() {
    let root: Address = "https://me:pw@example.org/debian/".parse().unwrap();
    let joined = root.join("./../a+b/%2e%2e/c?d").to_string();
    assert_eq!(joined, "https://example.org/debian/a%2Bb/%252e%252e/c%3Fd");
    let security = root.with_suffix("-security").to_string();
    assert_eq!(security, "https://example.org/debian-security");
    for bad in [
        "ftp://me:pw@example.org",
        "example.org",
        "file://host/x",
        "",
    ] {
        assert!(!format!("{:#}", bad.parse::<Address>().unwrap_err()).contains("pw"));
    }
}
