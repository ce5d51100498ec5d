//! A minimal HTTP/1.1 client, cheap enough to load a server while sharing its two cores, and a bare server that serves
//! as the baseline.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::time::Duration;

pub(super) struct Connection {
    stream: BufReader<TcpStream>,
    /// The body of the last message that was read.
    pub(super) body: Vec<u8>,
}

impl Connection {
    pub(super) fn open(address: SocketAddr) -> io::Result<Self> {
        Self::new(TcpStream::connect(address)?)
    }

    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(Duration::from_secs(3600)))?;
        Ok(Self { stream: BufReader::new(stream), body: Vec::new() })
    }

    /// Sends a GET, or a POST if `body` is not empty, and reads the response. Any status but 200 is an error.
    pub(super) fn call(&mut self, path: &str, body: &[u8]) -> io::Result<()> {
        self.request(if body.is_empty() { "GET" } else { "POST" }, path, body)
    }

    pub(super) fn request(&mut self, method: &str, path: &str, body: &[u8]) -> io::Result<()> {
        let head =
            format!("{method} {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n", body.len());
        self.stream.get_mut().write_all(head.as_bytes())?;
        self.stream.get_mut().write_all(body)?;
        match self.receive()? {
            status if status.starts_with("HTTP/1.1 200") => Ok(()),
            status => {
                Err(io::Error::other(format!("{path}: {status} {}", String::from_utf8_lossy(&self.body))))
            }
        }
    }

    /// Reads a message, and returns its first line.
    fn receive(&mut self) -> io::Result<String> {
        let mut lines = self.stream.by_ref().lines();
        let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
        let mut length = 0;
        while let Some(line) = lines.next().transpose()?.filter(|line| !line.is_empty()) {
            length = line
                .strip_prefix("content-length: ")
                .and_then(|length| length.parse().ok())
                .unwrap_or(length);
        }
        self.body.resize(length, 0);
        self.stream.read_exact(&mut self.body)?;
        Ok(first)
    }
}

/// Starts a server that only appends each request's body to a file and syncs it, and returns its address. It accepts
/// `connections` connections in all.
pub(super) fn bare_server(file: &Path, connections: usize) -> io::Result<SocketAddr> {
    let (listener, file) =
        (TcpListener::bind("127.0.0.1:0")?, File::options().create(true).append(true).open(file)?);
    let address = listener.local_addr()?;
    let serve = |stream: io::Result<TcpStream>, mut file: File| -> io::Result<()> {
        let mut connection = Connection::new(stream?)?;
        loop {
            connection.receive()?;
            file.write_all(&connection.body)?;
            file.sync_data()?;
            connection.stream.get_mut().write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")?;
        }
    };
    std::thread::spawn(move || {
        for stream in listener.incoming().take(connections) {
            let file = file.try_clone();
            std::thread::spawn(move || serve(stream, file?));
        }
    });
    Ok(address)
}
