//! Views, copies and joins.

use gannet::{Result, Tensor};

use crate::array::{Array, Layout};
use crate::evaluate::refs;
use crate::{Call, Record};

/// The first tensor's elements, unchanged, under the shape that `like` has.
fn same_elements(call: &Call, like: Tensor) -> Result<Tensor> {
    Array { shape: like.shape().to_vec(), ..Array::of(call.x(0)?)? }.tensor(Layout::Packed)
}

fn copying(record: Record) -> Record {
    record.small("[2,3,4] | []").large("[3,131,257]").each(|x| x[0])
}

pub(super) fn records() -> Vec<Record> {
    let records = [
        op!(reshape(&shape))
            .covers(&["reshape_dims", "reshape_to"])
            .small("[2,3,4] shape=[4,-1] | [6,4] shape=[2,3,2,2] | [1] shape=[]")
            .large("[3,131,257] shape=[257,-1]")
            .same_as(|c| same_elements(c, c.x(0)?.reshape(&c.list("shape")?)?)),
        op!(flatten).small("[2,3,4] | []").large("[3,131,257]").same_as(|c| c.x(0)?.reshape(&[-1])),
        op!(unflatten(axis, &sizes))
            .small("[2,6,3] axis=1 sizes=[3,2] | [4] axis=-1 sizes=[1,4,1]")
            .large("[131,6,57]")
            .same_as(|c| same_elements(c, c.x(0)?.unflatten(c.get("axis")?, &c.list("sizes")?)?)),
        Record::new("meshgrid", |c| Tensor::stack(&refs(&Tensor::meshgrid(&c.all()?)?), 0))
            .covers(&["stack"])
            .small("[3] [4] | [2] [3] [2]")
            .large("[131] [257]"),
        op!(unsqueeze(axis)).small("[2,3] axis=1 | [] axis=-1").large("[393,257]"),
        Record::new("squeeze", |c| c.x(0)?.squeeze(c.get::<Option<isize>>("axis")?))
            .small("[2,1,3] axis=1 | [1,3,1] axis=null")
            .large("[393,1,257]"),
        op!(permute(&axes)).small("[2,3,4] axes=[2,0,-2]").large("[3,131,257]"),
        op!(swap_axes(a, b)).small("[2,3,4] a=0 b=-1").large("[3,131,257]").same_as(|c| c.x(0)?.permute(&[2, 1, 0])),
        op!(transpose).small("[2,3,4]").large("[3,131,257]").same_as(|c| c.x(0)?.permute(&[0, 2, 1])),
        op!(t).covers(&["transpose"]).small("[2,3,4]").large("[3,131,257]").same_as(|c| c.x(0)?.transpose()),
        op!(broadcast_to(&shape))
            .covers(&["broadcast_dims"])
            .small("[3,1] shape=[2,3,4] | []")
            .large("[131,1] shape=[3,131,257]"),
        op!(slice(&ranges))
            .small("[5,6] ranges=[[1,null,2],[-2,0,-3]] | [4,3] ranges=[[-9,9,null]]")
            .large("[531,657] ranges=[[1,null,2],[null,null,-1]]"),
        op!(narrow(axis, start, len))
            .covers(&["narrow_dims"])
            .small("[3,5,2] axis=1 start=1 len=3")
            .large("[131,5,257]")
            .lanes(|x| x[1..4].to_vec()),
        op!(select(axis, index))
            .small("[3,5,2] axis=1 index=-2")
            .large("[393,5,257]")
            .same_as(|c| c.x(0)?.narrow(1, 3, 1)?.squeeze(1)),
        op!(split(axis, &sizes)).small("[2,7] sizes=[3,0,4] axis=1").large("[3,131,257] sizes=[100,31]").same_as(|c| {
            let (x, mut end) = (c.x(0)?, 0);
            let part = |len: usize| {
                end += len;
                x.narrow(1, end - len, len)
            };
            c.list("sizes")?.into_iter().map(part).collect::<Result<Vec<_>>>()
        }),
        op!(flip(&axes)).small("[2,3,4] axes=[-1]").large("[3,131,257]").lanes(|x| x.iter().rev().copied().collect()),
        op!(diagonal(offset)).small("[2,3,4] offset=1 | [4,3] offset=-2 | [3,3] offset=0").large("[3,131,257]"),
        op!(diag_embed).small("[2,3]").large("[7,131]"),
        copying(op!(copy)),
        copying(op!(to_contiguous)),
        Record::new("cat", |c| Tensor::cat(&c.all()?, c.get("axis")?))
            .small("[2,3] [2,1] [2,4] axis=-1 | [2,3] [0,3] [1,3] axis=0")
            .large("[393,257] [393,130]"),
        Record::new("stack", |c| Tensor::stack(&c.all()?, c.get("axis")?))
            .small("[2,3] [2,3] [2,3] axis=1 | [] [] axis=0")
            .large("[393,257] [393,257] axis=-1"),
    ];
    records.map(Record::exact).into()
}
