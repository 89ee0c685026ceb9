//! Reductions across devices, a device's position, and the widening that is the sum's transpose.

use super::bridge::Crossing;
use super::exchange::Exchange;
use super::operand::Fixed;
use crate::error::{OrPanic, ensure};
use crate::graph::{
    self, Batch, Input, Lowering, Primitive, SiteGuard, Ssa, bind, nonlinear, table,
};
use crate::mesh::AxisSet;
use crate::shape::Type;
use crate::tree::{self, Leaf, Walk};
use crate::{DType, Tensor, Tree};

/// Reductions across devices, for a tensor or for each tensor of a tree.
///
/// Outside `replicate`, `pmap` and `shard_map` there is one device, so they leave the values as
/// they are, and one step function serves everywhere. A sum has the dtype of [`Tensor::sum`].
/// Unless the axis is named, they keep apart the shards of a `Param` that `shard_map` splits, or of
/// its gradient.
///
/// ```
/// # use gradlo::prelude::*;
/// # gradlo::init(Options::default().host_device_count(4))?;
/// let share = pmap(|x: Tensor| &x / x.psum());
/// let shares = share.call(Tensor::new([1.0f32, 1.0, 2.0, 4.0]))?;
/// assert_eq!(shares.to_vec::<f32>()?, [0.125, 0.125, 0.25, 0.5]);
/// # Ok::<(), gradlo::Error>(())
/// ```
pub trait Collectives: Tree + Sized {
    /// The sum over the mesh axes along which devices hold different values.
    ///
    /// A constant is summed over all axes, so the sum of 1 is the number of devices; if some do not
    /// split the batch, name the axis. Any other value that is the same on all devices is a
    /// mistake: it has probably been summed already.
    #[must_use]
    #[track_caller]
    fn psum(&self) -> Self {
        reduce(self, Collective::Sum, None)
    }

    /// The mean over the mesh axes along which devices hold different values. A value that is the
    /// same on all devices is left as it is. Integers and booleans that differ give f32.
    #[must_use]
    #[track_caller]
    fn pmean(&self) -> Self {
        reduce(self, Collective::Mean, None)
    }

    /// The largest over the mesh axes along which devices hold different values, or NaN if there is
    /// one. Ties share the gradient equally.
    #[must_use]
    #[track_caller]
    fn pmax(&self) -> Self {
        reduce(self, Collective::Max, None)
    }

    /// As [`pmax`](Self::pmax), with the smallest.
    #[must_use]
    #[track_caller]
    fn pmin(&self) -> Self {
        reduce(self, Collective::Min, None)
    }

    /// As [`psum`](Self::psum), over one axis of the mesh.
    #[must_use]
    #[track_caller]
    fn psum_over(&self, axis: &str) -> Self {
        reduce(self, Collective::Sum, Some(axis))
    }

    /// As [`pmean`](Self::pmean), over one axis of the mesh.
    #[must_use]
    #[track_caller]
    fn pmean_over(&self, axis: &str) -> Self {
        reduce(self, Collective::Mean, Some(axis))
    }

    /// As [`pmax`](Self::pmax), over one axis of the mesh.
    #[must_use]
    #[track_caller]
    fn pmax_over(&self, axis: &str) -> Self {
        reduce(self, Collective::Max, Some(axis))
    }

    /// As [`pmin`](Self::pmin), over one axis of the mesh.
    #[must_use]
    #[track_caller]
    fn pmin_over(&self, axis: &str) -> Self {
        reduce(self, Collective::Min, Some(axis))
    }
}

impl<T: Tree> Collectives for T {}

/// This device's position along a mesh axis, as an i32 scalar.
///
/// ```
/// # use gradlo::prelude::*;
/// # gradlo::init(Options::default().host_device_count(4))?;
/// let shift = pmap(|x: Tensor| x + axis_index(Mesh::DATA));
/// assert_eq!(shift.call(Tensor::full([3], 10))?.to_vec::<i32>()?, [10, 11, 12]);
/// # Ok::<(), gradlo::Error>(())
/// ```
#[track_caller]
pub fn axis_index(axis: &str) -> Tensor {
    bind(AxisIndex(named_axis(axis).or_panic("axis_index")), &[])
}

/// This device's position along the axes that split the batch, if there is a mesh.
pub(crate) fn batch_index() -> Option<Tensor> {
    graph::scope().map(|scope| device_index(scope.batch_axes))
}

pub(crate) fn device_index(axes: AxisSet) -> Tensor {
    bind(AxisIndex(axes), &[])
}

pub(super) fn named_axis(name: &str) -> Result<AxisSet, String> {
    let outside = || format!("there is no axis {name:?} outside replicate, pmap and shard_map");
    graph::scope().ok_or_else(outside)?.mesh.axis(name)
}

/// The mesh axes along which an operation waits for other devices.
pub(crate) fn communicates_along(op: &dyn graph::Op) -> AxisSet {
    let sum = op.downcast().map(|&AllReduce(axes)| axes);
    sum.or(op.downcast().map(Exchange::waits_along)).unwrap_or(AxisSet::NONE)
}

pub(crate) fn is_widening(op: &dyn graph::Op) -> bool {
    op.downcast::<Widen>().is_some()
}

#[derive(Clone, Copy, PartialEq)]
enum Collective {
    Sum,
    Mean,
    Max,
    Min,
}

#[track_caller]
fn reduce<T: Tree>(tree: &T, collective: Collective, axis: Option<&str>) -> T {
    let name = ["psum", "pmean", "pmax", "pmin"][collective as usize];
    let (scope, axis) = (graph::scope(), axis.map(named_axis).transpose().or_panic(name));
    let count = |axes| Fixed(scope.as_ref().map_or(1, |scope| scope.mesh.count(axes)) as u64);
    let (_site, mut reduced) = (SiteGuard::caller(), Vec::new());
    scope.iter().for_each(|scope| scope.reductions.update(|count| count + 1));
    for leaf @ Leaf { tensor: x, path, .. } in &Walk::named(tree).leaves {
        let unsharded = scope.as_ref().map(|at| at.mesh.all_axes() - at.sharded_along(leaf));
        let asked = axis.or(unsharded).unwrap_or(AxisSet::NONE);
        let varying = asked & x.ty().varying;
        if let Some(scope) =
            scope.as_ref().filter(|_| collective == Collective::Mean && axis.is_none())
        {
            scope.check_mean(|| tree::describe(path, x), varying).or_panic(name);
        }
        reduced.push(match collective {
            Collective::Sum => {
                let constant = check_summable(x, path, asked).or_panic(name);
                let mut sum = x.to_summable().all_reduce(varying);
                if !constant.is_empty() {
                    sum *= count(constant);
                    graph::mark_summed(&sum, constant);
                }
                sum
            }
            _ if varying.is_empty() => Tensor::clone(x),
            Collective::Mean => x.to_float().mean_across(varying),
            // XLA's own maximum over devices loses NaN.
            Collective::Max => x.expanded(0).gathered(varying, 0).max_along(0),
            Collective::Min => x.expanded(0).gathered(varying, 0).min_along(0),
        });
    }
    tree::refilled(tree, reduced)
}

/// The axes along which the sum is that of a constant.
pub(super) fn check_summable(x: &Tensor, path: &str, asked: AxisSet) -> Result<AxisSet, String> {
    let is_plain = asked.is_empty() || !(asked & x.ty().varying).is_empty();
    let Some(scope) = graph::scope().filter(|_| !is_plain) else { return Ok(AxisSet::NONE) };
    let (constant, names) = (asked & graph::constant_along(x), scope.mesh.names(asked));
    ensure!(
        constant.is_empty() || names.len() == 1 || (constant - scope.batch_axes).is_empty(),
        "a constant could be summed over any of {names:?}, which do not all split the batch. Name \
         the axis, with psum_over"
    );
    if constant.is_empty() {
        scope.doubt(format!(
            "{} is already the same on all devices along {names:?}, so the sum would only \
             multiply it by {}. Remove the psum, or use pmean, which leaves such values alone",
            tree::describe(path, x),
            scope.mesh.count(asked),
        ))?;
    }
    Ok(constant)
}

impl Tensor {
    /// The sum over `axes`, along all of which the tensor varies.
    #[track_caller]
    pub(crate) fn all_reduce(&self, axes: AxisSet) -> Self {
        if axes.is_empty() {
            return self.clone();
        }
        let sum = bind(AllReduce(axes), &[self]);
        graph::mark_summed(&sum, axes);
        sum
    }

    /// The mean of floats over `axes`, along all of which they vary.
    pub(crate) fn mean_across(&self, axes: AxisSet) -> Self {
        let Some(scope) = graph::scope().filter(|_| !axes.is_empty()) else { return self.clone() };
        let count = Fixed(scope.mesh.count(axes) as u64);
        (self.widened_float().all_reduce(axes) / count).cast(self.dtype())
    }

    /// The same values, counted as varying along `axes` too.
    #[track_caller]
    pub(crate) fn widen(&self, axes: AxisSet) -> Self {
        let added = axes - self.ty().varying;
        if added.is_empty() || !graph::is_tracing() {
            return self.clone();
        }
        let _site = SiteGuard::caller();
        graph::widen_once(self, added, || bind(Widen(added), &[self]))
    }
}

#[derive(Hash)]
pub(super) struct AllReduce(pub AxisSet);

impl Primitive for AllReduce {
    fn name(&self) -> &'static str {
        "psum"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].with_varying(inputs[0].varying - self.0))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let groups = code.target.mesh.groups(self.0);
        if groups[0].len() == 1 {
            return inputs[0].clone();
        }
        let groups = format_args!("replica_groups = {}", table(&groups));
        code.accumulating(inputs, result, |code, inputs, result| {
            if code.target.is_bridged {
                return code.cross(Crossing::Sum, self.0, inputs[0], result);
            }
            code.reduction("stablehlo.all_reduce", inputs, "stablehlo.add", groups, result)
        })
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        Some(tangents[0].as_ref()?.all_reduce(self.0))
    }

    fn transpose(&self, _: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        vec![Some(cotangent.widen(self.0))]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.get(0).all_reduce(self.0)
    }
}

#[derive(Hash)]
pub(super) struct Widen(AxisSet);

impl Primitive for Widen {
    fn name(&self) -> &'static str {
        "widen"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].with_varying(inputs[0].varying | self.0))
    }

    fn lower(&self, _: &mut Lowering, inputs: &[&Ssa], _: &Type) -> Ssa {
        inputs[0].clone()
    }

    /// Under a per-replica loss the tangent varies already, so no sum arises in the gradient.
    fn jvp(&self, _: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        Some(tangents[0].as_ref()?.widen(self.0))
    }

    fn transpose(&self, _: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        vec![Some(cotangent.all_reduce(self.0))]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        batch.get(0).widen(self.0)
    }
}

/// The row-major position along some axes.
#[derive(Hash)]
struct AxisIndex(AxisSet);

impl Primitive for AxisIndex {
    fn name(&self) -> &'static str {
        "axis_index"
    }

    fn infer(&self, _: &[&Type]) -> Result<Type, String> {
        Ok(Type::new(DType::I32, &[]).with_varying(self.0))
    }

    fn lower(&self, code: &mut Lowering, _: &[&Ssa], result: &Type) -> Ssa {
        let replica = match code.target.is_bridged {
            true => code.of_replica(code.target.mesh.local_replicas()),
            false => code.plain("stablehlo.replica_id", &[], &result.with_dtype(DType::U32)),
        };
        let replica = code.plain("stablehlo.convert", &[&replica], result);
        let with = |code: &mut Lowering, operation, x: &Ssa, number: usize| {
            let number = code.constant(crate::dtype::Scalar::of(number as i32), &[]);
            code.plain(operation, &[x, &number], result)
        };
        let mut index = code.constant(crate::dtype::Scalar::of(0), &[]);
        for (size, stride) in code.target.mesh.strides(self.0) {
            let above = with(code, "stablehlo.divide", &replica, stride);
            let position = with(code, "stablehlo.remainder", &above, size);
            let earlier = with(code, "stablehlo.multiply", &index, size);
            index = code.plain("stablehlo.add", &[&earlier, &position], result);
        }
        index
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, _: &[Option<Tensor>]) -> Option<Tensor> {
        None
    }

    fn transpose(&self, _: &[Input], _: &Tensor) -> Vec<Option<Tensor>> {
        nonlinear(self.name())
    }

    fn batch(&self, _: &Batch) -> Tensor {
        unreachable!("it has no inputs")
    }
}
