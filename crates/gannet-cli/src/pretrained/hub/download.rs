//! Downloading into the cache.

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gannet_fs::Draft;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{Repository, gather, home, is_plain, path_variable, variable};

const MAX_REDIRECTS: u32 = 8;

/// Brings the files of the repository's revision into the cache, and returns their folder.
pub(super) fn update(repository: &Repository, further: &[&str]) -> Result<PathBuf> {
    let client = Client::new(repository)?;
    let missing = || format!("{} has no such model or revision, or it has no config.json", client.endpoint);
    let commit = client.describe(repository.revision, "config.json")?.with_context(missing)?.commit;
    let snapshot = repository.snapshot(&commit);
    gather(&snapshot, further, &mut |file| {
        let link = snapshot.join(file);
        Ok(link.is_file() || client.fetch(&commit, file, &link).with_context(|| file.to_owned())?)
    })?;
    // The branch moves last, so that it never names a snapshot with files missing.
    let reference = repository.reference();
    if commit != repository.revision && !fs::read_to_string(&reference).is_ok_and(|old| old == commit) {
        replace(&reference, |file| Ok(file.write_all(commit.as_bytes())?))?;
    }
    Ok(snapshot)
}

struct Client<'a> {
    repository: &'a Repository<'a>,
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

/// What the hub says of a file.
struct Description {
    commit: String,
    hash: String,
    len: Option<u64>,
}

impl<'a> Client<'a> {
    fn new(repository: &'a Repository) -> Result<Self> {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let patience = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u16>().ok());
        let patience = Some(Duration::from_secs(patience.unwrap_or(30).max(1).into()));
        let config = Agent::config_builder()
            .tls_config(with_cryptography(tls)?)
            .user_agent(concat!("gannet/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_per_read(patience);
        let saved =
            || fs::read_to_string(path_variable(&["HF_TOKEN_PATH"]).or_else(|| Some(home()?.join("token")))?).ok();
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved);
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Ok(Self {
            repository,
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
        })
    }

    fn url(&self, revision: &str, file: &str) -> String {
        format!("{}/{}/resolve/{}/{file}", self.endpoint, self.repository.name, revision.replace('/', "%2F"))
    }

    /// The answer, or `None` if there is no such file.
    fn ask(&self, method: Method, url: &str, redirects: u32) -> Result<Option<Response<Body>>> {
        let mut request = Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let request = request.body(()).context("HF_ENDPOINT or the token is not valid")?;
        let request = self.agent.configure_request(request).max_redirects(redirects).build();
        let response = self.agent.run(request).with_context(|| format!("cannot reach {}", self.endpoint))?;
        let (endpoint, status) = (&self.endpoint, response.status());
        match status.as_u16() {
            200..=399 => Ok(Some(response)),
            404 => Ok(None),
            401 | 403 => {
                bail!("{endpoint} answers {status}: there is no such model, or it needs an HF_TOKEN with access")
            }
            _ => bail!("{endpoint} answers {status}"),
        }
    }

    fn describe(&self, revision: &str, file: &str) -> Result<Option<Description>> {
        let mut url = self.url(revision, file);
        for _ in 0..=MAX_REDIRECTS {
            let Some(response) = self.ask(Method::HEAD, &url, 0)? else { return Ok(None) };
            let header = |name: &str| response.headers().get(name)?.to_str().ok();
            // A path leads to a renamed model. A whole URL leads to storage, and the hub has then said what is there.
            if let Some(path) = header("location").filter(|path| path.starts_with('/') && !path.starts_with("//")) {
                url = self.endpoint.split('/').take(3).collect::<Vec<_>>().join("/") + path;
                continue;
            }
            let name = |text: Option<&str>| {
                let name = text?.trim_start_matches("W/").trim_matches('"');
                (is_plain(name) && !name.contains('/')).then(|| name.to_owned())
            };
            let names = name(header("x-repo-commit")).zip(name(header("x-linked-etag").or(header("etag"))));
            let (commit, hash) =
                names.with_context(|| format!("{} does not answer as a model hub does", self.endpoint))?;
            let len = header("x-linked-size").or(header("content-length").filter(|_| response.status().is_success()));
            return Ok(Some(Description { commit, hash, len: len.and_then(|len| len.parse().ok()) }));
        }
        bail!("{} redirects more than {MAX_REDIRECTS} times", self.endpoint)
    }

    /// Makes `link` lead to the content of `file`, if there is such a file.
    fn fetch(&self, commit: &str, file: &str, link: &Path) -> Result<bool> {
        let Some(Description { hash, len, .. }) = self.describe(commit, file)? else { return Ok(false) };
        let blob = self.repository.folder.join("blobs").join(&hash);
        if !blob.is_file() {
            // A link whose content has left the cache's shared store.
            if blob.is_symlink() {
                fs::remove_file(&blob).with_context(|| blob.display().to_string())?;
            }
            let response = self.ask(Method::GET, &self.url(commit, file), MAX_REDIRECTS)?.context("it has gone")?;
            let progress = progress(file, len)?;
            replace(&blob, |target| {
                let body =
                    io::Read::take(response.into_body().into_reader(), len.unwrap_or(u64::MAX).saturating_add(1));
                let mut body = io::BufReader::with_capacity(1 << 20, progress.wrap_read(body));
                let received = io::copy(&mut body, target).context("the download broke off")?;
                ensure!(len.is_none_or(|len| len == received), "the download is not of the announced size");
                Ok(())
            })?;
            progress.finish();
        }
        link.parent().map_or(Ok(()), fs::create_dir_all)?;
        #[cfg(unix)]
        {
            let up = "../".repeat(file.split('/').count() + 1);
            if std::os::unix::fs::symlink(format!("{up}blobs/{hash}"), link).is_ok() {
                return Ok(true);
            }
        }
        // Another program may just have made the link. Where there can be none, the snapshot holds the content itself.
        if !link.is_file() {
            fs::rename(&blob, link).with_context(|| link.display().to_string())?;
        }
        Ok(true)
    }
}

/// A bar on a terminal, and otherwise one line.
fn progress(file: &str, len: Option<u64>) -> Result<ProgressBar> {
    if !io::stderr().is_terminal() {
        let size = len.map(|len| format!(" ({})", HumanBytes(len))).unwrap_or_default();
        let _ = writeln!(io::stderr(), "downloading {file}{size}");
    }
    let style = ProgressStyle::with_template("{msg:24} {bar:24} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    Ok(len.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style).with_message(file.to_owned()))
}

/// Makes `path` in one step, so that other programs and later runs never find a part of it.
fn replace(path: &Path, write: impl FnOnce(&mut Draft) -> Result<()>) -> Result<()> {
    let attempt = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut draft = Draft::new(path)?;
        write(&mut draft)?;
        anyhow::Ok(draft.finish()?.commit()?)
    };
    attempt().with_context(|| path.display().to_string())
}

/// Graviola builds without a C compiler, but only for these processors, and panics on those that are too old.
fn with_cryptography(tls: ureq::tls::TlsConfigBuilder) -> Result<TlsConfig> {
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
    bail!("downloads are not supported on this processor; fetch the model with `hf download`")
}
