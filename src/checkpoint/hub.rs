//! One revision of a repository on the Hugging Face hub, through the cache that Python shares.
//!
//! hf-hub moves the bytes and keeps the cache. It trusts whatever arrives, so each file is parsed here before it counts,
//! and removed if it does not parse. We ask about files with requests of our own, which time out and keep the status.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError};
use reqwest::blocking::{Client, Response};
use reqwest::redirect::Policy;

use crate::error::{input, require};
use crate::progress::bytes;
use crate::{Error, Progress, Result};

const ATTEMPTS: u32 = 3;

pub(super) struct Repository {
    id: String,
    revision: String,
    commit: String,
    snapshot: PathBuf,
    /// The connection, or why only the cache is used.
    remote: Result<Remote, String>,
    progress: Arc<dyn Progress>,
    download_time: Mutex<Duration>,
}

struct Remote {
    endpoint: String,
    token: Option<String>,
    timeout: Duration,
    client: Client,
}

/// What the hub says of a file.
struct Listing {
    commit: Option<String>,
    size: Option<u64>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE").is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|b| b.is_ascii_hexdigit())
}

fn cache_folder(id: &str) -> PathBuf {
    hf_hub::resolve_cache_dir().join(format!("models--{}", id.replace('/', "--")))
}

fn cached_commit(id: &str, revision: &str) -> Option<String> {
    let named = || std::fs::read_to_string(cache_folder(id).join("refs").join(revision)).unwrap_or_default();
    let commit = if is_commit(revision) { revision.to_owned() } else { named().trim().to_owned() };
    (is_commit(&commit) && snapshot_folder(id, &commit).join("config.json").exists()).then_some(commit)
}

fn snapshot_folder(id: &str, commit: &str) -> PathBuf {
    cache_folder(id).join("snapshots").join(commit)
}

/// Whether all the weights of a repository's main branch are in the cache.
pub(crate) fn is_cached(id: &str) -> bool {
    cached_commit(id, "main").is_some_and(|commit| {
        let folder = snapshot_folder(id, &commit);
        let shards = super::weights::read_index(&folder.join(super::SHARD_INDEX));
        shards.unwrap_or(vec![super::SINGLE_FILE.into()]).iter().all(|name| folder.join(name).exists())
    })
}

impl Repository {
    pub fn open(id: &str, revision: &str, progress: Arc<dyn Progress>) -> Result<Self> {
        let cached = cached_commit(id, revision);
        let (commit, remote) = if is_offline() {
            let absent =
                || input!("{id}@{revision} is not in the cache, and HF_HUB_OFFLINE is set; unset it to download");
            (cached.ok_or_else(absent)?, Err("HF_HUB_OFFLINE is set".to_owned()))
        } else {
            let remote = Remote::from_environment()?;
            match (remote.list(id, revision, "config.json"), cached) {
                (Ok(Some(listing)), _) => {
                    let commit = listing.commit.filter(|commit| is_commit(commit));
                    (commit.ok_or_else(|| input!("{} names no commit for {id}", remote.endpoint))?, Ok(remote))
                }
                (Ok(None), _) => {
                    return Err(input!(
                        "no model {id}@{revision} with a config.json on the hub, and no such folder; check the name"
                    ));
                }
                (Err(error), Some(commit)) => {
                    progress.note(&format!("Using the cached copy of {id}, since {error}"));
                    (commit, Err(error.to_string()))
                }
                (Err(error), None) => return Err(error),
            }
        };
        let snapshot = snapshot_folder(id, &commit);
        let (id, revision) = (id.to_owned(), revision.to_owned());
        Ok(Self { id, revision, commit, snapshot, remote, progress, download_time: Mutex::default() })
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn snapshot(&self) -> &Path {
        &self.snapshot
    }

    pub fn download_time(&self) -> Duration {
        self.download_time.lock().map(|time| *time).unwrap_or_default()
    }

    pub fn has(&self, name: &str) -> Result<bool> {
        Ok(self.snapshot.join(name).exists() || self.list(name)?.is_some())
    }

    fn list(&self, name: &str) -> Result<Option<Listing>> {
        self.remote.as_ref().map_or(Ok(None), |remote| remote.list(&self.id, &self.commit, name))
    }

    pub fn missing(&self, name: &str) -> Error {
        match &self.remote {
            Ok(_) => input!("{}@{} has no {name}", self.id, self.revision),
            Err(reason) => input!("the cached copy of {} has no {name}, and {reason}", self.id),
        }
    }

    /// Says how much will be downloaded, if anything.
    pub fn announce(&self, names: &[String]) -> Result<()> {
        let mut total = 0;
        for name in names.iter().filter(|name| !self.snapshot.join(name).exists()) {
            total += self.list(name)?.ok_or_else(|| self.missing(name))?.size.unwrap_or(0);
        }
        if total > 0 {
            let cache = hf_hub::resolve_cache_dir();
            self.progress.note(&format!("Downloading {} of {} to {}", bytes(total), self.id, cache.display()));
        }
        Ok(())
    }

    /// Parses a file, fetching it if the cache lacks it or holds a damaged copy.
    pub fn read<T>(&self, name: &str, parse: impl Fn(&Path) -> Result<T>) -> Result<T> {
        let path = self.snapshot.join(name);
        if path.exists() {
            match parse(&path) {
                Err(_) if self.remote.is_ok() => self.progress.note(&format!("The cached {name} is damaged")),
                parsed => return parsed.inspect(|_| self.remember_revision()),
            }
        }
        let (Ok(remote), Some(listing)) = (&self.remote, self.list(name)?) else { return Err(self.missing(name)) };
        let started = Instant::now();
        let mut attempt = 1;
        let outcome = loop {
            let fetched = self.download(remote, name, listing.size, path.exists());
            let error = match fetched.and_then(|()| parse(&path).inspect_err(|_| discard(&path))) {
                Ok(parsed) => break Ok(parsed),
                Err(error) => error,
            };
            if attempt == ATTEMPTS || matches!(error, Error::Failure(_)) {
                break Err(error.at(format_args!("cannot download {name} of {}", self.id)));
            }
            self.progress.note(&format!("Fetching {name} again: {error}"));
            std::thread::sleep(Duration::from_millis(250) * attempt);
            attempt += 1;
        };
        if let Ok(mut time) = self.download_time.lock() {
            *time += started.elapsed();
        }
        outcome.inspect(|_| self.remember_revision())
    }

    /// Files are fetched by commit, so that all come from one. This lets offline runs find that commit by its name.
    fn remember_revision(&self) {
        if cached_commit(&self.id, &self.revision).as_ref() != Some(&self.commit) {
            let path = cache_folder(&self.id).join("refs").join(&self.revision);
            // A cache that cannot be written still serves this run.
            let _ = crate::files::write_whole(&path, self.commit.as_bytes());
        }
    }

    fn download(&self, remote: &Remote, name: &str, size: Option<u64>, again: bool) -> Result<()> {
        let failed = |error: HFError| match error {
            HFError::Io(cause) => Error::writing(&cache_folder(&self.id), cause),
            HFError::Request { source, .. } if source.is_timeout() => input!("the download stalled"),
            HFError::Request { source, .. } => input!("the download was cut off ({})", root_cause(&source)),
            other => input!("{other}"),
        };
        let http = reqwest::Client::builder().connect_timeout(remote.timeout).read_timeout(remote.timeout).build();
        let mut builder = HFClient::builder().endpoint(&remote.endpoint).client(http.map_err(no_client)?);
        if let Some(token) = &remote.token {
            builder = builder.token(token);
        }
        let (owner, repository) = hf_hub::split_id(&self.id);
        let repository = builder.retry_max_attempts(1).build_sync().map_err(failed)?.model(owner, repository);
        self.progress.begin(&format!("Downloading {name}"));
        let path = loop {
            let request = repository.download_file().filename(name).revision(&self.commit).force_download(again);
            match request.progress(Relay(self.progress.clone())).send() {
                Err(HFError::CacheLockTimeout { .. }) => {
                    self.progress.note("Waiting for another download of this file")
                }
                fetched => break fetched.map_err(failed)?,
            }
        };
        let arrived = path.metadata().map_or(0, |file| file.len());
        if let Some(size) = size.filter(|&size| size != arrived) {
            discard(&path);
            return Err(input!("the download was cut off ({arrived} of {size} bytes arrived)"));
        }
        Ok(())
    }
}

/// Removes a bad file from the cache: the snapshot's link and the blob behind it.
fn discard(path: &Path) {
    for path in path.canonicalize().ok().as_deref().into_iter().chain([path]) {
        let _ = std::fs::remove_file(path);
    }
}

fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

fn no_client(error: reqwest::Error) -> Error {
    Error::Failure(format!("cannot set up HTTPS: {}", root_cause(&error)))
}

impl Remote {
    fn from_environment() -> Result<Self> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        require!(reqwest::Url::parse(&endpoint).is_ok_and(|url| url.has_host()), "HF_ENDPOINT is not a URL");
        let token_file = variable("HF_TOKEN_PATH").map_or(hf_hub::hf_home().join("token"), PathBuf::from);
        let saved = || Some(std::fs::read_to_string(token_file).ok()?.trim().to_owned()).filter(|t| !t.is_empty());
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse().ok()).unwrap_or(30);
        let timeout = Duration::from_secs(seconds.clamp(1, 3600));
        let client = Client::builder().timeout(timeout).redirect(Policy::none()).build().map_err(no_client)?;
        let endpoint = endpoint.trim_end_matches('/').to_owned();
        Ok(Self { endpoint, token: variable("HF_TOKEN").or_else(saved), timeout, client })
    }

    fn head(&self, url: &str) -> Result<Response> {
        let send = || match &self.token {
            Some(token) => self.client.head(url).bearer_auth(token).send(),
            None => self.client.head(url).send(),
        };
        let response = match send() {
            Ok(response) if !response.status().is_server_error() => Ok(response),
            _ => send(),
        };
        response.map_err(|e| input!("{} cannot be reached ({})", self.endpoint, root_cause(&e)))
    }

    /// `None` if the hub has no such file.
    fn list(&self, id: &str, revision: &str, name: &str) -> Result<Option<Listing>> {
        let header = |response: &Response, key: &str| Some(response.headers().get(key)?.to_str().ok()?.to_owned());
        let revision = revision.replace('%', "%25").replace('/', "%2F").replace('#', "%23").replace('?', "%3F");
        let mut response = self.head(&format!("{}/{id}/resolve/{revision}/{name}", self.endpoint))?;
        // A relative redirect leads to a renamed repository. An absolute one leads to storage, and comes with the facts.
        for _ in 0..5 {
            let Some(path) = header(&response, "location").filter(|to| to.starts_with('/') && !to.starts_with("//"))
            else {
                break;
            };
            let Ok(url) = response.url().join(&path) else { break };
            response = self.head(url.as_str())?;
        }
        match response.status().as_u16() {
            status @ 200..=399 => {
                let length = header(&response, "content-length").filter(|_| status == 200);
                let size = header(&response, "x-linked-size").or(length).and_then(|size| size.parse().ok());
                Ok(Some(Listing { commit: header(&response, "x-repo-commit"), size }))
            }
            404 => Ok(None),
            status @ (401 | 403) => Err(input!(
                "{id} is gated, private or misspelt (HTTP {status}): ask for access at https://huggingface.co/{id} \
                 and set HF_TOKEN to a token that has it"
            )),
            status => Err(input!("{} answered HTTP {status} for {name} of {id}; try again later", self.endpoint)),
        }
    }
}

/// Passes hf-hub's progress events on.
struct Relay(Arc<dyn Progress>);

impl ProgressHandler for Relay {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                (*bytes_completed, *total_bytes)
            }
            _ => return,
        };
        self.0.advance(done as f64 / total.max(1) as f64);
    }
}
