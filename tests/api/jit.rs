//! Compiled functions: when they trace, what they capture, and what they may overwrite.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use gradlo::prelude::*;

use crate::common::{assert_error, assert_panics, mesh, values};

#[derive(Default)]
struct Traces(AtomicUsize);

impl Traces {
    fn note(&self) -> usize {
        self.0.fetch_add(1, Ordering::Relaxed)
    }

    fn count(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

#[test]
fn traces_once_for_each_shape_dtype_and_structure() {
    let traces = Traces::default();
    let scale = jit(|x: Tensor, times: i32| {
        traces.note();
        x * times
    });
    let calls = [
        (Tensor::from(1.0), 2),
        (5.0.into(), 2),
        (5.0.into(), 3),
        (5.into(), 3),
        (Tensor::ones([1]), 2),
        (7.0.into(), 2),
    ];
    let results =
        calls.map(|(x, times)| (values(&scale.call(x, times).unwrap())[0], traces.count()));
    assert_eq!(results, [(2.0, 1), (10.0, 1), (15.0, 2), (15.0, 3), (2.0, 4), (14.0, 4)]);
}

#[test]
fn compiles_ahead_from_placeholders() {
    let traces = Traces::default();
    let double = jit(|x: Tensor| {
        traces.note();
        x * 2
    });
    double.compile(Tensor::placeholder([2], DType::F32)).unwrap();
    assert_eq!(
        (values(&double.call(Tensor::ones([2])).unwrap()), traces.count()),
        (vec![2.0, 2.0], 1)
    );
}

#[test]
fn stablehlo_has_source_lines_and_no_captured_values() {
    let secret = Tensor::from(1234.5);
    let (shift, line) = (jit(|x: Tensor| x.exp() + &secret), line!());
    let text = shift.stablehlo(Tensor::ones([3])).unwrap();
    assert!(
        text.contains("stablehlo.exponential")
            && text.contains(&format!("\"{}\":{line}:", file!())),
        "{text}"
    );
    assert!(text.contains("%1: tensor<f32>") && !text.contains("1.2345"), "{text}");

    let gradient =
        jit(|layer: &Linear, x: Tensor| grad(layer, |layer| layer.forward(&x).tanh().mean()));
    let text = gradient.stablehlo(&Linear::new(&mut Rng::new(0), 3, 2), Tensor::ones([3])).unwrap();
    assert!(
        text.lines().filter(|line| line.starts_with("#loc")).all(|line| line.contains(file!())),
        "{text}"
    );
}

#[test]
fn a_captured_tensor_that_is_replaced_is_seen() {
    let offset = Mutex::new(Tensor::from(1.0));
    let shift = jit(|x: Tensor| x + &*offset.lock().unwrap() + Tensor::new([0.0f32, 0.5]));
    assert_eq!(values(&shift.call(1.0).unwrap()), [2.0, 2.5]);
    *offset.lock().unwrap() = 10.0.into();
    assert_eq!(values(&shift.call(1.0).unwrap()), [11.0, 11.5]);
}

#[test]
fn state_is_updated_in_place_but_never_under_a_clone() {
    let count = |state: &mut Tensor| *state += 1;
    for step in [jit(count), replicate(&mesh(8), count)] {
        // The first holds memory that the device reads in place.
        let start = Tensor::zeros([1 << 19]);
        assert!(step.stablehlo(&mut start.clone()).unwrap().contains("tf.aliasing_output = 0"));
        let (mut state, mut kept) = (start.clone(), vec![start]);
        for _ in 0..3 {
            step.call(&mut state).unwrap();
            step.call(&mut state).unwrap();
            let reader = &state + 0;
            step.call(&mut state).unwrap();
            kept.extend([reader, state.clone()]);
        }
        assert_eq!(
            Vec::from_iter(kept.iter().map(|x| values(x)[77])),
            [0.0, 2.0, 3.0, 5.0, 6.0, 8.0, 9.0]
        );
    }
}

#[test]
fn memory_that_a_device_reads_in_place_is_never_written() {
    let (single, host) = (mesh(1), Tensor::zeros([1 << 19]));
    let mut state = single.shard(&host.reshape([2, -1])).unwrap();
    jit(|state: &mut Tensor| *state += 1).call(&mut state).unwrap();
    assert_eq!((values(&state)[0], values(&host)[0]), (1.0, 0.0));
}

#[test]
fn state_may_be_swapped_shared_and_resized() {
    let shuffle = jit(|(a, b, c): &mut (Tensor, Tensor, Tensor)| {
        std::mem::swap(a, b);
        *c = Tensor::concat([&*c, a], 0);
        a.clone()
    });
    let one = Tensor::ones([1]) * 1;
    let mut state = (one.clone(), &one * 2, one);
    let results = [(); 2].map(|()| shuffle.call(&mut state).unwrap());
    assert_eq!(results.each_ref().map(values), [[2.0], [1.0]]);
    assert_eq!(
        [&state.0, &state.1, &state.2].map(values),
        [vec![1.0], vec![2.0], vec![1.0, 2.0, 1.0]]
    );
}

#[test]
fn changing_structure_is_an_error_that_loses_nothing() {
    #[derive(Tree)]
    struct State {
        total: Tensor,
        steps: usize,
    }
    let mut state = State { total: 1.0.into(), steps: 0 };
    let step =
        jit(|state: &mut State| *state = State { total: &state.total + 1, steps: state.steps + 1 });
    assert_error(step.call(&mut state), &["jit: `steps` was 0 and has become 1"]);
    assert_eq!((values(&state.total), state.steps), (vec![1.0], 0));
    assert_error(
        jit(|all: &mut Vec<Tensor>| all.clear()).call(&mut vec![1.into()]),
        &["1 long has become 0 long"],
    );
}

#[test]
fn a_failed_trace_leaves_nothing_behind() {
    let traces = Traces::default();
    let flaky = jit(|x: Tensor| x * 2 + Tensor::zeros([if traces.note() == 0 { 3 } else { 2 }]));
    assert_panics("cannot broadcast", || flaky.call(Tensor::ones([2])));
    assert_eq!(values(&flaky.call(Tensor::ones([2])).unwrap()), [2.0, 2.0]);
}

#[test]
fn an_escaped_tensor_says_where_it_came_from() {
    let leak = Mutex::new(None);
    jit(|x: Tensor| *leak.lock().unwrap() = Some(x * 2)).call(1.0).unwrap();
    let escaped = leak.into_inner().unwrap().unwrap();
    assert_error(escaped.item::<f32>(), &["has left the transformation", file!()]);
    assert_error(jit(|x: Tensor| x).call(&escaped), &["has left the transformation"]);
    assert_panics("has left the transformation", || escaped.exp());
    assert_panics("has left the transformation", || &escaped + Tensor::ones([2]));
}

#[test]
fn nests_and_serves_many_threads() {
    let inner = jit(|total: &mut Tensor, x: Tensor| *total += x);
    let outer: Jit<'static, fn(&mut Tensor, Tensor)> =
        replicate(&mesh(8), move |total: &mut Tensor, x: Tensor| {
            inner.call(total, x.sum().psum()).unwrap();
        });
    std::thread::scope(|scope| {
        for start in 0..4 {
            let outer = &outer;
            scope.spawn(move || {
                let mut total = Tensor::from(start);
                (0..50).for_each(|_| outer.call(&mut total, Tensor::arange(8)).unwrap());
                assert_eq!(total.item::<i32>().unwrap(), start + 50 * 28);
            });
        }
    });
}
