//! What `train` may replace.

use std::fs;

use gannet::io::{Archive, Checkpoint, save_safetensors};
use gannet::{Tensor, Var};

use crate::Folder;
use crate::train::{TINY, interrupted, with_text};

fn names(folder: &Folder) -> Vec<String> {
    let entries = fs::read_dir(&folder.0).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.retain(|name| name != "birds.txt");
    names.sort();
    names
}

#[test]
fn the_default_path_is_never_replaced_unless_it_is_resumed() {
    let (folder, train) = (with_text(), format!("train birds.txt {TINY} --steps 2"));
    folder.write("birds.safetensors", "another program's weights");
    let output = folder.run(&format!("{train} --save-every 1"));
    assert!(output.contains("birds.safetensors exists, so this run saves as birds-2.safetensors"), "{output}");
    let second = folder.read("birds-2.safetensors");
    assert!(folder.run(&format!("{train} --seed 1")).contains("saved birds-3.safetensors"));
    assert!(interrupted(&folder, TINY, || {}).ends_with("--resume birds-4.safetensors\n"));
    assert!(folder.read("birds.safetensors").starts_with(b"another") && folder.read("birds-2.safetensors") == second);

    folder.run("train birds.txt --resume birds-2.safetensors --steps 3");
    assert!(folder.read("birds-2.safetensors") != second && names(&folder).len() == 4);
}

#[test]
fn out_replaces_only_a_checkpoint_of_train_or_an_empty_file() -> gannet::Result<()> {
    let (folder, train) = (with_text(), format!("train birds.txt {TINY} --steps 2"));
    let x = Tensor::scalar(1f32)?;
    folder.write("notes", "words");
    save_safetensors(folder.0.path().join("weights"), &Archive::from_iter([("x", x.clone())]))?;
    Checkpoint::save(folder.0.path().join("library"), &Var::new(x), &[])?;
    for name in ["notes", "weights", "library"] {
        let old = folder.read(name);
        folder.refuses(&format!("{train} --out {name}"), "not a checkpoint of `gannet train`");
        assert!(folder.read(name) == old);
    }
    folder.write("empty", "");
    folder.run(&format!("{train} --out empty"));
    let first = folder.read("empty");
    folder.run(&format!("{train} --out empty --seed 1 --save-every 1"));
    assert!(!first.is_empty() && folder.read("empty") != first);
    assert_eq!(names(&folder), ["empty", "library", "notes", "weights"]);
    Ok(())
}

#[test]
fn a_run_that_is_cut_short_leaves_another_runs_checkpoint() {
    let folder = with_text();
    folder.run(&format!("train birds.txt {TINY} --steps 2 --out best"));
    fs::copy(folder.0.path().join("best"), folder.0.path().join("copy")).unwrap();
    let best = folder.read("best");
    for (flags, beside) in
        [(TINY, "best-2"), (&format!("{TINY} --save-every 1"), "best-3"), ("--resume copy", "best-4")]
    {
        let said = interrupted(&folder, &format!("{flags} --out best"), || {});
        assert!(said.ends_with(&format!("gannet train --resume {beside} --out best\n")), "{said}");
        assert!(folder.read("best") == best && folder.read("copy") == best);
    }
    let output = folder.run(&format!("train birds.txt {TINY} --steps 3 --out best"));
    assert!(output.contains("best is replaced when this run has finished") && folder.read("best") != best, "{output}");
}

#[test]
fn a_checkpoint_that_appears_during_a_run_is_left_too() {
    let finished = with_text();
    finished.run(&format!("train birds.txt {TINY} --steps 2"));
    let finished = finished.read("birds.safetensors");
    for flags in ["", "--out birds.safetensors", "--resume birds.safetensors"] {
        let folder = with_text();
        if flags.starts_with("--resume") {
            folder.run(&format!("train birds.txt {TINY} --steps 100"));
        }
        let finish = || gannet_fs::replace(&folder.0.path().join("birds.safetensors"), &finished).unwrap();
        let said = interrupted(&folder, &format!("{TINY} {flags}"), finish);
        assert!(
            said.contains("--resume birds-2.safetensors") && folder.read("birds.safetensors") == finished,
            "{said}"
        );
    }
}
