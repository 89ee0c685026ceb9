//! What the configs of all architectures share.

use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use gradlo_nn::Activation;
use serde_json::{Map, Value};

/// The entries of a config that gradlo has no field for. They are saved as they came.
/// The fields of a config are final, so that programs can name them all: later versions read what
/// they learn to use from here.
pub(crate) type Others = Map<String, Value>;

/// A config inside a model. Each call of a compiled function compares it, so that must be quick.
/// It prints as its hash, which keeps the traces for two configs apart.
pub(crate) struct Shared<C>(pub Arc<C>, u64);

impl<C: Clone + serde::Serialize> Shared<C> {
    pub fn new(config: &C) -> Self {
        let mut hasher = DefaultHasher::new();
        hasher.write(&serde_json::to_vec(config).expect("a config is plain data"));
        Self(Arc::new(config.clone()), hasher.finish())
    }
}

impl<C> Clone for Shared<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1)
    }
}

impl<C: PartialEq> PartialEq for Shared<C> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl<C> std::fmt::Debug for Shared<C> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:x}", self.1)
    }
}

/// The activation that `transformers` calls so.
pub(crate) fn activation(name: &str) -> Result<Activation, String> {
    match name {
        "relu" => Ok(Activation::Relu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        "silu" | "swish" => Ok(Activation::Silu),
        _ => Err(format!("gradlo lacks the activation {name:?}")),
    }
}

/// Refuses a config that gives one of these entries another value than gradlo implements.
pub(crate) fn require(others: &Others, usual: &[(&str, Value)]) -> Result<(), String> {
    let differs = |(key, usual): &(&str, Value)| {
        let found = others.get(*key).filter(|found| !found.is_null() && *found != usual)?;
        Some(format!("gradlo lacks `{key}`: {found}"))
    };
    let for_all = [("quantization_config", Value::Null)];
    usual.iter().chain(&for_all).find_map(differs).map_or(Ok(()), Err)
}

/// Checks the numbers that layers would panic at. The limits keep a wrong config from taking long.
pub(crate) fn check_sizes(layers: usize, sizes: &[usize], rates: &[f64]) -> Result<(), String> {
    if layers > 1024 || sizes.iter().any(|size| !(1..=1 << 22).contains(size)) {
        return Err(format!(
            "it may have 1,024 layers and sizes of 1 to 2^22, and has {layers} and {sizes:?}"
        ));
    }
    match rates.iter().find(|rate| !(0.0..=1.0).contains(*rate)) {
        Some(rate) => Err(format!("the dropout {rate} is not in 0 to 1")),
        None => Ok(()),
    }
}

pub(crate) fn check_divides(whole: usize, heads: usize) -> Result<(), String> {
    whole
        .is_multiple_of(heads)
        .then_some(())
        .ok_or(format!("{whole} does not divide among {heads} heads"))
}

/// The names of the classes, by their labels, from `id2label` or else from `num_labels`.
pub(crate) fn classes(others: &Others) -> Vec<String> {
    let names = others.get("id2label").and_then(Value::as_object);
    let count = names
        .map_or(others.get("num_labels").and_then(Value::as_u64).unwrap_or(2) as usize, Map::len);
    let name = |label: usize| names?.get(&label.to_string())?.as_str().map(String::from);
    (0..count.min(1 << 22)).map(|label| name(label).unwrap_or(format!("LABEL_{label}"))).collect()
}

pub(crate) fn set_classes(others: &mut Others, classes: &[impl AsRef<str>]) {
    let all = || classes.iter().map(AsRef::as_ref).enumerate();
    others.remove("num_labels");
    others.remove("problem_type");
    others
        .insert("id2label".into(), all().map(|(label, name)| (label.to_string(), name)).collect());
    others.insert("label2id".into(), all().map(|(label, name)| (name, label)).collect());
}
