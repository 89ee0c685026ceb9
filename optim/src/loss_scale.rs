//! Dynamic loss scaling, which keeps small f16 gradients from rounding to zero.

use gradlo_core::functional::widened;
use gradlo_core::{Borrowed, Collectives, DType, Loss, Tensor, Tree, one_program, value_and_grad};

use crate::optimizer::trained;

/// Scales the loss up and its gradients down again. The scale halves when a gradient is not finite,
/// and doubles after a run of finite ones, as in PyTorch. bf16 needs none of this.
///
/// Use it with [`Rule::skip_non_finite`](crate::Rule::skip_non_finite), and keep it in the state.
///
/// ```
/// # use gradlo::{optim::LossScale, prelude::*};
/// let (mut scale, x) = (LossScale::default(), Param::new(Tensor::from(1.0)));
/// let (_, gradient) = scale.value_and_grad(&x, |x| x.cast(DType::F16).cast(DType::F32) * 1e-8);
/// assert!(gradient.item::<f32>()? > 0.99e-8); // less than any f16
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct LossScale {
    scale: Tensor,
    /// The finite gradients since the scale last changed.
    run: Tensor,
    patience: usize,
}

/// A scale of 65,536 that doubles after 2,000 finite gradients.
impl Default for LossScale {
    fn default() -> Self {
        Self::new(65_536.0, 2000)
    }
}

impl LossScale {
    /// Starts at `scale`, which doubles after `patience` finite gradients in a row. It never falls
    /// below 1.
    #[track_caller]
    pub fn new(scale: f64, patience: usize) -> Self {
        assert!(
            (1.0..f32::MAX.into()).contains(&scale),
            "LossScale: the scale {scale} must be at least 1"
        );
        Self {
            scale: (scale as f32).into(),
            run: 0.into(),
            patience: patience.min(i32::MAX as usize),
        }
    }

    /// The present scale, as an f32 scalar.
    pub fn scale(&self) -> &Tensor {
        &self.scale
    }

    /// As `value_and_grad`, and neither result is scaled.
    #[track_caller]
    pub fn value_and_grad<B: Borrowed, L: Loss>(
        &mut self,
        at: B,
        function: impl FnOnce(B::Lent<'_>) -> L,
    ) -> (L, B::Tree) {
        let point = at.copy();
        for (path, param) in trained(&point) {
            assert!(
                param.dtype() != DType::F16,
                "LossScale: `{path}` is f16, so its gradient would round to zero after all. Keep \
                 the weights in f32, and call cast_params inside the function"
            );
        }
        one_program!({
            let ((_, result), scaled) = value_and_grad(at, |at| {
                let result = function(at);
                let loss = widened(result.loss());
                (self.scale.cast(loss.dtype()) * loss, result)
            });
            let mut is_finite = Tensor::from(true);
            let gradient = scaled.map_tensors(|x| {
                if !x.dtype().is_float() {
                    return x.clone();
                }
                is_finite &= x.is_finite().all();
                let wide = widened(x);
                (&wide / self.scale.cast(wide.dtype())).cast(x.dtype())
            });
            self.adjust(&is_finite.pmin());
            (result, gradient)
        })
    }

    fn adjust(&mut self, is_finite: &Tensor) {
        let (run, doubled) = (&self.run + 1, &self.scale * 2);
        let is_due = run.greater_equal(self.patience);
        let grown = (&is_due & doubled.is_finite()).select(doubled, &self.scale);
        self.scale = is_finite.select(grown, (&self.scale / 2).maximum(1));
        self.run = (is_finite & !is_due).select(run, 0);
    }
}
