//! The printed table of a model's layers.

use std::collections::HashMap;

use super::{Leaf, Tree, Walk};

pub(super) fn summary(tree: &dyn Tree) -> String {
    let walk = Walk::named(tree);
    let parts: HashMap<_, _> = walk.parts.iter().map(|part| (&part.path[..], part)).collect();
    let mut rows = vec![["Path", "Type", "Tensors", "Parameters"].map(String::from)];
    for layer in walk.leaves.chunk_by(|a, b| split(&a.path).0 == split(&b.path).0) {
        let path = split(&layer[0].path).0;
        let name = parts.get(path).map_or("", |part| short(part.type_name));
        let show = |leaf: &Leaf| {
            let mark = if leaf.is_frozen { " (frozen)" } else { "" };
            format!("{} {}{mark}", split(&leaf.path).1, leaf.tensor.ty())
        };
        let tensors: Vec<_> = layer.iter().map(show).collect();
        rows.push([path.into(), name.into(), tensors.join(", "), grouped(params(layer.iter()))]);
    }
    let [a, b, c, d] =
        [0, 1, 2, 3].map(|at| rows.iter().map(|row| row[at].len()).max().unwrap_or(0));
    let line = |[path, name, tensors, count]: &[String; 4]| {
        format!("{path:a$}  {name:b$}  {tensors:c$}  {count:>d$}\n")
    };
    let (all, frozen) =
        (params(walk.leaves.iter()), params(walk.leaves.iter().filter(|leaf| leaf.is_frozen)));
    let bytes: usize = walk.leaves.iter().map(|leaf| leaf.tensor.ty().bytes()).sum();
    format!(
        "{}{} parameters, {} trained. All tensors take {:.1} MB",
        rows.iter().map(line).collect::<String>(),
        grouped(all),
        grouped(all - frozen),
        bytes as f64 / 1e6
    )
}

/// The path of a tensor's holder, and its own name.
fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('.').unwrap_or(("", path))
}

/// A type without its module and its arguments.
fn short(name: &str) -> &str {
    name.split('<').next().and_then(|name| name.rsplit("::").next()).unwrap_or(name)
}

pub(super) fn params<'a>(leaves: impl Iterator<Item = &'a Leaf<'a>>) -> usize {
    leaves.filter(|leaf| leaf.param.is_some()).map(|leaf| leaf.tensor.size()).sum()
}

fn grouped(count: usize) -> String {
    match count {
        0..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}
