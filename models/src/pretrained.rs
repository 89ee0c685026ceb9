//! Between a model and the folder that `transformers` keeps it in.

use std::collections::HashMap;
use std::path::Path;

use gradlo_core::bytes::replace_file;
use gradlo_core::functional::check_alike;
use gradlo_core::{DType, Error, ErrorKind, Result, Rng, Tensor, Tree, Weights, eval_shape};
use gradlo_nn::{Conv, Dropout, Linear, merge_lora};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Repo;

/// A model that can be read and written in the layout of `transformers`.
///
/// ```no_run
/// # use gradlo::{models::{Bert, Pretrained}, prelude::*};
/// let encoder = Bert::from_pretrained("sentence-transformers/all-MiniLM-L6-v2")?;
/// let classifier = encoder.with_new_head(&mut Rng::new(0), &["negative", "positive"]);
/// classifier.save_pretrained("sentiment")?;
/// # Ok::<(), gradlo::Error>(())
/// ```
pub trait Pretrained: Tree + Sized {
    /// Loads the model of a [`Repo`], in f32. Each tensor that is missing, unexpected or misshapen
    /// is an error, and so is a config that asks for something that gradlo lacks.
    fn from_pretrained(name: impl AsRef<Path>) -> Result<Self>;

    /// Writes `config.json` and the safetensors into a folder, with any adapters merged. Files of a
    /// tokenizer are yours to copy.
    fn save_pretrained(&self, folder: impl AsRef<Path>) -> Result<()>;
}

/// How an architecture's config and tensors relate to those of `transformers`.
pub(crate) trait Architecture: Tree + Sized {
    type Config: Serialize + DeserializeOwned;
    /// Whether their dense weights are `[outputs, inputs]`.
    const TURNS_DENSE: bool = true;

    /// Their config as the one that `Config` reads, or why it is of no such model.
    fn accept(config: Value) -> Result<Value, String>;
    fn check(config: &Self::Config) -> Result<(), String>;
    fn build(rng: &mut Rng, config: &Self::Config) -> Self;
    /// Adds or removes what the config leaves open, by what a file has.
    fn fit_to(&mut self, _: &Weights) {}
    fn own_config(&self) -> &Self::Config;
    /// Its `model_type`, and the class of `transformers` that it is.
    fn class(&self) -> (&str, &str);
    /// Their name for the tensor at one of its paths.
    fn their_name(&self, path: &str) -> String;
    /// Brings the tensors of a file to the names of [`Self::their_name`], and drops those that are
    /// no weights.
    fn tidy(&self, weights: Weights) -> Weights;
    /// Undoes of [`Self::tidy`] what `transformers` needs undone.
    fn untidy(weights: Weights) -> Weights {
        weights
    }
}

/// Replaces whole parts of a path, by the pairs in their order.
pub(crate) fn renamed(path: &str, pairs: &[(&str, &str)]) -> String {
    let replace = |path: String, (from, to): &(&str, &str)| {
        path.replace(&format!(".{from}."), &format!(".{to}."))
    };
    pairs.iter().fold(format!(".{path}."), replace).trim_matches('.').into()
}

pub(crate) fn accept_types(config: Value, types: &[&str]) -> Result<Value, String> {
    match config["model_type"].as_str() {
        Some(found) if types.contains(&found) => Ok(config),
        _ => Err(format!("its `model_type` is {}, and not one of {types:?}", config["model_type"])),
    }
}

/// For each weight that they store in another order: our axes in theirs, and theirs in ours.
fn orders<A: Architecture>(model: &A) -> HashMap<String, [&'static [isize]; 2]> {
    let dense = model.named_parts::<Linear>().into_iter().filter(|_| A::TURNS_DENSE);
    let dense = dense.map(|(path, _)| (path, [&[1, 0][..], &[1, 0]]));
    let convs = model
        .named_parts::<Conv>()
        .into_iter()
        .map(|(path, _)| (path, [&[3, 2, 0, 1][..], &[2, 3, 1, 0]]));
    dense.chain(convs).map(|(path, order)| (path + ".weight", order)).collect()
}

/// The model's tensors by their names and in their layout.
fn exported<A: Architecture>(model: &A) -> Vec<(String, Tensor)> {
    let orders = orders(model);
    let export = |(path, x): (String, &Tensor)| {
        (
            model.their_name(&path),
            orders.get(&path).map_or(x.clone(), |order| x.transpose(order[0])),
        )
    };
    model.named_tensors().into_iter().map(export).collect()
}

/// Placeholders for what their file of this model holds, in f32.
fn expected<A: Architecture>(model: &A) -> Weights {
    eval_shape(|| exported(&model.cast_params(DType::F32))).into_iter().collect()
}

pub(crate) fn load<A: Architecture>(repo: &Repo) -> Result<A> {
    let failed = |cause: &dyn std::fmt::Display| {
        Error::new(ErrorKind::Mismatch, format!("cannot load {repo}: {cause}"))
    };
    let config = A::accept(repo.json("config.json")?)
        .and_then(|config| serde_json::from_value(config).map_err(|error| error.to_string()))
        .and_then(|config| A::check(&config).map(|()| config))
        .map_err(|cause| failed(&format_args!("in config.json, {cause}")))?;
    let mut model = eval_shape(|| A::build(&mut Rng::new(0), &config));
    let theirs = repo.weights()?;
    model.fit_to(&theirs);
    let theirs = model.tidy(theirs);
    let as_f32 = |x: &Tensor| {
        Tensor::placeholder(x.shape(), if x.dtype().is_float() { DType::F32 } else { x.dtype() })
    };
    theirs
        .clone()
        .flat_map(|name, x| [(name, as_f32(&x))])
        .check_fit(&expected(&model))
        .map_err(|error| failed(&error))?;

    let (orders, mut ours) = (orders(&model), Weights::default());
    let mut theirs: HashMap<_, _> = theirs.into_iter().collect();
    for (path, _) in model.named_tensors() {
        let x = theirs.remove(&model.their_name(&path)).expect("it was checked");
        let x = match orders.get(&path) {
            Some(order) => gradlo_core::one_program!(x.transpose(order[1]).cast(DType::F32)),
            None => x.cast(DType::F32),
        };
        ours.extend([(path, x)]);
    }
    ours.load_into(&mut model).map(|()| model)
}

pub(crate) fn save<A: Architecture>(model: &A, folder: &Path) -> Result<()> {
    const SHARD_BYTES: usize = 5_000_000_000;
    let mut model = model.duplicate();
    merge_lora(&mut model);
    let mut described = eval_shape(|| A::build(&mut Rng::new(0), model.own_config()));
    described.fit_to(&expected(&model));
    let [described, actual] = [&described, &model].map(|model| {
        let mut plain = eval_shape(|| model.cast_params(DType::F32));
        plain.unfreeze("*");
        plain.update_parts(|_, dropout: &mut Dropout| *dropout = Dropout::default());
        plain
    });
    check_alike(&described, &actual).map_err(|how| {
        let mistake = format!(
            "the model is no longer the one of its config: {how}. Save it with Weights instead"
        );
        Error::new(ErrorKind::Usage, mistake)
    })?;
    let (kind, class) = model.class();
    let mut config = serde_json::to_value(model.own_config()).expect("a config is plain data");
    let dtype = match model.named_params()[0].1.dtype() {
        DType::F16 => "float16",
        DType::Bf16 => "bfloat16",
        DType::F64 => "float64",
        _ => "float32",
    };
    (config["dtype"], config["torch_dtype"]) = (dtype.into(), dtype.into());
    config["model_type"] = kind.into();
    config["architectures"] = [class].into();
    A::untidy(exported(&model).into_iter().collect()).save_in(folder, SHARD_BYTES)?;
    replace_file(&folder.join("config.json"), |file| writeln!(file, "{config:#}"))
}

/// Gives an architecture its public constructor, its config and [`Pretrained`].
macro_rules! pretrained {
    ($model:ident, $config:ident) => {
        impl $model {
            /// A new f32 model, initialized as in `transformers`. Panics if the config is of none.
            #[track_caller]
            pub fn new(rng: &mut Rng, config: &$config) -> Self {
                if let Err(mistake) = Self::check(config) {
                    panic!("{}: {mistake}", stringify!($config));
                }
                Self::build(rng, config)
            }

            /// What it was made from.
            pub fn config(&self) -> &$config {
                self.own_config()
            }
        }

        impl crate::Pretrained for $model {
            fn from_pretrained(name: impl AsRef<std::path::Path>) -> gradlo_core::Result<Self> {
                crate::pretrained::load(&crate::Repo::open(name)?)
            }

            fn save_pretrained(
                &self,
                folder: impl AsRef<std::path::Path>,
            ) -> gradlo_core::Result<()> {
                crate::pretrained::save(self, folder.as_ref())
            }
        }
    };
}
pub(crate) use pretrained;
