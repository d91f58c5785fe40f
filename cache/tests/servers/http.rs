//! Just enough of an HTTP server for stand-ins and the proxy: one request to a connection.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// The path and query as they were sent.
    pub target: String,
    /// Names are in lower case.
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Request {
    fn read(stream: &TcpStream) -> Option<Self> {
        let mut reader = BufReader::new(stream);
        let lines = reader.by_ref().lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let mut words = head.first()?.split(' ');
        let headers = head[1..].iter().filter_map(|line| line.split_once(':'));
        let mut request = Self {
            method: words.next()?.into(),
            target: words.next()?.into(),
            headers: (headers.map(|(name, value)| (name.to_lowercase(), value.trim().into())))
                .collect(),
            body: Vec::new(),
        };
        let length = request.header("content-length").unwrap_or("0");
        request.body = vec![0; length.parse().ok()?];
        reader.read_exact(&mut request.body).ok()?;
        Some(request)
    }

    pub fn header(&self, wanted: &str) -> Option<&str> {
        let found = self.headers.iter().find(|(name, _)| name == wanted);
        found.map(|(_, value)| value.as_str())
    }

    pub fn path(&self) -> String {
        let path = self.target.split('?').next().unwrap();
        pairs(path).remove(0).0
    }

    /// From the query and from a form. The values of a repeated name are joined by spaces.
    pub fn parameters(&self) -> BTreeMap<String, String> {
        let mut all = pairs(self.target.split_once('?').map_or("", |it| it.1));
        if self.header("content-type") == Some("application/x-www-form-urlencoded") {
            all.extend(pairs(&String::from_utf8_lossy(&self.body)));
        }
        let mut found = BTreeMap::<_, String>::new();
        for (name, value) in all {
            let joined = found
                .entry(name)
                .and_modify(|it| *it += &format!(" {value}"));
            joined.or_insert(value);
        }
        found
    }

    /// The whole reply of the server at `address`.
    pub fn forward(&self, address: SocketAddr) -> std::io::Result<Vec<u8>> {
        let mut head = format!("{} {} HTTP/1.1\r\n", self.method, self.target);
        for (name, value) in &self.headers {
            head += &format!("{name}: {value}\r\n");
        }
        let (mut stream, mut reply) = (TcpStream::connect(address)?, Vec::new());
        let sent = [head.as_bytes(), b"connection: close\r\n\r\n", &self.body].concat();
        // A server that refuses may answer, and hang up, before it has read everything.
        let written = stream.write_all(&sent);
        let read = stream.read_to_end(&mut reply);
        if reply.is_empty() {
            written.and(read)?;
        }
        Ok(reply)
    }
}

fn pairs(query: &str) -> Vec<(String, String)> {
    let url = reqwest::Url::parse(&format!("http://localhost/?{query}")).unwrap();
    url.query_pairs().into_owned().collect()
}

pub fn reply(status: u16, headers: &[(&str, String)], body: impl AsRef<[u8]>) -> Vec<u8> {
    let mut head = format!("HTTP/1.1 {status} Status\r\nconnection: close\r\n");
    for (name, value) in headers {
        head += &format!("{name}: {value}\r\n");
    }
    head += &format!("content-length: {}\r\n\r\n", body.as_ref().len());
    [head.as_bytes(), body.as_ref()].concat()
}

/// Serves on loopback until it is dropped.
pub struct Listener {
    pub address: SocketAddr,
    is_closed: Arc<AtomicBool>,
}

impl Listener {
    pub fn answering(answer: impl Fn(&Request) -> Vec<u8> + Send + Sync + 'static) -> Self {
        Self::start(move |request, stream| drop(stream.write_all(&answer(&request))))
    }

    pub fn start(serve: impl Fn(Request, &mut TcpStream) + Send + Sync + 'static) -> Self {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        let listener = Self {
            address: socket.local_addr().unwrap(),
            is_closed: Arc::default(),
        };
        let (is_closed, serve) = (listener.is_closed.clone(), Arc::new(serve));
        std::thread::spawn(move || {
            let streams = socket.incoming().flatten();
            for mut stream in streams.take_while(|_| !is_closed.load(Ordering::SeqCst)) {
                let serve = serve.clone();
                std::thread::spawn(move || {
                    if let Some(request) = Request::read(&stream) {
                        serve(request, &mut stream);
                    }
                });
            }
        });
        listener
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.is_closed.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}
