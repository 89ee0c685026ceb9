//! Low-rank adapters, which fine-tune a model by few parameters.

use gradlo_core::functional::widened;
use gradlo_core::{DType, Param, Rng, Select, Tensor, Tree, one_program};

use crate::{Init, Linear, dense};

/// What a [`Linear`] adds to its result: `scale · x · down · up`.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
#[non_exhaustive]
pub struct Lora {
    /// `[inputs, rank]`.
    pub down: Param,
    /// `[rank, outputs]`.
    pub up: Param,
    /// alpha / rank, as a scalar. It is a tensor so that it is saved with the other two.
    pub scale: Tensor,
}

impl Lora {
    #[track_caller]
    pub(crate) fn forward(&self, x: &Tensor) -> Tensor {
        let low = dense(x, &self.down.cast(x.dtype()), None) * self.scale.cast(x.dtype());
        dense(&low, &self.up.cast(x.dtype()), None)
    }
}

/// Gives each chosen [`Linear`] an f32 adapter of `rank`. They start at zero, so the model computes
/// what it did. The first call freezes all else: [unfreeze](Tree::unfreeze) a new head after it.
///
/// ```
/// # use gradlo::{nn, prelude::*};
/// let rng = &mut Rng::new(0);
/// let mut model = nn::Attention::new(rng, 64, 4);
/// nn::add_lora(&mut model, rng, ["query", "value"], 8, 16.0);
/// assert!(model.summary().contains("18,688 parameters, 2,048 trained"));
/// ```
#[track_caller]
pub fn add_lora(
    model: &mut impl Tree,
    rng: &mut Rng,
    which: impl Into<Select>,
    rank: usize,
    alpha: f64,
) {
    assert!(rank > 0, "add_lora: the rank must be at least 1");
    let layers = model.named_parts::<Linear>();
    let weights = layers.iter().map(|(path, layer)| (&path[..], layer.weight.tensor()));
    let chosen = which.into().among("add_lora", weights);
    assert!(chosen.contains(&true), "add_lora: no Linear of the model was chosen");
    for ((path, layer), &is_chosen) in layers.iter().zip(&chosen) {
        let is_single = layer.weight.ndim() == 2;
        assert!(
            is_single || !is_chosen,
            "add_lora: `{path}` is a stack: add adapters before stacking"
        );
        let is_free = !is_chosen || layer.lora.is_none();
        assert!(is_free, "add_lora: `{path}` has an adapter already: call merge_lora first");
    }
    if layers.iter().all(|(_, layer)| layer.lora.is_none()) {
        model.freeze("*");
    }
    let mut chosen = chosen.into_iter();
    model.update_parts(|_, layer: &mut Linear| {
        if chosen.next() == Some(true) {
            let (inputs, outputs) = (layer.weight.shape()[0], layer.weight.shape()[1]);
            let dtype = if layer.weight.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
            let [down, up] =
                [Init::LecunNormal.draw(rng, [inputs, rank]), Tensor::zeros([rank, outputs])]
                    .map(|values| Param::new(values.cast(dtype)));
            layer.lora = Some(Lora { down, up, scale: ((alpha / rank as f64) as f32).into() });
        }
    });
}

/// Adds each adapter into its layer's weight, and removes it. What was frozen stays frozen.
pub fn merge_lora(model: &mut impl Tree) {
    model.update_parts(|_, Linear { weight, lora, .. }: &mut Linear| {
        if let Some(Lora { down, up, scale }) = lora.take() {
            weight.set(one_program!({
                let wide = widened(weight);
                let change = down.cast(wide.dtype()).matmul(&up.cast(wide.dtype()))
                    * scale.cast(wide.dtype());
                (wide + change).cast(weight.dtype())
            }));
        }
    });
}
