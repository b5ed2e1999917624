//! The choice of a device.

use crate::Folder;

#[test]
fn the_cpu_is_always_listed_and_a_missing_device_is_an_error() {
    let folder = Folder::new();
    assert!(folder.run("devices").starts_with("cpu "));
    folder.refuses("train --device gpu:200", "gpu:200 is not available");
    folder.refuses("train --device cuda:200", "cuda:200 is not available");
    folder.refuses("generate model.safetensors --device tpu", "is not a device");
}

#[cfg(all(feature = "gpu", target_os = "linux"))]
#[test]
fn without_a_driver_the_cpu_still_trains() {
    let folder = crate::train::with_text();
    let without_driver = |arguments: &str| {
        folder
            .command(arguments)
            .env("VK_ICD_FILENAMES", "none.json")
            .env("VK_DRIVER_FILES", "none.json")
            .output()
            .unwrap()
    };
    assert!(!String::from_utf8_lossy(&without_driver("devices").stdout).contains("gpu:"));
    assert!(
        without_driver(&format!("train birds.txt {} --steps 2 --device auto", crate::train::TINY)).status.success()
    );
    assert!(String::from_utf8_lossy(&without_driver("train --device gpu").stderr).contains("is a driver installed?"));
}

#[cfg(feature = "gpu")]
#[test]
fn a_run_on_a_gpu_follows_the_cpus_and_its_checkpoint_moves() {
    use crate::train::{TINY, val_loss, with_text};
    let folder = with_text();
    if !folder.run("devices").contains("gpu:0") {
        return eprintln!("skipped: there is no GPU adapter");
    }
    let losses = |flags: &str| {
        let output = folder.run(&format!("train birds.txt {TINY} --steps 20 --warm-up 2 --rate 0.01 {flags}"));
        let loss = |line: &str| line.split_once("  loss ")?.1.split(' ').next()?.parse::<f64>().ok();
        output.lines().filter_map(loss).chain([val_loss(&output)]).collect::<Vec<_>>()
    };
    let expected = losses("--out cpu.safetensors");
    assert!(expected.len() == 21 && expected[19] < expected[0] - 0.1, "{expected:?}");
    for flags in ["--device gpu --eager", "--device gpu --out gpu.safetensors"] {
        let found = losses(flags);
        assert!(
            found.len() == 21 && found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-3),
            "{found:?} {expected:?}"
        );
    }
    let resumed = |from: &str, to: &str| {
        val_loss(&folder.run(&format!("train birds.txt --resume {from}.safetensors --steps 25 --device {to}")))
    };
    assert!((resumed("cpu", "gpu") - resumed("gpu", "cpu")).abs() < 1e-3);
    let greedy =
        |device: &str| folder.run(&format!("generate gpu.safetensors --tokens 12 --temperature 0 --device {device}"));
    assert_eq!(greedy("gpu"), greedy("cpu"));
}
