//! The command's limits in `docs/limits.md`. Those of pretrained models' files are in `models`.

use std::fs::File;

use crate::train::TINY;
use crate::{Folder, assert_refused};

#[test]
fn a_text_is_bounded_in_size_and_in_its_alphabet() {
    let folder = Folder::new();
    File::create(folder.0.path().join("long")).unwrap().set_len((1 << 30) + 1).unwrap();
    folder.refuses("train long", "limit of 1 GiB");
    folder.write("varied", ('\u{10000}'..).take(65_537).collect::<String>());
    folder.refuses("train varied", "65537 different characters");
}

#[test]
fn every_number_has_a_range() {
    let folder = Folder::new();
    for (flags, most) in [
        (&["train --layers", "train --heads"][..], 1024u64),
        (&["train --width"], 65_536),
        (&["train --context", "train --batch"], 1 << 20),
        (&["train --steps", "train --warm-up", "train --save-every"], 1 << 40),
        (&["train --rate"], 10),
        (&["train --decay"], 100),
        (&["train --clip"], 1_000_000_000),
        (&["generate . --tokens"], 1 << 30),
        (&["generate . --temperature"], 1000),
    ] {
        flags.iter().for_each(|flag| folder.refuses(&format!("{flag} {}", most + 1), &format!(" to {most}\n")));
    }
    folder.refuses("train --beta1 1", " to 0.999999\n");
    folder.refuses("train --beta2 1", " to 0.999999\n");
    assert_refused(folder.command(&format!("train {TINY}")).env("GANNET_THREADS", "257"), "from 1 to 256");
}

#[test]
#[cfg(feature = "hub")]
fn a_download_follows_eight_redirects() {
    use std::io::{BufRead, BufReader, Write};

    let outcome = |redirects: usize| {
        let hub = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (folder, address) = (Folder::new(), hub.local_addr().unwrap());
        std::thread::spawn(move || {
            for (number, stream) in hub.incoming().flatten().enumerate() {
                assert!(BufReader::new(&stream).lines().any(|line| line.unwrap().is_empty()));
                let is_moved = number % (redirects + 1) < redirects;
                let answer = if is_moved { "302 Found\r\nlocation: /moved" } else { "404 Not Found" };
                write!(&stream, "HTTP/1.1 {answer}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n").unwrap();
            }
        });
        // Neither the user's token nor a proxy may take part.
        let mut command = folder.command("generate me/tiny");
        command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name.eq_ignore_ascii_case("SystemRoot")));
        command.env("HF_ENDPOINT", format!("http://{address}")).env("HF_HOME", folder.0.path());
        String::from_utf8(command.output().unwrap().stderr).unwrap()
    };
    let (eight, nine) = (outcome(8), outcome(9));
    if eight.contains("not supported on this processor") {
        return eprintln!("skipped: this processor cannot download");
    }
    assert!(eight.contains("has no such model") && nine.contains("more than 8 times"), "{eight}{nine}");
}
