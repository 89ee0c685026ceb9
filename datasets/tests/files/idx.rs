//! IDX files as they are found, and as they go wrong.

use std::path::Path;

use gradlo::datasets::read_idx;
use gradlo::prelude::*;

use crate::{folder, gzip};

fn idx(shape: &[u32], values: &[u8]) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, 8, shape.len() as u8].into_iter().chain(sizes).chain(values.iter().copied()).collect()
}

fn read(bytes: &[u8]) -> Result<gradlo::Tensor, String> {
    read_idx(folder(&[("digits", bytes)]).path().join("digits")).map_err(|error| error.to_string())
}

#[test]
fn compression_is_told_by_the_content() {
    let plain = idx(&[2, 3], &[1, 2, 3, 4, 5, 6]);
    for bytes in [gzip(&plain), [gzip(&plain[..5]), gzip(&plain[5..])].concat(), plain] {
        let read = read(&bytes).unwrap();
        let (shape, values) = (read.shape().to_vec(), read.to_vec::<u8>().unwrap());
        assert_eq!((shape, values), (vec![2, 3], vec![1, 2, 3, 4, 5, 6]));
    }
}

#[test]
fn a_file_cut_anywhere_is_named() {
    let plain = idx(&[2, 20], &Vec::from_iter(0..40));
    for whole in [gzip(&plain), plain] {
        for len in 0..whole.len() {
            let error = read(&whole[..len]).unwrap_err();
            assert!(error.contains("digits") && error.contains("cut short"), "at {len}: {error}");
        }
    }
}

#[test]
fn other_damage_is_named() {
    let mut flipped = gzip(&idx(&[3], &[1, 2, 3]));
    let checksum = flipped.len() - 8;
    flipped[checksum] ^= 1;
    let cases: [(&[u8], _); 6] = [
        (&flipped, "checksum"),
        (b"<!DOCTYPE html>", "not an IDX file"),
        (&[0, 0, 0x0D, 1, 0, 0, 0, 0], "only unsigned bytes"),
        (&idx(&[2], &[1, 2, 3]), "more than the 2 bytes"),
        (&idx(&[u32::MAX; 3], &[]), "past the limit"),
        (&idx(&[u32::MAX], &[1]), "after 1 of the 4294967295 bytes"),
    ];
    for (bytes, cause) in cases {
        let error = read(bytes).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn mnist_is_found_under_its_usual_names() {
    let (images, labels) = (idx(&[2, 28, 28], &[[0; 784], [51; 784]].concat()), idx(&[2], &[7, 9]));
    let names = [
        ["train-images-idx3-ubyte", "train-labels-idx1-ubyte.gz"],
        ["train-images.idx3-ubyte", "TRAIN-LABELS.IDX1-UBYTE.GZ"],
    ];
    for [image_file, label_file] in names {
        let folder =
            folder(&[(image_file, &images), (label_file, &gzip(&labels)), (".DS_Store", b"")]);
        let mnist = Mnist::train(folder.path()).unwrap();
        let batch = mnist.batch(&[1, 0]).unwrap();
        assert_eq!(
            (batch.images.shape(), batch.labels.to_vec::<i32>().unwrap()),
            (&[2, 28, 28, 1][..], vec![9, 7])
        );
        assert_eq!(batch.images.to_vec::<f32>().unwrap(), [[0.2; 784], [0.0; 784]].concat());
        assert!(mnist.batch(&[2]).unwrap_err().to_string().contains("out of range"));
    }
}

#[test]
fn files_that_are_not_mnist_are_named() {
    let error = |folder: &Path| Mnist::test(folder).err().unwrap().to_string();
    let with = |images: Vec<u8>, labels: Vec<u8>| {
        error(
            folder(&[("t10k-images-idx3-ubyte", &images), ("t10k-labels-idx1-ubyte", &labels)])
                .path(),
        )
    };
    let image = || idx(&[1, 28, 28], &[0; 784]);
    assert!(with(idx(&[1], &[0]), idx(&[1], &[0])).contains("28 by 28"));
    assert!(with(image(), idx(&[2], &[0, 0])).contains("has 1 images"));
    assert!(with(image(), idx(&[1], &[10])).contains("label 10"));
    assert!(error(folder(&[]).path()).contains("no file t10k-images-idx3-ubyte"));
    assert!(error(Path::new("no/such/folder")).contains("no/such/folder"));
}
