//! Prints the five most likely classes of an image, by a pretrained ResNet.

use std::path::PathBuf;

use clap::Parser;
use gradlo::datasets::ImageSize;
use gradlo::models::{Pretrained, ResNet};
use gradlo::prelude::*;
use serde_json::Value;

/// Prints the five most likely classes of an image, by a pretrained ResNet.
#[derive(Parser)]
struct Args {
    /// A model of the Hugging Face hub, or a folder
    #[arg(long, value_name = "REPO_OR_FOLDER", default_value = "timm/resnet18.a1_in1k")]
    model: PathBuf,
    /// A JPEG, PNG or other picture
    image: PathBuf,
}

fn main() -> gradlo::Result<()> {
    let args = Args::parse();
    let model = ResNet::from_pretrained(&args.model)?;
    // timm says how a model's images were prepared. Without that, it was ImageNet's usual way.
    let told = model.config().others.get("pretrained_cfg").unwrap_or(&Value::Null);
    let three =
        |key: &str, usual: [f32; 3]| serde_json::from_value(told[key].clone()).unwrap_or(usual);
    let [_, height, width] = three("input_size", [3.0, 224.0, 224.0]).map(|size| size as usize);
    let size = ImageSize::new(height, width).crop(told["crop_pct"].as_f64().unwrap_or(0.875));
    let mean = Tensor::new(three("mean", [0.485, 0.456, 0.406]));
    let std = Tensor::new(three("std", [0.229, 0.224, 0.225]));

    let mut names = model.config().classes();
    if names.len() == 1000 && names[0] == "LABEL_0" {
        names = include_str!("../imagenet.txt").lines().map(String::from).collect();
    }
    let top = jit(|model: &ResNet, image: Tensor| {
        let logits = model.forward(&((image - &mean) / &std).expand_dims(0), &mut Mode::eval());
        logits.softmax(-1).top_k(names.len().min(5))
    });
    let (chances, labels) = top.call(&model, size.read(&args.image)?)?;
    for (chance, label) in chances.to_vec::<f32>()?.into_iter().zip(labels.to_vec::<i32>()?) {
        println!("{:5.1}%  {label:3}  {}", 100.0 * chance, names[label as usize]);
    }
    Ok(())
}
