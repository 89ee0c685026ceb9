//! Operations that users write in Rust.

use std::any::TypeId;
use std::hash::Hash;
use std::sync::Arc;

use super::KernelCall;
use crate::autodiff::{Backward, Pull, Reverse, Tangents, or_zeros, with_tangents};
use crate::cache::Key;
use crate::error::{OrPanic, ensure};
use crate::graph::{
    self, Batch, Graph, Input, Lowering, Mapped, Nested, Op, SiteGuard, Ssa, Trace, Types, apply,
    nonlinear,
};
use crate::mesh::AxisSet;
use crate::shape::Type;
use crate::{DType, Runtime, Tensor};

/// An operation that runs as Rust code on the CPU, inside compiled programs, as gradlo's own
/// kernels do. Its fields are its settings, and its `Hash` must cover them all.
///
/// It works under every transformation: `vmap` calls it once for each example, and derivatives come
/// from [`backward`](Self::backward) or else from the [`definition`](Self::definition).
///
/// ```
/// # use gradlo::{Kernel, KernelCall, prelude::*};
/// #[derive(Hash)]
/// struct Cube;
///
/// impl Kernel for Cube {
///     const NAME: &str = "cube";
///
///     fn results(&self, inputs: &[Tensor]) -> Vec<(DType, Vec<usize>)> {
///         vec![(DType::F32, inputs[0].shape().into())]
///     }
///
///     fn run(&self, call: &mut KernelCall) {
///         let (x, y) = (call.input::<f32>(0), call.output::<f32>());
///         y.iter_mut().zip(x).for_each(|(y, x)| *y = x * x * x);
///     }
///
///     fn backward(&self, x: &[Tensor], _: &[Tensor], dy: &[Tensor]) -> Option<Vec<Tensor>> {
///         Some(vec![3 * x[0].square() * &dy[0]])
///     }
/// }
///
/// let slope = grad(&Tensor::from(2.0), |x| Cube.call([x]).remove(0));
/// assert_eq!(slope.item::<f32>()?, 12.0);
/// # Ok::<(), gradlo::Error>(())
/// ```
pub trait Kernel: Hash + Send + Sync + Sized + 'static {
    /// What errors and profiles call it.
    const NAME: &'static str;

    /// The dtype and shape of each result. It is also the place to refuse inputs, by a panic.
    fn results(&self, inputs: &[Tensor]) -> Vec<(DType, Vec<usize>)>;

    /// Fills the results from the inputs alone: a call may be dropped, merged or repeated. A panic
    /// becomes an error of the run.
    fn run(&self, call: &mut KernelCall);

    /// The same in other operations, if it can be written so. That is what runs on accelerators
    /// and with `GRADLO_KERNELS=0`, and what forward mode differentiates. Any array that it needs
    /// must be an input.
    fn definition(&self, _inputs: &[Tensor]) -> Option<Vec<Tensor>> {
        None
    }

    /// The cotangent of each input, from the inputs, the results and the cotangents of those. It
    /// may call other kernels. What it gives for an input of integers is ignored.
    fn backward(
        &self,
        _inputs: &[Tensor],
        _results: &[Tensor],
        _cotangents: &[Tensor],
    ) -> Option<Vec<Tensor>> {
        None
    }

    /// Applies the operation, and returns its results.
    #[track_caller]
    fn call<'a>(self, inputs: impl IntoIterator<Item = &'a Tensor>) -> Vec<Tensor> {
        let inputs: Vec<_> = inputs.into_iter().cloned().collect();
        let results =
            self.results(&inputs).iter().map(|(dtype, shape)| Type::new(*dtype, shape)).collect();
        let op = Custom::new(Arc::new(self), &inputs, results).or_panic(Self::NAME);
        apply(Arc::new(op), &Vec::from_iter(&inputs)).into_vec()
    }
}

/// [`Kernel`] as a trait object.
trait AnyKernel: Send + Sync {
    fn name(&self) -> &'static str;
    fn write_key(&self, key: &mut Key);
    fn emit(self: Arc<Self>, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Vec<Ssa>;
    fn definition(&self, inputs: &[Tensor]) -> Option<Vec<Tensor>>;
    fn backward(&self, all: [&[Tensor]; 3]) -> Option<Vec<Tensor>>;
}

impl<K: Kernel> AnyKernel for K {
    fn name(&self) -> &'static str {
        K::NAME
    }

    fn write_key(&self, key: &mut Key) {
        key.push(&(TypeId::of::<K>(), self));
    }

    fn emit(self: Arc<Self>, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Vec<Ssa> {
        code.kernel(K::NAME, self, inputs, results, |kernel, call| {
            call.clear_outputs();
            kernel.run(call);
        })
    }

    fn definition(&self, inputs: &[Tensor]) -> Option<Vec<Tensor>> {
        Kernel::definition(self, inputs)
    }

    fn backward(&self, [inputs, results, cotangents]: [&[Tensor]; 3]) -> Option<Vec<Tensor>> {
        Kernel::backward(self, inputs, results, cotangents)
    }
}

#[derive(Clone)]
struct Custom {
    kernel: Arc<dyn AnyKernel>,
    results: Types,
    is_defined: bool,
}

pub(crate) fn is_users(op: &dyn Op) -> bool {
    op.downcast::<Custom>().is_some()
}

fn check_alike<'a>(
    what: &str,
    made: &[Tensor],
    like: impl Iterator<Item = &'a Type>,
) -> Result<(), String> {
    let (made, like) = (Vec::from_iter(made.iter().map(Tensor::ty)), Vec::from_iter(like));
    let fits = |(made, like): (&&Type, &&Type)| {
        made.fits(like) || (what == "backward" && !like.dtype.is_float())
    };
    let are_alike = made.len() == like.len() && made.iter().zip(&like).all(fits);
    ensure!(
        are_alike,
        "{what} gives ({}), not ({})",
        graph::list(made.iter()),
        graph::list(like.iter())
    );
    Ok(())
}

impl Custom {
    fn new(kernel: Arc<dyn AnyKernel>, inputs: &[Tensor], results: Types) -> Result<Self, String> {
        let mut types = inputs.iter().map(Tensor::ty).chain(&results);
        ensure!(types.all(|ty| ty.dtype != DType::Bool), "a kernel has no bools: cast them to u8");
        ensure!(!results.is_empty(), "a kernel needs a result");
        let trial = Trace::open_staged(None);
        let defined =
            kernel.definition(&Vec::from_iter(inputs.iter().map(|x| graph::input(x.ty().clone()))));
        if let Some(defined) = &defined {
            check_alike("the definition", defined, results.iter())?;
            if let Some(made) = trial.close(defined)?.captures.first() {
                return Err(format!(
                    "the definition uses an array of its own, {}. Pass that as an input",
                    made.ty()
                ));
            }
        } else if let Ok(runtime) = Runtime::get() {
            let platform = runtime.platform();
            ensure!(
                platform == "cpu",
                "a kernel runs on the CPU, and needs a definition for {platform}"
            );
        }
        Ok(Self { kernel, results, is_defined: defined.is_some() })
    }

    fn define(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        self.kernel.definition(inputs).expect("it has a definition")
    }

    /// By the user's rule, if there is one.
    fn pull(
        &self,
        inputs: &[Tensor],
        results: &[Tensor],
        cotangents: &[Tensor],
    ) -> Option<Vec<Tensor>> {
        let lifted = SiteGuard::lifted();
        let pulled = self.kernel.backward([inputs, results, cotangents])?;
        drop(lifted);
        check_alike("backward", &pulled, inputs.iter().map(Tensor::ty)).or_panic(self.name());
        Some(pulled)
    }

    fn no_derivative(&self) -> ! {
        let (name, site) = (self.name(), graph::site());
        panic!(
            "the kernel {name} at {site} has no derivative. Give it a backward or a definition, \
             or use stop_gradient"
        )
    }
}

impl Op for Custom {
    fn name(&self) -> &'static str {
        self.kernel.name()
    }

    fn write_key(&self, key: &mut Key) {
        key.push(&(TypeId::of::<Self>(), &self.results));
        self.kernel.write_key(key);
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Types, String> {
        let varying: AxisSet = inputs.iter().map(|input| input.varying).collect();
        Ok(self.results.iter().map(|ty| ty.with_varying(varying)).collect())
    }

    fn lower(&self, code: &mut Lowering, inputs: &[&Ssa], results: &[Type]) -> Vec<Ssa> {
        if code.target.may_call_users || !self.is_defined {
            return self.kernel.clone().emit(code, inputs, results);
        }
        let types = inputs.iter().map(|input| &input.ty);
        code.inline(&Graph::of(types, |inputs| self.define(inputs).into()), inputs)
    }

    /// Without a definition it is the transpose of the reverse rule, which is linear.
    fn jvp(&self, inputs: &[Tensor], results: &[Tensor], tangents: &[Option<Tensor>]) -> Tangents {
        if self.is_defined {
            return with_tangents(inputs, tangents, |inputs| self.define(inputs)).1;
        }
        let (zeros, wanted): (Vec<_>, Vec<_>) =
            results.iter().map(|y| (y.zeros_like(), y.dtype().is_float())).unzip();
        let pull = Pull {
            inputs: &zeros,
            results: &[],
            cotangents: tangents,
            wanted: &wanted,
            copies: AxisSet::NONE,
        };
        pull.through(|cotangents| {
            self.pull(inputs, results, cotangents).unwrap_or_else(|| self.no_derivative())
        })
    }

    fn transpose(&self, _: &[Input], _: &[Option<Tensor>]) -> Tangents {
        nonlinear(self.name())
    }

    fn batch(&self, batch: &Batch) -> Vec<Mapped> {
        let mapped = batch.inputs.iter().filter(|input| input.is_mapped);
        let results = crate::scan(
            &mut (),
            &Vec::from_iter(mapped.map(|input| input.tensor.clone())),
            |(), example| {
                let mut example = example.iter();
                let inputs = batch
                    .inputs
                    .iter()
                    .filter_map(|x| if x.is_mapped { example.next() } else { Some(&x.tensor) });
                apply(Arc::new(self.clone()), &Vec::from_iter(inputs)).into_vec()
            },
        );
        results.into_iter().map(Mapped::each).collect()
    }

    fn reverse(&self, _: &[bool], _: AxisSet) -> Result<Option<Reverse>, String> {
        Ok(Some(Reverse::by(Arc::new(self.clone()))))
    }

    fn nested(&self) -> Option<&dyn Nested> {
        None
    }
}

impl Backward for Custom {
    fn cotangents(&self, pull: &Pull) -> Tangents {
        let given: Vec<_> =
            pull.cotangents.iter().zip(pull.results).map(|(dy, y)| or_zeros(dy, y)).collect();
        match self.pull(pull.inputs, pull.results, &given) {
            Some(pulled) => {
                let widen =
                    |(dx, x): (Tensor, &Tensor)| Some(dx.widen(x.ty().varying | pull.copies));
                pulled.into_iter().zip(pull.inputs).map(widen).collect()
            }
            None if self.is_defined => pull.through(|inputs| self.define(inputs)),
            None => self.no_derivative(),
        }
    }
}
