//! Translates every WGSL file in a folder, as `GANNET_DUMP_KERNELS` saves them, for Metal and for DirectX.

use std::error::Error;
use std::process::ExitCode;

use naga::back::{hlsl, msl};
use naga::valid::{ValidationFlags, Validator};

fn translate(source: &str) -> Result<(), Box<dyn Error>> {
    let module = naga::front::wgsl::parse_str(source)?;
    let validated =
        |capabilities| Validator::new(ValidationFlags::all(), capabilities).validate(&module).map_err(Box::new);
    let metal = msl::Options { lang_version: (2, 4), ..Default::default() };
    let info = validated(msl::supported_capabilities())?;
    msl::write_string(&module, &info, &metal, &Default::default())?;
    // DirectX offers wgpu no cooperative matrices.
    if source.contains("enable wgpu_cooperative_matrix") {
        return Ok(());
    }
    let direct = hlsl::Options { shader_model: hlsl::ShaderModel::V6_0, ..Default::default() };
    let info = validated(hlsl::supported_capabilities())?;
    hlsl::Writer::new(String::new(), &direct, &Default::default()).write(&module, &info, None)?;
    Ok(())
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let folder = std::env::args_os().nth(1).ok_or("usage: gannet-shaders FOLDER")?;
    let (mut translated, mut tried, mut with_f64) = (0, 0, 0);
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        let source = std::fs::read_to_string(&path)?;
        // Neither offers `f64` to wgpu, so such a kernel is never made for them.
        if source.starts_with("enable wgpu_f64") {
            with_f64 += 1;
            continue;
        }
        tried += 1;
        match translate(&source) {
            Ok(()) => translated += 1,
            Err(cause) => println!("{}: {cause:?}", path.display()),
        }
    }
    println!("left out {with_f64} kernels that use f64\ntranslated {translated} of {tried}");
    Ok(if tried > 0 && translated == tried { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
