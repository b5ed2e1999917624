//! GGUF files. Whatever loads is multiplied, and must come back from being saved.

use gannet::io::{Gguf, GgufNote};
use gannet::{BlockFormat, Dtype, QuantizedMatrix, Result, randn_f32};

use crate::files::{use_all, vacant, written};

pub fn run(input: &[u8]) -> Result<()> {
    let file = Gguf::load(written("input-00001-of-00002.gguf", input))?;
    for matrix in file.weights.quantized.values().take(4) {
        let [rows, columns] = matrix.shape();
        assert_eq!(matrix.dequantize()?.shape(), [rows, columns]);
        for count in [1, 3] {
            matrix.t().linear(&randn_f32(&[count, columns], 0)?, None)?;
        }
    }
    let copy = vacant("copy");
    // A large alignment makes a large file.
    if !file.notes.contains_key("general.alignment") && file.save(&copy).is_ok() {
        let again = Gguf::load(&copy).expect("what was saved loads");
        assert_eq!(format!("{:?}", again.notes), format!("{:?}", file.notes));
    }
    use_all(file.weights)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let x = randn_f32(&[2, 256], 0).unwrap();
    let seed = |(index, &format): (usize, &BlockFormat)| {
        let (mut file, path) = (Gguf::default(), vacant("seed"));
        file.weights.quantized.insert("matrix".into(), QuantizedMatrix::new(&x, format).unwrap());
        let dtype = [Dtype::F32, Dtype::BF16, Dtype::I8][index % 3];
        file.weights.tensors.insert("plain".into(), x.narrow(1, 0, 3).and_then(|x| x.cast(dtype)).unwrap());
        let name = ["general.alignment", "split-count", "size"][index % 3];
        let list = GgufNote::List(vec![
            GgufNote::List(vec![GgufNote::Text("a".into())]),
            GgufNote::List(vec![GgufNote::F32(0.5)]),
        ]);
        file.notes.extend([(name.into(), GgufNote::U32(2)), ("list".into(), list)]);
        file.save(&path).unwrap();
        std::fs::read(path).unwrap()
    };
    BlockFormat::ALL.iter().enumerate().map(seed).collect()
}
