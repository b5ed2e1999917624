//! Measures the latency and the bandwidth that decide how training scales on your network.
//!
//! `mpirun -n 2 target/release/examples/all_reduce_time`

use std::time::Instant;

use gannet::dist::{Combine, World};
use gannet::{Dtype, Result, Tensor};

fn main() -> Result<()> {
    let world = World::init()?;
    for (bytes, calls) in [(4, 301), (1 << 20, 101), (16 << 20, 11)] {
        let x = Tensor::ones(&[bytes / 4], Dtype::F32)?;
        let time = |_| {
            let start = Instant::now();
            world.all_reduce(&x, Combine::Mean).map(|_| start.elapsed())
        };
        let mut times = (0..calls).map(time).collect::<Result<Vec<_>>>()?;
        times.sort();
        if world.rank() == 0 {
            println!("{bytes} bytes on {} ranks: {:.3} ms", world.size(), times[calls / 2].as_secs_f64() * 1e3);
        }
    }
    Ok(())
}
