//! A hub of our own on loopback. It serves `test/<family>` to anyone, and `gated/<family>` for a token.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use sha2::Digest;

use crate::common::*;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const WEIGHTS: &str = "model.safetensors";

#[derive(Default)]
pub struct State {
    /// How many more downloads of weights stop halfway.
    pub cuts: usize,
    /// Whether those hang instead of closing.
    pub stall: bool,
    /// While this is set, downloads of weights wait halfway.
    pub held: bool,
    /// Whether weights arrive with some bytes zeroed.
    pub zeroed: bool,
    pub down: bool,
    /// How many more requests get a 429.
    pub busy: usize,
    /// How many more get a 502, and whether all get a 404.
    pub faults: usize,
    pub gone: bool,
    pub login_page: bool,
    /// As on some mirrors.
    pub no_hashes: bool,
    pub plain_sha1: bool,
    /// Whether a file that it lacks gets a 403.
    pub forbids_absent: bool,
    pub no_ranges: bool,
    /// The endpoint that every request is sent on to.
    pub redirect: Option<String>,
    pub newer_commit: Option<String>,
    /// Files that are served in place of the fixture's.
    pub files: HashMap<&'static str, Vec<u8>>,
    /// The files that have been fetched.
    pub fetched: Vec<String>,
    /// The first byte of each download of weights.
    pub starts: Vec<usize>,
    /// Each request's token.
    pub tokens: Vec<Option<String>>,
}

#[derive(Clone)]
pub struct Hub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

/// SHA-256 for weights, and Git's hash for small files.
fn etag(name: &str, body: &[u8], plain_sha1: bool) -> String {
    let hash = match name.ends_with(".safetensors") {
        _ if plain_sha1 => sha1::Sha1::digest(body).to_vec(),
        true => sha2::Sha256::digest(body).to_vec(),
        false => sha1::Sha1::digest([format!("blob {}\0", body.len()).as_bytes(), body].concat()).to_vec(),
    };
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn reply(mut stream: &TcpStream, status: &str, length: usize, headers: &str) -> std::io::Result<()> {
    write!(stream, "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n")
}

impl Hub {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let shared = hub.clone();
        std::thread::spawn(move || {
            for (stream, hub) in listener.incoming().flatten().zip(std::iter::repeat(shared)) {
                std::thread::spawn(move || hub.serve(&stream));
            }
        });
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn serve(&self, mut stream: &TcpStream) -> std::io::Result<()> {
        let head: Vec<String> =
            BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let header =
            |start: &str| head.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(start)?.to_owned()));
        let request: Vec<&str> = head.first().map_or(Vec::new(), |line| line.split([' ', '/']).collect());
        let [method, "", owner, family, "resolve", revision, ref parts @ .., "HTTP", _] = request[..] else {
            return reply(stream, "404 Not Found", 0, "");
        };
        let name = &*parts.join("/");
        let token = header("authorization: bearer ");
        let mut state = self.state();
        state.tokens.push(token.clone());
        let commit = state.newer_commit.clone().unwrap_or(COMMIT.into());
        if state.busy > 0 {
            state.busy -= 1;
            return reply(stream, "429 Too Many Requests", 0, "retry-after: 1\r\n");
        }
        if state.faults > 0 || state.gone {
            state.faults = state.faults.saturating_sub(1);
            return reply(stream, if state.gone { "404 Not Found" } else { "502 Bad Gateway" }, 0, "");
        }
        if let Some(other) = &state.redirect {
            let location = format!("location: {other}/{owner}/{family}/resolve/{revision}/{name}\r\n");
            return reply(stream, "307 Temporary Redirect", 0, &location);
        }
        let is_refused = token.as_deref().map_or(owner == "gated", |token| token != "secret");
        let mut body = match state.files.get(name).cloned().or(std::fs::read(fixture(&format!("{family}/{name}"))).ok())
        {
            _ if state.down => return Ok(()),
            _ if state.login_page => return reply(stream, "200 OK", 0, "content-type: text/html\r\n"),
            _ if is_refused => return reply(stream, "401 Unauthorized", 0, ""),
            Some(body) if ["main", "v2", &commit].contains(&revision) => body,
            _ if state.forbids_absent => return reply(stream, "403 Forbidden", 0, ""),
            _ => return reply(stream, "404 Not Found", 0, ""),
        };

        let etag = if state.no_hashes {
            format!("{}{}", name.replace('.', ""), body.len())
        } else {
            etag(name, &body, state.plain_sha1)
        };
        let headers = format!("etag: \"{etag}\"\r\nx-repo-commit: {commit}\r\n");
        let range = header("range: bytes=").filter(|_| !state.no_ranges);
        let start: usize = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        match start {
            0 => reply(stream, "200 OK", body.len(), &headers)?,
            _ => {
                let range = format!("{headers}content-range: bytes {start}-{}/{}\r\n", body.len() - 1, body.len());
                reply(stream, "206 Partial Content", body.len() - start, &range)?
            }
        }
        if method == "HEAD" {
            return Ok(());
        }
        state.fetched.push(name.into());
        if !name.ends_with(".safetensors") {
            return stream.write_all(&body);
        }
        state.starts.push(start);
        if state.zeroed {
            body[20_000..60_000].fill(0);
        }
        let (is_cut, stall, half) = (state.cuts > 0, state.stall, start.max(body.len() / 2));
        state.cuts -= usize::from(is_cut);
        drop(state);
        stream.write_all(&body[start..half])?;
        match (is_cut, stall) {
            (true, true) => std::io::copy(&mut stream, &mut std::io::sink()).map(drop),
            (true, false) => Ok(()),
            (false, _) => {
                wait_until("the download may go on", || !self.state().held);
                stream.write_all(&body[half..])
            }
        }
    }
}
