//! An index out of range: an error on the host, and never a neighbour on a device.

use gradlo::prelude::*;

use crate::common::{assert_panics, values};

#[test]
fn on_the_host_it_is_a_mistake() {
    let (x, far) = (Tensor::zeros([2, 3]), Tensor::new([0, 3]));
    assert_panics("take: the index 3 is out of range for axis 1 of f32[2, 3]", || x.take(&far, 1));
    assert_panics("the index -3 is out of range for axis 0", || x.slice(-3));
    assert_panics("1..4 is out of range for axis 1", || x.slice((.., 1..4)));
    assert_panics("the index 3 is out of range", || grad(&x, |x| x.at((0, &far)).set(1).sum()));
    assert_panics("2 entries from 2 are out of range", || x.dynamic_slice(&Tensor::from(2), 2, 1));
    assert_panics("the label 3 at position 1", || far.one_hot(3));
    assert_panics("To choose by a mask, use select", || x.slice(x.less(0)));
    assert_panics("3 indices are too many", || x.slice((0, 0, 0)));
}

#[test]
fn on_a_device_it_reads_a_sentinel() {
    let take = jit(|x: Tensor, at: Tensor| x.take(&at, 0));
    let at = Tensor::new([-2i64, 2, -3, 1 << 32, i64::MIN]);
    let found = |x: Tensor| take.call(x, &at).unwrap().to_string();
    assert_eq!(found(Tensor::new([5.0f32, 6.0])), "[5.0, NaN, NaN, NaN, NaN]");
    assert_eq!(found(Tensor::new([5i8, 6])), "[   5, -128, -128, -128, -128]");
    assert_eq!(found(Tensor::new([5u8, 6])), "[  5, 255, 255, 255, 255]");
    assert_eq!(found(Tensor::new([false; 2])), "[false,  true,  true,  true,  true]");
    assert_eq!(found(Tensor::zeros([0])), "[NaN, NaN, NaN, NaN, NaN]");
    assert!(values(&take.call(Tensor::ones([2]), Tensor::new(u64::MAX)).unwrap())[0].is_nan());
    assert_eq!(values(&take.call(Tensor::arange(300), Tensor::new(-1i8)).unwrap()), [299.0]);

    let others = jit(|x: Tensor, at: Tensor| {
        [x.dynamic_slice(&(&at - 1), 2, 0), x.slice((0, &at)), at.one_hot(2)]
    });
    for found in others.call(Tensor::ones([2, 2]), 2).unwrap() {
        assert!(values(&found).iter().all(|value| value.is_nan()), "{found}");
    }
}

#[test]
fn one_entry_of_a_cache_is_written_in_place() {
    let write = jit(|cache: &mut Tensor, at: Tensor| *cache = cache.at((.., &at)).set(1));
    let mut cache = Tensor::placeholder([8, 4096, 256], DType::F32);
    let cost = write.compile(&mut cache, 0).unwrap();
    assert!(cost.temporary_bytes + cost.result_bytes < 1 << 16, "{cost:?}");
}

#[test]
fn on_a_device_a_write_or_a_gradient_is_dropped() {
    let writes = jit(|x: Tensor, at: Tensor| {
        [
            x.at(&at).set(9),
            x.at(&at).add(9),
            x.dynamic_update_slice(&at.slice(0), &Tensor::ones([2]), 0),
            x.dynamic_update_slice(&at.slice(1), &Tensor::ones([2]), 0),
            grad(&x, |x| x.take(&at, 0).sum()),
            grad(&x, |new| x.at(&at).set(new).sum()),
        ]
    });
    let found = writes.call(Tensor::zeros([3]), Tensor::new([2, -4, 3])).unwrap();
    let expected = [[0, 0, 9], [0, 0, 9], [0; 3], [0; 3], [0, 0, 1], [1, 0, 0]];
    assert_eq!(found.map(|x| x.cast(DType::I32).to_array::<[i32; 3]>().unwrap()), expected);
}
