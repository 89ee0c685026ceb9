//! Mistakes with layers and optimizers are named, at the user's line.

use gradlo::nn::*;
use gradlo::optim::muon;
use gradlo::prelude::*;

use crate::common::{assert_panics, values};

#[test]
fn layers_refuse_what_does_not_fit() {
    let (rng, mode, x) = (&mut Rng::new(0), &mut Mode::eval(), Tensor::ones([2, 3, 4]));
    assert_panics("do not both divide into 2 groups", || Conv::grouped(rng, 3, 4, [3], 2));
    assert_panics("Channels come last", || Conv::new(rng, 3, 4, [2]).forward(&x));
    assert_panics("one spatial axis for each", || Pool::max([2, 2]).forward(&x));
    assert_panics("the last of size 1", || LayerNorm::new(1).forward(&x));
    assert_panics("the last of size 3", || BatchNorm::new(3).forward(&x, mode));
    assert_panics("the same dtype and shape", || {
        squared_error(&Tensor::ones([3, 1]), &Tensor::ones([3]))
    });
    assert_panics("the label 4 at position 1", || {
        CrossEntropy::default().ignore(-1).mean(&x.slice(0), &Tensor::new([-1, 4, 0]))
    });
    assert_panics("needs a state of f32[2, 5]", || {
        let gru = Gru::new(rng, 4, 5);
        gru.forward(&x, None, &mut gru.zero_state(1))
    });
    assert_panics("Select::matrices()", || Init::HeNormal.apply(&mut LayerNorm::new(2), rng, "*"));

    let layer = Attention::new(rng, 4, 2);
    assert_panics("cannot multiply", || {
        layer.forward(&Tensor::ones([2, 3, 5]), &Mask::all(), None, mode)
    });
    assert_panics("does not broadcast", || {
        layer.forward(&x, &Mask::all().keys(&Tensor::full([2, 4], true)), None, mode)
    });
    assert_panics("use Mask::bias", || Mask::all().pairs(&Tensor::zeros([3, 3])));
    assert_panics("as many queries as keys", || {
        layer.forward_cross(&x, &Tensor::ones([2, 5, 4]), &Mask::causal(), mode)
    });
    assert_panics("do not go into a cache", || {
        layer.forward(&x, &Mask::all(), Some(&mut layer.cache(2, 2)), mode)
    });
}

#[test]
fn an_id_out_of_range_never_reads_another_row() {
    let table = Embedding::new(&mut Rng::new(0), 3, 1);
    assert_panics("-1 at position 0 is out of range", || table.forward(&Tensor::new([-1])));
    let rows = jit(|ids: Tensor| table.forward(&ids)).call(Tensor::new([-1, 3, 2])).unwrap();
    assert_eq!(values(&rows.is_nan()), [1.0, 1.0, 0.0]);
}

#[test]
fn rules_refuse_what_they_lack() {
    let layer = Linear::new(&mut Rng::new(0), 2, 2);
    assert_panics("\"beta1\" does not name", || sgd(0.1).betas(0.9, 0.9));
    assert_panics("below 1", || adam(0.1).betas(0.9, 1.0));
    assert_panics("at least 0", || adam(-0.1));
    assert_panics("never ends", || Schedule::constant().then(Schedule::warmup(2)));
    assert_panics("\"*.bias\" matches no path", || {
        Optimizer::new(&layer, adam(0.1).scale_rate("*.bias", 2.0))
    });
    let (message, _) =
        crate::panics::caught(|| Optimizer::new(&layer, muon(0.1, "*"))).unwrap_err();
    assert!(message.contains("`bias` is no matrix"), "{message}");
}

#[test]
fn a_label_out_of_range_spoils_its_gradient_unless_it_is_masked_out() {
    let gradient = jit(|mask: Tensor, labels: Tensor| {
        grad(&Tensor::zeros([2, 2]), |x| cross_entropy(x, &labels).masked_mean(&mask))
    });
    let of = |mask: [bool; 2]| gradient.call(Tensor::new(mask), Tensor::new([1, -100])).unwrap();
    assert_eq!(values(&of([true, true]).is_nan()), [0.0, 0.0, 1.0, 1.0]);
    assert_eq!(values(&of([true, false])), [0.5, -0.5, 0.0, 0.0]);
}

#[test]
fn f16_scores_do_not_overflow_and_f16_weights_get_no_loss_scale() {
    let x = Tensor::full([1, 1, 2, 64], 100f32).cast(DType::F16);
    for keys in [x.clone(), -&x] {
        assert_eq!(
            values(&attention(&x, &keys, &x, &Mask::all().keys(&Tensor::new([[1, 0]])))),
            values(&x)
        );
    }
    assert_panics("is f16", || {
        gradlo::optim::LossScale::default().value_and_grad(&Param::new(x), |x| x.sum())
    });
    assert_panics("set it with betas", || adam(0.1).momentum(0.9));
}
