//! Writes a graph as StableHLO text.
//!
//! Operations are in MLIR's generic form, which changes least between versions.

use std::fmt::{self, Display, Write};

use rustc_hash::FxHashMap;

use super::{Graph, Site};
use crate::dtype::Scalar;
use crate::shape::Type;
use crate::{DType, Mesh};

/// What a program is lowered for.
pub(crate) struct Target {
    pub mesh: Mesh,
    /// The threads that each replica's kernels may use, if gradlo's CPU kernels can be called.
    pub kernel_threads: Option<usize>,
}

/// A StableHLO module.
pub(crate) struct Module {
    pub text: String,
    /// Where the table of source lines starts.
    locations_at: usize,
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
    id: usize,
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
    has_ballast: bool,
}

impl Graph {
    /// `aliases` gives, for each input, the output that takes its place in memory.
    pub fn lower(mut self, target: &Target, aliases: &[Option<usize>]) -> Module {
        self.fuse();
        let (sites, site_indices) = Default::default();
        let mut code = Lowering {
            target,
            text: String::new(),
            values: 0,
            sites,
            site_indices,
            site: 0,
            has_ballast: false,
        };
        let inputs: Vec<_> =
            self.inputs.iter().map(|&input| code.value(&self.types[input])).collect();
        let outputs = code.nodes(&self, &inputs.iter().collect::<Vec<_>>(), true);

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
            target.mesh.size(),
            code.text,
        );
        let locations_at = text.len();
        for (index, site) in code.sites.iter().enumerate() {
            let (file, line, column) = (quoted(site.file()), site.line(), site.column());
            let _ = writeln!(text, "#loc{index} = loc({file}:{line}:{column})");
        }
        Module { text, locations_at }
    }
}

impl Lowering<'_> {
    /// Emits the nodes of a composite's definition, at the composite's own source line.
    pub fn inline(&mut self, graph: &Graph, inputs: &[&Ssa]) -> Vec<Ssa> {
        self.nodes(graph, inputs, false)
    }

    fn nodes(&mut self, graph: &Graph, inputs: &[&Ssa], own_sites: bool) -> Vec<Ssa> {
        let mut values: Vec<Option<Ssa>> = vec![None; graph.types.len()];
        graph
            .inputs
            .iter()
            .zip(inputs)
            .for_each(|(&value, &ssa)| values[value] = Some(ssa.clone()));
        for node in &graph.nodes {
            if own_sites {
                self.site = *self.site_indices.entry(node.site).or_insert_with(|| {
                    self.sites.push(node.site);
                    self.sites.len() - 1
                });
            }
            let inputs: Vec<_> = node.inputs.iter().flat_map(|&value| &values[value]).collect();
            let results = node.op.lower(self, &inputs, &graph.types[node.outputs.clone()]);
            node.outputs.clone().zip(results).for_each(|(value, ssa)| values[value] = Some(ssa));
        }
        graph.outputs.iter().map(|&value| values[value].clone().expect("it is defined")).collect()
    }

    fn value(&mut self, ty: &Type) -> Ssa {
        self.values += 1;
        Ssa { id: self.values - 1, ty: ty.clone() }
    }

    /// Emits an operation that has no attributes.
    pub fn plain(&mut self, name: &str, inputs: &[&Ssa], result: &Type) -> Ssa {
        self.write(name, inputs, format_args!(""), result)
    }

    /// Emits an operation. `attributes` goes between the braces.
    pub fn emit(
        &mut self,
        name: &str,
        inputs: &[&Ssa],
        attributes: fmt::Arguments,
        result: &Type,
    ) -> Ssa {
        self.write(name, inputs, format_args!(" {{{attributes}}}"), result)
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
        let ([a, b, c], ty) = ([(); 3].map(|()| self.value(&scalar)), mlir(&scalar));
        let details = format_args!(
            " ({{\n    ^bb0({a}: {ty}, {b}: {ty}):\n      {c} = \"{combiner}\"({a}, {b}) : ({ty}, \
             {ty}) -> {ty}\n      \"stablehlo.return\"({c}) : ({ty}) -> ()\n    }}) \
             {{{attributes}}}"
        );
        self.write(name, inputs, details, result)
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

    /// Emits a call of the FFI handler `name`, which sees row-major arrays.
    pub fn kernel(
        &mut self,
        name: &str,
        inputs: &[&Ssa],
        config: &[(&str, usize)],
        result: &Type,
    ) -> Ssa {
        let row_major = |ty: &Type| {
            let (order, rank) = (list((0..ty.rank()).rev()).to_string(), ty.rank());
            format!("dense<[{order}]> : tensor<{rank}xindex>")
        };
        let attributes = format_args!(
            "call_target_name = \"{name}\", api_version = 4 : i32, backend_config = {{{}}}, \
             operand_layouts = [{}], result_layouts = [{}]",
            list(config.iter().map(|(name, value)| format!("{name} = {value} : i64"))),
            list(inputs.iter().map(|input| row_major(&input.ty))),
            row_major(result),
        );
        self.emit("stablehlo.custom_call", inputs, attributes, result)
    }

    /// An operand for a long kernel to take and ignore, if the program has none yet.
    ///
    /// XLA runs a one-device program on the caller's thread if it counts under 1,000 operations in
    /// it, and it counts none in a kernel. Making this operand keeps the call asynchronous.
    pub fn ballast(&mut self) -> Option<Ssa> {
        if self.target.mesh.size() > 1 || std::mem::replace(&mut self.has_ballast, true) {
            return None;
        }
        let ty = Type::new(DType::F32, &[4096]);
        let ramp = self.emit("stablehlo.iota", &[], format_args!("iota_dimension = 0 : i64"), &ty);
        Some(self.plain("stablehlo.multiply", &[&ramp, &ramp], &ty))
    }

    fn write(
        &mut self,
        name: &str,
        inputs: &[&Ssa],
        details: fmt::Arguments,
        result: &Type,
    ) -> Ssa {
        let value = self.value(result);
        let (operands, types) =
            (list(inputs.iter()), list(inputs.iter().map(|input| mlir(&input.ty))));
        let (result, site) = (mlir(result), self.site);
        let _ = writeln!(
            self.text,
            "    {value} = \"{name}\"({operands}){details} : ({types}) -> {result} loc(#loc{site})"
        );
        value
    }
}

impl Ssa {
    /// The same value, where only the axes along which it varies have changed.
    pub fn retyped(&self, ty: &Type) -> Self {
        Self { id: self.id, ty: ty.clone() }
    }
}

impl Display for Ssa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "%{}", self.id)
    }
}

fn mlir(ty: &Type) -> impl Display {
    fmt::from_fn(move |f| {
        f.write_str("tensor<")?;
        ty.shape.iter().try_for_each(|size| write!(f, "{size}x"))?;
        write!(f, "{}>", ty.dtype.mlir())
    })
}

fn list(items: impl Iterator<Item: Display> + Clone) -> impl Display {
    fmt::from_fn(move |f| {
        let mut items = items.clone().enumerate();
        items
            .try_for_each(|(index, item)| write!(f, "{}{item}", if index == 0 { "" } else { ", " }))
    })
}

/// An attribute that is a list of integers.
pub(crate) fn array(values: &[usize]) -> impl Display {
    let colon = if values.is_empty() { "" } else { ": " };
    fmt::from_fn(move |f| write!(f, "array<i64{colon}{}>", list(values.iter())))
}

/// An MLIR string literal that holds any text.
fn quoted(text: &str) -> impl Display {
    fmt::from_fn(move |f| {
        f.write_char('"')?;
        text.bytes().try_for_each(|byte| match byte {
            b' '..=b'~' if byte != b'"' && byte != b'\\' => f.write_char(byte.into()),
            _ => write!(f, "\\{byte:02X}"),
        })?;
        f.write_char('"')
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_name_stays_text() {
        assert_eq!(super::quoted("a\"b\\\né.rs").to_string(), r#""a\22b\5C\0A\C3\A9.rs""#);
    }
}
