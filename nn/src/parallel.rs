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
/// The function sees the shards, and the layers and optimizers know of them. A sum of your own over
/// a split weight needs `psum_over`; a loss that lacks it is refused.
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
    if devices > 1 && mesh.splits_batch(over) {
        return Err(mistake(format!(
            "the devices along {over:?} need the same rows, and the mesh splits the batch along \
             it. Name the other axes in Mesh::batch_over"
        )));
    }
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
    Ok(Spec::by_leaf(move |leaf| {
        let mut ends = std::iter::successors(Some(leaf.path), |path| Some(path.split_once('.')?.1));
        let Some((whole, axis)) = ends.find_map(|end| cuts.get(end)).filter(|_| devices > 1) else {
            return Spec::whole();
        };
        let (split, mut shard) = (Spec::split(*axis, &over), whole.clone());
        shard[whole.len().wrapping_add_signed(*axis)] /= devices;
        match leaf.is_result {
            false if leaf.shape == whole => split,
            true if leaf.shape == whole => split.whole_inside(),
            true if leaf.shape == shard && leaf.is_per_replica => split,
            _ => Spec::whole(),
        }
    }))
}
