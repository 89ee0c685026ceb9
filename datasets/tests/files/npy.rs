//! NumPy's files, and files of tokens.

use gradlo::datasets::{Rows, Tokens, map_npy, read_npy};
use gradlo::prelude::*;

use crate::{assert_error, folder, sample};

fn read(bytes: &[u8]) -> gradlo::Result<Tensor> {
    read_npy(folder(&[("array.npy", bytes)]).path().join("array.npy"))
}

#[test]
fn either_order_of_axes_and_of_bytes_gives_the_same_array() {
    for (name, dtype) in
        [("c", DType::F32), ("fortran", DType::I64), ("big", DType::F64), ("version3", DType::F16)]
    {
        let array = read(&sample(&format!("{name}.npy"))).unwrap();
        assert_eq!((array.shape(), array.dtype()), (&[2, 3, 4][..], dtype));
        assert_eq!(
            array.cast(DType::I32).to_vec::<i32>().unwrap(),
            Vec::from_iter(0..24),
            "{name}"
        );
    }
    assert!(read(&sample("scalar.npy")).unwrap().item::<bool>().unwrap());
}

#[test]
fn a_file_that_is_cut_or_claims_too_much_is_named() {
    let whole = sample("c.npy");
    (0..whole.len()).for_each(|len| assert_error(read(&whole[..len]), &["array.npy", "cut short"]));
    let with = |header: &str| {
        read(
            &[b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes()]
                .concat(),
        )
    };
    let shaped = |descr: &str, shape: &str| {
        with(&format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}"))
    };
    assert_error(shaped("'<f4'", "(1099511627776,)"), &["array.npy", "f32[1099511627776]"]);
    assert_error(shaped("'<f4'", "(4294967296, 4294967296, 4)"), &["array.npy"]);
    assert_error(shaped("'<f4'", "(0, 4294967296, 4294967296)"), &["array.npy"]);
    assert_error(shaped("'<f4'", "(-1,)"), &["damaged"]);
    assert_error(shaped("'|O'", "(1,)"), &["astype"]);
    assert_error(shaped("[('a', '<f4')]", "(1,)"), &["records"]);
    assert_error(read(b"\x93NUMPY\x02\0\xff\xff\xff\xff"), &["cut short"]);
    assert_error(read(b"PK\x03\x04"), &[".npz"]);
}

#[test]
fn files_larger_than_memory_are_read_in_parts() {
    let header = "{'descr': '<u2', 'fortran_order': False, 'shape': (137438953472, 2)} ";
    let start = [b"\x93NUMPY\x01\0", &[header.len() as u8, 0][..], header.as_bytes()].concat();
    let folder = folder(&[("huge.npy", &start), ("huge.bin", &[7, 1])]);
    // They have holes, and take no room on the disk.
    for (name, len) in [("huge.npy", start.len() as u64 + (1 << 39)), ("huge.bin", 1 << 39)] {
        std::fs::File::options()
            .write(true)
            .open(folder.path().join(name))
            .unwrap()
            .set_len(len)
            .unwrap();
    }
    let rows = Loader::new(Rows::new(map_npy(folder.path().join("huge.npy")).unwrap()).unwrap(), 3)
        .shuffle(0);
    assert_eq!(rows.epoch(0).next().unwrap().unwrap().to_vec::<u16>().unwrap(), [0; 6]);
    let tokens = Tokens::binary(folder.path().join("huge.bin"), DType::U16, 2).unwrap();
    assert_eq!(
        tokens.batch(&[tokens.len() - 1, 0]).unwrap().inputs.to_vec::<i32>().unwrap(),
        [0, 0, 263, 0]
    );
}

#[test]
fn tokens_are_cut_into_examples_and_checked() {
    let folder = folder(&[("text", "\u{feff}abcdéf".as_bytes())]);
    let (path, text) = (folder.path().join("text"), |x: Tensor| {
        x.to_vec::<i32>().unwrap().into_iter().map(|x| x as u8).collect::<Vec<_>>()
    });
    let tokens = Tokens::text(&path, 3).unwrap();
    let batch = tokens.batch(&[0, 1]).unwrap();
    assert_eq!(
        (tokens.len(), text(batch.inputs), text(batch.targets)),
        (2, "abcdé".into(), "bcdéf".into())
    );
    assert_error(tokens.vocab_size(128).batch(&[1]), &["token 195 at position 4"]);
    assert_error(Tokens::text(&path, 7), &["text", "7 tokens make no example"]);
    assert_error(Tokens::binary(&path, DType::U32, 1), &["text", "10 bytes"]);
    assert_error(Tokens::new(&Tensor::new([1i16, -1]), 1).unwrap().batch(&[0]), &["token -1"]);
}
