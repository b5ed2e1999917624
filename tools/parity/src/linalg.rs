//! Factorises the matrices that `linalg.py` wrote to one file, and writes the results to another.

use gannet::io::{Archive, load, save_npz};
use gannet::linalg::{self, Triangle};
use gannet::{Error, ErrorKind, Result, Tensor};

/// `a` has the right sides `b`, if the method takes any.
fn results(method: &str, a: &Tensor, b: &Tensor) -> Result<Vec<Tensor>> {
    Ok(match method {
        "cholesky" => vec![linalg::cholesky(a)?],
        "solve" => vec![linalg::solve(a, b)?],
        "solve_triangular" => vec![linalg::solve_triangular(a, b, Triangle::Upper)?],
        "inverse" => vec![linalg::inverse(a)?],
        "lstsq" => vec![linalg::lstsq(a, b, None)?],
        "pinv" => vec![linalg::pinv(a, None)?],
        "eigvalsh" => vec![linalg::eigvalsh(a)?],
        "svdvals" => vec![linalg::svdvals(a)?],
        "qr" => <[Tensor; 2]>::from(linalg::qr(a)?).into(),
        "eigh" => <[Tensor; 2]>::from(linalg::eigh(a)?).into(),
        "svd" => <[Tensor; 3]>::from(linalg::svd(a)?).into(),
        _ => return Err(Error::new(ErrorKind::Unsupported, "parity-linalg", format!("{method} is no method"))),
    })
}

fn main() -> Result<()> {
    let [_, input, output] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(Error::new(ErrorKind::Domain, "parity-linalg", "it takes a file to read and one to write"));
    };
    let (matrices, mut archive) = (load(input)?, Archive::default());
    for (name, a) in &matrices.tensors {
        let Some(case) = name.strip_suffix(" a") else { continue };
        let method = case.split(' ').next().unwrap_or_default();
        match results(method, a, matrices.tensor(&format!("{case} b"))?) {
            Ok(found) => archive.tensors.extend((0..).zip(found).map(|(at, x)| (format!("{case} {at}"), x))),
            Err(error) => eprintln!("{case}: {error}"),
        }
    }
    save_npz(output, &archive)
}
