//! Random programs with state, compiled for the device, against eager ones on the CPU.

use std::ops::Range;

use gannet::{Device, Dtype, Result, Var, compile};

use crate::programs::{assert_close, random_program};
use crate::support::{has_f64, random};

fn check(seeds: Range<u64>) -> Result<()> {
    let device = device!(Ok(()));
    if !has_f64(device) {
        eprintln!("skipped: the programs cast to f64, which the device lacks");
        return Ok(());
    }
    for seed in seeds {
        let n = [3, 18, 33][seed as usize % 3];
        let draw = |number, device| random(&[n, n], Dtype::F32, 10 * seed + number).to(device).unwrap();
        let [here, there] = [Device::Cpu, device].map(|device| [0, 1].map(|number| Var::new(draw(number, device))));
        let compiled = compile(|inputs| random_program(seed, inputs, &there, true));
        for call in [2, 4, 6] {
            let found = compiled.call(&[&draw(call, device), &draw(call + 1, device).t()?])?;
            let inputs = [draw(call, Device::Cpu), draw(call + 1, Device::Cpu).t()?];
            assert_close(&found, &random_program(seed, &inputs.each_ref(), &here, true)?, seed)?;
            assert_close(&there.each_ref().map(Var::get), &here.each_ref().map(Var::get), seed)?;
        }
    }
    Ok(())
}

#[test]
fn a_few_random_programs_agree() -> Result<()> {
    check(0..8)
}

#[test]
#[ignore = "slow on a software device"]
fn many_random_programs_agree() -> Result<()> {
    check(8..80)
}
