//! Requests to the hub, and trying them again.

use std::fmt::Display;
use std::time::Duration;
use std::{fs, io, thread};

use gannet_core::{Error, Result, error};
use serde_json::Value;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig, TlsConfigBuilder};
use ureq::{Agent, Body};

use super::cache::{home, is_plain, is_set, path_variable, variable};
use super::{Access, Download};
use crate::errors::PENDING_OP;

const MAX_REDIRECTS: u32 = 8;
/// Tries in a row that bring nothing. The pause between them doubles.
const MAX_TRIES: u32 = 6;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_READ_SECONDS: u16 = 30;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The hub counts requests over five minutes, so it asks for no longer pause.
const MAX_PAUSE: Duration = Duration::from_secs(300);

pub(super) struct Client<'a> {
    agent: Agent,
    endpoint: String,
    model: &'a str,
    token: Option<String>,
    access: &'a Access,
    /// Whether a question about a file is asked again after a transient failure. A download always is.
    retries: bool,
}

/// What the hub says of a file.
pub(super) struct Description {
    pub commit: String,
    pub hash: String,
    pub len: Option<u64>,
}

/// Why one try failed.
pub(super) enum Failure {
    Permanent(Error),
    /// Another may succeed, after the pause that the hub has asked for, if any.
    Transient(Error, Option<Duration>),
    /// It brought part of what was wanted.
    Partial(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

/// Calls `attempt` until it succeeds or fails for good.
pub(super) fn retry<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
    let mut failures = 0;
    loop {
        let (error, asked) = match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Permanent(error)) => return Err(error),
            Err(Failure::Transient(error, asked)) => (error, asked),
            Err(Failure::Partial(error)) => {
                failures = 0;
                (error, None)
            }
        };
        let pause = asked.unwrap_or(FIRST_PAUSE * (1 << failures));
        failures += 1;
        if failures == MAX_TRIES || pause > MAX_PAUSE {
            return Err(error);
        }
        thread::sleep(pause);
    }
}

impl<'a> Client<'a> {
    pub fn new(model: &'a str, access: &'a Access, retries: bool) -> Result<Self> {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u16>().ok());
        let config = Agent::config_builder()
            .tls_config(with_cryptography(tls)?)
            .user_agent(concat!("gannet/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(Duration::from_secs(timeout.unwrap_or(DEFAULT_READ_SECONDS).max(1).into())));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let token = access.token.clone().or_else(implicit_token);
        Ok(Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            model,
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            access,
            retries,
        })
    }

    pub fn report(&self, download: Download) {
        if let Some(report) = &self.access.report {
            report(download);
        }
    }

    /// An error whose sentence begins with the hub's address.
    pub fn failure(&self, cause: impl Display) -> Error {
        error!(Io, PENDING_OP, "{} {cause}", self.endpoint)
    }

    /// `None` if there is no such file.
    pub fn describe(&self, revision: &str, file: &str) -> Result<Option<Description>> {
        self.with_retries(|| self.describe_once(revision, file))
    }

    /// The names of the model's files.
    pub fn list(&self, revision: &str) -> Result<Vec<String>> {
        let url = format!("{}/api/models/{}/revision/{}", self.endpoint, self.model, revision.replace('/', "%2F"));
        self.with_retries(|| {
            let mut response =
                self.request(Method::GET, &url, 0)?.ok_or_else(|| self.failure("has no such model or revision"))?;
            let broken =
                |cause| Failure::Transient(self.failure(format_args!("broke off its list of files: {cause}")), None);
            let listing: Value =
                serde_json::from_slice(&response.body_mut().read_to_vec().map_err(broken)?).unwrap_or_default();
            let files =
                listing["siblings"].as_array().ok_or_else(|| self.failure("does not answer as a model hub does"))?;
            Ok(files.iter().filter_map(|file| Some(file["rfilename"].as_str()?.to_owned())).collect())
        })
    }

    fn with_retries<T>(&self, attempt: impl Fn() -> Result<T, Failure>) -> Result<T> {
        retry(|| match attempt() {
            Err(Failure::Transient(error, _)) if !self.retries => Err(Failure::Permanent(error)),
            outcome => outcome,
        })
    }

    /// The content of `file`, from the byte `start` on if the answer's status is 206.
    pub fn get(&self, commit: &str, file: &str, start: u64) -> Result<Response<Body>, Failure> {
        let response = self.request(Method::GET, &self.url(commit, file), start)?;
        Ok(response.ok_or_else(|| self.failure(format_args!("no longer has {file}")))?)
    }

    fn url(&self, revision: &str, file: &str) -> String {
        format!("{}/{}/resolve/{}/{file}", self.endpoint, self.model, revision.replace('/', "%2F"))
    }

    fn request(&self, method: Method, url: &str, start: u64) -> Result<Option<Response<Body>>, Failure> {
        let redirects = if method == Method::GET { MAX_REDIRECTS } else { 0 };
        let mut request = Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        let request = request.body(()).map_err(|_| error!(Io, PENDING_OP, "HF_ENDPOINT or the token is not valid"))?;
        let response = self.agent.run(self.agent.configure_request(request).max_redirects(redirects).build());
        let response = response.map_err(|cause| {
            let error = self.failure(format_args!("cannot be reached: {cause}"));
            if is_broken_connection(&cause) { Failure::Transient(error, None) } else { Failure::Permanent(error) }
        })?;
        let status = response.status();
        let refusal = |more: &str| self.failure(format_args!("answers {status}{more}"));
        match status.as_u16() {
            200..=399 | 416 => Ok(Some(response)),
            404 => Ok(None),
            401 | 403 => Err(refusal(": there is no such model, or it needs an HF_TOKEN with access").into()),
            408 | 429 | 500 | 502..=504 => {
                let seconds = header(&response, "retry-after").and_then(|seconds| seconds.parse().ok());
                Err(Failure::Transient(refusal(""), seconds.map(Duration::from_secs)))
            }
            _ => Err(refusal("").into()),
        }
    }

    fn describe_once(&self, revision: &str, file: &str) -> Result<Option<Description>, Failure> {
        let mut url = self.url(revision, file);
        for _ in 0..=MAX_REDIRECTS {
            let Some(response) = self.request(Method::HEAD, &url, 0)? else { return Ok(None) };
            let header = |name: &str| header(&response, name);
            // A path leads to a renamed model. A whole URL leads to storage, and the hub has then said what is there.
            if let Some(path) = header("location").filter(|path| path.starts_with('/') && !path.starts_with("//")) {
                let scheme_and_host = self.endpoint.split('/').take(3).collect::<Vec<_>>().join("/");
                url = scheme_and_host + path;
                continue;
            }
            let name = |text: Option<&str>| {
                let name = text?.trim_start_matches("W/").trim_matches('"');
                (is_plain(name) && !name.contains('/')).then(|| name.to_owned())
            };
            let names = name(header("x-repo-commit")).zip(name(header("x-linked-etag").or(header("etag"))));
            let (commit, hash) = names.ok_or_else(|| self.failure("does not answer as a model hub does"))?;
            let len = header("x-linked-size").or(header("content-length").filter(|_| response.status().is_success()));
            return Ok(Some(Description { commit, hash, len: len.and_then(|len| len.parse().ok()) }));
        }
        Err(self.failure(format_args!("redirects more than {MAX_REDIRECTS} times")).into())
    }
}

pub(super) fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// The token that the user has set or saved for Hugging Face's tools.
fn implicit_token() -> Option<String> {
    if is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let saved = || fs::read_to_string(path_variable(&["HF_TOKEN_PATH"]).or_else(|| Some(home()?.join("token")))?).ok();
    variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved)
}

/// As against a host that cannot be found or trusted, which another try would not mend.
fn is_broken_connection(cause: &ureq::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};
    match cause {
        ureq::Error::Io(cause) => {
            [BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof].contains(&cause.kind())
        }
        _ => matches!(cause, ureq::Error::Timeout(_) | ureq::Error::Protocol(_)),
    }
}

/// Graviola builds without a C compiler, but only for these processors, and panics on those that are too old.
fn with_cryptography(tls: TlsConfigBuilder) -> Result<TlsConfig> {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    {
        #[cfg(target_arch = "aarch64")]
        let able = std::arch::is_aarch64_feature_detected!("aes") && std::arch::is_aarch64_feature_detected!("sha2");
        #[cfg(target_arch = "x86_64")]
        let able = is_x86_feature_detected!("aes")
            && is_x86_feature_detected!("pclmulqdq")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("adx")
            && is_x86_feature_detected!("avx2");
        if able {
            return Ok(tls.unversioned_rustls_crypto_provider(rustls_graviola::default_provider().into()).build());
        }
    }
    Err(error!(Io, PENDING_OP, "downloads are not supported on this processor; fetch the model with `hf download`"))
}
