//! Threads, async code, and the spans that show what they wait for.

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Barrier, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use gradlo::prelude::*;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::with_default;
use tracing::{Event, Metadata, Subscriber};

use crate::common::{assert_error, mesh, values};

/// Calls a function with the name of each new span.
struct OnSpan<F>(F, AtomicU64);

impl<F: Fn(&'static str) + 'static> Subscriber for OnSpan<F> {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes) -> Id {
        self.0(span.metadata().name());
        Id::from_u64(self.1.fetch_add(1, Ordering::Relaxed))
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn watching<T>(
    on_span: impl Fn(&'static str) + Send + Sync + 'static,
    body: impl FnOnce() -> T,
) -> T {
    // With only one subscriber, `tracing` lets whichever thread comes first decide for all.
    let _other = tracing::Dispatch::new(OnSpan(|_| {}, AtomicU64::new(1)));
    with_default(OnSpan(on_span, AtomicU64::new(1)), body)
}

#[test]
fn spans_show_each_stage_of_a_call() {
    let (names, function) = (Arc::new(Mutex::new(Vec::new())), jit(|x: Tensor| x * 1234));
    let seen = names.clone();
    watching(
        move |name| seen.lock().unwrap().push(name),
        || {
            (0..2).for_each(|_| assert_eq!(values(&function.call(1).unwrap()), [1234.0]));
        },
    );
    let call = ["transfer", "run", "transfer"];
    assert_eq!(*names.lock().unwrap(), [&["trace", "compile"][..], &call, &call].concat());
}

#[test]
fn a_compile_does_not_block_cached_calls() {
    let function = jit(|x: Tensor| x.sum() * 4321);
    function.call(Tensor::arange(2)).unwrap();
    let meeting = Arc::new(Barrier::new(2));
    let inside = meeting.clone();
    let pause = move |name| (0..2).filter(|_| name == "compile").for_each(|_| _ = inside.wait());
    thread::scope(|scope| {
        scope.spawn(|| watching(pause, || function.call(Tensor::arange(3)).unwrap()));
        meeting.wait();
        assert_eq!(values(&function.call(Tensor::arange(2)).unwrap()), [4321.0]);
        assert_eq!(values(&function.call(Tensor::arange(4)).unwrap()), [6.0 * 4321.0]);
        meeting.wait();
    });
}

#[test]
fn many_threads_trace_and_run_at_once() {
    let power = |x: &Tensor, n: usize| {
        let mut product = x.ones_like();
        scan(&mut product, &Tensor::arange(n), |product, _| *product *= x);
        product.sum()
    };
    let shared = replicate(&mesh(8), |x: Tensor, n: usize| grad(&x, |x| power(x, n)).sum().psum());
    let (shared, start) = (&shared, &Barrier::new(12));
    thread::scope(|scope| {
        for n in (1..=6).chain(1..=6) {
            scope.spawn(move || {
                let (x, slope) = (Tensor::full([8], 2f32), (n << (n - 1)) as f64);
                start.wait();
                for _ in 0..20 {
                    assert_eq!(values(&shared.call(&x, n).unwrap()), [8.0 * slope]);
                    assert_eq!(values(&vmap(&x, |x| grad(x, |x| power(x, n)))), [slope; 8]);
                }
            });
        }
    });
}

/// The future's output, and how often it was not ready.
fn block_on<T>(future: impl Future<Output = T> + Send + 'static) -> (T, usize) {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Waker::from(Arc::new(Unpark(thread::current()))), pin!(future));
    for waits in 0.. {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return (output, waits),
            Poll::Pending => thread::park(),
        }
    }
    unreachable!()
}

#[test]
fn a_result_can_be_awaited() {
    let slow = jit(|mut x: Tensor| {
        scan(&mut x, &Tensor::arange(200), |x, _| *x = x.cos());
        (x.mean(), x)
    });
    let result = slow.call(Tensor::ones([1 << 17])).unwrap();
    let (outcome, waits) = block_on(result.ready());
    assert!(outcome.is_ok() && waits > 0, "{outcome:?} after {waits} waits");
    assert!((values(&result.0)[0] - 0.739_085).abs() < 1e-4);
    assert_error(block_on((Tensor::placeholder([], DType::F32) + 1).ready()).0, &["placeholder"]);
}
