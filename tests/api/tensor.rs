//! Making, reading and printing tensors, and the edges of operations.

use gradlo::prelude::*;

use crate::common::{assert_error, values};

#[test]
fn every_dtype_goes_to_the_device_and_back() {
    macro_rules! round_trips {
        ($($type:ty),*) => {$(
            let ends = [<$type>::MIN, <$type>::MAX];
            let largest = |x: Tensor| [x.slice_along(0..1, 0).max(), x.max(), Tensor::new(ends[1])];
            let found = jit(largest).call(Tensor::new(ends)).unwrap();
            assert_eq!(found.map(|x| x.item::<$type>().unwrap()), [ends[0], ends[1], ends[1]]);
        )*};
    }
    round_trips!(i8, i16, i32, i64, u8, u16, u32, u64, gradlo::f16, gradlo::bf16, f32, f64);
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
fn prints_in_columns() {
    assert_eq!(
        format!("{:?}", Tensor::new([[1, 20], [3, 4]])),
        "i32[2, 2]\n[[ 1, 20],\n [ 3,  4]]"
    );
    assert_eq!(format!("{:.2}", Tensor::from(0.126)), "0.13");
    assert_eq!(format!("{:5.1}", Tensor::new([0.26f32])), "[  0.3]");
    assert_eq!(Tensor::new(0.1 + 0.2).to_string(), "0.30000000000000004");
    assert_eq!(Tensor::new([0.1, f32::NAN, -1.0]).to_string(), "[ 0.1,  NaN, -1.0]");
    assert_eq!(Tensor::new([1.5e-7f32, 20.0]).to_string(), "[1.5e-7,  2.0e1]");
    assert_eq!(Tensor::new([0.1f32]).cast(DType::Bf16).to_string(), "[0.1]");
    assert_eq!(Tensor::new([[[true]], [[false]]]).to_string(), "[[[ true]],\n\n [[false]]]");
    assert_eq!(Tensor::arange(2000).to_string(), "[   0,    1,    2, ..., 1997, 1998, 1999]");
    assert_eq!(Tensor::zeros([2000, 1]).to_string().lines().nth(3), Some(" ...,"));
    let long = Tensor::arange(100).to_string();
    assert!(long.lines().count() == 6 && long.lines().all(|line| line.len() <= 75), "{long}");
    assert_eq!(Tensor::zeros([0, 3]).to_string(), "[]");
}

#[test]
fn goes_to_and_from_slices_and_arrays() {
    let x = Tensor::from_slice(&[1, 2, 3, 4, 5, 6], [3, 2]).matrix_transpose();
    assert_eq!(x.to_array::<[[i32; 3]; 2]>().unwrap(), [[1, 3, 5], [2, 4, 6]]);
    assert_error(x.to_array::<[[i32; 2]; 3]>(), &["i32[2, 3]", "[3, 2]"]);
}

/// Added one by one in their own precision, ones would stop at 256 in bf16 and at 2048 in f16.
#[test]
fn half_precision_accumulates_in_f32() {
    for dtype in [DType::F16, DType::Bf16] {
        let ones = Tensor::ones([4096]).cast(dtype);
        let (column, first) = (ones.reshape([1, 4096, 1]), Tensor::full([4096], 0));
        let totals = [
            ones.sum(),
            ones.matmul(&ones),
            ones.cumsum(0).slice(-1),
            ones.window_sum([4096], [1], 0),
            column.conv(&column.reshape([4096, 1, 1]), &Default::default()),
            ones.slice(..1).zeros_like().at(&first).add(&ones),
            grad(&ones.slice(0), |x| x.broadcast_to([4096]).vecdot(&ones)),
            (&ones * 4096).mean(),
        ];
        for total in totals {
            assert_eq!((total.dtype(), values(&total)), (dtype, vec![4096.0]));
        }
    }
}

#[test]
fn large_values_do_not_spoil_statistics() {
    let x = Tensor::new([1e4f32, 1e4 + 1.0, 1e4 + 2.0]);
    assert!((values(&x.var())[0] - 2.0 / 3.0).abs() < 1e-6);
    assert!((values(&x.logsumexp())[0] - 10_002.407_6).abs() < 2e-3);
    assert_eq!(values(&Tensor::new([0.0f32, -1e4]).log_softmax(0)), [0.0, -1e4]);
    assert_eq!(values(&Tensor::from(3e30).hypot(4e30f32)), [f64::from(5e30f32)]);
    assert_eq!(values(&grad(&Tensor::zeros([2]), |x| x.norm())), [0.0, 0.0]);
}

#[test]
fn integers_keep_all_their_bits() {
    assert_eq!(Tensor::new(3u64).pow(40).item::<u64>().unwrap(), 3u64.pow(40));
    assert_eq!(Tensor::new(3i32).pow(70).item::<i32>().unwrap(), 3i32.wrapping_pow(70));
    assert_eq!(values(&Tensor::new([1, -1, 2]).pow(-3)), [1.0, -1.0, 0.0]);
    let (a, b) = (Tensor::new([i64::MAX, i64::MIN + 1]), Tensor::new([-10i64, 10]));
    let floored = [-922_337_203_685_477_581i64; 2];
    assert_eq!(a.floor_divide(&b).to_vec::<i64>().unwrap(), floored);
    assert_eq!(values(&a.remainder(&b)), [-3.0, 3.0]);
    assert_eq!(values(&Tensor::new([u32::MAX, 1]).argsort(0)), [1.0, 0.0]);
    let close = Tensor::new([u64::MAX, u64::MAX - 1, 0]);
    assert_eq!(
        (values(&close.argsort(0)), values(&close.top_k(1).1)),
        (vec![2.0, 1.0, 0.0], vec![0.0])
    );
}

#[test]
fn a_matrix_that_is_not_positive_definite_has_a_nan_factor() {
    let both = Tensor::new([[[1.0f32, 2.0], [2.0, 1.0]], [[4.0, 0.0], [0.0, 9.0]]]);
    let factors = values(&both.cholesky());
    assert!([0, 2, 3].iter().all(|&at| factors[at].is_nan()) && factors[1] == 0.0, "{factors:?}");
    assert_eq!(factors[4..], [2.0, 0.0, 0.0, 3.0]);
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

/// XLA has other code for large arrays than for small ones.
#[test]
fn the_extremes_of_a_large_array_keep_a_nan_wherever_it_lies() {
    const SIZE: usize = 201;
    let extremes = jit(|x: Tensor| {
        let rows = [1, SIZE];
        let along = [0, 1].map(|axis| [x.max_along(axis), x.min_along(axis)]);
        let windows = [Tensor::window_max, Tensor::window_min]
            .map(|slide| slide(&x, rows, rows, gradlo::Padding::Valid));
        ([along[0].clone(), along[1].clone(), windows], [x.argmax(0), x.argmin(1)])
    });
    let entry = |at: usize| if at / SIZE == at % SIZE { f32::NAN } else { (at % 7) as f32 };
    let x = Tensor::from_vec((0..SIZE * SIZE).map(entry).collect(), [SIZE, SIZE]);
    for dtype in [DType::F16, DType::Bf16, DType::F32, DType::F64] {
        let (found, places) = extremes.call(x.cast(dtype)).unwrap();
        for (case, found) in found.as_flattened().iter().enumerate() {
            assert!(values(found).iter().all(|x| x.is_nan()), "case {case} in {dtype}");
        }
        for places in places {
            assert_eq!(places.to_vec::<i32>().unwrap(), Vec::from_iter(0..SIZE as i32));
        }
    }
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
