//! What the tracer records, as text.

use gannet::nn::Module;
use gannet::{Dtype, Result, Tensor, Var, scan};
use gannet_core::ir::base::Length;
use gannet_core::ir::{self, Argument, Func, Function, Options, Spec};

fn traced(shape: &[Length], function: &Function) -> Result<Func> {
    let argument = Argument { spec: Spec::packed_open("test", shape, Dtype::F32)?, tracked: false };
    let (trace, outcome) =
        ir::trace(&[argument], Options { obstacles: Some(Default::default()), ..Options::default() }, function);
    outcome.map(|()| trace.func)
}

fn assert_prints(func: &Func, lines: &[&str]) {
    assert_eq!(func.to_string().lines().collect::<Vec<_>>(), lines);
}

#[test]
fn state_comes_in_by_reads_and_goes_out_by_writes_and_switches() -> Result<()> {
    let weight = Var::new(Tensor::ones(&[2], Dtype::F32)?);
    let func = traced(&[2.into()], &|x| {
        let product = x[0].mul(&weight.get())?;
        weight.freeze();
        weight.set(&product.add(&weight.get())?)?;
        Ok(vec![product])
    })?;
    let lines =
        ["%0: f32[2] = input()", "%1: f32[2] = var()", "%2: f32[2] = mul(%0, %1')", "%3: f32[2] = add(%2', %1)"];
    assert_prints(&func, &[&lines[..], &["write(%3)", "switch_off()", "return(%2')"]].concat());
    assert!(weight.is_trainable());
    Ok(())
}

#[test]
fn lengths_stay_formulas_and_dead_code_is_dropped() -> Result<()> {
    let func = traced(&[Length::named("n", 6), 4.into()], &|x| {
        x[0].exp()?;
        Ok(vec![x[0].narrow_dims(0, 1, x[0].dim(0)? - 1)?.flatten()?])
    })?;
    let lines =
        ["%0: f32[n, 4] = input()", "%1: f32[n - 1, 4] = slice(%0)", "%2: f32[4 * n - 4] = reshape(%1)", "return(%2)"];
    assert_prints(&func.returning(&func.results), &lines);
    Ok(())
}

#[test]
fn a_loop_holds_its_body_without_what_no_step_changes() -> Result<()> {
    let func =
        traced(
            &[2.into()],
            &|x| Ok(scan(|carry, _| Ok((vec![carry[0].mul(&x[0].exp()?)?], vec![])), x, &[], 1000)?.0),
        )?;
    let body =
        ["    %0: f32[2] = input()", "    %1: f32[2] = input()", "    %2: f32[2] = mul(%1, %0)", "    return(%2)"];
    let outer = ["%0: f32[2] = input()", "%1: f32[2] = exp(%0)", "%2: f32[2] = scan(%1, %0)"];
    assert_prints(&func, &[&outer[..], &body, &["return(%2)"]].concat());
    Ok(())
}
