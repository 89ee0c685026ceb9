//! Cross-entropy with label smoothing, class weights and ignored targets.

use gradlo_core::functional::{BatchDevices, check_labels, rows, type_of, widened};
use gradlo_core::{DType, Tensor, one_program};

use crate::cross_entropy;
use crate::loss::weighted;

/// [`cross_entropy`] with the options of PyTorch's, from logits `[…, classes]` and integer labels
/// `[…]`. Half-precision logits give an f32 loss.
///
/// ```
/// # use gradlo::{nn::CrossEntropy, prelude::*};
/// let loss = CrossEntropy::default().label_smoothing(0.1).ignore(-100);
/// let mean = loss.mean(&Tensor::zeros([2, 4]), &Tensor::new([3, -100]));
/// assert!((mean.item::<f32>()? - 4f32.ln()).abs() < 1e-6);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct CrossEntropy {
    smoothing: f64,
    weights: Option<Tensor>,
    ignored: Option<i32>,
}

impl CrossEntropy {
    /// Spreads this share of each target evenly over all classes.
    #[must_use]
    #[track_caller]
    pub fn label_smoothing(self, share: f64) -> Self {
        assert!(
            (0.0..=1.0).contains(&share),
            "CrossEntropy: the smoothing {share} is not in 0 to 1"
        );
        Self { smoothing: share, ..self }
    }

    /// Scales the loss of each class by its entry of the floats `[classes]`.
    #[must_use]
    pub fn weights(self, weights: impl Into<Tensor>) -> Self {
        Self { weights: Some(weights.into()), ..self }
    }

    /// Leaves out the examples with this label, whatever their logits are.
    #[must_use]
    pub fn ignore(self, label: i32) -> Self {
        Self { ignored: Some(label), ..self }
    }

    /// The loss of each example, which is 0 for those that are ignored.
    #[track_caller]
    pub fn each(&self, logits: &Tensor, labels: &Tensor) -> Tensor {
        one_program!(self.losses_and_weights(logits, labels).0)
    }

    /// The sum of the losses, divided by that of the weights of their labels, or 0 if all are
    /// ignored. Inside `replicate` or `pmap` both sums cover all devices.
    #[track_caller]
    pub fn mean(&self, logits: &Tensor, labels: &Tensor) -> Tensor {
        one_program!({
            let (losses, weights) = self.losses_and_weights(logits, labels);
            let devices = BatchDevices::of(&losses);
            let count = devices.mean(&weights.sum());
            devices.mean(&losses.sum()) / count.equal(0).select(1, &count)
        })
    }

    #[track_caller]
    fn losses_and_weights(&self, logits: &Tensor, labels: &Tensor) -> (Tensor, Tensor) {
        let classes = logits.shape().last().copied().unwrap_or(0);
        assert!(
            classes > 0
                && labels.dtype().is_integer()
                && logits.shape()[..logits.ndim() - 1] == *labels.shape(),
            "CrossEntropy: the logits {} need a last axis of classes, and integer labels of the \
             other sizes, not {}",
            type_of(logits),
            type_of(labels)
        );
        check_labels("CrossEntropy", labels, classes, self.ignored);
        let (mut logits, mut labels, mut counts) =
            (widened(logits), labels.clone(), Tensor::from(true));
        if let Some(ignored) = self.ignored {
            let wide = if labels.dtype() == DType::I32 { DType::I32 } else { DType::I64 };
            counts = labels.cast(wide).not_equal(ignored);
            (logits, labels) = (counts.expand_dims(-1).select(logits, 0), counts.select(labels, 0));
        }
        let mut losses = cross_entropy(&logits, &labels);
        let (mut of_classes, mut of_labels) =
            (Tensor::ones([classes]).cast(losses.dtype()), losses.ones_like());
        if let Some(weights) = &self.weights {
            assert!(
                weights.dtype().is_float() && weights.shape() == [classes],
                "CrossEntropy: the weights {} must be floats, one for each of {classes} classes",
                type_of(weights)
            );
            of_classes = weights.cast(losses.dtype());
            of_labels = rows("CrossEntropy", &of_classes, &labels);
            losses *= &of_labels;
        }
        if self.smoothing > 0.0 {
            let spread = -weighted(&of_classes, &logits.log_softmax(-1)).mean_along(-1);
            losses = losses * (1.0 - self.smoothing) + spread * self.smoothing;
        }
        (counts.select(losses, 0), counts.select(of_labels, 0))
    }
}
