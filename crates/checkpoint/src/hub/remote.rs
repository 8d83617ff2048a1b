//! Requests to the hub: redirects, the token, and waiting when told to.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use ureq::http::{Method, Request, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use super::{environment, proxy};
use crate::error::{input, require};
use crate::{Progress, Result};

const MOST_REDIRECTS: usize = 10;
/// The most retries of a request when the hub is busy or failing. `MOST_RECONNECTIONS` is for an unreachable hub.
const MOST_WAITS: u32 = 5;
const MOST_RECONNECTIONS: u32 = 2;
/// Unless the hub says how long to wait, the wait starts at this and doubles.
const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub(super) type Response = ureq::http::Response<ureq::Body>;

/// One repository, as the hub serves it.
pub(super) struct Remote {
    id: String,
    endpoint: String,
    token: Option<String>,
    token_was_rejected: AtomicBool,
    /// Whether failed requests are retried. They are not while the cache could serve instead.
    is_patient: AtomicBool,
    agent: ureq::Agent,
    progress: Arc<dyn Progress>,
}

/// What the hub says of a file.
#[derive(Default)]
pub(super) struct Listing {
    pub commit: Option<String>,
    /// The file's hash, on the real hub. A mirror may give anything.
    pub etag: Option<String>,
    pub size: Option<u64>,
}

pub(super) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme, host and port of a URL.
fn origin(url: &str) -> Option<String> {
    let url: Uri = url.parse().ok()?;
    Some(format!("{}://{}", url.scheme()?, url.authority()?))
}

/// Where a response to `url` redirects to, if it does.
fn redirect(url: &str, response: &Response) -> Option<String> {
    let location = header(response, "location").filter(|_| response.status().is_redirection())?;
    let (before_query, _) = url.split_once('?').unwrap_or((url, ""));
    Some(match location {
        _ if location.starts_with("//") => format!("{}:{location}", url.split_once(':')?.0),
        _ if location.starts_with('/') => origin(url)? + location,
        _ if origin(location).is_some() => location.to_owned(),
        _ => format!("{}/{location}", before_query.rsplit_once('/')?.0),
    })
}

/// How long a busy server asks us to wait: in `Retry-After`, or as the hub does in `RateLimit`.
fn asked_wait(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until =
        |text: &str| Some(httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    let retry_after = header(response, "retry-after").and_then(|text| seconds(text).or_else(|| until(text)));
    let reset = || header(response, "ratelimit")?.split(';').find_map(|part| seconds(part.trim().strip_prefix("t=")?));
    retry_after.or_else(reset)
}

impl Remote {
    pub fn new(id: &str, progress: Arc<dyn Progress>) -> Result<Self> {
        let endpoint = environment::endpoint();
        require!(origin(&endpoint).is_some(), "HF_ENDPOINT is not a URL");
        let timeout = Some(environment::timeout());
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds far faster than aws-lc")]
        let cryptography = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(cryptography);
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("chainprobe/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_read(timeout)
            .timeout_per_write(timeout);
        Ok(Self {
            id: id.to_owned(),
            endpoint,
            token: environment::token(),
            token_was_rejected: AtomicBool::new(false),
            is_patient: AtomicBool::new(false),
            agent: config.build().into(),
            progress,
        })
    }

    /// Turns on retries for all later requests.
    pub fn be_patient(&self) {
        self.is_patient.store(true, Ordering::Relaxed);
    }

    /// Whether a file is forbidden, which is how some mirrors say that they lack it.
    pub fn forbids(&self, revision: &str, name: &str) -> bool {
        let response = self.send(&Method::HEAD, &self.url(revision, name), 0);
        response.is_ok_and(|response| matches!(response.status().as_u16(), 401 | 403))
    }

    /// Asks the hub for a file's commit, ETag and size. `None` if the hub has no such file.
    pub fn list(&self, revision: &str, name: &str) -> Result<Option<Listing>> {
        let mut url = self.url(revision, name);
        let mut listing = Listing::default();
        for _ in 0..MOST_REDIRECTS {
            let response = self.send(&Method::HEAD, &url, 0)?;
            let next = redirect(&url, &response);
            let said = |name: &str| header(&response, name).map(String::from);
            // The hub's headers come with its redirect. The storage server's own ETag is not the file's hash.
            listing.commit = listing.commit.or(said("x-repo-commit"));
            listing.etag = listing.etag.or(said("x-linked-etag"));
            listing.size = listing.size.or(said("x-linked-size").and_then(|size| size.parse().ok()));
            let leads_to_storage =
                next.as_ref().is_some_and(|next| origin(next) != origin(&url)) && listing.commit.is_some();
            match next {
                Some(next) if !leads_to_storage => url = next,
                None if response.status() == 404 => return Ok(None),
                None if !response.status().is_success() => return Err(self.refusal(&response, name)),
                _ => {
                    let length = said("content-length").filter(|_| !leads_to_storage);
                    listing.size = listing.size.or(length.and_then(|length| length.parse().ok()));
                    let bare = |etag: String| etag.trim_start_matches("W/").trim_matches('"').to_owned();
                    listing.etag = listing.etag.or(said("etag")).map(bare);
                    return Ok(Some(listing));
                }
            }
        }
        Err(input!("{} redirects without end for {name} of {}", self.endpoint, self.id))
    }

    /// Requests a file from byte `from` on. The status is 206 if the range was granted, or 200 for the whole file.
    pub fn get(&self, commit: &str, name: &str, from: u64) -> Result<Response> {
        let mut url = self.url(commit, name);
        for _ in 0..MOST_REDIRECTS {
            let response = self.send(&Method::GET, &url, from)?;
            match redirect(&url, &response) {
                Some(next) => url = next,
                None if response.status() == 416 && from > 0 => return self.get(commit, name, 0),
                None if response.status().is_success() => return Ok(response),
                None => return Err(self.refusal(&response, name)),
            }
        }
        Err(input!("{} redirects without end for {name} of {}", self.endpoint, self.id))
    }

    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    fn url(&self, revision: &str, name: &str) -> String {
        let escaped = |text: &str| -> String {
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~/".contains(&byte);
            text.bytes()
                .map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
                .collect()
        };
        let revision = escaped(revision).replace('/', "%2F");
        format!("{}/{}/resolve/{revision}/{}", self.endpoint, self.id, escaped(name))
    }

    /// Sends a request, with the token if it goes to the hub. A rejected token is dropped: public models need none.
    fn send(&self, method: &Method, url: &str, from: u64) -> Result<Response> {
        let is_usable = origin(url) == origin(&self.endpoint) && !self.token_was_rejected.load(Ordering::Relaxed);
        let token = self.token.as_deref().filter(|_| is_usable);
        let response = self.send_patiently(method, url, from, token)?;
        if token.is_none() || response.status() != 401 {
            return Ok(response);
        }
        self.token_was_rejected.store(true, Ordering::Relaxed);
        self.progress.note("The hub rejected your token, which may have expired. Trying without it.");
        self.send_patiently(method, url, from, None)
    }

    /// Repeats a request for as long as the server is busy, at fault or out of reach, up to a limit.
    fn send_patiently(&self, method: &Method, url: &str, from: u64, token: Option<&str>) -> Result<Response> {
        let address: Uri =
            url.parse().map_err(|_| input!("{} redirects to something that is no URL", self.endpoint))?;
        let proxy = proxy::for_url(&address)?;
        let send = || {
            let mut request = Request::builder().method(method).uri(&address);
            if let Some(token) = token {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if from > 0 {
                request = request.header("range", format!("bytes={from}-"));
            }
            self.agent.run(self.agent.configure_request(request.body(())?).proxy(proxy.clone()).build())
        };
        let mut waits = 0;
        loop {
            let outcome = send().map_err(|cause| input!("{} cannot be reached ({cause})", self.endpoint));
            let backoff = FIRST_WAIT * (1 << waits);
            let (wait, most_waits, trouble) = match &outcome {
                Ok(response) if response.status() == 429 || response.status().is_server_error() => {
                    let trouble = format!("is busy (HTTP {})", response.status().as_u16());
                    (asked_wait(response).unwrap_or(backoff), MOST_WAITS, trouble)
                }
                Ok(_) => return outcome,
                Err(_) => (backoff, MOST_RECONNECTIONS, "cannot be reached".into()),
            };
            if !self.is_patient.load(Ordering::Relaxed) || waits >= most_waits || wait > LONGEST_WAIT {
                return outcome;
            }
            self.progress.note(&format!("The hub {trouble}: waiting {} s.", wait.as_secs_f32()));
            std::thread::sleep(wait);
            waits += 1;
        }
    }

    fn refusal(&self, response: &Response, name: &str) -> crate::Error {
        let Self { id, endpoint, .. } = self;
        let rejected =
            if self.token_was_rejected.load(Ordering::Relaxed) { "your token was rejected, and " } else { "" };
        match response.status().as_u16() {
            status @ (401 | 403) => input!(
                "{rejected}{id} is gated, private or misspelt (HTTP {status}): ask for access at \
                 https://huggingface.co/{id} and set HF_TOKEN to a token that has it"
            ),
            status => input!("{endpoint} answered HTTP {status} for {name} of {id}; try again later"),
        }
    }
}
