//! Tensor parallelism: which weights of a transformer are split, and along which axis.

use std::collections::HashMap;

use gradlo_core::{Error, ErrorKind, Mesh, Result, Spec, Tree};

use crate::{Attention, FeedForward, Linear};

/// The spec that gives each device along the mesh axis `over` its own heads of every [`Attention`]
/// of `model`, and its own hidden units of every [`FeedForward`]. Each of those layers then takes
/// one sum over the devices each way. All other tensors stay whole.
///
/// It serves for any tree that holds the model. A tensor whose path ends with a weight's path, and
/// that has its shape, is split like it: its gradient, or its moments in an optimizer.
///
/// ```
/// # use gradlo::{nn::{Activation, FeedForward, tensor_parallel}, prelude::*};
/// # gradlo::init(Options::default().host_device_count(8))?;
/// let mesh = Mesh::new(&gradlo::devices()?, &[("data", 2), ("model", 4)])?.batch_over(&["data"])?;
/// let mlp = FeedForward::new(&mut Rng::new(0), 16, 64, Activation::Gelu);
/// let specs = [tensor_parallel(&mlp, &mesh, "model")?, Spec::batch()];
/// let forward = shard_map(&mesh, specs, [Spec::batch()], |mlp: &FeedForward, x: Tensor| mlp.forward(&x));
/// assert_eq!(forward.call(&mlp, Tensor::ones([6, 16]))?.shape(), [6, 16]);
/// # Ok::<(), gradlo::Error>(())
/// ```
pub fn tensor_parallel(model: &impl Tree, mesh: &Mesh, over: &str) -> Result<Spec> {
    let mistake = |why: String| Error::new(ErrorKind::Usage, format!("tensor_parallel: {why}"));
    let devices = mesh
        .axis_size(over)
        .ok_or_else(|| mistake(format!("the mesh ({mesh}) has no axis {over:?}")))?;
    let (mut cuts, mut layers) = (HashMap::new(), Vec::new());
    for (path, layer) in model.named_parts::<Attention>() {
        let first = vec![("query", &layer.query), ("key", &layer.key), ("value", &layer.value)];
        layers.push((path, layer.kv_heads(), "heads of keys", first, ("output", &layer.output)));
    }
    for (path, layer) in model.named_parts::<FeedForward>() {
        let first =
            layer.gate.iter().map(|gate| ("gate", gate)).chain([("up", &layer.up)]).collect();
        let units = layer.up.weight.shape().last().copied().unwrap_or(0);
        layers.push((path, units, "hidden units", first, ("down", &layer.down)));
    }
    if layers.is_empty() && devices > 1 {
        return Err(mistake("the model has no Attention and no FeedForward to split".into()));
    }
    for (path, count, what, first, last) in layers {
        if !count.is_multiple_of(devices) {
            return Err(mistake(format!(
                "the {count} {what} of `{path}` do not divide among {devices} devices along \
                 {over:?}"
            )));
        }
        let mut cut = |(name, layer): (&str, &Linear), axis: isize, which: &[&str]| {
            for (own, x) in
                layer.named_tensors().into_iter().filter(|(own, _)| which.contains(&&own[..]))
            {
                let full = format!("{path}.{name}.{own}");
                cuts.insert(full.trim_start_matches('.').to_string(), (x.shape().to_vec(), axis));
            }
        };
        first.into_iter().for_each(|layer| cut(layer, -1, &["weight", "bias", "lora.up"]));
        cut(last, -2, &["weight", "lora.down"]);
    }
    let over = over.to_string();
    Ok(Spec::by_path_and_shape(move |path, shape| {
        let mut ends = std::iter::successors(Some(path), |path| Some(path.split_once('.')?.1));
        // A result has the shape of its shard.
        let fits = |(whole, axis): &&(Vec<usize>, isize)| {
            let cut = whole.len().wrapping_add_signed(*axis);
            let is_like = |at: usize| {
                shape[at] == whole[at]
                    || (at == cut && shape[at] * devices == whole[at] && shape[at] > 1)
            };
            shape.len() == whole.len() && (0..shape.len()).all(is_like)
        };
        let found = ends.find_map(|end| cuts.get(end)).filter(fits);
        found.filter(|_| devices > 1).map_or(Spec::whole(), |&(_, axis)| Spec::split(axis, &over))
    }))
}
