//! `#[derive(Tree)]`, and the trees of the standard library.

use std::collections::HashMap;

use gradlo::prelude::*;

use crate::common::{assert_panics, batch, values};

#[derive(Tree)]
enum Block<T> {
    Empty,
    Pair(T, Option<Tensor>),
    Nested { r#inner: Vec<Block<T>> },
}

#[test]
fn paths_follow_the_fields() {
    let pair = |x: i32| Block::Pair(Tensor::from(x), Some(Tensor::from(x + 1)));
    let map = HashMap::from([
        ("b".to_string(), pair(3)),
        ("a".into(), Block::Nested { inner: vec![Block::Empty, pair(1)] }),
    ]);
    let doubled =
        jit(|map: &HashMap<String, Block<Tensor>>| map.map_tensors(|x| x * 2)).call(&map).unwrap();
    let found =
        Vec::from_iter(doubled.named_tensors().into_iter().map(|(path, x)| format!("{path}={x}")));
    assert_eq!(found, ["a.inner.1.0=2", "a.inner.1.1=4", "b.0=6", "b.1=8"]);
}

#[test]
fn variants_and_static_fields_are_part_of_the_key() {
    /// Its `Debug` hides its value.
    #[derive(Clone, PartialEq)]
    struct Opaque(f32);
    impl std::fmt::Debug for Opaque {
        fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("Opaque")
        }
    }
    #[derive(Tree)]
    enum Shift {
        Up(#[tree(static)] Opaque),
        Down(#[tree(static)] Opaque),
    }
    let apply = jit(|shift: Shift| match shift {
        Shift::Up(by) => Tensor::from(by.0),
        Shift::Down(by) => Tensor::from(-by.0),
    });
    let shifts = [
        Shift::Up(Opaque(1.0)),
        Shift::Up(Opaque(2.0)),
        Shift::Down(Opaque(2.0)),
        Shift::Up(Opaque(1.0)),
    ];
    assert_eq!(shifts.map(|shift| values(&apply.call(shift).unwrap())[0]), [1.0, 2.0, -2.0, 1.0]);
}

#[test]
fn a_type_parameter_need_not_be_a_tree_itself() {
    #[derive(Tree)]
    struct Cached<D: Dataset> {
        batches: Vec<D::Batch>,
        source: std::marker::PhantomData<D>,
    }
    let cached = Cached::<gradlo::datasets::Images> {
        batches: vec![batch(1, 1, 1)],
        source: Default::default(),
    };
    assert_eq!(cached.named_tensors()[1].0, "batches.0.labels");
}

#[test]
fn parameters_and_keys_keep_their_types() {
    let mut layer = Linear::new(&mut Rng::new(0), 2, 2);
    assert_panics("cannot put f32[] in the place of f32[2, 2]", || layer.weight.set(0.0.into()));
    assert_panics("cannot put i32[2, 2]", || layer.weight.set(Tensor::full([2, 2], 1)));
    assert_panics("key has become f32[2]", || {
        Rng::new(0).map_tensors(|x| x.cast(DType::F32)).normal([1])
    });
}
