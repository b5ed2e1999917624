//! Changes that leave a model readable. Changed bytes seldom do, as each message starts with its length.

use conformance::sample::Random;
use gannet_onnx::proto::{AttributeProto, GraphProto, Message, ModelProto, NodeProto, TensorProto};
use gannet_onnx::proto::{attribute_type, data_type};

const INTEGERS: [i64; 24] =
    [0, 0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 8, 9, 64, -1, -1, -2, -3, -9, 0x7fffffff, 1 << 40, 1 << 59, i64::MAX, i64::MIN];
const FLOATS: [f32; 12] = [0.0, 1.0, -1.0, 0.5, 2.0, 1e-30, 1e10, 1e30, -1e30, f32::INFINITY, -f32::INFINITY, f32::NAN];

pub fn mutated(bytes: &[u8], seed: u32) -> Option<Vec<u8>> {
    let (mut model, random) = (ModelProto::decode(bytes).ok()?, &mut Random(seed.into()));
    match random.below(24) {
        0 => one_of(&mut model.opset_import, random)?.version = 1 + random.below(29) as i64,
        1 if !model.functions.is_empty() => nodes(&mut one_of(&mut model.functions, random)?.node, &[], random)?,
        _ => graph(model.graph.as_mut()?, random)?,
    }
    Some(model.encode_to_vec())
}

fn one_of<'a, T>(items: &'a mut [T], random: &mut Random) -> Option<&'a mut T> {
    let index = random.below(items.len().max(1));
    items.get_mut(index)
}

/// Changes, removes or adds an item.
fn list<T: Clone>(items: &mut Vec<T>, choices: &[T], random: &mut Random) {
    let (index, item) = (random.below(items.len() + 1), random.pick(choices));
    match random.below(8) {
        0 if index < items.len() => drop(items.remove(index)),
        1 => items.fill(item),
        2 => items.insert(index, item),
        _ => match one_of(items, random) {
            Some(old) => *old = item,
            None => items.push(item),
        },
    }
}

fn graph(graph: &mut GraphProto, random: &mut Random) -> Option<()> {
    match random.below(10) {
        0..3 if !graph.initializer.is_empty() => tensor(one_of(&mut graph.initializer, random)?, random),
        3 => input(graph, random),
        4 => relength(graph, random),
        5 if random.below(2) == 0 => hollow(graph, random),
        _ => {
            let given = graph.input.iter().map(|x| &x.name).chain(graph.initializer.iter().map(|x| &x.name));
            nodes(&mut graph.node, &Vec::from_iter(given.cloned()), random)
        }
    }
}

fn input(graph: &mut GraphProto, random: &mut Random) -> Option<()> {
    let declared = one_of(&mut graph.input, random)?.kind.as_mut()?.tensor_type.as_mut()?;
    if random.below(3) == 0 {
        declared.elem_type = random.below(27) as i32;
        return Some(());
    }
    let length = |len| gannet_onnx::proto::DimensionProto { dim_value: Some(len), dim_param: None };
    list(&mut declared.shape.as_mut()?.dim, &[0, 1, 1, 2, 3, 5].map(length), random);
    Some(())
}

/// Gives all the axes of one length another, which gets past the checks that they agree.
fn relength(graph: &mut GraphProto, random: &mut Random) -> Option<()> {
    let shapes = graph.input.iter_mut().filter_map(|x| x.kind.as_mut()?.tensor_type.as_mut()?.shape.as_mut());
    let declared = shapes.flat_map(|shape| &mut shape.dim).filter_map(|dimension| dimension.dim_value.as_mut());
    let mut lengths: Vec<_> = declared.chain(graph.initializer.iter_mut().flat_map(|x| &mut x.dims)).collect();
    let (old, new) = (**one_of(&mut lengths, random)?, random.pick(&[0, 0, 1, 2, 3]));
    lengths.into_iter().filter(|len| **len == old).for_each(|len| *len = new);
    graph.initializer.iter_mut().for_each(|x| _ = refill(x));
    Some(())
}

/// Makes an initializer an empty tensor with a huge axis, which costs a file nothing.
fn hollow(graph: &mut GraphProto, random: &mut Random) -> Option<()> {
    let tensor = one_of(&mut graph.initializer, random)?;
    *one_of(&mut tensor.dims, random)? = random.pick(&[i32::MAX.into(), 1 << 40, 1 << 55]);
    *one_of(&mut tensor.dims, random)? = 0;
    refill(tensor)
}

fn element_size(tensor: &TensorProto) -> usize {
    match tensor.data_type {
        data_type::INT64 | data_type::DOUBLE | 13 => 8,
        data_type::FLOAT | data_type::INT32 | 12 => 4,
        data_type::FLOAT16 | data_type::BFLOAT16 | 4 | 5 => 2,
        _ => 1,
    }
}

/// Repeats or cuts the data to fit the shape.
fn refill(tensor: &mut TensorProto) -> Option<()> {
    let len = tensor.dims.iter().try_fold(element_size(tensor), |len, &dim| len.checked_mul(dim.try_into().ok()?))?;
    let old = tensor.raw_data.take().unwrap_or_default();
    tensor.raw_data = Some(old.iter().copied().cycle().chain(std::iter::repeat(0)).take(len.min(1 << 14)).collect());
    Some(())
}

fn tensor(tensor: &mut TensorProto, random: &mut Random) -> Option<()> {
    match random.below(8) {
        0 => tensor.data_type = random.below(27) as i32,
        1..4 => list(&mut tensor.dims, &[0, 1, 1, 2, 3, 4], random),
        _ => {
            let (size, mut data) = (element_size(tensor), tensor.raw_data.take()?.to_vec());
            let element = match tensor.data_type {
                data_type::FLOAT => u64::from(random.pick(&FLOATS).to_bits()),
                data_type::DOUBLE => f64::from(random.pick(&FLOATS)).to_bits(),
                _ => random.pick(&INTEGERS) as u64,
            };
            let (first, count) = (random.below((data.len() / size).max(1)), random.pick(&[1, 1, 1, 2, usize::MAX]));
            for slot in data.chunks_exact_mut(size).skip(first).take(count) {
                slot.copy_from_slice(&element.to_le_bytes()[..size]);
            }
            tensor.raw_data = Some(data.into());
        }
    }
    refill(tensor)
}

fn nodes(nodes: &mut [NodeProto], given: &[String], random: &mut Random) -> Option<()> {
    let index = random.below(nodes.len().max(1));
    let earlier = nodes[..index].iter().flat_map(|node| &node.output);
    let names = Vec::from_iter(given.iter().chain(earlier).cloned().chain([String::new()]));
    let (other, node) = (one_of(nodes, random)?.clone(), &mut nodes[index]);
    match random.below(12) {
        0 | 1 => list(&mut node.input, &names, random),
        2 => list(&mut node.output, &[String::new(), format!("extra{index}")], random),
        3 if index > 0 => node.op_type = other.op_type,
        4 => drop(node.attribute.pop()),
        5..8 => node.attribute.insert(0, new_attribute(random)),
        _ => attribute(one_of(&mut node.attribute, random)?, random)?,
    }
    Some(())
}

fn new_attribute(random: &mut Random) -> AttributeProto {
    const SINGLE: &str = "axis batch_dims blocksize ceil_mode count_include_pad exclusive group hidden_size inverse k \
        keepdims kv_num_heads layout num_heads onesided output_height q_num_heads reverse rotary_embedding_dim \
        sampling_ratio block_size size antialias align_corners num_groups transA transB is_causal interleaved";
    const LISTS: &str = "axes dilations kernel_shape output_padding output_shape pads strides";
    let (names, kind) = random.pick(&[(SINGLE, attribute_type::INT), (LISTS, attribute_type::INTS)]);
    let name = random.pick(&Vec::from_iter(names.split_whitespace())).into();
    let ints = (0..random.pick(&[1, 2, 2, 4])).map(|_| random.pick(&INTEGERS[..9])).collect();
    AttributeProto { name, kind, i: Some(random.pick(&INTEGERS)), ints, ..Default::default() }
}

fn attribute(attribute: &mut AttributeProto, random: &mut Random) -> Option<()> {
    match attribute.kind {
        attribute_type::INT => attribute.i = Some(random.pick(&INTEGERS)),
        attribute_type::FLOAT => attribute.f = Some(random.pick(&FLOATS)),
        attribute_type::INTS => list(&mut attribute.ints, &INTEGERS, random),
        attribute_type::FLOATS => list(&mut attribute.floats, &FLOATS, random),
        attribute_type::TENSOR => tensor(attribute.t.as_mut()?, random)?,
        attribute_type::GRAPH => graph(attribute.g.as_mut()?, random)?,
        _ => return None,
    }
    Some(())
}
