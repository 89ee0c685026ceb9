//! Writes a graph as StableHLO text.
//!
//! Operations are in MLIR's generic form, which changes least between versions.

use std::fmt::{self, Display, Write};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::mlir::{list, mlir, quoted};
use super::{Graph, Site, Suspects, Types, nans};
use crate::dtype::Scalar;
use crate::kernel::Entry;
use crate::mesh::AxisSet;
use crate::shape::Type;
use crate::{DType, Mesh, Tensor};

/// What a program is lowered for.
pub(crate) struct Target {
    pub mesh: Mesh,
    /// Whether gradlo's CPU kernels are used.
    pub has_kernels: bool,
    /// Whether those of users are called even where they have a definition.
    pub may_call_users: bool,
    /// Whether the replicas are only this process's devices, whose collectives gradlo carries out.
    pub is_bridged: bool,
}

impl Target {
    pub fn replicas(&self) -> usize {
        if self.is_bridged { self.mesh.local_replicas().len() } else { self.mesh.size() }
    }
}

/// A StableHLO module.
pub(crate) struct Module {
    pub text: String,
    /// Where the table of source lines starts.
    locations_at: usize,
    /// See [`Cost::flops`](crate::Cost::flops).
    pub flops: f64,
    /// What its last output counts, if it looks for NaN.
    pub suspects: Option<Suspects>,
    /// The axes of the collectives that gradlo carries out.
    pub crossed: Vec<AxisSet>,
    pub kernels: Vec<Arc<Entry>>,
}

impl Module {
    /// The text without the source lines, so that moving code does not change it.
    pub fn program(&self) -> &str {
        &self.text[..self.locations_at]
    }
}

/// A value in the text.
#[derive(Clone)]
pub(crate) struct Ssa {
    pub(super) id: usize,
    pub ty: Type,
}

/// The body of the function, as it is written.
pub(crate) struct Lowering<'a> {
    pub target: &'a Target,
    text: String,
    values: usize,
    sites: Vec<Site>,
    site_indices: FxHashMap<Site, usize>,
    site: usize,
    pub has_ballast: bool,
    /// The loops around what is being emitted.
    pub open_loops: usize,
    pub flops: f64,
    pub(super) first_nan: Option<Ssa>,
    pub(super) suspects: Suspects,
    /// What the next bridged collective waits for.
    pub turn: Option<Ssa>,
    pub crossed: Vec<AxisSet>,
    pub kernels: Vec<Arc<Entry>>,
}

impl Graph {
    /// `aliases` gives, for each input, the output that takes its place in memory.
    pub fn lower(mut self, target: &Target, aliases: &[Option<usize>]) -> Module {
        self.fuse(target);
        self.update_in_one_pass(target, aliases);
        let (sites, site_indices) = Default::default();
        let mut code = Lowering {
            target,
            text: String::new(),
            values: 0,
            sites,
            site_indices,
            site: 0,
            has_ballast: false,
            open_loops: 0,
            flops: 0.0,
            first_nan: None,
            suspects: Suspects::default(),
            turn: None,
            crossed: Vec::new(),
            kernels: Vec::new(),
        };
        code.sites.push(self.nodes.first().map_or(super::site(), |node| node.site));
        code.site_indices.insert(code.sites[0], 0);
        if nans::is_finding_nans() {
            code.first_nan = Some(code.constant(Scalar::of(nans::NONE_MADE), &[]));
        }
        code.turn = target.is_bridged.then(|| code.constant(Scalar::of(0), &[]));
        let inputs: Vec<_> =
            self.inputs.iter().map(|&input| code.value(&self.types[input])).collect();
        let mut outputs = code.nodes(&self, &inputs.iter().collect::<Vec<_>>(), true);
        outputs.extend(code.verdict(&outputs));

        let parameters = list(inputs.iter().enumerate().map(|(index, input)| {
            let alias = aliases.get(index).copied().flatten();
            let alias = alias.map(|output| format!(" {{tf.aliasing_output = {output} : i32}}"));
            format!("{input}: {}{}", mlir(&input.ty), alias.unwrap_or_default())
        }));
        let (values, types) =
            (list(outputs.iter()), list(outputs.iter().map(|output| mlir(&output.ty))));
        let mut text = format!(
            "module @gradlo attributes {{mhlo.num_partitions = 1 : i32, mhlo.num_replicas = {} : \
             i32}} {{\n  func.func public @main({parameters}) -> ({types}) {{\n{}    \
             \"func.return\"({values}) : ({types}) -> ()\n  }}\n}}\n",
            target.replicas(),
            code.text,
        );
        let locations_at = text.len();
        for (index, site) in code.sites.iter().enumerate() {
            let (file, line, column) = (quoted(site.file()), site.line(), site.column());
            let _ = writeln!(text, "#loc{index} = loc({file}:{line}:{column})");
        }
        Module {
            text,
            locations_at,
            flops: code.flops,
            suspects: code.first_nan.map(|_| code.suspects),
            crossed: code.crossed,
            kernels: code.kernels,
        }
    }
}

impl Lowering<'_> {
    /// Emits the nodes of a composite's definition, at the composite's own source line.
    pub fn inline(&mut self, graph: &Graph, inputs: &[&Ssa]) -> Vec<Ssa> {
        self.nodes(graph, inputs, false)
    }

    /// Emits what `definition` does with tensors that stand for `inputs`.
    pub fn define(&mut self, inputs: &[&Ssa], definition: impl FnOnce(&[Tensor]) -> Tensor) -> Ssa {
        let types: Vec<_> = inputs.iter().map(|x| x.ty.with_varying(AxisSet::NONE)).collect();
        let graph = Graph::of(&types, |inputs| smallvec![definition(inputs)]);
        self.inline(&graph, inputs).swap_remove(0)
    }

    /// Emits a graph that the user wrote, with its source lines.
    pub fn body(&mut self, graph: &Graph, inputs: &[&Ssa]) -> Vec<Ssa> {
        let mut graph = graph.clone();
        graph.fuse(self.target);
        self.nodes(&graph, inputs, true)
    }

    fn nodes(&mut self, graph: &Graph, inputs: &[&Ssa], own_sites: bool) -> Vec<Ssa> {
        let mut values: Vec<Option<Ssa>> = vec![None; graph.types.len()];
        graph
            .inputs
            .iter()
            .zip(inputs)
            .for_each(|(&value, &ssa)| values[value] = Some(ssa.retyped(&graph.types[value])));
        let outer_site = self.site;
        for node in &graph.nodes {
            if own_sites {
                self.site = *self.site_indices.entry(node.site).or_insert_with(|| {
                    self.sites.push(node.site);
                    self.sites.len() - 1
                });
            }
            let inputs: Vec<_> = node.inputs.iter().flat_map(|&value| &values[value]).collect();
            let types: Types = node.outputs.iter().map(|&at| graph.types[at].clone()).collect();
            // XLA refuses or aborts on many operations whose result is empty.
            let results = match types.iter().all(|ty| ty.len() == 0) {
                true => types.iter().map(|ty| self.zeros(ty)).collect(),
                false => node.op.lower(self, &inputs, &types),
            };
            if own_sites && node.op.nested().is_none() {
                self.watch((node.op.name(), node.site), &inputs, &results);
            }
            for (&value, ssa) in node.outputs.iter().zip(results) {
                values[value] = Some(ssa.retyped(&graph.types[value]));
            }
        }
        self.site = outer_site;
        graph.outputs.iter().map(|&value| values[value].clone().expect("it is defined")).collect()
    }

    fn value(&mut self, ty: &Type) -> Ssa {
        self.values += 1;
        Ssa { id: self.values - 1, ty: ty.clone() }
    }

    /// Counts `each` arithmetic operations for every element of `ty`, if those are floats.
    pub fn count(&mut self, ty: &Type, each: usize) {
        if ty.dtype.is_float() {
            self.flops += ty.len() as f64 * each as f64;
        }
    }

    /// Emits an operation that has no attributes.
    pub fn plain(&mut self, name: &str, inputs: &[&Ssa], result: &Type) -> Ssa {
        self.emit(name, inputs, format_args!(""), result)
    }

    /// Emits an operation. `attributes` goes between the braces.
    pub fn emit(
        &mut self,
        name: &str,
        inputs: &[&Ssa],
        attributes: fmt::Arguments,
        result: &Type,
    ) -> Ssa {
        let value = self.value(result);
        self.write(name, inputs, &[], attributes, std::slice::from_ref(&value));
        value
    }

    /// Emits an operation with any number of regions and results.
    pub fn general(
        &mut self,
        name: &str,
        inputs: &[&Ssa],
        regions: &[String],
        attributes: fmt::Arguments,
        results: &[Type],
    ) -> Vec<Ssa> {
        let values: Vec<_> = results.iter().map(|ty| self.value(ty)).collect();
        self.write(name, inputs, regions, attributes, &values);
        values
    }

    /// The text of a region. It may use the values that were emitted before it.
    pub fn region(
        &mut self,
        parameters: &[Type],
        body: impl FnOnce(&mut Self, &[&Ssa]) -> Vec<Ssa>,
    ) -> String {
        let outer = std::mem::take(&mut self.text);
        let parameters: Vec<_> = parameters.iter().map(|ty| self.value(ty)).collect();
        let results = body(self, &parameters.iter().collect::<Vec<_>>());
        let text = std::mem::replace(&mut self.text, outer);
        format!(
            "{{\n    ^bb0({}):\n{text}    \"stablehlo.return\"({}) : ({}) -> ()\n    }}",
            list(parameters.iter().map(|value| format!("{value}: {}", mlir(&value.ty)))),
            list(results.iter()),
            list(results.iter().map(|value| mlir(&value.ty))),
        )
    }

    /// Emits an operation whose region applies `combiner`, such as `stablehlo.add`, to two scalars.
    pub fn reduction(
        &mut self,
        name: &str,
        inputs: &[&Ssa],
        combiner: &str,
        attributes: fmt::Arguments,
        result: &Type,
    ) -> Ssa {
        let scalar = result.with_shape(&[]);
        let region = self.region(&[scalar.clone(), scalar.clone()], |code, pair| {
            vec![code.plain(combiner, pair, &scalar)]
        });
        self.general(name, inputs, &[region], attributes, std::slice::from_ref(result)).remove(0)
    }

    /// Calls `lower` with inputs and a result type in which f32 stands for f16 and bf16.
    pub fn accumulating(
        &mut self,
        inputs: &[&Ssa],
        result: &Type,
        lower: impl FnOnce(&mut Self, &[&Ssa], &Type) -> Ssa,
    ) -> Ssa {
        let wide: Vec<_> = inputs.iter().map(|x| self.cast(x, x.ty.dtype.accumulator())).collect();
        let wide_result = result.with_dtype(result.dtype.accumulator());
        let value = lower(self, &wide.iter().collect::<Vec<_>>(), &wide_result);
        self.cast(&value, result.dtype)
    }

    /// As [`Self::accumulating`] for a product, which accelerators accumulate in f32 by themselves.
    pub fn multiplying(
        &mut self,
        inputs: &[&Ssa],
        result: &Type,
        lower: impl FnOnce(&mut Self, &[&Ssa], &Type) -> Ssa,
    ) -> Ssa {
        match self.target.mesh.is_on_cpu() {
            true => self.accumulating(inputs, result, lower),
            false => lower(self, inputs, result),
        }
    }

    pub fn cast(&mut self, x: &Ssa, dtype: DType) -> Ssa {
        match x.ty.dtype == dtype {
            true => x.clone(),
            false => self.plain("stablehlo.convert", &[x], &x.ty.with_dtype(dtype)),
        }
    }

    /// Emits zeros of that type.
    pub fn zeros(&mut self, ty: &Type) -> Ssa {
        self.constant(Scalar::zero(ty.dtype), &ty.shape)
    }

    /// Emits a constant of `shape` that holds `value` everywhere.
    pub fn constant(&mut self, value: Scalar, shape: &[usize]) -> Ssa {
        let ty = Type::new(value.dtype, shape);
        self.emit(
            "stablehlo.constant",
            &[],
            format_args!("value = dense<{value}> : {}", mlir(&ty)),
            &ty,
        )
    }

    /// Emits a comparison. `direction` is StableHLO's, such as `GT`.
    pub fn compare(&mut self, direction: &str, a: &Ssa, b: &Ssa) -> Ssa {
        let direction =
            format_args!("comparison_direction = #stablehlo<comparison_direction {direction}>");
        self.emit("stablehlo.compare", &[a, b], direction, &a.ty.with_dtype(DType::Bool))
    }

    fn write(
        &mut self,
        name: &str,
        inputs: &[&Ssa],
        regions: &[String],
        attributes: fmt::Arguments,
        results: &[Ssa],
    ) {
        let text = &mut self.text;
        let _ = write!(text, "    {} = \"{name}\"({})", list(results.iter()), list(inputs.iter()));
        if !regions.is_empty() {
            let _ = write!(text, " ({})", list(regions.iter()));
        }
        if attributes.as_str() != Some("") {
            let _ = write!(text, " {{{attributes}}}");
        }
        let _ = writeln!(
            text,
            " : ({}) -> ({}) loc(#loc{})",
            list(inputs.iter().map(|input| mlir(&input.ty))),
            list(results.iter().map(|result| mlir(&result.ty))),
            self.site
        );
    }
}

impl Ssa {
    /// The same value, where only the axes along which it varies have changed.
    fn retyped(&self, ty: &Type) -> Self {
        Self { id: self.id, ty: ty.clone() }
    }
}

impl Display for Ssa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "%{}", self.id)
    }
}
