//! What each row of the table must pass.

use std::sync::LazyLock;

use gradlo::prelude::*;
use gradlo::{bf16, f16};
use serde_json::Value;

use crate::table::{Op, ROWS};

/// Written by `references/ops.py`.
pub static JAX: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../references/ops.json")).unwrap());

/// Each float dtype, and the error that it may have.
const FLOATS: [(DType, f64); 4] =
    [(DType::F64, 1e-10), (DType::F32, 1e-5), (DType::F16, 6e-3), (DType::Bf16, 4e-2)];

/// A tensor on the host.
#[derive(Clone)]
pub struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

macro_rules! dtypes {
    ($($variant:ident $name:literal $type:ty: $from:expr, $to:expr;)*) => {
        pub const DTYPES: &[(DType, &str)] = &[$((DType::$variant, $name)),*];

        impl Array {
            pub fn tensor(&self) -> Tensor {
                let values = self.values.iter().copied();
                match self.dtype {
                    $(DType::$variant => Tensor::from_vec(values.map($from).collect(), &self.shape),)*
                    other => panic!("{other} is not covered"),
                }
            }
        }

        fn values(tensor: &Tensor) -> Vec<f64> {
            match tensor.dtype() {
                $(DType::$variant => tensor.to_vec::<$type>().unwrap().into_iter().map($to).collect(),)*
                other => panic!("{other} is not covered"),
            }
        }
    };
}

dtypes! {
    Bool "bool" bool: |x| x != 0.0, f64::from;
    I8 "int8" i8: |x| x as i8, f64::from;
    I16 "int16" i16: |x| x as i16, f64::from;
    I32 "int32" i32: |x| x as i32, f64::from;
    I64 "int64" i64: |x| x as i64, |x| x as f64;
    U8 "uint8" u8: |x| x as u8, f64::from;
    U16 "uint16" u16: |x| x as u16, f64::from;
    U32 "uint32" u32: |x| x as u32, f64::from;
    U64 "uint64" u64: |x| x as u64, |x| x as f64;
    F16 "float16" f16: f16::from_f64, f64::from;
    Bf16 "bfloat16" bf16: bf16::from_f64, f64::from;
    F32 "float32" f32: |x| x as f32, f64::from;
    F64 "float64" f64: |x| x, |x| x;
}

fn numbers(text: &Value) -> Vec<f64> {
    text.as_str().unwrap().split_whitespace().map(|number| number.parse().unwrap()).collect()
}

impl Array {
    /// A stored array, with `float` in the place of f64.
    pub fn stored(stored: &Value, float: DType) -> Self {
        let (dtype, _) = *DTYPES.iter().find(|(_, name)| stored[0] == *name).unwrap();
        let shape = serde_json::from_value(stored[1].clone()).unwrap();
        Self {
            dtype: if dtype == DType::F64 { float } else { dtype },
            shape,
            values: numbers(&stored[2]),
        }
    }

    /// Fixed values for cotangents and directions, the first kind as in the references.
    fn pattern(like: &Tensor, offset: usize) -> Self {
        let values = (0..like.size()).map(|at| (((at * 5 + offset) % 11) as f64 - 4.5) / 4.0);
        Self { dtype: like.dtype(), shape: like.shape().into(), values: values.collect() }
    }

    /// Another example with the same values, which is valid wherever this one is.
    fn rotated(&self, by: usize) -> Self {
        let mut rotated = self.clone();
        rotated.values.rotate_left(by % self.values.len().max(1));
        rotated
    }
}

/// The tolerance is relative to the largest finite value. NaN and infinities must match.
#[track_caller]
fn assert_close(found: &[f64], expected: &[f64], tolerance: f64, what: &str) {
    let largest = expected.iter().filter(|x| x.is_finite()).fold(0.1, |most, x| x.abs().max(most));
    let agree = |(a, b): (&f64, &f64)| {
        a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= tolerance * largest
    };
    let all_agree = found.len() == expected.len() && found.iter().zip(expected).all(agree);
    assert!(all_agree, "{what}:\n   found {found:?}\nexpected {expected:?}");
}

/// The value, and then the gradient of its weighted sum for each float input.
fn with_gradients(op: Op, inputs: &Vec<Tensor>) -> Vec<Tensor> {
    let mut all = vec![op(inputs)];
    if all[0].dtype().is_float() && inputs[0].dtype().is_float() {
        let gradients = grad(inputs, |x| weighted(&op(x)));
        all.extend(gradients.into_iter().filter(|gradient| gradient.dtype().is_float()));
    }
    all
}

fn weighted(value: &Tensor) -> Tensor {
    (value * Array::pattern(value, 0).tensor()).sum()
}

fn tensors(arrays: &[Array]) -> Vec<Tensor> {
    arrays.iter().map(Array::tensor).collect()
}

fn flat(tensors: &[Tensor]) -> Vec<f64> {
    tensors.iter().flat_map(values).collect()
}

pub fn inputs(case: &Value, float: DType) -> Vec<Array> {
    case["inputs"].as_array().unwrap().iter().map(|input| Array::stored(input, float)).collect()
}

pub fn row(name: &str) {
    let &(_, _, op) = ROWS.iter().find(|row| row.0 == name).unwrap();
    let cases = JAX[name].as_array().unwrap();
    against_jax(op, cases);

    let point = inputs(&cases[0], DType::F64);
    let compiled = jit(|inputs: &Vec<Tensor>| with_gradients(op, inputs));
    let at = |point: &[Array]| compiled.call(&tensors(point)).unwrap();
    let alike = |case: &&Value| case["inputs"][0][0] == cases[0]["inputs"][0][0];
    for case in cases.iter().filter(alike).filter(|case| case["kind"] != "empty") {
        let point = inputs(case, DType::F64);
        let eager = with_gradients(op, &tensors(&point));
        let compared = if case["kind"] == "not finite" { 1 } else { eager.len() };
        assert_close(&flat(&eager[..compared]), &flat(&at(&point)[..compared]), 1e-12, "eager");
    }
    against_a_loop(op, &point, &at);
    // Its derivative is not that of its values, which is its purpose.
    if at(&point).len() > 1 && name != "stop_gradient" {
        against_differences(op, &point, &at);
    }
}

/// All cases in all dtypes, as one program.
fn against_jax(op: Op, cases: &[Value]) {
    let floats = |case: &Value| match (case["inputs"][0][0] == "float64", &case["kind"]) {
        (true, kind) if kind == "plain" => &FLOATS[..],
        (true, _) => &FLOATS[..2],
        (false, _) => &FLOATS[..1],
    };
    let runs: Vec<_> =
        cases.iter().flat_map(|case| floats(case).iter().map(move |float| (case, float))).collect();
    let given = runs.iter().map(|(case, (float, _))| tensors(&inputs(case, *float))).collect();
    let all =
        jit(|all: &Vec<Vec<Tensor>>| Vec::from_iter(all.iter().map(|x| with_gradients(op, x))));
    for ((case, &(float, tolerance)), found) in runs.into_iter().zip(all.call(&given).unwrap()) {
        let (expected, inputs) = (Array::stored(&case["value"], float), inputs(case, float));
        let what = format!("{} {}, {:?}", case["kind"], inputs[0].dtype, flat(&tensors(&inputs)));
        assert_eq!(
            (found[0].dtype(), found[0].shape()),
            (expected.dtype, &expected.shape[..]),
            "{what}"
        );
        let tolerance = if expected.dtype == DType::F32 { FLOATS[1].1 } else { tolerance };
        assert_close(&values(&found[0]), &expected.values, tolerance, &format!("value of {what}"));
        for (at, expected) in case["gradients"].as_array().into_iter().flatten().enumerate() {
            let what = format!("gradient {at} of {what}");
            assert_close(&values(&found[at + 1]), &numbers(expected), tolerance, &what);
        }
    }
}

type Evaluate<'a> = &'a dyn Fn(&[Array]) -> Vec<Tensor>;

/// Values and gradients under `vmap`, with all inputs mapped and with each alone.
fn against_a_loop(op: Op, point: &[Array], at: Evaluate) {
    const SIZE: usize = 3;
    let count = point.len();
    let choices = (0..count).filter(|_| count > 1).map(Some).chain([None]);
    let example = |only: Option<usize>, by: usize| {
        let each = |input: usize| {
            point[input].rotated(if only.is_none_or(|i| i == input) { by } else { 0 })
        };
        Vec::from_iter((0..count).map(each))
    };
    let stacked = (0..count).map(|input| Array {
        shape: [&[SIZE], &point[input].shape[..]].concat(),
        values: (0..SIZE).flat_map(|by| point[input].rotated(by).values).collect(),
        ..point[input]
    });
    let mapped = jit(|stacked: &Vec<Tensor>, shared: &Vec<Tensor>| {
        let with = |only: Option<usize>| match only {
            None => vmap(stacked, |inputs| with_gradients(op, inputs)),
            Some(input) => vmap(&stacked[input], |x| {
                let mut inputs = shared.clone();
                inputs[input] = x.clone();
                with_gradients(op, &inputs)
            }),
        };
        Vec::from_iter(choices.clone().map(with))
    });
    let found = mapped.call(&tensors(&Vec::from_iter(stacked)), &tensors(point)).unwrap();
    for (only, found) in choices.clone().zip(found) {
        let looped: Vec<_> = (0..SIZE).map(|by| at(&example(only, by))).collect();
        for (output, found) in found.iter().enumerate() {
            assert_eq!(found.shape()[1..], *looped[0][output].shape());
            let expected = Vec::from_iter(looped.iter().flat_map(|all| values(&all[output])));
            assert_close(&values(found), &expected, 1e-12, &format!("vmap of input {only:?}"));
        }
    }
}

/// The slopes of the value and of the gradient, by each mode.
fn against_differences(op: Op, point: &[Array], at: Evaluate) {
    const STEP: f64 = 1e-6;
    let direction: Vec<_> = (3..).zip(tensors(point)).map(|(i, x)| Array::pattern(&x, i)).collect();
    let moved = |step: f64| {
        let mut moved = point.to_vec();
        for (x, dx) in moved.iter_mut().zip(&direction).filter(|(x, _)| x.dtype.is_float()) {
            x.values.iter_mut().zip(&dx.values).for_each(|(x, dx)| *x += step * dx);
        }
        let all = at(&moved);
        [flat(&all[..1]), flat(&all[1..])]
    };
    let (after, before) = (moved(STEP), moved(-STEP));
    let slope = |at: usize| {
        Vec::from_iter(after[at].iter().zip(&before[at]).map(|(a, b)| (a - b) / (2.0 * STEP)))
    };
    let derivatives = jit(|point: &Vec<Tensor>, direction: &Vec<Tensor>| {
        let gradient = |x: &Vec<Tensor>| grad(x, |x| weighted(&op(x)));
        let (_, (tangent, over_reverse)) = jvp(point, direction, |x| (op(x), gradient(x)));
        let twice_reverse = vjp(point, gradient).1.call(direction);
        let over_forward = grad(point, |x| weighted(&jvp(x, direction, |x| op(x)).1));
        (tangent, [over_reverse, twice_reverse, over_forward])
    });
    let (tangent, seconds) = derivatives.call(&tensors(point), &tensors(&direction)).unwrap();
    assert_close(&values(&tangent), &slope(0), 1e-6, "first derivative");
    for (mut second, how) in seconds.into_iter().zip(["jvp of grad", "vjp of grad", "grad of jvp"])
    {
        second.retain(|tensor| tensor.dtype().is_float());
        assert_close(&flat(&second), &slope(1), 1e-6, how);
    }
}
