//! Downloading one file's content: resumed, checked against its hash, and by one process at a time.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use gannet_core::{Error, ErrorKind, Result};
use same_file::Handle;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::Download;
use super::cache::make_folder_of;
use super::client::{Client, Description, Failure, header, retry};
use crate::errors::fault;
use crate::hex::hex;

const CHUNK_BYTES: usize = 1 << 20;
const SHA1_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;

/// Makes sure that `blob` has the content of `file`.
pub(super) fn download(
    client: &Client,
    commit: &str,
    file: &str,
    description: &Description,
    blob: &Path,
) -> Result<()> {
    let unwritable = |cause| fault(ErrorKind::Io, blob, cause);
    let Some(mut partial) = Partial::claim(blob).map_err(unwritable)? else { return Ok(()) };
    let mut transfer = Transfer { client, commit, file, total: description.len, furthest: 0 };
    // What an earlier run has left may be damaged, so a wrong hash earns one more try.
    for _ in 0..2 {
        retry(|| transfer.append_rest(&mut partial))?;
        if partial.has_hash(&description.hash).map_err(unwritable)? {
            let received = partial.len().map_err(unwritable)?;
            client.report(Download { file, received, total: Some(received) });
            return partial.file.sync_all().and_then(|()| fs::rename(&partial.path, blob)).map_err(unwritable);
        }
        partial.file.set_len(0).map_err(unwritable)?;
    }
    Err(client.failure(format_args!("sends a {file} that does not have the hash {}", description.hash)))
}

/// The part of a blob that has arrived. It is its own lock, which the system releases if the process dies.
struct Partial {
    file: File,
    path: PathBuf,
}

impl Partial {
    /// Waits for any other process that is downloading `blob`. `None` if the blob is then there.
    fn claim(blob: &Path) -> io::Result<Option<Self>> {
        // Hugging Face's tools write `HASH.incomplete` under another lock.
        let path = blob.with_added_extension("gannet.incomplete");
        while !blob.is_file() {
            make_folder_of(&path)?;
            let file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
            file.lock()?;
            // While this one waited, the file may have been renamed or deleted.
            if is_at(&file, &path) {
                let partial = Self { file, path: path.clone() };
                // Dropping it removes the empty file.
                return Ok(if blob.is_file() { None } else { Some(partial) });
            }
        }
        Ok(None)
    }

    fn len(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    /// The hub names a large file by its SHA-256, and a small one as git does. A name of another form cannot be checked.
    fn has_hash(&mut self, hash: &str) -> io::Result<bool> {
        let found = match (hash.len(), hash.bytes().all(|digit| digit.is_ascii_hexdigit())) {
            (SHA256_DIGITS, true) => self.digest(Sha256::new())?,
            (SHA1_DIGITS, true) => self.digest(Sha1::new_with_prefix(format!("blob {}\0", self.len()?)))?,
            _ => return Ok(true),
        };
        Ok(found.eq_ignore_ascii_case(hash))
    }

    fn digest(&mut self, mut hasher: impl Digest) -> io::Result<String> {
        let mut chunk = vec![0; CHUNK_BYTES];
        self.file.rewind()?;
        loop {
            match self.file.read(&mut chunk)? {
                0 => return Ok(hex(&hasher.finalize())),
                len => hasher.update(&chunk[..len]),
            }
        }
    }
}

/// What has arrived stays for the next run, unless that is nothing.
impl Drop for Partial {
    fn drop(&mut self) {
        if self.len().is_ok_and(|len| len == 0) && is_at(&self.file, &self.path) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    let own = file.try_clone().and_then(Handle::from_file);
    own.is_ok_and(|own| Handle::from_path(path).is_ok_and(|named| own == named))
}

struct Transfer<'a> {
    client: &'a Client<'a>,
    commit: &'a str,
    file: &'a str,
    total: Option<u64>,
    /// The most bytes that there have been. A try that passes it has made progress.
    furthest: u64,
}

impl Transfer<'_> {
    fn append_rest(&mut self, partial: &mut Partial) -> Result<(), Failure> {
        let Partial { file, path } = partial;
        let unwritable = |cause| fault(ErrorKind::Io, path, cause);
        let mut received = file.metadata().map_err(unwritable)?.len();
        if Some(received) == self.total {
            return Ok(());
        }
        self.furthest = self.furthest.max(received);
        let response = self.client.get(self.commit, self.file, received)?;
        let range = header(&response, "content-range");
        let goes_on =
            response.status() == 206 && range.is_some_and(|range| range.starts_with(&format!("bytes {received}-")));
        if !goes_on {
            received = 0;
            file.set_len(0).map_err(unwritable)?;
            if response.status() != 200 {
                return Err(Failure::Transient(self.broken("it cannot be resumed"), None));
            }
        }
        file.seek(io::SeekFrom::Start(received)).map_err(unwritable)?;
        let mut body = response.into_body().into_reader();
        let mut chunk = vec![0; CHUNK_BYTES];
        let cause = loop {
            match body.read(&mut chunk) {
                Ok(0) if self.total.is_none_or(|total| total == received) => return Ok(()),
                Ok(0) => break "it ended early".to_owned(),
                Ok(len) if self.total.is_some_and(|total| received + len as u64 > total) => {
                    file.set_len(0).map_err(unwritable)?;
                    return Err(self.broken("it is longer than was announced").into());
                }
                Ok(len) => {
                    file.write_all(&chunk[..len]).map_err(unwritable)?;
                    received += len as u64;
                }
                Err(cause) => break cause.to_string(),
            }
            if Some(received) != self.total {
                self.client.report(Download { file: self.file, received, total: self.total });
            }
        };
        let error = self.broken(&cause);
        if received <= self.furthest {
            return Err(Failure::Transient(error, None));
        }
        self.furthest = received;
        Err(Failure::Partial(error))
    }

    fn broken(&self, cause: &str) -> Error {
        self.client.failure(format_args!("broke off the download of {}: {cause}", self.file))
    }
}
