//! The statements of a CUDA kernel that are written in PTX, since NVRTC has no header for them.

use gannet_kernels::Dtype;

use super::cuda::value;
use crate::ir::{CudaStatement, Type, Value};

/// Words that move in one access.
pub(super) const TYPES: &str = "template <int N> struct alignas(4 * N) words { u32 at[N]; };";

/// An operand of an instruction: the letter of its kind of register, and its expression.
type Operand = (char, String);

fn operand(x: &Value) -> Operand {
    (if x.ty == Type::F32 { 'f' } else { 'r' }, value(*x))
}

fn in_shared((array, quad): (u32, Value)) -> Operand {
    ('r', format!("(u32)__cvta_generic_to_shared(&shared{array}[{}].x)", value(quad)))
}

/// How an instruction is ordered among the others.
#[derive(PartialEq)]
enum Order {
    /// By its operands alone.
    Free,
    /// It stays where it is, as the whole warp must run it together.
    Fixed,
    /// It also touches memory.
    Memory,
}

/// Declares `results` and runs `instruction`, whose operands are numbered from them on through the `inputs`.
fn assembly(instruction: &str, results: &[Value], inputs: &[Operand], order: Order) -> String {
    let declaration =
        |result: &Value| format!("{} {}; ", if result.ty == Type::F32 { "f32" } else { "u32" }, value(*result));
    let declarations: String = results.iter().map(declaration).collect();
    let outputs: Vec<_> = results.iter().map(operand).map(|(kind, name)| format!("\"={kind}\"({name})")).collect();
    let inputs: Vec<_> = inputs.iter().map(|(kind, expression)| format!("\"{kind}\"({expression})")).collect();
    let volatile = if order == Order::Free { "" } else { " volatile" };
    let clobbers = if order == Order::Memory { " : \"memory\"" } else { "" };
    format!(
        "{declarations}asm{volatile}(\"{instruction};\" : {} : {}{clobbers});",
        outputs.join(", "),
        inputs.join(", ")
    )
}

pub(super) fn widen(result: Value, bits: Value) -> String {
    assembly("cvt.f32.f16 %0, %1", &[result], &[('h', format!("(u16){}", value(bits)))], Order::Free)
}

pub(super) fn narrow(result: Value, dtype: Dtype, [low, high]: [Value; 2]) -> String {
    assembly(&format!("cvt.rn.{dtype}x2.f32 %0, %1, %2"), &[result], &[operand(&high), operand(&low)], Order::Free)
}

pub(super) fn exp2(result: Value, x: Value) -> String {
    assembly("ex2.approx.ftz.f32 %0, %1", &[result], &[operand(&x)], Order::Free)
}

pub(super) fn statement(statement: &CudaStatement) -> String {
    match *statement {
        CudaStatement::LoadWords(ref words, buffer, index) => {
            let count = words.len();
            let first = value(words[0]);
            let parts: Vec<_> = (0..count).map(|at| format!("{} = w{first}.at[{at}]", value(words[at]))).collect();
            let load = format!("words<{count}> w{first} = *(const words<{count}>*)&b{buffer}[{}];", value(index));
            format!("{load} u32 {};", parts.join(", "))
        }
        CudaStatement::StoreWords(buffer, index, ref words) => {
            let count = words.len();
            let parts = words.iter().map(|&word| value(word)).collect::<Vec<_>>();
            format!("*(words<{count}>*)&b{buffer}[{}] = words<{count}>{{{{{}}}}};", value(index), parts.join(", "))
        }
        CudaStatement::Copy { target, source: (buffer, index), bytes } => {
            let source = ('l', format!("__cvta_generic_to_global(&b{buffer}[{}])", value(index)));
            let inputs = [in_shared(target), source, operand(&bytes)];
            assembly("cp.async.cg.shared.global [%0], [%1], 16, %2", &[], &inputs, Order::Memory)
        }
        CudaStatement::CommitCopies => assembly("cp.async.commit_group", &[], &[], Order::Memory),
        CudaStatement::WaitForCopies(latest) => {
            assembly(&format!("cp.async.wait_group {latest}"), &[], &[], Order::Memory)
        }
        CudaStatement::LoadWordOfQuad(result, array, [quad, word]) => {
            format!("u32 {} = (&shared{array}[{}].x)[{}];", value(result), value(quad), value(word))
        }
        CudaStatement::LoadBlocks { words, source, transposed } => {
            let form = if transposed { "x4.trans" } else { "x4" };
            let instruction = format!("ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {{%0, %1, %2, %3}}, [%4]");
            assembly(&instruction, &words, &[in_shared(source)], Order::Memory)
        }
        CudaStatement::RoundToTf32(result, x) => {
            assembly("cvt.rna.tf32.f32 %0, %1", &[result], &[operand(&x)], Order::Free)
        }
        CudaStatement::MultiplyAdd { dtype, results, left, right, sums } => {
            let (depth, factors) = if dtype == Dtype::F32 { (8, "tf32") } else { (16, dtype.name()) };
            let operands = "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13}";
            let instruction = format!("mma.sync.aligned.m16n8k{depth}.row.col.f32.{factors}.{factors}.f32 {operands}");
            let inputs: Vec<_> = left.iter().chain(&right).chain(&sums).map(operand).collect();
            assembly(&instruction, &results, &inputs, Order::Fixed)
        }
    }
}
