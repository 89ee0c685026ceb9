//! Trees in safetensors files, and files that go wrong.

use std::fs;
use std::path::Path;

use gradlo::prelude::*;

use crate::common::{Mlp, assert_error, assert_trees_close, mesh, values};

fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = folder
        .read_dir()
        .unwrap()
        .map(|file| file.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn across_devices_every_dtype_and_placement_comes_back() {
    use DType::*;
    let dtypes = [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, Bf16, F32, F64];
    let odd = [Tensor::zeros([0, 3]), 2.5.into(), mesh(8).shard(&Tensor::arange(16)).unwrap()];
    let (tree, folder) = (
        (dtypes.map(|dtype| Tensor::arange(3).cast(dtype)), odd, Rng::new(7)),
        tempfile::tempdir().unwrap(),
    );
    let path = folder.path().join("new/all.safetensors");
    Weights::of(&tree).unwrap().save(&path).unwrap();
    let loaded = Weights::open(&path).unwrap().load(|| tree.duplicate()).unwrap();
    // What was loaded must not depend on the file.
    fs::write(&path, vec![0; path.metadata().unwrap().len() as usize]).unwrap();
    assert_trees_close(&loaded, &tree, 0.0, "loaded");
}

#[test]
fn shards_replace_what_was_in_their_folder_and_nothing_else() {
    let (folder, model) = (tempfile::tempdir().unwrap(), Mlp::new(10, 10, 10));
    fs::write(folder.path().join("notes.safetensors"), "mine").unwrap();
    for (round, (bytes, files)) in
        [(10_000, 1), (500, 3), (500, 3), (1, 5), (10_000, 1)].into_iter().enumerate()
    {
        let model = model.map_tensors(|x| x + round);
        Weights::of(&model).unwrap().save_in(&folder, bytes).unwrap();
        assert_eq!(names(folder.path()).len(), files + 1, "{:?}", names(folder.path()));
        assert_trees_close(
            &Weights::open(&folder).unwrap().load(|| model.clone()).unwrap(),
            &model,
            0.0,
            "shards",
        );
    }
    assert_eq!(names(folder.path()), ["model.safetensors", "notes.safetensors"]);
}

#[test]
fn each_tensor_that_does_not_fit_is_named_and_nothing_is_loaded() {
    let mut model = Mlp::new(2, 3, 4);
    let before = values(&model.hidden.weight);
    let weights = Weights::from_iter([
        ("hidden.weight", Tensor::ones([2, 3])),
        ("hidden.bias", Tensor::arange(3)),
        ("output.weight", Tensor::ones([4, 3])),
        ("extra", Tensor::ones([1])),
    ]);
    assert_error(
        weights.load_into(&mut model),
        &[
            "Missing: `output.bias` (f32[4])",
            "Unexpected: `extra`",
            "`hidden.bias` is i32[3] instead of f32[3], `output.weight` is f32[4, 3] instead of \
             f32[3, 4]",
        ],
    );
    assert_eq!(values(&model.hidden.weight), before);
    assert_error(weights.rename(|_| "one".into()).to_bytes(), &["two tensors have the name `one`"]);
    assert_error(
        Weights::of(&eval_shape(|| Mlp::new(1, 1, 1))).unwrap().to_bytes(),
        &["placeholder"],
    );
}

#[test]
fn a_file_that_is_cut_or_claims_too_much_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let open = |name: &str, bytes: &[u8]| {
        fs::write(folder.path().join(name), bytes).unwrap();
        Weights::open(folder.path().join(name))
    };
    let whole = Weights::of(&Mlp::new(1, 2, 1)).unwrap().to_bytes().unwrap();
    (0..whole.len())
        .for_each(|len| assert_error(open("cut", &whole[..len]), &["/cut", "cut short"]));
    let with = |dtype: &str, shape: &str, end: u64| {
        let header =
            format!(r#"{{"x":{{"dtype":"{dtype}","shape":{shape},"data_offsets":[0,{end}]}}}}"#);
        open(
            "odd",
            &[
                &(header.len() as u64).to_le_bytes(),
                header.as_bytes(),
                &vec![0; end.min(1) as usize],
            ]
            .concat(),
        )
    };
    assert_error(with("U8", "[1099511627776]", 1 << 40), &["/odd", "cut short"]);
    assert_error(with("U8", "[4294967296,4294967296,4294967296]", 1), &["/odd", "damaged"]);
    assert_error(with("U8", "[0,18446744073709551615]", 0), &["/odd"]);
    assert_error(with("F8_E4M3", "[1]", 1), &["/odd", "F8_E4M3"]);
    assert_error(open("huge", &[255; 16]), &["/huge", "not a safetensors file"]);
    assert_error(open("lfs", b"version https://git-lfs.github.com/spec/v1"), &["git lfs pull"]);
    assert_error(
        open("a.index.json", br#"{"weight_map":{"x":"../a.safetensors"}}"#),
        &["a.index.json", "beside it"],
    );
    assert_error(
        open("b.index.json", br#"{"weight_map":{"x":"gone.safetensors"}}"#),
        &["gone.safetensors"],
    );
    assert_error(Weights::open(&folder), &["neither model.safetensors"]);
}
