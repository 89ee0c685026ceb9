//! Collectives that move parts of a tensor between the devices along one mesh axis.

use super::bridge::Crossing;
use super::collective::{check_summable, device_index, named_axis};
use crate::Tensor;
use crate::error::{OrPanic, ensure};
use crate::graph::{self, Batch, Input, Lowering, Primitive, Ssa, bind, linear, table};
use crate::mesh::AxisSet;
use crate::shape::Type;

impl Tensor {
    /// The parts of all devices along the mesh axis `over`, joined along `axis` in the devices'
    /// order. The result is the same on all of them.
    ///
    /// ```
    /// # use gradlo::prelude::*;
    /// let mesh = Mesh::all(&gradlo::init(Options::default().host_device_count(4))?);
    /// let reverse = replicate(&mesh, |x: Tensor| x.all_gather(Mesh::DATA, 0).flip(0));
    /// assert_eq!(reverse.call(Tensor::arange(4))?.to_vec::<i32>()?, [3, 2, 1, 0]);
    /// # Ok::<(), gradlo::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn all_gather(&self, over: &str, axis: isize) -> Self {
        let axes = named_axis(over).or_panic("all_gather");
        self.gathered(axes, self.ty().axis(axis).or_panic("all_gather"))
    }

    /// The sum over the devices along the mesh axis `over`, of which each keeps only its own part
    /// along `axis`. It has the dtype of [`Tensor::sum`].
    #[must_use]
    #[track_caller]
    pub fn psum_scatter(&self, over: &str, axis: isize) -> Self {
        const NAME: &str = "psum_scatter";
        let axes = named_axis(over).or_panic(NAME);
        check_summable(self, "", axes).or_panic(NAME);
        self.to_summable().exchange(axes, Kind::SumScatter(self.ty().axis(axis).or_panic(NAME)))
    }

    /// Cuts `split` into one part for each device along the mesh axis `over`, sends each its part,
    /// and joins those that arrive along `concat`.
    #[must_use]
    #[track_caller]
    pub fn all_to_all(&self, over: &str, split: isize, concat: isize) -> Self {
        const NAME: &str = "all_to_all";
        let (split, concat) = (self.ty().axis(split), self.ty().axis(concat));
        let kind = Kind::AllToAll { split: split.or_panic(NAME), concat: concat.or_panic(NAME) };
        self.exchange(named_axis(over).or_panic(NAME), kind)
    }

    /// Sends the tensor between devices along the mesh axis `over`, for each pair of positions
    /// `(from, to)`. No position may send or receive twice. One that receives nothing gets zeros.
    #[must_use]
    #[track_caller]
    pub fn ppermute(&self, over: &str, pairs: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let axes = named_axis(over).or_panic("ppermute");
        self.exchange(axes, Kind::Permute(pairs.into_iter().take(devices(axes) + 1).collect()))
    }

    #[track_caller]
    pub(crate) fn gathered(&self, axes: AxisSet, axis: usize) -> Self {
        let whole = self.exchange(axes, Kind::Gather(axis));
        graph::mark_summed(&whole, axes);
        whole
    }

    #[track_caller]
    pub(super) fn exchange(&self, axes: AxisSet, kind: Kind) -> Self {
        bind(Exchange { axes, devices: devices(axes), kind }, &[&self.widen(axes)])
    }
}

fn devices(axes: AxisSet) -> usize {
    graph::scope().map_or(1, |scope| scope.mesh.count(axes))
}

#[derive(Clone, Hash)]
pub(super) struct Exchange {
    axes: AxisSet,
    devices: usize,
    kind: Kind,
}

#[derive(Clone, Hash)]
pub(super) enum Kind {
    Gather(usize),
    SumScatter(usize),
    AllToAll { split: usize, concat: usize },
    Permute(Vec<(usize, usize)>),
}

impl Exchange {
    /// XLA makes one permutation of all devices, even if no pair crosses another axis.
    pub fn waits_along(&self) -> AxisSet {
        if matches!(self.kind, Kind::Permute(_)) { AxisSet::ALL } else { self.axes }
    }

    /// Its axes and its call of the bridge, if the parts lie as that takes them.
    pub fn crossing(&self) -> Option<(AxisSet, Crossing)> {
        match self.kind {
            Kind::Gather(0) => Some((self.axes, Crossing::Gather)),
            Kind::SumScatter(0) => Some((self.axes, Crossing::SumScatter)),
            _ => None,
        }
    }

    fn parted(&self, ty: &Type, axis: usize) -> Result<Type, String> {
        let (size, devices) = (ty.shape[axis], self.devices);
        ensure!(
            size.is_multiple_of(devices),
            "axis {axis} of {ty} does not divide among {devices} devices"
        );
        Ok(ty.resized(axis, size / devices))
    }

    /// The bridge takes and gives the parts along a first axis.
    fn bridged(&self, code: &mut Lowering, x: &Ssa, result: &Type) -> Ssa {
        let sizes = |ty: &Type, axis: usize| {
            let before: usize = ty.shape[..axis].iter().product();
            [before, ty.len() / before / self.devices]
        };
        let (crossing, split, concat) = match self.kind {
            Kind::Gather(axis) => (Crossing::Gather, None, Some(axis)),
            Kind::SumScatter(axis) => (Crossing::SumScatter, Some(axis), None),
            Kind::AllToAll { split, concat } => (Crossing::AllToAll, Some(split), Some(concat)),
            Kind::Permute(ref pairs) => {
                return code.cross(
                    Crossing::Permute(
                        pairs.iter().map(|&(from, to)| [from as u32, to as u32]).collect(),
                    ),
                    self.axes,
                    x,
                    result,
                );
            }
        };
        let parts = split.map(|axis| sizes(&x.ty, axis)).map_or(x.clone(), |[before, after]| {
            code.define(&[x], |x| x[0].reshaped(&[before, self.devices, after]).moved(1, 0))
        });
        let Some([before, after]) = concat.map(|axis| sizes(result, axis)) else {
            return code.accumulating(&[&parts], result, |code, parts, result| {
                code.cross(crossing, self.axes, parts[0], result)
            });
        };
        let stacked = result.with_shape(&[self.devices, before, after]);
        let stacked = code.cross(crossing, self.axes, &parts, &stacked);
        code.define(&[&stacked], |x| x[0].moved(0, 1).reshaped(&result.shape))
    }

    fn joined(&self, ty: &Type, axis: usize) -> Type {
        ty.resized(axis, ty.shape[axis].saturating_mul(self.devices))
    }
}

impl Primitive for Exchange {
    fn name(&self) -> &'static str {
        match self.kind {
            Kind::Gather(_) => "all_gather",
            Kind::SumScatter(_) => "psum_scatter",
            Kind::AllToAll { .. } => "all_to_all",
            Kind::Permute(_) => "ppermute",
        }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Type, String> {
        let (ty, devices) = (inputs[0], self.devices);
        match self.kind {
            Kind::Gather(axis) => Ok(self.joined(ty, axis).with_varying(ty.varying - self.axes)),
            Kind::SumScatter(axis) => self.parted(ty, axis),
            Kind::AllToAll { split, concat } => Ok(self.joined(&self.parted(ty, split)?, concat)),
            Kind::Permute(ref pairs) => {
                for (at, &(from, to)) in pairs.iter().enumerate() {
                    let is_new = pairs[..at].iter().all(|pair| pair.0 != from && pair.1 != to);
                    ensure!(
                        is_new && from.max(to) < devices,
                        "({from}, {to}) names a position twice, or one beyond the {devices} \
                         devices"
                    );
                }
                Ok(ty.clone())
            }
        }
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], result: &Type) -> Ssa {
        let members = code.target.mesh.groups(self.axes);
        let groups = format!("replica_groups = {}", table(&members));
        match self.kind {
            Kind::Permute(ref pairs) if pairs.is_empty() => code.zeros(result),
            _ if self.devices == 1 => inputs[0].clone(),
            _ if code.target.is_bridged => self.bridged(code, inputs[0], result),
            Kind::Gather(axis) => {
                let attributes = format_args!("all_gather_dim = {axis} : i64, {groups}");
                code.emit("stablehlo.all_gather", inputs, attributes, result)
            }
            Kind::SumScatter(axis) => code.accumulating(inputs, result, |code, inputs, result| {
                let attributes = format_args!("scatter_dimension = {axis} : i64, {groups}");
                code.reduction(
                    "stablehlo.reduce_scatter",
                    inputs,
                    "stablehlo.add",
                    attributes,
                    result,
                )
            }),
            Kind::AllToAll { split, concat } => {
                let attributes = format_args!(
                    "split_dimension = {split} : i64, concat_dimension = {concat} : i64, \
                     split_count = {} : i64, {groups}",
                    self.devices
                );
                code.emit("stablehlo.all_to_all", inputs, attributes, result)
            }
            Kind::Permute(ref pairs) => {
                let in_group =
                    |group: Vec<usize>| pairs.iter().map(move |&(a, b)| [group[a], group[b]]);
                let pairs = table(&Vec::from_iter(members.into_iter().flat_map(in_group)));
                let attributes = format_args!("source_target_pairs = {pairs}");
                code.emit("stablehlo.collective_permute", inputs, attributes, result)
            }
        }
    }

    fn jvp(&self, _: &[Tensor], _: &Tensor, tangents: &[Option<Tensor>]) -> Option<Tensor> {
        linear(self, tangents)
    }

    fn transpose(&self, inputs: &[Input], cotangent: &Tensor) -> Vec<Option<Tensor>> {
        let send = |kind| bind(Self { kind, ..*self }, &[cotangent]);
        vec![Some(match self.kind {
            Kind::Gather(axis) => {
                let len = inputs[0].ty().shape[axis];
                let start =
                    device_index(self.axes).cast(crate::DType::I64) * super::Fixed(len as u64);
                cotangent.dynamic_slice(&start, len, axis as isize)
            }
            Kind::SumScatter(axis) => send(Kind::Gather(axis)).widen(self.axes),
            Kind::AllToAll { split, concat } => {
                send(Kind::AllToAll { split: concat, concat: split })
            }
            Kind::Permute(ref pairs) => {
                send(Kind::Permute(pairs.iter().map(|&(a, b)| (b, a)).collect()))
            }
        })]
    }

    fn batch(&self, batch: &Batch) -> Tensor {
        let kind = match self.kind {
            Kind::Gather(axis) => Kind::Gather(axis + 1),
            Kind::SumScatter(axis) => Kind::SumScatter(axis + 1),
            Kind::AllToAll { split, concat } => {
                Kind::AllToAll { split: split + 1, concat: concat + 1 }
            }
            ref permute => permute.clone(),
        };
        batch.bind(Self { kind, ..*self })
    }
}
