//! Metrics, progress and events. `tests/interop` has TensorBoard read the events.

use gradlo::prelude::*;
use gradlo::train::{Events, Mean, Metrics, Progress};

use crate::common::{assert_error, mesh};

#[test]
fn across_devices_means_count_each_real_example_once() {
    let step =
        replicate(&mesh(8), |x: Tensor| (Mean::masked(&x, &x.is_finite()), Mean::of(&x.is_nan())));
    let mut metrics = Metrics::default();
    for real in [16, 3] {
        let x = (0..16).map(|at| if at < real { at as f32 } else { f32::NAN }).collect();
        let (value, share) = step.call(Tensor::from_vec(x, [16])).unwrap();
        metrics.add("value", value).and_then(|()| metrics.add("share", share)).unwrap();
    }
    let means = metrics.take().unwrap();
    assert_eq!((means["value"], means["share"]), (123.0 / 19.0, 13.0 / 32.0));
    assert!(metrics.take().unwrap().is_empty());
    assert_error(metrics.add("loss", Tensor::ones([2])), &["loss", "not a scalar"]);
}

#[test]
fn nothing_waits_for_a_step_that_is_running() {
    let slow = jit(|x: Tensor| {
        let mut state = (x, Tensor::from(0));
        while_loop(
            &mut state,
            |state| state.1.less(300),
            |(x, count)| {
                *x = x.matmul(x).tanh();
                *count += 1;
            },
        );
        state.0.mean()
    });
    let folder = tempfile::tempdir().unwrap();
    let (mut metrics, mut progress, mut events) =
        (Metrics::default(), Progress::new(0..1), Events::create(&folder, 0).unwrap());
    let size =
        || folder.path().read_dir().unwrap().next().unwrap().unwrap().metadata().unwrap().len();
    let (empty, loss) = (size(), slow.call(Tensor::ones([500, 500])).unwrap());
    metrics
        .add("loss", &loss)
        .and_then(|()| progress.step(&loss))
        .and_then(|()| events.scalar("loss", 0, &loss))
        .unwrap();
    assert!(!loss.is_ready());
    assert_eq!(metrics.take().unwrap()["loss"], 1.0);
    progress.finish().and_then(|()| events.flush()).unwrap();
    assert!(loss.is_ready() && size() > empty);
}
