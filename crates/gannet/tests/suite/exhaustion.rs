//! A full disk, a read-only folder and a memory cap. Limits hold for a whole process, so each test runs in its own.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use gannet::io::{self, Archive, Checkpoint};
use gannet::*;
use tempfile::tempdir;

const IN_CHILD: &str = "GANNET_TEST_CHILD";
const NOBODY: u32 = 65_534;

/// Runs the calling test again after the shell commands `limits`, and there calls `test`. Root may write anywhere, so
/// it hands the test to another user.
fn under(limits: &str, test: fn() -> Result<()>) -> Result<()> {
    if std::env::var_os(IN_CHILD).is_some() {
        return test();
    }
    let folder = tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
    // A file that this process had opened to write could still be open in another test's child, and then cannot run.
    let program = folder.path().join("suite");
    assert!(Command::new("cp").arg(std::env::current_exe().unwrap()).arg(&program).status().unwrap().success());
    fs::set_permissions(&program, Permissions::from_mode(0o755)).unwrap();
    let mut command = Command::new("sh");
    command.args(["-ec", &format!("{limits}\nexec ./suite --exact {}", std::thread::current().name().unwrap())]);
    command.current_dir(&folder).env("TMPDIR", folder.path()).env(IN_CHILD, "1").env("GANNET_THREADS", "1");
    if fs::metadata(&folder).unwrap().uid() == 0 {
        command.uid(NOBODY).gid(NOBODY);
    }
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains(" 1 passed"), "{}: {said}", output.status);
    Ok(())
}

/// Saves a tensor into a folder, as `file` unless it is cut into shards.
type Writer = fn(&Path, &Tensor) -> Result<()>;

fn archive(x: &Tensor) -> Result<Archive> {
    Ok(Archive::from_iter([("first", x.sum(None, false)?), ("second", x.clone())]))
}

#[cfg(feature = "onnx")]
fn export(folder: &Path, x: &Tensor, external_above: usize) -> Result<()> {
    onnx::Export::function(|y| Ok(vec![y[0].add(x)?]), &[x]).external_above(external_above).save(folder.join("file"))
}

const WRITERS: &[(&str, Writer)] = &[
    ("save_safetensors", |folder, x| io::save_safetensors(folder.join("file"), &archive(x)?)),
    ("save_safetensors_sharded", |folder, x| io::save_safetensors_sharded(folder, &archive(x)?, 4)),
    ("save_npy", |folder, x| io::save_npy(folder.join("file"), x)),
    ("save_npz", |folder, x| io::save_npz(folder.join("file"), &archive(x)?)),
    ("save_npz_compressed", |folder, x| io::save_npz_compressed(folder.join("file"), &archive(x)?)),
    ("Checkpoint::save", |folder, x| Checkpoint::save(folder.join("file"), &Var::new(x.clone()), &[])),
    #[cfg(feature = "onnx")]
    ("Export::save", |folder, x| export(folder, x, usize::MAX)),
    #[cfg(feature = "onnx")]
    ("Export::save", |folder, x| export(folder, x, 0)),
];

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[track_caller]
fn assert_fails(result: Result<()>, op: &str, folder: &Path, cause: &str) {
    let error = result.expect_err(op);
    let is_clear = error.message().contains(folder.to_str().unwrap()) && error.message().contains(cause);
    assert!((error.kind(), error.op()) == (ErrorKind::Io, op) && is_clear, "{error:?}");
}

#[test]
fn a_disk_that_fills_up_keeps_the_old_files_and_no_others() -> Result<()> {
    under("trap '' XFSZ; ulimit -f 16", || {
        for &(op, write) in WRITERS {
            let folder = tempdir().unwrap();
            write(folder.path(), &randn_f32(&[300], 0)?)?;
            let old = contents(folder.path());
            assert_fails(write(folder.path(), &randn_f32(&[30_000], 1)?), op, folder.path(), "too large");
            assert!(contents(folder.path()) == old, "{op}");
        }
        Ok(())
    })
}

/// Here the failure comes only when the buffer is flushed.
#[test]
#[cfg(target_os = "linux")]
fn a_disk_that_is_full_refuses_the_smallest_file() -> Result<()> {
    under("", || {
        for &(op, write) in WRITERS {
            let folder = tempdir().unwrap();
            for name in ["file", "model.safetensors.index.json"] {
                std::os::unix::fs::symlink("/dev/full", folder.path().join(name)).unwrap();
            }
            assert_fails(write(folder.path(), &randn_f32(&[300], 0)?), op, folder.path(), "No space left");
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 2, "{op}");
        }
        Ok(())
    })
}

#[test]
fn a_read_only_folder_is_read_and_not_written() -> Result<()> {
    under("", || {
        for &(op, write) in WRITERS {
            let folder = tempdir().unwrap();
            write(folder.path(), &randn_f32(&[300], 0)?)?;
            let old = contents(folder.path());
            fs::set_permissions(&folder, Permissions::from_mode(0o555)).unwrap();
            assert_fails(write(folder.path(), &randn_f32(&[300], 1)?), op, folder.path(), "Permission denied");
            assert!(contents(folder.path()) == old, "{op}");
            load(op, folder.path())?;
            fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        }
        Ok(())
    })
}

/// Reads what the writer named `op` left in `folder`.
fn load(op: &str, folder: &Path) -> Result<()> {
    match op {
        "save_safetensors_sharded" => io::load(folder).map(drop),
        #[cfg(feature = "onnx")]
        "Export::save" => onnx::Model::load(folder.join("file")).map(drop),
        _ => io::load(folder.join("file")).map(drop),
    }
}

/// Only Linux enforces `ulimit -v`.
#[cfg(target_os = "linux")]
mod memory {
    use gannet::nn::{Linear, Module};
    use gannet::optim::Lbfgs;

    use super::*;

    /// With one arena, glibc keeps no address space in reserve for each thread.
    const CAP: &str = "export MALLOC_ARENA_MAX=1; ulimit -v 400000";
    /// Elements in 4 MiB.
    const LARGE: usize = 1 << 20;

    /// Takes all the memory, and gives it back piece by piece until `job` succeeds. Each failure must say why, and
    /// leave `state` as it was.
    fn squeeze(name: &str, state: &dyn Module, job: impl Fn() -> Result<()>) -> Result<()> {
        let totals = || {
            let total = |(_, var): &(String, Var)| var.get().detach().sum(None, false)?.item::<f64>();
            state.named_state().iter().map(total).collect::<Result<Vec<_>>>()
        };
        let before = totals()?;
        // Rust aborts if a small allocation fails, so these leave holes in the heap that no tensor can fill.
        let mut crumbs: Vec<_> = (0..128).map(|_| std::hint::black_box(vec![1u8; 100 << 10])).collect();
        let mut ballast = Vec::with_capacity(1000);
        ballast.extend(std::iter::from_fn(|| Tensor::empty(&[LARGE], Dtype::F32).ok()));
        crumbs.iter_mut().step_by(2).for_each(|crumb| *crumb = Vec::new());
        for failures in 0.. {
            let Err(error) = job() else {
                assert!(failures > 0, "{name} needs no memory");
                break;
            };
            assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{name}: {error}");
            assert!(ballast.pop().is_some(), "{name}: {error}");
            release_memory();
            assert_eq!(totals()?, before, "{name}: {error}");
        }
        drop(ballast);
        release_memory();
        Ok(())
    }

    #[test]
    fn ops_and_training_fail_cleanly_and_work_once_there_is_room() -> Result<()> {
        under(CAP, || {
            let (x, generator) = (randn_f32(&[2, LARGE], 0)?, Generator::new(0));
            squeeze("zeros", &generator, || x.zeros_like().map(drop))?;
            squeeze("to_vec", &generator, || x.to_vec_f32().map(drop))?;
            squeeze("sort", &generator, || x.sort(-1, false).map(drop))?;

            let (x, model) = (randn_f32(&[2, 1024], 0)?, Linear::new(1024, 2048, &generator)?);
            let loss = |x: &Tensor| model.forward(x)?.tanh()?.square()?.mean(None, false);
            let optimizer = AdamW::options(0.01).clip(1.0).accumulating(true).build(&model)?;
            let state = (&model, &optimizer);
            squeeze("accumulate", &state, || optimizer.accumulate(loss(&x)?).map(drop))?;
            squeeze("step", &state, || optimizer.step(loss(&x)?).map(drop))?;
            let step = compile(|batch| Ok(vec![optimizer.step(loss(batch[0])?)?]));
            squeeze("compiled step", &state, || step.call(&[&x]).map(drop))?;
            assert_eq!(optimizer.steps()?.item::<i64>()?, 2);
            let lbfgs = Lbfgs::options().iterations(1).history(1).line_search(false).build(&model)?;
            squeeze("Lbfgs", &model, || lbfgs.step(|| loss(&x)).map(drop))
        })
    }

    #[test]
    fn files_fail_cleanly_and_load_once_there_is_room() -> Result<()> {
        under(CAP, || {
            let (x, folder) = (Tensor::ones(&[2 * LARGE], Dtype::F32)?, tempdir().unwrap());
            let (var, path) = (Var::new(x.zeros_like()?), folder.path().join("file"));
            for &(op, write) in WRITERS {
                write(folder.path(), &x)?;
                squeeze(op, &var, || load(op, folder.path()))?;
            }
            #[cfg(feature = "onnx")]
            {
                let export = onnx::Export::function(|y| Ok(vec![y[0].add(&x)?]), &[&x]);
                squeeze("to_bytes", &var, || export.to_bytes().map(drop))?;
                let bytes = export.to_bytes()?;
                squeeze("from_bytes", &var, || onnx::Model::from_bytes(&bytes, Default::default()).map(drop))?;
            }
            Checkpoint::save(&path, &Var::new(x), &[])?;
            squeeze("restore", &var, || Checkpoint::open(&path)?.restore(&var))
        })
    }
}
