use gannet_kernels::Layout;

use super::tune::{Class, Tuner};
use super::*;
use crate::Gpu;
use crate::ops::testing::{logical_device, whole_numbers};

/// A script with the product of two factors that lie in one slot, each in row-major order or not.
fn product(
    gpu: &'static Gpu,
    [rows, columns, depth]: [usize; 3],
    row_major: [bool; 2],
) -> (Script, Multiplication<'static>) {
    let (mut script, packed) = (Script::new(gpu), |shape: &[usize]| Layout::contiguous(shape).unwrap());
    let factors = script.given(Dtype::F32, packed(&[rows.max(columns) * depth])).unwrap();
    let factor = |shape: [usize; 2], row_major: bool| {
        factors.with_layout(Layout::ordered(&shape, if row_major { &[0, 1] } else { &[1, 0] }).unwrap())
    };
    let out = script.given(Dtype::F32, packed(&[rows, columns])).unwrap();
    let (a, b) = (factor([rows, depth], row_major[0]), factor([depth, columns], row_major[1]));
    (script, Multiplication::of(a, b, None, out).unwrap())
}

#[test]
fn every_tile_gives_the_same_bits() {
    let Some(gpu) = logical_device() else { return };
    let sizes @ [rows, columns, depth] = [131, 137, 37];
    let numbers: Vec<f32> = whole_numbers(columns * depth).iter().map(|x| x / 7.0).collect();
    let factors = gpu.upload(bytemuck::cast_slice(&numbers)).unwrap();
    for row_major in [[true; 2], [false; 2]] {
        let multiply = |tile: Tile, unrolled: u32| {
            let ((mut script, product), mut found) = (product(gpu, sizes, row_major), vec![u32::MAX; rows * columns]);
            let out = gpu.upload(bytemuck::cast_slice(&found)).unwrap();
            product.run_tiled(&mut script, tile, unrolled).unwrap();
            gpu.run(&script, &[factors.at(0), out.at(0)]).unwrap();
            gpu.download(out.at(0), bytemuck::cast_slice_mut(&mut found)).unwrap();
            found
        };
        let expected = multiply(TILES[0], Panel::DEEPEST);
        for tile in TILES.into_iter().filter(|tile| tile.fits(gpu.capabilities(), Type::F32)) {
            assert!(multiply(tile, Panel::unrolled_on(gpu)) == expected, "{tile:?}, {row_major:?}");
        }
    }
}

#[test]
fn a_tuned_tile_is_remembered_and_a_bad_file_is_harmless() {
    let Some(gpu) = logical_device() else { return };
    let (folder, class) = (tempfile::tempdir().unwrap(), Class::of(&product(gpu, [40, 40, 16], [true; 2]).1));
    let path = folder.path().join("cache/tiles.txt");
    let tuned = |path: &std::path::Path| Tuner::new(Some(path.into())).tile(gpu, class).unwrap();
    let (tile, line) = (tuned(&path), std::fs::read_to_string(&path).unwrap());
    assert_eq!((tuned(&path), &std::fs::read_to_string(&path).unwrap()), (tile, &line));

    let key = line.split(" = ").next().unwrap();
    for (name, tile) in [("32x32x16 by 4x4", TILES[0]), ("64x64x16 by 4x4", TILES[1])] {
        std::fs::write(&path, [b"\xff\0 = \n", format!("{key} = {name}\n").as_bytes()].concat()).unwrap();
        assert_eq!(tuned(&path), tile);
    }
    std::fs::write(&path, format!("{key} = 9999x0x0 by 4x4\n")).unwrap();
    for path in [&path, &path.join("beneath a file"), folder.path()] {
        assert!(TILES[..2].contains(&tuned(path)));
    }
}
