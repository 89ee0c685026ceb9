//! ResNet: stages of convolutions with batch norm, each added to its input.

use gradlo_core::{Rng, Tensor, Tree, Weights, one_program};
use gradlo_nn::{BatchNorm, Conv, Init, Linear, Mode, Pool};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{self, Others, Shared, check_sizes, require};
use crate::pretrained::{Architecture, accept_types, pretrained, renamed};

/// The entries of `transformers`' `ResNetConfig`, with its defaults: ResNet-50 with two classes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct ResNetConfig {
    pub num_channels: usize,
    pub embedding_size: usize,
    pub hidden_sizes: Vec<usize>,
    pub depths: Vec<usize>,
    /// `basic` or `bottleneck`.
    pub layer_type: String,
    pub downsample_in_first_stage: bool,
    pub downsample_in_bottleneck: bool,
    /// All other entries, such as `timm`'s `pretrained_cfg`.
    #[serde(flatten)]
    pub others: Others,
}

impl Default for ResNetConfig {
    fn default() -> Self {
        Self {
            num_channels: 3,
            embedding_size: 64,
            hidden_sizes: vec![256, 512, 1024, 2048],
            depths: vec![3, 4, 6, 3],
            layer_type: "bottleneck".into(),
            downsample_in_first_stage: false,
            downsample_in_bottleneck: false,
            others: Others::new(),
        }
    }
}

impl ResNetConfig {
    /// ResNet-18, 34, 50, 101 or 152 for so many classes, or `None` for another depth.
    pub fn standard(depth: usize, classes: usize) -> Option<Self> {
        let depths = match depth {
            18 => [2, 2, 2, 2],
            34 | 50 => [3, 4, 6, 3],
            101 => [3, 4, 23, 3],
            152 => [3, 8, 36, 3],
            _ => return None,
        };
        let mut config = Self { depths: depths.into(), ..Self::default() };
        if depth < 50 {
            (config.layer_type, config.hidden_sizes) = ("basic".into(), vec![64, 128, 256, 512]);
        }
        config.others.insert("num_labels".into(), classes.into());
        Some(config)
    }

    /// The names of the classes by their labels, which are `LABEL_0` and so on if it has none.
    pub fn classes(&self) -> Vec<String> {
        config::classes(&self.others)
    }
}

/// A convolution without bias that keeps the size, and batch norm.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
#[allow(missing_docs)]
#[non_exhaustive]
pub struct ConvNorm {
    pub conv: Conv,
    pub norm: BatchNorm,
}

impl ConvNorm {
    /// With a square window of an odd `size`.
    pub fn new(rng: &mut Rng, inputs: usize, outputs: usize, size: usize, stride: usize) -> Self {
        let mut conv = Conv::new(rng, inputs, outputs, [size, size])
            .stride(stride)
            .padding(size / 2)
            .without_bias();
        Init::Normal((2.0 / (size * size * outputs) as f64).sqrt()).apply(&mut conv, rng, "weight");
        Self { conv, norm: BatchNorm::new(outputs) }
    }

    /// Applies both.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, mode: &mut Mode) -> Tensor {
        self.norm.forward(&self.conv.forward(x), mode)
    }
}

/// `relu(layers(x) + shortcut(x))`, with a ReLU between the layers.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
#[non_exhaustive]
pub struct Residual {
    /// Two, or three in a bottleneck.
    pub layers: Vec<ConvNorm>,
    /// Where the shape changes.
    pub shortcut: Option<ConvNorm>,
}

impl Residual {
    fn new(rng: &mut Rng, c: &ResNetConfig, inputs: usize, outputs: usize, stride: usize) -> Self {
        let (narrow, strides) =
            (outputs / 4, if c.downsample_in_bottleneck { [stride, 1] } else { [1, stride] });
        let layers = match &c.layer_type[..] {
            "basic" => vec![(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)],
            _ => vec![
                (inputs, narrow, 1, strides[0]),
                (narrow, narrow, 3, strides[1]),
                (narrow, outputs, 1, 1),
            ],
        };
        Self {
            layers: layers
                .into_iter()
                .map(|(m, n, size, stride)| ConvNorm::new(rng, m, n, size, stride))
                .collect(),
            shortcut: (inputs != outputs || stride != 1)
                .then(|| ConvNorm::new(rng, inputs, outputs, 1, stride)),
        }
    }

    /// Applies the block.
    pub fn forward(&self, x: &Tensor, mode: &mut Mode) -> Tensor {
        one_program!({
            let first = self.layers[0].forward(x, mode);
            let y = self.layers[1..].iter().fold(first, |y, layer| layer.forward(&y.relu(), mode));
            (y + self.shortcut.as_ref().map_or(x.clone(), |layer| layer.forward(x, mode))).relu()
        })
    }
}

/// ResNet. It loads the models of `transformers`, and `timm`'s `resnet18` to `resnet152`.
#[derive(Clone, Debug, Tree)]
#[tree(crate = gradlo_core)]
pub struct ResNet {
    /// The first layer.
    pub stem: ConvNorm,
    /// After it. Models for small images do without.
    pub pool: Option<Pool>,
    /// The blocks of each size of image.
    pub stages: Vec<Vec<Residual>>,
    /// To the logits.
    pub head: Linear,
    #[tree(static)]
    config: Shared<ResNetConfig>,
}

pretrained!(ResNet, ResNetConfig);

impl ResNet {
    /// The features `[batch, width]` of images `[batch, height, width, channels]`, which must be
    /// normalized as in the model's training.
    #[track_caller]
    pub fn hidden(&self, images: &Tensor, mode: &mut Mode) -> Tensor {
        let x = self.stem.forward(images, mode).relu();
        let x = self.pool.iter().fold(x, |x, pool| pool.forward(&x));
        self.stages.iter().flatten().fold(x, |x, block| block.forward(&x, mode)).mean_along([1, 2])
    }

    /// The logits `[batch, classes]` of such images.
    #[track_caller]
    pub fn forward(&self, images: &Tensor, mode: &mut Mode) -> Tensor {
        self.head.forward(&self.hidden(images, mode))
    }

    /// The same network under a new head for these classes.
    #[must_use]
    pub fn with_new_head(self, rng: &mut Rng, classes: &[impl AsRef<str>]) -> Self {
        let mut config = self.config().clone();
        config::set_classes(&mut config.others, classes);
        let head = Linear::new(rng, self.head.weight.shape()[0], classes.len());
        Self {
            head: head.cast_params(self.head.weight.dtype()),
            config: Shared::new(&config),
            ..self
        }
    }
}

impl Architecture for ResNet {
    type Config = ResNetConfig;

    fn accept(config: Value) -> Result<Value, String> {
        let Some(name) = config["architecture"].as_str() else {
            return accept_types(config, &["resnet"]);
        };
        let depth = name.strip_prefix("resnet").and_then(|depth| depth.parse().ok());
        let is_plain = config["model_args"].is_null()
            && config["global_pool"].as_str().is_none_or(|pool| pool == "avg");
        let classes = config["num_classes"].as_u64().unwrap_or(1000) as usize;
        let standard =
            depth.filter(|_| is_plain).and_then(|depth| ResNetConfig::standard(depth, classes));
        let mut ours = standard.ok_or(format!(
            "of timm's models gradlo has the plain resnet18 to resnet152, and not this {name}"
        ))?;
        ours.others.insert("pretrained_cfg".into(), config["pretrained_cfg"].clone());
        if let Ok(names) = Vec::<String>::deserialize(&config["label_names"]) {
            config::set_classes(&mut ours.others, &names);
        }
        Ok(json!(ours))
    }

    fn check(c: &ResNetConfig) -> Result<(), String> {
        let narrowest = c
            .hidden_sizes
            .iter()
            .min()
            .map_or(0, |size| if c.layer_type == "basic" { *size } else { size / 4 });
        let sizes =
            [&c.hidden_sizes[..], &c.depths, &[c.num_channels, c.embedding_size, narrowest]]
                .concat();
        check_sizes(c.depths.iter().fold(0, |sum, depth| depth.saturating_add(sum)), &sizes, &[])?;
        if c.depths.len() != c.hidden_sizes.len()
            || !["basic", "bottleneck"].contains(&&c.layer_type[..])
        {
            return Err("it needs a depth for each hidden size, and a `layer_type` of basic or \
                        bottleneck"
                .into());
        }
        require(&c.others, &[("hidden_act", "relu".into())])
    }

    fn build(rng: &mut Rng, c: &ResNetConfig) -> Self {
        let (stem, mut width) =
            (ConvNorm::new(rng, c.num_channels, c.embedding_size, 7, 2), c.embedding_size);
        let stage = |(at, (&outputs, &depth)): (usize, (&usize, &usize))| {
            let block = |index| {
                let stride =
                    if index == 0 && (at > 0 || c.downsample_in_first_stage) { 2 } else { 1 };
                Residual::new(rng, c, std::mem::replace(&mut width, outputs), outputs, stride)
            };
            (0..depth).map(block).collect()
        };
        let stages = c.hidden_sizes.iter().zip(&c.depths).enumerate().map(stage).collect();
        let pool = Some(Pool::max([3, 3]).stride(2).padding(1));
        Self {
            stem,
            pool,
            stages,
            head: Linear::new(rng, width, c.classes().len()),
            config: Shared::new(c),
        }
    }

    fn own_config(&self) -> &ResNetConfig {
        &self.config.0
    }

    fn class(&self) -> (&str, &str) {
        ("resnet", "ResNetForImageClassification")
    }

    fn their_name(&self, path: &str) -> String {
        let path = match path.strip_prefix("stages.").and_then(|rest| rest.split_once('.')) {
            Some((stage, rest)) => {
                format!("resnet.encoder.stages.{stage}.layers.{}", rest.replace("layers", "layer"))
            }
            None => path.into(),
        };
        let pairs = [
            ("stem", "resnet.embedder.embedder"),
            ("conv", "convolution"),
            ("norm", "normalization"),
            ("head", "classifier.1"),
        ];
        renamed(&path, &pairs)
    }

    fn tidy(&self, weights: Weights) -> Weights {
        weights.flat_map(|name, x| {
            let is_count = name.ends_with(".num_batches_tracked");
            (!is_count).then(|| (from_timm(&name).map_or(name, |path| self.their_name(&path)), x))
        })
    }

    fn untidy(weights: Weights) -> Weights {
        weights.flat_map(|name, x| {
            let count =
                name.strip_suffix("running_var").map(|norm| format!("{norm}num_batches_tracked"));
            count.map(|count| (count, Tensor::new(0i64))).into_iter().chain([(name, x)])
        })
    }
}

/// Our path for one of `timm`'s names.
fn from_timm(name: &str) -> Option<String> {
    let number = |part: &str, kind| part.strip_prefix(kind)?.parse::<usize>().ok()?.checked_sub(1);
    let layer = |part| {
        number(part, "conv").map(|at| (at, "conv")).or(number(part, "bn").map(|at| (at, "norm")))
    };
    Some(match name.split('.').collect::<Vec<_>>()[..] {
        ["fc", own] => format!("head.{own}"),
        [part, own] => format!("stem.{}.{own}", layer(part)?.1),
        [stage, block, "downsample", part, own] => {
            let part = if part == "0" { "conv" } else { "norm" };
            format!("stages.{}.{block}.shortcut.{part}.{own}", number(stage, "layer")?)
        }
        [stage, block, part, own] => {
            let (at, part) = layer(part)?;
            format!("stages.{}.{block}.layers.{at}.{part}.{own}", number(stage, "layer")?)
        }
        _ => return None,
    })
}
