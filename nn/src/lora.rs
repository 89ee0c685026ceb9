//! Low-rank adapters, which fine-tune a model by few parameters.

use gradlo_core::functional::widened;
use gradlo_core::{
    DType, Error, ErrorKind, Param, Result, Rng, Select, Tensor, Tree, Weights, eval_shape,
    one_program,
};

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
    fn new(rng: &mut Rng, weight: &Tensor, rank: usize, alpha: f64) -> Self {
        let dtype = if weight.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let [down, up] = [
            Init::LecunNormal.draw(rng, [weight.dim(-2), rank]),
            Tensor::zeros([rank, weight.dim(-1)]),
        ]
        .map(|values| Param::new(values.cast(dtype)));
        Self { down, up, scale: ((alpha / rank as f64) as f32).into() }
    }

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
            layer.lora = Some(Lora::new(rng, &layer.weight, rank, alpha));
        }
    });
}

/// Gives a model the adapters that [`Weights::trained`] has taken from its like, with their ranks
/// and scales, and loads the other tensors too. All else is frozen. After an error the model is as
/// it was.
///
/// ```
/// # use gradlo::{nn, prelude::*};
/// let new = || nn::Attention::new(&mut Rng::new(0), 64, 4);
/// let (mut tuned, mut fresh) = (new(), new());
/// nn::add_lora(&mut tuned, &mut Rng::new(1), "query", 8, 16.0);
/// nn::load_lora(&mut fresh, &Weights::trained(&tuned)?)?;
/// assert_eq!(fresh.summary(), tuned.summary());
/// # Ok::<(), gradlo::Error>(())
/// ```
pub fn load_lora(model: &mut impl Tree, weights: &Weights) -> Result<()> {
    let adapters = |all: Weights| {
        all.flat_map(|name, x| format!(".{name}").contains(".lora.").then_some((name, x)))
    };
    let (stored, mut adapted) = (adapters(weights.clone()), model.duplicate());
    if stored.iter().next().is_none() {
        return Err(Error::new(ErrorKind::Mismatch, "load_lora: the weights hold no adapters"));
    }
    adapted.update_parts(|path, layer: &mut Linear| {
        let down = weights.get(format!("{path}.lora.down").trim_start_matches('.'));
        if let Some(&[_, rank]) = down.map(Tensor::shape) {
            layer.lora = Some(eval_shape(|| Lora::new(&mut Rng::new(0), &layer.weight, rank, 1.0)));
        }
    });
    stored.check_fit(&adapters(Weights::of(&adapted)?))?;
    weights.load_part_into(&mut adapted)?;
    let names: std::collections::HashSet<_> =
        weights.iter().map(|(name, _)| name.to_string()).collect();
    let loaded = Select::new(move |path, _| names.contains(path));
    adapted.freeze(!loaded.clone());
    adapted.unfreeze(loaded);
    *model = adapted;
    Ok(())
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
