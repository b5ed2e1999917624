//! Downloads, from a hub of the test's own.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use serde_json::json;
use sha2::{Digest, Sha256};

use super::tiny;
use crate::Folder;

const WEIGHTS: &str = "model.safetensors";

/// What goes wrong with one download of the weights.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    TooManyRequests,
    AsksForALongPause,
    Forbidden,
    BrokenOff,
    IgnoresRange,
    Damaged,
    Slow,
}

#[derive(Default)]
struct State {
    /// For the next downloads, the first last.
    faults: Vec<Fault>,
    /// The byte from which each download of the weights was asked for.
    starts: Vec<usize>,
    saw_token: bool,
    /// The model's further files.
    others: BTreeMap<String, Vec<u8>>,
}

/// It has the one model `me/tiny`.
struct Hub {
    folder: Folder,
    address: String,
    state: Arc<Mutex<State>>,
}

fn answer(mut stream: TcpStream, state: &Mutex<State>) {
    let request: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| request.iter().find_map(|line| line.strip_prefix(name));
    let [method, path] = [0, 1].map(|word| request[0].split(' ').nth(word).unwrap());
    let name = path.rsplit('/').next().unwrap();
    let file = if name == "tokenizer.json" { tiny(name) } else { tiny("llama").join(name) };
    let mut content = fs::read(file).ok().filter(|_| path.starts_with("/me/tiny/")).unwrap_or_default();
    let others = state.lock().unwrap().others.clone();
    if path == "/api/models/me/tiny/revision/main" {
        content = json!({"siblings": others.keys().map(|name| json!({"rfilename": name})).collect::<Vec<_>>()})
            .to_string()
            .into();
    } else if let Some(other) = path.splitn(6, '/').nth(5).and_then(|file| others.get(file)) {
        content = other.clone();
    }
    let hash: String = Sha256::digest(&content).iter().map(|byte| format!("{byte:02x}")).collect();
    let mut start = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    let mut fault = None;
    state.lock().unwrap().saw_token |= header("authorization: ").is_some();
    if method == "GET" && name == WEIGHTS {
        let mut state = state.lock().unwrap();
        state.starts.push(start);
        fault = state.faults.pop();
    }
    let mut end = content.len();
    match fault {
        Some(Fault::BrokenOff) => end = start + 1000,
        Some(Fault::IgnoresRange) => start = 0,
        Some(Fault::Damaged) => content[end - 1] ^= 1,
        Some(Fault::Slow) => std::thread::sleep(std::time::Duration::from_millis(500)),
        _ => {}
    }
    let status = match fault {
        Some(Fault::TooManyRequests) => "429 Too Many Requests\r\nretry-after: 0".into(),
        Some(Fault::AsksForALongPause) => "429 Too Many Requests\r\nretry-after: 301".into(),
        Some(Fault::Forbidden) => "403 Forbidden".into(),
        _ if content.is_empty() => "404 Not Found".into(),
        _ if start > 0 => {
            format!("206 Partial Content\r\ncontent-range: bytes {start}-{}/{}", content.len() - 1, content.len())
        }
        _ => "200 OK".to_owned(),
    };
    let about = format!("x-repo-commit: c0ffee\r\netag: \"{hash}\"\r\ncontent-length: {}", content.len() - start);
    let head = format!("HTTP/1.1 {status}\r\nconnection: close\r\n{about}\r\n\r\n");
    let _ = stream.write_all(&[head.as_bytes(), if method == "GET" { &content[start..end] } else { &[] }].concat());
}

impl Hub {
    /// `None`, with a note, where nothing can be downloaded.
    fn start() -> Option<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            folder: Folder::new(),
            address: format!("http://{}", listener.local_addr().unwrap()),
            state: Arc::default(),
        };
        let state = hub.state.clone();
        std::thread::spawn(move || {
            std::thread::scope(|scope| {
                listener.incoming().flatten().for_each(|stream| drop(scope.spawn(|| answer(stream, &state))))
            });
        });
        let refusal = String::from_utf8(hub.command("me/other").output().unwrap().stderr).unwrap();
        if refusal.contains("not supported on this processor") {
            eprintln!("skipped: this processor cannot download");
            return None;
        }
        assert!(refusal.contains("no such model") && !hub.folder.at("hub").exists(), "{refusal}");
        Some(hub)
    }

    fn command(&self, model: &str) -> Command {
        let mut command = self.folder.command(&format!("generate {model} --prompt a --tokens 1"));
        // Neither the user's token nor a proxy may take part.
        command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name.eq_ignore_ascii_case("SystemRoot")));
        command.env("HF_ENDPOINT", &self.address).env("HF_HOME", self.folder.0.path());
        command
    }

    /// Whether a run through these `faults` succeeds, its standard error, and where its downloads of the weights start.
    fn run(&self, faults: &[Fault]) -> (bool, String, Vec<usize>) {
        self.state.lock().unwrap().faults = faults.iter().rev().copied().collect();
        let output = self.command("me/tiny").output().unwrap();
        let starts = std::mem::take(&mut self.state.lock().unwrap().starts);
        (output.status.success(), String::from_utf8(output.stderr).unwrap(), starts)
    }

    /// The files of the cache that are no part of a whole model.
    fn litter(&self) -> Vec<PathBuf> {
        fn files(folder: &Path) -> Vec<PathBuf> {
            let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
            paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
        }
        let is_litter = |path: &PathBuf| {
            path.extension().is_some_and(|ending| ["incomplete", "lock", "partial"].iter().any(|bad| ending == *bad))
        };
        files(&self.folder.at("hub")).into_iter().filter(is_litter).collect()
    }
}

#[test]
fn a_download_is_tried_again_and_resumed_even_by_a_later_run() {
    let Some(hub) = Hub::start() else { return };
    let (succeeded, notes, starts) =
        hub.run(&[Fault::TooManyRequests, Fault::BrokenOff, Fault::BrokenOff, Fault::Forbidden]);
    assert!(!succeeded && notes.contains("403") && starts == [0, 0, 1000, 2000], "{notes}{starts:?}");
    assert!(!hub.folder.at("hub/models--me--tiny/refs").exists());
    let (succeeded, notes, starts) = hub.run(&[]);
    assert!(succeeded && notes.contains("downloaded model.safetensors") && starts == [2000], "{notes}{starts:?}");
    assert!(hub.litter().is_empty() && hub.run(&[]).2.is_empty());
    // The cached copy serves when the hub has gone.
    let gone = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    assert!(hub.command("me/tiny").env("HF_ENDPOINT", format!("http://{gone}")).output().unwrap().status.success());
}

#[test]
fn a_file_with_the_wrong_hash_never_enters_the_cache() {
    let Some(hub) = Hub::start() else { return };
    let (succeeded, notes, _) = hub.run(&[Fault::Damaged, Fault::Damaged]);
    assert!(!succeeded && notes.contains("does not have the hash") && hub.litter().is_empty(), "{notes}");
    let (succeeded, _, starts) = hub.run(&[Fault::TooManyRequests; 9]);
    assert!(!succeeded && starts.len() == 6 && hub.litter().is_empty());
    let (succeeded, _, starts) = hub.run(&[Fault::Damaged, Fault::BrokenOff, Fault::IgnoresRange]);
    assert!(succeeded && starts == [0, 0, 1000], "{starts:?}");
}

#[test]
fn a_pause_of_over_five_minutes_is_not_waited_for() {
    let Some(hub) = Hub::start() else { return };
    let (succeeded, notes, starts) = hub.run(&[Fault::AsksForALongPause]);
    assert!(!succeeded && notes.contains("429") && starts == [0], "{notes}{starts:?}");
}

#[test]
fn processes_that_want_the_same_file_download_it_once() {
    let Some(hub) = Hub::start() else { return };
    hub.state.lock().unwrap().faults = vec![Fault::Slow];
    let children =
        [(); 3].map(|()| hub.command("me/tiny").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    for output in children.map(|child| child.wait_with_output().unwrap()) {
        assert!(output.status.success(), "{output:?}");
    }
    assert!(hub.state.lock().unwrap().starts == [0] && hub.litter().is_empty());
}

#[test]
fn the_users_token_can_be_kept_back() {
    let Some(hub) = Hub::start() else { return };
    hub.folder.write("token", "made-up");
    for (variables, is_sent) in
        [(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), ("HF_TOKEN", "made-up")][..], false), (&[], true)]
    {
        assert!(hub.command("me/tiny").envs(variables.iter().copied()).output().unwrap().status.success());
        assert_eq!(hub.state.lock().unwrap().saw_token, is_sent);
    }
}

#[test]
fn a_gguf_file_is_found_by_its_name_or_its_quantisation() {
    let Some(hub) = Hub::start() else { return };
    let source = super::gguf::with_wide_model();
    source.run("quantize model --out small.gguf");
    fs::create_dir(source.at("parts")).unwrap();
    gannet::io::Gguf::load(source.at("small.gguf"))
        .unwrap()
        .save_split(source.at("parts/tiny-Q4_K_M"), 20_000)
        .unwrap();
    let parts = fs::read_dir(source.at("parts"))
        .unwrap()
        .map(|entry| format!("parts/{}", entry.unwrap().file_name().display()));
    let mut files: BTreeMap<_, _> =
        parts.chain(["small.gguf".into()]).map(|name| (name.clone(), source.read(&name))).collect();
    files.extend(["mmproj-Q4_K_M.gguf", "tiny-IQ4_K_M.gguf"].map(|name| (name.into(), b"another".to_vec())));
    assert!(files.len() > 4);
    hub.state.lock().unwrap().others = files;

    let expected = source.run("generate small.gguf --prompt a --tokens 1");
    for is_offline in ["0", "1"] {
        for model in ["me/tiny:q4_k_m", "me/tiny:small.gguf@main", "me/tiny@main:small.gguf", "me/tiny/small.gguf"] {
            let output = hub.command(model).env("HF_HUB_OFFLINE", is_offline).output().unwrap();
            assert_eq!(output.stdout, expected.as_bytes(), "{model}: {}", String::from_utf8_lossy(&output.stderr));
        }
    }
    crate::assert_refused(
        &mut hub.command("me/tiny:Q8_0"),
        "no GGUF file for Q8_0, but these: parts/tiny-Q4_K_M-00001-of",
    );
    crate::assert_refused(&mut hub.command("me/tiny:../small.gguf"), "no such file");
    assert!(hub.state.lock().unwrap().starts.is_empty());
}
