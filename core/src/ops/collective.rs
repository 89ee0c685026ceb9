//! Sums across devices, a device's position, and the widening that is the sum's transpose.

use super::operand::Fixed;
use crate::error::{OrPanic, ensure};
use crate::graph::{self, Input, Lowering, Primitive, SiteGuard, Ssa, bind, nonlinear};
use crate::mesh::AxisSet;
use crate::shape::Type;
use crate::{DType, Mesh, Tensor, Tree};

/// Reductions across devices, for a tensor or for each tensor of a tree.
///
/// Outside `replicate` and `pmap` there is one device, so `psum` and `pmean` leave the values as
/// they are, and one step function serves everywhere. A sum has the dtype of [`Tensor::sum`].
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
    /// A constant is summed over all axes, so the sum of 1 is the number of devices. Any other
    /// value that is the same on all devices is a mistake: it has probably been summed already.
    #[track_caller]
    fn psum(&self) -> Self {
        reduce(self, Collective::Sum, None)
    }

    /// The mean over the mesh axes along which devices hold different values. A value that is the
    /// same on all devices is left as it is. Integers and booleans that differ give f32.
    #[track_caller]
    fn pmean(&self) -> Self {
        reduce(self, Collective::Mean, None)
    }

    /// As [`psum`](Self::psum), over one axis of the mesh.
    #[track_caller]
    fn psum_over(&self, axis: &str) -> Self {
        reduce(self, Collective::Sum, Some(axis))
    }

    /// As [`pmean`](Self::pmean), over one axis of the mesh.
    #[track_caller]
    fn pmean_over(&self, axis: &str) -> Self {
        reduce(self, Collective::Mean, Some(axis))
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

/// This device's position in the whole mesh, if there is one.
pub(crate) fn replica_index() -> Option<Tensor> {
    graph::mesh().map(|mesh| bind(AxisIndex(mesh.all_axes()), &[]))
}

fn named_axis(name: &str) -> Result<AxisSet, String> {
    graph::mesh()
        .ok_or_else(|| format!("there is no axis {name:?} outside replicate and pmap"))?
        .axis(name)
}

#[derive(Clone, Copy, PartialEq)]
enum Collective {
    Sum,
    Mean,
}

#[track_caller]
fn reduce<T: Tree>(tree: &T, collective: Collective, axis: Option<&str>) -> T {
    let name = if collective == Collective::Sum { "psum" } else { "pmean" };
    let (mesh, axis) = (graph::mesh(), axis.map(named_axis).transpose().or_panic(name));
    let asked = axis.or(mesh.as_ref().map(Mesh::all_axes)).unwrap_or(AxisSet::NONE);
    if let (Collective::Sum, Some(mesh)) = (collective, &mesh) {
        let leaves = tree.named_tensors();
        leaves.iter().try_for_each(|(path, x)| check_summable(x, path, mesh, asked)).or_panic(name);
    }
    let _site = SiteGuard::caller();
    let count = |axes| Fixed(mesh.as_ref().map_or(1, |mesh| mesh.count(axes)) as u64);
    tree.map_tensors(|x| {
        let varying = asked & x.ty().varying;
        match collective {
            Collective::Mean if varying.is_empty() => x.clone(),
            Collective::Mean => x.to_float().all_reduce(varying) / count(varying),
            Collective::Sum => {
                let (constant, sum) = (
                    (asked & graph::constant_along(x)) - varying,
                    x.to_summable().all_reduce(varying),
                );
                if constant.is_empty() {
                    return sum;
                }
                let sum = sum * count(constant);
                graph::mark_summed(&sum, constant);
                sum
            }
        }
    })
}

fn check_summable(x: &Tensor, path: &str, mesh: &Mesh, asked: AxisSet) -> Result<(), String> {
    ensure!(
        asked.is_empty() || !(asked & (x.ty().varying | graph::constant_along(x))).is_empty(),
        "{} is already the same on all devices along {:?}, so the sum would only multiply it by \
         {}. Remove the psum, or use pmean, which leaves such values alone",
        crate::tree::describe(path, x),
        mesh.names(asked),
        mesh.count(asked),
    );
    Ok(())
}

impl Tensor {
    /// The sum over `axes`, along all of which the tensor varies.
    #[track_caller]
    pub(super) fn all_reduce(&self, axes: AxisSet) -> Self {
        if axes.is_empty() {
            return self.clone();
        }
        let sum = bind(AllReduce(axes), &[self]);
        graph::mark_summed(&sum, axes);
        sum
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
struct AllReduce(AxisSet);

impl Primitive for AllReduce {
    fn name(&self) -> &'static str {
        "psum"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].with_varying(inputs[0].varying - self.0))
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let groups = code.target.mesh.groups(self.0);
        let (count, size) = (groups.len(), groups[0].len());
        if size == 1 || result.len() == 0 {
            return inputs[0].retyped(result);
        }
        let groups =
            format_args!("replica_groups = dense<{groups:?}> : tensor<{count}x{size}xi64>");
        code.reduction("stablehlo.all_reduce", inputs, "stablehlo.add", groups, result)
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        Some(tangents[0].as_ref()?.all_reduce(self.0))
    }

    fn transpose(&self, _: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        vec![Some(cotangent.widen(self.0))]
    }
}

#[derive(Hash)]
struct Widen(AxisSet);

impl Primitive for Widen {
    fn name(&self) -> &'static str {
        "widen"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        Ok(inputs[0].with_varying(inputs[0].varying | self.0))
    }

    fn lower(&self, _: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        inputs[0].retyped(result)
    }

    /// Under a per-replica loss the tangent varies already, so no sum arises in the gradient.
    fn jvp(&self, _: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        Some(tangents[0].as_ref()?.widen(self.0))
    }

    fn transpose(&self, _: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        vec![Some(cotangent.all_reduce(self.0))]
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
        let replica = code.plain("stablehlo.replica_id", &[], &result.with_dtype(DType::U32));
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
}
