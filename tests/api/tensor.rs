//! Making, reading and printing tensors, and the edges of operations.

use gradlo::prelude::*;

use crate::common::{assert_error, values};

#[test]
fn every_dtype_goes_to_the_device_and_back() {
    macro_rules! round_trips {
        ($($type:ty),*) => {$(
            let ends = [<$type>::MIN, <$type>::MAX];
            let largest = |x: Tensor| [x.slice_along(0, 0..1).max(), x.max(), Tensor::new(ends[1])];
            let found = jit(largest).call(Tensor::new(ends)).unwrap();
            assert_eq!(found.map(|x| x.item::<$type>().unwrap()), [ends[0], ends[1], ends[1]]);
        )*};
    }
    round_trips!(i8, i16, i32, i64, u8, u16, u32, u64, f32, f64);
    assert!(Tensor::new([false, true]).max().item::<bool>().unwrap());
}

#[test]
fn constants_reach_the_program_exactly() {
    let specials =
        [0.1, -0.0, f32::MIN_POSITIVE, 16_777_217.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    let constants = jit(|| specials.map(Tensor::from)).call().unwrap();
    assert_eq!(constants.map(|x| x.item::<f32>().unwrap().to_bits()), specials.map(f32::to_bits));
    let times = |x: Tensor| (0.1 * x).sum();
    assert_eq!(jit(times).call(Tensor::new(1.0f64)).unwrap().item::<f64>().unwrap(), 0.1);
}

#[test]
fn prints_like_nested_lists() {
    assert_eq!(format!("{:?}", Tensor::new([[1, 2], [3, 4]])), "i32[2, 2] [[1, 2],\n [3, 4]]");
    assert_eq!(format!("{:.2}", Tensor::from(0.126)), "0.13");
    assert_eq!(Tensor::arange(2000).to_string(), "[0, 1, 2, ..., 1997, 1998, 1999]");
    assert_eq!(Tensor::zeros([0, 3]).to_string(), "[]");
}

#[test]
fn reading_needs_the_right_type_and_values() {
    assert_error(Tensor::arange(3).to_vec::<f32>(), &["i32[3]", "f32"]);
    assert_error(Tensor::arange(3).item::<i32>(), &["not one value"]);
    assert_error(
        (Tensor::placeholder([2], DType::F32) + 1).to_vec::<f32>(),
        &["placeholder", file!()],
    );
}

#[test]
fn nan_is_never_lost() {
    let x = Tensor::new([1.0, f32::NAN, 3.0, f32::NAN]);
    assert!(values(&x.max())[0].is_nan() && values(&x.relu())[1].is_nan());
    assert_eq!(values(&x.argmax(0)), [1.0]);
    assert!(values(&Tensor::zeros([0]).mean())[0].is_nan());
}

#[test]
fn sums_of_narrow_types_do_not_wrap() {
    assert_eq!(Tensor::full([300], 255u8).sum().item::<u32>().unwrap(), 76_500);
    assert_eq!(Tensor::full([300], true).sum().item::<i32>().unwrap(), 300);
    assert_eq!(Tensor::new([1, 2]).mean().item::<f32>().unwrap(), 1.5);
    assert_eq!(Tensor::ones([1 << 25]).sum().item::<f32>().unwrap(), (1 << 25) as f32);
}

#[test]
fn casts_agree_with_rust() {
    let floats = [1.9, -1.9, 3e9, -3e9, f32::NAN];
    assert_eq!(
        Tensor::new(floats).cast(DType::I32).to_vec::<i32>().unwrap(),
        floats.map(|x| x as i32)
    );
    assert_eq!(
        Tensor::new(floats).cast(DType::U8).to_vec::<u8>().unwrap(),
        floats.map(|x| x as u8)
    );
    assert_eq!(Tensor::new([300, -1]).cast(DType::U8).to_vec::<u8>().unwrap(), [44, 255]);
    assert_eq!(
        Tensor::new([0.0f32, 0.5]).cast(DType::Bool).to_vec::<bool>().unwrap(),
        [false, true]
    );
}

#[test]
fn cross_entropy_is_stable_and_never_clamps_a_label() {
    let losses = jit(|logits: Tensor, labels: Tensor| cross_entropy(&logits, &labels));
    let logits = Tensor::new([[1e30f32, 0.0, f32::NEG_INFINITY]]).broadcast_to([5, 3]);
    let found = losses
        .call(logits, Tensor::new([0i64, 1, 3, -1, 1 << 32]))
        .unwrap()
        .to_vec::<f32>()
        .unwrap();
    assert_eq!(found[..2], [0.0, 1e30]);
    assert!(found[2..].iter().all(|loss| loss.is_nan()), "{found:?}");
    let many_classes = losses.call(Tensor::zeros([1, 600]), Tensor::new([7u8])).unwrap();
    assert!((values(&many_classes)[0] - 600f64.ln()).abs() < 1e-5);
}

#[test]
fn products_ask_for_full_precision() {
    let product = jit(|a: Tensor| a.matmul(&a));
    assert!(product.stablehlo(Tensor::ones([2, 2, 2])).unwrap().contains("precision HIGHEST"));
    // One part in 2^22 is lost in bf16 and in TF32.
    let fine = 1.0 + 2.0 * f32::EPSILON;
    let diagonal =
        Tensor::arange(256).reshape([256, 1]).equal(Tensor::arange(256)).cast(DType::F32);
    assert_eq!(
        Tensor::full([256, 256], fine).matmul(&diagonal).to_vec::<f32>().unwrap(),
        [fine; 1 << 16]
    );
}

#[test]
fn recycled_memory_is_zeroed_and_not_taken_from_a_running_program() {
    let filled = |value| {
        Tensor::from_fill([700_001], |values: &mut [i32]| {
            assert!(values.iter().all(|&value| value == 0));
            values.fill(value);
        })
    };
    let sums = Vec::from_iter((1..20).map(|value| (value, filled(value).sum())));
    sums.iter().for_each(|(value, sum)| assert_eq!(sum.item::<i32>().unwrap(), value * 700_001));
}
